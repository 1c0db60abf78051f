"""The dense MLP, and the activation that experts share with it."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.models import operators as ops
from emulator.models.decoders.layers.parallel import columns, row
from emulator.models.decoders.rank import Rank
from emulator.models.decoders.spec import Decoder, Layer, Split
from emulator.models.graph import Graph, Value


@dataclass(frozen=True)
class Mlp(Layer):
    half = "mlp"
    width: int = 0
    """At 0 it is the decoder's `ffn`."""
    bias: bool = False

    def fault(self, decoder: Decoder, split: Split) -> str | None:
        width = self.width or decoder.ffn
        return f"it does not divide the MLP's width of {width:,}" if width % split.tensor else None

    def __call__(self, rank: Rank, x: Value, part: str = "mlp") -> tuple[Value, Value | None]:
        widths, bias = widening(rank, (self.width or rank.decoder.ffn) // rank.split.tensor), None
        with rank.module(part, "MLP"):
            widened = columns(rank, x, widths, self.bias and not rank.code.parallel_functions)
            if self.bias and rank.code.parallel_functions:
                with rank.module(next(iter(widths)), "Linear", calls=0):
                    bias = rank.graph.parameter("bias", widened[0].shape[-1:])
            return row(rank, "down", activate(rank, widened, bias), self.bias)


def widening(rank: Rank, width: int, prefix: str = "") -> dict[str, int]:
    """The projections that come before the activation, with their widths."""
    if not rank.decoder.gated:
        return {f"{prefix}up": width}
    if rank.name(f"{prefix}gate_up"):
        return {f"{prefix}gate_up": 2 * width}
    return {f"{prefix}gate": width, f"{prefix}up": width}


def activate(rank: Rank, widened: list[Value], bias: Value | None = None) -> Value:
    g, d = rank.graph, rank.decoder
    width = sum(value.shape[-1] for value in widened) // (1 + d.gated)
    if rank.fused and d.activation == "clamped" and rank.code.transformer_engine:
        # weighted_bias_quick_geglu_impl clamps the two halves before its fused kernel.
        gate, up = ops.split(g, widened[0], width, width)
        widened = [ops.cat(g, ops.clamp(g, gate, "le"), ops.clamp(g, up, "ge", "le"))]
    if rank.fused:
        name = "fused::glu" if d.gated else "fused::bias_gelu"
        result = g.like(widened[0], (*widened[0].shape[:-1], width))
        return ops.kernel(g, name, "elementwise", widened, (result,), widened, bias=bias, python=True)
    if bias:
        widened = [ops.add(g, widened[0], bias)]
    if d.activation == "clamped":  # gate and up alternate in one matrix
        return _clamped(g, *(widened if widened[1:] else [ops.narrow(g, widened[0], width) for _ in "12"]))
    if d.gated and len(widened) == 1:
        widened = ops.split(g, widened[0], width, width)
    with rank.module("act", "Activation"):
        if d.activation == "gelu_new" and rank.code.hub_code:
            active = _gelu_new(g, widened[0])
        else:
            active = ops.function(g, d.activation.removesuffix("_new").removesuffix("2"), widened[0])
        if d.activation == "relu2":
            active = ops.power(g, active)
    return ops.mul(g, active, widened[1]) if d.gated else active


def _gelu_new(g: Graph, x: Value) -> Value:
    half = ops.scaled(g, x)
    inner = ops.scaled(g, ops.add(g, x, ops.scaled(g, ops.power(g, x, 3))))
    return ops.mul(g, half, ops.add(g, ops.function(g, "tanh", inner)))


def _clamped(g: Graph, *halves: Value) -> Value:
    gate, up = ops.clamp(g, halves[0], "le"), ops.clamp(g, halves[1], "ge", "le")
    active = ops.mul(g, gate, ops.function(g, "sigmoid", ops.scaled(g, gate)))
    return ops.mul(g, ops.add(g, up), active)
