"""A trace as columns, so that costs at any batch or input size take a few array operations."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import Any, get_args

import numpy as np

from emulator.costs.kernels import CONVOLUTIONS as CONVOLUTIONS
from emulator.costs.kernels import KERNEL as KERNEL
from emulator.costs.kernels import Floats as Floats
from emulator.costs.kernels import Indices as Indices
from emulator.costs.kernels import Kernels
from emulator.costs.shapes import Shapes
from emulator.trace.paths import lineage
from emulator.trace.schema import DTYPE_BYTES, FLOATS, Primitive, Role, Trace, repeats_of

ROLE = {name: index for index, name in enumerate(get_args(Role))}
ARITHMETIC = frozenset({"convolution", "matmul", "attention", "recurrent"})
CUDNN = frozenset({"convolution", "recurrent"})
HOST_ONLY = frozenset({"view", "accumulate", "sync"})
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


def _floats(values: list[Any]) -> Floats:
    return np.array(values, dtype=np.float64)


def _indices(values: list[int]) -> Indices:
    return np.array(values, dtype=np.intp)


def _growth(scales: Floats, batch_ratio: float, input_ratio: float) -> Floats:
    growth: Floats = np.exp(scales @ (math.log(batch_ratio), math.log(input_ratio)))
    return growth


class Table:
    """One row per primitive, and one per tensor."""

    def __init__(self, trace: Trace) -> None:
        primitives, tensors = trace.primitives, trace.tensors
        self.rows = len(primitives)
        self.row_of = {each.id: row for row, each in enumerate(primitives)}
        self.kernel = _indices([KERNEL[kernel_of(each)] for each in primitives])
        self.launches = _floats([0 if each.kind in HOST_ONLY else each.launches for each in primitives])
        self.module_calls = _floats([each.module_calls for each in primitives])
        self.time_scale = _floats([each.time_scale for each in primitives])
        self.backward = np.array([each.phase == "backward" for each in primitives])
        self.precision = trace.precision
        self.repeats = _repeats(trace)
        self.host_seconds = _floats(
            [each.host_seconds[0] if each.host_seconds else np.nan for each in primitives]
        )
        self.gil_share = _floats(
            [np.nan if each.gil_share is None else each.gil_share for each in primitives]
        )
        self.device_seconds = _floats([(each.device_seconds or (np.nan,))[0] for each in primitives])
        self.phases = _phases(trace)
        self._flops = _floats([each.flops for each in primitives])
        self._scales = _floats([each.scale for each in primitives]).reshape(-1, 2)
        self._elements = _floats([np.nan if each.elements is None else each.elements for each in primitives])

        self.role = _indices([ROLE[each.role] for each in tensors])
        self._tensor_bytes = _floats([each.bytes for each in tensors])
        self._tensor_scales = _floats([each.scale for each in tensors]).reshape(-1, 2)
        touched = [each.reads + each.writes for each in primitives]
        self.touch_row = np.repeat(np.arange(self.rows), [len(each) for each in touched])
        self.touch_tensor = _indices([tensor for each in touched for tensor in each])

        # An operator works in the type and layout of its first floating-point operand; arithmetic, in its narrowest.
        width = [DTYPE_BYTES[each.dtype] if each.dtype in FLOATS else 0 for each in tensors]
        usual = {"fp32": 4, "tf32": 4, "fp64": 8}.get(trace.precision or "fp32", 2)
        first = [next((tensor for tensor in each if width[tensor]), None) for each in touched]
        self.width = _floats([usual if each is None else width[each] for each in first])
        for row, each in enumerate(primitives):
            if each.kind in ARITHMETIC:
                self.width[row] = min((width[i] for i in touched[row] if width[i]), default=usual)
        self.transposes = _indices(
            [row for row, each in enumerate(primitives[:-1]) if each.name == TRANSPOSE]
        )
        self.channels_last = np.array(
            [each is not None and tensors[each].layout != "contiguous" for each in first]
        )
        self._trace, self.sizes = trace, lru_cache(maxsize=32)(self._sizes)

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self._trace, self.width, self.channels_last)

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
        """FLOPs and bytes moved per primitive, and bytes per tensor."""
        growth = _growth(self._scales, batch_ratio, input_ratio)
        tensor_bytes = self.tensor_bytes(batch_ratio, input_ratio)
        touched = np.bincount(self.touch_row, tensor_bytes[self.touch_tensor], self.rows)
        moved = np.where(np.isnan(self._elements), touched, self._elements * self.width * growth)
        return self._flops * growth, np.where(self.launches > 0, moved, 0.0), tensor_bytes


def _repeats(trace: Trace) -> Floats:
    """How many primitives of the whole step each one stands for."""
    blocks = repeats_of(trace)
    layers = {primitive.layer for primitive in trace.primitives} if blocks else set()
    times = {layer: math.prod(blocks.get(path, 1) for path in lineage(layer)) for layer in layers}
    return _floats([times.get(primitive.layer, 1) for primitive in trace.primitives])


def _phases(trace: Trace) -> list[str]:
    """The loss's own backward counts as loss: DataParallel runs it on GPU 0, before the replicas start."""
    loss = {each.id for each in trace.primitives if each.phase == "loss"}
    return ["loss" if each.partner in loss else each.phase for each in trace.primitives]


table_of = lru_cache(maxsize=512)(Table)
