"""ATen operators with their derivatives, as in derivatives.yaml: what each launches, and what it saves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from emulator.graph.autograd import Dims, Graph, Value
from emulator.trace.schema import FIXED, Dtype, Kind


def plain(
    g: Graph, name: str, *reads: Value, dtype: Dtype | None = None, kind: Kind = "elementwise"
) -> Value:
    """An operator that autograd does not follow. Its result is like its first operand."""
    return g.put(f"aten::{name}", kind, reads, g.like(reads[0], dtype=dtype))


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


def differentiable(g: Graph, x: Value, result: Value, derivative: Callable[[Value], Value]) -> Value:
    """Gives the last primitive, which made `result` of `x` alone, its derivative."""
    return g.record((x,), (result,), lambda gradient: [derivative(gradient)])


def fused(g: Graph, name: str, inputs: Sequence[Value], saves: Sequence[Value]) -> Value:
    """Another library's kernel inside an autograd Function. Its result is like its first input."""
    return kernel(g, f"fused::{name}", "elementwise", inputs, (g.like(inputs[0]),), saves, python=True)


def view(g: Graph, x: Value, shape: Dims, *names: str) -> Value:
    result = g.views(x, *names).viewed(shape)
    return differentiable(g, x, result, lambda gradient: g.views(gradient, *names[::-1]).viewed(x.shape))


def transpose(g: Graph, x: Value) -> Value:
    """Exchanges heads and tokens."""

    def turned(value: Value) -> Value:
        g.views(value, "transpose")
        batch, first, second, *rest = value.shape
        return value.viewed((batch, second, first, *rest), transposed=1 not in (first, second))

    return differentiable(g, x, turned(x), turned)


def reshape(g: Graph, x: Value, shape: Dims) -> Value:
    """It copies a permuted tensor, in forward or in backward."""

    def reshaped(value: Value, wanted: Dims) -> Value:
        if value.permuted:
            value = g.put("aten::clone", "copy", (value,), g.like(value, value.shape))
        return g.views(value, "view").viewed(wanted)

    return differentiable(g, x, reshaped(x, shape), lambda gradient: reshaped(gradient, x.shape))


def expand(g: Graph, x: Value, shape: Dims) -> Value:
    """Autograd sums its gradient."""
    return differentiable(g, x, g.views(x, "expand").viewed(shape), lambda gradient: gradient)


def _spread(g: Graph, name: str, x: Value, *gradients: Value) -> Value:
    """The gradient of all of `x`, from those of its parts."""
    return g.put(f"aten::{name}", "copy", gradients, g.like(x, x.shape))


def narrow(g: Graph, x: Value, width: int) -> Value:
    """`x[..., :width]`, whose backward fills a whole tensor with zeros first."""
    result = g.views(x, "slice").viewed(x.widened(width))
    return differentiable(g, x, result, lambda gradient: _spread(g, "slice_backward", x, gradient))


def split(g: Graph, x: Value, *widths: int) -> list[Value]:
    pieces = [x.viewed(x.widened(width)) for width in widths]
    g.record((g.views(x, "split"),), pieces, lambda *gradients: [_spread(g, "cat", x, *gradients)])
    return pieces


def cat(g: Graph, *pieces: Value) -> Value:
    result = g.like(pieces[0], pieces[0].widened(sum(piece.width for piece in pieces)))
    g.run("aten::cat", "copy", pieces, (result,))
    return g.record(
        pieces,
        (result,),
        lambda gradient: [g.views(gradient, "slice").viewed(piece.shape) for piece in pieces],
    )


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

    def derivative(gradient: Value) -> Value:
        inside = [plain(g, name, x, dtype="bool") for name in comparisons]
        if inside[1:]:
            g.run("aten::logical_and_", "elementwise", inside, inside[:1])
        return plain(g, "where", gradient, inside[0])

    return differentiable(g, x, plain(g, "clamp", x), derivative)


