"""Scenario and runs files: CSV, or YAML holding a list of scenarios."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from emulator.common.documents import parse_yaml
from emulator.common.errors import InputError, blaming
from emulator.common.files import MAX_TEXT_BYTES, PathLike, read_text
from emulator.common.tables import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, parse_table
from emulator.common.text import fold
from emulator.common.units import decimal_marks, plain_figure
from emulator.scenario.columns import Column, is_carried, key_name, known_column, read_columns, row_lines
from emulator.scenario.defaults import complete
from emulator.scenario.fields import FIELDS, Scenario, alternatives, flag
from emulator.scenario.kinds import DURATION, MILLISECONDS
from emulator.scenario.overrides import overridden
from emulator.scenario.pace import parse_pace
from emulator.scenario.parsing import field_name, is_field, parse_field

VERSION = 1
_Settle = Callable[[str, bool], str]
"""Rewrites a figure whose one mark could be for decimals or thousands, given whether it is a count."""
_Place = Callable[[str], str]
"""Gives a key's own line, in YAML."""
_MEASURED = {"measured_ms": MILLISECONDS, "measured_epoch": DURATION}
_PATHS = ("trace", "calibration", "schedule", "gpu", "baseline_gpu", "model")
_STANDS_FOR = {"model": ("model", "trace"), "gpu": ("gpu", "trace", "calibration")}
"""A table that names a model or a GPU for some rows must give every row one of these fields."""


@dataclass(frozen=True)
class Row:
    where: str
    scenario: Scenario
    carried: dict[str, str] = field(default_factory=dict)
    """`machine`, `source`, `note` and `measured_*`, which never influence a prediction."""
    error: InputError | None = None
    named: tuple[str, ...] = ()
    """Which of `model` and `gpu` some row of its table names."""

    @property
    def timed(self) -> bool:
        return not _MEASURED.keys().isdisjoint(self.carried)

    def fault(self, error: InputError) -> InputError:
        """Places `error` at this row."""
        return InputError(str(error), self.where)

    def measured(self, name: str) -> float | None:
        """Gives `measured_ms` or `measured_epoch`, in seconds."""
        if name not in self.carried:
            return None
        with blaming(f"{self.where}, {name}"):
            if name == "measured_ms" and (pace := parse_pace(self.carried[name])) and pace.per != "step":
                full = complete(self.scenario)
                return pace.step_seconds(full.global_batch, full.input)
            figure: float = _MEASURED[name].parse(self.carried[name])
        return figure / 1e3 if name == "measured_ms" else figure


def read_scenarios(path: PathLike) -> list[Row]:
    """Gives every row, in order. A bad row carries its error; a bad file raises."""
    text, name = read_text(path), str(path)
    if Path(name).suffix:
        is_yaml = name.lower().endswith((".yaml", ".yml", ".json"))
    else:  # such as standard input
        starts_as_yaml = re.match(r"\s*(#.*\n\s*)*(- |[\[{]|---)", text[:4096])
        is_yaml = bool(starts_as_yaml or re.search(r"(?im)^scenarios:", text))
    rows = list(_yaml_rows(text, name) if is_yaml else _csv_rows(text, name))
    if not rows:
        raise InputError("has no scenarios. Add a row under the header.", name)
    spellings: dict[str, str] = {}
    for carried in (row.carried for row in rows if "machine" in row.carried):
        label = " ".join(unicodedata.normalize("NFKC", carried["machine"]).casefold().split())
        carried["machine"] = spellings.setdefault(label, carried["machine"])
    return rows


def _csv_rows(text: str, name: str) -> Iterator[Row]:
    table = parse_table(text, name, lambda cell: known_column(cell) is not None)
    with blaming(f"{name}, line {table.header.number}"):
        columns = read_columns(table.header.cells, table.rows)
    lines = [
        (line, dict(zip(columns, line.cells, strict=False)), fault)
        for line, fault in row_lines(table, columns, name)
    ]
    figures = (
        (column.with_unit(cell), column.whole)
        for _, cells, fault in lines
        for column, cell in cells.items()
        if column.holds_figures and not fault
    )
    settle = partial(plain_figure, marks=decimal_marks(figures), delimiter=table.delimiter)
    filled = {column.name for _, cells, _ in lines for column, cell in cells.items() if cell}
    named = tuple(key for key in _STANDS_FOR if key in filled)
    for line, cells, fault in lines:
        where = f"{name}, line {line.number}"
        values = {column.name: column.with_unit(cell) for column, cell in cells.items() if cell}
        values.pop("index", None)
        yield _bad_row(fault, where) if fault else replace(_row(values, settle, where, name), named=named)


def _bad_row(cause: str, where: str) -> Row:
    return Row(where, Scenario(), error=InputError(cause, where))


