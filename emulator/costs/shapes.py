"""The shape of each primitive's kernel, worked out from the sizes of its tensors at any batch and input."""

from __future__ import annotations

import math
from itertools import chain

import numpy as np
from msgspec import Struct, structs

from emulator.costs.kernels import ROUTINE, VECTOR_BYTES, Flags, Floats, Kernels
from emulator.costs.routines import (
    ATTENTION_BACKWARD_FLOPS,
    is_derivative,
    places_its_operand,
    prelude_of,
    routine_of,
)
from emulator.trace.schema import DTYPE_BYTES, Primitive, Tensor, Trace

_USUAL_HEAD_WIDTH, _USUAL_CHANNELS, _USUAL_ROW = 64, 256, 1024
_NO_KERNEL = ("view", "accumulate")
_UNKNOWN = -1
"""Stands for a tensor that the trace does not name."""


class _Shape(Struct):
    """This part of a kernel's shape does not change with the batch. Tensors are known by their ids."""

    routine: int = 0
    largest: int = _UNKNOWN
    left: int = _UNKNOWN
    right: int = _UNKNOWN
    result: int = _UNKNOWN
    depth: float = math.nan
    """Where it is not a number, it follows from the sizes."""
    depth_exponent: float = 0.0
    """How `depth` grows with the input."""
    side: float = math.nan
    alignment: float = VECTOR_BYTES
    taps: float = 1
    stride: float = 1
    groups: float = 1
    prelude: int = 0
    places: bool = False
    sliced: bool = False
    elementwise: bool = False
    backward: bool = False
    masked: bool = False
    dropout: bool = False


