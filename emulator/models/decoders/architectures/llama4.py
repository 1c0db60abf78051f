"""Llama 4: attention in chunks, with every fourth layer full and without positions, and a shared expert."""

from __future__ import annotations

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.models.decoders.architectures.llama import attention
from emulator.models.decoders.keys import Fields, Keys, Reader, Tower, encoder_parameters
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.experts import Mixture, Router
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.rotary import Rotary


def _llama4(keys: Keys) -> Fields:
    period, step = keys.size("no_rope_layer_interval"), keys.size("interleave_moe_layer_step")
    turned = keys.numbers("no_rope_layers") or [(layer + 1) % period for layer in keys.layers]
    if len(turned) < len(keys.layers):
        raise InputError(f"no_rope_layers must have an entry for each of the {len(keys.layers)} layers.")
    chunked = keys.layers_of_type("chunked_attention", turned.__getitem__)
    sparse = keys.numbers("moe_layers")
    sparse = list(keys.layers[step - 1 :: step]) if sparse is None else sparse
    shared, dense = Mlp(keys.size("intermediate_size")), Mlp(keys.size("intermediate_size_mlp"))
    mixture = Mixture(router=Router(scores="chosen"), shared=shared, transposed=True, dense=True)

    def mixer(layer: int) -> SelfAttention:
        own = attention(keys, keys.count("attention_chunk_size") * chunked[layer])
        return replace(
            own,
            core=replace(own.core, chunked=True, wide=False),
            rotary=Rotary("complex") if turned[layer] else None,
            qk_norm="plain" if turned[layer] and keys.flag("use_qk_norm") else "",
        )

    return keys.shape(experts="num_local_experts") | {
        "layers": [(mixer(layer), mixture if layer in sparse else dense) for layer in keys.layers],
        "names": "mlp=feed_forward moe=feed_forward router=router shared=shared_expert act=activation_fn",
    }


def _tower(keys: Keys, hidden: int) -> int:
    width, ffn, patch = keys.size("hidden_size"), keys.size("intermediate_size"), keys.size("patch_size")
    ends = width * (keys.size("num_channels") * patch**2 + (keys.size("image_size") // patch) ** 2 + 6)
    adapter = ffn * keys.size("projector_input_dim") + keys.size("projector_output_dim") ** 2
    projector = keys.size("vision_output_dim") * hidden
    return ends + adapter + projector + encoder_parameters(keys.size("num_hidden_layers"), width, ffn)


TYPES: dict[str, Reader] = {"llama4_text": _llama4}
TOWERS = {"llama4": Tower("llama4_text", _tower, "body=language_model.model head=language_model.lm_head")}
