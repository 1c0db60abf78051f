"""Turns a completed scenario into a job for the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import structs

from emulator.common.errors import InputError
from emulator.costs.constants import Constants
from emulator.costs.loader import Loader
from emulator.costs.software import Software
from emulator.costs.workload import Workload, workload_of
from emulator.hardware.machine import Machine
from emulator.scenario.calibrated import calibrated_constants, calibrated_gpu
from emulator.scenario.completed import Completed
from emulator.scenario.defaults import default_precision
from emulator.scenario.gpu import calibrated_card, known_gpu
from emulator.scenario.machine import build_machine
from emulator.scenario.recorded import plays_as_recorded
from emulator.scenario.stages import stages_of, types_of
from emulator.strategies.job import (
    AsRecorded,
    Batch,
    Degrees,
    Experts,
    Habits,
    Job,
    LoopPrecision,
    Pipeline,
    SendWait,
    Strategy,
)
from emulator.trace.blocks import repeated_blocks
from emulator.trace.inputs import size_ratio
from emulator.trace.schema import DTYPE_BYTES, Trace
from emulator.transforms.casts import NARROW
from emulator.transforms.layout import with_reorders
from emulator.transforms.measured import anchored, is_hybrid, shard_ranks, with_own_exchanges
from emulator.transforms.parameters import with_even_parameters
from emulator.transforms.precision import with_precision

if TYPE_CHECKING:
    from emulator.methods import State
    from emulator.scenario.what_if import WhatIfs


def build_job(scenario: Completed, constants: Constants) -> Job:
    """Builds the machine and the job on it, and applies any what-if. A baseline or a recording corrects it later."""
    gpu, calibration = scenario.sources.gpu, scenario.sources.calibration
    measured = calibration
    if measured and measured.gpu and not known_gpu(measured.gpu) and gpu != calibrated_card(measured):
        # Without a datasheet, the factor on compute describes that card and not the user's code.
        measured = structs.replace(measured, device=structs.replace(measured.device, speed=None))
    machine = build_machine(scenario, measured, calibrated_constants(constants, calibration))
    job = job_on(machine, scenario, constants)
    if scenario.method or scenario.schedule:
        return changed_job(job, what_ifs_of(scenario, constants).headline())
    return job


def job_on(machine: Machine, scenario: Completed, constants: Constants) -> Job:
    """Builds the scenario's job on a machine that is already built, without any what-if."""
    trace, decoder = scenario.sources.trace, scenario.sources.model.decoder
    stages = _workloads(scenario, calibrated_constants(constants, scenario.sources.calibration))
    strategy, degrees = _strategy(scenario), Degrees(scenario.tp, scenario.cp, scenario.ep)
    size = scenario.global_batch // scenario.accumulation if strategy.one_process else scenario.batch_per_gpu
    if plays_as_recorded(scenario, trace):
        strategy, degrees = AsRecorded(), Degrees(tensor=machine.gpus if trace.shares_model else 1)
    elif machine.gpus > 1 and scenario.trace and not stages[0].weights.trained:
        cause = "the trace has no parameters that get gradients, and several GPUs need their sizes."
        fix = "Add --model or --params, or profile again with record_shapes=True."
        raise InputError(f"{cause} {fix}", "--trace")
    elif is_hybrid(trace):
        strategy = strategy.with_options(shard_group=shard_ranks(trace))
    if scenario.offloads_activations and not any(repeated_blocks(stage.trace) for stage in stages):
        cause = "activations leave block by block, and this model has no repeated blocks."
        raise InputError(f"{cause} Leave them out.", "--offload")
    experts = Experts(
        tensor=scenario.etp or 1,
        per_copy=(scenario.top_k or 1) if scenario.dispatcher == "deepep" else 1,
        groups=decoder.expert_groups if decoder else (1, 1),
        beside="pair" if scenario.ep_overlap else "shared" if scenario.shared_overlap else "",
    )
    precision = types_of(scenario).precision
    pipeline = _pipeline(scenario, stages, precision) if stages[1:] else Pipeline()
    batch, habits = Batch(size, scenario.accumulation), _habits(scenario, machine)
    return Job(stages[0], machine, strategy, batch, habits, precision, degrees, pipeline, experts)


def what_ifs_of(scenario: Completed, constants: Constants) -> WhatIfs:
    from emulator.scenario.what_if import WhatIfs

    model = _stage_traces(scenario, calibrated_constants(constants, scenario.sources.calibration))[0]
    return WhatIfs(scenario, model, _input_ratio(scenario, model))


def changed_job(plain: Job, state: State) -> Job:
    """Applies to a job without what-ifs whatever the methods and the schedule did to `state`."""
    from emulator.scenario.what_if import changed_loop

    workload = plain.workload.of(with_reorders(state.trace, plain.workload.gpu), state.input_ratio)
    return changed_loop(replace(plain, workload=workload), state)


