"""Reads the names and values that users give into a scenario's fields, and says what is wrong with bad ones."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field
from numbers import Number
from typing import Any

from emulator.common.errors import InputError, blaming, unknown_name
from emulator.common.text import fold
from emulator.common.vocabulary import not_modelled, our_spelling
from emulator.hardware.calibration import Calibration
from emulator.scenario import kinds
from emulator.scenario.fields import BASELINE_SETUP, FIELDS, Scenario, flag
from emulator.trace.schema import Trace

MAX_CHARACTERS, MAX_ITEMS = 4096, 64
_OBJECTS: dict[str, type] = {"trace": Trace, "calibration": Calibration}
_PLAIN_WORDS = ("yes", "no", "none", "all", "full")
_BY_FOLD = {fold(name): name for name in FIELDS}


def make_scenario(values: Mapping[str, object]) -> Scenario:
    return Scenario(**parse_fields(values))


def parse_fields(values: Mapping[str, object]) -> dict[str, Any]:
    """Gives checked values by their proper names, without the empty ones."""
    parsed = {}
    for key, value in values.items():
        name = field_name(key)
        with blaming(flag(name)):
            parsed[name] = parse_field(name, value)
    return {name: value for name, value in parsed.items() if value is not None}


def parse_changes(pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """Reads changes for `Scenario.but`. An empty value stays, as None, for the default. Methods add up."""
    changes: dict[str, Any] = {}
    for key, value in pairs:
        name = field_name(key)
        parsed = parse_field(name, value)
        if name == "seq_len":
            name, parsed = "input", parsed and f"seq:{parsed}"
        changes[name] = (changes.get(name) or ()) + parsed if name == "method" and parsed else parsed
    return changes


def is_field(name: str) -> bool:
    return fold(name) in _BY_FOLD


def field_name(name: str, others: Iterable[str] = ()) -> str:
    """Finds the field that `name` spells. `others` are further valid names to offer."""
    if fold(name) in ("batchsize", "batch"):
        raise InputError(
            "a batch size is ambiguous on several GPUs. Use batch_per_gpu (--batch-per-gpu) "
            "or global_batch (--global-batch)."
        )
    if not is_field(name):
        if advice := term_advice(name):
            raise InputError(f"unknown field {name!r}. {advice}")
        raise unknown_name("field", name, [*FIELDS, *others])
    return _BY_FOLD[fold(name)]


def plain_value(value: object) -> object:
    """Gives a NumPy, pandas or torch value as Python's own number or list."""
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value


def parse_field(name: str, value: Any) -> Any:
    """Gives None for an empty value, which means the default."""
    value = plain_value(value)
    if name == "model" and (isinstance(value, Mapping) or hasattr(value, "to_json_string")):  # a config
        return json.dumps(dict(value if isinstance(value, Mapping) else value.to_dict()), default=str)
    text = value.strip() if isinstance(value, str) else value
    if value is None or (isinstance(value, str | tuple | list) and not text):
        return None
    parsed = _parse_value(name, value)
    return setup_text(parse_setup(parsed)) if name == "baseline_setup" else parsed


def parse_setup(text: str | None) -> dict[str, Any]:
    """Reads the fields in a `baseline_setup`. An empty value stands for the default."""
    setup = {}
    for pair in re.split(r"\s+(?=[\w-]+=)", text.strip()) if text else ():
        key, equals, value = pair.partition("=")
        if not equals or field_name(key) not in BASELINE_SETUP:
            raise InputError(f"takes FIELD=VALUE for {', '.join(BASELINE_SETUP)}. Write it like link=pcie4.")
        setup[field_name(key)] = parse_field(field_name(key), value)
    return setup


def setup_text(setup: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={'' if value is None else value}" for name, value in setup.items())


def _parse_value(name: str, value: object) -> Any:
    """Reads a value by its field's kind. If the kind refuses another tool's term, the error names ours."""
    kind = FIELDS[name].metadata["kind"]
    _check_type(name, value, kind)
    try:
        parsed = kind.parse(value)
    except InputError:
        if isinstance(value, str) and (advice := term_advice(value)):
            raise InputError(f"{value!r} is not one of its values. {advice}") from None
        raise
    if name == "method":  # methods are looked up later, where the other fields are out of sight
        for term in (item.partition(":")[0] for item in parsed or () if isinstance(item, str)):
            known = _is_method(term) or fold(term).endswith("checkpointing")
            if not known and (advice := term_advice(term)):
                raise InputError(f"unknown method {term!r}. {advice}")
    return parsed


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


def term_advice(term: str, fields: Mapping[str, Field[Any]] = FIELDS) -> str | None:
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
    if value and name in ("input", "network"):
        return f"Use {flag(name)}, as in {flag(name)} {value}."
    return f"Use {flag(name)} {value or fields[name].metadata['kind'].metavar}."
