"""From the names and values that users give to a checked scenario.

`question` declares the fields and `kinds` reads their values. Other modules import all of it from here.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

from emulator.common.errors import InputError, unknown_name
from emulator.common.text import fold
from emulator.scenario import kinds
from emulator.scenario.kinds import DURATION, MAX_ACCUMULATION, MILLISECONDS, Kind
from emulator.scenario.mistakes import parse_value, term_advice
from emulator.scenario.question import (
    BASELINE,
    BASELINE_CONDITIONS,
    BASELINE_SETUP,
    DISTRIBUTED,
    EPOCH,
    FIELDS,
    LANGUAGE,
    LOOP,
    MACHINE,
    SHAPE,
    SHAPE_FIELDS,
    SPLIT,
    SPLIT_FIELDS,
    WORKLOAD,
    Scenario,
    alternatives,
)

__all__ = [
    "BASELINE",
    "BASELINE_CONDITIONS",
    "BASELINE_SETUP",
    "DISTRIBUTED",
    "DURATION",
    "EPOCH",
    "FIELDS",
    "LANGUAGE",
    "LOOP",
    "MACHINE",
    "MAX_ACCUMULATION",
    "MILLISECONDS",
    "SHAPE",
    "SHAPE_FIELDS",
    "SPLIT",
    "SPLIT_FIELDS",
    "WORKLOAD",
    "Kind",
    "Scenario",
    "alternatives",
    "field_name",
    "flag",
    "is_field",
    "make_scenario",
    "parse_changes",
    "parse_field",
    "parse_fields",
    "parse_setup",
    "plain_value",
    "setup_text",
]

_BY_FOLD = {fold(name): name for name in FIELDS}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_field(name: str) -> bool:
    return fold(name) in _BY_FOLD


def field_name(name: str, others: Iterable[str] = ()) -> str:
    """The field that `name` spells. `others` are further valid names to offer."""
    if fold(name) in ("batchsize", "batch"):
        raise InputError(
            "a batch size is ambiguous on several GPUs. Use batch_per_gpu (--batch-per-gpu) "
            "or global_batch (--global-batch)."
        )
    if not is_field(name):
        if advice := term_advice(name, FIELDS):
            raise InputError(f"unknown field {name!r}. {advice}")
        raise unknown_name("field", name, [*FIELDS, *others])
    return _BY_FOLD[fold(name)]


def plain_value(value: object) -> object:
    """A NumPy, pandas or torch value as Python's own number or list."""
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value


def parse_field(name: str, value: object) -> Any:
    """None for an empty value, which means the default."""
    value = plain_value(value)
    if name == "model" and (isinstance(value, Mapping) or hasattr(value, "to_json_string")):  # a config
        return json.dumps(
            dict(value if isinstance(value, Mapping) else cast(Any, value).to_dict()), default=str
        )
    if value is None or (
        isinstance(value, str | tuple | list) and not (value.strip() if isinstance(value, str) else value)
    ):
        return None
    is_shape = FIELDS[name].metadata["kind"] in (kinds.INPUT, kinds.TARGETS) and isinstance(
        value, list | tuple
    )
    if isinstance(value, list | tuple | dict | set | range) and name != "method" and not is_shape:
        raise InputError("takes one value here. To compare several, use `sweep`.")
    parsed = parse_value(name, value, FIELDS)
    return setup_text(parse_setup(parsed)) if name == "baseline_setup" else parsed


def parse_setup(text: object) -> dict[str, Any]:
    """The fields in a `baseline_setup`. An empty value stands for the default."""
    setup = {}
    for pair in re.split(r"\s+(?=[\w-]+=)", str(text).strip()):
        key, equals, value = pair.partition("=")
        if not equals or field_name(key) not in BASELINE_SETUP:
            raise InputError(f"takes FIELD=VALUE for {', '.join(BASELINE_SETUP)}. Write it like link=pcie4.")
        setup[field_name(key)] = parse_field(field_name(key), value)
    return setup


def setup_text(setup: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={'' if value is None else value}" for name, value in setup.items())


def parse_fields(values: Mapping[str, object]) -> dict[str, Any]:
    """Checked values by their proper names, without the empty ones."""
    parsed = {}
    for key, value in values.items():
        name = field_name(key)
        try:
            parsed[name] = parse_field(name, value)
        except InputError as error:
            raise error.at(flag(name)) from None
    return {name: value for name, value in parsed.items() if value is not None}


def parse_changes(pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """For `Scenario.but`. An empty value stays, as None, and goes back to the default. Methods add up."""
    changes: dict[str, Any] = {}
    for key, value in pairs:
        name = field_name(key)
        parsed = parse_field(name, value)
        if name == "seq_len":
            name, parsed = "input", parsed and f"seq:{parsed}"
        changes[name] = (changes.get(name) or ()) + parsed if name == "method" and parsed else parsed
    return changes


def make_scenario(values: Mapping[str, object]) -> Scenario:
    return Scenario(**parse_fields(values))
