"""A trace on one kind of device: its times and sizes at any batch size."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

import numpy as np

from emulator.costs import roofline
from emulator.costs.constants import Group
from emulator.costs.host import host_seconds
from emulator.costs.optimizers import seconds_per_byte
from emulator.costs.rates import launch_seconds, stream_rate
from emulator.costs.rows import Rows, rows_of
from emulator.costs.segments import Folded, Segment, cut_segments, even_segment
from emulator.costs.software import CURRENT, Software
from emulator.costs.split import Price, folded
from emulator.costs.table import KERNEL, ROLE, Floats, Indices, Table, table_of
from emulator.costs.weights import StoredAs, Weights, weights_of
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import FIXED, Dtype, Role, Trace

Passes = tuple[list[Segment], list[Segment]]


class GradientWork(NamedTuple):
    """What is done to each gradient as it becomes ready, beyond AccumulateGrad keeping it."""

    launches: float = 0.0
    traffic: float = 0.0
    """Bytes moved, per byte of gradient."""

    def plus(self, other: GradientWork) -> GradientWork:
        return GradientWork(self.launches + other.launches, self.traffic + other.traffic)


KEEP_GRADIENT = GradientWork()
ADD_GRADIENT = GradientWork(launches=1.0, traffic=3.0)
COPY_GRADIENT = GradientWork(launches=1.0, traffic=2.0)


@dataclass(frozen=True, eq=False)
class Workload:
    """Build one with `workload_of`, so that equal workloads share their caches.

    `trace`, `table` and `sizes` have the listed rows. All else counts every copy of a repeated block.
    """

    rows: Rows
    gpu: Gpu
    input_ratio: float
    parameter_ratio: float
    device_constants: Group
    host_constants: Group
    software: Software = CURRENT

    def of(self, trace: Trace, input_ratio: float | None = None) -> Workload:
        """Another trace on the same device."""
        ratios = input_ratio or self.input_ratio, self.parameter_ratio
        return workload_of(
            trace, self.gpu, *ratios, self.device_constants, self.host_constants, self.software
        )

    @cached_property
    def trace(self) -> Trace:
        return self.rows.trace

    @cached_property
    def table(self) -> Table:
        return table_of(self.trace)

    @cached_property
    def weights(self) -> Weights:
        return weights_of(self.rows, self.parameter_ratio)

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
        return _role_bytes(self, role, batch)

    def stream_seconds(self, moved_bytes: float, kernels: float = 1) -> float:
        """Device time of element-wise kernels that move this much between them."""
        rate, each = self._streaming
        return moved_bytes / rate + kernels * each

    @cached_property
    def _streaming(self) -> tuple[float, float]:
        return stream_rate(self.gpu, self.device_constants), launch_seconds(self.gpu, self.device_constants)

    def times(self, batch: float) -> tuple[Floats, Floats]:
        """Host and device seconds for each row of the step."""
        host, device = _listed_times(self, batch)
        return host[self.rows.order], device[self.rows.order]

    def listed_times(self, batch: float) -> tuple[Floats, Floats]:
        return _listed_times(self, batch)

    def times_among(self, batch: float, repeats: Floats | None = None) -> tuple[Floats, Floats]:
        """Gives the listed rows' times in a step that runs each so many times, which sets the GPU's clock."""
        ratios = batch / self.trace.batch, self.input_ratio
        device = roofline.device_seconds(
            self.table, *ratios, self.gpu, self.software, self.device_constants, repeats
        )
        return host_seconds(self.trace, self.software, self.host_constants)[0], device

    @cached_property
    def forward_gil(self) -> tuple[float, float, int]:
        """Forward's host time with the GIL held, its host time without, and how often it lets go."""
        total, held = host_seconds(self.trace, self.software, self.host_constants)
        rows = ~self.table.backward & (held > 0) & (np.array(self.table.phases) == "forward")
        copies = self.rows.copies * rows
        return float(held @ copies), float((total - held) @ copies), int(copies.sum())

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

    def passes(
        self,
        batch: float,
        after: tuple[int, ...],
        gradients: GradientWork,
        prices: tuple[Price, ...] = (),
        defers: bool = False,
    ) -> Passes:
        """The segments of forward with the loss, and those of backward.

        `prices` are those of `messages_of(trace).distinct`. `defers` leaves the weight gradients out.
        """
        return _passes(self, batch, after, gradients, prices, defers)

    def each_parameter(self, phase: str, name: str, work: GradientWork) -> Segment:
        """`work` done to every trained parameter, one after another."""
        return _each_parameter(self, phase, name, work)

    def optimizer_step(
        self, passes: tuple[str, ...], host: float, size: float, dtype: StoredAs, name: str
    ) -> Segment:
        """These passes over `size` bytes of weights, launched in `host` seconds."""
        own = cast(Dtype, self.weights.trained[0].dtype) if dtype == "own" else dtype
        device = size * seconds_per_byte(passes, own, self.gpu, self.device_constants)
        return _even("optimizer", name, host, device + self.stream_seconds(0, len(passes)), len(passes))

    def weight_gradients(self, batch: float) -> tuple[Segment, float]:
        """The matmuls that a zero-bubble schedule puts off, and the bytes of activations that wait for them."""
        return _weight_gradients(self, batch)


