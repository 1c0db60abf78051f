"""Errors against measured runs, for the terminal and as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from emulator.common.units import format_seconds
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.resolve import resolve
from emulator.report.text.table import format_table
from emulator.studies.memory_validation import MemoryOutcome, score_memory, score_memory_by_machine
from emulator.studies.validation import MIN_ROWS, Outcome, Score, mean_over_machines, score, score_by_machine

_WORST = 8


def format_scores(scores: Mapping[str, Score], first_column: str) -> str:
    rows = [[first_column, "rows", "median", "90th", "bias", "covered", "interval", "no overhead", "ring"]]
    for name, s in scores.items():
        ours = [f"{s.median_error:.1%}", f"{s.p90_error:.1%}", f"{s.bias:+.1%}"]
        naive = [f"{s.no_overhead_error:.1%}", f"{s.ring_error:.1%}"]
        rows.append([name, f"{s.rows:,}", *ours, f"{s.coverage:.0%}", f"±{s.interval_width:.0%}", *naive])
    return format_table(rows, "lrrrrrrrr")


def _worst(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return sorted(outcomes, key=lambda each: -abs(each.error))[:_WORST]


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:_WORST]) + (f" and {len(listed) - _WORST:,} more" if listed[_WORST:] else "")


def _subjects(outcomes: Sequence[Outcome]) -> str:
    """Each machine's GPUs and models, so that a default which stood in for a missing column shows."""
    named: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
    for each in outcomes:
        gpus, models = named.setdefault(each.run.machine, ({}, {}))
        setup = resolve(pin_baseline(each.run.scenario))
        gpus[setup.job.workload.gpu.label] = models[setup.trace.name] = None
    rows = [[machine, *map(_some, names)] for machine, names in named.items()]
    return format_table([["machine", "GPU", "models"], *rows], "lll")


def format_memory_scores(peaks: Sequence[MemoryOutcome]) -> str:
    scores = score_memory_by_machine(peaks)
    if len(scores) > 1:
        scores["(all rows)"] = score_memory(peaks)
    rows = [["memory", "allocated rows", "median", "bias", "ran, and we said so", "ran out, and we said so"]]
    for name, s in scores.items():
        errors = (
            [f"{s.allocated_rows:,}", f"{s.median_error:.1%}", f"{s.bias:+.1%}"]
            if s.allocated_rows
            else [""] * 3
        )
        counts = (s.ran_right, s.ran), (s.ran_out_right, s.ran_out)
        rows.append([name, *errors, *(f"{right:,} of {count:,}" if count else "" for right, count in counts)])
    return format_table(rows, "lrrrrr")


def format_validation(outcomes: Sequence[Outcome], peaks: Sequence[MemoryOutcome] = ()) -> str:
    parts = [_format_times(outcomes)] if outcomes else []
    return "\n\n".join([*parts, format_memory_scores(peaks)] if peaks else parts)


def _format_times(outcomes: Sequence[Outcome]) -> str:
    machines = score_by_machine(outcomes)
    scores = dict(machines)
    if len(machines) > 1:
        scores["(all rows)"] = score(outcomes)
        if mean := mean_over_machines(machines.values()):
            scores[f"(mean of machines with {MIN_ROWS}+ rows)"] = mean
    worst = [["worst rows", "", "measured", "predicted", "error"]] + [
        [
            each.run.where,
            each.label,
            format_seconds(each.run.seconds),
            format_seconds(each.predicted),
            f"{each.error:+.0%}",
        ]
        for each in _worst(outcomes)
    ]
    legend = (
        "Median and 90th percentile are of the absolute error. Bias above 0 means that we predict too slow.\n"
        "`covered` is the share of runs inside the 90% interval. The last two columns are the median errors of\n"
        "naive predictors: one GPU's time, and that plus the gradients' ring bytes over nominal bandwidth."
    )
    parts = [format_scores(scores, "machine"), legend, _subjects(outcomes), format_table(worst, "llrrr")]
    return "\n\n".join(parts)


def validation_record(outcomes: Sequence[Outcome], peaks: Sequence[MemoryOutcome] = ()) -> dict[str, Any]:
    def row(each: Outcome) -> dict[str, Any]:
        times = {
            "measured": each.run.seconds,
            "predicted": each.predicted,
            "low": each.low,
            "high": each.high,
        }
        about = {"where": each.run.where, "machine": each.run.machine, "label": each.label}
        unit = {"of": "epoch" if each.run.per_epoch else "step", "error": each.error}
        return about | unit | {f"{name}_seconds": value for name, value in times.items()}

    def peak(each: MemoryOutcome) -> dict[str, Any]:
        run = each.run
        measured = {"measured_bytes": run.allocated, "ran_out": run.ran_out}
        ours = {"predicted_bytes": each.predicted, "fits_memory": each.fits}
        return {"where": run.where, "machine": run.machine} | measured | ours

    machines = score_by_machine(outcomes)
    memory = peaks and {
        "overall": score_memory(peaks),
        "machines": score_memory_by_machine(peaks),
        "rows": [peak(each) for each in peaks],
    }
    return {
        "overall": score(outcomes) if outcomes else None,
        "machine_mean": mean_over_machines(machines.values()),
        "machines": machines,
        "worst": [row(each) for each in _worst(outcomes)],
        "rows": [row(each) for each in outcomes],
        "memory": memory or None,
    }
