"""Turns a completed scenario into a job for the simulator."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import TYPE_CHECKING, get_args

from msgspec import structs

from emulator.common.errors import InputError
from emulator.costs.constants import Constants
from emulator.costs.loader import Loader
from emulator.costs.weights import StoredAs
from emulator.costs.workload import Workload, workload_of
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.hardware.machine import Machine
from emulator.scenario.calibrated import calibrated_constants, calibrated_gpu
from emulator.scenario.defaults import default_precision
from emulator.scenario.fields import Scenario
from emulator.scenario.machine import build_machine
from emulator.scenario.sources import calibrated_card, gpu_named, known_gpu
from emulator.scenario.versions import CURRENT, at_least
from emulator.strategies.job import Batch, Habits, Job, Precision
from emulator.strategies.registry import STRATEGIES
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Dtype, Trace
from emulator.transforms.layout import with_layout, with_reorders
from emulator.transforms.measured import anchored
from emulator.transforms.parameters import with_even_parameters
from emulator.transforms.precision import with_precision

if TYPE_CHECKING:
    from emulator.methods import State
    from emulator.scenario.what_if import WhatIfs

_COMPUTES_IN: dict[str, Dtype] = {"tf32": "fp32", "amp": "fp16", **{each: each for each in get_args(Dtype)}}


def build_job(s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants) -> Job:
    """`s` must have been through `defaults.complete`. No baseline is applied yet."""
    gpu, measured = gpu_named(s.gpu or "", calibration=calibration), calibration
    if measured and measured.gpu and not known_gpu(measured.gpu) and gpu != calibrated_card(measured):
        # Without a datasheet, the factor on compute describes that card and not the user's code.
        measured = structs.replace(measured, device=structs.replace(measured.device, speed=None))
    machine = build_machine(s, gpu, trace, measured, _constants(constants, calibration))
    job = job_on(machine, s, trace, calibration, constants)
    if s.method or s.schedule:
        return changed_job(job, what_ifs_of(s, trace, calibration, constants).headline())
    return job


def job_on(
    machine: Machine, s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Job:
    """The scenario's job on a machine that is already built, without any what-if."""
    gpu = gpu_named(s.gpu or "", calibration=calibration)
    workload = _workload(s, gpu, trace, calibration, _constants(constants, calibration))
    if machine.gpus > 1 and not workload.weights.trained:
        raise InputError(
            "the trace has no parameters that get gradients, and several GPUs need their sizes. "
            "Add --model or --params, or profile again with record_shapes=True.",
            "--trace",
        )
    return _job(s, workload, machine)


def _constants(constants: Constants, calibration: Calibration | None) -> Constants:
    return constants if calibration is None else calibrated_constants(constants, calibration)


def _device(gpu: Gpu, calibration: Calibration | None, constants: Constants) -> Gpu:
    """Measured rates describe only the GPU that they were measured on."""
    if calibration is None or calibrated_card(calibration) != gpu:
        return gpu
    return calibrated_gpu(gpu, constants, calibration)


def what_ifs_of(s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants) -> WhatIfs:
    from emulator.scenario.what_if import WhatIfs

    gpu = gpu_named(s.gpu or "", calibration=calibration)
    model = _model(s, gpu, trace, calibration, _constants(constants, calibration))
    return WhatIfs(s, model, _input_ratio(s, trace))


def changed_job(plain: Job, state: State) -> Job:
    """The job that has no what-if, changed as the methods and the schedule left `state`."""
    from emulator.scenario.what_if import changed_loop

    old = plain.workload
    workload = workload_of(
        with_reorders(state.trace, old.gpu),
        old.gpu,
        state.input_ratio,
        old.parameter_ratio,
        old.device_constants,
        old.host_constants,
    )
    return changed_loop(replace(plain, workload=workload), state)


def _model(
    s: Scenario, gpu: Gpu, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Trace:
    """The trace in the scenario's precision and layout, before any what-if or reorder."""
    if trace.measurements:
        recorded_on = _device(known_gpu(trace.gpu, calibration) or gpu, calibration, constants)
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


def _job(s: Scenario, workload: Workload, machine: Machine) -> Job:
    kind, accumulation = STRATEGIES[s.strategy or "dp"], s.accumulation or 1
    given = {name: getattr(s, name) for name in kind.options() if hasattr(s, name)}
    # pytorch/pytorch pull request 103939 made cuDNN's cache of plans thread_local.
    replans = at_least(s.torch_version or CURRENT, 2, 1) and not workload.gpu.is_cpu
    size = (s.global_batch or 1) // accumulation if kind.one_process else s.batch_per_gpu or 1
    habits = {each.name: getattr(s, each.name) for each in fields(Habits) if hasattr(s, each.name)}
    if s.loader_ms_per_sample is not None:
        cores = s.cpu_cores and s.cpu_cores / (1 if kind.one_process else machine.node_gpus)
        habits["loader"] = Loader(s.loader_ms_per_sample / 1e3, s.workers or 0, s.prefetch_factor or 2, cores)
    kept: StoredAs = "fp32" if s.mixed_precision else "own"
    precision = Precision(_COMPUTES_IN[s.precision or "fp32"], kept, "own", kept, scaler=s.precision == "amp")
    strategy = kind(**given).with_options(replans=replans)
    return Job(workload, machine, strategy, Batch(size, accumulation), Habits(**habits), precision)
