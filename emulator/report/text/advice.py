"""Advice, and the verdict on a time that the user measured, in words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes
from emulator.report.text.table import format_table
from emulator.report.wording import flags_text, period_name, range_text, rate_figure, share_text
from emulator.studies.advice import WORTHWHILE, Advice, Suggestion
from emulator.studies.launches import keys_for
from emulator.trace.inputs import parse_input

if TYPE_CHECKING:
    from emulator.studies.observed import Cause, Observation

_SURELY_NOT_A_STEP = 20
"""A time of so many predicted steps is more likely an epoch."""
_HOW = {
    ("cudnn_v8", False): "set TORCH_CUDNN_V8_API_DISABLED=1",
    ("precision", "tf32"): 'torch.set_float32_matmul_precision("high"), which rounds more',
}
"""These say how a script sets a field's value, where the flag leaves that unclear."""


def findings(answer: Prediction, advice: Advice) -> Iterator[str]:
    """Names the bottleneck, and what follows from it."""
    yield causes.bottleneck_text(answer)
    if answer.fits_memory is False:  # where its time would go matters less than what would run
        return
    yield from causes.loss_sentences(answer, advice.efficiency_lost)
    if advice.fastest_gpus:
        yield f"More GPUs make this slower: {plural(advice.fastest_gpus, 'GPU')} would be faster."
    ceiling = advice.most_saved_by_link
    if ceiling is not None and ceiling < WORTHWHILE and answer.bottleneck not in ("link", "network"):
        what = "link or network" if answer.scenario["nodes"] > 1 else "link between the GPUs"
        yield f"A faster {what} would buy next to nothing: an infinitely fast one saves {share_text(ceiling)}."


def sections(answer: Prediction, advice: Advice) -> Iterator[tuple[str, list[list[str]]]]:
    """Gives sentences, each with the rows that it introduces, if any."""
    rows = [_row(answer, suggestion) for suggestion in advice.suggestions]
    if answer.fits_memory is not False:
        yield "Each of these, on its own, would help:" * bool(rows), rows
        return
    none = "No single change of batch, strategy, recomputation or offload fits, nor any combination that was tried."
    yield "What would fit and learn the same, the fastest first:" if rows else none, rows
    if rows and answer.scenario["gpus"] > 1:
        yield _link_part(advice.suggestions[0]), []
    if changing := advice.changing_result:
        yield "What would fit, but changes the result:", [_row(answer, suggestion) for suggestion in changing]
    if larger := advice.more_gpus:
        without = " without offloading" * bool(rows)
        yield f"{larger.changes['gpus']:,} GPUs would hold it{without}:", [_row(answer, larger)]
    elif not rows:
        fix = "`gpu-emulator plan` searches other splits."
        yield f"More GPUs, split as these are, did not fit either. {fix}", []


def _link_part(best: Suggestion) -> str:
    job, scenario = best.estimate.setup.job, best.estimate.setup.scenario
    across = job.machine.node_count > 1
    what = "the link and the network take" if across else "the link between the GPUs takes"
    if job.strategy.one_process or scenario.is_split:
        cause = ""
    elif "weights" in job.strategy.shards:
        cause = f": {job.strategy.label} gathers the weights for every micro-batch"
    elif scenario.tuning != "full":
        cause = ": each GPU keeps the frozen weights, and only the adapters' gradients cross"
    else:
        cause = ": the replicas sum their gradients"
    verdict = " A faster link would buy next to nothing." * (best.link_share < WORTHWHILE)
    if offload := best.estimate.phases.get("offload"):
        share = share_text(offload.seconds / best.step_seconds)
        verdict = f" Offloading, over PCIe and on the CPU, takes {share}."
    return f"With the first, {what} {share_text(best.link_share)} of the step{cause}.{verdict}"


