"""The published language-model runs that the fit learns from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from emulator.costs.constants import Constants
from emulator.sim.timeline import Run
from emulator.studies.runs import MeasuredRun
from tools.published import published, weak_scaling

_MOST_STAGES = 40
"""Longer pipelines take most of the time to simulate, and teach nothing that shorter ones do not."""
_POWER_LIMITED = ("torchao-b200",)
"""Their source says that the cards ran below their rating. They are judged, but not learned from."""
_SERIES_SCALE = 4.0
"""A machine's own error cancels in a series, so that is several times as exact as a run."""


@dataclass(frozen=True)
class Series(MeasuredRun):
    """How much the step grew from a run on few replicas to this one."""

    few: MeasuredRun | None = None

    def simulated(self, constants: Constants | None = None, **changes: object) -> tuple[float, Run]:
        assert self.few
        error, step = super().simulated(constants, **changes)
        return _SERIES_SCALE * (error - self.few.log_error(constants, **changes)), step


@cache
def language_runs() -> tuple[MeasuredRun, ...]:
    runs = [
        run
        for run in published("pretrain") + published("finetune") + published("frontier")
        if (run.scenario.pp or 1) * (run.scenario.virtual_stages or 1) <= _MOST_STAGES
        and run.machine not in _POWER_LIMITED
    ]
    series = [
        Series(many.machine, many.scenario, many.seconds, few=few)
        for few, many in weak_scaling(runs)
        if (many.scenario.nodes or 1) > 1
    ]
    return *runs, *series
