"""Finds the decoder that a scenario's `model` means: a config.json, a named model, or a block type.

The layers and architectures are imported only once a decoder is wanted.
"""

import os
import re
from functools import cache, lru_cache
from typing import Any, get_args

from msgspec import json
from msgspec.structs import replace

from emulator.common.errors import blaming
from emulator.common.files import data_folder
from emulator.common.text import fold
from emulator.models.builtin import builtin_names
from emulator.models.configs import Config, local_config
from emulator.models.decoders.spec import Decoder, Implementation, ModelDefaults, Shape
from emulator.trace.inputs import USUAL_LENGTH
from emulator.trace.repeats import unrolled
from emulator.trace.schema import Family, Record, Trace

BLOCKS = ("llama", "gpt")
_SAME_SHAPE = r"instruct|chat|(hf|it)$|(?<![^/])meta(?=llama[^/]*$)"
"""Parts of a folded name that say nothing about the shape."""


class NamedModel(Record, frozen=True):
    name: str
    source: str
    """Where its config was read, as repository@commit:file or as a release and its file."""
    config: dict[str, Any]
    """The keys of config.json that decide the cost. The rest are as its type has them."""
    hub: str = ""
    aliases: tuple[str, ...] = ()
    habits: ModelDefaults | None = None


def find_decoder(model: str, shape: Shape, media: bool = False) -> Decoder | None:
    """None if `model` names no written decoder. `shape` holds the scenario's fields, which override the model's.

    A name wins over a folder that is called the same, unless it has a slash in it.
    """
    if fold(model) in BLOCKS or named_config(model):
        return _named(model, tuple(shape.items()), media)
    config = None if fold(model) in map(fold, (*builtin_names(), *get_args(Family))) else local_config(model)
    return config and written_decoder(config, shape, media)


def written_decoder(config: Config, shape: Shape, media: bool) -> Decoder | None:
    from emulator.models.decoders.config import from_config, is_written
    from emulator.models.decoders.shapes import reshaped

    if not is_written(config.settings, media):
        return None
    with blaming(config.where or "--model"):
        decoder = from_config(config.name, config.settings)
    return reshaped(decoder, shape)


def named_config(model: str) -> dict[str, Any] | None:
    """The config of the model that goes by this name."""
    is_path = model.lower().endswith(".json") or ("/" in model and os.path.isdir(model))
    named = None if is_path else _by_spelling().get(_spelling(model))
    return named.config if named else None


@lru_cache(maxsize=256)
def _named(model: str, sizes: tuple[tuple[str, int | bool], ...], media: bool) -> Decoder | None:
    from emulator.models.decoders.config import from_config, is_written
    from emulator.models.decoders.shapes import block_config, reshaped

    shape = dict(sizes)
    if (block := fold(model)) in BLOCKS:
        return replace(reshaped(from_config(block, block_config(block, shape)), shape), name=block)
    named = _by_spelling()[_spelling(model)]
    if not is_written(named.config, media):
        return None
    return reshaped(replace(from_config(named.name, named.config), habits=named.habits), shape)


def usual_length(decoder: Decoder) -> int:
    return min(decoder.positions or USUAL_LENGTH, USUAL_LENGTH)


def named_trace(model: str) -> Trace | None:
    decoder = find_decoder(model, {})
    return whole_trace(decoder) if decoder else None


def whole_trace(decoder: Decoder) -> Trace:
    """A decoder's step in fp32 with every block listed, for what takes any model's trace."""
    from emulator.models.decoders.build import decoder_trace

    implementation = Implementation(length=usual_length(decoder), dtype="fp32", keeps_logits=True)
    return replace(unrolled(decoder_trace(decoder, implementation)), precision=None)


def decoder_names() -> list[str]:
    """The named models. `BLOCKS` holds the other names that `find_decoder` takes."""
    return [named.name for named in named_models()]


@cache
def named_models() -> tuple[NamedModel, ...]:
    return json.decode((data_folder("traces") / "decoders.json").read_bytes(), type=tuple[NamedModel, ...])


@lru_cache(maxsize=1024)
def _spelling(name: str) -> str:
    return re.sub(_SAME_SHAPE, "", fold(name))


@cache
def _by_spelling() -> dict[str, NamedModel]:
    found = {}
    for named in named_models():
        owner, _, on_hub = named.hub.rpartition("/")
        for name in filter(None, (named.name, on_hub, *named.aliases)):
            found[_spelling(name)] = found[_spelling(f"{owner}/{name}" if owner else name)] = named
    return found
