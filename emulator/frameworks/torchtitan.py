"""torchtitan, and the other programs that use FSDP2 and DTensor directly, such as torchtune."""

from __future__ import annotations

from emulator.frameworks.record import Defaults, Framework, Layers, LayoutLimits, Version, is_tuned

_NAMES = """
    embed=tok_embeddings positions=pos_embeddings blocks=layers final_norm=norm head=output
    attention=attention linear_attention=attention mlp=feed_forward moe=moe
    attention_norm=attention_norm mlp_norm=ffn_norm after_attention=post_attention_norm after_mlp=post_ffn_norm
    q_norm=q_norm k_norm=k_norm q=wq k=wk v=wv o=wo gate=w1 down=w2 up=w3
    experts=experts router=router.gate shared=shared_experts
    expert_gate_up= expert_gate=w1 expert_down=w2 expert_up=w3
"""


def torchtitan(torch: Version) -> Framework:
    """Release 0.2.2 goes with torch 2.10. From 0.4, rotations, activations and a chunked loss are compiled."""
    lean = torch >= (2, 14)
    return Framework(
        name="torchtitan",
        launch_tool="torchtitan" if lean else "torchtitan-toml",
        defaults=Defaults(
            optimizer="fused-adam" if torch >= (2, 7) else "adam",
            kernels="fused" if lean else "eager",
            fused_loss=lean,
            sequence_parallel=True,
            dispatcher="deepep" if is_tuned(torch) else "alltoall",
        ),
        layers=Layers(
            names=_NAMES,
            fused_names="qkv=wqkv gate_up=w13" * lean,
            dtensor=not lean,  # release 0.5 divides plain tensors, with spmd_types
            gathers_once=True,
            complex_rotary=True,
            fused_norms=torch >= (2, 9),  # nn.RMSNorm got a CUDA kernel
            dropout=False,
        ),
        limits=LayoutLimits(tied_pipeline=not lean, copies_kv_heads=not lean, ep_below_tp=not lean),
        strategies=("fsdp", "zero2", "ddp"),
        offloads=("none", "all"),
        sequence_parallels=(True, False) if lean else (True,),
        tp_overlaps=(False,) if lean else (False, True),
        zero_bubble=True,
        reduces_in_fp32=torch >= (2, 4),  # FSDP1, which came before, reduced in the type that it gathered
        adapters="torchao",
        stops_early=torch < (2, 9),
        selects_operators=True,
        compiles="blocks",
        prefers_cudnn_on_blackwell=True,
        more_units=("tok_embeddings", "output") if torch >= (2, 5) else (),
        sums_copies_once=lean,
    )
