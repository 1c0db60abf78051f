"""ATen operators with their derivatives, as in derivatives.yaml: what each launches, and what it saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from emulator.models.graph import Dims, Graph, Value
from emulator.trace.schema import FIXED, Dtype, Kind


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
    backward_flops: float = 2.0,
    bias: Value | None = None,
    python: bool = False,
    **fields: Any,
) -> Value:
    """One primitive each way. Only the first result has a gradient. `bias` is added to the first input.

    Backward does `backward_flops` times the arithmetic of forward.
    """
    biases = (bias,) if bias else ()
    g.run(name, kind, (*inputs, *biases), results, **fields)

    def derivative(gradient: Value) -> list[Value | None]:
        made = [g.like(value) if g.tracks(value) else None for value in inputs]
        reads, writes = (gradient, *saves, *biases), [value for value in made if value]
        work = fields | {"flops": backward_flops * fields["flops"]} if "flops" in fields else {}
        g.run(backward or f"{name}_backward", kind, reads, writes, **work)
        return made + made[: len(biases)]

    return g.record((*inputs, *biases), results[:1], derivative, python)


def view(g: Graph, x: Value, shape: Dims, *names: str) -> Value:
    g.views(x, *names)

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, *reversed(names))
        return [gradient.viewed(x.shape)]

    return g.record((x,), (x.viewed(shape),), derivative)


def transpose(g: Graph, x: Value) -> Value:
    """Exchanges heads and tokens."""

    def turned(value: Value) -> Value:
        g.views(value, "transpose")
        batch, first, second, *rest = value.shape
        return value.viewed((batch, second, first, *rest), transposed=1 not in (first, second))

    return g.record((x,), (turned(x),), lambda gradient: [turned(gradient)])


def reshape(g: Graph, x: Value, shape: Dims) -> Value:
    """It copies a permuted tensor, in forward or in backward."""

    def reshaped(value: Value, wanted: Dims) -> Value:
        if value.permuted:
            source, value = value, g.like(value, value.shape)
            g.run("aten::clone", "copy", (source,), (value,))
        g.views(value, "view")
        return value.viewed(wanted)

    return g.record((x,), (reshaped(x, shape),), lambda gradient: [reshaped(gradient, x.shape)])


def expand(g: Graph, x: Value, shape: Dims) -> Value:
    """Autograd sums its gradient."""
    g.views(x, "expand")
    return g.record((x,), (x.viewed(shape),), lambda gradient: [gradient])


def narrow(g: Graph, x: Value, width: int) -> Value:
    """`x[..., :width]`, whose backward fills a whole tensor with zeros first."""
    g.views(x, "slice")

    def derivative(gradient: Value) -> list[Value]:
        g.run("aten::slice_backward", "copy", (gradient,), (whole := g.like(x, x.shape),))
        return [whole]

    return g.record((x,), (x.viewed(x.widened(width)),), derivative)


def split(g: Graph, x: Value, *widths: int) -> list[Value]:
    def derivative(*gradients: Value) -> list[Value]:
        g.run("aten::cat", "copy", gradients, (whole := g.like(x, x.shape),))
        return [whole]

    g.views(x, "split")
    g.record((x,), pieces := [x.viewed(x.widened(width)) for width in widths], derivative)
    return pieces


def cat(g: Graph, *pieces: Value) -> Value:
    result = g.like(pieces[0], (*pieces[0].shape[:-1], sum(piece.width for piece in pieces)))
    g.run("aten::cat", "copy", pieces, (result,))

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, *["slice"] * len(pieces))
        return [gradient.viewed(piece.shape) for piece in pieces]

    return g.record(pieces, (result,), derivative)


def passing(g: Graph, name: str, kind: Kind, inputs: Sequence[Value], result: Value) -> Value:
    """An operator that hands its gradient on as it is, for autograd to sum or cast."""
    g.run(f"aten::{name}", kind, inputs, (result,))
    return g.record(inputs, (result,), lambda gradient: [gradient] * len(inputs))


def add(g: Graph, x: Value, *other: Value) -> Value:
    """Without `other`, it adds a number."""
    return passing(g, "add", "elementwise", (x, *other), g.like(x))


def clone(g: Graph, x: Value, shape: Dims | None = None) -> Value:
    """A contiguous copy, of `x` expanded to `shape` if there is one."""
    return passing(g, "clone", "copy", (x,), g.like(x, shape or x.shape))


def cast(g: Graph, x: Value, dtype: Dtype) -> Value:
    return x if x.dtype == dtype else passing(g, "_to_copy", "copy", (x,), g.like(x, dtype=dtype))


def scaled(g: Graph, x: Value, name: str = "mul") -> Value:
    """Multiplied or divided by a number, or negated."""
    return kernel(g, f"aten::{name}", "elementwise", (x,), (g.like(x),), backward=f"aten::{name}")


def sub(g: Graph, x: Value, other: Value) -> Value:
    result = plain(g, "sub", x, other)
    return g.record((x, other), (result,), lambda gradient: [gradient, plain(g, "neg", gradient)])


def clamp(g: Graph, x: Value, *comparisons: str) -> Value:
    """Backward compares the input with each limit again."""

    def derivative(gradient: Value) -> list[Value]:
        inside = [g.like(x, dtype="bool") for _ in comparisons]
        for name, mask in zip(comparisons, inside, strict=True):
            g.run(f"aten::{name}", "elementwise", (x,), (mask,))
        if inside[1:]:
            g.run("aten::logical_and_", "elementwise", inside, inside[:1])
        return [plain(g, "where", gradient, inside[0])]

    return g.record((x,), (plain(g, "clamp", x),), derivative)


def masked_fill(g: Graph, x: Value, mask: Value, in_place: bool = False) -> Value:
    """Unless it works `in_place`, it copies its operand first. Backward always does."""

    def filled(value: Value, copies: bool) -> Value:
        result = plain(g, "clone", value, kind="copy") if copies else value.viewed(value.shape)
        g.run("aten::masked_fill_", "elementwise", (result, mask), (result,))
        return result

    return g.record((x,), (filled(x, not in_place),), lambda gradient: [filled(gradient, True)])


def total(g: Graph, x: Value, shape: Dims) -> Value:
    """`sum`, over the dimension that `shape` lacks."""
    g.run("aten::sum", "reduction", (x,), (result := g.like(x, shape),))

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, "unsqueeze", "expand")
        return [gradient.viewed(x.shape)]

    return g.record((x,), (result,), derivative)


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


def divide(g: Graph, x: Value, divisor: Value) -> Value:
    def derivative(gradient: Value) -> list[Value]:
        twice = plain(g, "div", plain(g, "div", x, divisor), divisor)
        return [plain(g, "mul", plain(g, "neg", gradient), twice), plain(g, "div", gradient, divisor)]

    return g.record((divisor, x), (plain(g, "div", x, divisor),), derivative)


def power(g: Graph, x: Value, exponent: int = 2) -> Value:
    def derivative(gradient: Value) -> list[Value]:
        lower = plain(g, "pow", x) if exponent > 2 else plain(g, "clone", x, kind="copy")
        return [plain(g, "mul", gradient, plain(g, "mul", lower))]

    return g.record((x,), (plain(g, "pow", x),), derivative)


def rsqrt(g: Graph, x: Value) -> Value:
    result = plain(g, "rsqrt", x)

    def derivative(gradient: Value) -> list[Value]:
        return [plain(g, "mul", plain(g, "pow", result), plain(g, "mul", gradient))]

    return g.record((x,), (result,), derivative)


def mean(g: Graph, x: Value) -> Value:
    """Over the last dimension."""
    g.run("aten::mean", "reduction", (x,), (result := g.like(x, x.widened(1)),))

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, "expand")
        g.run("aten::div", "elementwise", (gradient,), (whole := g.like(x, x.shape),))
        return [whole]

    return g.record((x,), (result,), derivative)


def function(g: Graph, name: str, x: Value) -> Value:
    """An activation, such as `silu` or `tanh`."""
    result = g.like(x)
    saved = result if name in ("relu", "tanh", "sigmoid") else x
    backward = "aten::threshold_backward" if name == "relu" else ""
    return kernel(g, f"aten::{name}", "elementwise", (x,), (result,), (saved,), backward=backward)


def soft_cap(g: Graph, x: Value) -> Value:
    return scaled(g, function(g, "tanh", scaled(g, x, "div")))


def softmax(g: Graph, x: Value, name: str = "aten::_softmax", python: bool = False) -> Value:
    result = g.like(x, x.shape)
    return kernel(
        g, name, "softmax", (x,), (result,), (result,), backward=f"{name}_backward_data", python=python
    )


def cross_entropy(g: Graph, logits: Value, labels: Value) -> Value:
    """Backward holds the log-probabilities and two gradients of their size."""
    logs, loss = softmax(g, logits, "aten::_log_softmax"), g.new((), "fp32", FIXED)
    g.run("aten::nll_loss_forward", "embedding", (logs, labels), (loss,), elements=2.0 * labels.elements)

    def derivative(gradient: Value) -> list[Value]:
        reads, result = (gradient, logs, labels), g.like(logs)
        g.run("aten::nll_loss_backward", "embedding", reads, (result,), elements=float(logs.elements))
        return [result]

    return g.record((logs,), (loss,), derivative)


def dropout(g: Graph, x: Value) -> Value:
    result, mask = g.like(x), g.like(x, dtype="bool")
    return kernel(g, "aten::native_dropout", "elementwise", (x,), (result, mask), (mask,))


def lookup(g: Graph, name: str, table: Value, indices: Value, result: Value, **options: Any) -> Value:
    """Rows of `table`, the rest of which is not read. `options` are those of `kernel`."""
    moved = 2.0 * result.elements
    return kernel(g, name, "embedding", (table, indices), (result,), (indices,), elements=moved, **options)


def embedding(g: Graph, table: Value, indices: Value) -> Value:
    result = g.new((*indices.shape, table.shape[1]), scale=indices.scale)
    backward = "aten::embedding_dense_backward"
    return lookup(g, "aten::embedding", table, indices, result, backward=backward)


def index(g: Graph, table: Value, indices: Value, result: Value) -> Value:
    """`table[indices]`. Backward sorts the indices, and adds the rows to zeros."""
    g.run("aten::index", "embedding", (table, indices), (result,), elements=2.0 * result.elements)

    def derivative(gradient: Value) -> list[Value]:
        g.run("aten::new_zeros", "copy", (), (whole := g.like(table),))
        reads, moved = (gradient, indices, whole), 3.0 * gradient.elements
        g.run("aten::_index_put_impl_", "embedding", reads, (whole,), elements=moved)
        return [whole]

    return g.record((table,), (result,), derivative)
