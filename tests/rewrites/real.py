"""Small Hugging Face models, and the memory that a real training step of one takes on the CPU."""

import weakref
from functools import cache

import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from emulator.capture.meta.capture import capture
from tests.rewrites.measures import DTYPES

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 176,
    "vocab_size": 320,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 176,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
BATCH, LENGTH, RANK = 1, 192, 8


def language_model(kind="llama", dtype="fp32", attention="sdpa", **shape):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SHAPE, **shape}, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=getattr(torch, DTYPES[dtype]), attn_implementation=attention
    ).train()


def with_peft(model, targets="all-linear", **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=targets, **options))


def in_four_bits(model):
    """As from_pretrained with NF4 and double quantisation leaves it, then prepared by peft."""
    from bitsandbytes.nn import Linear4bit

    for path, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            packed = Linear4bit(
                layer.in_features, layer.out_features, False, torch.bfloat16, quant_type="nf4"
            )
            model.model.set_submodule(path, packed.to("cpu"))
    model.is_loaded_in_4bit = True
    return peft.prepare_model_for_kbit_training(model, False)


def batch():
    tokens = torch.ones(BATCH, LENGTH, dtype=torch.int64)
    return {"input_ids": tokens, "labels": tokens.clone()}


@cache
def captured(kind="llama", dtype="fp32", attention="sdpa"):
    with torch.device("meta"):
        model = language_model(kind, dtype, attention)
    return capture(model, batch())


class LiveBytes(TorchDispatchMode):
    """The most bytes that the storages made under it held at once."""

    def __init__(self, *known):
        super().__init__()
        self.now = self.peak = 0
        self.live = {each.untyped_storage()._cdata for each in known}

    def free(self, key, size):
        self.live.remove(key)
        self.now -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and (storage := each.untyped_storage())._cdata not in self.live:
                self.live.add(storage._cdata)
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result


def real_peak(model, autocast=False, recompute=False):
    """Weights, gradients and activations, with the outputs held through backward."""
    if recompute:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    weights, given = [*model.parameters(), *model.buffers()], batch()
    with LiveBytes(*weights, *given.values()) as seen:
        with torch.autocast("cpu", enabled=autocast):
            output = model(**given)
        output.loss.backward()
    return seen.peak + sum(each.nbytes for each in (*weights, *given.values()))
