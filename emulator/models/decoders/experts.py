"""A mixture of experts: the router, the permutation of tokens, their all-to-alls, and grouped matmuls."""

from __future__ import annotations

from emulator.models.decoders import operators as ops
from emulator.models.decoders.graph import Value
from emulator.models.decoders.mlp import activate, widening
from emulator.models.decoders.parallel import collective, exchange, reduce, replicate, with_tokens
from emulator.models.decoders.products import Linear
from emulator.models.decoders.rank import Rank
from emulator.trace.schema import FIXED


def mixture(rank: Rank, x: Value) -> Value:
    with rank.graph.module("moe", "MoE"):
        if rank.split.expert == 1:
            return reduce(rank, _routed(rank, replicate(rank, x)))
        if rank.sequence_parallel or rank.split.tensor == 1:
            return _routed(rank, x)
        share = exchange(rank, x, "slice", "allgather", with_tokens(x, -(-rank.tokens // rank.split.tensor)))
        return exchange(rank, _routed(rank, share), "allgather", "slice", x.shape)


def _routed(rank: Rank, x: Value) -> Value:
    g, split = rank.graph, rank.split
    weights, chosen = _router(rank, x)
    with g.module("experts", "Experts"):
        order = _sort(rank, chosen)
        rows = _permute(rank, x, order, g.like(x, with_tokens(x, chosen.elements)))
        if split.expert == 1:
            return _combine(rank, _experts(rank, rows), weights, order, x)
        # The fullest rank sets the pace, and it cannot get more than every rank sends.
        fullest = with_tokens(x, round(chosen.elements * min(split.imbalance, split.expert)))
        arrived = exchange(rank, rows, "all-to-all", "all-to-all", fullest, "expert")
        done = _regroup(rank, _experts(rank, _regroup(rank, arrived)))
        return _combine(
            rank, exchange(rank, done, "all-to-all", "all-to-all", rows.shape, "expert"), weights, order, x
        )


def _router(rank: Rank, x: Value) -> tuple[Value, Value]:
    """For each token, the weights and the numbers of its experts."""
    g, d = rank.graph, rank.decoder
    with g.module("router", "Router"):
        logits = Linear(g, g.parameter("router", (d.experts, d.hidden)), d.experts)(x)
        scores, shape = ops.softmax(g, ops.cast(g, logits, "fp32")), (*x.shape[:-1], d.top_k)
        best, chosen = g.new(shape, "fp32"), g.new(shape, "int64")
        ops.kernel(g, "aten::topk", "reduction", (scores,), (best, chosen), (chosen,), backward_launches=2)
        inputs = best, ops.mean(g, best)
        weights = ops.kernel(
            g, "aten::div", "elementwise", inputs, (g.like(best),), inputs, backward_launches=6
        )
        return weights if d.model_type == "mixtral" else ops.cast(g, weights, g.dtype), chosen


def _sort(rank: Rank, chosen: Value) -> Value:
    """The order that groups the rows by expert."""
    g = rank.graph
    order, counts = g.like(chosen), g.new((rank.decoder.experts,), "int64", FIXED)
    g.run("aten::sort", "reduction", (chosen,), (order,), launches=4)
    g.run("aten::histc", "reduction", (chosen,), (counts,), launches=2)
    if rank.split.expert > 1:
        counts = collective(rank, "all-to-all", counts, axis="expert")
    # The host needs the counts to size the all-to-all, and in Megatron to launch a matmul for each expert.
    if rank.split.expert > 1 or rank.megatron:
        g.run("aten::item", "sync", (counts,))
    ops.plain(g, "cumsum", counts, kind="reduction")
    return order


def _permute(rank: Rank, x: Value, order: Value, rows: Value) -> Value:
    g = rank.graph
    if rank.fused:
        return ops.lookup(g, "fused::permute", x, order, rows, python=True)
    return ops.sorted_lookup(g, "aten::index", "aten::index_put_", x, order, rows)


def _regroup(rank: Rank, rows: Value) -> Value:
    """Between the order by sender and the order by expert, which differ if a rank has several experts."""
    if rank.decoder.experts == rank.split.expert:
        return rows
    return ops.kernel(
        rank.graph, "fused::sort_chunks", "embedding", (rows,), (rank.graph.like(rows),), python=True
    )


def _experts(rank: Rank, rows: Value) -> Value:
    g, d, shared_out = rank.graph, rank.decoder, rank.split.expert > 1
    count = d.experts // rank.split.expert

    def grouped(part: str, x: Value, width: int) -> Value:
        weight = g.parameter(part, (count, width, x.shape[-1]), "", expert=shared_out)
        # Transformer Engine's GroupedLinear calls cuBLAS once for each expert.
        return Linear(g, weight, width, launches=count if rank.megatron else 1)(x)

    widths = widening(rank, d.ffn if shared_out else d.ffn // rank.split.tensor, "expert_")
    return grouped("expert_down", activate(rank, [grouped(k, rows, v) for k, v in widths.items()]), d.hidden)


def _combine(rank: Rank, rows: Value, weights: Value, order: Value, x: Value) -> Value:
    """Each token's weighted sum of its experts' rows."""
    g = rank.graph
    if rank.fused:  # Megatron applies the weights inside the activation, so that these rows are not saved
        saves = order, weights
        return ops.kernel(
            g, "fused::unpermute", "embedding", (rows, *saves), (g.like(x),), saves, python=True
        )
    g.run("aten::index_copy_", "embedding", (rows, order), (unsorted := g.like(rows),))

    def derivative(gradient: Value) -> list[Value]:
        g.views(rows, "expand")  # IndexCopyBackward0 saves the rows, though it needs only their shape
        return [ops.plain(g, "index_select", gradient, order, kind="embedding")]

    g.record((rows,), (unsorted,), derivative)
    weighted = ops.mul(g, unsorted, weights)
    total = g.like(x, dtype=weighted.dtype)
    g.run("aten::sum", "reduction", (weighted,), (total,))
    return ops.cast(
        g, g.record((weighted,), (total,), lambda gradient: [gradient.viewed(weighted.shape)]), x.dtype
    )
