"""The strategy, batch, habits and pipeline of a completed scenario, as typed records."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields

from emulator.common.errors import InputError
from emulator.costs.loader import Loader
from emulator.costs.workload import Workload
from emulator.hardware.machine import Machine
from emulator.scenario.fields import Scenario
from emulator.scenario.language import kind_of
from emulator.scenario.model import model_of
from emulator.scenario.stages import types_of
from emulator.scenario.versions import CURRENT, at_least
from emulator.strategies.job import Batch, Degrees, Experts, Habits, Job, Pipeline, Precision, SendWait
from emulator.trace.blocks import repeated_blocks
from emulator.trace.schema import DTYPE_BYTES
from emulator.transforms.fp8 import NARROW


def job_of(s: Scenario, stages: Sequence[Workload], machine: Machine) -> Job:
    decoder, version, accumulation = s.is_language, s.torch_version or CURRENT, s.accumulation or 1
    stack = s.stack
    kind = kind_of(s)
    if stack.engine == "zero" and kind.one_process:
        raise InputError(f"{stack.name} runs a process for each GPU. Use --strategy zero2.", "--strategy")
    if s.offloads_activations and not any(repeated_blocks(stage.trace) for stage in stages):
        raise InputError(
            "activations leave block by block, and this model has no repeated blocks. Leave them out.",
            "--offload",
        )
    strategy = kind(**{name: getattr(s, name) for name in kind.options() if hasattr(s, name)}).with_options(
        # pytorch/pytorch pull request 103939 made the cache of cuDNN's v8 plans thread_local.
        replans=at_least(version, 2, 1) and bool(s.cudnn_v8) and not stages[0].gpu.is_cpu,
        fuses_accumulation=at_least(version, 2, 0),
        more_units=stack.more_units if decoder and not s.tied else (),
        waits_for_gathers=decoder and stack.waits_for_gathers,
        adapter_units=decoder and stack.waits_for_gathers and s.tuning != "full",
        modules_per_stack=(s.experts or 1) if stack.loops_experts else 1,
        narrow_bytes=NARROW.get(s.precision, 0.0),
        sums_copies_once=decoder and stack.sums_copies_once,
    )
    size = (s.global_batch or 1) // accumulation if kind.one_process else s.batch_per_gpu or 1
    habits = {field.name: getattr(s, field.name) for field in fields(Habits) if hasattr(s, field.name)}
    habits |= {"clips": bool(s.clip), "checks_loss": decoder and stack.trainer and (s.pp or 1) == 1}
    # Trainer always takes its batches from a loader, so one that starts on the device means a loop of one's own.
    habits["checks_loss"] &= s.input_on != "device"
    habits["offload"] = s.offloaded_state
    # ProcessGroupNCCL called record_stream on its tensors. Overlapped collectives have buffers of their own.
    habits["holds_gathers"] = s.torch < (2, 8) and not s.tp_overlap and bool(s.sequence_parallel)
    if s.loader_ms_per_sample is not None:
        cores = s.cpu_cores and s.cpu_cores / (1 if kind.one_process else machine.interconnect.host_gpus)
        habits["loader"] = Loader(s.loader_ms_per_sample / 1e3, s.workers or 0, s.prefetch_factor or 2, cores)
    precision, degrees = types_of(s, decoder).precision, Degrees(s.tp or 1, s.cp or 1, s.ep or 1)
    pipeline = _pipeline(s, stages, precision) if stages[1:] else Pipeline()
    return Job(
        stages[0],
        machine,
        strategy,
        Batch(size, accumulation),
        Habits(**habits),
        precision,
        degrees,
        pipeline,
        Experts(
            tensor=s.etp or 1,
            per_copy=(s.top_k or 1) if s.dispatcher == "deepep" else 1,
            groups=written.expert_groups if (written := model_of(s).decoder) else (1, 1),
            beside="pair" if s.ep_overlap else "shared" if s.shared_overlap else "",
        ),
    )


def tied_bytes(s: Scenario, tp: int, precision: Precision) -> float:
    """Gives the size of the gradient that the two ends of a pipeline must sum."""
    width = DTYPE_BYTES[precision.compute if precision.reduction == "own" else precision.reduction]
    return bool(s.tied and s.tuning == "full") * (s.vocab or 0) * (s.hidden or 0) * width / tp


def exchange_of(s: Scenario) -> SendWait:
    if s.pp_schedule in ("interleaved", "zero-bubble", "dualpipe-v") and s.stack.overlaps_looped_sends:
        return "overlapped"
    return "synchronized" if s.stack.synchronizes_sends else "blocking"


def _pipeline(s: Scenario, stages: Sequence[Workload], precision: Precision) -> Pipeline:
    tied, exchange = tied_bytes(s, s.tp or 1, precision), exchange_of(s)
    tied *= s.pp_schedule != "dualpipe-v"  # one rank holds both ends
    scatters = s.stack.scatters_sends and not s.sequence_parallel
    return Pipeline(tuple(stages), s.pp or 1, s.pp_schedule or "1f1b", exchange, tied, scatters)
