"""Errors on machines, GPUs and architectures that the constants were not fitted to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import filterfalse
from typing import Literal

import numpy as np
from msgspec import structs

from emulator.calibrate.runs import fit_machine
from emulator.costs.constants import Constants, default_constants
from emulator.studies.runs import MeasuredRun
from emulator.studies.validation import Outcome, judge
from tools.fit_device import device_constants_without
from tools.fitting import Fit, start_fit
from tools.host_times import host_times
from tools.language_runs import language_runs
from tools.published import architecture, as_described, chip, cluster_of, one_gpu_runs, published

_COVERAGE = 0.9
_ROWS_FOR_A_TAIL = 20
"""A machine with fewer rows counts for less: they say little about one run in ten."""
_CALIBRATION_RUNS = (3, 12)
_MOST_TESTED = 40


def fitted_runs() -> tuple[MeasuredRun, ...]:
    several = published("dp") + published("ddp") + published("sharded")
    return (*one_gpu_runs(), *map(as_described, several), *host_times(), *language_runs())


def _group(runs: Iterable[MeasuredRun], key: Callable[[MeasuredRun], str]) -> dict[str, list[MeasuredRun]]:
    groups: dict[str, list[MeasuredRun]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


class Folds(dict[str, Constants]):
    """By machine, the constants that `fit` gives without it. They are worked out when first asked for."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    def __missing__(self, machine: str) -> Constants:
        if (cluster := cluster_of(machine)) != machine:
            return self[cluster]
        self[machine] = self.fit.without(lambda run: cluster_of(run.machine) == machine)
        return self[machine]


@cache
def shipped_folds() -> Folds:
    return Folds(start_fit(fitted_runs(), default_constants()))


def on_unseen_machines(runs: Iterable[MeasuredRun], folds: Folds) -> list[Outcome]:
    return [judge(run, folds[run.machine]) for run in runs]


def on_unseen_groups(fit: Fit, kind: Literal["gpu", "architecture"]) -> list[Outcome]:
    """One-GPU steps from names alone, leaving each GPU or each architecture out of both stages in turn."""
    key = chip if kind == "gpu" else architecture

    def judged(name: str, runs: list[MeasuredRun]) -> list[Outcome]:
        host = fit.without(lambda run: key(run) == name, steps=1)
        constants = structs.replace(host, device=device_constants_without(name))
        return [judge(run, constants) for run in runs]

    return [outcome for name, runs in _group(one_gpu_runs(), key).items() for outcome in judged(name, runs)]


def after_calibrating(runs: Iterable[MeasuredRun], folds: Folds, other_models: bool) -> list[Outcome]:
    """Each machine's runs, after `calibrate --runs` on a draw of its other runs.

    With `other_models`, each architecture in turn is kept out of the draw. Otherwise each half is.
    """
    outcomes, random = [], np.random.default_rng(0)
    for machine, own in _group(runs, lambda run: run.machine).items():
        shuffled = [own[index] for index in random.permutation(len(own))]
        parts = _group(own, architecture).values() if other_models else (shuffled[::2], shuffled[1::2])
        for tested in parts:
            others = list(filterfalse(set(tested).__contains__, own))
            if len(others) >= _CALIBRATION_RUNS[0]:
                drawn = [others[index] for index in random.permutation(len(others))[: _CALIBRATION_RUNS[1]]]
                calibration = fit_machine(drawn, folds[machine])[0]
                for run in tested if other_models else tested[:_MOST_TESTED]:
                    calibrated = replace(run, scenario=run.scenario.but(calibration=calibration))
                    outcomes.append(judge(calibrated, folds[machine]))
    return outcomes


def interval_factor(outcomes: Sequence[Outcome]) -> float:
    """By how much the intervals must widen to cover 90% of the runs, machines counting equally."""
    rows = Counter(outcome.run.machine for outcome in outcomes)
    ranked = sorted(outcomes, key=lambda outcome: outcome.interval_needed)
    share = np.cumsum([1 / max(rows[outcome.run.machine], _ROWS_FOR_A_TAIL) for outcome in ranked])
    return ranked[int(np.searchsorted(share, _COVERAGE * share[-1]))].interval_needed


def with_unseen_intervals(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """With outcome machine's intervals sized on the other machines alone."""
    factors = {
        machine: interval_factor([outcome for outcome in outcomes if outcome.run.machine != machine])
        for machine in {outcome.run.machine for outcome in outcomes}
    }

    def widened(outcome: Outcome, edge: float) -> float:
        return float(outcome.predicted * (edge / outcome.predicted) ** factors[outcome.run.machine])

    return [
        replace(outcome, low=widened(outcome, outcome.low), high=widened(outcome, outcome.high))
        for outcome in outcomes
    ]
