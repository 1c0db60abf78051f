"""Gemma. The second adds windows, caps and more norms, and the third normalises queries and keys."""

from __future__ import annotations

from typing import Any

from emulator.models.decoders.architectures.llama import attention, attentions
from emulator.models.decoders.keys import Fields, Keys, Reader, Tower, encoder_parameters
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.mlp import Mlp


def _gemma(keys: Keys, activation: str = "hidden_act") -> Fields:
    layers = [(attention(keys), Mlp())] * len(keys.layers)
    return keys.shape(activation=activation) | {
        "layers": layers,
        "norm": "centered",
        "scaled_embedding": True,
    }


def _windowed(keys: Keys, period: int, **changes: Any) -> list[SelfAttention]:
    return attentions(keys, keys.count("sliding_window"), lambda layer: (layer + 1) % period, **changes)


def _gemma2(keys: Keys) -> Fields:
    return _gemma(keys, "hidden_activation") | {
        "layers": [(own, Mlp()) for own in _windowed(keys, 2)],
        "extra_norms": True,
        "logit_cap": keys.positive("final_logit_softcapping"),
        "unfused_since": (5, 27),
        "names": """after_attention=post_attention_layernorm mlp_norm=pre_feedforward_layernorm
            after_mlp=post_feedforward_layernorm""",
    }


def _gemma3(keys: Keys) -> Fields:
    """Its attention takes no cap, whatever the config says."""
    second = _gemma2(keys)
    keys.values["attn_logit_softcapping"] = None
    layers = [(own, Mlp()) for own in _windowed(keys, keys.size("sliding_window_pattern"), qk_norm="heads")]
    return second | {"layers": layers, "unfused_since": None}


def _siglip(keys: Keys, hidden: int) -> int:
    width, ffn, patch = keys.size("hidden_size"), keys.size("intermediate_size"), keys.size("patch_size")
    patches = (keys.size("image_size") // patch) ** 2
    ends = width * (keys.size("num_channels") * patch**2 + patches + 4 + hidden)
    pooling = encoder_parameters(1, width, ffn) - width if keys.flag("vision_use_head") else 0
    return ends + pooling + encoder_parameters(keys.size("num_hidden_layers"), width, ffn)


TYPES: dict[str, Reader] = {"gemma": _gemma, "gemma2": _gemma2, "gemma3_text": _gemma3}
TOWERS = {"gemma3": Tower("gemma3_text", _siglip)}
