"""What a recording settles about a scenario, because its times cannot be taken apart again."""

from __future__ import annotations

from dataclasses import replace

from emulator.common.errors import InputError
from emulator.scenario.fields import Scenario
from emulator.strategies.registry import with_option
from emulator.trace.schema import Trace
from emulator.transforms.measured import is_hybrid

DDP_OPTIONS = ("bucket_mb", "bucket_view", "find_unused", "sync_batchnorm")
_UNSPLIT = "For other layouts, describe the model with --model, --tp and --pp instead of --trace."


def with_recorded_setup(s: Scenario, trace: Trace) -> Scenario:
    if compiled := trace.loop.compile:
        if s.compile not in (None, compiled):
            raise InputError(
                f"the trace was recorded with --compile {compiled}, which cannot be undone or changed. "
                "Leave this out, or profile the model without torch.compile or CUDA graphs.",
                "--compile",
            )
        s = replace(s, compile=compiled)
    elif trace.loop.to_compile:
        s = replace(s, compile=s.compile or trace.loop.to_compile)
    recorded = {name: getattr(trace.loop, name) for name in DDP_OPTIONS}
    for name, value in (recorded | {"sharding": "hybrid" if is_hybrid(trace) else None}).items():
        if (
            value
            and getattr(s, name) is None
            and (s.strategy or recorded_strategy(trace)) in with_option(name)
        ):
            s = s.but(**{name: value})
    _check_workers(s, trace)
    if not holds_one_count(trace):
        return s
    if trace.shares_model and s.strategy not in (None, "ddp"):
        raise InputError(f"{_shared(trace)}, so they are joined as recorded. {_UNSPLIT}", "--strategy")
    return s if s.gpus or (s.gpus_per_node and s.nodes) else replace(s, gpus=trace.world_size)


def _check_workers(s: Scenario, trace: Trace) -> None:
    if "workers" in trace.loop.unknown and s.workers not in (None, 1) and s.loader_ms_per_sample is None:
        raise InputError(
            "the profile does not show how many workers its loader had: evenly staggered ones look like one. "
            f"Add --loader-ms-per-sample {trace.loop.loader_ms_per_sample:.4g} if it had one, or N times that for N.",
            "--workers",
        )


def recorded_strategy(trace: Trace) -> str:
    """Several ranks had a process each, unless the recorder noted otherwise."""
    one_process = trace.world_size == 1 or any(
        "recorded under DataParallel" in warning for warning in trace.warnings
    )
    return trace.loop.strategy or ("dp" if one_process else "ddp")


def crosses_devices(trace: Trace, s: Scenario) -> bool:
    """Whether times that were measured on a CPU answer for a GPU, or the reverse. `s` must name its GPU."""
    return bool(trace.measurements and trace.gpu) and (trace.gpu == "cpu") != (s.gpu == "cpu")


def holds_one_count(trace: Trace) -> bool:
    """Whether the trace answers only for as many GPUs as it was recorded on."""
    return trace.shares_model or "shard group" in trace.loop.unknown


def check_recorded_gpus(trace: Trace, gpus: int) -> None:
    if "shard group" in trace.loop.unknown and gpus != trace.world_size:
        raise InputError(
            "the run used hybrid sharding, but its profile does not say over how many ranks, so it answers only "
            f"for --gpus {trace.world_size}. Profile it again with record_shapes=True.",
            "--gpus",
        )
    if trace.shares_model and gpus != trace.world_size:
        raise InputError(
            f"{_shared(trace)}, so the trace holds only one rank's part and answers only for "
            f"--gpus {trace.world_size}. {_UNSPLIT}",
            "--gpus",
        )


def plays_as_recorded(s: Scenario, trace: Trace) -> bool:
    """Whether the trace's own collectives must stand in for a strategy that cannot be simulated on it."""
    sizeless = not s.params and all(parameter.gradient is None for parameter in trace.parameters)
    same = s.gpus == trace.world_size > 1 and s.strategy == recorded_strategy(trace)
    return trace.shares_model or (sizeless and same)


def _shared(trace: Trace) -> str:
    return f"the {trace.world_size:,} recorded ranks share one model (tensor or pipeline parallelism)"
