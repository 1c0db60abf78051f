"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from __future__ import annotations

from dataclasses import replace

from emulator.models.decoders.architectures.llama import attention
from emulator.models.decoders.keys import COMMON, Architecture, Fields, Keys
from emulator.models.decoders.layers.experts import Mixture
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.layers.routers import Router


def _gpt_oss(keys: Keys) -> Fields:
    mixture = Mixture(router=Router(scores="chosen", bias=True), bias=True, transposed=True)
    windowed = keys.layers_of_type("sliding_attention", lambda layer: layer % 2 == 0)
    attentions = [attention(keys, keys.count("sliding_window") * own) for own in windowed]
    return keys.shape(experts="num_local_experts") | {
        "layers": [
            (replace(own, core=replace(own.core, sinks=True), rotary=Rotary("halves")), mixture)
            for own in attentions
        ],
        "norm": "wide",
        "activation": "clamped",
        "unfused_since": (0, 0),
        "names": "router=router experts=experts",
    }


_DEFAULTS = COMMON | {
    **{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True},
    **{"sliding_window": 128, "layer_types": None, "num_local_experts": 128, "num_experts_per_tok": 4},
}
TYPES = {"gpt_oss": Architecture(_gpt_oss, _DEFAULTS, {"num_experts": "num_local_experts"})}