_even = lru_cache(maxsize=2048)(even_segment)


_listed_times = lru_cache(maxsize=2048)(Workload.times_among)


@lru_cache(maxsize=2048)
def workload_of(
    trace: Trace,
    gpu: Gpu,
    input_ratio: float,
    parameter_ratio: float,
    device_constants: Group,
    host_constants: Group,
    software: Software = CURRENT,
) -> Workload:
    return Workload(
        rows_of(trace), gpu, input_ratio, parameter_ratio, device_constants, host_constants, software
    )


def _spread(
    workload: Workload, host: Floats, device: Floats, gradients: GradientWork
) -> tuple[Floats, Floats]:
    """The listed rows' times over the whole step, with the work on its gradients."""
    host, device = host[workload.rows.order], device[workload.rows.order]
    if gradients != KEEP_GRADIENT:
        rows, sizes = _gradient_rows(workload.weights)
        extra = workload.stream_seconds(0.0, gradients.launches) + sizes * workload.stream_seconds(
            gradients.traffic, 0
        )
        host = host + np.bincount(rows, minlength=len(host)) * gradients.launches * workload.launch_seconds
        device = device + np.bincount(rows, extra, len(device))
    return host, device


@lru_cache(maxsize=2048)
def _segments(
    workload: Workload, batch: float, after: tuple[int, ...], gradients: GradientWork, plan_seconds: float
) -> tuple[Segment, ...]:
    host, device = _listed_times(workload, batch)
    if plan_seconds:
        host = host + np.bincount(first_convolutions(workload.trace), minlength=len(host)) * plan_seconds
    return cut_segments(workload.rows, *_spread(workload, host, device, gradients), after)


@lru_cache(maxsize=2048)
def _passes(
    workload: Workload,
    batch: float,
    after: tuple[int, ...],
    gradients: GradientWork,
    prices: tuple[Price, ...],
    defers: bool,
) -> Passes:
    trace, (host, device) = workload.trace, _listed_times(workload, batch)
    if defers:
        now = np.bincount(weight_gradient_rows(trace), minlength=len(host)) == 0
        host, device = host * now, device * now
    host, device, traffic = folded(trace, host, device, prices)
    forward, backward = _by_pass(
        cut_segments(workload.rows, *_spread(workload, host, device, gradients), after)
    )
    for segment in forward + backward if prices else ():
        listed = np.bincount(
            workload.rows.order[segment.first_row : segment.last_row + 1], minlength=len(host)
        )
        shares = (traffic @ listed / (segment.device_seconds or 1.0)).tolist()
        segment.folded = tuple(
            Folded(price, *own) for price, own in zip(prices, shares, strict=True) if own[1]
        )
    return forward, backward


@lru_cache(maxsize=512)
def untimed_passes(rows: Rows, after: tuple[int, ...]) -> Passes:
    """Gives the same cuts as `Workload.passes` without any costs, which the memory ledger does not need."""
    nothing = np.zeros(len(rows.order))
    return _by_pass(cut_segments(rows, nothing, nothing, after))


def _by_pass(segments: tuple[Segment, ...]) -> Passes:
    own = [segment for segment in segments if segment.phase not in ("load", "optimizer")]
    first = next((index for index, segment in enumerate(own) if segment.phase == "backward"), len(own))
    return own[:first], own[first:]


@lru_cache(maxsize=512)
def _role_bytes(workload: Workload, role: Role, batch: float) -> list[float]:
    sizes: list[float] = workload.sizes(batch)[2][workload.table.role == ROLE[role]].tolist()
    return sizes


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
def weight_gradient_rows(trace: Trace) -> Indices:
    rows = [
        row
        for row, each in enumerate(trace.primitives)
        if each.phase == "backward"
        and each.kind == "matmul"
        and all(trace.tensors[i].scale == FIXED for i in each.writes)
    ]
    return np.array(rows, dtype=np.intp)


@lru_cache(maxsize=512)
def _weight_gradients(workload: Workload, batch: float) -> tuple[Segment, float]:
    trace, rows = workload.trace, weight_gradient_rows(workload.trace)
    copies, sizes = workload.rows.copies[rows], workload.sizes(batch)[2]
    host, device = (float(seconds[rows] @ copies) for seconds in _listed_times(workload, batch))
    read = {
        tensor: times
        for row, times in zip(rows.tolist(), copies.tolist(), strict=True)
        for tensor in trace.primitives[row].reads
        if trace.tensors[tensor].scale != FIXED
    }
    segment = even_segment("backward", "weight gradients", host, device, int(copies.sum()))
    return segment, float(sizes[list(read)] @ list(read.values()))
