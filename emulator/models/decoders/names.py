"""Finds the decoder that a scenario's `model` means: a config.json, a named model, or a block type."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path
from typing import Any, get_args

from emulator.common.documents import read_yaml
from emulator.common.errors import InputError
from emulator.common.files import data_folder
from emulator.common.text import fold
from emulator.models.builtin import builtin_names
from emulator.models.decoders.config import from_config, read_decoder
from emulator.models.decoders.config_keys import DEFAULTS
from emulator.models.decoders.shapes import Shape, from_shape, reshaped
from emulator.models.decoders.spec import Decoder
from emulator.trace.schema import Family, Record

BLOCKS = ("llama", "gpt")
_SAME_SHAPE = re.compile(r"instruct|chat|(hf|it)$|(?<![^/])meta(?=llama[^/]*$)")
"""Parts of a folded name that say nothing about the shape."""


class NamedModel(Record, frozen=True):
    name: str
    source: str
    config: dict[str, Any]
    hub: str = ""
    aliases: tuple[str, ...] = ()


def find_decoder(model: str, shape: Shape) -> Decoder | None:
    """None if `model` names no decoder. `shape` holds the scenario's fields, which override the model's.

    A name wins over a folder that is called the same, unless it has a slash in it.
    """
    if fold(model) in BLOCKS:
        return from_shape(fold(model), shape)
    if fold(model) in _older_names():
        return None
    is_folder = os.path.isdir(model)
    is_path = model.lower().endswith(".json") or ("/" in model and is_folder)
    if not is_path and (named := _by_spelling().get(_spelling(model))):
        try:
            decoder = from_config(named.name, named.config)
        except InputError as error:
            raise error.at(named.name) from None
    elif is_path or is_folder:
        decoder = read_decoder(Path(model, "config.json") if is_folder else Path(model))
    else:
        return None
    return reshaped(decoder, shape)


def decoder_names() -> list[str]:
    """The named models. `BLOCKS` holds the other names that `find_decoder` takes."""
    return [each.name for each in named_models() if each.config["model_type"] in DEFAULTS]


@cache
def named_models() -> tuple[NamedModel, ...]:
    return read_yaml(data_folder("traces") / "decoders.yaml").convert(tuple[NamedModel, ...])


@cache
def _older_names() -> frozenset[str]:
    return frozenset(map(fold, (*builtin_names(), *get_args(Family))))


def _spelling(name: str) -> str:
    return _SAME_SHAPE.sub("", fold(name))


@cache
def _by_spelling() -> dict[str, NamedModel]:
    found = {}
    for each in named_models():
        owner, _, on_hub = each.hub.rpartition("/")
        for name in filter(None, (each.name, on_hub, *each.aliases)):
            found[_spelling(name)] = found[_spelling(f"{owner}/{name}" if owner else name)] = each
    return found
