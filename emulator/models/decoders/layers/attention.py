"""Attention with grouped keys and values, and latent attention."""

from __future__ import annotations

from typing import Literal

from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.models.decoders.layers.core import Core
from emulator.models.decoders.layers.linear import output, projection, projections
from emulator.models.decoders.layers.norms import norm
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.spec import Layer
from emulator.models.decoders.writer import Writer


class SelfAttention(Layer, frozen=True, kw_only=True):
    core: Core
    rotary: Rotary | None
    bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["", "tokens", "heads", "plain"] = ""
    """Queries and keys are normalised head by head: in the order of `tokens`, once they are transposed to that of
    `heads`, or without weights."""
    gated: bool = False
    """The query's projection also gives a gate for the heads' results."""

    def prepare(self, g: Writer) -> None:
        self.core.prepare(g)
        if self.rotary:
            self.rotary.prepare(g, g.decoder.head_dim)

    def __call__(self, g: Writer, x: Value) -> tuple[Value, Value | None]:
        width = g.decoder.head_dim
        with g.part("attention", "Attention"):
            q, k, v, *gates = self._projections(g, x)
            q, k, v = (_by_head(g, value, width) for value in (q, k, v))
            if self.qk_norm in ("tokens", "plain"):
                q, k = self._normed(g, q, k)
            q, k, v = (ops.transpose(g, value) for value in (q, k, v))
            if self.qk_norm == "heads":
                q, k = self._normed(g, q, k)
            if self.rotary:
                q, k = self.rotary(g, q), self.rotary(g, k)
                if g.code.transformer_engine:  # get_qkv_layout copies values that lie apart from the keys
                    v = ops.transpose(g, ops.clone(g, ops.transpose(g, v)))
            heads = self.core(g, q, k, v)
            for gate in gates:
                heads = ops.mul(g, heads, ops.function(g, "sigmoid", ops.clone(g, gate)))
            return output(g, "o", heads, self.output_bias)

    def _normed(self, g: Writer, q: Value, k: Value) -> tuple[Value, Value]:
        weighted = self.qk_norm != "plain"
        return norm(g, "q_norm", q, weighted, projected=True), norm(g, "k_norm", k, weighted, projected=True)

    def _projections(self, g: Writer, x: Value) -> list[Value]:
        """Queries, keys, values and any gate."""
        queries, keys = g.decoder.heads * g.decoder.head_dim, g.decoder.kv_heads * g.decoder.head_dim
        if not g.name("qkv"):
            q, k, v = projections(g, x, {"q": queries * (1 + self.gated), "k": keys, "v": keys}, self.bias)
            q, *gates = ops.split(g, q, queries, queries) if self.gated else [q]
            return [q, k, v, *gates]
        widths = (queries, keys, keys, queries)[: 3 + self.gated]
        (fused,) = projections(g, x, {"qkv": sum(widths)}, self.bias)
        if g.name("qkv") == "qkv_proj":  # Phi-3 takes three slices
            return [ops.narrow(g, fused, width) for width in widths]
        return ops.split(g, fused, *widths)


class LatentAttention(Layer, frozen=True, kw_only=True):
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

    def prepare(self, g: Writer) -> None:
        self.core.prepare(g)
        self.rotary.prepare(g, self.rotated)

    def __call__(self, g: Writer, x: Value) -> tuple[Value, Value | None]:
        width = g.decoder.head_dim
        plain, fuses = width - self.rotated, g.fused and g.code.transformer_engine

        def heads(part: str, source: Value, *widths: int) -> list[Value]:
            (flat,) = projections(g, source, {part: g.decoder.heads * sum(widths)})
            whole = ops.transpose(g, _by_head(g, flat, sum(widths)))
            return [whole] if fuses else ops.split(g, whole, *widths)

        with g.part("attention", "Attention"):
            part, source = "q_proj", x
            if self.query_rank:
                source = projection(g, "q_a_proj", x, self.query_rank, self.bias)
                part, source = "q_b_proj", norm(g, "q_a_layernorm", source, projected=True)
            queries = [] if fuses else heads(part, source, plain, self.rotated)
            both = projection(g, "kv_a_proj_with_mqa", x, self.key_rank + self.rotated, self.bias)
            latent, k_turned = ops.split(g, both, self.key_rank, self.rotated)
            latent = norm(g, "kv_a_layernorm", latent, projected=True)
            k_turned = ops.view(g, k_turned, (1, 1, g.tokens, self.rotated), "view")
            if fuses:
                both_heads = *heads(part, source, width), *heads("kv_b_proj", latent, plain, self.value_dim)
                q, k, v = self._fused_heads(g, *both_heads, k_turned)
            else:
                q = ops.cat(g, queries[0], self.rotary(g, queries[1]))
                k_turned = self.rotary(g, k_turned)
                k_plain, v = heads("kv_b_proj", latent, plain, self.value_dim)
                k = ops.cat(g, k_plain, ops.expand(g, k_turned, queries[1].shape))
            return output(g, "o_proj" if g.code.hub_code else "o", self.core(g, q, k, v), self.bias)

    def _fused_heads(self, g: Writer, *inputs: Value) -> list[Value]:
        """Megatron's fused_mla_yarn_rope_apply.py turns queries and keys as it puts the heads together."""
        q = inputs[0]
        results = [g.like(q), g.like(q), g.like(q, q.widened(self.value_dim))]
        g.run("fused::mla_rope", "elementwise", inputs, results, launches=2)

        def derivative(*gradients: Value) -> list[Value]:
            made = [g.like(value) for value in inputs]
            g.run("fused::mla_rope_backward", "elementwise", gradients, made, launches=2)
            return made

        g.record(inputs, results, derivative, python=True)
        return results


def _by_head(g: Writer, x: Value, width: int) -> Value:
    return ops.reshape(g, x, (1, g.tokens, x.width // width, width))
