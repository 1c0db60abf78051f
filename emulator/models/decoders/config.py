"""Reads a Hugging Face config.json as transformers would, and accounts for every key in it."""

from __future__ import annotations

import json
import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emulator.common.errors import InputError
from emulator.common.files import read_text
from emulator.common.text import printable
from emulator.models.decoders.config_keys import (
    ACTIVATIONS,
    DEFAULTS,
    GPT2_ALIASES,
    HARMLESS,
    NOT_MODELLED,
)
from emulator.models.decoders.shapes import GPT_BLOCK, check_size, checked, head_width
from emulator.models.decoders.spec import Activation, Decoder

_ANY_CONFIG = "transformers:config.json"
_CAPTURE = f"Capture the model instead, and give that as --trace: gpu-emulator trace capture {_ANY_CONFIG}"
_LONGEST = 2**31
_MOST_POSITIONS = 2**24
_KEYS_NAMED = 8


def read_decoder(path: Path) -> Decoder:
    check_is_model(path)
    text = read_text(path)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON ({error}). Give the model's config.json.", str(path)) from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise InputError(
            "has no model_type. Give the model's config.json; a trace goes in --trace.", str(path)
        )
    try:
        return from_config(printable(_name(path) or config["model_type"]), config)
    except InputError as error:
        message = error.message.replace(_ANY_CONFIG, shlex.quote(f"transformers:{path}"))
        raise InputError(message, error.where).at(str(path)) from None


def check_is_model(path: Path) -> None:
    """Refuses the folders that look like a model's, and lack its config.json."""
    folder, missing = path.parent, path.name == "config.json" and not os.path.exists(path)
    if path.name == "adapter_config.json" or (missing and os.path.exists(folder / "adapter_config.json")):
        raise InputError(
            "describes a PEFT adapter, not a model. Give the base model's config.json, and predict with --tuning "
            "lora.",
            str(folder if missing else path),
        )
    if missing and os.path.isdir(folder / "snapshots"):
        raise InputError("holds the revisions of a model. Give one of the folders in snapshots.", str(folder))


def _name(path: Path) -> str:
    """Hugging Face's cache keeps a config in models--OWNER--NAME/snapshots/COMMIT."""
    if path.stem != "config":
        return path.stem
    folder = path.absolute().parent
    cached = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parent.parent.name.rpartition("--")[2] if cached else folder.name


def from_config(name: str, config: Mapping[str, Any]) -> Decoder:
    kind = config["model_type"]
    lacking = [f"{NOT_MODELLED[key]} ({key})" for key in NOT_MODELLED if config.get(key)]
    if kind not in DEFAULTS:
        reason = f": it has {', '.join(lacking)}" if lacking else ""
        raise InputError(
            f"the model type {kind!r:.60} is not modelled{reason}. The types are {', '.join(DEFAULTS)}. {_CAPTURE}"
        )
    if lacking:
        raise InputError(f"has {', '.join(lacking)}, which is not modelled. {_CAPTURE}")
    keys = _Keys(kind, config)
    fields = _gpt2(keys) if kind == "gpt2" else _llama(keys, kind)
    fields |= {"vocab": keys.size("vocab", "vocab_size"), "tied": keys.flag("tie_word_embeddings")}
    return checked(Decoder(name=name, model_type=kind, warnings=_warnings(config, keys), **fields))


class _Keys:
    """The values that a model type reads. Transformers ignores the keys of other types, and so does this."""

    def __init__(self, kind: str, config: Mapping[str, Any]) -> None:
        aliases = GPT2_ALIASES if kind == "gpt2" else {}
        aliases = {"num_experts": "num_local_experts"} if kind == "mixtral" else aliases
        aliases = {"num_local_experts": "num_experts"} if kind == "qwen3_moe" else aliases
        given = {key: value for key, value in config.items() if key not in aliases}
        given |= {ours: config[theirs] for theirs, ours in aliases.items() if theirs in config}
        self.values = {key: given.get(key, default) for key, default in DEFAULTS[kind].items()}
        self.unread = {key: value for key, value in given.items() if key not in self.values}

    def size(self, field: str, key: str) -> int:
        check_size(field, self.values[key], key)
        return int(self.values[key])

    def optional_size(self, field: str, key: str) -> int:
        return 0 if self.values[key] is None else self.size(field, key)

    def count(self, key: str, most: int = _LONGEST) -> int:
        value = self.values.get(key)
        if value is not None and (type(value) is not int or not 0 <= value <= most):
            raise InputError(f"{key} must be a whole number up to {most:,}, not {value!r:.40}.")
        return value or 0

    def flag(self, key: str) -> bool:
        value = self.values.get(key)
        if value is not None and not isinstance(value, bool):
            raise InputError(f"{key} must be true or false, not {value!r:.40}.")
        return bool(value)

    def positive(self, key: str) -> bool:
        """Whether a rate or a cap is in use."""
        value = self.values.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise InputError(f"{key} must be a number of 0 or more, not {value!r:.40}.")
        return bool(value)

    def activation(self, key: str) -> Activation:
        value = self.values[key]
        if not isinstance(value, str) or value not in ACTIVATIONS:
            raise InputError(f"{key} {value!r:.40} is not modelled. Choose from {', '.join(ACTIVATIONS)}.")
        return ACTIVATIONS[value]


