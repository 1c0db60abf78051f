"""The keys of a config.json: those that each model type reads, those that cost nothing, and those refused."""

from __future__ import annotations

import re
from typing import Any

from emulator.models.decoders.spec import Activation

_COMMON: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
}
_MISTRAL = _COMMON | {"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = _COMMON | {"vocab_size": 151936, "use_sliding_window": False, "sliding_window": 4096}
_QWEN2 = _QWEN | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA = _COMMON | {
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _COMMON | {"attention_bias": False, "mlp_bias": False},
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL | {"sliding_window": None, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN2,
    "qwen3": _QWEN2 | {"head_dim": 128, "attention_bias": False},
    "qwen3_moe": {
        **_QWEN,
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
    },
    "gemma": _GEMMA,
    "gemma2": {
        **_GEMMA,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "layer_types": None,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "phi3": {
        **_COMMON,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "sliding_window": None,
        "resid_pdrop": 0.0,
    },
    "gpt2": {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "tie_word_embeddings": True,
    },
}
"""As in the configuration classes of transformers 5."""

GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu_new",
    "relu": "relu",
}

NOT_MODELLED = {
    "kv_lora_rank": "latent attention",
    "n_shared_experts": "shared experts",
    "shared_expert_intermediate_size": "shared experts",
    "first_k_dense_replace": "dense layers among its experts",
    "mlp_only_layers": "dense layers among its experts",
    "num_nextn_predict_layers": "multi-token prediction",
    "add_cross_attention": "cross-attention",
    "is_encoder_decoder": "an encoder",
    "use_bidirectional_attention": "attention without a causal mask",
    "vision_config": "a vision tower",
}
"""Refused when set."""

HARMLESS = re.compile(
    r"_.*|.*_token_id|.*_(eps|epsilon|version)|(rope|summary)_.*|(original_)?max_position_embeddings|"
    r"model_type|architectures|auto_map|quantization_config|(torch_)?dtype|use_cache|cache_implementation|"
    r"initializer_range|pretraining_tp|partial_rotary_factor|query_pre_attn_scalar|router_aux_loss_coef|"
    r"norm_topk_prob|max_window_layers|sliding_window_size|hidden_activation|n_ctx|scale_attn_.*|"
    r"task_specific_params|id2label|label2id|return_dict|unsloth_fixed|is_llama_config|transformers\.js_config"
)
"""Keys that change next to nothing, that a scenario states for itself, or that have a warning of their own."""
