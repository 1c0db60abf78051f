"""The steps recorded at one batch size, and what they say about the loop."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from emulator.capture.layer_drop import recording_cautions
from emulator.capture.record import loop
from emulator.capture.record.agreement import held_to_measurement
from emulator.capture.record.engines import Engine
from emulator.capture.record.loop_watch import LoopWatch
from emulator.capture.record.reconcile import reconcile, typical
from emulator.capture.record.sizes import mean_shape, over_shapes
from emulator.capture.record.step import Purpose, Step
from emulator.common.units import MIB
from emulator.trace.inputs import InputShape
from emulator.trace.schema import FLOATS, Layout, Measurement, Precision, Trace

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
_UNSTEADY = 0.25
"""Steps that spread more than this make a median of a few of them unreliable."""


@dataclass
class RecordedLoop:
    watch: LoopWatch
    engine: Engine
    first: bool
    """Whether it has the loop's first batch size."""
    late: bool
    """Whether it began anew, after steps that turned out to be parts of an iteration."""
    steps: list[Step] = field(default_factory=list)
    loader: loop.LoaderFacts | None = None
    worker_seconds: float | None = None
    """What a worker takes for one batch."""
    peak: int | None = None
    world_size: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    """The fields of `Loop` that cuDNN's switches and the model's wrapper give."""

    def of(self, purpose: Purpose) -> list[Step]:
        return [step for step in self.steps if step.purpose == purpose]

    @property
    def shapes(self) -> list[InputShape]:
        several = any(step.passes > 1 for step in self.steps)  # a later pass may always have another input
        return [shape for step in self.steps for shape in step.inputs[: 1 if several else None]]

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.settings = loop.cudnn_switches()
        self.peak, self.world_size, self.loader = self.engine.peak_bytes(), step.devices, self.watch.loader
        for root in self.watch.roots:
            if isinstance(root, nn.parallel.DistributedDataParallel):
                self.world_size = torch.distributed.get_world_size(root.process_group)
                self.settings |= {
                    "strategy": "ddp",
                    "bucket_mb": None if root.bucket_bytes_cap == 25 * MIB else root.bucket_bytes_cap / MIB,
                    "bucket_view": root.gradient_as_bucket_view or None,
                    "find_unused": root.find_unused_parameters or None,
                    "sync_batchnorm": loop.has_sync_batchnorm(root),
                }
        if self.loader and self.loader.timer:
            self.worker_seconds = self.loader.timer.batch_seconds() or self.worker_seconds

    def trace(self, name: str, planned: int) -> Trace:
        timed, on_gpu = self.of("timed") or self.of("warm-up")[-1:], self.engine.asynchronous
        trace = reconcile(self.of("traced"), self.of("drained") or timed, timed, name)
        measurement = self._measurement(timed, trace)
        trace = replace(
            trace,
            precision=_precision(trace) or (loop.cuda_fp32_precision() if on_gpu else None),
            layout=_layout(trace),
            world_size=self.world_size,
            loop=replace(trace.loop, clip=_clips(trace), **self._loop_fields(timed)),
            measurements=(measurement,),
            warnings=tuple(self._warnings(timed, measurement.step_spread, planned)),
        )
        if trace.input and len(set(seen := self.shapes)) > 1:
            while_timed = [shape for step in timed for shape in step.inputs if shape in seen]
            trace = over_shapes(trace, mean_shape(while_timed or seen), seen)
        trace = held_to_measurement(trace)
        if on_gpu:
            return trace
        drops_out = any(primitive.name == "aten::bernoulli_" for primitive in trace.primitives)
        return replace(trace, warnings=(*trace.warnings, ON_A_CPU, *[UNFUSED_DROPOUT] * drops_out))

    def _measurement(self, timed: list[Step], trace: Trace) -> Measurement:
        between = self.engine.between
        seconds = [between(step.start, step.end) if step.start else sum(step.seconds) for step in timed]
        median, repeats = typical(timed)(seconds), trace.loop.accumulation or 1
        busy = sum(
            row.device_seconds[0] * (1 if row.phase == "optimizer" else repeats) for row in trace.primitives
        )
        return Measurement(
            batch=trace.batch,
            steps=len(timed),
            step_seconds=median,
            step_spread=statistics.pstdev(seconds) / median,
            first_step_seconds=sum(self.steps[0].seconds) if self.first and not self.late else None,
            device_busy_seconds=busy,
            # The peak is the process's, and is not ours to reset, so it holds only for the first batch size.
            peak_memory_bytes=self.peak if self.first and self.world_size == 1 else None,
        )

    def _loop_fields(self, timed: list[Step]) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "optimizer": loop.optimizer_kind(self.watch.optimizers[0]) if self.watch.optimizers else "none",
            "strategy": "dp" if timed[0].devices > 1 else None,
            "to_compile": "yes" if self.watch.compiled else None,
        }
        if loader := self.loader:
            fields.update(samples=loader.samples, drop_last=loader.drop_last)
            waited = statistics.median(step.total("loader") for step in timed)
            if (seconds := self.worker_seconds if loader.workers else waited) is not None:
                batch = loader.batch or timed[0].batch * timed[0].devices
                fields.update(workers=loader.workers, loader_ms_per_sample=1e3 * seconds / batch)
        return fields | self.settings

    def _warnings(self, timed: list[Step], spread: float, planned: int) -> Iterator[str]:
        if len(self.steps) < planned:
            yield (
                f"The loop ended after {len(self.steps)} of the {planned} steps that a recording takes, so "
                "the times are rough. Record a longer loop."
            )
        if spread > _UNSTEADY and len(set(self.shapes)) < 2:
            yield f"Steps varied by {spread:.0%} while they were timed. Record more steps, or on a quieter machine."
        if timed[0].passes > 1:
            yield loop.SEVERAL_PASSES
            batches = statistics.median_low(step.sections.count("loader") for step in timed)
            if batches > timed[0].micro_batches:
                yield loop.SEVERAL_BATCHES.format(batches)
        yield from {step.caution for step in self.steps if step.caution}
        yield from recording_cautions(self.watch.roots)
        if self.watch.compiled:
            yield NOT_COMPILED
        if self.loader and self.loader.workers and self.worker_seconds is None:
            yield "The loader's workers were not timed. Start iterating over it inside the `with` block."
        if any(step.tracer and step.tracer.side_streams for step in self.steps):
            yield "The step uses several CUDA streams; their kernels are played one after another."
        if self.steps[0].devices > 1:
            yield (
                "It was recorded under DataParallel, so the loss is that of the whole batch, and backward's host "
                "time includes the reduce. For a closer trace, record on one GPU."
            )


def _clips(trace: Trace) -> bool:
    """clip_grad_norm_ takes the norm of the gradients' norms, and clamps the factor that follows from it."""
    names = {primitive.name for primitive in trace.primitives if primitive.phase == "optimizer"}
    return names >= {"aten::linalg_vector_norm", "aten::clamp"}


def _precision(trace: Trace) -> Precision | None:
    weights = [trace.tensors[parameter.tensor] for parameter in trace.parameters]
    floats = (weight for weight in weights if weight.dtype in FLOATS)
    largest = max(floats, key=lambda weight: weight.elements)
    if largest.dtype in ("fp16", "bf16", "fp64"):
        return largest.dtype
    arithmetic = {trace.tensors[i].dtype for row in trace.primitives if row.flops for i in row.reads}
    return "amp" if "fp16" in arithmetic else "bf16-mixed" if "bf16" in arithmetic else None


def _layout(trace: Trace) -> Layout:
    layouts = [
        trace.tensors[row.reads[0]].layout for row in trace.primitives if row.convolution and row.reads
    ]
    return "channels-last" if 2 * layouts.count("channels-last") > len(layouts) else "contiguous"
