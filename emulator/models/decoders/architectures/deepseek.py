"""DeepSeek V2 and V3, and Kimi K2. GLM-4's mixture has their experts, with Llama's attention."""

from __future__ import annotations

from emulator.models.decoders.architectures.llama import attention
from emulator.models.decoders.keys import Fields, Keys, Reader
from emulator.models.decoders.layers.attention import LatentAttention
from emulator.models.decoders.layers.experts import Mixture, Router
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.spec import Layer


def sigmoid_router(keys: Keys) -> Router:
    normalised = keys.flag("norm_topk_prob")
    return Router(scores="sigmoid", normalised=normalised, wide_product=True, wide_weights=True)


def _with_experts(keys: Keys, mixer: Layer, router: Router) -> Fields:
    """The first layers are dense. The others have shared experts, which are one MLP."""
    shared = keys.size("moe_intermediate_size") * keys.count("n_shared_experts", 2**8)
    mixture = Mixture(router=router, shared=Mlp(shared, keys.flag("mlp_bias")) if shared else None)
    dense = Mlp(keys.size("intermediate_size"), keys.flag("mlp_bias"))
    leading, groups = keys.count("first_k_dense_replace"), keys.count("n_group") or 1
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
    mixer = attention(keys, rotary=rotary, output_bias=False, qk_norm="tokens" if normalised else "")
    if not keys.values["head_dim"]:
        keys.values["head_dim"] = keys.size("hidden_size") // keys.size("num_attention_heads")
    return _with_experts(keys, mixer, sigmoid_router(keys))


TYPES: dict[str, Reader] = {"deepseek_v2": _v2, "deepseek_v3": _v3, "kimi_k2": _v3, "glm4_moe": _glm}
