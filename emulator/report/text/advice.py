"""Advice, and the verdict on a time that the user measured, in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, wording
from emulator.report.text.table import format_table
from emulator.studies.advice import WORTHWHILE, Advice, Suggestion
from emulator.studies.launches import keys_for
from emulator.trace.inputs import parse_input

if TYPE_CHECKING:
    from emulator.studies.observed import Cause, Observation

_SURELY_NOT_A_STEP = 20
"""Times the predicted step."""
_HOW = {
    ("cudnn_v8", False): "set TORCH_CUDNN_V8_API_DISABLED=1",
    ("precision", "tf32"): 'torch.set_float32_matmul_precision("high"), which rounds more',
}
"""What a script does for a field's value, where the flag does not say."""


def findings(p: Prediction, advice: Advice) -> list[str]:
    """Names the bottleneck, and what follows from it."""
    if p.fits_memory is False:  # where its time would go matters less than what would run
        return [causes.bottleneck_text(p)]
    sentences = [causes.bottleneck_text(p), *causes.loss_sentences(p, advice.efficiency_lost)]
    ceiling = advice.most_saved_by_link
    if advice.fastest_gpus:
        sentences.append(f"More GPUs make this slower: {plural(advice.fastest_gpus, 'GPU')} would be faster.")
    if ceiling is not None and ceiling < WORTHWHILE and p.bottleneck not in ("link", "network"):
        what = "link or network" if p.scenario["nodes"] > 1 else "link between the GPUs"
        sentences.append(
            f"A faster {what} would buy next to nothing: an infinitely fast one saves {_share(ceiling)}."
        )
    return sentences


def _share(share: float) -> str:
    return "under 1%" if share < 0.01 else f"{share:.0%}"


def sections(p: Prediction, advice: Advice) -> list[tuple[str, list[list[str]]]]:
    """Gives sentences, each with the rows that it introduces, if any."""

    def rows(*suggestions: Suggestion) -> list[list[str]]:
        return [suggestion_row(p, suggestion) for suggestion in suggestions]

    if p.fits_memory is not False:
        return [("Each of these, on its own, would help:", rows(*advice.suggestions))] * bool(
            advice.suggestions
        )
    heading = "No single change of batch, strategy, recomputation or offload fits, nor any combination that was tried."
    if advice.suggestions:
        heading = "What would fit and learn the same, the fastest first:"
    found = [(heading, rows(*advice.suggestions))]
    if advice.suggestions and p.scenario["gpus"] > 1:
        found.append((_link_part(advice.suggestions[0]), []))
    if advice.changing_result:
        found.append(("What would fit, but changes the result:", rows(*advice.changing_result)))
    if larger := advice.more_gpus:
        without = " without offloading" * bool(advice.suggestions)
        found.append((f"{larger.changes['gpus']:,} GPUs would hold it{without}:", rows(larger)))
    elif not advice.suggestions:
        found.append(
            (
                "More GPUs, split as these are, did not fit either. `gpu-emulator plan` searches other splits.",
                [],
            )
        )
    return found


def _link_part(best: Suggestion) -> str:
    job, s = best.estimate.setup.job, best.estimate.setup.scenario
    what = (
        "the link and the network take" if job.machine.node_count > 1 else "the link between the GPUs takes"
    )
    if "weights" in job.strategy.shards:
        cause = f"{job.strategy.label} gathers the weights for every micro-batch"
    elif s.tuning != "full":
        cause = "each GPU keeps the frozen weights, and only the adapters' gradients cross"
    else:
        cause = "the replicas sum their gradients"
    plain = not (job.strategy.one_process or s.is_split)
    verdict = " A faster link would buy next to nothing." * (best.link_share < WORTHWHILE)
    if offload := best.estimate.phases.get("offload"):
        verdict = (
            f" Offloading, over PCIe and on the CPU, takes {_share(offload.seconds / best.step_seconds)}."
        )
    return f"With the first, {what} {_share(best.link_share)} of the step{f': {cause}' * plain}.{verdict}"


