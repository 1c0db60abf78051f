"""Fits the `host` and `parallel` constants to measured runs, on all machines or with some left out."""

from __future__ import annotations

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from emulator.calibrate.least_error import Problem
from emulator.costs.constants import Constants, Group, constant_entries, default_constants
from emulator.costs.table import Floats
from emulator.studies.runs import MeasuredRun
from emulator.studies.validation import MIN_ROWS
from tools.constant_files import TABLES
from tools.host_times import HostTime

GROUPS = ("host", "parallel")
_MIN_ONE_GPU_ROWS = 20
"""A machine with fewer counts for less: the host's costs take several architectures to learn from."""
_FEW_ROWS, _MOST_ROWS = 12, 48
"""Rows used of each machine's one-GPU runs, and of its others; more only cost time."""
_WEIGHT_SEVERAL, _WEIGHT_ONE = 250.0, 200.0
"""A machine's weight against the priors: a dozen independent runs that are 5% off, or 20 that are 10% off."""
_STEP = 0.08
_HIDDEN_HOST = 0.01
"""With less of the critical path than this, a run says nothing about the host."""
_UNINFORMED = 0.9
"""A constant is frozen at its prior if the runs leave it more than this share of its prior spread."""
_LINEAR = 0.05
"""A run that the constants move by less than this in all is taken to follow its slopes."""


def _several(run: MeasuredRun) -> bool:
    return (run.scenario.gpus or 1) > 1


def thinned(runs: Iterable[MeasuredRun], most: int = _MOST_ROWS) -> list[MeasuredRun]:
    """A fixed random choice of each large machine's rows."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.machine, _several(run)].append(run)
    random = np.random.default_rng(0)
    return [rows[i] for rows in groups.values() for i in sorted(random.permutation(len(rows))[:most])]


def _weights(runs: Sequence[MeasuredRun]) -> Floats:
    """A host's time is not a run, and shows one model: it counts as a row on one GPU does."""
    kinds = [(run.machine, _several(run) and not isinstance(run, HostTime)) for run in runs]
    rows = Counter(kinds)
    return np.array(
        [
            _WEIGHT_SEVERAL / max(rows[kind], MIN_ROWS)
            if kind[1]
            else _WEIGHT_ONE / max(rows[kind], _MIN_ONE_GPU_ROWS)
            for kind in kinds
        ]
    )


