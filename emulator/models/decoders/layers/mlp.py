"""The dense MLP, and the activation that experts share with it."""

from __future__ import annotations

from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.models.decoders.layers.linear import output, projections
from emulator.models.decoders.spec import Decoder, Layer
from emulator.models.decoders.writer import Writer


class Mlp(Layer, frozen=True):
    half = "mlp"
    width: int = 0
    """At 0 it is the decoder's `ffn`."""
    bias: bool = False

    def sizes(self, decoder: Decoder) -> dict[str, int]:
        width = self.width or decoder.ffn
        return {f"the MLP's width of {width:,}": width}

    def __call__(self, g: Writer, x: Value, part: str = "mlp") -> tuple[Value, Value | None]:
        widths, bias = widening(g, self.width or g.decoder.ffn), None
        with g.part(part, "MLP"):
            widened = projections(g, x, widths, self.bias and not g.code.parallel_functions)
            if self.bias and g.code.parallel_functions:
                with g.part(next(iter(widths)), "Linear", calls=0):
                    bias = g.parameter("bias", widened[0].shape[-1:])
            return output(g, "down", activate(g, widened, bias), self.bias)


def widening(g: Writer, width: int, prefix: str = "") -> dict[str, int]:
    """The projections that come before the activation, with their widths."""
    if not g.decoder.gated:
        return {f"{prefix}up": width}
    if g.name(f"{prefix}gate_up"):
        return {f"{prefix}gate_up": 2 * width}
    return {f"{prefix}gate": width, f"{prefix}up": width}


def activate(g: Writer, widened: list[Value], bias: Value | None = None) -> Value:
    decoder = g.decoder
    width = sum(value.width for value in widened) // (1 + decoder.gated)
    if g.fused and decoder.activation == "clamped" and g.code.transformer_engine:
        # weighted_bias_quick_geglu_impl clamps the two halves before its fused kernel.
        gate, up = ops.split(g, widened[0], width, width)
        widened = [ops.cat(g, ops.clamp(g, gate, "le"), ops.clamp(g, up, "ge", "le"))]
    if g.fused:
        name = "fused::glu" if decoder.gated else "fused::bias_gelu"
        result = g.like(widened[0], widened[0].widened(width))
        return ops.kernel(g, name, "elementwise", widened, (result,), widened, bias=bias, python=True)
    if bias:
        widened = [ops.add(g, widened[0], bias)]
    if decoder.activation == "clamped":  # gate and up alternate in one matrix
        return _clamped(g, *(widened if widened[1:] else [ops.narrow(g, widened[0], width) for _ in "12"]))
    if decoder.gated and len(widened) == 1:
        widened = ops.split(g, widened[0], width, width)
    with g.part("act", "Activation"):
        if decoder.activation == "gelu_new" and g.code.hub_code:
            active = _gelu_new(g, widened[0])
        else:
            active = ops.function(g, decoder.activation.removesuffix("_new").removesuffix("2"), widened[0])
        if decoder.activation == "relu2":
            active = ops.power(g, active)
    return ops.mul(g, active, widened[1]) if decoder.gated else active


def _gelu_new(g: Writer, x: Value) -> Value:
    half = ops.scaled(g, x)
    inner = ops.scaled(g, ops.add(g, x, ops.scaled(g, ops.power(g, x, 3))))
    return ops.mul(g, half, ops.add(g, ops.function(g, "tanh", inner)))


def _clamped(g: Writer, *halves: Value) -> Value:
    gate, up = ops.clamp(g, halves[0], "le"), ops.clamp(g, halves[1], "ge", "le")
    active = ops.mul(g, gate, ops.function(g, "sigmoid", ops.scaled(g, gate)))
    return ops.mul(g, ops.add(g, up), active)
