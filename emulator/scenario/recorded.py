"""What a recording settles about a scenario, because its times cannot be taken apart again."""

from __future__ import annotations

from emulator.common.errors import InputError
from emulator.scenario.fields import Scenario
from emulator.strategies.registry import with_option
from emulator.trace.schema import Trace
from emulator.transforms.measured import is_hybrid

DDP_OPTIONS = ("bucket_mb", "bucket_view", "find_unused", "sync_batchnorm")
_UNSPLIT = "For other layouts, describe the model with --model, --tp and --pp instead of --trace."


def with_recorded_setup(asked: Scenario, trace: Trace) -> Scenario:
    """Fills in how the recorded loop was compiled and wrapped, and refuses what contradicts the recording."""
    loop, strategy = trace.loop, asked.strategy or recorded_strategy(trace)
    if loop.compile and asked.compile not in (None, loop.compile):
        raise InputError(
            f"the trace was recorded with --compile {loop.compile}, which cannot be undone or changed. "
            "Leave this out, or profile the model without torch.compile or CUDA graphs.",
            "--compile",
        )
    if "workers" in loop.unknown and asked.workers not in (None, 1) and asked.loader_ms_per_sample is None:
        raise InputError(
            "the profile does not show how many workers its loader had: evenly staggered ones look like one. "
            f"Add --loader-ms-per-sample {loop.loader_ms_per_sample:.4g} if it had one, or N times that for N.",
            "--workers",
        )
    if trace.shares_model and asked.strategy not in (None, "ddp"):
        raise InputError(f"{_shared(trace)}, so they are joined as recorded. {_UNSPLIT}", "--strategy")
    options = {name: getattr(loop, name) for name in DDP_OPTIONS}
    options["sharding"] = "hybrid" if is_hybrid(trace) else None
    recorded = {name: value for name, value in options.items() if value and strategy in with_option(name)}
    if compiled := loop.compile or loop.to_compile:
        recorded["compile"] = compiled
    if holds_one_count(trace) and not (asked.gpus_per_node and asked.nodes):
        recorded["gpus"] = trace.world_size
    return Scenario(**recorded | asked.given()) if recorded else asked


def recorded_strategy(trace: Trace) -> str:
    """Several ranks had a process each, unless the recorder noted otherwise."""
    noted = any("recorded under DataParallel" in warning for warning in trace.warnings)
    return trace.loop.strategy or ("dp" if noted or trace.world_size == 1 else "ddp")


def holds_one_count(trace: Trace) -> bool:
    """Tells whether the trace answers only for as many GPUs as it was recorded on."""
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


def plays_as_recorded(scenario: Scenario, trace: Trace) -> bool:
    """Tells whether the trace's own collectives must stand in for a strategy that cannot be simulated on it."""
    sizeless = not scenario.params and all(parameter.gradient is None for parameter in trace.parameters)
    same = scenario.gpus == trace.world_size > 1 and scenario.strategy == recorded_strategy(trace)
    return trace.shares_model or (sizeless and same)


def _shared(trace: Trace) -> str:
    return f"the {trace.world_size:,} recorded ranks share one model (tensor or pipeline parallelism)"
