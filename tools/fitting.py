"""Fits the constants to measured runs, on all machines or with some left out."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulator.calibrate.least_error import Problem
from emulator.costs.constants import Constants, constant_entries, default_constants
from emulator.costs.table import Floats
from emulator.studies.runs import MeasuredRun
from emulator.studies.validation import MIN_ROWS

_MIN_ONE_GPU_ROWS = 20
"""A machine with fewer counts for less: the roofline takes several architectures to learn from."""
_MOST_ROWS = 72
"""Rows used of each machine's one-GPU runs, and of its others; more only cost time."""
_WEIGHT_SEVERAL, _WEIGHT_ONE = 250.0, 200.0
"""A machine's weight against the priors: a dozen independent runs that are 5% off, or 20 that are 10% off."""
_STEP = 0.08
_UNINFORMED = 0.9
"""A constant is frozen at its prior if the runs leave it more than this share of its prior spread."""


def _several(run: MeasuredRun) -> bool:
    return (run.scenario.gpus or 1) > 1


def thinned(runs: Iterable[MeasuredRun]) -> list[MeasuredRun]:
    """A fixed random choice of each large machine's rows."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.machine, _several(run)].append(run)
    random = np.random.default_rng(0)
    return [rows[i] for rows in groups.values() for i in sorted(random.permutation(len(rows))[:_MOST_ROWS])]


def _weights(runs: Sequence[MeasuredRun]) -> Floats:
    counts = Counter((run.machine, _several(run)) for run in runs)
    return np.array(
        [
            _WEIGHT_SEVERAL / max(counts[run.machine, True], MIN_ROWS)
            if _several(run)
            else _WEIGHT_ONE / max(counts[run.machine, False], _MIN_ONE_GPU_ROWS)
            for run in runs
        ]
    )


def log_errors(runs: Iterable[MeasuredRun], constants: Constants) -> Floats:
    return np.array([run.log_error(constants) for run in runs])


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
        """Only one-GPU runs inform the roofline: on several GPUs, the baseline stands in for it."""
        slopes, here = np.zeros((len(self.runs), len(self.names))), self.constants
        several = np.array([_several(run) for run in self.runs])
        for column, name in enumerate(self.names):
            if name not in self.frozen:
                group = name.partition(".")[0]
                rows = np.flatnonzero(~several if group == "device" else several | (group == "host"))
                step = _STEP if self.x[column] + _STEP < self.problem.high[column] else -_STEP
                moved = here.replaced({name: float(np.exp(self.x[column] + step))})
                slopes[rows, column] = (
                    log_errors((self.runs[i] for i in rows.tolist()), moved) - self.errors[rows]
                ) / step
        return replace(self, slopes=slopes)

    def improved(self) -> Fit:
        x, errors = self.problem.improve(
            self.x, self.errors, self.slopes, lambda x: log_errors(self.runs, self.constants_at(x))
        )
        return replace(self, x=x, errors=errors)

    def freezing_the_uninformed(self) -> Fit:
        hessian, _ = self.problem.curvature(self.errors, self.slopes)
        vague = np.sqrt(np.diag(np.linalg.inv(hessian))) > _UNINFORMED * self.problem.spread
        x = np.where(vague, self.problem.prior, self.x)
        frozen = tuple(name for name, each in zip(self.names, vague, strict=True) if each)
        errors = log_errors(self.runs, self.constants_at(x))
        return replace(self, x=x, errors=errors, slopes=self.slopes * ~vague, frozen=frozen)

    def without(self, group: str, key: Callable[[MeasuredRun], str], one_gpu_only: bool = False) -> Constants:
        """The constants as the runs outside `group` alone would have them.

        Starts from this fit and reuses its slopes: one step, a fresh simulation of the remaining runs, and another.
        """
        kept = [
            i for i, run in enumerate(self.runs) if key(run) != group and not (one_gpu_only and _several(run))
        ]
        runs, slopes = [self.runs[i] for i in kept], self.slopes[kept]
        problem = replace(self.problem, weights=_weights(runs))
        x = problem.linear_best(self.x, self.errors[kept], slopes)
        return self.constants_at(problem.linear_best(x, log_errors(runs, self.constants_at(x)), slopes))


def start_fit(runs: Iterable[MeasuredRun], from_priors: bool) -> Fit:
    """At the priors or at the shipped values. A prior's spread is a quarter of its range, in logs."""
    fitted = {
        f"{group}.{name}": (getattr(default_constants(), group)[name], entry.value, *entry.range)
        for group in Constants.__struct_fields__
        for name, entry in constant_entries(group).items()
        if entry.range
    }
    value, prior, low, high = np.log(list(fitted.values())).T
    used = thinned(runs)
    problem = Problem(_weights(used), prior, (high - low) / 4, low, high, outlying=0.12)
    fit = Fit(used, list(fitted), problem, prior if from_priors else value, np.empty(0), np.empty(0))
    return replace(fit, errors=log_errors(used, fit.constants)).with_slopes()