def masked_fill(g: Graph, x: Value, mask: Value, in_place: bool = False) -> Value:
    """Unless it works `in_place`, it copies its operand first. Backward always does."""

    def filled(value: Value, copies: bool) -> Value:
        result = plain(g, "clone", value, kind="copy") if copies else value.viewed(value.shape)
        return g.put("aten::masked_fill_", "elementwise", (result, mask), result)

    return differentiable(g, x, filled(x, not in_place), lambda gradient: filled(gradient, True))


def total(g: Graph, x: Value, shape: Dims) -> Value:
    """`sum`, over the dimension that `shape` lacks."""
    result = g.put("aten::sum", "reduction", (x,), g.like(x, shape))
    return differentiable(g, x, result, lambda back: g.views(back, "unsqueeze", "expand").viewed(x.shape))


def mul(g: Graph, x: Value, other: Value) -> Value:
    """`other` may be broadcast."""
    result = g.like(x, dtype=x.dtype if x.dtype == other.dtype else "fp32")
    g.run("aten::mul", "elementwise", (x, other), (result,))

    def derivative(gradient: Value) -> list[Value | None]:
        pairs = (other, x), (x, other)
        return [plain(g, "mul", gradient, saved) if g.tracks(own) else None for own, saved in pairs]

    return g.record((other, x), (result,), derivative)


def divide(g: Graph, x: Value, divisor: Value) -> Value:
    def derivative(gradient: Value) -> list[Value]:
        twice = plain(g, "div", plain(g, "div", x, divisor), divisor)
        return [plain(g, "mul", plain(g, "neg", gradient), twice), plain(g, "div", gradient, divisor)]

    return g.record((divisor, x), (plain(g, "div", x, divisor),), derivative)


def power(g: Graph, x: Value, exponent: int = 2) -> Value:
    def derivative(gradient: Value) -> Value:
        lower = plain(g, "pow", x) if exponent > 2 else plain(g, "clone", x, kind="copy")
        return plain(g, "mul", gradient, plain(g, "mul", lower))

    return differentiable(g, x, plain(g, "pow", x), derivative)


def rsqrt(g: Graph, x: Value) -> Value:
    y = plain(g, "rsqrt", x)
    return differentiable(g, x, y, lambda back: plain(g, "mul", plain(g, "pow", y), plain(g, "mul", back)))


def mean(g: Graph, x: Value) -> Value:
    """Over the last dimension."""

    def derivative(gradient: Value) -> Value:
        return g.put("aten::div", "elementwise", (g.views(gradient, "expand"),), g.like(x, x.shape))

    return differentiable(g, x, g.put("aten::mean", "reduction", (x,), g.like(x, x.widened(1))), derivative)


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
    backward = f"{name}_backward_data"
    return kernel(g, name, "softmax", (x,), (result,), (result,), backward=backward, python=python)


def cross_entropy(g: Graph, logits: Value, labels: Value) -> Value:
    """Backward holds the log-probabilities and two gradients of their size."""
    logs, loss = softmax(g, logits, "aten::_log_softmax"), g.new((), "fp32", FIXED)
    g.run("aten::nll_loss_forward", "embedding", (logs, labels), (loss,), elements=2.0 * labels.elements)

    def derivative(gradient: Value) -> Value:
        reads, moved = (gradient, logs, labels), float(logs.elements)
        return g.put("aten::nll_loss_backward", "embedding", reads, g.like(logs), elements=moved)

    return differentiable(g, logs, loss, derivative)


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

    def derivative(gradient: Value) -> Value:
        return scattered(g, "aten::_index_put_impl_", gradient, indices, table, 3.0 * gradient.elements)

    return differentiable(g, table, result, derivative)


def scattered(g: Graph, name: str, gradient: Value, indices: Value, like: Value, moved: float) -> Value:
    """A gradient that is zero but at `indices`."""
    whole = g.put("aten::new_zeros", "copy", (), g.like(like))
    return g.put(name, "embedding", (gradient, indices, whole), whole, elements=moved)
