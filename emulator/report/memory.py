"""Memory in words: the fullest GPU, the parts of each peak, and what offloading asks of the host."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby

from emulator.common.units import format_bytes
from emulator.prediction.predict import Prediction

Group = tuple[str, Mapping[str, float]]


def peak_text(p: Prediction) -> str:
    if not p.peak_memory_bytes:
        return "unknown"
    remark = (
        " (a close call)" * bool(p.memory_close_call) if p.fits_memory is not False else " (does not fit)"
    )
    return format_bytes(p.peak_memory_bytes) + remark


def verdict_text(p: Prediction) -> str:
    """This leads the answer for a job that does not fit, and is empty for any other."""
    if p.fits_memory or not (p.peak_memory_bytes and (capacity := p.memory_capacity_bytes)):
        return ""
    verdict = "Probably does not fit" if p.memory_close_call else "Does not fit"
    beside = " beside CUDA's own overhead" * (p.peak_memory_bytes < capacity)
    return (
        f"{verdict}: a GPU needs {format_bytes(p.peak_memory_bytes)}{beside}, and has {format_bytes(capacity)}. "
        "The times are for GPUs with enough memory."
    )


def memory_text(p: Prediction) -> str:
    used = p.memory_bytes
    if used is None or p.peak_memory_bytes is None:
        return "unknown: the trace does not say what backward keeps"
    text = format_bytes(used[0])
    if stages := p.stage_memory_bytes:
        text = f"{format_bytes(max(stages))} on the fullest GPU (stage {stages.index(max(stages))}),"
    elif len(used) > 1:
        others = format_bytes(max(used[1:]))
        text += " per GPU" if others == text else f" on GPU 0, {others} on the others,"
    if p.memory_capacity_bytes is None:
        return f"{text.rstrip(',')}; what this GPU holds is unknown"
    capacity = format_bytes(p.memory_capacity_bytes)
    doubt = ", but it is a close call" * bool(p.memory_close_call)
    if p.fits_memory:
        return f"{text} of {capacity}" + f": fits{doubt}" * bool(doubt)
    narrowly = p.peak_memory_bytes < p.memory_capacity_bytes
    return f"{text} of {capacity}: does not fit" + " beside CUDA's own overhead" * narrowly + doubt


def reserved_text(p: Prediction) -> str:
    """This is empty for a job that would not get so far."""
    if not (p.fits_memory and p.reserved_memory_bytes):
        return ""
    return f"the allocator reserves about {format_bytes(p.reserved_memory_bytes)}"


def memory_groups(p: Prediction) -> list[Group]:
    """Groups neighbouring GPUs or stages that hold the same, and gives each group's name and parts."""
    stages = [stage.parts for stage in p.estimate.memory.stages] if p.estimate.memory else []
    renamed = {"buckets": "gathered weights"} if "gradients" in p.job.strategy.shards else {}
    held: list[Mapping[str, float]] = [*(stages or p.memory_parts or ())]
    parts = [{renamed.get(name, name): size for name, size in each.items()} for each in held]
    runs = [[index for index, _ in run] for _, run in groupby(enumerate(parts), lambda each: each[1])]
    if len(runs) == 1 and p.scenario["gpus"] > 1:
        return [("each GPU", parts[0])]
    noun = "stage" if stages else "GPU"
    return [
        (f"{noun}s {run[0]} to {run[-1]}" if run[1:] else f"{noun} {run[0]}", parts[run[0]]) for run in runs
    ]


def total(group: Group) -> float:
    return sum(group[1].values())


def telling_groups(p: Prediction, most: int) -> list[Group]:
    """Of more than `most` groups, this keeps the first ones, the fullest and the last."""
    groups = memory_groups(p)
    if len(groups) <= most:
        return groups
    kept = {*range(most - 2), groups.index(max(groups, key=total)), len(groups) - 1}
    return [groups[index] for index in sorted(kept)]


def host_text(p: Prediction) -> str:
    """This is empty without offloading."""
    if not p.host_memory_bytes:
        return ""
    where = " in each host" * (p.job.machine.hosts > 1)
    return f"offloading takes about {format_bytes(p.host_memory_bytes)} of host memory{where}"
