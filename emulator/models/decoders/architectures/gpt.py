"""OpenAI's GPT-2 and gpt-oss."""

from __future__ import annotations

from msgspec.structs import replace

from emulator.models.decoders.architectures.llama import attentions
from emulator.models.decoders.keys import Fields, Keys, Reader
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.core import Core
from emulator.models.decoders.layers.experts import Mixture, Router
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.shapes import head_width

_MOST_POSITIONS = 2**24


def _gpt2(keys: Keys) -> Fields:
    """It has LayerNorm, biases, learned positions and dropout."""
    hidden, heads = keys.size("n_embd", "hidden"), keys.size("n_head", "heads")
    core = Core(dropout=keys.positive("attn_pdrop"), wide=False)
    block = SelfAttention(core=core, rotary=None, bias=True, output_bias=True), Mlp(bias=True)
    return {
        "layers": [block] * keys.size("n_layer", "layers"),
        **{"hidden": hidden, "heads": heads, "kv_heads": heads, "head_dim": head_width(hidden, heads)},
        "ffn": keys.optional_size("n_inner") or 4 * hidden,
        "vocab": keys.size("vocab_size", "vocab"),
        "tied": keys.flag("tie_word_embeddings"),
        "positions": max(keys.count("n_positions", _MOST_POSITIONS), 1),
        "norm": "layer",
        "activation": keys.activation("activation_function"),
        "gated": False,
        "residual_dropout": keys.positive("resid_pdrop"),
        "embedding_dropout": keys.positive("embd_pdrop"),
        "names": """body=transformer embed=wte positions=wpe embed_drop=drop blocks=h final_norm=ln_f head=lm_head
            attention_norm=ln_1 attention=attn qkv=c_attn o=c_proj attention_drop=attn.resid_dropout
            mlp_norm=ln_2 mlp=mlp moe=mlp up=c_fc down=c_proj act=act mlp_drop=mlp.dropout""",
    }


def _gpt_oss(keys: Keys) -> Fields:
    """It has attention with sinks, a window in every other layer, and experts with biases."""
    mixture = Mixture(router=Router(scores="chosen", bias=True), bias=True, transposed=True)
    window = keys.count("sliding_window")
    mixers = attentions(keys, window, lambda layer: layer % 2 == 0, rotary=Rotary("halves"))
    return keys.shape(experts="num_local_experts") | {
        "layers": [(replace(own, core=replace(own.core, sinks=True)), mixture) for own in mixers],
        "norm": "wide",
        "activation": "clamped",
        "unfused_since": (0, 0),
        "names": "router=router experts=experts",
    }


TYPES: dict[str, Reader] = {"gpt2": _gpt2, "gpt_oss": _gpt_oss}
