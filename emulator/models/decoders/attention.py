"""The attention half of a block: its projections, and core attention with the scores stored."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.models.decoders import operators as ops
from emulator.models.decoders.flash import flash_attention
from emulator.models.decoders.graph import PER_SCORE, Value
from emulator.models.decoders.norms import norm
from emulator.models.decoders.parallel import columns, row
from emulator.models.decoders.products import bmm
from emulator.models.decoders.rank import Rank
from emulator.models.decoders.rotary import rotary_tables, rotate


@dataclass(frozen=True)
class Positions:
    """What a model makes once, for all of its layers."""

    rotary: tuple[Value, ...]
    mask: Value | None


def positions(rank: Rank) -> Positions:
    g, mask = rank.graph, None
    if rank.implementation.attention == "unfused" and not rank.fused:
        mask = g.new((1, 1, rank.tokens, rank.tokens), scale=PER_SCORE)
        g.run("aten::where", "elementwise", (), (mask,))
    return Positions(rotary_tables(rank) if rank.decoder.block == "llama" else (), mask)


def attention(rank: Rank, x: Value, shared: Positions, window: int) -> tuple[Value, Value | None]:
    """Its result, and any bias that is still to be added."""
    g, d = rank.graph, rank.decoder
    with g.module("attention", "Attention"):
        q, k, v = (
            ops.view(g, each, (1, each.shape[-1] // d.head_dim, rank.tokens, d.head_dim), "view", "transpose")
            for each in _projections(rank, x)
        )
        if d.qk_norm:
            q, k = norm(rank, "q_norm", q), norm(rank, "k_norm", k)
        if shared.rotary:
            q, k = rotate(rank, q, shared.rotary), rotate(rank, k, shared.rotary)
            if rank.megatron:  # get_qkv_layout copies the values once they no longer lie beside the keys
                v = ops.clone(g, v)
        with g.module("core", "CoreAttention", calls=rank.framework != "transformers"):
            if rank.implementation.attention == "flash":
                heads = flash_attention(rank, q, k, v, window)
            else:
                heads = _unfused(rank, q, k, v, shared.mask)
        merged = ops.view(g, heads, (1, rank.tokens, rank.heads * d.head_dim), "transpose", "view")
        return row(rank, "o", merged, d.output_bias)


def _projections(rank: Rank, x: Value) -> list[Value]:
    g, d = rank.graph, rank.decoder
    widths = {"q": rank.heads * d.head_dim, "k": rank.kv_heads * d.head_dim, "v": rank.kv_heads * d.head_dim}
    if "qkv" not in g.paths:
        return columns(rank, x, widths, d.qkv_bias)
    (fused,) = columns(rank, x, {"qkv": sum(widths.values())}, d.qkv_bias)
    if d.model_type == "phi3" and not rank.megatron:
        return [ops.narrow(g, fused, each) for each in widths.values()]
    return ops.split(g, fused, *widths.values())


def _unfused(rank: Rank, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """Every score is computed and stored, whatever the mask or window hides."""
    g, d = rank.graph, rank.decoder
    # repeat_kv copies keys and values. So does matmul, unless heads follow the batch in memory, as in Megatron.
    if rank.kv_heads < rank.heads or not rank.megatron:
        k, v = ops.clone(g, k, q.shape), ops.clone(g, v, q.shape)
    q = q if rank.megatron else ops.clone(g, q)
    flops = 2.0 * q.elements * rank.tokens
    scores = bmm(g, q, k, g.new((1, rank.heads, rank.tokens, rank.tokens), scale=PER_SCORE), flops)
    if mask and not rank.megatron:  # Megatron's baddbmm scales as it multiplies
        scores = ops.scaled(g, scores)
    if d.attention_cap:
        scores = ops.soft_cap(g, scores)
    if mask:
        scores = ops.cast(g, ops.add(g, scores, mask), g.dtype if d.block == "gpt" else "fp32")
        weights = ops.cast(g, ops.softmax(g, scores), g.dtype)
    else:
        weights = ops.softmax(g, scores, "fused::scaled_masked_softmax", python=True)
    if d.attention_dropout and rank.drops:
        weights = ops.dropout(g, weights)
    return ops.clone(g, bmm(g, weights, v, g.like(q), flops))
