"""Errors against measured runs, for the terminal and as JSON."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from emulator.common.units import format_seconds
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.resolve import resolve
from emulator.report.text.table import format_table, paragraphs
from emulator.studies.memory_validation import MemoryOutcome, score_memory, score_memory_by_machine
from emulator.studies.validation import MIN_ROWS, Outcome, Score, mean_over_machines, score, score_by_machine

_WORST = 8
_LEGEND = (
    "Median and 90th percentile are of the absolute error. Bias above 0 means that we predict too slow.\n"
    "`covered` is the share of runs inside the 90% interval. The last two columns are the median errors of\n"
    "naive predictors: one GPU's time, and that plus the gradients' ring bytes over nominal bandwidth."
)


def format_scores(scores: Mapping[str, Score], first_column: str) -> str:
    rows = [[first_column, "rows", "median", "90th", "bias", "covered", "interval", "no overhead", "ring"]]
    for name, scored in scores.items():
        ours = f"{scored.median_error:.1%}", f"{scored.p90_error:.1%}", f"{scored.bias:+.1%}"
        interval = f"{scored.coverage:.0%}", f"±{scored.interval_width:.0%}"
        naive = f"{scored.no_overhead_error:.1%}", f"{scored.ring_error:.1%}"
        rows.append([name, f"{scored.rows:,}", *ours, *interval, *naive])
    return format_table(rows, "lrrrrrrrr")


def _worst(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return sorted(outcomes, key=lambda outcome: -abs(outcome.error))[:_WORST]


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:_WORST]) + (f" and {len(listed) - _WORST:,} more" if listed[_WORST:] else "")


def _subjects(outcomes: Sequence[Outcome]) -> str:
    """Lists each machine's GPUs and models, so that a default which stood in for a missing column shows."""
    named: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
    for outcome in outcomes:
        gpus, models = named.setdefault(outcome.run.machine, ({}, {}))
        setup = resolve(pin_baseline(outcome.run.scenario))
        gpus[setup.job.workload.gpu.label] = models[setup.trace.name] = None
    rows = [[machine, *map(_some, names)] for machine, names in named.items()]
    return format_table([["machine", "GPU", "models"], *rows], "lll")


def format_memory_scores(peaks: Sequence[MemoryOutcome]) -> str:
    scores = score_memory_by_machine(peaks)
    if len(scores) > 1:
        scores["(all rows)"] = score_memory(peaks)
    rows = [["memory", "allocated rows", "median", "bias", "ran, and we said so", "ran out, and we said so"]]
    for name, scored in scores.items():
        errors = [""] * 3
        if scored.allocated_rows:
            errors = [f"{scored.allocated_rows:,}", f"{scored.median_error:.1%}", f"{scored.bias:+.1%}"]
        counts = (scored.ran_right, scored.ran), (scored.ran_out_right, scored.ran_out)
        rows.append([name, *errors, *(f"{right:,} of {count:,}" if count else "" for right, count in counts)])
    return format_table(rows, "lrrrrr")


def format_validation(outcomes: Sequence[Outcome], peaks: Sequence[MemoryOutcome] = ()) -> str:
    times = _format_times(outcomes) if outcomes else ""
    return paragraphs(times, format_memory_scores(peaks) if peaks else "")


def _format_times(outcomes: Sequence[Outcome]) -> str:
    machines = score_by_machine(outcomes)
    scores = dict(machines)
    if len(machines) > 1:
        scores["(all rows)"] = score(outcomes)
        if mean := mean_over_machines(machines.values()):
            scores[f"(mean of machines with {MIN_ROWS}+ rows)"] = mean
    worst = [["worst rows", "", "measured", "predicted", "error"]]
    for outcome in _worst(outcomes):
        times = map(format_seconds, (outcome.run.seconds, outcome.predicted))
        worst.append([outcome.run.where, outcome.label, *times, f"{outcome.error:+.0%}"])
    table = format_scores(scores, "machine")
    return paragraphs(table, _LEGEND, _subjects(outcomes), format_table(worst, "llrrr"))


def validation_record(outcomes: Sequence[Outcome], peaks: Sequence[MemoryOutcome] = ()) -> dict[str, Any]:
    def row(outcome: Outcome) -> dict[str, Any]:
        run = outcome.run
        about = {"where": run.where, "machine": run.machine, "label": outcome.label}
        unit = {"of": "epoch" if run.per_epoch else "step", "error": outcome.error}
        times = {"measured_seconds": run.seconds, "predicted_seconds": outcome.predicted}
        return about | unit | times | {"low_seconds": outcome.low, "high_seconds": outcome.high}

    def peak(outcome: MemoryOutcome) -> dict[str, Any]:
        run = outcome.run
        measured = {"measured_bytes": run.allocated, "ran_out": run.ran_out}
        ours = {"predicted_bytes": outcome.predicted, "fits_memory": outcome.fits}
        return {"where": run.where, "machine": run.machine} | measured | ours

    machines = score_by_machine(outcomes)
    memory = peaks and {
        "overall": score_memory(peaks),
        "machines": score_memory_by_machine(peaks),
        "rows": list(map(peak, peaks)),
    }
    return {
        "overall": score(outcomes) if outcomes else None,
        "machine_mean": mean_over_machines(machines.values()),
        "machines": machines,
        "worst": [row(outcome) for outcome in _worst(outcomes)],
        "rows": [row(outcome) for outcome in outcomes],
        "memory": memory or None,
    }
