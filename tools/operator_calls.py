"""Turns a row of calibration/gpu/operators.csv.gz, which names only an operator's inputs, into its primitives."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

from emulator.capture.profiler.operators import kind_of
from emulator.costs import single
from emulator.costs.routines import is_contiguous, is_strided
from emulator.costs.single import Call, call
from emulator.trace.schema import DTYPE_BYTES, FLOATS, Convolution, Dtype, Kind, Layout, Tensor
from emulator.transforms.editor import prior

_DTYPES: dict[str, Dtype] = {
    **{"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16", "double": "fp64"},
    **{"long int": "int64", "int": "int32", "unsigned char": "int8", "bool": "bool"},
}


def _parsed(text: str) -> Any:
    """Long lists were cut short, and then say nothing."""
    return [] if text.endswith("...") else json.loads(text) or []


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]

    @cached_property
    def name(self) -> str:
        return self.cells["operator"]

    @cached_property
    def shapes(self) -> list[Any]:
        return list(_parsed(self.cells["shapes"]))

    @cached_property
    def strides(self) -> list[Any]:
        return list(_parsed(self.cells["strides"]))

    @cached_property
    def dtypes(self) -> list[Dtype | None]:
        return [_DTYPES.get(name) for name in _parsed(self.cells["dtypes"])]

    @cached_property
    def places(self) -> list[int]:
        """The arguments that are tensors."""
        return [
            place
            for place, dtype in enumerate(self.dtypes)
            if dtype and place < len(self.strides) and self.shapes[place] != [0]
        ]

    def argument(self, place: int) -> Any:
        text = _parsed(self.cells["arguments"])[place]
        return json.loads(text.lower().rstrip(".") or "null")

    def layout(self, place: int) -> Layout:
        shape, strides = self.shapes[place], self.strides[place]
        return "channels-last" if len(shape) == 4 and strides[1] == 1 < min(shape[1:3]) else "contiguous"

    def tensor(self, place: int, shape: Any = None) -> Tensor:
        """The argument, or another tensor of its type. A broadcast dimension holds nothing."""
        own = [
            size if step else 1 for size, step in zip(self.shapes[place], self.strides[place], strict=True)
        ]
        return Tensor(
            tuple(own if shape is None else shape), self.dtypes[place] or "fp32", layout=self.layout(place)
        )

    def stored(self, place: int) -> Tensor:
        """A matmul's factor, with its dense dimension last."""
        shape, strides = self.shapes[place], self.strides[place]
        return self.tensor(place, shape if strides[-1] == 1 else (*shape[:-2], shape[-1], shape[-2]))


def _elementwise(row: Row, kind: Kind) -> list[Call]:
    reads = [row.tensor(place) for place in row.places]
    shapes, strides = ([column[place] for place in row.places] for column in (row.shapes, row.strides))
    if not row.name.startswith("aten::"):
        # Inductor's kernels list their results too. Other libraries' mostly write one tensor like their largest.
        made = [] if row.name.startswith("triton") else [max(reads, key=lambda tensor: tensor.bytes)]
        reduces = row.name.startswith(("triton_red", "triton_per"))
        return [
            call(row.name, kind, reads, made, time_scale=1 / prior("fused_reduction_share") if reduces else 1)
        ]
    if row.name.endswith("_"):
        result = reads[0]
        reads = reads[1:] if row.name in ("aten::copy_", "aten::fill_") else reads
    else:
        widest = max(reads, key=lambda t: (bool(t.shape), t.dtype in FLOATS, DTYPE_BYTES[t.dtype]))
        sizes = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
        shape = tuple(map(max, sizes))[::-1] if kind == "elementwise" else widest.shape
        result = Tensor(shape, widest.dtype, layout=max(reads, key=lambda tensor: tensor.elements).layout)
    mask = [Tensor(result.shape, "bool")] * (row.name == "aten::native_dropout")
    return [call(row.name, kind, reads, [result, *mask], strided=is_strided(shapes, strides))]


def _concatenation(row: Row, kind: Kind) -> list[Call]:
    """The profiler gives no types for a list of tensors. The kernel's name has their width."""
    dtype: Dtype = "bf16" if "<2u>" in row.cells["longest_kernel"] else "fp32"
    whole = Tensor((sum(map(math.prod, row.shapes[0])),), dtype)
    parts = zip(row.shapes[0], (row.strides or [[]])[0], strict=False)
    return [call(row.name, kind, [whole], [whole], strided=not all(is_contiguous(*part) for part in parts))]


def _matmul(row: Row, kind: Kind) -> list[Call]:
    first = int("add" in row.name)
    left, right = row.shapes[first : first + 2]
    shape, depth = (*left[:-1], right[-1]), left[-1]
    if "grouped" in row.name and len(right) == 2:
        groups = row.shapes[2][0]
        shape, depth = (groups, *shape), depth // groups
    product = single.product(
        row.stored(first), row.stored(first + 1), row.tensor(first, shape), depth, row.name
    )
    if len(left) == 2 and row.strides[first][-1] != 1 == row.strides[first + 1][-1]:
        product = single.weight_gradient(product)
    added = [row.tensor(0)] if first and len(row.shapes[0]) > 1 else []
    return [product._replace(reads=[*product.reads, *added])]


