"""The steps recorded at one batch size, and what they say about the loop."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim.optimizer import Optimizer

from emulator.capture import loader_watch
from emulator.capture.engines import Engine
from emulator.capture.loop_watch import LoopWatch
from emulator.capture.reconcile import Purpose, Step, reconcile
from emulator.workload import trace as stored
from emulator.workload.trace import Layout, Loop, Measurement, Precision, Trace

_UNSTEADY = 0.25
"""Steps that spread more than this make a median of a few of them unreliable."""


@dataclass
class Recording:
    first: bool
    """Whether its first step was the loop's first."""
    steps: list[Step] = field(default_factory=list)
    loader: Loop = field(default_factory=Loop)
    timer: loader_watch.WorkerTimer | None = None
    loader_batch: int = 1
    peak: int | None = None
    world_size: int = 1

    def of(self, purpose: Purpose) -> list[Step]:
        return [each for each in self.steps if each.purpose == purpose]

    def add(self, step: Step, watch: LoopWatch, engine: Engine) -> None:
        self.steps.append(step)
        self.peak, self.world_size = engine.peak_bytes(), step.devices
        if isinstance(wrapper := watch.roots[0], nn.parallel.DistributedDataParallel):
            self.world_size = torch.distributed.get_world_size(wrapper.process_group)
        if loader := watch.loader:
            self.timer = watch.timers.get(loader)
            self.loader_batch = loader_watch.batch_size(loader) or step.batch * step.devices
            self.loader = Loop(
                samples=loader_watch.epoch_samples(loader),
                drop_last=loader_watch.drops_last(loader),
                workers=loader.num_workers,
            )


def trace_of(recording: Recording, watch: LoopWatch, engine: Engine, name: str, planned: int) -> Trace:
    traced, later = recording.of("traced"), recording.of("warm-up")[1:] or recording.steps[:1]
    timed = recording.of("timed") or later
    trace = reconcile(traced, recording.of("drained") or timed, name)
    seconds = [engine.between(each.start, each.end) if each.start else sum(each.seconds) for each in timed]
    median = statistics.median(seconds)
    busy = sum(each.device_seconds[0] for each in trace.primitives if each.phase != "optimizer")
    busy = busy * (trace.loop.accumulation or 1) + sum(
        each.device_seconds[0] for each in trace.primitives if each.phase == "optimizer"
    )
    measurement = Measurement(
        batch=trace.batch,
        steps=len(timed),
        step_seconds=median,
        step_spread=statistics.pstdev(seconds) / median,
        first_step_seconds=sum(recording.steps[0].seconds) if recording.first else None,
        device_busy_seconds=busy,
        # The peak is the process's, and is not ours to reset, so it holds only for the first batch size.
        peak_memory_bytes=recording.peak if recording.first and recording.world_size == 1 else None,
    )
    loader = recording.loader
    batch_seconds = recording.timer.batch_seconds() if recording.timer else None
    if loader.workers == 0:
        batch_seconds = statistics.median(each.total("loader") for each in timed)
    loop = replace(
        trace.loop,
        optimizer=_optimizer(watch.optimizers),
        samples=loader.samples,
        drop_last=loader.drop_last,
        workers=None if batch_seconds is None else loader.workers,
        loader_ms_per_sample=None if batch_seconds is None else 1e3 * batch_seconds / recording.loader_batch,
    )
    inputs = {each.input for each in recording.steps}
    notes = {
        f"The loop ended after {len(recording.steps)} of the {planned} steps that a recording takes, so the times "
        "are rough. Train for longer.": len(recording.steps) < planned,
        f"Steps varied by {measurement.step_spread:.0%} while they were timed. Record more steps, or on a quieter "
        "machine.": measurement.step_spread > _UNSTEADY,
        "The input's size varies from step to step: times are medians, and shapes and memory are one step's.": len(
            inputs
        )
        > 1,
        "The loader's workers started before the recording, so they were not timed. Start iterating inside the "
        "`with` block.": bool(loader.workers) and batch_seconds is None,
        "The model uses several CUDA streams; their kernels are played one after another.": any(
            each.tracer and each.tracer.side_streams for each in traced
        ),
        "It was recorded under DataParallel, so the loss is that of the whole batch and backward's host time is "
        "too high. For a closer trace, record on one GPU.": traced[0].devices > 1,
    }
    return replace(
        trace,
        precision=_precision(trace) or engine.fp32_precision(),
        layout=_layout(trace),
        world_size=recording.world_size,
        loop=loop,
        measurements=(measurement,),
        warnings=tuple(note for note, applies in notes.items() if applies),
    )


def _optimizer(optimizers: list[Optimizer]) -> stored.Optimizer:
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


def _precision(trace: Trace) -> Precision | None:
    weights = max(
        (trace.tensors[each.tensor] for each in trace.parameters if each.gradient is not None),
        key=lambda t: t.elements,
    )
    if weights.dtype in ("fp16", "bf16", "fp64"):
        return weights.dtype
    arithmetic = (trace.tensors[i].dtype for each in trace.primitives if each.flops for i in each.reads)
    return "amp" if {"fp16", "bf16"} & set(arithmetic) else None


def _layout(trace: Trace) -> Layout:
    layouts = [
        trace.tensors[each.reads[0]].layout for each in trace.primitives if each.convolution and each.reads
    ]
    return "channels-last" if 2 * layouts.count("channels-last") > len(layouts) else "contiguous"
