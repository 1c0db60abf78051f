"""Scenario and runs files: CSV, or YAML holding a list of scenarios."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from emulator.common.documents import parse_yaml
from emulator.common.errors import InputError
from emulator.common.files import MAX_TEXT_BYTES, PathLike, read_text
from emulator.common.tables import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, Line, parse_table
from emulator.common.text import fold
from emulator.common.units import decimal_marks, plain_figure
from emulator.scenario.columns import (
    Column,
    cells_needed,
    has_split_cell,
    is_carried,
    is_numbered,
    key_name,
    known_column,
    read_columns,
    row_lines,
)
from emulator.scenario.defaults import complete
from emulator.scenario.fields import (
    BASELINE_CONDITIONS,
    BASELINE_SETUP,
    DURATION,
    FIELDS,
    MILLISECONDS,
    Scenario,
    alternatives,
    field_name,
    flag,
    is_field,
    parse_field,
    parse_setup,
    setup_text,
)
from emulator.scenario.pace import parse_pace

VERSION = 1
_Settle = Callable[[str, bool], str]
"""Rewrites a figure whose one mark could be for decimals or thousands, given whether it is a count."""
_MEASURED = {"measured_ms": MILLISECONDS, "measured_epoch": DURATION}
_SUMMARIES = ("total", "totals", "subtotal", "grandtotal", "sum", "mean", "median", "average")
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
        """`error`, placed at this row."""
        return InputError(str(error), self.where)

    def measured(self, name: str) -> float | None:
        """`measured_ms` or `measured_epoch`, in seconds."""
        if name not in self.carried:
            return None
        try:
            if name == "measured_ms" and (pace := parse_pace(self.carried[name])) and pace.per != "step":
                full = complete(self.scenario)
                return pace.step_seconds(full.global_batch, full.input)
            figure: float = _MEASURED[name].parse(self.carried[name])
        except InputError as error:
            raise error.at(f"{self.where}, {name}") from None
        return figure / 1e3 if name == "measured_ms" else figure


def read_scenarios(path: PathLike) -> list[Row]:
    """Every row, in order. A bad row carries its error; a bad file raises."""
    text, name = read_text(path), str(path)
    is_yaml = name.lower().endswith((".yaml", ".yml", ".json"))
    if not Path(name).suffix:  # such as standard input
        is_yaml = bool(
            re.match(r"\s*(#.*\n\s*)*(- |[\[{]|---)", text[:4096]) or re.search(r"(?im)^scenarios:", text)
        )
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
    try:
        columns = read_columns(table.header.cells, table.rows)
    except InputError as error:
        raise error.at(f"{name}, line {table.header.number}") from None
    lines = row_lines(table, columns, name)
    needed = cells_needed(columns)
    ragged = len(lines) == 1 or len({len(line.cells) for line in lines}) > 1
    summaries = {line.number for line in takewhile(_is_summary, reversed(lines))}

    def fault(line: Line) -> str | None:
        cells = line.cells
        stray = [cell for i, cell in enumerate(cells) if cell and not (i < len(columns) and columns[i].name)]
        fix = "Give every row a cell for each column, with quotes around any that holds a comma."
        if stray:
            return f"{stray[0][:40]!r} is under no column. {fix}"
        if len(cells) < needed:
            return f"the row has fewer cells than the header. {fix}"
        if ragged and cells[len(columns) :] and has_split_cell(cells, columns, table.delimiter):
            return f"the row has more cells than the header. {fix}"
        if line.number in summaries or fold(cells[0]) == "subtotal":
            return f"{cells[0]!r} looks like a spreadsheet's summary, not a scenario. Remove the row, or rename it."
        if line.commented and not is_numbered(line):
            return "this could be a comment, or a row whose label starts with #. Remove the line or the #."
        return None

    faults = list(map(fault, lines))
    figures = (
        (column.with_unit(cell), column.whole)
        for line, cause in zip(lines, faults, strict=True)
        for column, cell in zip(columns, line.cells, strict=False)
        if column.holds_figures and not cause
    )
    settle = partial(plain_figure, marks=decimal_marks(figures), delimiter=table.delimiter)
    named = {column.name for line in lines for column, cell in zip(columns, line.cells, strict=False) if cell}
    for line, cause in zip(lines, faults, strict=True):
        where = f"{name}, line {line.number}"
        if cause:
            yield Row(where, Scenario(), error=InputError(cause, where))
        else:
            row = _table_row(zip(columns, line.cells, strict=False), settle, where, name)
            yield replace(row, named=tuple(key for key in _STANDS_FOR if key in named))


def _is_summary(line: Line) -> bool:
    return fold(line.cells[0]).rstrip(":") in _SUMMARIES


def _table_row(cells: Iterable[tuple[Column, str]], settle: _Settle, where: str, file: str) -> Row:
    values = {
        column.name: column.with_unit(cell) for column, cell in cells if cell and column.name != "index"
    }
    return _row(values, settle, where, file)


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
    settle = partial(plain_figure, marks=document.marks)
    common = _row(shared, settle, name, name, document.where)
    if common.error and path:  # it would be the same error in every row
        raise common.error
    keys = {key for entry in (shared, *entries) if isinstance(entry, dict) for key in entry}
    repeated = len(entries) * sum(map(len, common.carried.values()))
    if len(keys) > MAX_COLUMNS or len(keys) * len(entries) > MAX_CELLS or repeated > MAX_TEXT_BYTES:
        raise InputError(
            f"as a table, this is past the limit of {MAX_COLUMNS} columns, {MAX_CELLS:,} cells or 32 MiB. Split it.",
            name,
        )
    for index, entry in enumerate(entries):
        where = document.where(*path, index)
        if not isinstance(entry, dict):
            yield Row(where, Scenario(), error=InputError("a scenario needs fields, like `gpus: 4`.", where))
            continue
        own = _row(entry, settle, where, name, partial(document.where, *path, index))
        given = own.scenario.given()
        emptied = {field_name(key): None for key in entry if is_field(key)}
        scenario = common.scenario.but(**{**emptied, **given})
        yield Row(where, scenario, common.carried | own.carried, common.error or own.error)


def _row(
    values: Mapping[str, Any],
    settle: _Settle,
    where: str,
    file: str,
    place: Callable[[str], str] | None = None,
) -> Row:
    """`place` gives a key's own line, in YAML."""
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
        return Row(
            where, Scenario(), carried, InputError(error.message, f"{place(key) if place else where}, {key}")
        )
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
    combined, warnings = [], set()
    for row in rows:
        own = row.scenario.given()
        # Without a total, the number of nodes and their size are not two ways to say one thing.
        both = set() if "gpus" in own or "gpus" in flags else {"nodes", "gpus_per_node"}
        filled = {
            name: value
            for name, value in flags.items()
            if name not in own and not (own.keys() - both) & set(alternatives(name))
        }
        for name in flags.keys() - filled.keys() - overrides.keys():
            if own.get(name) != flags[name]:
                warnings.add(
                    f"The file overrules {flag(name)}. To override the file, use --set {name}=VALUE."
                )
        scenario, moved = overridden(Scenario(**own, **filled), overrides)
        warnings.update(moved)
        combined.append(refusing_blanks(replace(row, scenario=scenario)))
    return combined, sorted(warnings)


