"""Why an answer is what it is, in words: its bottleneck, its efficiency, and what it asks of the loader."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from emulator.prediction.predict import Prediction
from emulator.report.rates import in_tokens, period_name
from emulator.scenario.recorded import holds_one_count
from emulator.strategies.data_parallel import chunk_sizes, plans_again
from emulator.studies.efficiency import efficiency_lost
from emulator.trace.inputs import parse_input

_LEAST_LOSS, _MOST_CAUSES = 0.05, 4
_SUPERLINEAR = 1.005
_JPEG_MS, _JPEG_PIXELS = 4, 128**2
"""Pillow took 2.3 ms on one server core to decode, crop and normalise a 500 x 375 JPEG. Augmenting and
collating add to that."""
_LOSSES = {
    "upload": "copies from the host",
    "link": "transfers between the GPUs",
    "network": "the network",
    "host": "Python on the host",
    "loader": "the loader",
    "stragglers": "waiting for the slowest GPU",
    "bubble": "the pipeline's bubble",
    "start-up": "the epoch's first and last steps",
}
_WAITS = {
    "unexplained": "the GPU waits for something that the recording does not show",
    "wrapper": "the GPU waits for the strategy's own work",
    "slower ranks": "the GPU waits for ranks that come later",
}
_GAINS = {
    "compute": "each GPU computes its smaller batch faster per sample",
    "start-up": "one GPU loses more time to the epoch's first and last steps",
    "host": "one GPU spends longer per sample waiting for Python",
    "loader": "one GPU spends longer per sample waiting for its loader",
    "upload": "one GPU spends longer per sample on copies from the host",
}
_TRAFFIC = {
    "allgather": "the GPUs fetch the weights that the others keep",
    "reduce-scatter": "gradients are summed onto the GPU that updates them",
    "allreduce": "the replicas sum their gradients",
    "reduce": "gradients are summed onto GPU 0",
    "replicate": "GPU 0 sends its weights to the others",
    "tensor-parallel": "the GPUs that share a layer exchange activations in every block",
    "context-parallel": "the GPUs that share a sequence pass its keys and values round",
    "expert-parallel": "tokens travel to their experts and back",
    "send": "each stage hands activations or their gradients to its neighbour",
}


def _offload_binds(p: Prediction) -> bool:
    """Offloading uses the host's link and its CPU in turn, so neither alone says what takes the time."""
    return "offload" in p.phases and p.phases["offload"].seconds > p.step_seconds / 2


def bound_by(p: Prediction) -> str:
    """The text is short enough for a table's cell."""
    if _offload_binds(p):
        return "offload"
    return "host copies" if p.limited_by == "upload" else p.bottleneck


def bottleneck_text(p: Prediction) -> str:
    if _offload_binds(p):
        return (
            f"Bound by offloading ({p.phases['offload'].seconds / p.step_seconds:.0%} of the step): the GPUs "
            "wait for copies over PCIe, and for the CPU to update the weights."
        )
    share = f"{p.resources[p.bottleneck] / p.step_seconds:.0%} of the step"
    several = p.job.machine.gpus > 1
    transfers = f"all transfers take {share}" if several else share
    replicas = len(chunk_sizes(p.job.batch.size, p.job.machine.gpus)) if p.job.one_process else 1
    python = "the GPU waits for Python to launch its work"
    if replicas > 1:
        python = f"one process clones the model, and {replicas} threads share one GIL"
    if plans_again(p.job):
        python += " and plan each convolution again in every step"
    for name, wait in _WAITS.items():
        if name in p.phases and p.phases[name].seconds > p.resources["host"] / 2:
            python = wait
    crossing = "each batch" if p.job.habits.offload == "none" else "what is offloaded"
    return {
        "compute": f"Bound by compute ({share}).",
        "host": f"Bound by the host ({share}): {python}.",
        "upload": f"Bound by copies from the host ({transfers}): {crossing} must cross PCIe first.",
        "link": f"Bound by the link between the GPUs ({transfers}).",
        "network": f"Bound by the network ({share}): the GPUs wait for the other nodes.",
        "loader": f"Bound by the loader ({share}): the GPUs wait for batches.",
    }[p.limited_by]


