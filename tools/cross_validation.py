"""Errors on machines, GPUs and architectures that the constants were not fitted to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from emulator.calibrate.runs import fit_machine
from emulator.costs.constants import Constants
from emulator.studies.runs import MeasuredRun
from emulator.studies.validation import Outcome, judge
from tools.fitting import Fit
from tools.published import architecture, one_gpu_runs, published

_COVERAGE = 0.9
_ROWS_FOR_A_TAIL = 20
"""A machine with fewer rows counts for less: they say little about one run in ten."""
_CALIBRATION_RUNS = (3, 12)


def fitted_runs() -> tuple[MeasuredRun, ...]:
    return one_gpu_runs() + published("dp") + published("ddp") + published("sharded")


def _group(runs: Iterable[MeasuredRun], key: Callable[[MeasuredRun], str]) -> dict[str, list[MeasuredRun]]:
    groups: dict[str, list[MeasuredRun]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def constants_without_each_machine(fit: Fit) -> dict[str, Constants]:
    machines = dict.fromkeys(run.machine for name in ("dp", "ddp", "sharded") for run in published(name))
    return {machine: fit.without(machine, lambda run: run.machine) for machine in machines}


def on_unseen_machines(runs: Iterable[MeasuredRun], folds: dict[str, Constants]) -> list[Outcome]:
    return [judge(run, folds[run.machine]) for run in runs]


def on_unseen_groups(fit: Fit, key: Callable[[MeasuredRun], str]) -> list[Outcome]:
    """One-GPU steps from names alone, leaving out in turn each group that `key` names."""
    outcomes = []
    for name, runs in _group(one_gpu_runs(), key).items():
        constants = fit.without(name, key, one_gpu_only=True)
        outcomes += [judge(run, constants) for run in runs]
    return outcomes


def after_calibrating(
    runs: Iterable[MeasuredRun], folds: dict[str, Constants], shipped: Constants
) -> list[Outcome]:
    """Each architecture of each machine, after `calibrate --runs` on a draw of that machine's other ones."""
    outcomes, random = [], np.random.default_rng(0)
    for machine, own in _group(runs, lambda run: run.machine).items():
        constants = folds.get(machine, shipped)
        for name, tested in _group(own, architecture).items():
            others = [run for run in own if architecture(run) != name]
            if len(others) >= _CALIBRATION_RUNS[0]:
                drawn = [others[index] for index in random.permutation(len(others))[: _CALIBRATION_RUNS[1]]]
                calibration = fit_machine(drawn, constants)[0]
                for run in tested:
                    outcomes.append(
                        judge(replace(run, scenario=run.scenario.but(calibration=calibration)), constants)
                    )
    return outcomes


def interval_factor(outcomes: Sequence[Outcome]) -> float:
    """By how much the intervals must widen to cover 90% of the runs, machines counting equally."""
    rows = Counter(each.run.machine for each in outcomes)
    ranked = sorted(outcomes, key=lambda each: each.interval_needed)
    share = np.cumsum([1 / max(rows[each.run.machine], _ROWS_FOR_A_TAIL) for each in ranked])
    return ranked[int(np.searchsorted(share, _COVERAGE * share[-1]))].interval_needed


def with_unseen_intervals(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """With each machine's intervals sized on the other machines alone."""
    factors = {
        machine: interval_factor([each for each in outcomes if each.run.machine != machine])
        for machine in {each.run.machine for each in outcomes}
    }

    def widened(each: Outcome, edge: float) -> float:
        return float(each.predicted * (edge / each.predicted) ** factors[each.run.machine])

    return [replace(each, low=widened(each, each.low), high=widened(each, each.high)) for each in outcomes]
