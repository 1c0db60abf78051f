"""Nemotron-H, each of whose blocks is one layer: Mamba-2, attention without positions, an MLP or experts."""

from __future__ import annotations

from emulator.common.errors import InputError
from emulator.models.decoders.architectures.deepseek import sigmoid_router
from emulator.models.decoders.architectures.llama import attention
from emulator.models.decoders.keys import Fields, Keys, Reader
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.experts import Mixture
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.recurrent import Mamba
from emulator.models.decoders.shapes import check_size
from emulator.models.decoders.spec import Layer

_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


def _pattern(keys: Keys) -> str:
    listed, pattern = keys.values["layers_block_type"], keys.values["hybrid_override_pattern"]
    if isinstance(listed, list):
        pattern = "".join(_LETTERS.get(str(kind), "?") for kind in listed)
    if not isinstance(pattern, str) or set(pattern) - set(_LETTERS.values()):
        raise InputError(
            f"layers_block_type must list {', '.join(_LETTERS)}, or hybrid_override_pattern hold M, *, - and E."
        )
    check_size("layers", len(pattern), "the number of layers")
    return pattern


def _nemotron(keys: Keys) -> Fields:
    pattern, bias = _pattern(keys), keys.flag("mlp_bias")
    layers: dict[str, Layer] = {
        "M": Mamba(
            heads=keys.size("mamba_num_heads", "heads"),
            head_dim=keys.size("mamba_head_dim", "head_dim"),
            groups=keys.size("n_groups", "heads"),
            state=keys.size("ssm_state_size"),
            taps=keys.size("conv_kernel"),
            chunk=keys.size("chunk_size"),
            bias=keys.flag("use_bias"),
            conv_bias=keys.flag("use_conv_bias"),
        ),
        "*": SelfAttention(core=attention(keys).core, rotary=None),
        "-": Mlp(keys.size("intermediate_size") if "E" in pattern else 0, bias),
        "E": Mixture(
            router=sigmoid_router(keys),
            shared=Mlp(keys.size("moe_shared_expert_intermediate_size"), bias),
            latent=keys.optional_size("moe_latent_size"),
        ),
    }
    sizes = ("moe_intermediate_size", "n_routed_experts") if "E" in pattern else ("intermediate_size", "")
    return keys.shape(*sizes, "mlp_hidden_act") | {
        "layers": [(layers[letter],) for letter in pattern],
        "norm": "wide",
        "gated": False,
        "names": """embed=embeddings blocks=layers final_norm=norm_f attention_norm=norm mlp_norm=norm
            attention=mixer linear_attention=mixer mlp=mixer moe=mixer router=gate shared=shared_experts""",
    }


TYPES: dict[str, Reader] = {"nemotron_h": _nemotron}
