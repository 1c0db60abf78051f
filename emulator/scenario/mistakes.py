"""Says what is wrong with a value of the wrong type, or with a term from another tool."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import Field
from numbers import Number
from typing import Any

from emulator.common.errors import InputError
from emulator.common.text import fold
from emulator.common.vocabulary import not_modelled, our_spelling
from emulator.hardware.calibration import Calibration
from emulator.scenario import kinds
from emulator.trace.schema import Trace

MAX_CHARACTERS, MAX_ITEMS = 4096, 64
_OBJECTS: dict[str, type] = {"trace": Trace, "calibration": Calibration}
_PLAIN_WORDS = ("yes", "no", "none", "all", "full")
Fields = Mapping[str, Field[Any]]


def _check_type(name: str, value: object, kind: kinds.Kind) -> None:
    """Parsers read `str(value)`, which must be short and say what the value is."""
    items, metavar = kinds.listed(value), kind.metavar
    is_shape = kind in (kinds.INPUT, kinds.TARGETS) and items is value
    if isinstance(value, list | tuple | dict | set | range) and name != "method" and not is_shape:
        raise InputError("takes one value here. To compare several, use `sweep`.")
    if len(items) > MAX_ITEMS:
        raise InputError(f"is past the limit of {MAX_ITEMS} items. Give fewer.")
    for item in items:
        if isinstance(item, str) and len(item) > MAX_CHARACTERS:
            raise InputError(f"is past the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
        if isinstance(item, int) and item.bit_length() > 256:
            raise InputError("is out of range. Give a smaller number.")
        if not (isinstance(item, (str, os.PathLike, _OBJECTS.get(name, str))) or _fits(name, item, metavar)):
            wanted = {"FILE": "a path", "N": "a whole number", "NAME": "a name"}.get(metavar, metavar)
            fix = " For a model of your own, give an nn.Module or a config as `model`."
            raise InputError(
                f"cannot be of type {type(item).__name__}. Give {wanted}."
                + fix * (name in ("model", "trace") and callable(item))
            )


def _fits(name: str, item: object, metavar: str) -> bool:
    if name == "method":
        return hasattr(item, "apply") or hasattr(item, "match")
    if metavar == "FILE" or isinstance(item, bytes | bytearray) or callable(item):
        return False
    if isinstance(item, bool):
        return metavar != "NAME"
    spells_itself = type(item).__module__ == "torch" or type(item).__str__ is not object.__str__
    return isinstance(item, Number) or spells_itself


def _is_method(name: str) -> bool:
    from emulator.methods.builtin import METHODS

    return fold(name) in map(fold, METHODS)


def term_advice(term: str, fields: Fields) -> str | None:
    """Gives a sentence on another tool's term: how `fields` spell it, or that it is not modelled."""

    def exists(name: str, value: str) -> bool:
        if name not in fields or (name == "method" and not _is_method(value)):
            return False
        try:
            return not value or fields[name].metadata["kind"].parse(value) is not None
        except InputError:
            return False

    # A term such as `bf16` may be one field's own value.
    choices = ((name, value) for name in fields for value in fields[name].metadata["kind"].metavar.split("|"))
    own = (choice for choice in choices if fold(choice[1]) == fold(term) and choice[1] not in _PLAIN_WORDS)
    if not (found := our_spelling(term, exists) or next((choice for choice in own if exists(*choice)), None)):
        return not_modelled(term)
    name, value = found
    flag = f"--{name.replace('_', '-')}"
    if value and name in ("input", "network"):
        return f"Use {flag}, as in {flag} {value}."
    return f"Use {flag} {value or fields[name].metadata['kind'].metavar}."


def parse_value(name: str, value: object, fields: Fields) -> Any:
    """Reads a value by its field's kind. If the kind refuses another tool's term, the error names ours."""
    kind = fields[name].metadata["kind"]
    _check_type(name, value, kind)
    try:
        parsed = kind.parse(value)
    except InputError:
        if isinstance(value, str) and (advice := term_advice(value, fields)):
            raise InputError(f"{value!r} is not one of its values. {advice}") from None
        raise
    if name == "method":  # methods are looked up later, where the other fields are out of sight
        for term in (item.partition(":")[0] for item in parsed or () if isinstance(item, str)):
            known = _is_method(term) or fold(term).endswith("checkpointing")
            if not known and (advice := term_advice(term, fields)):
                raise InputError(f"unknown method {term!r}. {advice}")
    return parsed
