"""dp-host-time.csv: how long the host takes to issue a step, bare and under DataParallel, without waiting for it."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass
from functools import cache

from emulator.common.files import data_folder
from emulator.costs.constants import Constants
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario
from emulator.sim.timeline import Run
from emulator.strategies.simulate import simulate
from emulator.studies.runs import MeasuredRun

_INSTANT = 1e-3


def _issued(scenario: Scenario, constants: Constants | None, host: float = 1.0) -> Run:
    return simulate(resolve(scenario, constants).job.slowed(host, device=_INSTANT, links=_INSTANT))


@dataclass(frozen=True)
class HostTime(MeasuredRun):
    bare_seconds: float | None = None
    """The same on one GPU. It sets the host's speed, as a baseline would."""

    def simulated(self, constants: Constants | None = None, **changes: object) -> tuple[float, Run]:
        scenario, host = self.scenario.but(**changes), 1.0
        if self.bare_seconds:
            host = self.bare_seconds / _issued(scenario.but(gpus=1), constants).step_seconds
        step = _issued(scenario, constants, host)
        return math.log(step.step_seconds / self.seconds), step


@cache
def host_times() -> tuple[HostTime, ...]:
    with (data_folder("calibration") / "runs" / "dp-host-time.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    seconds = {
        (row["machine"], row["batch_per_gpu"], row["gpus"]): float(row["host_ms"]) / 1e3 for row in rows
    }
    named = ("model", "input", "precision", "optimizer", "gpu", "torch_version")
    return tuple(
        HostTime(
            machine,
            # The times hardly grow with the batch, so they hold no copy of it.
            Scenario().but(
                **{name: row[name] for name in named},
                gpus=int(gpus),
                batch_per_gpu=int(batch),
                strategy="dp",
                input_on="device",
            ),
            each,
            bare_seconds=None if gpus == "1" else seconds[machine, batch, "1"],
        )
        for row, ((machine, batch, gpus), each) in zip(rows, seconds.items(), strict=True)
    )
