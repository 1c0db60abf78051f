"""ATen operators with their derivatives, as in derivatives.yaml: what each launches, and what it saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from emulator.models.decoders.graph import Dims, Graph, Value
from emulator.trace.schema import Dtype, Kind


def plain(g: Graph, name: str, *reads: Value, like: Value | None = None, kind: Kind = "elementwise") -> Value:
    """An operator that autograd does not follow. Its result is like its first operand, unless `like` is given."""
    result = g.like(like or reads[0])
    g.run(f"aten::{name}", kind, reads, (result,))
    return result


def kernel(
    g: Graph,
    name: str,
    kind: Kind,
    inputs: Sequence[Value],
    results: Sequence[Value],
    saves: Sequence[Value] = (),
    *,
    backward: str = "",
    backward_launches: int = 1,
    bias: Value | None = None,
    python: bool = False,
    **fields: Any,
) -> Value:
    """One primitive each way. Only the first result has a gradient. `bias` is added to the first input."""
    biases = (bias,) if bias else ()
    g.run(name, kind, (*inputs, *biases), results, **fields)

    def derivative(gradient: Value) -> list[Value | None]:
        made = [g.like(each) if g.tracks(each) else None for each in inputs]
        reads, writes = (gradient, *saves, *biases), [each for each in made if each]
        g.run(backward or f"{name}_backward", kind, reads, writes, launches=backward_launches)
        return made + made[: len(biases)]

    return g.record((*inputs, *biases), results[:1], derivative, python)


def view(g: Graph, x: Value, shape: Dims, *names: str) -> Value:
    g.views(x, *names)

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, *reversed(names))
        return [gradient.viewed(x.shape)]

    return g.record((x,), (x.viewed(shape),), derivative)


def narrow(g: Graph, x: Value, width: int) -> Value:
    """`x[..., :width]`, whose backward fills a whole tensor with zeros first."""
    g.views(x, "slice")

    def derivative(gradient: Value) -> list[Value]:
        g.run("aten::slice_backward", "copy", (gradient,), (whole := g.like(x),), launches=2)
        return [whole]

    return g.record((x,), (x.viewed((*x.shape[:-1], width)),), derivative)


def split(g: Graph, x: Value, *widths: int) -> list[Value]:
    g.views(x, "split")
    pieces = [x.viewed((*x.shape[:-1], each)) for each in widths]
    g.record((x,), pieces, lambda *gradients: [plain(g, "cat", *gradients, like=x, kind="copy")])
    return pieces


def cat(g: Graph, *pieces: Value) -> Value:
    result = g.like(pieces[0], (*pieces[0].shape[:-1], sum(each.shape[-1] for each in pieces)))
    g.run("aten::cat", "copy", pieces, (result,))

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, *["slice"] * len(pieces))
        return [gradient.viewed(each.shape) for each in pieces]

    return g.record(pieces, (result,), derivative)


def passing(g: Graph, name: str, kind: Kind, inputs: Sequence[Value], result: Value) -> Value:
    """An operator that hands its gradient on as it is, for autograd to sum or cast."""
    g.run(f"aten::{name}", kind, inputs, (result,))
    return g.record(inputs, (result,), lambda gradient: [gradient] * len(inputs))


def add(g: Graph, x: Value, *other: Value) -> Value:
    """Without `other`, it adds a number."""
    return passing(g, "add", "elementwise", (x, *other), g.like(x))


def clone(g: Graph, x: Value, shape: Dims | None = None) -> Value:
    """With a `shape`, of `x` expanded to it."""
    return passing(g, "clone", "copy", (x,), g.like(x, shape))


def cast(g: Graph, x: Value, dtype: Dtype) -> Value:
    return x if x.dtype == dtype else passing(g, "_to_copy", "copy", (x,), g.like(x, dtype=dtype))


def scaled(g: Graph, x: Value, name: str = "mul") -> Value:
    """Multiplied or divided by a number, or negated."""
    return kernel(g, f"aten::{name}", "elementwise", (x,), (g.like(x),), backward=f"aten::{name}")


def mul(g: Graph, x: Value, other: Value) -> Value:
    """`other` may be broadcast."""
    result = g.like(x, dtype=x.dtype if x.dtype == other.dtype else "fp32")
    g.run("aten::mul", "elementwise", (x, other), (result,))

    def derivative(gradient: Value) -> list[Value | None]:
        return [
            plain(g, "mul", gradient, saved) if g.tracks(own) else None
            for own, saved in ((other, x), (x, other))
        ]

    return g.record((other, x), (result,), derivative)


def power(g: Graph, x: Value) -> Value:
    def derivative(gradient: Value) -> list[Value]:
        return [plain(g, "mul", gradient, plain(g, "mul", plain(g, "pow", x)))]

    return g.record((x,), (plain(g, "pow", x),), derivative)


def rsqrt(g: Graph, x: Value) -> Value:
    result = plain(g, "rsqrt", x)

    def derivative(gradient: Value) -> list[Value]:
        return [plain(g, "mul", plain(g, "pow", result), plain(g, "mul", gradient))]

    return g.record((x,), (result,), derivative)


def mean(g: Graph, x: Value) -> Value:
    """Over the last dimension."""
    g.run("aten::mean", "reduction", (x,), (result := g.like(x, (*x.shape[:-1], 1)),))

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, "expand")
        return [plain(g, "div", gradient, like=x)]

    return g.record((x,), (result,), derivative)


def function(g: Graph, name: str, x: Value) -> Value:
    """`silu`, `gelu`, `relu` or `tanh`."""
    result = g.like(x)
    saved = result if name in ("relu", "tanh") else x
    backward = "aten::threshold_backward" if name == "relu" else ""
    return kernel(g, f"aten::{name}", "elementwise", (x,), (result,), (saved,), backward=backward)


def soft_cap(g: Graph, x: Value) -> Value:
    return scaled(g, function(g, "tanh", scaled(g, x, "div")))


def softmax(g: Graph, x: Value, name: str = "aten::_softmax", python: bool = False) -> Value:
    result = g.like(x)
    return kernel(
        g, name, "softmax", (x,), (result,), (result,), backward=f"{name}_backward_data", python=python
    )


def dropout(g: Graph, x: Value) -> Value:
    result, mask = g.like(x), g.like(x, dtype="bool")
    return kernel(g, "aten::native_dropout", "elementwise", (x,), (result, mask), (mask,))


def lookup(g: Graph, name: str, table: Value, indices: Value, result: Value, **options: Any) -> Value:
    """Rows of `table`, the rest of which is not read. `options` are those of `kernel`."""
    moved = 2.0 * result.elements
    return kernel(g, name, "embedding", (table, indices), (result,), (indices,), elements=moved, **options)


def sorted_lookup(g: Graph, name: str, backward: str, table: Value, indices: Value, result: Value) -> Value:
    """A lookup whose backward sorts the indices before it adds up the rows, in some eight kernels."""
    return lookup(g, name, table, indices, result, backward=backward, backward_launches=8)
