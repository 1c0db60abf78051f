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
    """This is done to each gradient as it becomes ready, beyond AccumulateGrad keeping it."""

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
        """Gives the workload of another trace on the same device."""
        device = self.device_constants, self.host_constants, self.software
        return workload_of(trace, self.gpu, input_ratio or self.input_ratio, self.parameter_ratio, *device)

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

    @cached_property
    def launch_seconds(self) -> float:
        return self.host_constants["launch_seconds"]

    def sizes(self, batch: float) -> tuple[Floats, Floats, Floats]:
        """Gives FLOPs and bytes moved per primitive, and bytes per tensor."""
        return self.table.sizes(batch / self.trace.batch, self.input_ratio)

    @lru_cache(maxsize=512)
    def role_bytes(self, role: Role, batch: float) -> list[float]:
        """Gives the size of each input, label or output tensor."""
        return list(map(float, self.sizes(batch)[2][self.table.role == ROLE[role]]))

    def stream_seconds(self, moved_bytes: float, kernels: float = 1) -> float:
        """Gives the device time of element-wise kernels that move this much between them."""
        rate, kernel_seconds = self._streaming
        return moved_bytes / rate + kernels * kernel_seconds

    @cached_property
    def _streaming(self) -> tuple[float, float]:
        return stream_rate(self.gpu, self.device_constants), launch_seconds(self.gpu, self.device_constants)

    def times(self, batch: float) -> tuple[Floats, Floats]:
        """Gives host and device seconds for each row of the step."""
        host, device = self.listed_times(batch)
        return host[self.rows.order], device[self.rows.order]

    def times_among(self, batch: float, repeats: Floats | None = None) -> tuple[Floats, Floats]:
        """Gives the listed rows' times in a step that runs each so many times, which sets the GPU's clock."""
        ratios = batch / self.trace.batch, self.input_ratio
        device = roofline.device_seconds(
            self.table, *ratios, self.gpu, self.software, self.device_constants, repeats
        )
        return host_seconds(self.trace, self.software, self.host_constants)[0], device

    listed_times = lru_cache(maxsize=2048)(times_among)

    @cached_property
    def forward_gil(self) -> tuple[float, float, int]:
        """Gives forward's host time with the GIL held, its host time without, and how often it lets go."""
        total, held = host_seconds(self.trace, self.software, self.host_constants)
        rows = ~self.table.backward & (held > 0) & (np.array(self.table.phases) == "forward")
        copies = self.rows.copies * rows
        return float(held @ copies), float((total - held) @ copies), int(copies.sum())

    @lru_cache(maxsize=2048)
    def segments(self, batch: float, plan_seconds: float = 0.0) -> tuple[Segment, ...]:
        """Cuts the step only where it must. `plan_seconds` is host time before each new forward convolution."""
        host, device = self.listed_times(batch)
        if plan_seconds:
            host = host + np.bincount(first_convolutions(self.trace), minlength=len(host)) * plan_seconds
        return cut_segments(self.rows, host[self.rows.order], device[self.rows.order], ())

    @lru_cache(maxsize=2048)
    def passes(
        self,
        batch: float,
        after: tuple[int, ...],
        work: GradientWork,
        prices: tuple[Price, ...],
        defers: bool,
    ) -> Passes:
        """Gives the segments of forward with the loss and those of backward, with cuts after the rows in `after`.

        `prices` are those of `messages_of(trace).distinct`. `defers` leaves the weight gradients out.
        """
        order, (host, device) = self.rows.order, self.listed_times(batch)
        if defers:
            now = np.bincount(_weight_gradient_rows(self.trace), minlength=len(host)) == 0
            host, device = host * now, device * now
        host, device, traffic = folded(self.trace, host, device, prices)
        host, device = host[order], device[order]
        if work != KEEP_GRADIENT:
            rows = np.array([weight.ready for weight in self.weights.trained], dtype=np.intp)
            sizes = np.array([weight.bytes for weight in self.weights.trained])
            np.add.at(host, rows, work.launches * self.launch_seconds)
            per_byte = self.stream_seconds(work.traffic, 0)
            np.add.at(device, rows, self.stream_seconds(0.0, work.launches) + sizes * per_byte)
        forward, backward = _by_pass(cut_segments(self.rows, host, device, after))
        for segment in forward + backward if prices else ():
            listed = np.bincount(order[segment.first_row : segment.last_row + 1], minlength=self.table.rows)
            shares = zip(prices, (traffic @ listed / (segment.device_seconds or 1.0)).tolist(), strict=True)
            segment.folded = tuple(Folded(price, *own) for price, own in shares if own[1])
        return forward, backward

    def each_parameter(self, phase: str, name: str, work: GradientWork) -> Segment:
        """Does `work` to every trained parameter, one after another."""
        launches = len(self.weights.trained) * work.launches
        device = self.stream_seconds(self.weights.trained_bytes * work.traffic, launches)
        return even_segment(phase, name, launches * self.launch_seconds, device, round(launches))

    def optimizer_step(
        self, passes: tuple[str, ...], host: float, size: float, dtype: StoredAs, name: str
    ) -> Segment:
        """Runs these passes over `size` bytes of weights, launched in `host` seconds."""
        own = cast(Dtype, self.weights.trained[0].dtype) if dtype == "own" else dtype
        device = size * seconds_per_byte(passes, own, self.gpu, self.device_constants)
        device += self.stream_seconds(0, len(passes))
        return even_segment("optimizer", name, host, device, len(passes))

    @lru_cache(maxsize=512)
    def weight_gradients(self, batch: float) -> tuple[Segment, float]:
        """Gives the matmuls that a zero-bubble schedule puts off, and the bytes of activations that wait for them."""
        trace, rows = self.trace, _weight_gradient_rows(self.trace)
        copies, sizes = self.rows.copies[rows], self.sizes(batch)[2]
        host, device = (float(seconds[rows] @ copies) for seconds in self.listed_times(batch))
        read = {
            tensor: times
            for row, times in zip(rows.tolist(), copies.tolist(), strict=True)
            for tensor in trace.primitives[row].reads
            if trace.tensors[tensor].scale != FIXED
        }
        segment = even_segment("backward", "weight gradients", host, device, int(copies.sum()))
        return segment, float(sizes[list(read)] @ list(read.values()))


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
def first_convolutions(trace: Trace) -> Indices:
    """Gives the rows at which forward first meets each distinct convolution that cuDNN runs."""
    table, first = table_of(trace), dict[object, int]()
    # ConvParams::use_cudnn_depthwise: PyTorch's own kernel takes contiguous 32- and 64-bit tensors.
    native = (table.kernel == KERNEL["depthwise"]) & (table.width > 2) & ~table.channels_last
    for row, primitive in enumerate(trace.primitives):
        if primitive.kind == "convolution" and primitive.phase == "forward" and not native[row]:
            shape = trace.tensors[primitive.reads[0]].shape if primitive.reads else primitive.flops
            first.setdefault((primitive.convolution, shape), row)
    return np.array(list(first.values()), dtype=np.intp)


@lru_cache(maxsize=512)
def _weight_gradient_rows(trace: Trace) -> Indices:
    return np.flatnonzero(
        [
            (primitive.phase, primitive.kind) == ("backward", "matmul")
            and all(trace.tensors[tensor].scale == FIXED for tensor in primitive.writes)
            for primitive in trace.primitives
        ]
    )