def suggestion_row(p: Prediction, each: Suggestion) -> list[str]:
    """Gives the flags, the result, and the change in time."""
    result = wording.rate_text(each.samples_per_second)
    if each.epoch_seconds:
        whole = p.scenario["tokens"] and (p.scenario["epochs"] or 1) == 1
        result = f"{'job' if whole else 'epoch'} {format_seconds(each.epoch_seconds)}"
    elif p.scenario["layers"]:
        length = each.changes.get("seq_len") or parse_input(p.scenario["input"]).size
        tokens = length * each.estimate.setup.scenario.sequences
        result = f"{each.samples_per_second * tokens:,.0f} tokens/s"
    change = f"{abs(each.time_saved):.0%} {'less' if each.time_saved >= 0 else 'more'} time"
    if each.time_saved <= -1:
        change = f"{1 - each.time_saved:,.1f}× the time"
    if p.fits_memory is False and each.peak_memory_bytes:
        change += f", {format_bytes(each.peak_memory_bytes)}"
    if each.global_batch != p.job.step_samples and "gpus" not in each.changes:
        change += "; may need retuning"
    change += "; needs host memory" * (each.changes.get("offload", "none") != "none")
    change += "; a close call for memory" * each.estimate.close_call
    after = each.estimate.setup.scenario.framework
    change += f"; under {after}" * (after != p.scenario["framework"] and "framework" not in each.changes)
    change += "".join(f"; {how}" for (name, value), how in _HOW.items() if each.changes.get(name) == value)
    return [wording.flags_text(each.changes), result, change]


def format_advice(p: Prediction, advice: Advice) -> str:
    lines = findings(p, advice)
    for sentence, rows in sections(p, advice):
        lines += [sentence, format_table([["", *row] for row in rows], "llrl") if rows else ""]
    return "\n".join(filter(None, lines))


def advice_record(p: Prediction, advice: Advice) -> dict[str, object]:
    def record(each: Suggestion) -> dict[str, object]:
        figures = {name: value for name, value in vars(each).items() if name != "estimate"}
        return {"flags": wording.flags_text(each.changes), **figures, "launch": keys_for(p, each.changes)}

    return {
        **vars(advice),
        "suggestions": [record(suggestion) for suggestion in advice.suggestions],
        "changing_result": [record(suggestion) for suggestion in advice.changing_result],
        "more_gpus": advice.more_gpus and record(advice.more_gpus),
    }


def _times(slowdown: float) -> str:
    factor = max(slowdown, 1 / slowdown)
    return f"{factor:,.{1 if factor < 10 else 0}f}× {'slower' if slowdown > 1 else 'faster'} than assumed"


def cause_text(p: Prediction, cause: Cause) -> str:
    times = _times(cause.slowdown) if cause.slowdown else ""
    if cause.bus_bandwidth:
        rate = f"{cause.bus_bandwidth / 1e9:.3g} GB/s"
        return f"a {cause.resource} {times}, with {rate} of bus bandwidth at 64 MiB (check with nccl-tests)"
    if cause.samples_per_second:
        rate = wording.rate_text(cause.samples_per_second) + " in all" + (f", {times}" if times else "")
        return f"a loader that delivers {rate} (time the loader alone)"
    if cause.resource == "host":
        return f"a host that runs Python {times} (check with `gpu-emulator calibrate`)"
    if p.asked.has_baseline:
        return f"GPUs that compute {times} (your baseline was scaled: check what it was measured with)"
    return f"GPUs that compute {times} (time one GPU, and give it as --baseline-ms)"


def verdict(p: Prediction, seen: Observation) -> list[str]:
    """Says whether the time is expected. The causes, if any, follow the last sentence."""
    like, ratio = seen.predicted_seconds, seen.seconds / seen.predicted_seconds
    low, high = (like * bound / p.step_seconds for bound in (p.step_seconds_low, p.step_seconds_high))
    yours = f"Your {seen.period} of {format_seconds(seen.seconds)}"
    predicted = f"{format_seconds(like)} predicted ({wording.range_text(low, high, like)})"
    if seen.expected:
        return [f"{yours} is as expected: it lies in the range of the {predicted}."]
    factor = f"{max(ratio, 1 / ratio):,.1f}× {'slower' if ratio > 1 else 'faster'}"
    sentences = [f"{yours} is not expected: it is {factor} than the {predicted}."]
    if seen.period_guessed and p.step_seconds_high < seen.seconds < (p.epoch_seconds_low or 0):
        other = "step" if seen.period == "epoch" else "epoch"
        sentences.append(f"If you timed one {other}, say so: --observed {seen.seconds:g}s/{other}.")
    if p.epoch_seconds is None and ratio > _SURELY_NOT_A_STEP:
        sentences.append("If it is an epoch, add --samples or --dataset.")
    elif not seen.causes:
        fix = "the model, batch, precision and data set" + (
            ", and that the timer waits for the GPUs" * (ratio < 1)
        )
        sentences.append(f"No plausible link, host or loader speed explains it. Check {fix}.")
    return sentences + ["Any one of these would explain it:"] * bool(seen.causes)


def format_observation(p: Prediction, seen: Observation) -> str:
    return "\n".join([*verdict(p, seen), *(f"  {cause_text(p, cause)}" for cause in seen.causes)])
