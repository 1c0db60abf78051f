"""Why an answer is what it is, in words: its bottleneck, its efficiency and its failures."""

from collections.abc import Iterator, Mapping, Sequence

from emulator.common.text import plural
from emulator.common.units import format_seconds
from emulator.prediction.failures import USUAL_RESTART
from emulator.prediction.predict import Prediction
from emulator.report.wording import in_tokens, period_name, share_text
from emulator.scenario.recorded import holds_one_count
from emulator.strategies.data_parallel import chunk_sizes, plans_again
from emulator.studies.efficiency import efficiency_lost

_LEAST_LOSS, _MOST_CAUSES = 0.05, 4
_SUPERLINEAR = 1.005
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


def _offload_share(answer: Prediction) -> float:
    """Offloading uses the host's link and its CPU in turn, so neither alone says what takes the time."""
    return answer.phases["offload"].seconds / answer.step_seconds if "offload" in answer.phases else 0.0


def bound_by(answer: Prediction) -> str:
    """The text is short enough for a table's cell."""
    if _offload_share(answer) > 0.5:
        return "offload"
    return "host copies" if answer.limited_by == "upload" else answer.bottleneck


def bottleneck_text(answer: Prediction) -> str:
    if (offload := _offload_share(answer)) > 0.5:
        wait = "the GPUs wait for copies over PCIe, and for the CPU to update the weights"
        return f"Bound by offloading ({offload:.0%} of the step): {wait}."
    job, share = answer.job, f"{answer.resources[answer.bottleneck] / answer.step_seconds:.0%} of the step"
    transfers = f"all transfers take {share}" if job.machine.gpus > 1 else share
    python = "the GPU waits for Python to launch its work"
    if job.one_process and (replicas := len(chunk_sizes(job.batch.size, job.machine.gpus))) > 1:
        python = f"one process clones the model, and {replicas} threads share one GIL"
    if plans_again(job):
        python += " and plan each convolution again in every step"
    for name, wait in _WAITS.items():
        if name in answer.phases and answer.phases[name].seconds > answer.resources["host"] / 2:
            python = wait
    crossing = "each batch" if job.habits.offload == "none" else "what is offloaded"
    return {
        "compute": f"Bound by compute ({share}).",
        "host": f"Bound by the host ({share}): {python}.",
        "upload": f"Bound by copies from the host ({transfers}): {crossing} must cross PCIe first.",
        "link": f"Bound by the link between the GPUs ({transfers}).",
        "network": f"Bound by the network ({share}): the GPUs wait for the other nodes.",
        "loader": f"Bound by the loader ({share}): the GPUs wait for batches.",
    }[answer.limited_by]


def traffic_sentences(answer: Prediction) -> list[str]:
    """Words the links' part in a language model's step, and the traffic that is most of it."""
    job, waited = answer.job, answer.estimate.traffic_share
    phases = {name: phase for name, phase in answer.phases.items() if name in _TRAFFIC and phase.busy_seconds}
    if not phases or not in_tokens(answer) or job.machine.gpus == 1:
        return []
    text = f"The step waits for traffic between the GPUs for {share_text(waited)} of its time"
    if (network := min(waited, answer.resources["network"] / answer.step_seconds)) >= 0.01:
        text += f" ({network:.0%} for the network)"
    if sum(phase.seconds for phase in phases.values()) / answer.step_seconds > waited + _LEAST_LOSS:
        text += ". The rest of those phases is work on the GPU or the host, such as copies and casts"
    most = max(phases, key=lambda name: phases[name].seconds)
    reason = _TRAFFIC[most]
    if most == "allgather" and "weights" in job.strategy.shards and job.pipeline.ranks == 1:
        reason += ", in every forward and backward pass"
    elif most == "allreduce" and job.pipeline.tied_bytes and most not in job.strategy.phases:
        reason = "the first and last stage sum the gradients of the embedding that both hold"
    elif most in ("allreduce", "reduce-scatter") and answer.scenario["tuning"] != "full":
        reason += ", and only the adapters have any"
    return [f"{text}.", f"The largest part is {most}: {reason}."]


def loss_sentences(answer: Prediction, lost: Mapping[str, float] | None) -> list[str]:
    if not lost or sum(lost.values()) < _LEAST_LOSS:
        return []
    undivided = "compute that more GPUs do not shorten"
    shown = [(cause, share) for cause, share in lost.items() if share >= 0.01][:_MOST_CAUSES]
    parts = ", ".join(f"{share:.0%} to {_LOSSES.get(cause, undivided)}" for cause, share in shown)
    gained = -sum(share for share in lost.values() if share < 0)
    parts = parts.replace("the epoch's", f"the {period_name(answer)}'s")
    back = f"; {gained:.0%} is won back, as {_gain(answer, lost)}" if gained >= 0.02 else ""
    return [f"Against one GPU, {sum(lost.values()):.0%} of the time is lost: {parts}{back}."]


def _gain(answer: Prediction, lost: Mapping[str, float]) -> str:
    cause = min(_GAINS, key=lambda name: lost.get(name, 0.0))
    if cause in ("compute", "host") and "optimizer" in answer.job.strategy.shards:
        return "each GPU updates only its share of the weights"
    return _GAINS[cause]


def speedup_sentences(answers: Sequence[Prediction]) -> Iterator[str]:
    """Says what a reader must know beside a speedup, or in place of one."""
    several = [answer for answer in answers if answer.job.machine.gpus > 1]
    given = [answer for answer in several if answer.speedup]
    if any(holds_one_count(answer.job.workload.trace) for answer in several):
        yield "There is no speedup: the recording holds only one rank's part of the model."
    elif 0 < len(given) < len(several):
        yield "No speedup is given where one GPU cannot hold the model."
    elif not given and not in_tokens(*several):  # few language models fit on one, and they have MFU
        yield "There is no speedup: one GPU cannot hold the model."
    if any(answer.fits_memory and answer.one_gpu and not answer.one_gpu.fits for answer in given):
        yield "The speedup is over one GPU with enough memory: a real one would need a smaller batch."
    above = [answer for answer in given if (answer.efficiency or 0) > _SUPERLINEAR]
    kinds = {answer.job.strategy.shards: answer for answer in above}.values()
    for gain in dict.fromkeys(_gain(answer, efficiency_lost(answer) or {}) for answer in kinds):
        yield f"The speedup passes the GPU count because {gain}."


def failure_sentences(answer: Prediction) -> list[str]:
    if not (failures := answer.failures):
        return []
    expected = answer.expected_failures or 0
    in_all = f", so expect about {plural(round(expected), 'failure')}" * (expected >= 1)
    steps = plural(max(1, round(failures.interval_seconds / answer.step_seconds)), "step")
    return [
        f"Some GPU fails every {format_seconds(failures.apart_seconds)} on average{in_all}. "
        f"Failures and checkpoints take {1 - failures.goodput:.1%} of the time.",
        f"It is best to save a checkpoint every {format_seconds(failures.interval_seconds)} ({steps}). "
        f"Each stops the job for {format_seconds(failures.checkpoint_seconds)}, and a restart takes "
        f"{answer.scenario['restart'] or USUAL_RESTART} before it reads one.",
    ]
