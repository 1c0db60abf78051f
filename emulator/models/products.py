"""Matrix products. The gradients of the input and of the weight are matmuls of their own."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.models.graph import Graph, Value


@dataclass(frozen=True)
class Linear:
    """The three matmuls of one call of `F.linear`, or of a stack of experts."""

    graph: Graph
    weight: Value
    width: int
    bias: Value | None = None
    launches: int = 1
    name: str = ""
    """Of the operator, if it is not that of a plain linear layer."""

    @property
    def parameters(self) -> tuple[Value, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)

    def __call__(self, x: Value, chunks: int = 1) -> Value:
        def derivative(gradient: Value) -> list[Value | None]:
            # AddmmBackward0 starts with the input, and MmBackward0 with the weight.
            own = None if self.bias else self.weight_gradient(gradient, x)
            given = self.input_gradient(gradient, x) if self.graph.tracks(x) else None
            return [given, own] if own else [given, self.weight_gradient(gradient, x), gradient]

        result = self.graph.record((x, *self.parameters), (self.forward(x, chunks),), derivative)
        self.graph.views(result, "_unsafe_view")
        return result

    def forward(self, x: Value, chunks: int = 1) -> Value:
        g = self.graph
        g.views(self.weight, "t")
        g.views(x, "view")
        result = g.new(x.widened(self.width), x.dtype, x.scale, chunks)
        self._multiply("aten::addmm" if self.bias else "aten::mm", (x, *self.parameters), result, x)
        return result

    def input_gradient(self, gradient: Value, x: Value) -> Value:
        g = self.graph
        g.views(gradient, "view")
        g.views(self.weight, "t")
        self._multiply("aten::mm", (gradient, self.weight), result := g.like(x), x)
        g.views(result, "view")
        return result

    def weight_gradient(self, gradient: Value, x: Value) -> Value:
        g = self.graph
        g.views(gradient, "t")
        self._multiply("aten::mm", (gradient, x), result := g.like(self.weight), x)
        g.views(result, "t", "t")
        return result

    def _multiply(self, name: str, reads: tuple[Value, ...], result: Value, x: Value) -> None:
        flops = 2.0 * x.elements * self.width
        self.graph.run(self.name or name, "matmul", reads, (result,), flops=flops, launches=self.launches)


def bmm(g: Graph, left: Value, right: Value, result: Value, flops: float) -> Value:
    """`torch.matmul` on a batch of heads."""

    def multiply(first: Value, second: Value, product: Value) -> Value:
        g.views(first, "transpose", "view")
        g.run("aten::bmm", "matmul", (first, second), (product,), flops=flops)
        return product

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, "view", "view", "transpose")
        own = multiply(left, gradient, g.like(right, right.shape))
        return [own, multiply(gradient, right, g.like(left, left.shape))]

    g.views(right, "expand", "expand", "view")
    return g.record((right, left), (multiply(left, right, result),), derivative)
