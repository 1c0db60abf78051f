"""A decoder's parameters and FLOPs in closed form, as transformers and peft count them."""

from __future__ import annotations

from collections.abc import Iterable

from emulator.common.errors import unknown_name
from emulator.models.decoders.spec import Decoder

TARGETS = ("q", "k", "v", "o", "gate", "up", "down")


def parameters(decoder: Decoder) -> int:
    return _parameters(decoder, decoder.experts)


def active_parameters(decoder: Decoder) -> int:
    """Without the experts that a token is not sent to."""
    return _parameters(decoder, decoder.top_k)


def _parameters(d: Decoder, experts: int) -> int:
    queries, keys = d.heads * d.head_dim, d.kv_heads * d.head_dim
    attention = 2 * d.hidden * (queries + keys) + d.qkv_bias * (queries + 2 * keys) + d.output_bias * d.hidden
    widened = (1 + d.gated) * d.ffn
    mlp = d.hidden * (widened + d.ffn)
    mlp = experts * mlp + d.experts * d.hidden if d.experts else mlp + d.mlp_bias * (widened + d.hidden)
    per_norm = 2 if d.block == "gpt" else 1  # LayerNorm has a bias
    norms = per_norm * ((4 if d.extra_norms else 2) * d.hidden + d.qk_norm * 2 * d.head_dim)
    outside = ((1 if d.tied else 2) * d.vocab + d.positions + per_norm) * d.hidden
    return d.layers * (attention + mlp + norms) + outside


def adapter_parameters(decoder: Decoder, rank: int, targets: str | Iterable[str]) -> int:
    """LoRA's, on `all` or some of `TARGETS`. A fused projection gets one adapter if any part of it is named."""
    d, named = decoder, set(targets.split() if isinstance(targets, str) else targets)
    for each in sorted(named - {"all", *TARGETS}):
        raise unknown_name("LoRA target", each, ("all", *TARGETS))
    everything = "all" in named
    named = set(TARGETS) if everything else named
    queries, keys = d.heads * d.head_dim, d.kv_heads * d.head_dim

    def sides(widths: dict[str, int], fused: bool) -> int:
        """Inputs plus outputs of the named projections that share one input."""
        chosen = [d.hidden + width for name, width in widths.items() if name in named]
        return d.hidden + sum(widths.values()) if fused and chosen else sum(chosen)

    attention = sides({"q": queries, "k": keys, "v": keys}, d.fused_projections) + sides(
        {"o": queries}, False
    )
    widening = {"gate": d.ffn, "up": d.ffn} if d.gated else {"up": d.ffn}
    mlp = sides(widening, d.fused_projections or bool(d.experts))
    # On experts, whose gate and up are one parameter, peft doubles the rank. `all-linear` takes in the router too.
    mlp = mlp * (len(widening) if d.experts else 1) + sides({"down": d.ffn}, False)
    router = (d.hidden + d.experts) * (everything and d.experts > 0)
    return d.layers * rank * (attention + max(d.experts, 1) * mlp + router)


def model_flops_per_token(decoder: Decoder, length: int, frozen: bool) -> float:
    """What MFU counts: neither recomputation nor the saving of a causal mask or a window."""
    attention = 12 * decoder.layers * decoder.heads * decoder.head_dim * length
    return float((4 if frozen else 6) * active_parameters(decoder) + attention)
