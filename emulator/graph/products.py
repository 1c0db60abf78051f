"""Matrix products. The gradients of the input and of the weight are matmuls of their own."""

from __future__ import annotations

from msgspec import Struct

from emulator.graph.autograd import Graph, Value


class Linear(Struct, frozen=True):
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
        return self.graph.views(result, "_unsafe_view")

    def forward(self, x: Value, chunks: int = 1) -> Value:
        g, name = self.graph, "aten::addmm" if self.bias else "aten::mm"
        g.views(self.weight, "t")
        result = g.new(x.widened(self.width), x.dtype, x.scale, chunks)
        return self._multiply(name, (g.views(x, "view"), *self.parameters), result, x)

    def input_gradient(self, gradient: Value, x: Value) -> Value:
        g = self.graph
        operands = g.views(gradient, "view"), g.views(self.weight, "t")
        return g.views(self._multiply("aten::mm", operands, g.like(x), x), "view")

    def weight_gradient(self, gradient: Value, x: Value) -> Value:
        g = self.graph
        result = self._multiply("aten::mm", (g.views(gradient, "t"), x), g.like(self.weight), x)
        return g.views(result, "t", "t")

    def _multiply(self, name: str, reads: tuple[Value, ...], result: Value, x: Value) -> Value:
        flops = 2.0 * x.elements * self.width
        return self.graph.put(self.name or name, "matmul", reads, result, flops=flops, launches=self.launches)


def bmm(g: Graph, left: Value, right: Value, result: Value, flops: float) -> Value:
    """`torch.matmul` on a batch of heads."""

    def multiply(first: Value, second: Value, product: Value) -> Value:
        g.views(first, "transpose", "view")
        return g.put("aten::bmm", "matmul", (first, second), product, flops=flops)

    def derivative(gradient: Value) -> list[Value]:
        g.views(gradient, "view", "view", "transpose")
        own = multiply(left, gradient, g.like(right, right.shape))
        return [own, multiply(gradient, right, g.like(left, left.shape))]

    g.views(right, "expand", "expand", "view")
    return g.record((right, left), (multiply(left, right, result),), derivative)


def chunked_loss(g: Graph, x: Value, weight: Value, labels: Value, vocab_parts: int = 1) -> Value:
    """Liger's head and loss take a power of two of the tokens at a time, so that the logits are about as large as `x`.

    Liger also computes both gradients in forward. They are listed in backward here, where freezing can remove one.
    """
    vocab, tokens = weight.shape[0], x.elements // x.width
    chunks = min(1 << (-(-vocab // vocab_parts // x.width)).bit_length() - 1, tokens)
    piece, flops = g.like(x, (1, -(-tokens // chunks), x.width)), 2.0 * x.elements * vocab / chunks
    logits, loss = g.like(piece, piece.widened(vocab)), g.like(labels, dtype="fp32")
    g.run("aten::clone", "copy", (x.viewed(piece.shape),), (piece,), launches=0)
    for _ in range(chunks):
        g.run("aten::mm", "matmul", (piece, weight), (logits,), flops=flops)
        g.run("fused::cross_entropy", "softmax", (logits, labels), (logits, loss))

    def derivative(gradient: Value) -> list[Value]:
        own, part, whole = g.put("aten::zeros_like", "copy", (), g.like(weight)), g.like(piece), g.like(x)
        for _ in range(chunks):
            g.run("aten::mm", "matmul", (logits, weight), (part,), flops=flops)
            g.run("aten::copy_", "copy", (part,), (whole.viewed(part.shape),), strided=False)
            g.run("aten::addmm", "matmul", (logits, piece, own), (own,), flops=flops)
        return [whole, own]

    return g.record((x, weight), (loss,), derivative, python=True)
