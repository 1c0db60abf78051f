"""Routers, which choose each token's experts and weigh them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.graph.products import Linear
from emulator.models.decoders.writer import Writer

_GROUP_CHOICE = (
    "add",
    "topk",
    "sum",
    "topk",
    "zeros_like",
    "scatter_",
    "clone",
    "bitwise_not",
    "masked_fill",
)
"""The kernels by which DeepSeek's router picks groups of experts first. None has a gradient."""


@dataclass(frozen=True, kw_only=True)
class Router:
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
        d = g.decoder
        with g.part("router", "Router"):
            weight = g.parameter("weight", (d.experts, d.hidden))
            bias = g.parameter("bias", (d.experts,)) if self.bias else None
            if self.wide_product and g.code.hub_code:
                x, weight = ops.cast(g, x, "fp32"), ops.cast(g, weight, "fp32")
            scores = Linear(g, weight, d.experts, bias)(x)
            if self.scores == "softmax":
                scores = ops.softmax(g, ops.cast(g, scores, "fp32"))
            elif self.scores == "sigmoid":
                narrow = g.implementation.autocast  # it makes the product in 16 bits after all
                scores = ops.function(g, "sigmoid", ops.cast(g, scores, g.dtype) if narrow else scores)
                for name in () if g.fused else _GROUP_CHOICE:
                    ops.plain(g, name, scores)
            shape = x.widened(d.top_k)
            best, chosen = g.like(scores, shape), g.like(scores, shape, "int64")
            ops.kernel(g, "aten::topk", "reduction", (scores,), (best, chosen), (chosen,))
            if self.scores == "chosen":
                best = ops.softmax(g, best)
            if self.normalised:
                best = ops.divide(g, best, ops.mean(g, best))
            return best if self.wide_weights else ops.cast(g, best, g.dtype), chosen
