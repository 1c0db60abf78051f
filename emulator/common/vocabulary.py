"""What other tools call the things that we model, and the things that we do not."""

import re
from collections.abc import Callable

# Each key is ours, as `field` or `field=value`. Its pattern matches their terms without separators or fillers.
_SPELLINGS = {
    "tuning=qlora": "qlora|nf4|(bnb|loadin)?4bit|bitsandbytes|quantization(bit)?",
    "tuning=lora": "lora|peft(method)?|adapters|finetuning",
    "lora_rank": "lora(r|dim)",
    "lora_targets": "(lora)?target(modules)?|loraattnmodules",
    "recompute=full": "(gradient|activation)checkpointing|checkpointactivations|recompute",
    "method=checkpointing": "(gradient|activation)checkpointing|checkpointactivations|recompute",
    "tp": "tp|tensor",
    "pp": "pp|pipeline(stages)?",
    "cp": "cp|context|ringattention",
    "ep": "ep|expert",
    "virtual_stages": "vpp|virtualpipeline",
    "layers": "(hidden)?layers?|depth",
    "hidden": "hidden(dim)?|embd|dim",
    "heads": "(attention)?heads?",
    "kv_heads": "keyvalueheads|querygroups",
    "ffn": "intermediate|ffn(hidden|dim)|dff",
    "experts": "moe|localexperts",
    "top_k": "expertspertok|moeroutertopk",
    "attention=flash": "flash(attn|attention2?)?|sdpa|fa2",
    "attention": "attn(implementation)?|eager",
    "kernels=fused": "liger(kernel)?",
    "compile=yes": "(torch)?compile|inductor|autotune",
    "offload=optimizer": "(cpu|zero)?offload(optimizer)?|cpuadam",
    "input=seq:2048": "(seq|sequence|context|cutoff)?(len|length)|seq|block",
    "input=3x224x224": "image|img|resolution|input(shape)?",
    "model": "arch|architecture|config|nameorpath",
    "precision": "(torch)?dtype",
    "precision=amp": "amp|autocast|(fp)?(16)?mixed",
    "precision=bf16-mixed": "(amp|mixed)bf16|bf16(amp|autocast)",
    "batch_per_gpu": "(train)?(micro|local|perdevice)(train)?batch(pergpu)?|mbs",
    "global_batch": "gbs|(global|total|effective)batch",
    "accumulation": "(gradient|grad)?accum(ulation)?(steps)?|accumulategradbatches|microbatches",
    "strategy=fsdp": "fsdp2?|fully?shard|deepspeedstage3",
    "strategy=zero1": "zero1|(zeroredundancy|distributed)optimizer|deepspeedstage1",
    "strategy": "deepspeed|zero(stage)?|shardingstrategy",
    "sharding=hybrid": "hsdp|hybridshard",
    "optimizer=fused-adam": "fusedadamw|adamw(torch)?fused",
    "optimizer=adam-8bit": "(paged)?adamw(bnb)?8bit|8bitadam",
    "input_on=pinned": "pinmemory",
    "epochs": "(train)?epochs",
    "workers": "(dataloader)?workers",
    "gpu": "device|accelerator|card|gpu",
    "gpus": "world|devices|n?gpus|processes|gpucount",
    "gpus_per_node": "nprocpernode",
    "nodes": "machines|hosts",
    "link": "interconnect",
    "network=ib-8x200g": "ib|infiniband|eth|ethernet|roce|efa",
}
_FILLERS = "num|n|max|use|enable|size|degree|type|model|parallel(ism)?"
_NOT_MODELLED = {
    "int[48]|(mx|nv)?fp4|(loadin)?8bit|gptq|awq": "Training in integer or 4-bit arithmetic is not modelled. "
    "For frozen 4-bit weights, use --tuning qlora.",
    "ada(factor|grad|delta)|rmsprop|lion|lars|shampoo|sophia|galore": "That optimizer is not modelled. "
    "Take the one with as much state: sgd keeps one value a weight, and adam two.",
    "inference|serving|generate|kvcache|vllm": "Only training is modelled, not inference.",
    "nvme(offload)?|zeroinfinity|dora|ia3|(prefix|prompt)tuning|tpu|xla|trainium": "That is not modelled.",
    "lr(scheduler)?|learningrate|weightdecay|momentum|seed|warmup(steps|ratio)|loraalpha": "That setting has "
    "next to no effect on a step's time, so it is not modelled. Leave it out.",
}


def _bare(term: str) -> str:
    words = re.split(r"[\W_]+", term[:80].lower())
    return "".join(word for word in words if not re.fullmatch(_FILLERS, word))


def our_spelling(term: str, exists: Callable[[str, str], bool]) -> tuple[str, str] | None:
    """Finds the first field and value, which may be empty, that mean `term` and for which `exists` holds."""
    meant = (ours for ours, theirs in _SPELLINGS.items() if re.fullmatch(theirs, _bare(term)))
    return next((pair for ours in meant if exists(*(pair := ours.partition("=")[::2]))), None)


def not_modelled(term: str) -> str | None:
    return next((reason for terms, reason in _NOT_MODELLED.items() if re.fullmatch(terms, _bare(term))), None)


def respell_link(text: str) -> str:
    """Turns a datasheet's `PCIe 4.0 x16` or `PCIe Gen4` into `pcie4`. Our own `-x16` says more, and stays."""
    form = r"pci(?:e|express)(?:gen)?(\d)0?(?:x16|(x\d\d?))?(nop2p)?"
    match = None if "-x16" in text.lower() else re.fullmatch(form, _bare(text.replace("×", "x")))
    return "pcie" + "-".join(filter(None, match.groups())) if match else text