def _yaml_rows(text: str, name: str) -> Iterator[Row]:
    """Reads a list of scenarios, one scenario, or `scenarios:` beside fields that they all share."""
    document = parse_yaml(text, name)
    document.check_format("scenario file", VERSION)
    entries, shared, path = document.data, {}, []
    if isinstance(entries, dict):
        shared = {key: value for key, value in entries.items() if fold(key) != "version"}
        path = [key for key in shared if fold(key) == "scenarios"][:1]
        entries = shared.pop(path[0]) if path else [{}]
    if not isinstance(entries, list) or len(entries) > MAX_ROWS:
        raise InputError(f"must hold a list of up to {MAX_ROWS:,} scenarios, like `- gpus: 4`.", name)
    settle = partial(plain_figure, marks=document.marks)
    common = _row(shared, settle, name, name, document.where)
    if common.error and path:  # it would be the same error in every row
        raise common.error
    keys = {key for entry in (shared, *entries) if isinstance(entry, dict) for key in entry}
    repeated = len(entries) * sum(map(len, common.carried.values()))
    if len(keys) > MAX_COLUMNS or len(keys) * len(entries) > MAX_CELLS or repeated > MAX_TEXT_BYTES:
        limits = f"{MAX_COLUMNS} columns, {MAX_CELLS:,} cells or 32 MiB"
        raise InputError(f"as a table, this is past the limit of {limits}. Split it.", name)
    for index, entry in enumerate(entries):
        where = document.where(*path, index)
        if not isinstance(entry, dict):
            yield _bad_row("a scenario needs fields, like `gpus: 4`.", where)
            continue
        own = _row(entry, settle, where, name, partial(document.where, *path, index))
        emptied = {field_name(key): None for key in entry if is_field(key)}
        scenario = common.scenario.but(**emptied | own.scenario.given())
        yield Row(where, scenario, common.carried | own.carried, common.error or own.error)


def _row(
    values: Mapping[str, Any], settle: _Settle, where: str, file: str, place: _Place | None = None
) -> Row:
    fields, key = {}, ""
    carried = {
        key_name(key): str(value) for key, value in values.items() if is_carried(key) and value is not None
    }
    try:
        for key, value in values.items():
            column = Column(name := key_name(key))
            if name in fields:
                raise InputError("is given twice. Keep one.")
            if column.holds_figures and type(value) in (str, float) and name != "measured_memory_mib":
                value = settle(str(value), column.whole)
            if name.endswith("torch_version") and isinstance(value, str):
                value = value.replace(",", ".")
            if name == "baseline_epoch" and place and re.fullmatch(r"[\d.]+", str(value)):
                value = f"{value}s"  # in YAML, as in Python, a bare number is seconds
            if name in FIELDS:
                fields[name] = parse_field(name, value)
            elif value is not None:
                carried[name] = str(value)
        key = "method"
        if any(not isinstance(item, str) or ".py" in item.lower() for item in fields.get(key) or ()):
            raise InputError("a file may name only built-in methods. Give your own with --method.")
    except InputError as error:
        line = place(key) if place else where
        return Row(where, Scenario(), carried, InputError(error.message, f"{line}, {key}"))
    for name in _PATHS:  # a path is taken from the file's own folder, if it is there
        path = fields.get(name) or ""
        beside = os.path.join(Path(file).parent, path)
        if ("." in path or "/" in path) and os.path.exists(re.sub(r"(?<=\.py):\w+$", "", beside)):
            fields[name] = beside
    return Row(where, Scenario(**fields), carried)


def combine(
    rows: Iterable[Row], flags: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[list[Row], list[str]]:
    """Flags fill in what a row leaves out, and overrides replace what it says. Also returns warnings."""
    combined, warnings, overruled = [], set(), set[str]()
    for row in rows:
        own = row.scenario.given()
        # Without a total, the number of nodes and their size are not two ways to say one thing.
        both = set() if "gpus" in own or "gpus" in flags else {"nodes", "gpus_per_node"}
        filled = {
            name: value
            for name, value in flags.items()
            if name not in own and not (own.keys() - both) & set(alternatives(name))
        }
        overruled |= {name for name in flags.keys() - {*filled, *overrides} if own.get(name) != flags[name]}
        scenario, moved = overridden(Scenario(**own, **filled), overrides)
        warnings.update(moved)
        combined.append(refusing_blanks(replace(row, scenario=scenario)))
    for name in overruled:
        warnings.add(f"The file overrules {flag(name)}. To override the file, use --set {name}=VALUE.")
    return combined, sorted(warnings)


def refusing_blanks(row: Row) -> Row:
    """A spreadsheet saves merged cells as one value and blanks, which must not become the default model or GPU."""
    for name in () if row.error else row.named:
        if row.scenario.given().keys().isdisjoint(_STANDS_FOR[name]):
            cause = f"other rows name a {name}, and this one does not. Were cells merged?"
            fix = f"Fill in every row, or give the {name} of the empty ones with {flag(name)}."
            return replace(row, error=InputError(f"{cause} {fix}", row.where))
    return row
