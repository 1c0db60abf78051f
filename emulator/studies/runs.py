"""Measured runs: scenarios with the time that they really took."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from emulator.common.errors import InputError, blaming_row
from emulator.costs.constants import Constants
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.estimate import epoch_of
from emulator.prediction.resolve import resolve
from emulator.prediction.setup import Setup
from emulator.scenario.defaults import with_shared_strategy
from emulator.scenario.fields import BASELINE_CONDITIONS, Scenario
from emulator.scenario.file import Row
from emulator.sim.timeline import Run
from emulator.strategies.simulate import simulate
from emulator.studies.memory_validation import tells_of_memory


@dataclass(frozen=True)
class MeasuredRun:
    machine: str
    scenario: Scenario
    seconds: float
    per_epoch: bool = False
    """Whether `seconds` is an epoch rather than a step."""
    where: str = field(default="", compare=False)

    def predicted(self, setup: Setup, step_seconds: float) -> float:
        """Gives the counterpart of `seconds`."""
        if not self.per_epoch:
            return step_seconds
        if epoch := epoch_of(setup, step_seconds):
            return epoch.seconds
        raise InputError("measured_epoch needs the size of the epoch. Add a samples or dataset column.")

    def log_error(self, constants: Constants | None = None, **changes: object) -> float:
        """Gives the log of the prediction over the measurement."""
        return self.simulated(constants, **changes)[0]

    def simulated(self, constants: Constants | None = None, **changes: object) -> tuple[float, Run]:
        """Gives the log error, and the step behind it."""
        with blaming_row(self.where):
            setup = resolve(self.scenario.but(**changes) if changes else self.scenario, constants)
            step = simulate(setup.job)
            return math.log(self.predicted(setup, step.step_seconds) / self.seconds), step


def measured_runs(rows: Iterable[Row], path: str) -> tuple[list[MeasuredRun], list[InputError]]:
    """Gives the usable rows, and an error for each of the others. Rows without a `machine` take the file's name.

    A row that tells only of memory is neither.
    """
    rows, runs, errors = list(rows), [], []
    if not any(row.error or row.timed for row in rows):
        raise InputError("has no measurements. Add a measured_ms or a measured_epoch column.", path)
    for row, scenario in zip(rows, with_shared_strategy([row.scenario for row in rows]), strict=True):
        try:
            if row.error:
                raise row.error
            if tells_of_memory(row) and not row.timed:
                continue
            step = row.measured("measured_ms")
            if not (seconds := step or row.measured("measured_epoch")):
                raise InputError("has no measurement. Fill in measured_ms or measured_epoch.", row.where)
            machine = row.carried.get("machine") or Path(path).stem
            runs.append(MeasuredRun(machine, scenario, seconds, not step, row.where))
        except InputError as error:
            errors.append(error)
    return runs, errors


def baseline_run(run: MeasuredRun) -> MeasuredRun | None:
    """Gives the run's baseline step, as a run of its own on one GPU."""
    asked = pin_baseline(run.scenario)
    if not asked.baseline_ms or (asked.baseline_gpus or 1) > 1:
        return None
    kept = {
        name: getattr(asked, name) for name in ("model", "trace", "params", "embedding_params", "modules")
    }
    conditions = {name: getattr(asked, f"baseline_{name}") for name in BASELINE_CONDITIONS}
    alone = Scenario(**kept, **conditions, batch_per_gpu=asked.baseline_batch)
    return MeasuredRun(run.machine, alone, asked.baseline_ms / 1e3, where=run.where)