def _convolution(row: Row, kind: Kind) -> list[Call]:
    backward, native = "backward" in row.name, "depthwise" in row.name
    source, weight = row.shapes[int(backward) :][:2]
    stride, padding, dilation = map(row.argument, (4, 5, 6) if backward or native else (3, 2, 4))
    sides = zip(source[2:], weight[2:], stride, padding, dilation, strict=True)
    result = [source[0], weight[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides)]
    shape = Convolution(source[1], weight[0], tuple(weight[2:]), max(stride), source[1] // weight[1])
    image = row.tensor(int(backward))
    forward, *gradients = single.convolution(shape, source, result, image.dtype, row.layout(int(backward)))
    return (
        [part for part, needed in zip(gradients, row.argument(10), strict=False) if needed]
        if backward
        else [forward]
    )


def _attention(row: Row, kind: Kind) -> list[Call]:
    backward, efficient = "backward" in row.name, "efficient" in row.name
    mask, dropout, causal = {
        (False, False): (3, 9, 10),
        (False, True): (8, 13, 14),
        (True, False): (3, 8, 9),
        (True, True): (4, 11, 14),
    }[efficient, backward]
    order, places = (0, 2, 1, 3) if efficient else range(4), range(backward, backward + 3)
    query, key, value = (row.tensor(place, [row.shapes[place][i] for i in order]) for place in places)
    name = f"aten::_{'efficient' if efficient else 'cudnn'}_attention"
    traits = bool(row.argument(causal)), bool(row.shapes[mask]), bool(row.argument(dropout))
    return [single.attention(name, query, key, value, *traits)[backward]]


def _recurrent(row: Row, kind: Kind) -> list[Call]:
    sequence, backward = row.tensor(0), "backward" in row.name
    layers, weights = row.shapes[4][0], row.tensor(3)
    flops = 2.0 * math.prod(sequence.shape[:-1]) * weights.elements * (1 + backward)
    return [
        call(
            row.name,
            kind,
            [sequence, weights],
            [sequence],
            flops=flops,
            launches=2 * sequence.shape[1] * layers,
        )
    ]


def _row_wise(row: Row, kind: Kind) -> list[Call]:
    """Norms and softmaxes write one tensor like their first."""
    return [call(row.name, kind, [row.tensor(place) for place in row.places], [row.tensor(0)])]


def _pooling(row: Row, kind: Kind) -> list[Call]:
    reads, source = [row.tensor(place) for place in row.places], row.shapes[0]
    if "backward" in row.name:
        shape = row.argument(2) if "upsample" in row.name else row.shapes[1]
    elif "max" in row.name:
        sides = zip(source[2:], *map(row.argument, (1, 2, 3)), strict=True)
        shape = [*source[:2], *((n + 2 * p - k) // s + 1 for n, k, s, p in sides)]
    else:
        shape = [*source[:2], *row.argument(1)]
    indices = [Tensor(tuple(shape), "int64")] * row.name.endswith("indices")
    return [call(row.name, kind, reads, [row.tensor(0, shape), *indices])]


def _reduction(row: Row, kind: Kind) -> list[Call]:
    source = row.shapes[0]
    summed = row.argument(1) if row.name in ("aten::sum", "aten::mean") else [-1]
    summed = (
        [dimension % len(source) for dimension in summed] if source and isinstance(summed, list) else None
    )
    shape = [size for place, size in enumerate(source) if summed and place not in summed]
    kept_last = bool(summed) and len(source) - 1 not in (summed or ())
    return [call(row.name, kind, [row.tensor(0)], [row.tensor(0, shape if kept_last else [*shape, 1])])]


def _lookup(row: Row, kind: Kind) -> list[Call]:
    """It moves the rows that it picks, and not the table. Where the indices are a list, those are taken to be all."""
    if "nll_loss" in row.name:
        picked = row.tensor(2 if "backward" in row.name else 1)
    elif "embedding" in row.name:
        return [call(row.name, kind, [row.tensor(0)], [row.tensor(0, (row.argument(2), row.shapes[0][-1]))])]
    elif "put" in row.name:
        return [call(row.name, kind, [row.tensor(2)], [row.tensor(0)])]
    else:
        picked = row.tensor(0, row.shapes[2] if "gather" in row.name or "scatter" in row.name else None)
    # index_select reaches the profiler as a gather, with a kernel that copies whole rows.
    whole_rows = "vectorized_gather" in row.cells["longest_kernel"]
    return [call("aten::index_select" if whole_rows else row.name, kind, [picked], [picked])]


def _four_bit(row: Row, kind: Kind) -> list[Call]:
    """For many tokens, gemm_4bit dequantises the weight and leaves the product to another operator."""
    packed = int("gemm" in row.name)
    whole = Tensor((2 * row.tensor(packed).elements,), "bf16")
    return [call("bitsandbytes::dequantize_4bit", "elementwise", [row.tensor(packed)], [whole])]


_BY_KIND: dict[Kind, Callable[[Row, Kind], list[Call]]] = {
    "matmul": _matmul,
    "convolution": _convolution,
    "attention": _attention,
    "recurrent": _recurrent,
    "normalization": _row_wise,
    "softmax": _row_wise,
    "pooling": _pooling,
    "reduction": _reduction,
    "embedding": _lookup,
}


def calls_of(row: Row) -> list[Call]:
    """Nothing, if the row does not say what the operator worked on."""
    kind = kind_of(row.name)
    if row.name == "aten::cat":
        return _concatenation(row, kind) if row.shapes else []
    if not row.places or "foreach" in row.name:
        return []
    if row.name.endswith("_4bit"):
        return _four_bit(row, kind)
    if kind in _BY_KIND and row.name.startswith("aten::") and "mse_loss" not in row.name:
        return _BY_KIND[kind](row, kind)
    return _elementwise(
        row, kind if row.name.startswith("aten::") and "mse" not in row.name else "elementwise"
    )
