"""Attention with grouped keys and values, and latent attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from emulator.models import operators as ops
from emulator.models.decoders.layers.core import Core
from emulator.models.decoders.layers.norms import norm
from emulator.models.decoders.layers.parallel import columns, replicate, replicated, row
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.rank import Rank
from emulator.models.decoders.spec import Decoder, Layer, Split
from emulator.models.graph import Value


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Layer):
    core: Core
    rotary: Rotary | None
    bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["", "tokens", "heads", "plain"] = ""
    """Queries and keys are normalised head by head: in the order of `tokens`, once they are transposed to that of
    `heads`, or without weights."""
    gated: bool = False
    """The query's projection also gives a gate for the heads' results."""

    def prepare(self, rank: Rank) -> None:
        self.core.prepare(rank)
        if self.rotary:
            self.rotary.prepare(rank, rank.decoder.head_dim)

    def __call__(self, rank: Rank, x: Value) -> tuple[Value, Value | None]:
        g, width = rank.graph, rank.decoder.head_dim
        with rank.module("attention", "Attention"):
            q, k, v, *gates = self._projections(rank, x)
            q, k, v = (_by_head(rank, value, width) for value in (q, k, v))
            if self.qk_norm in ("tokens", "plain"):
                q, k = (
                    norm(rank, *named, self.qk_norm != "plain") for named in (("q_norm", q), ("k_norm", k))
                )
            q, k, v = (ops.transpose(g, value) for value in (q, k, v))
            if self.qk_norm == "heads":
                q, k = norm(rank, "q_norm", q), norm(rank, "k_norm", k)
            if self.rotary:
                q, k = self.rotary(rank, q), self.rotary(rank, k)
                if rank.code.transformer_engine:  # get_qkv_layout copies values that lie apart from the keys
                    v = ops.transpose(g, ops.clone(g, ops.transpose(g, v)))
            heads = self.core(rank, q, k, v)
            for gate in gates:
                heads = ops.mul(g, heads, ops.function(g, "sigmoid", ops.clone(g, gate)))
            return row(rank, "o", heads, self.output_bias)

    def _projections(self, rank: Rank, x: Value) -> list[Value]:
        """Queries, keys, values and any gate."""
        g, queries, keys = (
            rank.graph,
            rank.heads * rank.decoder.head_dim,
            rank.kv_heads * rank.decoder.head_dim,
        )
        if not rank.name("qkv"):
            q, k, v = columns(rank, x, {"q": queries * (1 + self.gated), "k": keys, "v": keys}, self.bias)
            q, *gates = ops.split(g, q, queries, queries) if self.gated else [q]
            return [q, k, v, *gates]
        widths = (queries, keys, keys, queries)[: 3 + self.gated]
        (fused,) = columns(rank, x, {"qkv": sum(widths)}, self.bias)
        if rank.name("qkv") == "qkv_proj":  # Phi-3 takes three slices
            return [ops.narrow(g, fused, width) for width in widths]
        return ops.split(g, fused, *widths)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Layer):
    """Queries, keys and values are made from narrow latents. Training expands them for every head."""

    core: Core
    rotary: Rotary
    query_rank: int
    """At 0, one matrix makes the queries."""
    key_rank: int
    rotated: int
    """The part of a head's width that is turned. All heads share that part of the keys."""
    value_dim: int
    bias: bool

    def prepare(self, rank: Rank) -> None:
        self.core.prepare(rank)
        self.rotary.prepare(rank, self.rotated)

    def fault(self, decoder: Decoder, split: Split) -> str | None:
        narrow = decoder.head_dim <= self.rotated
        return (
            f"a head_dim of {decoder.head_dim} leaves nothing beside the {self.rotated} rotated"
            if narrow
            else None
        )

    def __call__(self, rank: Rank, x: Value) -> tuple[Value, Value | None]:
        """Tensor ranks each hold the whole of the first projections, and exchange the latents."""
        g, width = rank.graph, rank.decoder.head_dim
        plain, fuses = width - self.rotated, rank.fused and rank.code.transformer_engine

        def heads(part: str, source: Value, *widths: int) -> list[Value]:
            (flat,) = columns(rank, source, {part: rank.heads * sum(widths)})
            whole = ops.transpose(g, _by_head(rank, flat, sum(widths)))
            return [whole] if fuses else ops.split(g, whole, *widths)

        with rank.module("attention", "Attention"):
            part, source = "q_proj", x
            if self.query_rank:
                source = replicated(rank, "q_a_proj", x, self.query_rank, self.bias)
                part, source = "q_b_proj", norm(rank, "q_a_layernorm", source)
            queries = [] if fuses else heads(part, source, plain, self.rotated)
            both = replicated(rank, "kv_a_proj_with_mqa", x, self.key_rank + self.rotated, self.bias)
            latent, k_turned = ops.split(g, both, self.key_rank, self.rotated)
            latent = norm(rank, "kv_a_layernorm", latent)
            k_turned = ops.view(g, replicate(rank, k_turned), (1, 1, rank.tokens, self.rotated), "view")
            if fuses:
                both_heads = *heads(part, source, width), *heads("kv_b_proj", latent, plain, self.value_dim)
                q, k, v = self._fused_heads(rank, *both_heads, k_turned)
            else:
                q, k_turned = (
                    ops.cat(g, queries[0], self.rotary(rank, queries[1])),
                    self.rotary(rank, k_turned),
                )
                k_plain, v = heads("kv_b_proj", latent, plain, self.value_dim)
                k = ops.cat(g, k_plain, ops.expand(g, k_turned, queries[1].shape))
            return row(rank, "o_proj" if rank.code.hub_code else "o", self.core(rank, q, k, v), self.bias)

    def _fused_heads(self, rank: Rank, *inputs: Value) -> list[Value]:
        """Megatron's fused_mla_yarn_rope_apply.py turns queries and keys as it puts the heads together."""
        g, q = rank.graph, inputs[0]
        results = [g.like(q), g.like(q), g.like(q, (*q.shape[:-1], self.value_dim))]
        g.run("fused::mla_rope", "elementwise", inputs, results, launches=2)

        def derivative(*gradients: Value) -> list[Value]:
            made = [g.like(value) for value in inputs]
            g.run("fused::mla_rope_backward", "elementwise", gradients, made, launches=2)
            return made

        g.record(inputs, results, derivative, python=True)
        return results


def _by_head(rank: Rank, x: Value, width: int) -> Value:
    return ops.reshape(rank.graph, x, (1, rank.tokens, x.shape[-1] // width, width))
