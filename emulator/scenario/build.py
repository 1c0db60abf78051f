"""Turns a completed scenario into a job for the simulator."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import structs

from emulator.common.errors import InputError
from emulator.costs.constants import Constants
from emulator.costs.software import Software
from emulator.costs.workload import workload_of
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.hardware.machine import Machine
from emulator.scenario.calibrated import calibrated_constants, calibrated_gpu
from emulator.scenario.defaults import default_precision
from emulator.scenario.fields import Scenario
from emulator.scenario.loop import job_of
from emulator.scenario.machine import build_machine
from emulator.scenario.model import model_of
from emulator.scenario.recorded import plays_as_recorded
from emulator.scenario.sources import calibrated_card, gpu_named, known_gpu
from emulator.scenario.stages import decoder_stages, traced_stages
from emulator.strategies.job import AsRecorded, Degrees, Job
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace
from emulator.transforms.layout import with_reorders
from emulator.transforms.measured import anchored, is_hybrid, shard_ranks, with_own_exchanges
from emulator.transforms.parameters import with_even_parameters
from emulator.transforms.precision import with_precision

if TYPE_CHECKING:
    from emulator.methods import State
    from emulator.scenario.what_if import WhatIfs


def build_job(s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants) -> Job:
    """Builds the job of a scenario that has been through `defaults.complete`. No baseline is applied yet."""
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
    """Builds the scenario's job on a machine that is already built, without any what-if."""
    gpu = gpu_named(s.gpu or "", calibration=calibration)
    constants = _constants(constants, calibration)
    device = _device(gpu, calibration, constants)
    if s.precision in ("bf16", "bf16-mixed", "fp8") and gpu.half_flops and not (gpu.bf16 or gpu.is_cpu):
        device = replace(device, half_flops=None)  # its tensor cores take only fp16
    shared = constants.device, constants.host, _software(s)
    stages = _stages(s, gpu, trace, calibration, constants)
    # Adapters add parameters of their own, so --params is held against the model as it was given.
    own = model_of(s).parameters or trace.parameter_count or stages[0].parameter_count
    ratio = s.params / own if s.params else 1.0
    workloads = [
        workload_of(with_reorders(stage, gpu), device, _input_ratio(s, stage), ratio, *shared)
        for stage in stages
    ]
    if plays_as_recorded(s, trace):
        degrees = Degrees(tensor=machine.gpus if trace.shares_model else 1)
        return replace(job_of(s, workloads, machine), strategy=AsRecorded(), degrees=degrees)
    if machine.gpus > 1 and s.trace and not workloads[0].weights.trained:
        raise InputError(
            "the trace has no parameters that get gradients, and several GPUs need their sizes. "
            "Add --model or --params, or profile again with record_shapes=True.",
            "--trace",
        )
    job = job_of(s, workloads, machine)
    return job.with_strategy(shard_group=shard_ranks(trace)) if is_hybrid(trace) else job


def _software(s: Scenario) -> Software:
    return Software(s.torch, s.framework if s.is_language else None)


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
    model = _stages(s, gpu, trace, calibration, _constants(constants, calibration))[0]
    return WhatIfs(s, model, _input_ratio(s, model))


def changed_job(plain: Job, state: State) -> Job:
    """Applies to a job without what-ifs whatever the methods and the schedule did to `state`."""
    from emulator.scenario.what_if import changed_loop

    workload = plain.workload.of(with_reorders(state.trace, plain.workload.gpu), state.input_ratio)
    return changed_loop(replace(plain, workload=workload), state)


def _stages(
    s: Scenario, gpu: Gpu, trace: Trace, calibration: Calibration | None, constants: Constants
) -> list[Trace]:
    """Gives the trace of each stage in the scenario's precision and layout, before any what-if or reorder."""
    model = model_of(s)
    if model.decoder:
        return decoder_stages(s, model.decoder)
    if trace.measurements:
        trace = with_own_exchanges(trace) if plays_as_recorded(s, trace) else trace
        recorded_on = _device(known_gpu(trace.gpu, calibration) or gpu, calibration, constants)
        trace = with_precision(trace, default_precision(trace, recorded_on))
        trace = anchored(
            trace,
            s.batch_per_gpu or trace.batch,
            recorded_on,
            constants.device,
            _software(s),
        )
    if s.params and not (trace.parameters or s.is_language):
        trace = with_even_parameters(trace, s.params)
    return traced_stages(s, model, trace)


def _input_ratio(s: Scenario, trace: Trace) -> float:
    rescaled = s.input and trace.input and s.input != trace.input
    return parse_input(s.input).size / parse_input(trace.input).size if rescaled else 1.0
