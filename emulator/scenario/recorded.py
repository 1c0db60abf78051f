"""What a recording settles about a scenario, because its times cannot be taken apart again."""

from __future__ import annotations

from dataclasses import replace

from emulator.common.errors import InputError
from emulator.scenario.fields import Scenario
from emulator.strategies.registry import with_option
from emulator.trace.schema import Trace
from emulator.transforms.measured import is_hybrid, shard_ranks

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
    if is_hybrid(trace) and (s.strategy or recorded_strategy(trace)) in with_option("sharding"):
        s = replace(s, sharding=s.sharding or "hybrid")
    if not trace.shares_model:
        return s
    if s.strategy not in (None, "ddp"):
        raise InputError(f"{_shared(trace)}, so they are joined as recorded. {_UNSPLIT}", "--strategy")
    return s if s.gpus or (s.gpus_per_node and s.nodes) else replace(s, gpus=trace.world_size)


def recorded_strategy(trace: Trace) -> str:
    """Several ranks had a process each, unless the recorder noted otherwise."""
    one_process = trace.world_size == 1 or any(
        "recorded under DataParallel" in each for each in trace.warnings
    )
    return trace.loop.strategy or ("dp" if one_process else "ddp")


def optimizer_shards(s: Scenario, trace: Trace) -> int:
    """A strategy shards over a whole node. Where one node stands for a hybrid run, ranks keep their recorded share."""
    kept = is_hybrid(trace) and (s.sharding, s.nodes) == ("hybrid", 1)
    return max(shard_ranks(trace), s.gpus or 1) if kept else shard_ranks(trace)


def crosses_devices(trace: Trace, s: Scenario) -> bool:
    """Whether times that were measured on a CPU answer for a GPU, or the reverse. `s` must name its GPU."""
    return bool(trace.measurements and trace.gpu) and (trace.gpu == "cpu") != (s.gpu == "cpu")


def check_recorded_gpus(trace: Trace, gpus: int) -> None:
    if trace.shares_model and gpus != trace.world_size:
        raise InputError(
            f"{_shared(trace)}, so the trace holds only one rank's part and answers only for "
            f"--gpus {trace.world_size}. {_UNSPLIT}",
            "--gpus",
        )


def plays_as_recorded(s: Scenario, trace: Trace) -> bool:
    """Whether the trace's own collectives must stand in for a strategy that cannot be simulated on it."""
    sizeless = not s.params and all(each.gradient is None for each in trace.parameters)
    same = s.gpus == trace.world_size > 1 and s.strategy == recorded_strategy(trace)
    return trace.shares_model or (sizeless and same)


def _shared(trace: Trace) -> str:
    return f"the {trace.world_size:,} recorded ranks share one model (tensor or pipeline parallelism)"
