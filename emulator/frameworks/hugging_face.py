"""Hugging Face's Trainer, TRL's trainers, and Trainer on DeepSpeed."""

from __future__ import annotations

from msgspec.structs import replace

from emulator.frameworks.record import (
    Defaults,
    Framework,
    Layers,
    LayoutLimits,
    Version,
    transformers_release,
)

_NAMES = """
    body=model embed=embed_tokens blocks=layers final_norm=norm rotary=rotary_emb head=lm_head
    attention=self_attn linear_attention=linear_attn mlp=mlp moe=mlp
    attention_norm=input_layernorm mlp_norm=post_attention_layernorm
    q=q_proj k=k_proj v=v_proj o=o_proj gate=gate_proj up=up_proj down=down_proj act=act_fn
    router=gate experts=experts shared=shared_experts
    expert_gate_up=gate_up_proj expert_up=up_proj expert_down=down_proj
"""


def transformers(torch: Version) -> Framework:
    fifth = transformers_release(torch) >= (5, 0)
    return Framework(
        name="transformers",
        launch_tool="trainer",
        # TrainingArguments picks the fused optimizer from torch 2.8. Trainer runs all but the last micro-batch
        # under no_sync, which the published runs of release 4 do not show.
        defaults=Defaults(optimizer="fused-adam" if torch >= (2, 8) else "adam", sync_each_batch=not fifth),
        layers=Layers(names=_NAMES, hub_code=True, dtensor=True),
        strategies=("ddp", "zero2", "fsdp"),
        recomputations=("none", "full"),
        offloads=("none", "all"),
        autocast=True,
        adapters="peft",
        upcasts_quantized=True,
        packs_stacks=not fifth,  # release 5 stacks the experts, and bitsandbytes takes only nn.Linear layers
        loops_experts=not fifth,
        stops_early=fifth,
        trainer=True,
        # Release 4 ran FSDP1 with its checkpoints outside the units, and each attention made the host wait.
        waits_for_gathers=not fifth,
    )


def trl(torch: Version) -> Framework:
    """SFTConfig turns checkpointing on and never holds the logits. It loads fp32 unless `dtype` is given."""
    base = transformers(torch)
    fifth = transformers_release(torch) >= (5, 0)
    return replace(
        base,
        name="trl",
        launch_tool="trl",
        fused_losses=(True,) if fifth else (False, True),
        defaults=replace(base.defaults, recompute="full" if torch >= (2, 8) else "none", fused_loss=fifth),
        layers=replace(base.layers, tiled_loss=fifth),
        limits=LayoutLimits(splits=False),
        searched=False,
        loads_fp32=fifth,
        upcasts_quantized=not fifth,
    )


def deepspeed(torch: Version) -> Framework:
    base = transformers(torch)
    return replace(
        base,
        name="deepspeed",
        defaults=Defaults(strategy="zero2", optimizer=base.defaults.optimizer),
        limits=LayoutLimits(splits=False),
        strategies=("zero2", "zero1", "zero3"),
        offloads=("none", "optimizer", "all"),
        engine="zero",
        searched=False,
        upcasts_quantized=False,
        waits_for_gathers=False,
    )
