"""The dense MLP, and the activation that experts share with it."""

from __future__ import annotations

from emulator.models.decoders import operators as ops
from emulator.models.decoders.graph import Graph, Value
from emulator.models.decoders.parallel import columns, row
from emulator.models.decoders.rank import Rank


def mlp(rank: Rank, x: Value) -> tuple[Value, Value | None]:
    """Its result, and any bias that is still to be added."""
    g, d = rank.graph, rank.decoder
    widths = widening(rank, d.ffn // rank.split.tensor)
    with g.module("mlp", "MLP"):
        widened = columns(rank, x, widths, d.mlp_bias and not rank.megatron)
        bias = None
        if d.mlp_bias and rank.megatron:
            bias = g.parameter(next(iter(widths)), widened[0].shape[-1:], ".bias")
        return row(rank, "down", activate(rank, widened, bias), d.mlp_bias)


def widening(rank: Rank, width: int, prefix: str = "") -> dict[str, int]:
    """The projections that come before the activation, with their widths."""
    if not rank.decoder.gated:
        return {f"{prefix}up": width}
    if f"{prefix}gate_up" in rank.graph.paths:
        return {f"{prefix}gate_up": 2 * width}
    return {f"{prefix}gate": width, f"{prefix}up": width}


def activate(rank: Rank, widened: list[Value], bias: Value | None = None) -> Value:
    g, d = rank.graph, rank.decoder
    width = sum(each.shape[-1] for each in widened) // (1 + d.gated)
    if rank.fused:
        name, result = (
            "fused::glu" if d.gated else "fused::bias_gelu",
            g.like(widened[0], (*widened[0].shape[:-1], width)),
        )
        return ops.kernel(g, name, "elementwise", widened, (result,), widened, bias=bias, python=True)
    if bias:
        widened = [ops.add(g, widened[0], bias)]
    if d.gated and len(widened) == 1:
        widened = ops.split(g, widened[0], width, width)
    with g.module("" if d.experts else "act", "Activation"):
        spelled_out = d.activation == "gelu_new" and rank.framework == "transformers"
        active = (
            _gelu_new(g, widened[0])
            if spelled_out
            else ops.function(g, d.activation.removesuffix("_new"), widened[0])
        )
    return ops.mul(g, active, widened[1]) if d.gated else active


def _gelu_new(g: Graph, x: Value) -> Value:
    half = ops.scaled(g, x)
    inner = ops.scaled(g, ops.add(g, x, ops.scaled(g, ops.power(g, x))))
    return ops.mul(g, half, ops.add(g, ops.function(g, "tanh", inner)))
