"""A mixture of experts: its router, the permutation of tokens, grouped matmuls, and a shared expert."""

from __future__ import annotations

from functools import partial
from typing import Literal

from msgspec import Struct

from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.graph.products import Linear
from emulator.models.decoders.layers.linear import projection
from emulator.models.decoders.layers.mlp import Mlp, activate, widening
from emulator.models.decoders.spec import Decoder, Layer
from emulator.models.decoders.writer import Writer
from emulator.trace.schema import FIXED

_GROUP_CHOICE = "add topk sum topk zeros_like scatter_ clone bitwise_not masked_fill"
"""The kernels by which DeepSeek's router picks groups of experts first. None has a gradient."""


class Router(Struct, frozen=True, kw_only=True):
    scores: Literal["softmax", "sigmoid", "chosen"] = "softmax"
    """What makes weights of the logits: a function of them all, or a softmax of the `chosen` ones."""
    bias: bool = False
    normalised: bool = False
    """Whether a token's weights are divided by their sum."""
    wide_product: bool = False
    """Whether transformers computes the logits in fp32."""
    wide_weights: bool = False
    """Whether the weights are not cast back to the model's type."""

    def __call__(self, g: Writer, x: Value) -> tuple[Value, Value]:
        """For each token, the weights and the numbers of its experts."""
        decoder = g.decoder
        with g.part("router", "Router"):
            weight = g.parameter("weight", (decoder.experts, decoder.hidden))
            bias = g.parameter("bias", (decoder.experts,)) if self.bias else None
            if self.wide_product and g.code.hub_code:
                x, weight = ops.cast(g, x, "fp32"), ops.cast(g, weight, "fp32")
            scores = Linear(g, weight, decoder.experts, bias)(x)
            if self.scores == "softmax":
                scores = ops.softmax(g, ops.cast(g, scores, "fp32"))
            elif self.scores == "sigmoid":
                narrow = g.implementation.autocast  # it makes the product in 16 bits after all
                scores = ops.function(g, "sigmoid", ops.cast(g, scores, g.dtype) if narrow else scores)
                for name in () if g.fused else _GROUP_CHOICE.split():
                    ops.plain(g, name, scores)
            shape = x.widened(decoder.top_k)
            best, chosen = g.like(scores, shape), g.like(scores, shape, "int64")
            ops.kernel(g, "aten::topk", "reduction", (scores,), (best, chosen), (chosen,))
            if self.scores == "chosen":
                best = ops.softmax(g, best)
            if self.normalised:
                best = ops.divide(g, best, ops.mean(g, best))
            return best if self.wide_weights else ops.cast(g, best, g.dtype), chosen


