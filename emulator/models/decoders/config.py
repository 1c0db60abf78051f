"""Makes a decoder of a Hugging Face config.json, and accounts for every key in it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from emulator.common.errors import InputError
from emulator.common.text import printable
from emulator.models.decoders.architectures import TOWERS, TYPES
from emulator.models.decoders.keys import ACTIVATIONS, Keys
from emulator.models.decoders.shapes import checked, layered
from emulator.models.decoders.spec import Decoder
from emulator.models.quantized import stored_as

_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_UNWRITTEN = ("add_cross_attention", "is_encoder_decoder", "use_bidirectional_attention", "per_layer_config")
"""No written model does what these keys ask for."""
_HARMLESS = (
    r"_.*|.*_token_id|.*_(eps|epsilon|version)|(rope|summary|time_step|mtp|swiglu|topk)_.*|"
    r"(original_)?max_position_embeddings|model_type|architectures|auto_map|quantization_config|.*dtype|use_cache|"
    r"cache_implementation|initializer_range|pretraining_tp|partial_rotary_factor|query_pre_attn_scalar|"
    r"router_aux_loss_coef|norm_topk_prob|max_window_layers|sliding_window_size|hidden_activation|n_ctx|"
    r"scale_attn_.*|task_specific_params|id2label|label2id|return_dict|unsloth_fixed|is_llama_config|"
    r"transformers\.js_config|num_(nextn_predict|mtp)_layers|n_group|n_shared_experts|routed_scaling_factor|"
    r"scoring_func|moe_layer_freq|ep_size|seq_aux|aux_loss_alpha|qk_head_dim|experts_per_token|"
    r"initial_context_length|attn_(output_gate|scale|temperature_tuning)|floor_scale|expand|mamba_hidden_act|"
    r"num_logits_to_keep|rescale_prenorm_residual|use_mamba_kernels|moe_shared_expert_overlap"
)
"""Keys that change next to nothing, that a scenario states for itself, or that have a warning of their own."""
_KEYS_NAMED = 8


def is_written(config: Mapping[str, Any], media: bool = False) -> bool:
    """Whether a written model describes this config truly, with or without an image. Any other is captured."""
    kind, heads = config.get("model_type"), config.get("architectures") or []
    if not (
        isinstance(kind, str)
        and isinstance(heads, list)
        and all(str(head).endswith(_HEADS) for head in heads)
    ):
        return False
    if kind in TOWERS:
        text = config.get("text_config") or {}
        text_type = {"model_type": TOWERS[kind].text_type}
        return not media and isinstance(text, dict) and is_written(text_type | text)
    if kind not in TYPES or any(map(config.get, _UNWRITTEN)) or config.get("is_causal") is False:
        return False
    keys = Keys(config, kind).values
    per_layer = any(isinstance(keys[key], list) for key in keys if key.endswith(("_heads", "_size", "_dim")))
    activations = (keys[key] for key in keys if re.search("hidden_act|activation_function", key))
    return not per_layer and all(name in ACTIVATIONS for name in activations if isinstance(name, str))


def from_config(name: str, config: Mapping[str, Any]) -> Decoder:
    """The config must be one that `is_written`. Equal ones give the same object, which later caches rely on."""
    return _from_text(name, json.dumps(config))


@lru_cache(maxsize=64)
def _from_text(name: str, source: str) -> Decoder:
    config = json.loads(source)
    text, tower = config, TOWERS.get(config["model_type"])
    if tower:  # the outer config decides whether the head is tied
        outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        text = {"model_type": tower.text_type} | (config.get("text_config") or {}) | outer
    keys = Keys(text, text["model_type"])
    fields, notes = TYPES[text["model_type"]](keys), _warnings(config, keys)
    if tower and not any(str(head).endswith("ForCausalLM") for head in config.get("architectures") or ()):
        if not isinstance(vision := config.get("vision_config") or {}, dict):
            raise InputError(f"vision_config must hold keys and values, not {vision!r:.40}.")
        fields["tower"] = tower.parameters(Keys(vision, config["model_type"]), fields["hidden"])
        fields["names"] = f"{fields.get('names', '')} {tower.names}"
        notes.append("The vision tower is idle, and only its weights count. To train it too, give --media.")
    fields |= layered(fields.pop("layers"))
    return checked(Decoder(name=name, stored=stored_as(config), warnings=tuple(notes), **fields))


def _warnings(config: Mapping[str, Any], keys: Keys) -> list[str]:
    own_code = "The model's auto_map names code of its own. The code in transformers is assumed instead."
    notes = [own_code] if config.get("auto_map") else []
    unknown = [key for key, value in keys.unread.items() if value and not re.fullmatch(_HARMLESS, key)]
    if unknown:
        named = ", ".join(printable(key[:40]) for key in unknown[:_KEYS_NAMED])
        more = f" and {len(unknown) - _KEYS_NAMED} more" if len(unknown) > _KEYS_NAMED else ""
        notes.append(
            f"These keys of the model's config are not modelled, and may change its cost: {named}{more}."
        )
    return notes
