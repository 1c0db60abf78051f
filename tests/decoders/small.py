"""Small models of every type, as transformers builds them and as we read them."""

from collections import Counter
from typing import NamedTuple

from emulator.frameworks import framework_of
from emulator.models.decoders.build import trace_to_split
from emulator.models.decoders.config import from_config
from emulator.parallel.layers import with_shares
from emulator.parallel.split import Split
from emulator.parallel.stages import stage_of
from emulator.trace.blocks import repeated_blocks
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
_LATENT = _SHAPE | {
    **{"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 16},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8},
}
_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "n_group": 1,
    "topk_group": 1,
}
_DEEP = {"num_hidden_layers": 4, "head_dim": 32}
_LINEAR = _SHAPE | _DEEP | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
_SHARED = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 40,
}
MIXED = {
    "deepseek_v2": _LATENT | _ROUTED | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "deepseek_v3": _LATENT | _ROUTED | {"first_k_dense_replace": 1, "num_hidden_layers": 3},
    "glm4_moe": _SHAPE | _ROUTED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": _SHAPE
    | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "gemma3_text": _SHAPE | _DEEP | {"sliding_window": 16, "sliding_window_pattern": 2},
    "llama4_text": _SHAPE
    | _DEEP
    | {
        "num_local_experts": 4,
        "intermediate_size_mlp": 96,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 32,
    },
    "qwen3_moe with a dense layer": CONFIGS["qwen3_moe"] | {"mlp_only_layers": [0]},
}
"""Models whose blocks differ."""
RECURRENT = {
    "qwen3_next": _LINEAR | _SHARED,
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _SHARED,
    "nemotron_h": _SHAPE
    | _ROUTED
    | {
        "hybrid_override_pattern": "MEM*-E",
        "num_hidden_layers": 6,
        "head_dim": 16,
        "mamba_num_heads": 8,
        "n_groups": 2,
    }
    | {
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "moe_shared_expert_intermediate_size": 40,
        "moe_latent_size": 32,
    },
}
EVERY = CONFIGS | MIXED | RECURRENT
DENSE = [name for name in CONFIGS if name not in ("mixtral", "qwen3_moe")]


def config_of(name, **changes):
    return {"model_type": name.split()[0], **EVERY[name], **changes}


def decoder_of(config):
    return from_config("small", config)


class Part(NamedTuple):
    """One stage of a pipeline: how many layers it has, which ends, and the number of its first layer."""

    layers: int
    embedding: bool = True
    head: bool = True
    first: int = 0


def rank_trace(decoder, implementation, split=None, part=None):
    split, cut = split or Split(), bool(part and not (part.embedding and part.head))
    code = framework_of(implementation.framework, implementation.torch).layers
    trace = with_shares(*trace_to_split(decoder, implementation, split, cut), split, code)
    if part is None:
        return trace
    listed = [block for block in repeated_blocks(trace) for _ in range(trace.copies_of(block))]
    held = Counter(listed[place] for place in decoder.places[part.first : part.first + part.layers])
    return stage_of(trace, frozenset(held.items()), listed[decoder.layers - 1], part.embedding, part.head)


def listed_trace(*arguments, **options):
    """With every block written out."""
    return unrolled(rank_trace(*arguments, **options))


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
