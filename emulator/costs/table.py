"""A trace as columns, so that costs at any batch or input size take a few array operations."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, get_args

import numpy as np

from emulator.costs.kernels import CONVOLUTIONS as CONVOLUTIONS
from emulator.costs.kernels import KERNEL as KERNEL
from emulator.costs.kernels import Floats as Floats
from emulator.costs.kernels import Indices as Indices
from emulator.costs.kernels import Kernels
from emulator.trace.schema import DTYPE_BYTES, FLOATS, Primitive, Role, Tensor, Trace

ROLE = {name: index for index, name in enumerate(get_args(Role))}
ARITHMETIC = frozenset({"convolution", "matmul", "attention", "recurrent"})
CUDNN = frozenset({"convolution", "recurrent"})
HOST_ONLY = frozenset({"view", "accumulate", "sync"})
TRANSPOSE = "cudnn::nchwToNhwc"
"""The reorder that is listed just before a convolution whose tensors are not in the tensor cores' layout."""
_USUAL_HEAD_WIDTH = 64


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
        self.channels = _floats([_narrowest(each) for each in primitives])
        self.strided = np.array(
            [bool(each.convolution and each.convolution.stride > 1) for each in primitives]
        )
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
        elements = [each.elements for each in tensors]
        batched = [count if each.scale[0] else 0 for each, count in zip(tensors, elements, strict=True)]
        self._tensor_elements = _floats(elements)
        # The tensors whose sizes give a kernel's shape: two factors and a result. -1 stands for an unknown one.
        self._operands = np.full((3, self.rows), -1)
        self._flash2 = np.zeros(self.rows, dtype=bool)
        for row, each in enumerate(primitives):
            if each.kind not in ARITHMETIC:
                continue
            self.width[row] = min((width[i] for i in touched[row] if width[i]), default=usual)
            if each.kind == "matmul":
                if each.reads and each.writes:
                    self._operands[:, row] = each.reads[0], each.reads[:2][-1], each.writes[0]
            elif each.kind == "attention":
                forward = primitives[self.row_of.get(-1 if each.partner is None else each.partner, row)]
                self._operands[2, row] = forward.writes[0] if forward.writes else -1
                self.channels[row] = _head_width([tensors[i] for i in forward.writes])
                self._flash2[row] = "flash" in each.name.lower()
            else:
                activations = (i for i in touched[row] if batched[i])
                self._operands[2, row] = min(activations, key=batched.__getitem__, default=-1)
        self.transposes = _indices(
            [row for row, each in enumerate(primitives[:-1]) if each.name == TRANSPOSE]
        )
        self.channels_last = np.array(
            [each is not None and tensors[each].layout != "contiguous" for each in first]
        )
        self.sizes = lru_cache(maxsize=32)(self._sizes)

    def tensor_bytes(self, batch_ratio: float, input_ratio: float) -> Floats:
        return self._tensor_bytes * _growth(self._tensor_scales, batch_ratio, input_ratio)

    def kernels(self, batch_ratio: float, input_ratio: float) -> Kernels:
        """The transposes' rows are empty: their bytes go with the convolutions that may need them."""
        flops, moved, _ = self.sizes(batch_ratio, input_ratio)
        elements = self._tensor_elements * _growth(self._tensor_scales, batch_ratio, input_ratio)
        left, right, result = np.maximum(np.append(elements, np.nan)[self._operands], 1.0)
        # Products of m x k by k x n take 2mnk FLOPs each, so the FLOPs over an operand give the side that it lacks.
        matmul, products = self.kernel == KERNEL["matmul"], flops / 2
        side = np.where(matmul, products / np.maximum(left, right), self.channels)
        attention_products = np.where(self.backward, 5, 2)
        depth = products / result / np.where(self.kernel == KERNEL["attention"], attention_products, 1)
        # A kernel whose tensors are unknown is taken for a square one.
        unknown, square = np.isnan(result), np.cbrt(products)
        transposed, kept = np.zeros(self.rows), np.ones(self.rows)
        transposed[self.transposes + 1], kept[self.transposes] = moved[self.transposes], 0.0
        return Kernels(
            self.kernel,
            self.width.astype(np.intp),
            flops,
            moved * kept,
            self.launches * kept,
            np.maximum(np.where(unknown, square, depth), 1.0),
            np.maximum(np.where(unknown & matmul, square, side), 1.0),
            np.where(unknown, np.inf, result),
            transposed,
            self.backward,
            self.strided,
            self.channels_last,
            self._flash2,
        )

    def _sizes(self, batch_ratio: float, input_ratio: float) -> tuple[Floats, Floats, Floats]:
        """FLOPs and bytes moved per primitive, and bytes per tensor."""
        growth = _growth(self._scales, batch_ratio, input_ratio)
        tensor_bytes = self.tensor_bytes(batch_ratio, input_ratio)
        touched = np.bincount(self.touch_row, tensor_bytes[self.touch_tensor], self.rows)
        moved = np.where(np.isnan(self._elements), touched, self._elements * self.width * growth)
        return self._flops * growth, np.where(self.launches > 0, moved, 0.0), tensor_bytes


def _narrowest(primitive: Primitive) -> float:
    """The channels that a convolution's tiles have to fill."""
    if convolution := primitive.convolution:
        return max(1.0, min(convolution.in_channels, convolution.out_channels) / convolution.groups)
    return math.inf


def _head_width(results: list[Tensor]) -> float:
    """From attention's output, or where that has the heads side by side, from its one logsumexp per head."""
    if results and len(results[0].shape) == 4 and results[0].shape[-1] > 1:
        return results[0].shape[-1]
    if len(results) > 1 and 0 < results[1].elements < results[0].elements:
        return results[0].elements / results[1].elements
    return _USUAL_HEAD_WIDTH


def _phases(trace: Trace) -> list[str]:
    """The loss's own backward counts as loss: DataParallel runs it on GPU 0, before the replicas start."""
    loss = {each.id for each in trace.primitives if each.phase == "loss"}
    return ["loss" if each.partner in loss else each.phase for each in trace.primitives]


table_of = lru_cache(maxsize=512)(Table)
