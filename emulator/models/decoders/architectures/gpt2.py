"""GPT-2: LayerNorm, biases, learned positions and dropout."""

from __future__ import annotations

from emulator.models.decoders.keys import Architecture, Fields, Keys
from emulator.models.decoders.layers.attention import SelfAttention
from emulator.models.decoders.layers.core import Core
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.shapes import head_width

_MOST_POSITIONS = 2**24


def _gpt2(keys: Keys) -> Fields:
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


_DEFAULTS = {
    **{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None},
    **{"activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1},
    "tie_word_embeddings": True,
}
_ALIASES = {
    **{"hidden_size": "n_embd", "max_position_embeddings": "n_positions"},
    **{"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
}
TYPES = {"gpt2": Architecture(_gpt2, _DEFAULTS, _ALIASES)}
