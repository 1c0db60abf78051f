"""Llama, and the types that differ little from it: Mistral, Mixtral and Phi-3."""

from __future__ import annotations

from dataclasses import replace

from emulator.models.decoders.keys import COMMON, Architecture, Fields, Keys
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.core import Core
from emulator.models.decoders.layers.experts import Mixture
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.layers.routers import Router


def attention(keys: Keys, window: int = 0) -> SelfAttention:
    """Llama's, which other architectures start from."""
    core = Core(
        window, cap=keys.positive("attn_logit_softcapping"), dropout=keys.positive("attention_dropout")
    )
    return SelfAttention(
        core=core, rotary=Rotary(), bias=keys.flag("attention_bias"), output_bias=keys.flag("attention_bias")
    )


def _llama(keys: Keys) -> Fields:
    block = attention(keys, keys.count("sliding_window")), Mlp(bias=keys.flag("mlp_bias"))
    return keys.shape() | {"layers": [block for _ in keys.layers]}


def _mixtral(keys: Keys) -> Fields:
    block = (
        attention(keys, keys.count("sliding_window")),
        Mixture(router=Router(normalised=True, wide_weights=True)),
    )
    return keys.shape(experts="num_local_experts") | {"layers": [block for _ in keys.layers]}


def _phi3(keys: Keys) -> Fields:
    rotary = Rotary(share=keys.rotary_share(1.0))
    block = replace(attention(keys, keys.count("sliding_window")), rotary=rotary), Mlp()
    return keys.shape() | {
        "layers": [block for _ in keys.layers],
        "residual_dropout": keys.positive("resid_pdrop"),
        "names": """o=o_proj qkv=qkv_proj gate_up=gate_up_proj down=down_proj act=activation_fn
            attention_drop=resid_attn_dropout mlp_drop=resid_mlp_dropout""",
    }


_MISTRAL = COMMON | {"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096}
_MIXTRAL = _MISTRAL | {"sliding_window": None, "num_local_experts": 8, "num_experts_per_tok": 2}
_PHI3 = COMMON | {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192}
TYPES = {
    "llama": Architecture(_llama, COMMON | {"attention_bias": False, "mlp_bias": False}),
    "mistral": Architecture(_llama, _MISTRAL),
    "mixtral": Architecture(_mixtral, _MIXTRAL, {"num_experts": "num_local_experts"}),
    "phi3": Architecture(_phi3, _PHI3 | {"sliding_window": None, "resid_pdrop": 0.0}),
}
