"""Qwen3-Next and Qwen3.5, in which three layers of linear attention go with each gated full one."""

from __future__ import annotations

from dataclasses import replace

from emulator.models.decoders.architectures.llama import attention
from emulator.models.decoders.architectures.qwen import feed_forward
from emulator.models.decoders.keys import COMMON, Architecture, Fields, Keys, Tower, encoder_parameters
from emulator.models.decoders.layers.experts import Mixture
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.recurrent import DeltaNet
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.layers.routers import Router
from emulator.models.decoders.spec import Layer


def _mixers(keys: Keys, joined: bool) -> list[Layer]:
    linear = DeltaNet(
        key_heads=keys.size("linear_num_key_heads", "heads"),
        value_heads=keys.size("linear_num_value_heads", "heads"),
        key_dim=keys.size("linear_key_head_dim", "head_dim"),
        value_dim=keys.size("linear_value_head_dim", "head_dim"),
        taps=keys.size("linear_conv_kernel_dim"),
        joined=joined,
    )
    full = replace(
        attention(keys), qk_norm="tokens", gated=True, rotary=Rotary(share=keys.rotary_share(0.25))
    )
    period = keys.size("full_attention_interval")
    return [
        linear if own else full for own in keys.layers_of_type("linear_attention", lambda n: (n + 1) % period)
    ]


def _dense(keys: Keys) -> Fields:
    return keys.shape() | {"layers": [(mixer, Mlp()) for mixer in _mixers(keys, False)], "norm": "centered"}


def _sparse(keys: Keys, joined: bool = False) -> Fields:
    mixture = Mixture(
        router=Router(normalised=True),
        shared=Mlp(keys.size("shared_expert_intermediate_size")),
        shared_gate=True,
    )
    layers = [
        (mixer, feed_forward(keys, layer, mixture)) for layer, mixer in enumerate(_mixers(keys, joined))
    ]
    fields = {"layers": layers, "norm": "centered", "names": "shared=shared_expert"}
    return keys.shape("moe_intermediate_size", "num_experts") | fields


def _tower(keys: Keys, hidden: int) -> int:
    width, out = keys.size("hidden_size"), keys.size("out_hidden_size")
    patch = keys.size("in_channels") * keys.size("temporal_patch_size") * keys.size("patch_size") ** 2
    merged = width * keys.size("spatial_merge_size") ** 2
    ends = width * (patch + 3 + keys.size("num_position_embeddings")) + (merged + 1) * (merged + out)
    return ends + encoder_parameters(keys.size("depth"), width, keys.size("intermediate_size"))


_DENSE = COMMON | {
    **{"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4},
    **{"head_dim": 256, "attention_bias": False, "layer_types": None, "full_attention_interval": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
_SPARSE = _DENSE | {
    **{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256},
    **{"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}
_NEXT = _SPARSE | {
    **{"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48, "num_experts": 512},
    **{"num_experts_per_tok": 10, "decoder_sparse_step": 1, "mlp_only_layers": None},
}
_VISION = {
    **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "in_channels": 3, "patch_size": 16},
    **{
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 3584,
        "num_position_embeddings": 2304,
    },
}
TYPES = {
    "qwen3_next": Architecture(lambda keys: _sparse(keys, joined=True), _NEXT),
    "qwen3_5_text": Architecture(_dense, _DENSE),
    "qwen3_5_moe_text": Architecture(_sparse, _SPARSE),
}
TOWERS = {kind: Tower(f"{kind}_text", _tower, _VISION) for kind in ("qwen3_5", "qwen3_5_moe")}
