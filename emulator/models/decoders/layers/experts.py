"""A mixture of experts: the permutation of tokens, their all-to-alls, grouped matmuls, and a shared expert."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.models import operators as ops
from emulator.models.decoders.layers.mlp import Mlp, activate, widening
from emulator.models.decoders.layers.parallel import (
    collective,
    exchange,
    reduce,
    replicate,
    replicated,
    with_tokens,
)
from emulator.models.decoders.layers.routers import Router
from emulator.models.decoders.rank import Rank
from emulator.models.decoders.spec import Decoder, Layer, Split
from emulator.models.graph import Value
from emulator.models.products import Linear
from emulator.trace.schema import FIXED

_DISPATCHER_OPERATORS = ("sum", "clone") * 4 + ("copy_",) * 5
"""MoEAlltoAllTokenDispatcher.preprocess, and the copies of its results to the host."""


@dataclass(frozen=True, kw_only=True)
class Mixture(Layer):
    half = "mlp"
    router: Router
    shared: Mlp | None = None
    """An expert that every token goes through."""
    shared_gate: bool = False
    latent: int = 0
    """The width to which tokens are narrowed for the experts, if they are."""
    bias: bool = False
    transposed: bool = False
    """Whether transformers holds the matrices as (inputs, outputs)."""
    dense: bool = False
    """Whether transformers sends every token through every expert, and weighs most of them by zero."""

    def fault(self, decoder: Decoder, split: Split) -> str | None:
        own = Mlp().fault(decoder, split) if split.expert == 1 else None
        return own or (self.shared.fault(decoder, split) if self.shared else None)

    def __call__(self, rank: Rank, x: Value) -> tuple[Value, Value | None]:
        g, split = rank.graph, rank.split
        with rank.module("moe", "MoE"):
            if split.expert == 1:
                result = reduce(rank, self._routed(rank, replicate(rank, x)))
            elif rank.sequence_parallel or split.tensor == 1:
                result = self._routed(rank, x)
            else:
                share = exchange(
                    rank, x, "slice", "allgather", with_tokens(x, -(-rank.tokens // split.tensor))
                )
                result = exchange(rank, self._routed(rank, share), "allgather", "slice", x.shape)
            if self.shared is None:
                return result, None
            common, bias = self.shared(rank, x, "shared")
            if self.shared_gate:
                common = ops.mul(
                    g, common, ops.function(g, "sigmoid", replicated(rank, "shared_expert_gate", x, 1))
                )
            return ops.add(g, result, common), bias

    def _routed(self, rank: Rank, x: Value) -> Value:
        weights, chosen = self.router(rank, x)
        if self.latent:
            x = replicated(rank, "fc1_latent_proj", x, self.latent)
        with rank.module("experts", "Experts"):
            if self.dense and rank.code.hub_code and rank.split.expert == 1:
                x = self._through_all(rank, x, weights)
            else:
                x = self._through_chosen(rank, x, weights, chosen)
        return replicated(rank, "fc2_latent_proj", x, rank.decoder.hidden) if self.latent else x

    def _through_all(self, rank: Rank, x: Value, weights: Value) -> Value:
        g, d = rank.graph, rank.decoder
        rank.notes[
            f"Transformers runs all {d.experts} of {d.name}'s experts on every token. --framework torchtitan and "
            "megatron run only the chosen ones."
        ] = None
        rows = ops.mul(g, ops.clone(g, x, with_tokens(x, x.shape[1] * d.experts)), weights)
        return ops.total(g, self._experts(rank, rows, "aten::bmm"), x.shape)

    def _through_chosen(self, rank: Rank, x: Value, weights: Value, chosen: Value) -> Value:
        g, split, order = rank.graph, rank.split, _sort(rank, chosen)
        rows = g.like(x, with_tokens(x, chosen.elements))
        rows = (
            ops.lookup(g, "fused::permute", x, order, rows, python=True)
            if rank.fused
            else ops.index(g, x, order, rows)
        )
        if split.expert == 1:
            return _combine(rank, self._experts(rank, rows, order=order), weights, order, x)
        # The fullest rank sets the pace, and it cannot get more than every rank sends.
        fullest = with_tokens(x, round(chosen.elements * min(split.imbalance, split.expert)))
        if rank.code.transformer_engine and not split.deepep:
            _send_weights(rank, weights)
        arrived = exchange(rank, rows, "all-to-all", "all-to-all", fullest, "expert")
        if split.expert_tensor > 1:  # every part of an expert needs all of its tokens
            together = with_tokens(x, fullest[1] * split.expert_tensor)
            arrived = exchange(rank, arrived, "allgather", "reduce-scatter", together, "expert")
        done = _regroup(rank, self._experts(rank, _regroup(rank, arrived), order=order))
        if split.expert_tensor > 1:
            done = exchange(rank, done, "reduce-scatter", "allgather", fullest, "expert")
        back = exchange(rank, done, "all-to-all", "all-to-all", rows.shape, "expert")
        return _combine(rank, back, weights, order, x)

    def _experts(
        self, rank: Rank, rows: Value, name: str = "aten::_grouped_mm", order: Value | None = None
    ) -> Value:
        g, d, shared_out = rank.graph, rank.decoder, rank.split.expert > 1
        count, mask = d.experts // rank.split.expert, None
        if order and _masks_rows(rank):
            g.run("aten::ge", "elementwise", (order,), (mask := g.like(rows, (*rows.shape[:-1], 1), "bool"),))
            rows = ops.masked_fill(g, rows, mask, in_place=True)

        def grouped(part: str, x: Value, width: int) -> Value:
            sides = (x.shape[-1], width) if self.transposed and rank.code.hub_code else (width, x.shape[-1])
            weight = g.parameter(rank.name(part), (count, *sides), expert=shared_out)
            # Transformer Engine's GroupedLinear calls cuBLAS once for each expert.
            result = Linear(
                g, weight, width, launches=count if rank.code.transformer_engine else 1, name=name
            )(x)
            if order and self.bias:
                biases = g.parameter(f"{rank.name(part)}_bias", (count, width), expert=shared_out)
                if rank.code.transformer_engine and part == "expert_down":
                    return _weighted_bias(rank, result, biases)
                result = ops.add(
                    g, result, biases if rank.fused else ops.index(g, biases, order, g.like(result))
                )
            return ops.masked_fill(g, result, mask) if mask else result

        widths = widening(
            rank, d.ffn // (rank.split.expert_tensor if shared_out else rank.split.tensor), "expert_"
        )
        active = activate(rank, [grouped(part, rows, width) for part, width in widths.items()])
        return grouped("expert_down", active, rows.shape[-1])


def _weighted_bias(rank: Rank, rows: Value, biases: Value) -> Value:
    """TEGroupedMLP._apply_bias multiplies each expert's bias by its tokens' fp32 weights, and joins the sums."""
    g = rank.graph
    spread = ops.kernel(
        g, "aten::mul", "elementwise", (biases,), (g.like(rows, dtype="fp32"),), backward="aten::sum"
    )
    total = ops.add(g, spread, rows)
    return ops.cast(g, ops.clone(g, total), rows.dtype)


def _masks_rows(rank: Rank) -> bool:
    """Transformers clears the rows that belong to other ranks' experts. It used to, even if there were none."""
    return rank.code.hub_code and not rank.fused and (5, 0) <= rank.implementation.release < (5, 27)


