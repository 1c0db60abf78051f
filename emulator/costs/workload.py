"""A trace on one kind of device: its times and sizes at any batch size."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from emulator.costs import roofline
from emulator.costs.constants import Group
from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.segments import Segment, cut_segments, even_segment
from emulator.costs.table import KERNEL, ROLE, Floats, Indices, Table, table_of
from emulator.costs.weights import Weights, weights_of
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import Role, Trace

Passes = tuple[list[Segment], list[Segment]]


@dataclass(frozen=True)
class GradientWork:
    """What is done to each gradient as it becomes ready, beyond AccumulateGrad keeping it."""

    launches: float = 0.0
    traffic: float = 0.0
    """Bytes moved, per byte of gradient."""

    def __add__(self, other: GradientWork) -> GradientWork:
        return GradientWork(self.launches + other.launches, self.traffic + other.traffic)


KEEP_GRADIENT = GradientWork()
ADD_GRADIENT = GradientWork(launches=1.0, traffic=3.0)
COPY_GRADIENT = GradientWork(launches=1.0, traffic=2.0)


@dataclass(frozen=True, eq=False)
class Workload:
    """Build one with `workload_of`, so that equal workloads share their caches."""

    trace: Trace
    gpu: Gpu
    input_ratio: float
    parameter_ratio: float
    device_constants: Group
    host_constants: Group

    @cached_property
    def table(self) -> Table:
        return table_of(self.trace)

    @cached_property
    def weights(self) -> Weights:
        return weights_of(self.trace, self.parameter_ratio)

    @cached_property
    def phases(self) -> frozenset[str]:
        return frozenset(self.table.phases)

    @property
    def launch_seconds(self) -> float:
        return self.host_constants["launch_seconds"]

    def sizes(self, batch: float) -> tuple[Floats, Floats, Floats]:
        """FLOPs and bytes moved per primitive, and bytes per tensor."""
        return self.table.sizes(batch / self.trace.batch, self.input_ratio)

    def role_bytes(self, role: Role, batch: float) -> list[float]:
        """The size of each input, label or output tensor."""
        sizes: list[float] = self.sizes(batch)[2][self.table.role == ROLE[role]].tolist()
        return sizes

    def stream_seconds(self, moved_bytes: float, kernels: float = 1) -> float:
        """Device time of element-wise kernels that move this much between them."""
        rate = roofline.stream_rate(self.gpu, self.device_constants)
        return moved_bytes / rate + kernels * self.device_constants["kernel_seconds"]

    def times(self, batch: float) -> tuple[Floats, Floats]:
        """Host and device seconds per primitive."""
        ratio, tf32 = batch / self.trace.batch, self.trace.precision == "tf32"
        device = roofline.device_seconds(
            self.table, ratio, self.input_ratio, self.gpu, tf32, self.device_constants
        )
        return roofline.host_seconds(self.table, self.host_constants)[0], device

    @cached_property
    def forward_gil(self) -> tuple[float, float, int]:
        """Forward's host time with the GIL held, its host time without, and how often it lets go."""
        total, held = roofline.host_seconds(self.table, self.host_constants)
        rows = ~self.table.backward & (held > 0) & (np.array(self.table.phases) == "forward")
        return float(held[rows].sum()), float((total - held)[rows].sum()), int(rows.sum())

    def segments(
        self,
        batch: float,
        after: tuple[int, ...] = (),
        gradients: GradientWork = KEEP_GRADIENT,
        plan_seconds: float = 0.0,
    ) -> tuple[Segment, ...]:
        """The step, cut after the rows in `after` as well as where it must be.

        `plan_seconds` is host time before the first forward convolution of each shape.
        """
        return _segments(self, batch, after, gradients, plan_seconds)

    def passes(self, batch: float, after: tuple[int, ...], gradients: GradientWork) -> Passes:
        """The segments of forward with the loss, and those of backward."""
        return _passes(self, batch, after, gradients)

    def each_parameter(self, phase: str, name: str, work: GradientWork) -> Segment:
        """`work` done to every trained parameter, one after another."""
        return _each_parameter(self, phase, name, work)

    def optimizer_step(self, optimizer: str, unscale: bool, tensor_share: float, size: float) -> Segment:
        """The estimated step over `size` bytes of parameters, in a share of their tensors."""
        return _optimizer_step(self, optimizer, unscale, tensor_share, size)


workload_of = lru_cache(maxsize=2048)(Workload)


@lru_cache(maxsize=2048)
def _segments(
    workload: Workload, batch: float, after: tuple[int, ...], gradients: GradientWork, plan_seconds: float
) -> tuple[Segment, ...]:
    host, device = workload.times(batch)
    if plan_seconds:
        host = host + np.bincount(first_convolutions(workload.trace), minlength=len(host)) * plan_seconds
    if gradients != KEEP_GRADIENT:
        rows, sizes = _gradient_rows(workload.weights)
        extra = workload.stream_seconds(0.0, gradients.launches) + sizes * workload.stream_seconds(
            gradients.traffic, 0
        )
        host = host + np.bincount(rows, minlength=len(host)) * gradients.launches * workload.launch_seconds
        device = device + np.bincount(rows, extra, len(device))
    return cut_segments(workload.trace, host, device, after)


@lru_cache(maxsize=2048)
def _passes(workload: Workload, batch: float, after: tuple[int, ...], gradients: GradientWork) -> Passes:
    own = [
        each for each in workload.segments(batch, after, gradients) if each.phase not in ("load", "optimizer")
    ]
    first = next((index for index, each in enumerate(own) if each.phase == "backward"), len(own))
    return own[:first], own[first:]


@lru_cache(maxsize=512)
def first_convolutions(trace: Trace) -> Indices:
    """The rows at which forward first meets each distinct convolution that cuDNN runs."""
    table, first = table_of(trace), dict[object, int]()
    for row, each in enumerate(trace.primitives):
        # ConvParams::use_cudnn_depthwise: PyTorch's own kernel takes contiguous 32- and 64-bit tensors.
        native = (
            table.kernel[row] == KERNEL["depthwise"] and table.width[row] > 2 and not table.channels_last[row]
        )
        if each.kind == "convolution" and each.phase == "forward" and not native:
            shape = trace.tensors[each.reads[0]].shape if each.reads else each.flops
            first.setdefault((each.convolution, shape), row)
    return np.array(list(first.values()), dtype=np.intp)


@lru_cache(maxsize=512)
def _gradient_rows(weights: Weights) -> tuple[list[int], Floats]:
    return [each.ready or 0 for each in weights.trained], np.array([each.bytes for each in weights.trained])


@lru_cache(maxsize=512)
def _each_parameter(workload: Workload, phase: str, name: str, work: GradientWork) -> Segment:
    weights = workload.weights
    launches = len(weights.trained) * work.launches
    device = workload.stream_seconds(weights.trained_bytes * work.traffic, launches)
    return even_segment(phase, name, launches * workload.launch_seconds, device, round(launches))


@lru_cache(maxsize=512)
def _optimizer_step(
    workload: Workload, optimizer: str, unscale: bool, tensor_share: float, size: float
) -> Segment:
    cost, weights = OPTIMIZERS[optimizer], workload.weights
    applied = (cost.operators + unscale) * len(weights.trained) * tensor_share
    host = applied * workload.host_constants["optimizer_launches"] * workload.launch_seconds
    moved = (cost.traffic + 2 * unscale) * size
    return even_segment(
        "optimizer", optimizer, host, workload.stream_seconds(moved, cost.operators), cost.operators
    )
