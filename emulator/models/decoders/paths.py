"""What each framework calls the parts of a decoder, in the order in which it registers them."""

from __future__ import annotations

from functools import lru_cache

from emulator.trace.schema import Framework

# Each entry is part=name, and names a child of the module around it. A part with an empty name is no module, and
# one that is not listed is its own name. Where `qkv` or `gate_up` has a name, those projections are one matrix.
# Only Megatron has a module for core attention; the others get its name too, for selective recomputation.
_COMMON = (
    "body= embedding= qkv= gate_up= act= rotary= embed_drop= attention_drop= mlp_drop= core=core_attention"
)
_NAMES = {
    "transformers": """
        body=model embed=embed_tokens blocks=layers final_norm=norm rotary=rotary_emb head=lm_head
        attention=self_attn linear_attention=linear_attn mlp=mlp moe=mlp
        attention_norm=input_layernorm mlp_norm=post_attention_layernorm
        q=q_proj k=k_proj v=v_proj o=o_proj gate=gate_proj up=up_proj down=down_proj act=act_fn
        router=gate experts=experts shared=shared_experts
        expert_gate_up=gate_up_proj expert_up=up_proj expert_down=down_proj
    """,
    "torchtitan": """
        embed=tok_embeddings positions=pos_embeddings blocks=layers final_norm=norm head=output
        attention=attention linear_attention=attention mlp=feed_forward moe=moe
        attention_norm=attention_norm mlp_norm=ffn_norm after_attention=post_attention_norm after_mlp=post_ffn_norm
        q_norm=q_norm k_norm=k_norm q=wq k=wk v=wv o=wo gate=w1 down=w2 up=w3
        experts=experts router=router.gate shared=shared_experts
        expert_gate_up= expert_gate=w1 expert_down=w2 expert_up=w3
    """,
    "megatron": """
        embedding=embedding embed=word_embeddings positions=position_embeddings embed_drop=embedding_dropout
        rotary=rotary_pos_emb blocks=decoder.layers final_norm=decoder.final_layernorm head=output_layer
        attention_norm=input_layernorm attention=self_attention linear_attention=mixer
        after_attention=post_self_attn_layernorm mlp_norm=pre_mlp_layernorm mlp=mlp moe=mlp after_mlp=post_mlp_layernorm
        core=core_attention o=linear_proj qkv=linear_qkv q_norm=q_layernorm k_norm=k_layernorm
        gate_up=linear_fc1 up=linear_fc1 down=linear_fc2 router=router experts=experts shared=shared_experts
        expert_gate_up=weight1 expert_up=weight1 expert_down=weight2
    """,
}


@lru_cache(maxsize=64)
def names_of(framework: Framework, own: str) -> dict[str, tuple[str, int]]:
    """By part, its name and its place. `own` holds an architecture's entries for transformers, which come last."""
    entries = f"{_COMMON} {_NAMES[framework]} {own if framework == 'transformers' else ''}".split()
    return {part: (name, place) for place, (part, name) in enumerate(entry.split("=") for entry in entries)}
