"""Collectives, and the linear layers that tensor parallelism divides by columns or by rows."""

from __future__ import annotations

from typing import Literal

from emulator.models.decoders.rank import Rank
from emulator.models.graph import Dims, Value
from emulator.models.products import Linear
from emulator.trace.schema import DTYPE_BYTES, Collective

Axis = Literal["tensor", "context", "expert"]
Op = Literal["allreduce", "allgather", "reduce-scatter", "all-to-all", "send", "slice", "nothing"]
"""`slice` keeps this rank's share, and sends nothing."""
_NAMES = {
    "allreduce": "c10d::allreduce_",
    "allgather": "c10d::_allgather_base_",
    "reduce-scatter": "c10d::_reduce_scatter_base_",
    "all-to-all": "c10d::alltoall_base_",
    "send": "c10d::send",
}


def collective(
    rank: Rank, op: Op, x: Value, shape: Dims | None = None, axis: Axis = "tensor", beside: int = 0
) -> Value:
    """Its result has `shape`, or else that of `x`. Autograd does not follow it."""
    g = rank.graph
    if op == "nothing":
        g.views(x, "view")
        return x.viewed(x.shape)
    result = g.like(x, shape)
    if op == "slice":
        g.run("aten::clone", "copy", (x.viewed(result.shape),), (result,))
    else:
        size = max(x.elements, result.elements) * DTYPE_BYTES[x.dtype]
        sent = Collective(op, size, getattr(rank.split, axis), axis=axis, beside=beside)
        g.run(_NAMES[op], "collective", (x,), (result,), collective=sent)
    return result


def exchange(
    rank: Rank,
    x: Value,
    forward: Op,
    backward: Op,
    shape: Dims | None = None,
    axis: Axis = "tensor",
    beside: tuple[int, int] = (0, 0),
) -> Value:
    """An autograd Function that communicates. `beside` is for forward and for backward."""

    def derivative(gradient: Value) -> list[Value]:
        return [collective(rank, backward, gradient, x.shape, axis, beside[1])]

    return rank.graph.record(
        (x,), (collective(rank, forward, x, shape, axis, beside[0]),), derivative, python=True
    )


def with_tokens(x: Value, tokens: int) -> Dims:
    return (1, tokens, x.shape[-1])


def replicate(rank: Rank, x: Value, beside: int = 0) -> Value:
    """From the residual stream to what every tensor rank multiplies."""
    if rank.sequence_parallel:
        return exchange(
            rank, x, "allgather", "reduce-scatter", with_tokens(x, rank.tokens), beside=(beside, 0)
        )
    return exchange(rank, x, "nothing", "allreduce") if rank.split.tensor > 1 else x


def reduce(rank: Rank, x: Value, overlap: bool = False) -> Value:
    """From each tensor rank's partial sum back to the residual stream."""
    if rank.sequence_parallel:
        beside = (-1, 1) if overlap else (0, 0)
        return exchange(
            rank, x, "reduce-scatter", "allgather", with_tokens(x, rank.own_tokens), beside=beside
        )
    return exchange(rank, x, "allreduce", "nothing") if rank.split.tensor > 1 else x


def columns(rank: Rank, x: Value, widths: dict[str, int], bias: bool = False) -> list[Value]:
    """The projections of one input, with this rank's width for each part."""
    overlap = rank.split.tensor_overlap
    # torchtitan's PrepareModuleInput serves all of them. The plan of transformers leaves each to itself.
    shared = rank.code.gathers_once or (rank.sequence_parallel and not rank.code.parallel_functions)
    x = replicate(rank, x, overlap * len(widths)) if shared else x
    results = []
    for part, width in widths.items():
        with rank.module(part, _type(rank)):
            linear = _linear(rank, x.shape[-1], width, bias)
            if rank.code.parallel_functions:
                results.append(megatron_column(rank, linear, x, overlap))
            else:
                results.append(linear(x if shared else replicate(rank, x)))
    return results


def row(rank: Rank, part: str, x: Value, bias: bool = False) -> tuple[Value, Value | None]:
    """The projection back to the residual stream, and its bias if that is still to be added (skip_bias_add)."""
    width = rank.decoder.hidden
    # Megatron's matmul is an autograd Function inside the module.
    with rank.module(part, _type(rank), calls=1 + rank.code.parallel_functions):
        linear = _linear(rank, x.shape[-1], width, bias and not rank.code.parallel_functions)
        result = reduce(rank, linear(x), rank.split.tensor_overlap)
        return result, rank.graph.parameter(
            "bias", (width,)
        ) if bias and rank.code.parallel_functions else None


def replicated(rank: Rank, part: str, x: Value, width: int, bias: bool = False) -> Value:
    """A projection of which every tensor rank holds the whole weight."""
    with rank.module(part, _type(rank)):
        return _linear(rank, x.shape[-1], width, bias)(x)


def megatron_column(rank: Rank, linear: Linear, x: Value, overlap: bool) -> Value:
    """LinearWithGradAccumulationAndAsyncCommunication, which saves only its own share of the input."""
    whole = with_tokens(x, rank.tokens)

    def gathered(beside: int) -> Value:
        return collective(rank, "allgather", x, whole, beside=beside) if rank.sequence_parallel else x

    def derivative(gradient: Value) -> list[Value]:
        saved = gathered(beside=1)
        result = linear.input_gradient(gradient, saved)
        if rank.split.tensor > 1:
            op: Op = "reduce-scatter" if rank.sequence_parallel else "allreduce"
            result = collective(rank, op, result, x.shape, beside=1)
        return [result, linear.weight_gradient(gradient, saved), gradient][: 1 + len(linear.parameters)]

    result = linear.forward(gathered(beside=int(overlap)))
    return rank.graph.record((x, *linear.parameters), (result,), derivative, python=True)


def _type(rank: Rank) -> str:
    """GPT-2's modules hold their weights transposed."""
    return "Conv1D" if rank.name("qkv") == "c_attn" else "Linear"


def _linear(rank: Rank, inputs: int, width: int, bias: bool) -> Linear:
    g = rank.graph
    weight = g.parameter("weight", (inputs, width) if _type(rank) == "Conv1D" else (width, inputs))
    return Linear(g, weight, width, g.parameter("bias", (width,)) if bias else None)
