"""Warnings about a job that can be answered, but perhaps not as its asker expects, and refusals of some."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.common.errors import InputError
from emulator.common.units import format_count
from emulator.costs.rates import has_fp4
from emulator.hardware.choice import measured_only_gloo
from emulator.hardware.gpus import Gpu
from emulator.scenario.completed import Completed
from emulator.scenario.defaults import STRATEGY_OPTIONS
from emulator.scenario.fields import Scenario, flag
from emulator.scenario.gpu import known_gpu
from emulator.strategies.job import Job
from emulator.strategies.registry import with_option
from emulator.trace.inputs import parse_input

_SMALL_IMAGES = {"mnist": 28, "fashion-mnist": 28, "cifar10": 32, "cifar100": 32, "tiny-imagenet": 64}
"""Pixels a side, where that is far from what the built-in models take."""
_LONG_SEQUENCE = 4096
"""From about this many tokens, a mask on attention can cost more than compiling saves."""


def cautions_about(asked: Scenario, full: Completed, job: Job) -> Iterator[str]:
    for topic in (_idle_fields, _model, _split, _arithmetic, _machine, _epoch):
        yield from topic(asked, full)
    yield from _compiled_mask(full, job)
    yield from _measurements(asked, full, job)
    if full.gpus > 1:
        yield from job.strategy.cautions(job)


def _idle_fields(asked: Scenario, full: Completed) -> Iterator[str]:
    """Names each field that was given and changes nothing."""
    for need, is_met, names in (
        ("--tuning lora or qlora", full.tuning != "full", ["lora_rank", "lora_targets", "lora_dropout"]),
        ("--tp", full.tp > 1, ["sequence_parallel", "tp_overlap"]),
        ("--ep", full.ep > 1, ["expert_imbalance", "dispatcher", "ep_overlap", "shared_overlap"]),
        ("--precision fp8 and --framework megatron", full.fp8_param_gather, ["fp8_param_gather"]),
    ):
        idle = [name for name in names if getattr(asked, name) and not is_met]
        yield from (f"{flag(name)} has no effect without {need}." for name in idle)
    if full.pp == 1 and ((asked.virtual_stages or 1) > 1 or asked.pp_schedule not in (None, "1f1b")):
        yield "--pp-schedule and --virtual-stages have no effect without --pp."
    if full.loader_ms_per_sample is None and (asked.workers or asked.cpu_cores or asked.prefetch_factor):
        yield "The loader's settings have no effect without --loader-ms-per-sample."
    for name, default in STRATEGY_OPTIONS.items():
        if getattr(asked, name) not in (None, default) and name not in full.strategy_class.options():
            others = with_option(name)
            cause = f"{full.strategy}; it is for {', '.join(others)}"
            yield f"{flag(name)} has no effect under {full.framework if full.strategy in others else cause}."


def _model(asked: Scenario, full: Completed) -> Iterator[str]:
    model, framework = full.sources.model, full.framework
    if model.stored:
        yield model.stored.note(full.tuning)
    if model.decoder:
        if asked.compile not in (None, full.compile):
            yield f"--compile has no effect under {framework}, whose kernels are fused already."
        if asked.document_len and asked.attention == "unfused":
            yield "--document-len has no effect on unfused attention, which computes every score."
        if asked.padding and not full.framework_spec.layers.hub_code:
            yield f"--padding has no effect under {framework}, whose attention takes no mask."
        return
    idle: dict[str, object] = {}
    if not model.has_config:
        idle |= {"attention": asked.attention, "padding": asked.padding}
    if not (model.has_config and model.is_language):
        idle |= {"kernels": asked.kernels == "fused", "fused_loss": asked.fused_loss}
    for name in filter(idle.get, idle):
        yield f"{flag(name)} has no effect: this model runs the operators that its own code has."
    if model.is_language and full.framework_spec.defaults.kernels == "fused" and not asked.kernels:
        yield (
            f"The code of transformers is timed, though {framework} would fuse its kernels. For Liger's, which are "
            "like those, add --kernels fused."
        )


def _compiled_mask(full: Completed, job: Job) -> Iterator[str]:
    if full.compile == "no" or full.padding or not full.is_language:
        return
    masked = any(row.masked for row in job.workload.trace.primitives)
    if masked and parse_input(full.input).size >= _LONG_SEQUENCE:
        yield (
            "Compiled whole, transformers gives attention a mask, so it computes every score. That is counted, and "
            "is slow at this length. Compiling each block alone avoids it, as does FlashAttention's own package."
        )


def _split(asked: Scenario, full: Completed) -> Iterator[str]:
    if full.ep == 1 and asked.etp not in (None, 1, full.tp):
        yield "--etp has no effect without --ep, since --tp then divides the experts."
    if full.tp > 1 and full.ep > 1 and not asked.etp:
        cause = "With --ep, each expert stays whole on its GPU, and --tp splits only the rest of a layer."
        yield f"{cause} --etp divides the experts."
    if asked.prefetch and full.pp > 1:
        yield "--prefetch has little effect in a pipeline, whose stages gather their weights once a step."
    if full.ep_overlap and (full.recompute == "full" or full.pp_schedule in ("1f1b", "gpipe")):
        yield (
            "This overlap is hypothetical: frameworks pair micro-batches only without --recompute full, and "
            "under --pp only with --pp-schedule interleaved or dualpipe-v."
        )


def _arithmetic(asked: Scenario, full: Completed) -> Iterator[str]:
    gpu, precision = full.sources.gpu, full.precision
    if precision == "tf32" and not gpu.tf32_flops:
        yield f"The {gpu.label} has no TF32, so this runs as fp32."
    if precision == "nvfp4" and not has_fp4(gpu):
        yield f"The {gpu.label} cannot compute in nvfp4, so this is hypothetical. Use fp8 or bf16-mixed."
    if precision == "fp8" and not gpu.fp8_flops:
        yield f"The {gpu.label} has no fp8 arithmetic, so this pays for the casts and gains nothing."
    if precision in ("bf16", "bf16-mixed") and not gpu.bf16:
        yield f"The {gpu.label} has no bf16 arithmetic. It computes at the rate of fp32; --precision amp uses fp16."


def machine_surprises(asked: Scenario, gpu: Gpu) -> Iterator[str]:
    if gpu.is_cpu and asked.backend == "nccl":
        yield "NCCL does not run on CPUs, so the backend is gloo."


def _machine(asked: Scenario, full: Completed) -> Iterator[str]:
    yield from machine_surprises(asked, full.sources.gpu)
    if (asked.backend, full.backend) == ("gloo", "nccl"):
        yield f"--backend has no effect under {full.strategy}, which always uses NCCL."
    if (asked.backend, full.backend) == ("nccl", "gloo") and not full.sources.gpu.is_cpu:
        yield "This link is gloo between processes, so the backend is gloo. For NCCL, leave out --link."
    if (full.gpu, full.strategy) == ("cpu", "dp") and full.gpus > 1:
        yield "DataParallel does not split a batch over CPUs, so this is hypothetical. Use --strategy ddp."


def _epoch(asked: Scenario, full: Completed) -> Iterator[str]:
    if full.samples and full.samples < full.global_batch:
        cause = "The epoch is smaller than one step's batch, so its time and the speedup say little."
        yield f"{cause} Give a larger one with --samples or --dataset."
    side, trace = _SMALL_IMAGES.get(asked.dataset or ""), full.sources.trace
    if side and trace.input and not (asked.input or trace.measurements):
        shape = parse_input(trace.input)
        if shape.kind == "image" and shape.size > side**2:
            yield (
                f"--dataset gives only the number of samples, and each is taken to be {trace.input}. "
                f"For {asked.dataset}'s own size, add --input {shape.dims[0]}x{side}x{side}."
            )


def _measurements(asked: Scenario, full: Completed, job: Job) -> Iterator[str]:
    """Warns where the question goes beyond what its trace or its calibration can show."""
    trace, calibration, links = full.sources.trace, full.sources.calibration, job.machine.interconnect
    if trace.origin != "family" and abs(job.workload.parameter_ratio - 1) > 0.2:
        yield (
            f"{trace.name} has {format_count(trace.parameter_count)} parameters. --params changes only the bytes "
            f"sent and stored, not compute; for a model of another size, use --model {trace.family}."
        )
    if trace.origin != "family" and (asked.modules or asked.embedding_params):
        yield "--modules and --embedding-params shape a family only, so they have no effect here."
    if trace.measurements and asked.gpu and trace.gpu and not known_gpu(trace.gpu, calibration):
        if known_gpu(asked.gpu) and not (asked.has_baseline or asked.gpu.lower().endswith((".yaml", ".yml"))):
            raise InputError(
                f"the trace's GPU, {trace.gpu!r}, is not in the catalogue, so its times cannot be rescaled. Give a "
                "--calibration that was made on it, or name a GPU that is like it in `trace import --gpu`.",
                "--gpu",
            )
        yield f"The trace's GPU, {trace.gpu!r}, is not in the catalogue, and is taken to be this one."
    if (trace.origin, trace.gpu) == ("imported", "cpu") and not full.sources.gpu.is_cpu:
        cause = "The profile was made on a CPU. Its times on a GPU are rough estimates, not measurements"
        yield f"{cause}: profile it on any GPU, or give --baseline-ms."
    convolutions = (primitive.convolution for primitive in trace.primitives)
    if asked.cudnn_v8 is False and job.precision.compute == "bf16" and any(convolutions):
        cause = "without its v8 API cuDNN takes no bf16 convolutions, and PyTorch's own slow ones are not modelled."
        raise InputError(f"{cause} Use --precision amp, or leave this out.", "--cudnn-v8")
    if calibration and calibration.is_outdated:
        cause = "The calibration was fitted by an earlier release, whose costs differ, so the range is wider."
        yield f"{cause} Run `calibrate --runs` again on the same runs."
    calibrated = links.network_calibrated or (links.link_calibrated and full.gpus > 1)
    if calibrated and getattr(job.strategy, "backend", None) == "nccl" and measured_only_gloo(calibration):
        cause = "The calibration measured allreduce only on gloo, so NCCL's is an estimate."
        yield f"{cause} For what was measured, use --backend gloo."