def _row(answer: Prediction, suggestion: Suggestion) -> list[str]:
    """Gives the flags, the result, and the change in time."""
    changes, saved, after = suggestion.changes, suggestion.time_saved, suggestion.estimate.setup.scenario
    result = f"{rate_figure(suggestion.samples_per_second)} samples/s"
    if suggestion.epoch_seconds:
        result = f"{period_name(answer)} {format_seconds(suggestion.epoch_seconds)}"
    elif answer.completed.is_language:
        length = changes.get("seq_len") or parse_input(answer.scenario["input"]).size
        result = f"{suggestion.samples_per_second * length * after.sequences:,.0f} tokens/s"
    change = f"{abs(saved):.0%} {'less' if saved >= 0 else 'more'} time"
    if saved <= -1:
        change = f"{1 - saved:,.1f}× the time"
    if answer.fits_memory is False and suggestion.peak_memory_bytes:
        change += f", {format_bytes(suggestion.peak_memory_bytes)}"
    remarks = {
        "may need retuning": suggestion.global_batch != answer.job.step_samples and "gpus" not in changes,
        "needs host memory": changes.get("offload", "none") != "none",
        "a close call for memory": suggestion.estimate.close_call,
        f"under {after.framework}": after.framework != changes.get("framework", answer.scenario["framework"]),
        **{how: changes.get(name) == value for (name, value), how in _HOW.items()},
    }
    return [flags_text(changes), result, "; ".join([change, *filter(remarks.get, remarks)])]


def format_advice(answer: Prediction, advice: Advice) -> Iterator[str]:
    yield from findings(answer, advice)
    for sentence, rows in sections(answer, advice):
        yield sentence
        yield format_table([["", *row] for row in rows], "llrl")


def advice_record(answer: Prediction, advice: Advice) -> dict[str, object]:
    def record(suggestion: Suggestion) -> dict[str, object]:
        figures = {name: value for name, value in vars(suggestion).items() if name != "estimate"}
        keys = keys_for(answer, suggestion.changes)
        return {"flags": flags_text(suggestion.changes), **figures, "launch": keys}

    return {
        **vars(advice),
        "suggestions": [record(suggestion) for suggestion in advice.suggestions],
        "changing_result": [record(suggestion) for suggestion in advice.changing_result],
        "more_gpus": advice.more_gpus and record(advice.more_gpus),
    }


def _times(slowdown: float) -> str:
    factor = max(slowdown, 1 / slowdown)
    return f"{factor:,.{1 if factor < 10 else 0}f}× {'slower' if slowdown > 1 else 'faster'} than assumed"


def cause_text(answer: Prediction, cause: Cause) -> str:
    times = _times(cause.slowdown) if cause.slowdown else ""
    if cause.bus_bandwidth:
        rate = f"{cause.bus_bandwidth / 1e9:.3g} GB/s"
        return f"a {cause.resource} {times}, with {rate} of bus bandwidth at 64 MiB (check with nccl-tests)"
    if cause.samples_per_second:
        rate = f"{rate_figure(cause.samples_per_second)} samples/s in all" + (f", {times}" if times else "")
        return f"a loader that delivers {rate} (time the loader alone)"
    if cause.resource == "host":
        return f"a host that runs Python {times} (check with `gpu-emulator calibrate`)"
    if answer.asked.has_baseline:
        return f"GPUs that compute {times} (your baseline was scaled: check what it was measured with)"
    return f"GPUs that compute {times} (time one GPU, and give it as --baseline-ms)"


def verdict(answer: Prediction, seen: Observation) -> Iterator[str]:
    """Says whether the time is expected. The causes, if any, follow the last sentence."""
    expected, yours = seen.predicted_seconds, f"Your {seen.period} of {format_seconds(seen.seconds)}"
    predicted = f"{format_seconds(expected)} predicted {range_text(answer, expected)}"
    if seen.expected:
        yield f"{yours} is as expected: it lies in the range of the {predicted}."
        return
    ratio = seen.seconds / expected
    factor = f"{max(ratio, 1 / ratio):,.1f}× {'slower' if ratio > 1 else 'faster'}"
    yield f"{yours} is not expected: it is {factor} than the {predicted}."
    if seen.period_guessed and answer.step_seconds_high < seen.seconds < (answer.epoch_seconds_low or 0):
        other = "step" if seen.period == "epoch" else "epoch"
        yield f"If you timed one {other}, say so: --observed {seen.seconds:g}s/{other}."
    if answer.epoch_seconds is None and ratio > _SURELY_NOT_A_STEP:
        yield "If it is an epoch, add --samples or --dataset."
    elif not seen.causes:
        check = "the model, batch, precision and data set"
        check += ", and that the timer waits for the GPUs" * (ratio < 1)
        yield f"No plausible link, host or loader speed explains it. Check {check}."
    if seen.causes:
        yield "Any one of these would explain it:"


def format_observation(answer: Prediction, seen: Observation | None) -> Iterator[str]:
    if seen:
        yield from verdict(answer, seen)
        yield from (f"  {cause_text(answer, cause)}" for cause in seen.causes)
