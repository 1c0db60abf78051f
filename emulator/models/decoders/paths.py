"""What each framework calls the parts of a decoder, in the order in which it registers them."""

from __future__ import annotations

from emulator.models.decoders.spec import Decoder
from emulator.trace.schema import Framework

# Each entry is part=path. A path that starts with a dot lies inside the block. Parts that start with `expert_` are
# parameters, not modules. Only Megatron has a module for core attention; the others get its path too, for
# selective recomputation.
_LLAMA = """
    body=model embed=model.embed_tokens block=model.layers.0
    attention=.self_attn {projections} q_norm=.self_attn.q_norm k_norm=.self_attn.k_norm
    core=.self_attn.core_attention
    mlp=.mlp {widening} down=.mlp.down_proj act=.mlp.{activation} moe=.mlp {mixture}
    attention_norm=.input_layernorm {norms} attention_drop=.resid_attn_dropout mlp_drop=.resid_mlp_dropout
    final_norm=model.norm rotary=model.rotary_emb head=lm_head
"""
_EXPERTS = """
    experts=.mlp.experts expert_gate_up=.mlp.experts.gate_up_proj expert_up=.mlp.experts.up_proj
    expert_down=.mlp.experts.down_proj
"""
_GPT2 = f"""
    body=transformer embed=transformer.wte positions=transformer.wpe embed_drop=transformer.drop
    block=transformer.h.0 attention_norm=.ln_1
    attention=.attn qkv=.attn.c_attn o=.attn.c_proj core=.attn.core_attention attention_drop=.attn.resid_dropout
    mlp_norm=.ln_2 mlp=.mlp up=.mlp.c_fc down=.mlp.c_proj act=.mlp.act moe=.mlp router=.mlp.gate {_EXPERTS}
    mlp_drop=.mlp.dropout final_norm=transformer.ln_f head=lm_head
"""
_TORCHTITAN = """
    embed=tok_embeddings positions=pos_embeddings block=layers.0
    attention=.attention q_norm=.attention.q_norm k_norm=.attention.k_norm
    q=.attention.wq k=.attention.wk v=.attention.wv o=.attention.wo core=.attention.core_attention
    mlp=.feed_forward gate=.feed_forward.w1 down=.feed_forward.w2 up=.feed_forward.w3
    moe=.moe experts=.moe.experts expert_gate=.moe.experts.w1 expert_down=.moe.experts.w2 expert_up=.moe.experts.w3
    router=.moe.router.gate attention_norm=.attention_norm mlp_norm=.ffn_norm
    after_attention=.post_attention_norm after_mlp=.post_ffn_norm final_norm=norm head=output
"""
_MEGATRON = """
    embedding=embedding embed=embedding.word_embeddings positions=embedding.position_embeddings
    embed_drop=embedding.embedding_dropout rotary=rotary_pos_emb body=decoder block=decoder.layers.0
    attention_norm=.input_layernorm attention=.self_attention core=.self_attention.core_attention
    o=.self_attention.linear_proj qkv=.self_attention.linear_qkv
    q_norm=.self_attention.q_layernorm k_norm=.self_attention.k_layernorm
    after_attention=.post_self_attn_layernorm mlp_norm=.pre_mlp_layernorm
    mlp=.mlp gate_up=.mlp.linear_fc1 up=.mlp.linear_fc1 down=.mlp.linear_fc2
    moe=.mlp router=.mlp.router experts=.mlp.experts
    expert_gate_up=.mlp.experts.weight1 expert_up=.mlp.experts.weight1 expert_down=.mlp.experts.weight2
    after_mlp=.post_mlp_layernorm final_norm=decoder.final_layernorm head=output_layer
"""


def paths_of(decoder: Decoder, framework: Framework) -> dict[str, str]:
    """By part, for a model of one block. Where there is a `qkv` or a `gate_up`, those projections are fused."""
    text = {"torchtitan": _TORCHTITAN, "megatron": _MEGATRON}.get(framework) or _transformers(decoder)
    paths = dict(each.split("=") for each in text.split())
    return {part: paths["block"] + path if path.startswith(".") else path for part, path in paths.items()}


def _transformers(decoder: Decoder) -> str:
    if decoder.block == "gpt":
        return _GPT2
    projections = " ".join(f"{each}=.self_attn.{each}_proj" for each in "qkvo")
    widening = "gate=.mlp.gate_proj up=.mlp.up_proj"
    if decoder.fused_projections:
        projections, widening = "o=.self_attn.o_proj qkv=.self_attn.qkv_proj", "gate_up=.mlp.gate_up_proj"
    norms = "mlp_norm=.post_attention_layernorm"
    if decoder.extra_norms:
        norms = "after_attention=.post_attention_layernorm mlp_norm=.pre_feedforward_layernorm"
        norms += " after_mlp=.post_feedforward_layernorm"
    router = "router=.mlp.gate"
    mixture = f"{_EXPERTS} {router}" if decoder.model_type == "qwen3_moe" else f"{router} {_EXPERTS}"
    activation = "activation_fn" if decoder.fused_projections else "act_fn"
    return _LLAMA.format(
        projections=projections, widening=widening, mixture=mixture, norms=norms, activation=activation
    )
