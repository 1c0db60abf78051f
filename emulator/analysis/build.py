"""Turns a completed scenario into a job for the simulator."""

from __future__ import annotations

from dataclasses import fields

from emulator.analysis.calibrated import calibrated_constants, calibrated_gpu
from emulator.analysis.defaults import default_precision
from emulator.analysis.machine import build_machine
from emulator.analysis.scenario import Scenario
from emulator.analysis.sources import gpu_named, known_gpu
from emulator.common.errors import InputError
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.strategies.job import Job, Machine, Options
from emulator.workload.constants import Constants
from emulator.workload.inputs import parse_input
from emulator.workload.layout import with_layout, with_reorders
from emulator.workload.loader import Loader
from emulator.workload.measured import anchored
from emulator.workload.precision import with_precision
from emulator.workload.trace import Trace
from emulator.workload.weights import with_even_parameters
from emulator.workload.workload import Workload, workload_of

_OPTION_FIELDS = [each.name for each in fields(Options) if hasattr(Scenario, each.name)]


def build_job(s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants) -> Job:
    """`s` must have been through `defaults.complete`. No baseline is applied yet."""
    if calibration is not None:
        constants = calibrated_constants(constants, calibration)
    gpu = gpu_named(s.gpu or "")
    machine = build_machine(s, gpu, trace, calibration, constants)
    workload = _workload(s, gpu, trace, calibration, constants)
    if machine.gpus > 1 and not workload.weights.trained:
        raise InputError(
            "the trace has no parameters that get gradients, and several GPUs need their sizes. "
            "Add --model or --params, or profile again with record_shapes=True.",
            "--trace",
        )
    return Job(workload, machine, _options(s, machine))


def _device(gpu: Gpu, calibration: Calibration | None, constants: Constants) -> Gpu:
    """Measured rates describe only the GPU that they were measured on."""
    if calibration is None or calibration.gpu is None or known_gpu(calibration.gpu) not in (gpu, None):
        return gpu
    return calibrated_gpu(gpu, constants, calibration)


def _workload(
    s: Scenario, gpu: Gpu, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Workload:
    if trace.measurements:
        recorded_on = _device(known_gpu(trace.gpu) or gpu, calibration, constants)
        trace = with_precision(trace, default_precision(trace, recorded_on))
        trace = anchored(trace, s.batch_per_gpu or trace.batch, recorded_on, constants.device)
    if s.params and not trace.parameters:
        trace = with_even_parameters(trace, s.params)
    parameter_ratio = s.params / trace.parameter_count if s.params else 1.0
    input_ratio = (
        parse_input(s.input).size / parse_input(trace.input).size if s.input and trace.input else 1.0
    )
    trace = with_layout(with_precision(trace, s.precision or "fp32"), s.layout or trace.layout)
    device = _device(gpu, calibration, constants)
    return workload_of(
        with_reorders(trace, gpu), device, input_ratio, parameter_ratio, constants.device, constants.host
    )


def _options(s: Scenario, machine: Machine) -> Options:
    one_process = s.strategy == "dp"
    values = {name: getattr(s, name) for name in _OPTION_FIELDS}
    values["batch"] = (s.global_batch or 1) // values["accumulation"] if one_process else s.batch_per_gpu
    if s.loader_ms_per_sample is not None:
        cores = s.cpu_cores and s.cpu_cores / (1 if one_process else machine.node_sizes[0])
        values["loader"] = Loader(s.loader_ms_per_sample / 1e3, s.workers or 0, s.prefetch_factor or 2, cores)
    return Options(**values)