def _workloads(scenario: Completed, constants: Constants) -> list[Workload]:
    sources, gpu = scenario.sources, scenario.sources.gpu
    device, stages = calibrated_gpu(gpu, constants, sources.calibration), _stage_traces(scenario, constants)
    needs_bf16 = scenario.precision in ("bf16", "bf16-mixed", "fp8")
    if needs_bf16 and gpu.half_flops and not (gpu.bf16 or gpu.is_cpu):
        device = structs.replace(device, half_tflops=None)  # its tensor cores take only fp16
    # Adapters add parameters of their own, so --params is held against the model as it was given.
    own = sources.model.parameters or sources.trace.parameter_count or stages[0].parameter_count
    ratio = scenario.params / own if scenario.params else 1.0
    shared = ratio, constants.device, constants.host, _software(scenario)
    return [
        workload_of(with_reorders(stage, gpu), device, _input_ratio(scenario, stage), *shared)
        for stage in stages
    ]


def _stage_traces(scenario: Completed, constants: Constants) -> list[Trace]:
    """Gives the trace of each stage in the scenario's precision and layout, before any what-if or reorder."""
    trace, calibration = scenario.sources.trace, scenario.sources.calibration
    if trace.measurements:
        trace = with_own_exchanges(trace) if plays_as_recorded(scenario, trace) else trace
        gpu = calibrated_gpu(scenario.sources.recorded_gpu, constants, calibration)
        trace = with_precision(trace, default_precision(trace, gpu))
        trace = anchored(trace, scenario.batch_per_gpu, gpu, constants.device, _software(scenario))
    if scenario.params and not (trace.parameters or scenario.is_language):
        trace = with_even_parameters(trace, scenario.params)
    return stages_of(scenario, trace)


def _software(scenario: Completed) -> Software:
    return Software(scenario.torch, scenario.framework if scenario.is_language else None)


def _input_ratio(scenario: Completed, trace: Trace) -> float:
    rescaled = scenario.input and trace.input and scenario.input != trace.input
    return size_ratio(scenario.input, trace.input) if rescaled else 1.0


def _strategy(scenario: Completed) -> Strategy:
    kind, spec, language = scenario.strategy_class, scenario.framework_spec, scenario.is_language
    if spec.engine == "zero" and kind.one_process:
        raise InputError(f"{spec.name} runs a process for each GPU. Use --strategy zero2.", "--strategy")
    options = vars(scenario) | {
        # pytorch/pytorch pull request 103939 made the cache of cuDNN's v8 plans thread_local.
        "replans": scenario.torch >= (2, 1) and scenario.cudnn_v8 and not scenario.sources.gpu.is_cpu,
        "fuses_accumulation": scenario.torch >= (2, 0),
        "more_units": spec.more_units if language and not scenario.tied else (),
        "waits_for_gathers": language and spec.waits_for_gathers,
        "adapter_units": language and spec.waits_for_gathers and scenario.tuning != "full",
        "recomputes": scenario.recompute == "full",
        "modules_per_stack": (scenario.experts or 1) if spec.loops_experts else 1,
        "narrow_bytes": NARROW.get(scenario.precision, 0.0),
        "sums_copies_once": language and spec.sums_copies_once,
    }
    return kind(**{name: options[name] for name in kind.options() if name in options})


def _habits(scenario: Completed, machine: Machine) -> Habits:
    loader = None
    if (milliseconds := scenario.loader_ms_per_sample) is not None:
        processes = 1 if scenario.strategy_class.one_process else machine.interconnect.host_gpus
        cores = scenario.cpu_cores and scenario.cpu_cores / processes
        loader = Loader(milliseconds / 1e3, scenario.workers or 0, scenario.prefetch_factor or 2, cores)
    # Trainer always takes its batches from a loader, so one that starts on the device means a loop of one's own.
    trainer = scenario.is_language and scenario.framework_spec.trainer and scenario.input_on != "device"
    return Habits(
        optimizer=scenario.optimizer,
        input_on=scenario.input_on,
        sync=scenario.sync,
        zero_grad=scenario.zero_grad,
        loader=loader,
        offload=scenario.offloaded_state,
        offloads_activations=scenario.offloads_activations,
        clips=scenario.clip,
        cudnn_benchmark=scenario.cudnn_benchmark,
        checks_loss=trainer and scenario.pp == 1,
        # ProcessGroupNCCL called record_stream on its tensors. Overlapped collectives have buffers of their own.
        holds_gathers=scenario.torch < (2, 8)
        and not scenario.tp_overlap
        and bool(scenario.sequence_parallel),
    )


def _pipeline(scenario: Completed, stages: Sequence[Workload], precision: LoopPrecision) -> Pipeline:
    spec, schedule, tied_bytes = scenario.framework_spec, scenario.pp_schedule or "1f1b", 0.0
    # Under dualpipe-v one rank holds both ends, so a tied head has no gradient to send.
    if scenario.tied and scenario.tuning == "full" and schedule != "dualpipe-v":
        width = DTYPE_BYTES[precision.compute if precision.reduction == "own" else precision.reduction]
        tied_bytes = (scenario.vocab or 0) * (scenario.hidden or 0) * width / scenario.tp
    wait: SendWait = "synchronized" if spec.synchronizes_sends else "blocking"
    if schedule not in ("1f1b", "gpipe") and spec.overlaps_looped_sends:
        wait = "overlapped"
    scatters = spec.scatters_sends and not scenario.sequence_parallel
    return Pipeline(tuple(stages), scenario.pp, schedule, wait, tied_bytes, scatters)
