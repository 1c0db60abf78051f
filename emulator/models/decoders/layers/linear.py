"""A block's linear layers: those that widen the residual stream, the one that returns to it, and any others."""

from __future__ import annotations

from emulator.graph.autograd import Value
from emulator.graph.products import Linear
from emulator.models.decoders.writer import Writer


def projections(g: Writer, x: Value, widths: dict[str, int], bias: bool = False) -> list[Value]:
    """Of one input, with the width of each part."""
    results = []
    for part, width in widths.items():
        with g.part(part, _type(g)):
            results.append(widened(g, _linear(g, x, width, bias), x))
    return results


def widened(g: Writer, linear: Linear, x: Value) -> Value:
    """Megatron's ColumnParallelLinear is an autograd Function, which starts with the input's gradient."""
    if not g.code.parallel_functions:
        return linear(x)

    def derivative(gradient: Value) -> list[Value]:
        made = [linear.input_gradient(gradient, x), linear.weight_gradient(gradient, x), gradient]
        return made[: 1 + len(linear.parameters)]

    return g.record((x, *linear.parameters), (linear.forward(x),), derivative, python=True)


def output(g: Writer, part: str, x: Value, bias: bool = False) -> tuple[Value, Value | None]:
    """The projection back to the residual stream, and its bias if that is still to be added (skip_bias_add)."""
    width, apart = g.decoder.hidden, g.code.parallel_functions
    with g.part(part, _type(g), calls=1 + apart):  # Megatron's matmul is an autograd Function
        result = _linear(g, x, width, bias and not apart)(x)
        return result, g.parameter("bias", (width,)) if bias and apart else None


def projection(g: Writer, part: str, x: Value, width: int, bias: bool = False) -> Value:
    """A plain linear layer in every framework."""
    with g.part(part, _type(g)):
        return _linear(g, x, width, bias)(x)


def _type(g: Writer) -> str:
    """GPT-2's modules hold their weights transposed."""
    return "Conv1D" if g.name("qkv") == "c_attn" else "Linear"


def _linear(g: Writer, x: Value, width: int, bias: bool) -> Linear:
    weight = g.parameter("weight", (x.width, width) if _type(g) == "Conv1D" else (width, x.width))
    return Linear(g, weight, width, g.parameter("bias", (width,)) if bias else None)
