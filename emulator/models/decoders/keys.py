"""Reads the values of a config.json as transformers would, and refuses those that cannot be."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from emulator.common.errors import InputError
from emulator.models.decoders.shapes import check_size, head_width
from emulator.models.decoders.spec import Activation

Fields = dict[str, Any]
"""Those of a `Decoder`, with `layers` listing the block of each layer."""
ACTIVATIONS: dict[str, Activation] = {
    **{"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu_new"},
    **{"relu": "relu", "relu2": "relu2"},
}
COMMON: dict[str, Any] = {
    **{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": None, "head_dim": None, "hidden_act": "silu"},
    **{"tie_word_embeddings": False, "attention_dropout": 0.0},
}
"""Llama's defaults, for the keys that nearly every type has."""
_LARGEST = 2**31


@dataclass(frozen=True)
class Architecture:
    read: Callable[[Keys], Fields]
    defaults: Mapping[str, Any]
    """Every key that it reads, with its value in the configuration class of transformers."""
    aliases: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Tower:
    """The vision half of a model whose `text_config` is a written decoder."""

    text_type: str
    count: Callable[[Keys, int], int]
    """Its parameters, from its keys and the decoder's width."""
    defaults: Mapping[str, Any]
    names: str = "body=model.language_model"


class Keys:
    """The values that a model type reads. Transformers ignores the keys of other types, and so does this."""

    def __init__(
        self, config: Mapping[str, Any], defaults: Mapping[str, Any], aliases: Mapping[str, str]
    ) -> None:
        given = {key: value for key, value in config.items() if key not in aliases}
        given |= {ours: config[theirs] for theirs, ours in aliases.items() if theirs in config}
        self.values = {key: given.get(key, default) for key, default in defaults.items()}
        self.unread = {key: value for key, value in given.items() if key not in self.values}

    def size(self, key: str, like: str = "ffn") -> int:
        """A whole number above 0, with the limit of the shape's field `like`."""
        check_size(like, self.values[key], key, least=1)
        return int(self.values[key])

    def optional_size(self, key: str, like: str = "ffn") -> int:
        return 0 if self.values[key] is None else self.size(key, like)

    def count(self, key: str, most: int = _LARGEST) -> int:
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

    def numbers(self, key: str) -> list[int] | None:
        value = self.values.get(key)
        if value is not None and (
            not isinstance(value, list) or any(type(item) is not int for item in value)
        ):
            raise InputError(f"{key} must be a list of whole numbers, not {value!r:.40}.")
        return value

    def activation(self, key: str) -> Activation:
        value = self.values[key]
        if not isinstance(value, str) or value not in ACTIVATIONS:
            raise InputError(f"{key} {value!r:.40} is not written. Choose from {', '.join(ACTIVATIONS)}.")
        return ACTIVATIONS[value]

    def rotary_share(self, usual: float) -> float:
        """The part of each head that is turned. Newer configs keep it among the `rope_parameters`."""
        nested = self.unread.get("rope_parameters")
        places = self.unread | (nested if isinstance(nested, dict) else {})
        share = places.get("partial_rotary_factor") or usual
        if type(share) not in (int, float) or not 0 < share <= 1:
            raise InputError(f"partial_rotary_factor must be above 0 and at most 1, not {share!r:.40}.")
        return float(share)

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers", "layers"))

    def layers_of_type(self, kind: str, by_default: Callable[[int], object]) -> Sequence[bool]:
        """For each layer, whether `layer_types` gives it this type and not full attention."""
        if (types := self.values.get("layer_types")) is None:
            return [bool(by_default(layer)) for layer in self.layers]
        known = ("full_attention", kind)
        if (
            not isinstance(types, list)
            or len(types) != len(self.layers)
            or any(one not in known for one in types)
        ):
            raise InputError(
                f"layer_types must list {' or '.join(known)} for each of the {len(self.layers)} layers."
            )
        return [one == kind for one in types]

    def shape(
        self, ffn: str = "intermediate_size", experts: str = "", activation: str = "hidden_act"
    ) -> Fields:
        """The usual sizes. The arguments name the keys that differ among types."""
        hidden, heads = self.size("hidden_size", "hidden"), self.size("num_attention_heads", "heads")
        fields = {
            "hidden": hidden,
            "heads": heads,
            "kv_heads": self.optional_size("num_key_value_heads", "kv_heads") or heads,
            "head_dim": self.optional_size("head_dim", "head_dim") or head_width(hidden, heads),
            "ffn": self.size(ffn),
            "vocab": self.size("vocab_size", "vocab"),
            "tied": self.flag("tie_word_embeddings"),
            "activation": self.activation(activation),
        }
        if experts:
            fields |= {
                "experts": self.size(experts, "experts"),
                "top_k": self.size("num_experts_per_tok", "top_k"),
            }
        return fields


def encoder_parameters(layers: int, width: int, ffn: int) -> int:
    """In the blocks of a vision transformer, whose linear layers and LayerNorms all have biases."""
    return layers * (4 * width * (width + 1) + 2 * width * ffn + ffn + 5 * width)