def traffic_sentences(p: Prediction) -> list[str]:
    """Words the links' part in a language model's step, and the traffic that is most of it."""
    phases = {name: phase for name, phase in p.phases.items() if name in _TRAFFIC and phase.busy_seconds}
    if not phases or not in_tokens(p) or p.job.machine.gpus == 1:
        return []
    waited = p.estimate.traffic_share * p.step_seconds
    share = f"{waited / p.step_seconds:.0%}" if waited >= 0.01 * p.step_seconds else "under 1%"
    text = f"The step waits for traffic between the GPUs for {share} of its time"
    if (network := min(waited, p.resources["network"]) / p.step_seconds) >= 0.01:
        text += f" ({network:.0%} for the network)"
    most = max(phases, key=lambda name: phases[name].seconds)
    reason = _TRAFFIC[most]
    if most == "allgather" and "weights" in p.job.strategy.shards and p.job.pipeline.ranks == 1:
        reason += ", in every forward and backward pass"
    elif most == "allreduce" and p.job.pipeline.tied_bytes and most not in p.job.strategy.phases:
        reason = "the first and last stage sum the gradients of the embedding that both hold"
    elif most in ("allreduce", "reduce-scatter") and p.scenario["tuning"] != "full":
        reason += ", and only the adapters have any"
    return [f"{text}.", f"The largest part is {most}: {reason}."]


def loss_sentences(p: Prediction, lost: Mapping[str, float] | None) -> list[str]:
    if not lost or sum(lost.values()) < _LEAST_LOSS:
        return []
    undivided = "compute that more GPUs do not shorten"
    shown = [each for each in lost.items() if each[1] >= 0.01][:_MOST_CAUSES]
    parts = ", ".join(f"{share:.0%} to {_LOSSES.get(cause, undivided)}" for cause, share in shown)
    gained = -sum(share for share in lost.values() if share < 0)
    parts = parts.replace("the epoch's", f"the {period_name(p)}'s")
    back = f"; {gained:.0%} is won back, as {_gain(p, lost)}" if gained >= 0.02 else ""
    return [f"Against one GPU, {sum(lost.values()):.0%} of the time is lost: {parts}{back}."]


def _gain(p: Prediction, lost: Mapping[str, float]) -> str:
    cause = min(_GAINS, key=lambda name: lost.get(name, 0.0))
    if cause in ("compute", "host") and "optimizer" in p.job.strategy.shards:
        return "each GPU updates only its share of the weights"
    return _GAINS[cause]


def speedup_sentences(predictions: Sequence[Prediction]) -> list[str]:
    """Says what a reader must know beside a speedup, or in place of one."""
    several, sentences = [p for p in predictions if p.job.machine.gpus > 1], []
    if any(holds_one_count(p.job.workload.trace) for p in several):
        sentences.append("There is no speedup: the recording holds only one rank's part of the model.")
    # Few language models fit on one GPU, and MFU says how well theirs are used.
    elif any(p.speedup is None for p in several) and (
        any(p.speedup for p in several) or not in_tokens(*several)
    ):
        where = "No speedup is given where" if any(p.speedup for p in several) else "There is no speedup:"
        sentences.append(f"{where} one GPU cannot hold the model.")
    if any(p.speedup and p.fits_memory and p.one_gpu and not p.one_gpu.fits for p in several):
        sentences.append(
            "The speedup is over one GPU with enough memory: a real one would need a smaller batch."
        )
    above = {p.job.strategy.shards: p for p in several if (p.efficiency or 0) > _SUPERLINEAR}
    gains = dict.fromkeys(_gain(p, efficiency_lost(p) or {}) for p in above.values())
    return sentences + [f"The speedup passes the GPU count because {gain}." for gain in gains]


def loader_sentences(predictions: Sequence[Prediction]) -> list[str]:
    """Says what a loader must deliver to keep up with the fastest answer that assumes it does."""
    assuming = [p for p in predictions if p.scenario["loader_ms_per_sample"] is None and p.batch_known]
    if not assuming or in_tokens(*assuming):  # reading tokens takes next to nothing
        return []
    p = max(assuming, key=lambda each: each.samples_per_second / each.job.machine.hosts)
    rate = p.samples_per_second / p.job.machine.hosts
    shape = parse_input(p.scenario["input"] or 1)
    noun = "image" if len(shape.dims) == 3 else "sample"  # a spectrogram has two sides, and a video four
    each_ms = _JPEG_MS if noun == "image" and shape.size >= _JPEG_PIXELS else 1
    text = f"That takes {'up to ' * (len(assuming) > 1)}{rate:,.{0 if rate >= 10 else 1}f} {noun}s a second"
    text += " per host" * (p.job.machine.hosts > 1)
    if (cores := math.ceil(rate * each_ms / 1e3)) > 1:
        text += f": about {cores:,} CPU cores if each {noun} takes {each_ms} ms (--loader-ms-per-sample)"
    return [f"{text}."]
