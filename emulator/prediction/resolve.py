"""From a scenario to the job that answers it, with what that rests on."""

from __future__ import annotations

import math
from dataclasses import dataclass

from emulator.common.errors import InputError
from emulator.costs.constants import Constants, default_constants
from emulator.hardware.calibration import Calibration
from emulator.prediction.baseline import Solution, with_python_kept
from emulator.prediction.baseline_conditions import explain_baseline, with_conditions
from emulator.prediction.recorded import start_from_recording
from emulator.prediction.size import ModelSize, model_size
from emulator.prediction.spreads import prior_spreads, recorded_conditions, transfer_spread
from emulator.scenario.build import build_job
from emulator.scenario.calibrated import applicable
from emulator.scenario.cautions import cautions_about
from emulator.scenario.defaults import complete
from emulator.scenario.fields import SPLIT_FIELDS, Scenario, flag
from emulator.scenario.recorded import crosses_devices
from emulator.scenario.sources import calibration_of, gpu_named, trace_of, unknown_gpu
from emulator.strategies.job import Job
from emulator.trace.schema import Trace
from emulator.transforms.measured import batch_distance


@dataclass(frozen=True)
class Setup:
    scenario: Scenario
    """Every field has its final value."""
    job: Job
    trace: Trace
    """This is the trace as it was given, before any rescaling."""
    constants: Constants
    basis: dict[str, str]
    warnings: tuple[str, ...]
    host_spread: float
    device_spread: float
    """These two are log spreads of what no measurement has pinned down."""
    baseline: Solution | None
    calibration: Calibration | None
    unexplained_spread: float = 0.0
    """A log spread of the whole step, for what a recording or an outdated calibration leaves unexplained."""
    link_recorded: bool = False
    unknown_gpu: str | None = None
    """The GPU's name, if nothing says what memory and peak rate it has."""

    def require_memory(self) -> None:
        """Refuses a question whose answer is chosen by what fits, if the GPU's memory is unknown."""
        if self.unknown_gpu:
            raise InputError(
                f"this needs the memory of {self.unknown_gpu!r}, which is not in the catalogue. Give a "
                "--calibration that was made on it, or the path of a YAML file that describes it.",
                "--gpu",
            )

    @property
    def size(self) -> ModelSize:
        return model_size(self.scenario, self.trace, self.job)

    @property
    def fitted_to_runs(self) -> bool:
        """Tells whether past runs on several GPUs have tuned the links that this job uses."""
        calibration = self.calibration
        return (
            bool(calibration and calibration.runs and calibration.link)
            and self.job.machine.interconnect.as_calibrated
        )


def on_one_gpu(scenario: Scenario) -> Scenario:
    """Gives the same question on one GPU, for a speed-up."""
    per_gpu = None if scenario.global_batch and scenario.accumulation else scenario.batch_per_gpu
    changes = {"gpus": 1, "nodes": None, "gpus_per_node": None, "network": None, "batch_per_gpu": per_gpu}
    return Scenario(**{**vars(scenario), **dict.fromkeys(SPLIT_FIELDS), **changes})


def _parallel(s: Scenario) -> tuple[object, ...]:
    return s.gpus, s.nodes, s.strategy, s.link


def resolve(scenario: Scenario, constants: Constants | None = None) -> Setup:
    constants = constants or default_constants()
    trace, calibration = trace_of(scenario), calibration_of(scenario)
    full, warnings = complete(scenario, trace, calibration)
    gpu = gpu_named(full.gpu or "", calibration=calibration)
    calibration = calibration and applicable(calibration, gpu.is_cpu)
    start = start_from_recording(
        build_job(full, trace, calibration, constants), full, trace, calibration, constants
    )
    job = start.job
    interconnect, spread = job.machine.interconnect, constants.spread
    basis = {
        "compute": "estimated",
        "host": "preset",
        "link": start.link_basis or interconnect.basis_of(*job.strategy.collectives),
    }
    host_spread, device_spread = prior_spreads(full, trace, calibration, constants)
    if trace.measurements:
        changed = transfer_spread(recorded_conditions(trace, full, calibration), full, trace, constants)
        changed = math.hypot(changed, spread["batch_doubling"] * batch_distance(trace, job.device_batch))
        basis["compute"], device_spread = (
            "extrapolated" if changed else "measured",
            math.hypot(device_spread, changed),
        )
    if trace.measurements or (calibration and calibration.host.launch_seconds):
        basis["host"] = (
            "estimated" if calibration and calibration.runs and not trace.measurements else "measured"
        )
    if crosses_devices(trace, full):
        basis["host"] = "extrapolated"

    solution = None
    if scenario.has_baseline:
        scenario = with_conditions(scenario, full)
        measured, base, solution = explain_baseline(scenario, full, trace, calibration, constants, warnings)
        # The baseline's host carries over as it is, whatever host the scenario's GPU usually has.
        job = job.with_machine(host_factor=base.machine.host_factor).slowed(
            solution.best.host, solution.best.device
        )
        if calibration and calibration.host.clone_seconds and base.machine.gpus == 1:
            job = with_python_kept(job, solution.best.host)
        doublings = math.log2(job.device_batch / base.device_batch)
        host_spread = 0.0
        device_spread = math.hypot(
            transfer_spread(measured, full, trace, constants),
            spread["batch_doubling"] * doublings,
            # A step on several GPUs does not say how much of it was compute.
            spread["device"] * (base.machine.gpus > 1 and _parallel(measured) != _parallel(full)),
        )
        basis["compute"] = "extrapolated" if device_spread else "measured"
        basis["host"] = "estimated" if basis["host"] == "preset" else basis["host"]
    elif stray := [name for name in scenario.given() if name.startswith("baseline_")]:
        raise InputError(
            "describes a baseline, but there is none. Add --baseline-ms, or leave this out.", flag(stray[0])
        )

    if scenario.method or scenario.schedule:
        device_spread = math.hypot(device_spread, spread["what_if"])
        basis["compute"] = "estimated" if basis["compute"] == "estimated" else "extrapolated"

    resolved = {"link": interconnect.link, "network": interconnect.network, "jitter": job.machine.jitter}
    resolved |= {name: value for name, value in scenario.given().items() if name.startswith("baseline_")}
    warnings += cautions_about(scenario, job, trace, calibration)
    warnings += interconnect.warnings if start.link_basis != "measured" else ()
    warnings += [*start.warnings, *trace.warnings, *(job.workload.trace.warnings if full.is_language else ())]
    full = Scenario(**{**vars(full), **resolved})
    outdated_spread = spread["device"] / 2 if calibration and calibration.is_outdated else 0.0
    return Setup(
        scenario=full,
        job=job,
        trace=trace,
        constants=constants,
        basis=basis,
        warnings=tuple(dict.fromkeys(warnings)),
        host_spread=host_spread,
        device_spread=device_spread,
        baseline=solution,
        calibration=calibration,
        unexplained_spread=math.hypot(start.spread, outdated_spread),
        link_recorded=bool(start.link_basis),
        unknown_gpu=unknown_gpu(scenario, trace, calibration),
    )
