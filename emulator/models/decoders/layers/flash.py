"""Fused causal attention, on one rank or over a sequence that context parallelism divides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from emulator.costs.routines import ATTENTION_BACKWARD_FLOPS
from emulator.models import operators as ops
from emulator.models.decoders.layers.parallel import collective, exchange
from emulator.models.decoders.rank import Rank
from emulator.models.graph import Graph, Value
from emulator.trace.schema import Scale


@dataclass(frozen=True)
class _Kernel:
    graph: Graph
    name: str
    width: int
    """Of a head's values."""
    flops: float
    scale: Scale
    dropout: bool
    mask: tuple[Value, ...] = ()

    def forward(self, q: Value, *keys: Value) -> tuple[Value, Value]:
        """The result, which lies in memory as the queries do, and the logsumexp of each query's scores."""
        g, rows = self.graph, q.shape[:-1]
        results = g.new((*rows, self.width), q.dtype, permuted=q.permuted), g.like(q, rows, "fp32")
        self._run(self.name, (q, *keys, *self.mask), results, self.flops)
        return results

    def backward(
        self, gradient: Value, inputs: tuple[Value, ...], results: tuple[Value, Value]
    ) -> list[Value]:
        reads, made = (gradient, *inputs, *results, *self.mask), [self.graph.like(value) for value in inputs]
        self._run(f"{self.name}_backward", reads, made, self.flops * ATTENTION_BACKWARD_FLOPS)
        return made

    def _run(self, name: str, reads: Sequence[Value], writes: Sequence[Value], flops: float) -> None:
        flags = {"masked": bool(self.mask), "dropout": self.dropout}
        self.graph.run(name, "attention", reads, writes, flops=flops, scale=self.scale, **flags)


def flash_attention(
    rank: Rank, name: str, inputs: Sequence[Value], scores: tuple[float, Scale], dropout: bool, *mask: Value
) -> Value:
    """`scores` says how many a head computes for a whole sample, and how they grow."""
    g, ranks, (q, k, v) = rank.graph, rank.split.context, inputs
    # Every context rank takes an early and a late slice, so all have the same share of the scores.
    flops = 2 * rank.heads * (q.shape[-1] + v.shape[-1]) * scores[0] / ranks
    kernel = _Kernel(g, name, v.shape[-1], flops, scores[1], dropout, mask)
    if ranks > 1 and rank.code.transformer_engine:
        return _ring(rank, replace(kernel, flops=flops / ranks), q, ops.cat(g, k, v))
    if ranks > 1:
        whole = (*k.shape[:2], rank.implementation.length)
        k, v = (
            exchange(rank, own, "allgather", "reduce-scatter", (*whole, own.shape[3]), "context")
            for own in (k, v)
        )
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
