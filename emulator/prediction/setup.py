"""A job with what it rests on: which of its times were measured, and how far the others may be off."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct, structs

from emulator.common.errors import InputError
from emulator.costs.constants import Constants
from emulator.hardware.calibration import Calibration
from emulator.prediction.size import ModelSize, model_size
from emulator.prediction.spreads import prior_spreads
from emulator.scenario.build import build_job, job_on
from emulator.scenario.completed import Completed
from emulator.scenario.fields import Scenario
from emulator.strategies.job import Job
from emulator.trace.schema import Trace

if TYPE_CHECKING:
    from emulator.prediction.baseline import Solution


class Setup(Struct, frozen=True, eq=False):
    scenario: Completed
    job: Job
    constants: Constants
    basis: dict[str, str]
    """For `compute`, `host` and `link`: whether it is measured, extrapolated, a preset or estimated."""
    host_spread: float
    device_spread: float
    """These two are standard deviations of the logs of host time and device time."""
    unexplained_spread: float
    """The same of the whole step, for what a recording or an outdated calibration leaves unexplained."""
    warnings: tuple[str, ...] = ()
    baseline: Solution | None = None
    link_recorded: bool = False
    unknown_gpu: str | None = None
    """The GPU's name, if nothing says what memory and peak rate it has."""
    asked: Scenario | None = None
    """The question that `resolve` made it from. None once its job has been changed."""

    def with_job(self, job: Job) -> Setup:
        return structs.replace(self, job=job, asked=None)

    def plain_job(self) -> Job:
        """Gives the job without its what-ifs, on the same machine at the same speeds."""
        return job_on(self.job.machine, self.scenario, self.constants)

    def require_memory(self) -> None:
        """Refuses a question whose answer is chosen by what fits, if the GPU's memory is unknown."""
        if self.unknown_gpu:
            cause = f"this needs the memory of {self.unknown_gpu!r}, which is not in the catalogue."
            fix = "Give a --calibration that was made on it, or the path of a YAML file that describes it."
            raise InputError(f"{cause} {fix}", "--gpu")

    @property
    def trace(self) -> Trace:
        return self.scenario.sources.trace

    @property
    def calibration(self) -> Calibration | None:
        return self.scenario.sources.calibration

    @property
    def size(self) -> ModelSize:
        return model_size(self.scenario, self.job)

    @property
    def fitted_to_runs(self) -> bool:
        """Whether past runs on several GPUs have tuned the links that this job uses."""
        fitted = self.calibration and self.calibration.runs and self.calibration.link
        return bool(fitted) and self.job.machine.interconnect.as_calibrated


def uncorrected_setup(scenario: Completed, constants: Constants) -> Setup:
    """Gives the setup that presets and the calibration make, for a recording or a baseline to correct."""
    job, calibration, host = build_job(scenario, constants), scenario.sources.calibration, "preset"
    if calibration and calibration.host.launch_seconds:
        host = "estimated" if calibration.runs else "measured"
    link = job.machine.interconnect.basis_of(*job.strategy.collectives)
    basis = {"compute": "estimated", "host": host, "link": link}
    outdated = constants.spread["device"] / 2 if calibration and calibration.is_outdated else 0.0
    return Setup(scenario, job, constants, basis, *prior_spreads(scenario, constants.spread), outdated)
