"""Megatron-LM, and its descendants such as NeMo."""

from __future__ import annotations

from emulator.frameworks.record import Defaults, Framework, Layers, LayoutLimits, Version, is_tuned

_NAMES = """
    embedding=embedding embed=word_embeddings positions=position_embeddings embed_drop=embedding_dropout
    rotary=rotary_pos_emb blocks=decoder.layers final_norm=decoder.final_layernorm head=output_layer
    attention_norm=input_layernorm attention=self_attention linear_attention=mixer
    after_attention=post_self_attn_layernorm mlp_norm=pre_mlp_layernorm mlp=mlp moe=mlp after_mlp=post_mlp_layernorm
    core=core_attention o=linear_proj qkv=linear_qkv q_norm=q_layernorm k_norm=k_layernorm
    gate_up=linear_fc1 up=linear_fc1 down=linear_fc2 router=router experts=experts shared=shared_experts
    expert_gate_up=weight1 expert_up=weight1 expert_down=weight2
"""


def megatron(torch: Version) -> Framework:
    """Megatron Core came with torch 2.1. What earlier releases refused is not known."""
    current = torch >= (2, 14)
    return Framework(
        name="megatron",
        launch_tool="megatron",
        defaults=Defaults(
            strategy="zero1",
            optimizer="fused-adam",
            kernels="fused",
            sequence_parallel=True,
            dispatcher="deepep" if is_tuned(torch) else "alltoall",
            fp8_param_gather=is_tuned(torch),
        ),
        layers=Layers(names=_NAMES, transformer_engine=True, parallel_functions=True, vocab_multiple=128),
        limits=LayoutLimits(experts_need_sequence_parallel=current, whole_rounds=current),
        strategies=("ddp", "zero1"),
        fused_losses=(False,),
        engine="gradient-buffer",
        reduces_in_fp32=True,
        compiles="nothing",
        counts_ends=False,
        synchronizes_sends=True,  # p2p_communication.py
        overlaps_looped_sends=torch >= (2, 0),
        scatters_sends=torch < (2, 1),
    )
