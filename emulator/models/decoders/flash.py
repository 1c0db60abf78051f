"""Fused causal attention, on one rank or over a sequence that context parallelism divides."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.models.decoders import operators as ops
from emulator.models.decoders.graph import PER_SCORE, Graph, Value
from emulator.models.decoders.parallel import collective, exchange
from emulator.models.decoders.rank import Rank
from emulator.trace.schema import Scale

_BACKWARD_FLOPS = 2.5
"""Five products against forward's two: the scores are computed again."""


@dataclass(frozen=True)
class _Kernel:
    graph: Graph
    name: str
    flops: float
    scale: Scale

    def forward(self, q: Value, *keys: Value) -> tuple[Value, Value]:
        """The result, and the logsumexp of each query's scores."""
        results = self.graph.like(q), self.graph.like(q, q.shape[:-1], "fp32")
        self.graph.run(self.name, "attention", (q, *keys), results, flops=self.flops, scale=self.scale)
        return results

    def backward(
        self, gradient: Value, inputs: tuple[Value, ...], results: tuple[Value, Value]
    ) -> list[Value]:
        g, flops = self.graph, self.flops * _BACKWARD_FLOPS
        reads, made = (gradient, *inputs, *results), [g.like(each) for each in inputs]
        g.run(f"{self.name}_backward", "attention", reads, made, flops=flops, scale=self.scale, launches=3)
        return made


def flash_attention(rank: Rank, q: Value, k: Value, v: Value, window: int) -> Value:
    g, ranks, length = rank.graph, rank.split.context, rank.implementation.length
    scores, scale = length * length / 2, PER_SCORE
    if 0 < window < length:
        scores = window * (length - window / 2)
        scale = (1.0, window * length / scores)
    # Every context rank takes an early and a late slice, so all have the same share of the scores.
    flops = 4 * rank.heads * rank.decoder.head_dim * scores / ranks
    # Transformer Engine chooses cuDNN's kernel; the others run FlashAttention-2.
    name = f"aten::_scaled_dot_product_{'cudnn' if rank.megatron else 'flash'}_attention"
    if ranks > 1 and rank.megatron:
        return _ring(rank, _Kernel(g, name, flops / ranks, scale), q, ops.cat(g, k, v))
    if ranks > 1:
        whole = (*k.shape[:2], length, k.shape[3])
        k, v = (exchange(rank, each, "allgather", "reduce-scatter", whole, "context") for each in (k, v))
    kernel = _Kernel(g, name, flops, scale)
    results = kernel.forward(q, k, v)
    return g.record((q, k, v), results[:1], lambda gradient: kernel.backward(gradient, (q, k, v), results))


def _ring(rank: Rank, kernel: _Kernel, q: Value, own: Value) -> Value:
    """AttnFuncWithCPAndKVP2P: keys and values go round the ring, each hop beside the kernel that uses the last."""
    g, steps = rank.graph, rank.split.context
    totals: list[tuple[Value, Value]] = []
    partners, held = [], own
    for step in range(steps):
        arriving = collective(rank, "send", held, axis="context", beside=1) if step < steps - 1 else held
        partial = kernel.forward(q, held)
        partners.append(g.primitives[-1].id)
        if totals:
            g.run("fused::merge_attention", "elementwise", (*totals[0], *partial), totals[0], launches=2)
        else:
            totals.append(partial)
        held = arriving

    def derivative(gradient: Value) -> list[Value]:
        keys, sums = held, list[Value]()
        for step, partner in enumerate(reversed(partners)):
            g.partner = partner
            arriving = collective(rank, "send", keys, axis="context", beside=1) if step < steps - 1 else keys
            if sums:  # the gradient of keys and values follows them round
                sums[1] = collective(rank, "send", sums[1], axis="context", beside=1)
            made = kernel.backward(gradient, (q, keys), totals[0])
            sums = [ops.plain(g, "add", *pair) for pair in zip(sums, made, strict=True)] if sums else made
            keys = arriving
        return [sums[0], collective(rank, "send", sums[1], axis="context")]

    return g.record((q, own), totals[0][:1], derivative, python=True)
