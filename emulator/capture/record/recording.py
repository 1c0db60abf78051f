"""The steps recorded at one batch size, and what they say about the loop."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim.optimizer import Optimizer

from emulator.capture.layer_drop import recording_cautions
from emulator.capture.record.agreement import held_to_measurement
from emulator.capture.record.engines import Engine, cudnn_switches
from emulator.capture.record.loader_watch import LoaderFacts
from emulator.capture.record.loop_watch import LoopWatch
from emulator.capture.record.reconcile import Purpose, Step, reconcile, typical
from emulator.capture.record.sizes import mean_shape, over_shapes, several_batches
from emulator.common.units import MIB
from emulator.trace import schema as stored
from emulator.trace.inputs import InputShape
from emulator.trace.schema import FLOATS, Layout, Loop, Measurement, Precision, Trace

ON_A_CPU = (
    "The trace was recorded on a CPU. Its times on a GPU are rough estimates, not measurements: record it on "
    "any GPU, or give --baseline-ms."
)
UNFUSED_DROPOUT = (
    "A CPU fuses neither dropout nor attention that has dropout, so this trace's memory is too high for a GPU: up "
    "to several times, for a transformer. `run -o` keeps a trace of CUDA's operators, and needs no GPU."
)
NOT_COMPILED = (
    "torch.compile was off while recording, so the times are the eager model's, and what compiling gains is "
    "estimated. To measure it, import a profile of the compiled run."
)
SEVERAL_PASSES = (
    "An iteration has several different backward passes, and the trace holds them all. On several GPUs each "
    "gradient is taken to be exchanged once; DDP does so after every pass that reaches it."
)
_UNSTEADY = 0.25
"""Steps that spread more than this make a median of a few of them unreliable."""


@dataclass
class Recording:
    first: bool
    """Whether it has the loop's first batch size."""
    late: bool = False
    """Whether it began anew, after steps that turned out to be parts of an iteration."""
    steps: list[Step] = field(default_factory=list)
    loader: LoaderFacts | None = None
    worker_seconds: float | None = None
    """Per batch."""
    peak: int | None = None
    world_size: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    """The fields of `Loop` that cuDNN's switches and DDP's options give."""

    def of(self, purpose: Purpose) -> list[Step]:
        return [step for step in self.steps if step.purpose == purpose]

    @property
    def shapes(self) -> list[InputShape]:
        several = any(step.passes > 1 for step in self.steps)  # a later pass may always have another input
        return [shape for step in self.steps for shape in step.inputs[: 1 if several else None]]

    def add(self, step: Step, watch: LoopWatch, engine: Engine) -> None:
        self.steps.append(step)
        self.settings = cudnn_switches()
        self.peak, self.world_size = engine.peak_bytes(), step.devices
        for root in watch.roots:
            if isinstance(root, nn.parallel.DistributedDataParallel):
                self.world_size = torch.distributed.get_world_size(root.process_group)
                self.settings |= _ddp_settings(root)
        self.loader = watch.loader
        if self.loader and self.loader.timer:
            self.worker_seconds = self.loader.timer.batch_seconds() or self.worker_seconds


def _ddp_settings(wrapper: nn.parallel.DistributedDataParallel) -> dict[str, Any]:
    megabytes = wrapper.bucket_bytes_cap / MIB
    return {
        "strategy": "ddp",
        "bucket_mb": None if megabytes == 25 else megabytes,
        "bucket_view": wrapper.gradient_as_bucket_view or None,
        "find_unused": wrapper.find_unused_parameters or None,
        "sync_batchnorm": any(isinstance(layer, nn.SyncBatchNorm) for layer in wrapper.modules()) or None,
    }


def trace_of(recording: Recording, watch: LoopWatch, engine: Engine, name: str, planned: int) -> Trace:
    timed = recording.of("timed") or recording.of("warm-up")[-1:]
    trace = reconcile(recording.of("traced"), recording.of("drained") or timed, timed, name)
    measurement = _measurement(recording, timed, trace, engine)
    strategy: Literal["dp"] | None = "dp" if timed[0].devices > 1 else None
    loop = replace(trace.loop, optimizer=optimizer_kind(watch.optimizers), strategy=strategy)
    loop = replace(
        loop, clip=_clips(trace), to_compile="yes" if watch.compiled else None, **recording.settings
    )
    trace = replace(
        trace,
        precision=_precision(trace) or engine.fp32_precision(),
        layout=_layout(trace),
        world_size=recording.world_size,
        loop=_with_loader(loop, recording, timed),
        measurements=(measurement,),
        warnings=tuple(_warnings(recording, timed, measurement, watch, planned)),
    )
    if trace.input and len(set(seen := recording.shapes)) > 1:
        trace = over_shapes(
            trace,
            mean_shape([shape for each in timed for shape in each.inputs if shape in seen] or seen),
            seen,
        )
    trace = held_to_measurement(trace)
    if engine.asynchronous:
        return trace
    drops_out = any(primitive.name == "aten::bernoulli_" for primitive in trace.primitives)
    return replace(trace, warnings=(*trace.warnings, ON_A_CPU, *[UNFUSED_DROPOUT] * drops_out))


