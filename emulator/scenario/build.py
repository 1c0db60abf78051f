"""Turns a completed scenario into a job for the simulator."""

from __future__ import annotations

from dataclasses import fields
from typing import TYPE_CHECKING

from emulator.common.errors import InputError
from emulator.costs.constants import Constants
from emulator.costs.loader import Loader
from emulator.costs.weights import with_even_parameters
from emulator.costs.workload import Workload, workload_of
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.hardware.machine import Machine
from emulator.scenario.calibrated import calibrated_constants, calibrated_gpu
from emulator.scenario.defaults import default_precision
from emulator.scenario.fields import Scenario
from emulator.scenario.machine import build_machine
from emulator.scenario.sources import gpu_named, known_gpu
from emulator.scenario.versions import CURRENT, at_least
from emulator.strategies.job import Job, Options
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace
from emulator.transforms.layout import with_layout, with_reorders
from emulator.transforms.measured import anchored
from emulator.transforms.precision import with_precision

if TYPE_CHECKING:
    from emulator.methods import State
    from emulator.scenario.what_if import WhatIfs

_OPTION_FIELDS = [each.name for each in fields(Options) if hasattr(Scenario, each.name)]


def build_job(s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants) -> Job:
    """`s` must have been through `defaults.complete`. No baseline is applied yet."""
    machine = build_machine(s, gpu_named(s.gpu or ""), trace, calibration, _constants(constants, calibration))
    job = job_on(machine, s, trace, calibration, constants)
    if s.method or s.schedule:
        return changed_job(job, what_ifs_of(s, trace, calibration, constants).headline())
    return job


def job_on(
    machine: Machine, s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Job:
    """The scenario's job on a machine that is already built, without any what-if."""
    workload = _workload(s, gpu_named(s.gpu or ""), trace, calibration, _constants(constants, calibration))
    if machine.gpus > 1 and not workload.weights.trained:
        raise InputError(
            "the trace has no parameters that get gradients, and several GPUs need their sizes. "
            "Add --model or --params, or profile again with record_shapes=True.",
            "--trace",
        )
    return Job(workload, machine, _options(s, machine))


def _constants(constants: Constants, calibration: Calibration | None) -> Constants:
    return constants if calibration is None else calibrated_constants(constants, calibration)


def _device(gpu: Gpu, calibration: Calibration | None, constants: Constants) -> Gpu:
    """Measured rates describe only the GPU that they were measured on."""
    if calibration is None or calibration.gpu is None or known_gpu(calibration.gpu) not in (gpu, None):
        return gpu
    return calibrated_gpu(gpu, constants, calibration)


def what_ifs_of(s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants) -> WhatIfs:
    from emulator.scenario.what_if import WhatIfs

    model = _model(s, gpu_named(s.gpu or ""), trace, calibration, _constants(constants, calibration))
    return WhatIfs(s, model, _input_ratio(s, trace))


def changed_job(plain: Job, state: State) -> Job:
    """The job that has no what-if, changed as the methods and the schedule left `state`."""
    from emulator.scenario.what_if import changed_options

    old = plain.workload
    workload = workload_of(
        with_reorders(state.trace, old.gpu),
        old.gpu,
        state.input_ratio,
        old.parameter_ratio,
        old.device_constants,
        old.host_constants,
    )
    return Job(workload, plain.machine, changed_options(plain.options, state))


def _model(
    s: Scenario, gpu: Gpu, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Trace:
    """The trace in the scenario's precision and layout, before any what-if or reorder."""
    if trace.measurements:
        recorded_on = _device(known_gpu(trace.gpu) or gpu, calibration, constants)
        trace = with_precision(trace, default_precision(trace, recorded_on))
        trace = anchored(trace, s.batch_per_gpu or trace.batch, recorded_on, constants.device)
    if s.params and not trace.parameters:
        trace = with_even_parameters(trace, s.params)
    return with_layout(with_precision(trace, s.precision or "fp32"), s.layout or trace.layout)


def _input_ratio(s: Scenario, trace: Trace) -> float:
    return parse_input(s.input).size / parse_input(trace.input).size if s.input and trace.input else 1.0


def _workload(
    s: Scenario, gpu: Gpu, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Workload:
    trace = _model(s, gpu, trace, calibration, constants)
    return workload_of(
        with_reorders(trace, gpu),
        _device(gpu, calibration, constants),
        _input_ratio(s, trace),
        s.params / trace.parameter_count if s.params else 1.0,
        constants.device,
        constants.host,
    )


def _options(s: Scenario, machine: Machine) -> Options:
    one_process = s.strategy == "dp"
    values = {name: getattr(s, name) for name in _OPTION_FIELDS}
    values["batch"] = (s.global_batch or 1) // values["accumulation"] if one_process else s.batch_per_gpu
    if s.loader_ms_per_sample is not None:
        cores = s.cpu_cores and s.cpu_cores / (1 if one_process else machine.node_gpus)
        values["loader"] = Loader(s.loader_ms_per_sample / 1e3, s.workers or 0, s.prefetch_factor or 2, cores)
    # pytorch/pytorch pull request 103939 made the cache of plans thread_local.
    values["replans"] = at_least(s.torch_version or CURRENT, 2, 1) and s.gpu != "cpu"
    return Options(**values)
