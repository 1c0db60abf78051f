"""Fits what only whole published runs show, for every kind of model at once, on all machines or with some left out."""

from __future__ import annotations

import gc
import math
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
from tools.language_runs import Series
from tools.published import cluster_of

GROUPS = ("host", "parallel", "device")
_MIN_ONE_GPU_ROWS = 20
"""A machine with fewer counts for less: the host's costs take several architectures to learn from."""
_FEW_ROWS, _MOST_ROWS = 12, 48
"""Rows used of each machine's one-GPU runs, and of its others; more only cost time."""
_DEARNESS = {"language": 3, "series": 6}
_WEIGHTS = {"several": 250.0, "one": 200.0, "language": 200.0, "series": 100.0}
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


def _kind(run: MeasuredRun) -> tuple[str, str]:
    """Rows of one kind share a weight. A host's time is not a run, and counts as a row on one GPU does."""
    if isinstance(run, Series):
        return run.machine, "series"
    if run.scenario.framework:
        return run.machine, "language"
    return run.machine, "several" if _several(run) and not isinstance(run, HostTime) else "one"


def thinned(runs: Iterable[MeasuredRun], most: int = _MOST_ROWS) -> list[MeasuredRun]:
    """A fixed random choice of each large machine's rows. Language models take longer, so there are fewer."""
    groups = defaultdict(list)
    for run in runs:
        groups[_kind(run)].append(run)
    return [
        rows[index]
        for (_, kind), rows in groups.items()
        for index in sorted(np.random.default_rng(0).permutation(len(rows))[: most // _DEARNESS.get(kind, 1)])
    ]


def _weights(runs: Sequence[MeasuredRun]) -> Floats:
    """The machines of one cluster count as their number's square root."""
    rows = Counter(map(_kind, runs))
    siblings = Counter(
        cluster_of(machine)
        for (machine, kind), count in rows.items()
        if kind == "language" and count >= MIN_ROWS
    )

    def weight(machine: str, kind: str) -> float:
        fewest = _MIN_ONE_GPU_ROWS if kind == "one" else MIN_ROWS
        return (
            _WEIGHTS[kind] / max(rows[machine, kind], fewest) / math.sqrt(siblings[cluster_of(machine)] or 1)
        )

    return np.array([weight(*_kind(run)) for run in runs])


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
    watched = {group: Watched(getattr(constants, group)) for group in GROUPS}
    error, step = run.simulated(structs.replace(constants, **watched))
    if not _several(run):
        del watched["parallel"]
    causes = {f"{group}.{name}" for group, values in watched.items() for name in values.read}
    if step.resources["host"] < _HIDDEN_HOST * step.step_seconds:
        causes = {name for name in causes if not (name.startswith("host.") or name.endswith("_launches"))}
    return error, causes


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
        frozen = tuple(name for name, is_vague in zip(self.names, vague, strict=True) if is_vague)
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
        if entry.range
        and (entry.source == "language runs" if group == "device" else TABLES not in entry.source)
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