def refusing_blanks(row: Row) -> Row:
    """A spreadsheet saves merged cells as one value and blanks, which must not become the default model or GPU."""
    for name in () if row.error else row.named:
        if row.scenario.given().keys().isdisjoint(_STANDS_FOR[name]):
            cause = f"other rows name a {name}, and this one does not. Were cells merged?"
            fix = f"Fill in every row, or give the {name} of the empty ones with {flag(name)}."
            return replace(row, error=InputError(f"{cause} {fix}", row.where))
    return row


def overridden(scenario: Scenario, overrides: Mapping[str, Any]) -> tuple[Scenario, list[str]]:
    """The scenario after --set, and warnings. A baseline keeps the conditions that the scenario stated."""
    changed = scenario.but(**overrides)
    times = ("baseline_ms", *alternatives("baseline_ms"))
    if not (scenario.has_baseline and changed.has_baseline) or any(map(overrides.get, times)):
        return changed, []
    batch = scenario.batch_per_gpu
    if scenario.global_batch:
        batch = -(-scenario.global_batch // (scenario.baseline_accumulation or scenario.accumulation or 1))
        batch = scenario.batch_per_gpu or -(-batch // (scenario.baseline_gpus or 1))
    stated = {name: (f"baseline_{name}", getattr(scenario, name)) for name in BASELINE_CONDITIONS}
    stated |= dict.fromkeys(("batch_per_gpu", "global_batch"), ("baseline_batch", batch))
    warnings = []
    if (changed.baseline_gpus or 1) > 1 and (
        joined := [name for name in BASELINE_SETUP if name in overrides]
    ):
        setup = {name: getattr(scenario, name) for name in joined}
        setup |= parse_setup(changed.baseline_setup) if changed.baseline_setup else {}
        changed = replace(changed, baseline_setup=setup_text(setup))
    for name, value in overrides.items():
        if value in (None, getattr(scenario, name)):
            continue
        twin, before = stated.get(name, (None, None))
        if twin and getattr(changed, twin):
            continue
        if twin and before is not None:
            changed = replace(changed, **{twin: before})
        elif (
            twin or name in ("model", "trace") or (name in ("samples", "dataset") and changed.baseline_epoch)
        ):
            fix = f" If it was not, add {flag(twin)}." if twin else ""
            warnings.append(
                f"The baseline is taken to have been measured with the {name} that --set gives.{fix}"
            )
    return changed, warnings
