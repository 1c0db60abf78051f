"""What other tools call the things that we model, and the things that we do not."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

SPELLINGS = {
    # Ours, as `field` or `field=value`: theirs. Where a term has several entries, the first that exists wins.
    "tuning=qlora": "qlora nf4 4bit bnb-4bit load-in-4bit bitsandbytes quantization quantization-bit",
    "tuning=lora": "lora peft use-peft use-lora adapters",
    "tuning": "finetuning finetuning-type fine-tuning peft-method",
    "lora_rank": "lora-r lora-dim",
    "lora_targets": "target-modules lora-target lora-target-modules lora-attn-modules",
    "recompute=full": "gradient-checkpointing activation-checkpointing checkpoint-activations recompute",
    "method=checkpointing": "gradient-checkpointing activation-checkpointing checkpoint-activations recompute",
    "recompute=selective": "selective-checkpointing recompute-activations",
    "recompute": "recompute-granularity recomputation",
    "tp": "tp tp-size tp-degree tensor-parallel tensor-parallelism tensor-parallel-size tensor-parallel-degree "
    "tensor-model-parallel-size",
    "pp": "pp pp-size pp-degree pipeline pipeline-parallel pipeline-parallelism pipeline-parallel-size "
    "pipeline-parallel-degree pipeline-model-parallel-size pipeline-stages",
    "cp": "cp cp-size context-parallel context-parallel-size context-parallel-degree ring-attention",
    "ep": "ep ep-size expert-parallel expert-parallel-size expert-parallel-degree expert-model-parallel-size",
    "virtual_stages": "vpp virtual-pipeline-model-parallel-size",
    "pp_schedule": "pipeline-schedule pipeline-parallel-schedule gpipe 1f1b",
    "tp_overlap": "tp-comm-overlap async-tp",
    "framework=megatron": "megatron megatron-lm nemo",
    "framework=torchtitan": "torchtitan torchtune",
    "framework=transformers": "hf huggingface accelerate trainer trl",
    "layers": "num-layers n-layer n-layers num-hidden-layers depth",
    "hidden": "hidden-size hidden-dim d-model n-embd dim",
    "heads": "num-heads n-head n-heads num-attention-heads",
    "kv_heads": "num-key-value-heads n-kv-heads num-query-groups",
    "head_dim": "kv-channels",
    "ffn": "intermediate-size ffn-hidden-size ffn-dim d-ff",
    "vocab": "vocab-size vocabulary",
    "tied": "tie-word-embeddings tie-embeddings",
    "experts": "moe num-experts num-local-experts",
    "top_k": "num-experts-per-tok moe-router-topk",
    "attention=flash": "flash flash-attn flash-attention flash-attention-2 use-flash-attn sdpa fa2",
    "attention=unfused": "eager",
    "attention": "attn attn-implementation",
    "kernels=fused": "liger use-liger-kernel",
    "fused_loss=yes": "fused-cross-entropy chunked-loss",
    "compile=yes": "compile torch-compile torch.compile inductor max-autotune",
    "compile=cuda-graphs": "cuda-graph cuda-graphs reduce-overhead",
    "offload=optimizer": "offload cpu-offload zero-offload offload-optimizer cpu-adam",
    "offload=all": "offload-param offload-params",
    "tokens": "train-tokens total-tokens token-budget",
    "input=seq:2048": "seq seq-len seq-length sequence-length max-length max-seq-len max-seq-length "
    "context-length block-size cutoff-len",
    "input=3x224x224": "image-size img-size resolution input-size input-shape",
    "model": "arch architecture model-name-or-path config",
    "params": "parameters model-size",
    "precision": "dtype torch-dtype",
    "precision=amp": "amp autocast mixed 16-mixed fp16-mixed",
    "precision=bf16-mixed": "amp-bf16 bf16-amp bf16-autocast mixed-bf16",
    "precision=bf16": "bf16 bf16-true",
    "precision=fp16": "fp16 16-true",
    "precision=tf32": "tf32 allow-tf32",
    "precision=fp32": "fp32 32-true float single",
    "precision=fp64": "64-true double",
    "precision=fp8": "fp8 float8 e4m3 float8-e4m3fn transformer-engine",
    "layout=channels-last": "channels-last",
    "layout": "memory-format",
    "batch_per_gpu": "micro-batch micro-batch-size mbs local-batch-size per-device-train-batch-size "
    "per-device-batch-size train-micro-batch-size-per-gpu batch-size-per-gpu",
    "global_batch": "gbs global-batch-size total-batch-size effective-batch-size",
    "accumulation": "gradient-accumulation gradient-accumulation-steps grad-accum accumulate-grad-batches "
    "accumulation-steps num-microbatches",
    "strategy=ddp": "ddp horovod zero0",
    "strategy=fsdp": "fsdp fsdp2 full-shard fully-shard deepspeed-stage-3",
    "strategy=zero2": "zero2 shard-grad-op deepspeed-stage-2",
    "strategy=zero1": "zero1 zero-redundancy-optimizer use-distributed-optimizer deepspeed-stage-1",
    "strategy": "deepspeed zero zero-stage sharding-strategy",
    "sharding=hybrid": "hsdp hybrid-shard",
    "optimizer": "optim opt",
    "optimizer=adam": "adamw-torch",
    "optimizer=fused-adam": "fused-adamw adamw-fused adamw-torch-fused",
    "optimizer=adam-8bit": "adamw-8bit adamw-bnb-8bit paged-adamw-8bit 8bit-adam",
    "optimizer=sgd": "nesterov sgd-momentum",
    "input_on=pinned": "pin-memory",
    "bucket_mb": "bucket-cap-mb bucket-size",
    "bucket_view": "gradient-as-bucket-view",
    "find_unused": "find-unused-parameters",
    "samples": "dataset-size train-samples",
    "epochs": "num-train-epochs",
    "workers": "num-workers dataloader-num-workers",
    "gpu": "device accelerator card gpu-type gpu-model",
    "gpus": "world-size devices num-gpus ngpus n-gpu num-processes gpu-count",
    "gpus_per_node": "nproc-per-node",
    "nodes": "nnodes num-machines hosts",
    "link": "interconnect",
    "network=ib-8x200g": "ib infiniband",
    "network=eth-25g": "eth ethernet",
    "network=roce-100g": "roce",
    "network=efa-4x100g": "efa",
    "link=xgmi": "infinity-fabric",
    "backend=nccl": "rccl",
}

NOT_MODELLED = {
    # What to say: the terms that it answers.
    "Training in integer or 4-bit arithmetic is not modelled. For frozen 4-bit weights, use --tuning qlora.": "int8 "
    "int4 fp4 mxfp4 nvfp4 8bit load-in-8bit gptq awq",
    "That optimizer is not modelled. Take the one with as much state: sgd keeps one value a weight, and adam "
    "two.": "adafactor adagrad adadelta rmsprop lion lars muon shampoo sophia galore",
    "Only training is modelled, not inference.": "inference serving generate kv-cache vllm",
    "Offloading to disk is not modelled.": "nvme nvme-offload zero-infinity",
    "That kind of adapter is not modelled.": "dora ia3 prefix-tuning prompt-tuning",
    "TPUs and their like are not modelled.": "tpu xla trainium",
    "That setting has next to no effect on a step's time, so it is not modelled. Leave it out.": "lr "
    "learning-rate weight-decay momentum seed warmup-steps warmup-ratio lr-scheduler lora-alpha",
}

FILLERS = frozenset(
    ("num", "number", "of", "n", "max", "use", "enable", "size", "name", "count", "file", "path")
)
"""Words that add nothing to a name: `num_epochs` means `epochs`."""

_PCIE = re.compile(r"pci(?:e|express)(?:gen)?(\d)(?:\.0)?(?:[x×](\d\d?))?(nop2p)?")


def _key(term: str) -> str:
    return re.sub(r"[\s_\-]+", "", term).lower()


@cache
def _entries() -> dict[str, list[str]]:
    """By term."""
    entries: dict[str, list[str]] = {}
    for entry, terms in (SPELLINGS | NOT_MODELLED).items():
        for term in terms.split():
            entries.setdefault(_key(term), []).append(entry)
    return entries


def _holding(table: dict[str, str], term: str) -> list[str]:
    return [each for each in _entries().get(_key(term), ()) if each in table]


def our_spelling(term: str, exists: Callable[[str, str], bool]) -> tuple[str, str] | None:
    """The field and the value, which may be empty, that mean `term` and for which `exists` holds."""
    targets = (each.partition("=")[::2] for each in _holding(SPELLINGS, term))
    return next((each for each in targets if exists(*each)), None)


def not_modelled(term: str) -> str | None:
    return next(iter(_holding(NOT_MODELLED, term)), None)


def respell_link(text: str) -> str:
    """`PCIe 4.0 x16` and `PCIe Gen4`, as datasheets have them, are `pcie4`. Our own `-x16` says more."""
    if "-x16" in text.lower() or not (match := _PCIE.fullmatch(_key(text))):
        return text
    lanes = f"-x{match[2]}" if match[2] not in (None, "16") else ""
    return f"pcie{match[1]}{lanes}{'-nop2p' if match[3] else ''}"