def _measurement(recording: Recording, timed: list[Step], trace: Trace, engine: Engine) -> Measurement:
    seconds = [engine.between(each.start, each.end) if each.start else sum(each.seconds) for each in timed]
    median, repeats = typical(timed)(seconds), trace.loop.accumulation or 1
    return Measurement(
        batch=trace.batch,
        steps=len(timed),
        step_seconds=median,
        step_spread=statistics.pstdev(seconds) / median,
        first_step_seconds=sum(recording.steps[0].seconds)
        if recording.first and not recording.late
        else None,
        device_busy_seconds=sum(
            primitive.device_seconds[0] * (1 if primitive.phase == "optimizer" else repeats)
            for primitive in trace.primitives
        ),
        # The peak is the process's, and is not ours to reset, so it holds only for the first batch size.
        peak_memory_bytes=recording.peak if recording.first and recording.world_size == 1 else None,
    )


def _with_loader(loop: Loop, recording: Recording, timed: list[Step]) -> Loop:
    if (loader := recording.loader) is None:
        return loop
    loop = replace(loop, samples=loader.samples, drop_last=loader.drop_last)
    seconds = (
        recording.worker_seconds if loader.workers else statistics.median(s.total("loader") for s in timed)
    )
    if seconds is None:
        return loop
    batch = loader.batch or timed[0].batch * timed[0].devices
    return replace(loop, workers=loader.workers, loader_ms_per_sample=1e3 * seconds / batch)


def _warnings(
    recording: Recording, timed: list[Step], measurement: Measurement, watch: LoopWatch, planned: int
) -> Iterator[str]:
    if len(recording.steps) < planned:
        yield (
            f"The loop ended after {len(recording.steps)} of the {planned} steps that a recording takes, so "
            "the times are rough. Record a longer loop."
        )
    if measurement.step_spread > _UNSTEADY and len(set(recording.shapes)) < 2:
        yield (
            f"Steps varied by {measurement.step_spread:.0%} while they were timed. Record more steps, or on "
            "a quieter machine."
        )
    if timed[0].passes > 1:
        yield SEVERAL_PASSES
        if (batches := statistics.median_low(each.sections.count("loader") for each in timed)) > timed[
            0
        ].micro_batches:
            yield several_batches(batches)
    yield from {step.caution for step in recording.steps if step.caution}
    yield from recording_cautions(watch.roots)
    if watch.compiled:
        yield NOT_COMPILED
    if recording.loader and recording.loader.workers and recording.worker_seconds is None:
        yield "The loader's workers were not timed. Start iterating over it inside the `with` block."
    if any(step.tracer and step.tracer.side_streams for step in recording.steps):
        yield "The step uses several CUDA streams; their kernels are played one after another."
    if recording.steps[0].devices > 1:
        yield (
            "It was recorded under DataParallel, so the loss is that of the whole batch, and backward's host "
            "time includes the reduce. For a closer trace, record on one GPU."
        )


def optimizer_kind(optimizers: list[Optimizer]) -> stored.Optimizer:
    """The nearest of the kinds that can be estimated, by name or else by how much state it keeps."""
    if not optimizers:
        return "none"
    optimizer = optimizers[0]
    name = type(optimizer).__name__.lower()
    if "lamb" in name:
        return "lamb"
    if "adam" in name:
        return "fused-adam" if "fused" in name or optimizer.defaults.get("fused") else "adam"
    kept = (
        sum(getattr(v, "shape", None) == k.shape for v in state.values())
        for k, state in optimizer.state.items()
    )
    return "adam" if max(kept, default=0) > 1 else "sgd"


def _clips(trace: Trace) -> bool:
    """clip_grad_norm_ takes the norm of the gradients' norms, and clamps the factor that follows from it."""
    names = {primitive.name for primitive in trace.primitives if primitive.phase == "optimizer"}
    return names >= {"aten::linalg_vector_norm", "aten::clamp"}


def _precision(trace: Trace) -> Precision | None:
    weights = max(
        (
            trace.tensors[parameter.tensor]
            for parameter in trace.parameters
            if trace.tensors[parameter.tensor].dtype in FLOATS
        ),
        key=lambda t: t.elements,
    )
    if weights.dtype in ("fp16", "bf16", "fp64"):
        return weights.dtype
    arithmetic = {
        trace.tensors[i].dtype for primitive in trace.primitives if primitive.flops for i in primitive.reads
    }
    return "amp" if "fp16" in arithmetic else "bf16-mixed" if "bf16" in arithmetic else None


def _layout(trace: Trace) -> Layout:
    layouts = [
        trace.tensors[primitive.reads[0]].layout
        for primitive in trace.primitives
        if primitive.convolution and primitive.reads
    ]
    return "channels-last" if 2 * layouts.count("channels-last") > len(layouts) else "contiguous"
