"""Lone operators, as benchmarks and the calibration's probes run them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from emulator.costs.kernels import Kernels
from emulator.costs.routines import ATTENTION_BACKWARD_FLOPS, launches_of
from emulator.costs.table import Table
from emulator.trace.schema import FORMAT, VERSION, Convolution, Dtype, Kind, Layout, Primitive, Tensor, Trace


class Call(NamedTuple):
    """A primitive with its own tensors."""

    name: str
    kind: Kind
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    fields: dict[str, Any]


def call(name: str, kind: Kind, reads: Sequence[Tensor], writes: Sequence[Tensor], **fields: Any) -> Call:
    """`fields` are those of `Primitive`."""
    return Call(name, kind, reads, writes, {"launches": launches_of(name), **fields})


def kernels_of(calls: Sequence[Call]) -> Kernels:
    """One row for each call, described exactly as a trace's primitive would be."""
    tensors: list[Tensor] = []
    primitives = []
    for number, (name, kind, reads, writes, fields) in enumerate(calls):
        ids = tuple(range(len(tensors), len(tensors) + len(reads) + len(writes)))
        tensors += [*reads, *writes]
        primitives.append(
            Primitive(number, name, kind, "forward", "", ids[: len(reads)], ids[len(reads) :], **fields)
        )
    trace = Trace(
        format=FORMAT,
        version=VERSION,
        name="",
        origin="family",
        family="mlp",
        batch=1,
        tensors=tuple(tensors),
        primitives=tuple(primitives),
    )
    return Table(trace).kernels(1.0, 1.0)


def elementwise(elements: int, dtype: Dtype = "fp32") -> Call:
    tensor = Tensor((elements,), dtype)
    return call("aten::mul", "elementwise", [tensor], [tensor])


def product(left: Tensor, right: Tensor, result: Tensor, depth: int, name: str = "aten::mm") -> Call:
    """The factors have the shapes in which they are stored, and `depth` is the length of the sums."""
    return call(name, "matmul", [left, right], [result], flops=2.0 * result.elements * depth)


def weight_gradient(plain: Call) -> Call:
    """The same product, with sums that run over the batch."""
    return plain._replace(reads=[replace(factor, scale=(1.0, 0.0)) for factor in plain.reads])


def matmul(m: int, n: int, k: int, dtype: Dtype) -> Call:
    """As a linear layer's forward. The product of fp8 factors is written in 16 bits."""
    result = Tensor((m, n), "bf16" if dtype == "fp8" else dtype)
    return product(Tensor((m, k), dtype), Tensor((n, k), dtype), result, k)


def grouped_matmul(groups: int, rows: int, n: int, k: int) -> tuple[Call, Call, Call]:
    """Forward, and the gradients of the input and of the weight. Each group has so many rows."""
    source, result = (Tensor((groups * rows, width), "bf16") for width in (k, n))
    weight, name = Tensor((groups, n, k), "bf16"), "aten::_grouped_mm"
    return (
        product(source, weight, result, k, name),
        product(result, weight, source, n, name),
        product(result, source, weight, rows, name),
    )


def convolution(
    shape: Convolution, source: Sequence[int], result: Sequence[int], dtype: Dtype, layout: Layout
) -> tuple[Call, Call, Call]:
    """Forward, and the gradients of the input and of the weight."""
    image, made = (Tensor(tuple(size), dtype, layout=layout) for size in (source, result))
    weight = Tensor(
        (shape.out_channels, shape.in_channels // shape.groups, *shape.kernel), dtype, layout=layout
    )
    work = {"flops": 2.0 * made.elements * weight.elements / shape.out_channels, "convolution": shape}
    return (
        call("aten::convolution", "convolution", [image, weight], [made], **work),
        call("aten::convolution_backward_data", "convolution", [made, weight], [image], **work),
        call("aten::convolution_backward_weight", "convolution", [image, made], [weight], **work),
    )


def square_convolution(
    shape: Convolution, batch: int, side: int, dtype: Dtype, layout: Layout
) -> tuple[Call, Call, Call]:
    """The same over square images, padded by half of the filter."""
    new = -(-side // shape.stride)
    sizes = (batch, shape.in_channels, side, side), (batch, shape.out_channels, new, new)
    return convolution(shape, *sizes, dtype, layout)


def attention(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    masked: bool = False,
    dropout: bool = False,
) -> tuple[Call, Call]:
    """Forward and backward. Tensors are (batch, heads, tokens, width)."""
    result = Tensor((*query.shape[:-1], value.shape[-1]), query.dtype)
    scores = math.prod(query.shape[:-1]) * key.shape[-2] / (2 if causal else 1)
    flops, inputs = 2 * scores * (query.shape[-1] + value.shape[-1]), [query, key, value]
    mask = [Tensor((query.shape[0], query.shape[-2], key.shape[-2]), query.dtype)] * masked
    traits = {"masked": masked, "dropout": dropout}
    saved = [result, *inputs, *mask, result]
    return (
        call(name, "attention", inputs + mask, [result], flops=flops, **traits),
        call(
            f"{name}_backward", "attention", saved, inputs, flops=ATTENTION_BACKWARD_FLOPS * flops, **traits
        ),
    )
