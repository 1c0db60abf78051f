"""Scenario and runs files: CSV, or YAML holding a list of scenarios."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from emulator.analysis.scenario import (
    DURATION,
    FIELDS,
    MILLISECONDS,
    Scenario,
    field_name,
    flag,
    is_field,
    parse_field,
    rivals,
)
from emulator.common.documents import parse_yaml
from emulator.common.errors import InputError
from emulator.common.files import PathLike, read_text
from emulator.common.tables import MAX_ROWS, parse_table
from emulator.common.text import fold

VERSION = 1
_LABELS = ("machine", "source", "note")
_MEASURED = {"measured_ms": MILLISECONDS, "measured_epoch": DURATION}
_CARRIED = {fold(name): name for name in (*_LABELS, *_MEASURED, "measured_memory_mib")}
_PATHS = ("trace", "calibration", "schedule", "gpu", "baseline_gpu")


@dataclass(frozen=True)
class Row:
    where: str
    scenario: Scenario
    carried: dict[str, str] = field(default_factory=dict)
    """`machine`, `source`, `note` and `measured_*`, which never influence a prediction."""
    error: InputError | None = None

    def fault(self, error: InputError) -> InputError:
        """`error`, placed at this row."""
        return InputError(str(error), self.where)

    def measured(self, name: str) -> float | None:
        """`measured_ms` or `measured_epoch`, in seconds."""
        if name not in self.carried:
            return None
        try:
            figure: float = _MEASURED[name].parse(self.carried[name])
        except InputError as error:
            raise error.at(f"{self.where}, {name}") from None
        return figure / 1e3 if name == "measured_ms" else figure


def _is_carried(name: str) -> bool:
    return fold(name) in _CARRIED or fold(name).startswith("measured")


def _column(name: str) -> str:
    return _CARRIED.get(fold(name), name) if _is_carried(name) else field_name(name, _CARRIED.values())


def read_scenarios(path: PathLike) -> list[Row]:
    """Every row, in order. A bad row carries its error; a bad file raises."""
    text, name = read_text(path), str(path)
    is_yaml = name.lower().endswith((".yaml", ".yml", ".json"))
    rows = list(_yaml_rows(text, name) if is_yaml else _csv_rows(text, name))
    if not rows:
        raise InputError("has no scenarios. Add a row under the header.", name)
    return rows


def _csv_rows(text: str, name: str) -> Iterator[Row]:
    table = parse_table(text, name, lambda cell: is_field(cell) or fold(cell) in _CARRIED)
    try:
        columns = [_column(each) if each else "" for each in table.header]
        if repeated := next((each for each in columns if each and columns.count(each) > 1), None):
            raise InputError(f"the column {repeated!r} appears twice. Keep one.")
    except InputError as error:
        raise error.at(f"{name}, line {table.header_line}") from None
    whole = {each for each in columns if each in FIELDS and FIELDS[each].metadata["kind"].metavar == "N"}
    needed = max((index + 1 for index, each in enumerate(columns) if each in FIELDS), default=0)
    for line, cells in table.rows:
        where = f"{name}, line {line}"
        stray = [cell for index, cell in enumerate(cells) if cell and not (columns[index:] or [""])[0]]
        if stray or len(cells) < needed:
            cause = (
                f"{stray[0][:40]!r} is under no column"
                if stray
                else "the row has fewer cells than the header"
            )
            fix = "Give every row a cell for each column, with quotes around any that holds a comma."
            yield Row(where, Scenario(), error=InputError(f"{cause}. {fix}", where))
            continue
        pairs = zip(columns, cells, strict=False)
        values = {
            key: cell if key in _LABELS else table.figure(cell, key in whole) for key, cell in pairs if cell
        }
        yield _row(values, where, name)


def _yaml_rows(text: str, name: str) -> Iterator[Row]:
    """A list of scenarios, one scenario, or `scenarios:` beside fields that they all share."""
    document = parse_yaml(text, name)
    document.check_format("scenario file", VERSION)
    entries, shared, path = document.data, {}, []
    if isinstance(entries, dict):
        shared = {key: value for key, value in entries.items() if fold(key) != "version"}
        path = [key for key in shared if fold(key) == "scenarios"][:1]
        entries = shared.pop(path[0]) if path else [{}]
    if not isinstance(entries, list) or len(entries) > MAX_ROWS:
        raise InputError(f"must hold a list of up to {MAX_ROWS:,} scenarios, like `- gpus: 4`.", name)
    for index, entry in enumerate(entries):
        where = document.where(*path, index)
        if isinstance(entry, dict):
            yield _row({**shared, **entry}, where, name)
        else:
            yield Row(where, Scenario(), error=InputError("a scenario needs fields, like `gpus: 4`.", where))


def _row(values: Mapping[str, Any], where: str, file: str) -> Row:
    fields, carried, key = {}, {}, ""
    try:
        for key, value in values.items():
            name = _column(key)
            if name in FIELDS:
                fields[name] = parse_field(name, value)
            elif value is not None:
                carried[name] = str(value)
        key = "method"
        if any(not isinstance(each, str) or ".py" in each.lower() for each in fields.get(key) or ()):
            raise InputError("a file may name only built-in methods. Give your own with --method.")
    except InputError as error:
        return Row(where, Scenario(), carried, InputError(error.message, f"{where}, {key}"))
    for name in _PATHS:  # a path is taken from the file's own folder, if it is there
        beside = os.path.join(Path(file).parent, fields.get(name) or "")
        if "." in (fields.get(name) or "") and os.path.isfile(beside):
            fields[name] = beside
    return Row(where, Scenario(**fields), carried)


def combine(
    rows: Iterable[Row], flags: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[list[Row], list[str]]:
    """Flags fill in what a row leaves out, and overrides replace what it says. Also returns warnings."""
    combined, overruled = [], {}
    for row in rows:
        own = row.scenario.given()
        filled = {name: value for name, value in flags.items() if not own.keys() & {name, *rivals(name)}}
        for name in flags.keys() - filled.keys() - overrides.keys():
            if own.get(name) != flags[name]:
                overruled[name] = (
                    f"The file overrules {flag(name)}. To override the file, use --set {name}=VALUE."
                )
        scenario = Scenario(**own, **filled).but(**overrides)
        combined.append(Row(row.where, scenario, row.carried, row.error))
    return combined, sorted(overruled.values())