class Watched(Group):
    """Notes which constants are read."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> float:
        self.read.add(name)
        return super().__getitem__(name)


def _error_and_causes(run: MeasuredRun, constants: Constants) -> tuple[float, set[str]]:
    """The causes are the constants that can move the run. Most runs have few, which saves most simulations."""
    parallel = Watched(constants.parallel)
    error, step = run.simulated(structs.replace(constants, parallel=parallel))
    causes = {f"parallel.{name}" for name in parallel.read if _several(run)}
    if step.resources["host"] < _HIDDEN_HOST * step.step_seconds:
        return error, {name for name in causes if not name.endswith("_launches")}
    return error, causes | {f"host.{name}" for name in constants.host}


@dataclass(frozen=True)
class Fit:
    runs: Sequence[MeasuredRun]
    names: list[str]
    """The constants that are fitted, as `group.constant`."""
    problem: Problem
    x: Floats
    errors: Floats
    slopes: Floats
    frozen: tuple[str, ...] = ()

    def constants_at(self, x: Floats) -> Constants:
        return default_constants().replaced(dict(zip(self.names, np.exp(x).tolist(), strict=True)))

    @property
    def constants(self) -> Constants:
        return self.constants_at(self.x)

    def with_slopes(self) -> Fit:
        slopes, here = np.zeros((len(self.runs), len(self.names))), self.constants
        steps = np.where(self.x + _STEP < self.problem.high, _STEP, -_STEP)
        values = np.exp(self.x + steps).tolist()
        moved = [here.replaced({name: value}) for name, value in zip(self.names, values, strict=True)]
        errors = np.zeros(len(self.runs))
        for row, run in enumerate(self.runs):
            errors[row], causes = _error_and_causes(run, here)
            for column, name in enumerate(self.names):
                if name in causes and name not in self.frozen:
                    slopes[row, column] = (run.log_error(moved[column]) - errors[row]) / steps[column]
        return replace(self, errors=errors, slopes=slopes)

    def _errors_at(self, x: Floats, rows: Sequence[int]) -> Floats:
        """Only the runs that move far are simulated again."""
        changes, constants = self.slopes[rows] * (x - self.x), self.constants_at(x)
        errors: Floats = self.errors[rows] + changes.sum(axis=1)
        for index in np.flatnonzero(np.abs(changes).sum(axis=1) > _LINEAR).tolist():
            errors[index] = self.runs[rows[index]].log_error(constants)
        return errors

    def improved(self) -> Fit:
        rows = list(range(len(self.runs)))
        x, errors = self.problem.improve(self.x, self.errors, self.slopes, lambda x: self._errors_at(x, rows))
        return replace(self, x=x, errors=errors)

    def freezing_the_uninformed(self) -> Fit:
        hessian, _ = self.problem.curvature(self.errors, self.slopes)
        vague = np.sqrt(np.diag(np.linalg.inv(hessian))) > _UNINFORMED * self.problem.spread
        x = np.where(vague, self.problem.prior, self.x)
        frozen = tuple(name for name, each in zip(self.names, vague, strict=True) if each)
        errors = self._errors_at(x, list(range(len(self.runs))))
        return replace(self, x=x, errors=errors, slopes=self.slopes * ~vague, frozen=frozen)

    def without(self, left_out: Callable[[MeasuredRun], bool], steps: int = 2) -> Constants:
        """The constants as the other runs alone would have them: Gauss-Newton steps from this fit, with its slopes."""
        kept = [i for i, run in enumerate(self.runs) if not left_out(run)]
        slopes = self.slopes[kept]
        problem = replace(self.problem, weights=_weights([self.runs[i] for i in kept]))
        x = self.x
        for _ in range(steps):
            x = problem.linear_best(x, self._errors_at(x, kept), slopes)
        return self.constants_at(x)


def start_fit(
    runs: Iterable[MeasuredRun],
    start: Constants | None,
    groups: Sequence[str] = GROUPS,
    most: int = _MOST_ROWS,
) -> Fit:
    """At `start`, or else at the priors. A prior's spread is a quarter of its range, in logs."""
    fitted = {
        f"{group}.{name}": (getattr(start, group)[name] if start else entry.value, entry.value, *entry.range)
        for group in groups
        for name, entry in constant_entries(group).items()
        if entry.range and TABLES not in entry.source
    }
    x, prior, low, high = np.log(list(fitted.values())).T
    used = thinned(runs, most)
    problem = Problem(_weights(used), prior, (high - low) / 4, low, high, outlying=0.12)
    return Fit(used, list(fitted), problem, x, np.empty(0), np.empty(0)).with_slopes()


def fit_from_priors(runs: Sequence[MeasuredRun], groups: Sequence[str] = GROUPS) -> Fit:
    """The result does not depend on the values that it replaces. A few rows are enough to get near it."""
    fit = None
    for most in (_FEW_ROWS, _FEW_ROWS, _MOST_ROWS):
        fit = start_fit(runs, fit.constants if fit else None, groups, most)
        fit = fit.freezing_the_uninformed() if most == _MOST_ROWS else fit
        fit = fit.improved().improved()
        print(f"{len(fit.runs):,} rows: cost {fit.problem.cost(fit.x, fit.errors):.1f}", flush=True)
    assert fit
    return fit.improved()


def collect_garbage_rarely() -> None:
    """The caches hold many objects, which Python would otherwise look through again and again."""
    gc.set_threshold(50_000, 20, 100)
