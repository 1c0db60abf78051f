"""One stage of the device's fit: some constants, and the measurements that decide them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulator.calibrate.least_error import Problem
from emulator.costs.constants import Group, constant_entries
from emulator.costs.kernels import Floats
from tools.constant_files import remarks_on

_STEP = 0.02
Priors = dict[str, tuple[float, float, float]]
"""By constant: its prior, and the ends of its range."""


@dataclass(frozen=True)
class Stage:
    names: tuple[str, ...]
    errors_at: Callable[[Group], Floats]
    sources: Sequence[str]
    """The model family, GPU or machine of each measurement."""
    problem: Problem

    def moved(self, values: Group, x: Floats) -> Group:
        return Group(values | dict(zip(self.names, np.exp(x).tolist(), strict=True)))

    def slopes(self, values: Group) -> Floats:
        here = self.errors_at(values)
        moved = [Group(values | {name: values[name] * np.exp(_STEP)}) for name in self.names]
        return np.array([self.errors_at(group) - here for group in moved]).T / _STEP

    def solved(self, values: Group, rounds: int, slopes: Floats | None = None) -> Group:
        """Gauss-Newton from `values`. Near a known fit, its `slopes` can serve throughout."""
        x, errors = np.log([values[name] for name in self.names]), self.errors_at(values)
        for _ in range(rounds):
            now = self.slopes(self.moved(values, x)) if slopes is None else slopes
            x, errors = self.problem.improve(x, errors, now, lambda x: self.errors_at(self.moved(values, x)))
        return self.moved(values, x)

    def without(self, rows: Iterable[bool]) -> Stage:
        weights = np.where(list(rows), 0.0, self.problem.weights)
        return replace(self, problem=replace(self.problem, weights=weights))

    def remarks(self, values: Group) -> dict[str, str]:
        """Why a constant deserves less trust, if it does."""
        x = np.log([values[name] for name in self.names])
        found = remarks_on(self.problem, x, self.errors_at(values), self.slopes(values), self.sources)
        return dict(zip(self.names, found, strict=True))


def priors_from(source: str) -> Priors:
    entries = constant_entries("device").items()
    return {
        name: (entry.value, *entry.range) for name, entry in entries if entry.range and entry.source == source
    }


def stage_of(
    priors: Priors,
    errors_at: Callable[[Group], Floats],
    sources: Sequence[str],
    weights: Sequence[float],
    smoothing: float = 0.02,
    outlying: float = 0.12,
) -> Stage:
    """A prior's spread is a quarter of its range, in logs."""
    prior, low, high = np.log(list(priors.values())).T
    problem = Problem(np.array(weights), prior, (high - low) / 4, low, high, outlying, smoothing)
    return Stage(tuple(priors), errors_at, sources, problem)
