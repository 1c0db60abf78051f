"""A trace as columns, so that costs at any batch or input size take a few array operations."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import chain
from operator import attrgetter
from typing import get_args

import numpy as np

from emulator.costs.kernels import CONVOLUTIONS as CONVOLUTIONS
from emulator.costs.kernels import KERNEL as KERNEL
from emulator.costs.kernels import Floats as Floats
from emulator.costs.kernels import Indices as Indices
from emulator.costs.kernels import Kernels
from emulator.costs.shapes import Shapes
from emulator.trace.paths import lineage
from emulator.trace.schema import DTYPE_BYTES, FLOATS, Primitive, Role, Tensor, Trace, repeats_of

ROLE = {name: index for index, name in enumerate(get_args(Role))}
ARITHMETIC = frozenset({"convolution", "matmul", "attention", "recurrent"})
CUDNN = frozenset({"convolution", "recurrent"})
HOST_ONLY = frozenset({"view", "accumulate", "sync"})
_USUAL_WIDTH = {"fp32": 4.0, "tf32": 4.0, "fp64": 8.0}
TRANSPOSE = "cudnn::nchwToNhwc"
"""The reorder that is listed just before a convolution whose tensors are not in the tensor cores' layout."""


def kernel_of(primitive: Primitive) -> str:
    if convolution := primitive.convolution:
        if convolution.groups > 1:
            return "depthwise" if convolution.groups == convolution.in_channels else "grouped"
        return "pointwise" if math.prod(convolution.kernel) == 1 else "convolution"
    if primitive.kind == "normalization" and "batch" in primitive.name.lower():
        return "batch_norm"
    return primitive.kind


def _floats(values: Iterable[float | None]) -> Floats:
    """What is None becomes NaN."""
    return np.array(list(values), dtype=np.float64)


def _column(records: Iterable[object], name: str) -> Floats:
    return _floats(map(attrgetter(name), records))


def _scales(records: Iterable[Primitive | Tensor]) -> Floats:
    return np.fromiter(chain.from_iterable(map(attrgetter("scale"), records)), np.float64).reshape(-1, 2)


def _growth(scales: Floats, batch_ratio: float, input_ratio: float) -> Floats:
    growth: Floats = np.exp(scales @ (math.log(batch_ratio), math.log(input_ratio)))
    return growth


class Table:
    """It has columns with a row for each primitive, and columns with one for each tensor."""

    def __init__(self, trace: Trace) -> None:
        primitives, tensors = trace.primitives, trace.tensors
        self._trace, self.rows, self.precision = trace, len(primitives), trace.precision
        self.row_of = {primitive.id: row for row, primitive in enumerate(primitives)}
        self.kernel = np.array([KERNEL[kernel_of(primitive)] for primitive in primitives], dtype=np.intp)
        self.launches = _floats([0 if row.kind in HOST_ONLY else row.launches for row in primitives])
        self.module_calls = _column(primitives, "module_calls")
        self.time_scale = _column(primitives, "time_scale")
        self.backward = np.array([primitive.phase == "backward" for primitive in primitives])
        self.repeats, self.phases = _repeats(trace), _phases(trace)
        self.host_seconds = _floats((row.host_seconds or (np.nan,))[0] for row in primitives)
        self.device_seconds = _floats((row.device_seconds or (np.nan,))[0] for row in primitives)
        self.gil_share = _column(primitives, "gil_share")
        self.transposes = np.flatnonzero([primitive.name == TRANSPOSE for primitive in primitives[:-1]])
        self._flops, self._elements = _column(primitives, "flops"), _column(primitives, "elements")
        self._scales, self._tensor_scales = _scales(primitives), _scales(tensors)

        self.role = np.array([ROLE[tensor.role] for tensor in tensors], dtype=np.intp)
        self._tensor_elements = [math.prod(tensor.shape) for tensor in tensors]
        widths = _floats([DTYPE_BYTES[tensor.dtype] for tensor in tensors])
        self._tensor_bytes = widths * _floats(self._tensor_elements)
        touched = [primitive.reads + primitive.writes for primitive in primitives]
        self.touch_row = np.repeat(np.arange(self.rows), list(map(len, touched)))
        self.touch_tensor = np.fromiter(chain.from_iterable(touched), np.intp)

        # An operator works in the type and layout of its first floating-point operand; arithmetic, in its narrowest.
        floating = np.array([tensor.dtype in FLOATS for tensor in tensors], dtype=bool)[self.touch_tensor]
        rows, starts = np.unique(self.touch_row[floating], return_index=True)
        operands = self.touch_tensor[floating]
        arithmetic = np.array([primitive.kind in ARITHMETIC for primitive in primitives], dtype=bool)[rows]
        self.width = np.full(self.rows, _USUAL_WIDTH.get(trace.precision or "fp32", 2.0))
        first, narrowest = operands[starts], np.minimum.reduceat(widths[operands], starts)
        self.width[rows] = np.where(arithmetic, narrowest, widths[first])
        self.channels_last = np.zeros(self.rows, dtype=bool)
        self.channels_last[rows] = [tensors[index].layout != "contiguous" for index in first.tolist()]
        self.sizes = lru_cache(maxsize=32)(self._sizes)

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self._trace, self._tensor_elements, self.width, self.channels_last)

    def rows_of(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Primitives that a transform has removed are passed over."""
        return tuple([self.row_of[known] for known in ids if known in self.row_of])

    def tensor_bytes(self, batch_ratio: float, input_ratio: float) -> Floats:
        return self._tensor_bytes * _growth(self._tensor_scales, batch_ratio, input_ratio)

    def kernels(self, batch_ratio: float, input_ratio: float) -> Kernels:
        """The transposes' rows are empty: the convolutions that may need them give their time."""
        flops, moved, _ = self.sizes(batch_ratio, input_ratio)
        kept = np.ones(self.rows)
        kept[self.transposes] = 0.0
        growth = _growth(self._tensor_scales, batch_ratio, input_ratio)
        return self._shapes.kernels(flops, moved * kept, self.launches * kept, growth, input_ratio)

    def _sizes(self, batch_ratio: float, input_ratio: float) -> tuple[Floats, Floats, Floats]:
        """Gives FLOPs and bytes moved per primitive, and bytes per tensor."""
        growth = _growth(self._scales, batch_ratio, input_ratio)
        tensor_bytes = self.tensor_bytes(batch_ratio, input_ratio)
        touched = np.bincount(self.touch_row, tensor_bytes[self.touch_tensor], self.rows)
        moved = np.where(np.isnan(self._elements), touched, self._elements * self.width * growth)
        return self._flops * growth, np.where(self.launches > 0, moved, 0.0), tensor_bytes


def _repeats(trace: Trace) -> Floats:
    """Tells how many primitives of the whole step each one stands for."""
    blocks = repeats_of(trace)
    layers = {primitive.layer for primitive in trace.primitives} if blocks else set()
    times = {layer: math.prod(blocks.get(path, 1) for path in lineage(layer)) for layer in layers}
    return _floats([times.get(primitive.layer, 1) for primitive in trace.primitives])


def _phases(trace: Trace) -> list[str]:
    """The loss's own backward counts as loss: DataParallel runs it on GPU 0, before the replicas start."""
    loss = {primitive.id for primitive in trace.primitives if primitive.phase == "loss"}
    return ["loss" if primitive.partner in loss else primitive.phase for primitive in trace.primitives]


table_of = lru_cache(maxsize=512)(Table)
