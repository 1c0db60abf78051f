"""Qwen. From Qwen3-Next on, three layers of linear attention go with each gated full one."""

from __future__ import annotations

from typing import Any

from emulator.models.decoders.architectures.llama import attention, attentions
from emulator.models.decoders.keys import Fields, Keys, Reader, Tower, encoder_parameters
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.experts import Mixture, Router
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.recurrent import DeltaNet
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.spec import Layer


def _feed_forward(keys: Keys, layer: int, mixture: Mixture) -> Layer:
    step = keys.count("decoder_sparse_step") or 1
    dense = layer in (keys.numbers("mlp_only_layers") or ()) or (layer + 1) % step
    return Mlp(keys.size("intermediate_size")) if dense else mixture


def _attentions(keys: Keys, **changes: Any) -> list[SelfAttention]:
    window = keys.count("sliding_window") * keys.flag("use_sliding_window")
    first = keys.count("max_window_layers")
    return attentions(keys, window, lambda layer: layer >= first, **changes)


def _qwen2(keys: Keys) -> Fields:
    return keys.shape() | {"layers": [(own, Mlp()) for own in _attentions(keys, bias=True)]}


def _qwen3(keys: Keys) -> Fields:
    return keys.shape() | {"layers": [(own, Mlp()) for own in _attentions(keys, qk_norm="tokens")]}


def _qwen3_moe(keys: Keys) -> Fields:
    mixture = Mixture(router=Router(normalised=keys.flag("norm_topk_prob")))
    mixers = enumerate(_attentions(keys, qk_norm="tokens"))
    layers = [(own, _feed_forward(keys, layer, mixture)) for layer, own in mixers]
    return keys.shape("moe_intermediate_size", "num_experts") | {"layers": layers, "names": "router=gate"}


def _mixers(keys: Keys, joined: bool) -> list[Layer]:
    linear = DeltaNet(
        key_heads=keys.size("linear_num_key_heads", "heads"),
        value_heads=keys.size("linear_num_value_heads", "heads"),
        key_dim=keys.size("linear_key_head_dim", "head_dim"),
        value_dim=keys.size("linear_value_head_dim", "head_dim"),
        taps=keys.size("linear_conv_kernel_dim"),
        joined=joined,
    )
    full = attention(keys, qk_norm="tokens", gated=True, rotary=Rotary(share=keys.rotary_share(0.25)))
    period = keys.size("full_attention_interval")
    recurrent = keys.layers_of_type("linear_attention", lambda layer: (layer + 1) % period)
    return [linear if own else full for own in recurrent]


def _dense(keys: Keys) -> Fields:
    return keys.shape() | {"layers": [(mixer, Mlp()) for mixer in _mixers(keys, False)], "norm": "centered"}


def _sparse(keys: Keys, joined: bool = False) -> Fields:
    shared = Mlp(keys.size("shared_expert_intermediate_size"))
    mixture = Mixture(router=Router(normalised=True), shared=shared, shared_gate=True)
    layers = [(own, _feed_forward(keys, layer, mixture)) for layer, own in enumerate(_mixers(keys, joined))]
    fields = {"layers": layers, "norm": "centered", "names": "shared=shared_expert"}
    return keys.shape("moe_intermediate_size", "num_experts") | fields


def _tower(keys: Keys, hidden: int) -> int:
    width, out = keys.size("hidden_size"), keys.size("out_hidden_size")
    patch = keys.size("in_channels") * keys.size("temporal_patch_size") * keys.size("patch_size") ** 2
    merged = width * keys.size("spatial_merge_size") ** 2
    ends = width * (patch + 3 + keys.size("num_position_embeddings")) + (merged + 1) * (merged + out)
    return ends + encoder_parameters(keys.size("depth"), width, keys.size("intermediate_size"))


TYPES: dict[str, Reader] = {
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_next": lambda keys: _sparse(keys, joined=True),
    "qwen3_5_text": _dense,
    "qwen3_5_moe_text": _sparse,
}
TOWERS = {kind: Tower(f"{kind}_text", _tower) for kind in ("qwen3_5", "qwen3_5_moe")}
