"""DeepSeek V2 and V3, and Kimi K2. GLM-4's mixture has their experts, with Llama's attention."""

from __future__ import annotations

from dataclasses import replace

from emulator.models.decoders.architectures.llama import attention
from emulator.models.decoders.keys import COMMON, Architecture, Fields, Keys
from emulator.models.decoders.layers.attention import LatentAttention
from emulator.models.decoders.layers.experts import Mixture
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.layers.routers import Router
from emulator.models.decoders.spec import Layer


def sigmoid_router(keys: Keys) -> Router:
    return Router(
        scores="sigmoid", normalised=keys.flag("norm_topk_prob"), wide_product=True, wide_weights=True
    )


def _with_experts(keys: Keys, mixer: Layer, router: Router) -> Fields:
    """The first layers are dense. The others have shared experts, which are one MLP."""
    shared = keys.size("moe_intermediate_size") * keys.count("n_shared_experts", 2**8)
    mixture = Mixture(router=router, shared=Mlp(shared, keys.flag("mlp_bias")) if shared else None)
    dense, leading = (
        Mlp(keys.size("intermediate_size"), keys.flag("mlp_bias")),
        keys.count("first_k_dense_replace"),
    )
    groups = keys.count("n_group") or 1
    return keys.shape("moe_intermediate_size", "n_routed_experts") | {
        "layers": [(mixer, dense if layer < leading else mixture) for layer in keys.layers],
        "expert_groups": (min(keys.count("topk_group") or groups, groups), groups),
        "names": "router=gate shared=shared_experts",
    }


def _deepseek(keys: Keys, rotary: Rotary, router: Router) -> Fields:
    latent = LatentAttention(
        core=attention(keys).core,
        rotary=rotary,
        query_rank=keys.optional_size("q_lora_rank"),
        key_rank=keys.size("kv_lora_rank"),
        rotated=keys.size("qk_rope_head_dim", "head_dim"),
        value_dim=keys.size("v_head_dim", "head_dim"),
        bias=keys.flag("attention_bias"),
    )
    keys.values["head_dim"] = keys.size("qk_nope_head_dim", "head_dim") + latent.rotated
    keys.values["num_key_value_heads"] = None
    return _with_experts(keys, latent, router)


def _v2(keys: Keys) -> Fields:
    return _deepseek(keys, Rotary("complex"), Router(wide_product=True, wide_weights=True))


def _v3(keys: Keys) -> Fields:
    return _deepseek(keys, Rotary("pairs" if keys.flag("rope_interleave") else "whole"), sigmoid_router(keys))


def _glm(keys: Keys) -> Fields:
    rotary, normalised = Rotary(share=keys.rotary_share(0.5)), keys.flag("use_qk_norm")
    mixer = replace(attention(keys), rotary=rotary, output_bias=False, qk_norm="tokens" if normalised else "")
    keys.values["head_dim"] = keys.values["head_dim"] or keys.size("hidden_size") // keys.size(
        "num_attention_heads"
    )
    return _with_experts(keys, mixer, sigmoid_router(keys))


_LATENT = COMMON | {
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"v_head_dim": 128, "attention_bias": False},
}
_V2 = _LATENT | {
    **{"vocab_size": 102400, "first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2},
    **{"num_experts_per_tok": None, "moe_intermediate_size": 1407, "mlp_bias": False},
}
_V3 = _LATENT | {
    **{"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61},
    **{
        "num_attention_heads": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
    },
    **{
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "norm_topk_prob": True,
        "rope_interleave": True,
        "n_group": 8,
        "topk_group": 4,
    },
}
_GLM = COMMON | {
    **{"vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46, "num_attention_heads": 96},
    **{"num_key_value_heads": 8, "attention_bias": False, "use_qk_norm": False, "first_k_dense_replace": 1},
    **{
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
    },
    "norm_topk_prob": True,
}
_ALIASES = dict.fromkeys(("num_experts", "num_local_experts"), "n_routed_experts")
TYPES = {
    "deepseek_v2": Architecture(_v2, _V2, _ALIASES),
    "deepseek_v3": Architecture(_v3, _V3, _ALIASES),
    "kimi_k2": Architecture(_v3, _V3, _ALIASES),
    "glm4_moe": Architecture(_glm, _GLM, _ALIASES),
}
