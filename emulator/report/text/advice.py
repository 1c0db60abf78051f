"""Advice, and the verdict on a time that the user measured, in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from emulator.common.text import plural
from emulator.common.units import format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, wording
from emulator.report.text.table import format_table
from emulator.studies.advice import WORTHWHILE, Advice, Suggestion

if TYPE_CHECKING:
    from emulator.studies.observed import Cause, Observation

_SURELY_NOT_A_STEP = 20
"""Times the predicted step."""


def findings(p: Prediction, advice: Advice) -> list[str]:
    """The bottleneck, and what follows from it."""
    sentences = [causes.bottleneck_text(p), *causes.loss_sentences(p, advice.efficiency_lost)]
    ceiling = advice.most_saved_by_link
    if advice.fastest_gpus:
        sentences.append(f"More GPUs make this slower: {plural(advice.fastest_gpus, 'GPU')} would be faster.")
    if ceiling is not None and ceiling < WORTHWHILE and p.bottleneck not in ("link", "network"):
        what = "link or network" if p.scenario["nodes"] > 1 else "link between the GPUs"
        share = "under 1%" if ceiling < 0.01 else f"{ceiling:.0%}"
        sentences.append(f"A faster {what} would buy next to nothing: an infinitely fast one saves {share}.")
    return sentences


def suggestions_heading(p: Prediction, advice: Advice) -> str:
    if p.fits_memory is not False:
        return "Each of these, on its own, would help:" if advice.suggestions else ""
    if advice.suggestions:
        return "Each of these, on its own, would fit in memory:"
    return (
        "No single change of batch or strategy fits. Try more GPUs with --strategy fsdp, or --precision bf16."
    )


def suggestion_row(each: Suggestion) -> list[str]:
    """The flags, the result, and the change in time."""
    result = f"epoch {format_seconds(each.epoch_seconds)}" if each.epoch_seconds else None
    change = f"{abs(each.time_saved):.0%} {'less' if each.time_saved >= 0 else 'more'} time"
    if each.changes.keys() & {"batch_per_gpu", "global_batch"} and "accumulation" not in each.changes:
        change += "; may need retuning"
    return [wording.flags_text(each.changes), result or wording.rate_text(each.samples_per_second), change]


def format_advice(p: Prediction, advice: Advice) -> str:
    lines = [*findings(p, advice), suggestions_heading(p, advice)]
    if advice.suggestions:
        lines.append(format_table([["", *suggestion_row(each)] for each in advice.suggestions], "llrl"))
    return "\n".join(filter(None, lines))


def advice_record(advice: Advice) -> dict[str, object]:
    suggestions = [{"flags": wording.flags_text(each.changes), **vars(each)} for each in advice.suggestions]
    return {**vars(advice), "suggestions": suggestions}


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
    """Whether it is expected. The causes, if any, follow the last sentence."""
    like, ratio = seen.predicted_seconds, seen.seconds / seen.predicted_seconds
    low, high = (like * each / p.step_seconds for each in (p.step_seconds_low, p.step_seconds_high))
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
    return "\n".join([*verdict(p, seen), *(f"  {cause_text(p, each)}" for each in seen.causes)])
