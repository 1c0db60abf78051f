"""Reads the values of a config.json as transformers would, and refuses those that cannot be."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, get_args

from msgspec import Struct, json

from emulator.common.errors import InputError
from emulator.common.files import data_folder
from emulator.models.decoders.shapes import check_size, head_width
from emulator.models.decoders.spec import Activation

Fields = dict[str, Any]
"""Those of a `Decoder`, with `layers` listing the block of each layer."""
Reader = Callable[["Keys"], Fields]
ACTIVATIONS: dict[str, Activation] = {name: name for name in get_args(Activation) if name != "clamped"}
ACTIVATIONS |= {"swish": "silu", "gelu_pytorch_tanh": "gelu"}
_LARGEST = 2**31


class _Type(Struct):
    defaults: dict[str, Any]
    """Every key that a `model_type` reads, with its value in the configuration class of transformers."""
    like: str = ""
    """The type whose defaults it has too."""
    aliases: dict[str, str] = {}


@cache
def _types() -> dict[str, _Type]:
    types = json.decode((data_folder("traces") / "architectures.json").read_bytes(), type=dict[str, _Type])
    for own in types.values():
        own.defaults = types[own.like].defaults | own.defaults if own.like else own.defaults
    return types


class Tower(NamedTuple):
    """The vision half of a model whose `text_config` is a written decoder."""

    text_type: str
    parameters: Callable[[Keys, int], int]
    """Counts them, from its keys and the decoder's width."""
    names: str = "body=model.language_model"


class Keys:
    """The values that a model type reads. Transformers ignores the keys of other types, and so does this."""

    def __init__(self, config: Mapping[str, Any], model_type: str) -> None:
        defaults, aliases = _types()[model_type].defaults, _types()[model_type].aliases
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

    def _optional(self, key: str, is_valid: Callable[[Any], bool], what: str) -> Any:
        if (value := self.values.get(key)) is not None and not is_valid(value):
            raise InputError(f"{key} must be {what}, not {value!r:.40}.")
        return value

    def count(self, key: str, most: int = _LARGEST) -> int:
        what = f"a whole number up to {most:,}"
        return self._optional(key, lambda value: type(value) is int and 0 <= value <= most, what) or 0

    def flag(self, key: str) -> bool:
        return bool(self._optional(key, lambda value: isinstance(value, bool), "true or false"))

    def positive(self, key: str) -> bool:
        """Whether a rate or a cap is in use."""
        what = "a number of 0 or more"
        return bool(self._optional(key, lambda own: type(own) in (int, float) and 0 <= own < math.inf, what))

    def numbers(self, key: str) -> list[int] | None:
        what = "a list of whole numbers"
        found = self._optional(key, lambda own: type(own) is list and {*map(type, own)} <= {int}, what)
        return None if found is None else list(found)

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
        layers, known = len(self.layers), ("full_attention", kind)
        if not isinstance(types, list) or len(types) != layers or any(own not in known for own in types):
            raise InputError(f"layer_types must list {' or '.join(known)} for each of the {layers} layers.")
        return [own == kind for own in types]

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
            fields["experts"] = self.size(experts, "experts")
            fields["top_k"] = self.size("num_experts_per_tok", "top_k")
        return fields


def encoder_parameters(layers: int, width: int, ffn: int) -> int:
    """In the blocks of a vision transformer, whose linear layers and LayerNorms all have biases."""
    return layers * (4 * width * (width + 1) + 2 * width * ffn + ffn + 5 * width)
