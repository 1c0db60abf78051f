"""Qwen2, Qwen3 and Qwen3's mixture of experts."""

from __future__ import annotations

from dataclasses import replace

from emulator.models.decoders.architectures.llama import attention
from emulator.models.decoders.keys import COMMON, Architecture, Fields, Keys
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.experts import Mixture
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.routers import Router
from emulator.models.decoders.spec import Layer


def feed_forward(keys: Keys, layer: int, mixture: Mixture) -> Layer:
    dense = layer in (keys.numbers("mlp_only_layers") or ()) or (layer + 1) % (
        keys.count("decoder_sparse_step") or 1
    )
    return Mlp(keys.size("intermediate_size")) if dense else mixture


def _attentions(keys: Keys) -> list[SelfAttention]:
    window, first = (
        keys.count("sliding_window") * keys.flag("use_sliding_window"),
        keys.count("max_window_layers"),
    )
    windowed = keys.layers_of_type("sliding_attention", lambda layer: layer >= first)
    return [attention(keys, window * own) for own in windowed]


def _qwen2(keys: Keys) -> Fields:
    return keys.shape() | {"layers": [(replace(own, bias=True), Mlp()) for own in _attentions(keys)]}


def _qwen3(keys: Keys) -> Fields:
    return keys.shape() | {"layers": [(replace(own, qk_norm="tokens"), Mlp()) for own in _attentions(keys)]}


def _qwen3_moe(keys: Keys) -> Fields:
    mixture = Mixture(router=Router(normalised=keys.flag("norm_topk_prob")))
    layers = [
        (replace(own, qk_norm="tokens"), feed_forward(keys, layer, mixture))
        for layer, own in enumerate(_attentions(keys))
    ]
    return keys.shape("moe_intermediate_size", "num_experts") | {"layers": layers, "names": "router=gate"}


_QWEN = COMMON | {"vocab_size": 151936, "use_sliding_window": False, "sliding_window": 4096}
_QWEN2 = _QWEN | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_window_layers": 28,
    "layer_types": None,
}
_MIXTURE = _QWEN | {
    **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4},
    **{"attention_bias": False, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
    **{"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": False},
}
TYPES = {
    "qwen2": Architecture(_qwen2, _QWEN2),
    "qwen3": Architecture(_qwen3, _QWEN2 | {"head_dim": 128, "attention_bias": False}),
    "qwen3_moe": Architecture(_qwen3_moe, _MIXTURE, {"num_local_experts": "num_experts"}),
}