def _sort(rank: Rank, chosen: Value) -> Value:
    """The order that groups the rows by expert."""
    g = rank.graph
    order, counts = g.like(chosen), g.new((rank.decoder.experts,), "int64", FIXED)
    g.run("aten::sort", "reduction", (chosen,), (order,))
    g.run("aten::histc", "reduction", (chosen,), (counts,))
    if rank.split.expert > 1:
        counts = collective(rank, "all-to-all", counts, axis="expert")
    # The host needs the counts to size the all-to-all, and in Megatron to launch a matmul for each expert.
    if rank.split.expert > 1 or rank.code.transformer_engine:
        g.run("aten::item", "sync", (counts,))
    ops.plain(g, "cumsum", counts, kind="reduction")
    return order


def _send_weights(rank: Rank, weights: Value) -> None:
    """Megatron's all-to-all dispatcher works out the sizes in small operators, and sends the weights apart."""
    for name in _DISPATCHER_OPERATORS:
        ops.plain(rank.graph, name, weights)
    collective(rank, "all-to-all", weights, axis="expert")


def _regroup(rank: Rank, rows: Value) -> Value:
    """Between the order by sender and the order by expert, which differ if a rank has several experts."""
    if rank.decoder.experts == rank.split.expert or rank.split.deepep:
        return rows
    return ops.kernel(
        rank.graph, "fused::sort_chunks", "embedding", (rows,), (rank.graph.like(rows),), python=True
    )


def _combine(rank: Rank, rows: Value, weights: Value, order: Value, x: Value) -> Value:
    """Each token's weighted sum of its experts' rows."""
    g = rank.graph
    if rank.fused:  # Megatron applies the weights inside the activation, so that these rows are not saved
        saves = order, weights
        return ops.kernel(
            g, "fused::unpermute", "embedding", (rows, *saves), (g.like(x),), saves, python=True
        )
    if _masks_rows(rank):
        weighted = ops.mul(g, rows, ops.index(g, weights, order, g.like(weights)))
        weighted = ops.index(g, weighted, order, g.like(weighted))
    else:
        g.run("aten::index_copy_", "embedding", (rows, order), (unsorted := g.like(rows),))

        def derivative(gradient: Value) -> list[Value]:
            g.views(rows, "expand")  # IndexCopyBackward0 saves the rows, though it needs only their shape
            return [ops.plain(g, "index_select", gradient, order, kind="embedding")]

        weighted = ops.mul(g, g.record((rows,), (unsorted,), derivative), weights)
    if rank.implementation.autocast:  # it sums in fp32, so backward narrows the gradient of every row
        g.run("aten::sum", "reduction", (weighted,), (total := g.like(x, dtype="fp32"),))
        g.record((weighted,), (total,), lambda gradient: [gradient.viewed(weighted.shape)])
    else:
        total = ops.total(g, weighted, x.shape)
    return ops.cast(g, total, x.dtype)