class Shapes:
    def __init__(self, trace: Trace, elements: list[int], width: Floats, channels_last: Flags) -> None:
        self._trace, self._elements = trace, elements
        self._width, self._channels_last = width.astype(np.intp), channels_last
        self._by_id = {primitive.id: primitive for primitive in trace.primitives}
        rows = np.flatnonzero([primitive.kind not in _NO_KERNEL for primitive in trace.primitives]).tolist()
        shapes = [self._shape(trace.primitives[row], channels_last.item(row)) for row in rows]
        table = np.tile(np.array(structs.astuple(_Shape()), dtype=np.float64), (len(width), 1))
        values = np.fromiter(chain.from_iterable(map(structs.astuple, shapes)), np.float64)
        table[rows] = values.reshape(-1, table.shape[1])
        self._columns = dict(zip(_Shape.__struct_fields__, table.T.copy(), strict=True))
        self._routine, self._tensors = table[:, 0].astype(np.intp), table[:, 1:5].T.astype(np.intp)
        self._sizes = np.array(elements, dtype=np.float64)

    def kernels(
        self, flops: Floats, moved: Floats, launches: Floats, growth: Floats, input_ratio: float
    ) -> Kernels:
        """`growth` is that of each tensor."""
        columns, routine = self._columns, self._routine
        largest, left, right, result = np.maximum(np.append(self._sizes * growth, np.nan)[self._tensors], 1.0)
        prelude = np.nan_to_num(result) * self._width * columns["prelude"]
        placed = (columns["places"] > 0) & (moved > prelude)
        moved = np.where(placed, 2 * (moved - prelude), moved)
        # Of a sliced operand, only what is moved counts. An element-wise kernel has a thread for each result.
        touched = moved / self._width
        read = np.where(placed | (columns["elementwise"] > 0), 0, touched - np.nan_to_num(result))
        sliced = np.fmax(read, np.fmin(result, touched / 2))
        largest = np.fmax(np.fmin(largest, np.where(placed | (columns["sliced"] > 0), sliced, touched)), 1.0)
        backward = columns["backward"] > 0
        matmul = (ROUTINE["matmul"] <= routine) & (routine <= ROUTINE["grouped_matmul"])
        attention = (ROUTINE["attention"] <= routine) & (routine <= ROUTINE["efficient_attention"])
        # Products of m x k by k x n take 2mnk FLOPs each, so the FLOPs over an operand give the side that it lacks.
        in_attention = 2 * np.where(backward, ATTENTION_BACKWARD_FLOPS, 1)
        products = np.maximum(flops / 2 / np.where(attention, in_attention, 1), 1)
        side = np.where(matmul, products / np.maximum(left, right), columns["side"])
        across = np.where(np.isnan(side), result, side)
        summed = np.where(matmul | attention, products / result, largest / across)
        grown = columns["depth"] * input_ratio ** columns["depth_exponent"]
        depth = np.where(np.isnan(grown), summed, grown)
        # A kernel whose tensors are unknown is taken for a large, square one.
        square = np.where(flops > 0, np.cbrt(products), _USUAL_ROW)
        return Kernels(
            routine,
            self._width,
            flops,
            moved,
            prelude,
            launches,
            largest,
            np.where(np.isnan(result), np.inf, result),
            np.maximum(np.where(np.isnan(depth), square, depth), 1.0),
            np.maximum(np.where(np.isnan(side), square, side), 1.0),
            columns["alignment"],
            columns["taps"],
            columns["stride"],
            columns["groups"],
            backward,
            self._channels_last,
            columns["masked"] > 0,
            columns["dropout"] > 0,
        )

    def _shape(self, primitive: Primitive, channels_last: bool) -> _Shape:
        tensors, reads, kind = self._trace.tensors, primitive.reads, primitive.kind
        routine = routine_of(primitive, tensors, channels_last)
        largest = max(reads + primitive.writes, key=self._elements.__getitem__, default=_UNKNOWN)
        result = primitive.writes[0] if primitive.writes else _UNKNOWN
        shape = _Shape(
            ROUTINE[routine],
            largest,
            result=result,
            prelude=prelude_of(primitive.name),
            places=places_its_operand(primitive.name),
            sliced=primitive.elements is not None and bool(reads and primitive.writes),
        )
        shape.elementwise = kind in ("elementwise", "copy")
        if shape.elementwise:
            return shape
        shape.backward = is_derivative(primitive)
        if kind == "matmul" and reads and primitive.writes:
            shape.left, shape.right = reads[0], reads[:2][-1]
            operands = [tensors[index] for index in (shape.left, shape.right, result)]
            shape.alignment = _alignment(primitive.flops, operands)
        elif kind == "attention":
            forward = self._by_id.get(-1 if primitive.partner is None else primitive.partner, primitive)
            shape.result = forward.writes[0] if forward.writes else _UNKNOWN
            shape.side = _head_width([tensors[index] for index in forward.writes])
            shape.masked = primitive.masked or forward.masked
            shape.dropout = primitive.dropout or forward.dropout
        elif convolution := primitive.convolution:
            shape.taps = math.prod(convolution.kernel)
            shape.stride, shape.groups = convolution.stride, convolution.groups
            into, out = convolution.in_channels / shape.groups, convolution.out_channels / shape.groups
            shape.depth, shape.side = (out, into) if routine.endswith("_data") else (into, out)
            shape.alignment = math.gcd(VECTOR_BYTES, *(_plane_bytes(tensors[index]) for index in reads[:1]))
        elif kind == "recurrent" and reads and tensors[reads[0]].shape:
            shape.depth = tensors[reads[0]].shape[-1]
        elif "batch_norm" in routine:
            vectors = (tensors[index] for index in reads + primitive.writes if len(tensors[index].shape) == 1)
            shape.side = max((vector.elements for vector in vectors), default=_USUAL_CHANNELS)
        elif kind in ("softmax", "normalization") and result != _UNKNOWN and tensors[result].shape:
            # Only attention's scores have rows that grow with the input.
            rows = tensors[result]
            shape.depth, shape.depth_exponent = rows.shape[-1], max(rows.scale[1] - 1, 0)
        return shape


def _alignment(flops: float, tensors: list[Tensor]) -> float:
    """A tensor's last dimension is the length of its rows, if it is one of the matmul's sides and not a view's."""
    sides = {round(flops / 2 / tensor.elements) for tensor in tensors if tensor.elements}
    aligned = [tensor for tensor in tensors if tensor.shape and tensor.shape[-1] in sides - {0, 1}]
    return math.gcd(VECTOR_BYTES, *(tensor.shape[-1] * DTYPE_BYTES[tensor.dtype] for tensor in aligned))


def _plane_bytes(images: Tensor) -> int:
    return math.prod(images.shape[2:]) * DTYPE_BYTES[images.dtype]


def _head_width(results: list[Tensor]) -> float:
    """Attention's output shows it, or where that has the heads side by side, its one logsumexp per head."""
    if results and len(results[0].shape) == 4 and results[0].shape[-1] > 1:
        return results[0].shape[-1]
    if len(results) > 1 and 0 < results[1].elements < results[0].elements:
        return results[0].elements / results[1].elements
    return _USUAL_HEAD_WIDTH