def _gpt2(keys: _Keys) -> dict[str, Any]:
    hidden, heads = keys.size("hidden", "n_embd"), keys.size("heads", "n_head")
    return GPT_BLOCK | {
        "layers": keys.size("layers", "n_layer"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": heads,
        "head_dim": head_width(hidden, heads),
        "ffn": keys.optional_size("ffn", "n_inner") or 4 * hidden,
        "positions": keys.count("n_positions", _MOST_POSITIONS),
        "activation": keys.activation("activation_function"),
        "attention_dropout": keys.positive("attn_pdrop"),
        "residual_dropout": keys.positive("resid_pdrop"),
        "embedding_dropout": keys.positive("embd_pdrop"),
    }


def _llama(keys: _Keys, kind: str) -> dict[str, Any]:
    layers = keys.size("layers", "num_hidden_layers")
    hidden, heads = keys.size("hidden", "hidden_size"), keys.size("heads", "num_attention_heads")
    return {
        "block": "llama",
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": keys.optional_size("kv_heads", "num_key_value_heads") or heads,
        "head_dim": keys.optional_size("head_dim", "head_dim") or head_width(hidden, heads),
        "activation": keys.activation("hidden_activation" if kind == "gemma2" else "hidden_act"),
        "qkv_bias": kind == "qwen2" or keys.flag("attention_bias"),
        "output_bias": keys.flag("attention_bias"),
        "mlp_bias": keys.flag("mlp_bias"),
        "qk_norm": kind.startswith("qwen3"),
        "extra_norms": kind == "gemma2",
        "attention_cap": keys.positive("attn_logit_softcapping"),
        "logit_cap": keys.positive("final_logit_softcapping"),
        "attention_dropout": keys.positive("attention_dropout"),
        "residual_dropout": keys.positive("resid_pdrop"),
        **_mlp(keys, kind),
        **_window(keys, kind, layers),
    }


def _mlp(keys: _Keys, kind: str) -> dict[str, int]:
    if kind not in ("mixtral", "qwen3_moe"):
        return {"ffn": keys.size("ffn", "intermediate_size")}
    if keys.values.get("decoder_sparse_step", 1) != 1:
        raise InputError(
            f"has dense layers among its experts (decoder_sparse_step), which is not modelled. {_CAPTURE}"
        )
    return {
        "ffn": keys.size("ffn", "intermediate_size" if kind == "mixtral" else "moe_intermediate_size"),
        "experts": keys.size("experts", "num_local_experts" if kind == "mixtral" else "num_experts"),
        "top_k": keys.size("top_k", "num_experts_per_tok"),
    }


def _window(keys: _Keys, kind: str, layers: int) -> dict[str, float]:
    window = keys.count("sliding_window") * (keys.flag("use_sliding_window") or not kind.startswith("qwen"))
    share = 1.0
    if (types := keys.values.get("layer_types")) is not None:
        kinds = ("full_attention", "sliding_attention")
        if not isinstance(types, list) or len(types) != layers or any(each not in kinds for each in types):
            raise InputError(f"layer_types must list {' or '.join(kinds)} for each of the {layers} layers.")
        share = types.count("sliding_attention") / layers
    elif kind == "gemma2":
        share = 0.5
    elif "max_window_layers" in keys.values:
        share = max(layers - keys.count("max_window_layers"), 0) / layers
    return {"window": window, "windowed_share": share} if window and share else {}


def _warnings(config: Mapping[str, Any], keys: _Keys) -> tuple[str, ...]:
    notes = []
    if config.get("quantization_config"):
        notes.append(
            "The model's quantization_config is not modelled: its weights count at full size. For 4-bit weights "
            "with adapters, use --tuning qlora."
        )
    if config.get("auto_map"):
        notes.append(
            "The model's auto_map names code of its own. The code in transformers is assumed instead."
        )
    heads = config.get("architectures") or []
    if not isinstance(heads, list) or not all(
        str(each).endswith(("CausalLM", "LMHeadModel")) for each in heads
    ):
        notes.append(f"The model's architectures are {heads!r:.80}, but a language-model head is assumed.")
    unknown = [key for key, value in keys.unread.items() if value and not HARMLESS.fullmatch(key)]
    if unknown:
        named = ", ".join(printable(key[:40]) for key in unknown[:_KEYS_NAMED])
        more = f" and {len(unknown) - _KEYS_NAMED} more" if len(unknown) > _KEYS_NAMED else ""
        notes.append(
            f"These keys of the model's config are not modelled, and may change its cost: {named}{more}."
        )
    return tuple(notes)
