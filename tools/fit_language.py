"""Fits the `language` constants to the published language-model runs, on all clusters or with one left out."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from emulator.calibrate.least_error import Problem
from emulator.costs.constants import Constants, constant_entries, default_constants
from emulator.costs.table import Floats
from emulator.studies.runs import MeasuredRun
from emulator.studies.validation import MIN_ROWS
from tools.constant_files import remarks_on, write_group
from tools.language_slopes import STEP, error_and_slopes
from tools.published import published

_WEIGHT = 100.0
"""A machine's weight against the priors: ten independent runs that are 10% off."""
_MOST_STAGES = 40
"""Longer pipelines take most of the time to simulate, and teach nothing that shorter ones do not."""
_FEW_ROWS, _ROWS, _ROWS_IN_ONE_NODE = 5, 14, 30
_SERIES, _SERIES_SCALE = " (series)", 4.0
"""A weak-scaling series is a row too. Its machine's own error cancels, so it is several times as exact."""
_ENTRIES = {name: each for name, each in constant_entries("language").items() if each.range}


def cluster_of(machine: str) -> str:
    """Machines that are probably one cluster, or share their code, are left out together."""
    machine = machine.removesuffix(_SERIES)
    if machine in ("ibm-a100-sxm", "fms-a100"):
        return "ibm-fms"
    return (
        prefix
        if (prefix := machine.partition("-")[0]) in ("nv", "vtrain", "answerai", "torchtune")
        else machine
    )


def _is_quick(run: MeasuredRun) -> bool:
    return (run.scenario.pp or 1) * (run.scenario.virtual_stages or 1) <= _MOST_STAGES


def weak_scaling(runs: Iterable[MeasuredRun]) -> list[tuple[MeasuredRun, MeasuredRun]]:
    """The two ends of each series that differs only in its replicas, if they grow at least fourfold."""
    series = defaultdict(list)
    for run in sorted(runs, key=lambda each: each.scenario.gpus or 1):
        series[run.machine, run.scenario.but(gpus=None, nodes=None, network=None)].append(run)
    ends = ((each[0], each[-1]) for each in series.values())
    return [(few, many) for few, many in ends if (many.scenario.gpus or 1) >= 4 * (few.scenario.gpus or 1)]


def drawn(runs: Iterable[MeasuredRun], most: int | None = None) -> list[MeasuredRun]:
    """A fixed random choice of each machine's rows that are quick to simulate; by default, more of one node's."""
    by_machine = defaultdict(list)
    for run in runs:
        if _is_quick(run):
            by_machine[run.machine].append(run)
    chosen = []
    for rows in by_machine.values():
        small = all((each.scenario.nodes or 1) == 1 for each in rows)
        count = most or (_ROWS_IN_ONE_NODE if small else _ROWS)
        chosen += [rows[i] for i in sorted(np.random.default_rng(0).permutation(len(rows))[:count])]
    return chosen


def _problem(machines: Sequence[str]) -> Problem:
    """A cluster's machines count as their number's square root. A prior's spread is a quarter of its range."""
    rows = Counter(machines)
    siblings = Counter(cluster_of(name) for name, count in rows.items() if count >= MIN_ROWS)
    weights = [
        _WEIGHT / max(rows[each], MIN_ROWS) / math.sqrt(siblings[cluster_of(each)] or 1) for each in machines
    ]
    prior, low, high = np.log([(each.value, *(each.range or ())) for each in _ENTRIES.values()]).T
    return Problem(np.array(weights), prior, (high - low) / 4, low, high, outlying=0.15)


def _constants_at(x: Floats) -> Constants:
    values = zip(_ENTRIES, np.exp(x).tolist(), strict=True)
    return default_constants().replaced({f"language.{name}": value for name, value in values})


@dataclass(frozen=True)
class LanguageFit:
    """The runs' errors and slopes at one point."""

    machines: list[str]
    x: Floats
    errors: Floats
    slopes: Floats

    @classmethod
    def at(cls, constants: Constants, runs: Sequence[MeasuredRun] = ()) -> LanguageFit:
        runs, own = runs or drawn(published("pretrain") + published("finetune")), constants.language
        moved = {
            name: constants.replaced({f"language.{name}": own[name] * math.exp(STEP)}) for name in _ENTRIES
        }

        @cache
        def row_of(run: MeasuredRun) -> Floats:
            return np.append(*error_and_slopes(run, constants, moved))

        rows = [(run.machine, row_of(run)) for run in runs]
        for few, many in weak_scaling(filter(_is_quick, published("pretrain"))):
            if (many.scenario.nodes or 1) > 1:
                rows.append((few.machine + _SERIES, _SERIES_SCALE * (row_of(many) - row_of(few))))
        x, table = np.log([own[name] for name in _ENTRIES]), np.array([row for _, row in rows])
        return cls([machine for machine, _ in rows], x, table[:, 0], table[:, 1:])

    def without(self, cluster: str = "") -> Constants:
        """The constants that the other clusters' runs ask for, if errors follow their slopes."""
        kept = [row for row, each in enumerate(self.machines) if cluster_of(each) != cluster]
        problem = _problem([self.machines[row] for row in kept])
        return _constants_at(problem.linear_best(self.x, self.errors[kept], self.slopes[kept]))


def write_language_constants() -> None:
    """From the priors. A few rows are enough to get near the result."""
    constants = _constants_at(np.log([each.value for each in _ENTRIES.values()]))
    for most in (_FEW_ROWS, _FEW_ROWS, None):
        fit = LanguageFit.at(constants, drawn(published("pretrain") + published("finetune"), most))
        constants = fit.without()
        print(f"{len(fit.errors):,} rows: median error {np.median(np.abs(fit.errors)):.1%}", flush=True)
    x, clusters = np.log([constants.language[name] for name in _ENTRIES]), list(map(cluster_of, fit.machines))
    remarks = remarks_on(_problem(fit.machines), x, fit.errors, fit.slopes, clusters)
    write_group("language", constants.language, dict(zip(_ENTRIES, remarks, strict=True)))
