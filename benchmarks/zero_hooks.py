"""Times the Python that DeepSpeed's ZeRO-3 adds to a step, beside FSDP2's. It needs deepspeed and peft, and no GPU.

The models are as deep as real ones and only 16 wide, and the peer is imaginary, so the host is all that is timed.
ZeRO-3's limits are shrunk with the weights. `zero_module_launches` and `zero_gradient_launches` come from this.
"""

from __future__ import annotations

import os
import time

import numpy as np
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from emulator.costs.constants import default_constants

_FSDP_SECONDS_ON_H100 = 0.099
"""Llama-8B's forward and backward at 512 tokens in gpu/one-rank.csv, less the bare model's predicted host time."""
_PERSISTENT = 63
_LLAMA = {"hidden_size": 16, "intermediate_size": 56, "num_attention_heads": 4, "num_key_value_heads": 1}


def model_named(name: str) -> torch.nn.Module:
    import peft

    if name == "gpt2":
        config = transformers.GPT2Config(n_layer=48, n_embd=16, n_head=2, n_inner=_PERSISTENT, vocab_size=500)
    else:
        config = transformers.LlamaConfig(num_hidden_layers=32, vocab_size=500, **_LLAMA)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    lora = peft.LoraConfig(r=1, target_modules="all-linear")
    return peft.get_peft_model(model, lora) if name == "lora" else model


def counts(model: torch.nn.Module) -> tuple[int, int]:
    """Counts the modules that hold weights, and the trained tensors."""
    holders = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    return len(holders), sum(weight.requires_grad for weight in model.parameters())


def passes_seconds(model: torch.nn.Module, wrapper: str = "") -> float:
    import deepspeed

    if wrapper == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0)
    backward, step = torch.Tensor.backward, optimizer.zero_grad
    if wrapper == "zero3":
        sizes = {"max_live_parameters": 15000, "max_reuse_distance": 15000, "prefetch_bucket_size": 750}
        zero = {
            f"stage3_{key}": size
            for key, size in (sizes | {"param_persistence_threshold": _PERSISTENT}).items()
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": zero | {"stage": 3, "reduce_bucket_size": 7500},
        }
        model = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config, dist_init_required=False
        )[0]
        backward, step = model.backward, model.step
    tokens, laps = torch.zeros(1, 4, dtype=torch.long), []
    for _ in range(20):
        start = time.process_time()
        backward(model(input_ids=tokens, labels=tokens, use_cache=False).loss)
        laps.append(time.process_time() - start)
        step()
    return min(laps[2:])


def added_seconds(name: str, wrapper: str) -> float:
    return passes_seconds(model_named(name), wrapper) - passes_seconds(model_named(name))


if __name__ == "__main__":
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="2")
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    names = ("llama", "gpt2", "lora")
    sizes = np.array([counts(model_named(name)) for name in names])
    added = np.array([added_seconds(name, "zero3") for name in names])
    costs, fsdp = np.linalg.lstsq(sizes, added)[0], added_seconds("llama", "fsdp")
    for name, (modules, tensors), seconds, fitted in zip(names, sizes, added, sizes @ costs, strict=True):
        print(
            f"{name}: {modules} modules, {tensors} tensors, {seconds * 1e3:.0f} ms added, {fitted * 1e3:.0f} fitted"
        )
    launches = costs * _FSDP_SECONDS_ON_H100 / fsdp / default_constants().host["launch_seconds"]
    print(f"FSDP2 adds {fsdp * 1e3:.0f} ms to Llama.")
    print(f"Launches: {launches[0] / 2:.0f} for a module and pass, {launches[1]:.0f} for a gradient.")
