"""Small models of every type, as transformers builds them and as we read them."""

from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.config import from_config
from emulator.trace.repeats import unrolled
from emulator.trace.schema import Primitive

_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 176,
    "vocab_size": 384,
}
CONFIGS = {
    "llama": _SHAPE,
    "llama with biases": _SHAPE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": _SHAPE | {"head_dim": 32},
    "mixtral": _SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": _SHAPE,
    "qwen3": _SHAPE | {"head_dim": 32},
    "qwen3_moe": _SHAPE | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    "gemma": _SHAPE | {"head_dim": 32},
    "gemma2": _SHAPE | {"head_dim": 32},
    "phi3": _SHAPE | {"pad_token_id": 0, "eos_token_id": 1, "resid_pdrop": 0.1},
    "gpt2": {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 384, "n_positions": 128},
}
DENSE = [name for name in CONFIGS if name not in ("mixtral", "qwen3_moe")]


def config_of(name, **changes):
    return {"model_type": name.split()[0], **CONFIGS[name], **changes}


def decoder_of(config):
    return from_config("small", config)


def listed_trace(*arguments, **options):
    """With every block written out."""
    return unrolled(decoder_trace(*arguments, **options))


def real_model(config, device="meta", **options):
    import torch
    import transformers

    settings = {key: value for key, value in config.items() if key != "model_type"}
    made = transformers.AutoConfig.for_model(config["model_type"], **settings, use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(made, **options).train()


def flops(trace, kind=None):
    return sum(each.flops for each in trace.primitives if kind in (None, each.kind))


def collectives(trace, phase=None, inside=""):
    def wanted(each: Primitive):
        return each.collective and phase in (None, each.phase) and each.layer.startswith(inside)

    return [each.collective for each in trace.primitives if wanted(each)]


def saved_bytes(trace):
    """The activations that forward makes and backward reads."""
    made = {i for each in trace.primitives if each.phase != "backward" for i in each.writes}
    read = {i for each in trace.primitives if each.phase == "backward" for i in each.reads}
    return sum(trace.tensors[i].bytes for i in made & read)