class Mixture(Layer, frozen=True, kw_only=True):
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

    def sizes(self, decoder: Decoder) -> dict[str, int]:
        return self.shared.sizes(decoder) if self.shared else {}

    def __call__(self, g: Writer, x: Value) -> tuple[Value, Value | None]:
        with g.part("moe", "MoE"):
            result = self._routed(g, x)
            if self.shared is None:
                return result, None
            common, bias = self.shared(g, x, "shared")
            if self.shared_gate:
                gate = projection(g, "shared_expert_gate", x, 1)
                common = ops.mul(g, common, ops.function(g, "sigmoid", gate))
            return ops.add(g, result, common), bias

    def _routed(self, g: Writer, x: Value) -> Value:
        weights, chosen = self.router(g, x)
        if self.latent:
            x = projection(g, "fc1_latent_proj", x, self.latent)
        with g.part("experts", "Experts"):
            if self.dense and g.code.hub_code and g.implementation.dense_experts:
                x = self._through_all(g, x, weights)
            else:
                x = self._through_chosen(g, x, weights, chosen)
        return projection(g, "fc2_latent_proj", x, g.decoder.hidden) if self.latent else x

    def _through_all(self, g: Writer, x: Value, weights: Value) -> Value:
        decoder = g.decoder
        g.notes[
            f"Transformers runs all {decoder.experts} of {decoder.name}'s experts on every token. "
            "--framework torchtitan and megatron run only the chosen ones."
        ] = None
        rows = ops.mul(g, ops.clone(g, x, (1, g.tokens * decoder.experts, x.width)), weights)
        return ops.total(g, self._experts(g, rows, "aten::bmm"), x.shape)

    def _through_chosen(self, g: Writer, x: Value, weights: Value, chosen: Value) -> Value:
        order, rows = _sort(g, chosen), g.like(x, (1, chosen.elements, x.width))
        permute = partial(ops.lookup, g, "fused::permute", python=True) if g.fused else partial(ops.index, g)
        rows = self._experts(g, permute(x, order, rows), "aten::_grouped_mm", order)
        return _combine(g, rows, weights, order, x)

    def _experts(self, g: Writer, rows: Value, name: str, order: Value | None = None) -> Value:
        count, mask = g.decoder.experts, None
        launches = count if g.code.transformer_engine else 1  # GroupedLinear calls cuBLAS for each expert
        if order and _masks_rows(g):
            g.run("aten::ge", "elementwise", (order,), (mask := g.like(rows, rows.widened(1), "bool"),))
            rows = ops.masked_fill(g, rows, mask, in_place=True)

        def grouped(part: str, x: Value, width: int) -> Value:
            sides = (x.width, width) if self.transposed and g.code.hub_code else (width, x.width)
            weight = g.bare_parameter(part, (count, *sides))
            result = Linear(g, weight, width, launches=launches, name=name)(x)
            if order and self.bias:
                biases = g.parameter(f"{g.name(part)}_bias", (count, width))
                if g.code.transformer_engine and part == "expert_down":
                    return _weighted_bias(g, result, biases)
                by_row = biases if g.fused else ops.index(g, biases, order, g.like(result))
                result = ops.add(g, result, by_row)
            return ops.masked_fill(g, result, mask) if mask else result

        widths = widening(g, g.decoder.ffn, "expert_")
        active = activate(g, [grouped(part, rows, width) for part, width in widths.items()])
        return grouped("expert_down", active, rows.width)


def _weighted_bias(g: Writer, rows: Value, biases: Value) -> Value:
    """TEGroupedMLP._apply_bias multiplies each expert's bias by its tokens' fp32 weights, and joins the sums."""
    spread = g.like(rows, dtype="fp32")
    spread = ops.kernel(g, "aten::mul", "elementwise", (biases,), (spread,), backward="aten::sum")
    return ops.cast(g, ops.clone(g, ops.add(g, spread, rows)), rows.dtype)


def _masks_rows(g: Writer) -> bool:
    """Transformers clears the rows that belong to other ranks' experts. It used to, even if there were none."""
    return g.code.hub_code and not g.fused and (5, 0) <= g.implementation.release < (5, 27)


def _sort(g: Writer, chosen: Value) -> Value:
    """The order that groups the rows by expert."""
    order = ops.plain(g, "sort", chosen, kind="reduction")
    g.run("aten::histc", "reduction", (chosen,), (counts := g.new((g.decoder.experts,), "int64", FIXED),))
    if g.code.transformer_engine:  # the host needs the counts to launch a matmul for each expert
        g.run("aten::item", "sync", (counts,))
    ops.plain(g, "cumsum", counts, kind="reduction")
    return order


def _combine(g: Writer, rows: Value, weights: Value, order: Value, x: Value) -> Value:
    """Each token's weighted sum of its experts' rows."""
    if g.fused:  # Megatron applies the weights inside the activation, so that these rows are not saved
        saves, total = (order, weights), g.like(x)
        return ops.kernel(g, "fused::unpermute", "embedding", (rows, *saves), (total,), saves, python=True)
    if _masks_rows(g):
        weighted = ops.mul(g, rows, ops.index(g, weights, order, g.like(weights)))
        weighted = ops.index(g, weighted, order, g.like(weighted))
    else:
        unsorted = ops.plain(g, "index_copy_", rows, order, kind="embedding")

        def derivative(gradient: Value) -> list[Value]:
            g.views(rows, "expand")  # IndexCopyBackward0 saves the rows, though it needs only their shape
            return [ops.plain(g, "index_select", gradient, order, kind="embedding")]

        weighted = ops.mul(g, g.record((rows,), (unsorted,), derivative), weights)
    if g.implementation.autocast:  # it sums in fp32, so backward narrows the gradient of every row
        g.run("aten::sum", "reduction", (weighted,), (total := g.like(x, dtype="fp32"),))
        g.record((weighted,), (total,), lambda gradient: [gradient.viewed(weighted.shape)])
    else:
        total = ops.total(g, weighted, x.shape)
    return ops.cast(g, total, x.dtype)
