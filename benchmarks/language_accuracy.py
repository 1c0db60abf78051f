"""The language models' part of `make accuracy`. Each row is predicted with its cluster left out of the fit."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from emulator.calibrate.runs import fit_machine
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.report.text.table import format_table
from emulator.report.text.validation import format_memory_scores
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.preference import Merits, preferred
from emulator.studies.memory_validation import MemoryOutcome, judge_memory
from emulator.studies.validation import MIN_ROWS, Outcome, judge
from tools.cross_validation import interval_factor, shipped_folds
from tools.published import cluster_of, published, published_memory, weak_scaling

Tables = Iterator[tuple[str, list[Outcome]]]
_CALIBRATION_RUNS, _MOST_TESTED = 12, 24


def _merits(row: Outcome, estimates: dict[Outcome, Estimate]) -> Merits:
    """The time is the held-out fit's. No fitted constant bears on memory."""
    return Merits(
        row.predicted, Layout.of(estimates[row].setup.scenario).complexity, estimates[row].close_call
    )


def regrets(outcomes: Iterable[Outcome]) -> dict[str, list[float]]:
    """In each sweep of layouts: how much longer the one that `plan` would choose took than the fastest."""
    sweeps = defaultdict(list)
    for outcome in (
        outcome for outcome in outcomes if outcome.run.machine.startswith(("vtrain", "hf-nanotron"))
    ):
        s = outcome.run.scenario
        samples = (s.batch_per_gpu or 1) * (s.accumulation or 1) * (s.gpus or 1) // s.replica_gpus
        sweeps[outcome.run.machine, s.layers, s.hidden, s.gpus, samples].append(outcome)
    found = defaultdict(list)
    for (machine, *_), rows in sweeps.items():
        if rows[1:]:
            estimates = {row: Estimate(resolve(row.run.scenario)) for row in rows}
            chosen = preferred(
                [row for row in rows if estimates[row].fits] or rows, partial(_merits, estimates=estimates)
            )
            found[machine].append(chosen.run.seconds / min(outcome.run.seconds for outcome in rows) - 1)
    return found


def _format_regrets(outcomes: list[Outcome]) -> str:
    rows = [
        [machine, str(len(own)), f"{np.mean(own):.1%}", f"{max(own):.1%}"]
        for machine, own in regrets(outcomes).items()
    ]
    return format_table([["our first choice over the fastest", "sweeps", "mean", "worst"], *rows], "lrrr")


def _format_verdicts(peaks: list[MemoryOutcome]) -> str:
    counts = Counter((peak.fits, peak.close_call, peak.run.ran_out) for peak in peaks)
    names = {"fits": (True, False), "fits, a close call": (True, True)}
    names |= {"does not fit, a close call": (False, True), "does not fit": (False, False)}
    rows = [[name, *(str(counts[(*key, out)]) for out in (False, True))] for name, key in names.items()]
    return format_table([["we said", "ran", "ran out"], *rows], "lrr")


def _format_weak_scaling(outcomes: list[Outcome]) -> str:
    predicted, growth = {outcome.run: outcome.predicted for outcome in outcomes}, defaultdict(list)
    for few, many in weak_scaling(predicted):
        growth[few.machine].append((many.seconds / few.seconds - 1, predicted[many] / predicted[few] - 1))
    rows = [
        [machine, str(len(own)), *(f"{figure:+.1%}" for figure in np.median(own, axis=0))]
        for machine, own in growth.items()
    ]
    return format_table(
        [["weak scaling: the step's growth", "series", "measured", "predicted"], *rows], "lrrr"
    )


