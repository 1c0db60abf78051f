"""Llama, and the types that differ little from it: Mistral, Mixtral and Phi-3."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from emulator.models.decoders.keys import Fields, Keys, Reader
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.core import Core
from emulator.models.decoders.layers.experts import Mixture, Router
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.rotary import Rotary


def attention(keys: Keys, window: int = 0, **changes: Any) -> SelfAttention:
    """Llama's, which other architectures start from."""
    cap, dropout = keys.positive("attn_logit_softcapping"), keys.positive("attention_dropout")
    core = Core(window, cap=cap, dropout=dropout)
    bias = keys.flag("attention_bias")
    return replace(SelfAttention(core=core, rotary=Rotary(), bias=bias, output_bias=bias), **changes)


def attentions(
    keys: Keys, window: int, is_windowed: Callable[[int], object], **changes: Any
) -> list[SelfAttention]:
    """One for each layer. `is_windowed` says which have the window, unless `layer_types` does."""
    full, windowed = attention(keys, **changes), attention(keys, window, **changes)
    return [windowed if own else full for own in keys.layers_of_type("sliding_attention", is_windowed)]


def _llama(keys: Keys) -> Fields:
    block = attention(keys, keys.count("sliding_window")), Mlp(bias=keys.flag("mlp_bias"))
    return keys.shape() | {"layers": [block] * len(keys.layers)}


def _mixtral(keys: Keys) -> Fields:
    mixture = Mixture(router=Router(normalised=True, wide_weights=True))
    block = attention(keys, keys.count("sliding_window")), mixture
    return keys.shape(experts="num_local_experts") | {"layers": [block] * len(keys.layers)}


def _phi3(keys: Keys) -> Fields:
    rotary = Rotary(share=keys.rotary_share(1.0))
    block = attention(keys, keys.count("sliding_window"), rotary=rotary), Mlp()
    return keys.shape() | {
        "layers": [block] * len(keys.layers),
        "residual_dropout": keys.positive("resid_pdrop"),
        "names": """o=o_proj qkv=qkv_proj gate_up=gate_up_proj down=down_proj act=activation_fn
            attention_drop=resid_attn_dropout mlp_drop=resid_mlp_dropout""",
    }


TYPES: dict[str, Reader] = {"llama": _llama, "mistral": _llama, "mixtral": _mixtral, "phi3": _phi3}
