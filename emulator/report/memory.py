"""Memory in words: the fullest GPU, the parts of each peak, and what offloading asks of the host."""

from collections.abc import Mapping
from itertools import groupby

from emulator.common.units import format_bytes
from emulator.prediction.predict import Prediction


def peak_text(answer: Prediction) -> str:
    if not answer.peak_memory_bytes:
        return "unknown"
    remark = "does not fit" if answer.fits_memory is False else answer.memory_close_call and "a close call"
    return format_bytes(answer.peak_memory_bytes) + f" ({remark})" * bool(remark)


def verdict_text(answer: Prediction) -> str:
    """This leads the answer for a job that does not fit, and is empty for any other."""
    peak, capacity = answer.peak_memory_bytes, answer.memory_capacity_bytes
    if answer.fits_memory or not (peak and capacity):
        return ""
    verdict = "Probably does not fit" if answer.memory_close_call else "Does not fit"
    needs = format_bytes(peak) + " beside CUDA's own overhead" * (peak < capacity)
    note = "The times are for GPUs with enough memory."
    return f"{verdict}: a GPU needs {needs}, and has {format_bytes(capacity)}. {note}"


def memory_text(answer: Prediction) -> str:
    used, peak, capacity = answer.memory_bytes, answer.peak_memory_bytes, answer.memory_capacity_bytes
    if used is None or peak is None:
        return "unknown: the trace does not say what backward keeps"
    text = format_bytes(used[0])
    if stages := answer.stage_memory_bytes:
        text = f"{format_bytes(max(stages))} on the fullest GPU (stage {stages.index(max(stages))}),"
    elif len(used) > 1:
        others = format_bytes(max(used[1:]))
        text += " per GPU" if others == text else f" on GPU 0, {others} on the others,"
    if capacity is None:
        return f"{text.rstrip(',')}; what this GPU holds is unknown"
    text += f" of {format_bytes(capacity)}"
    doubt = ", but it is a close call" * bool(answer.memory_close_call)
    if answer.fits_memory:
        return text + f": fits{doubt}" * bool(doubt)
    return f"{text}: does not fit" + " beside CUDA's own overhead" * (peak < capacity) + doubt


def memory_groups(answer: Prediction, most: int) -> dict[str, Mapping[str, float]]:
    """Gives the parts of memory for each run of neighbouring GPUs or stages that hold the same.

    Of more than `most` runs, it keeps the first ones, the fullest and the last.
    """
    stages = [stage.parts for stage in answer.estimate.memory.stages] if answer.estimate.memory else []
    renamed = {"buckets": "gathered weights"} if "gradients" in answer.job.strategy.shards else {}
    held: list[Mapping[str, float]] = [*(stages or answer.memory_parts or ())]
    groups: dict[str, Mapping[str, float]] = {}
    for parts, run in groupby(range(len(held)), held.__getitem__):
        (first, *rest), noun = run, "stage" if stages else "GPU"
        name = f"{noun}s {first} to {rest[-1]}" if rest else f"{noun} {first}"
        if 1 + len(rest) == len(held) and answer.scenario["gpus"] > 1:
            name = "each GPU"
        groups[name] = {renamed.get(part, part): size for part, size in parts.items()}
    if len(names := list(groups)) > most:
        names = [*names[: most - 2], max(names, key=lambda name: sum(groups[name].values())), names[-1]]
    return {name: groups[name] for name in names}


def host_text(answer: Prediction) -> str:
    """This is empty without offloading."""
    if not answer.host_memory_bytes:
        return ""
    where = " in each host" * (answer.job.machine.hosts > 1)
    return f"offloading takes about {format_bytes(answer.host_memory_bytes)} of host memory{where}"