@cache
def _judged() -> tuple[list[Outcome], list[Outcome], list[MemoryOutcome]]:
    """A row's time and memory are worked out together, while its traces are cached."""
    peaks, timed = [], dict[str, list[Outcome]]()
    for name in ("pretrain", "finetune", "pretrain-memory", "finetune-oom"):
        runs = {run.where: run for run in published(name)} if name in ("pretrain", "finetune") else {}
        for row in published_memory(name):
            if row.where in runs:
                timed.setdefault(name, []).append(judge(runs[row.where], shipped_folds()[row.machine]))
            peaks.append(judge_memory(row))
    return timed["pretrain"], timed["finetune"], list(filter(None, peaks))


@cache
def _frontier() -> tuple[list[Outcome], list[MemoryOutcome]]:
    """Rows that differ only in their container are one scenario, which is worked out once."""
    timed, peaks, known = [], [], dict[object, tuple[Outcome, MemoryOutcome | None]]()
    for run, row in zip(published("frontier"), published_memory("frontier"), strict=True):
        if (key := (run.machine, run.scenario)) not in known:
            known[key] = judge(run, shipped_folds()[run.machine]), judge_memory(row)
        outcome, peak = known[key]
        timed.append(replace(outcome, run=run))
        peaks += [replace(peak, run=row)] if peak else []
    return timed, peaks


def fits_with_open_settings(peak: MemoryOutcome) -> bool:
    """NVIDIA's tables do not say, row by row, what was recomputed or offloaded."""
    if peak.fits or cluster_of(peak.run.machine) != "nv":
        return peak.fits
    lean = peak.run.scenario.but(recompute="full", fused_loss=True)
    return bool((other := judge_memory(replace(peak.run, scenario=lean))) and other.fits)


def _format_memory(others: list[MemoryOutcome], frontier: list[MemoryOutcome]) -> str:
    """Scores the two sets as wholes. `gpu-emulator validate` scores a file's machines."""
    pooled = [
        replace(peak, run=replace(peak.run, machine=name))
        for name, peaks in (("pre-training, fine-tuning", others), ("frontier", frontier))
        for peak in peaks
    ]
    fitting = sum(map(fits_with_open_settings, frontier))
    return (
        f"{format_memory_scores(pooled)}\nWith full recomputation and a fused loss where the source "
        f"leaves them open, {fitting} of {len(frontier)} frontier runs fit."
    )


def other_checks() -> str:
    """Of memory, of the ranking of layouts, and of weak scaling."""
    pretrain, _, peaks = _judged()
    return "\n\n".join(
        (
            _format_memory(peaks, _frontier()[1]),
            _format_verdicts(peaks),
            _format_regrets(pretrain),
            _format_weak_scaling(pretrain),
        )
    )


def from_names() -> Tables:
    pretrain, finetune, _ = _judged()
    print(other_checks(), end="\n\n")
    print(f"These errors ask for {interval_factor(pretrain + finetune):.2f} times the shipped multiplier.\n")
    yield "pre-training", pretrain
    yield (
        "pre-training with FSDP",
        [outcome for outcome in pretrain if outcome.run.scenario.strategy == "fsdp"],
    )
    yield "fine-tuning", finetune
    yield "frontier", _frontier()[0]


def with_past_runs() -> Tables:
    """On each machine with rows to spare: `calibrate --runs` on a draw of 12, and then a draw of the others."""
    for name, file in (("pre-training", "pretrain"), ("fine-tuning", "finetune"), ("frontier", "frontier")):
        outcomes = []
        for machine in dict.fromkeys(run.machine for run in published(file)):
            own = [run for run in published(file) if run.machine == machine]
            drawn = [own[index] for index in np.random.default_rng(1).permutation(len(own))]
            if len(tested := drawn[_CALIBRATION_RUNS:][:_MOST_TESTED]) >= MIN_ROWS:
                constants = shipped_folds()[machine]
                calibration = fit_machine(drawn[:_CALIBRATION_RUNS], constants)[0]
                for run in tested:
                    outcomes.append(
                        judge(replace(run, scenario=run.scenario.but(calibration=calibration)), constants)
                    )
        yield f"{name}, --runs", outcomes
