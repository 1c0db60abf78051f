"""What the columns of a scenario table are, and which of its lines are rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from msgspec import Struct

from emulator.common.errors import InputError
from emulator.common.tables import OPEN_QUOTE, Line, TextTable
from emulator.common.text import fold
from emulator.scenario.fields import FIELDS
from emulator.scenario.parsing import field_name, is_field, parse_field

LABELS = ("machine", "source", "note", "notes", "comment", "comments", "remark", "remarks", "description")
_MEASURED = ("measured_ms", "measured_epoch", "measured_memory_mib")
_CARRIED = {fold(name): name for name in (*LABELS, *_MEASURED)}
_REMARKS = ("name", "id", "label")
_FIGURES = ("N", "MS", "TIME", "RATE", "SHARE", "FACTOR", "MIB")
_SUMMARIES = ("total", "totals", "subtotal", "grandtotal", "sum", "mean", "median", "average")
_WITH_UNIT = r"(.{1,60}?)(?: *[(\[] *(.{1,20}?) *[)\]]| in (\S{1,20}))"
_UNITS = r"[uµm]?s|secs?|seconds|min|minutes|h|hours|%|[kKMBT]|[GM][Bb]/s"
_PER_SECOND = r"(?i)(samples|images|img|it?ems)/s(ec)?"


class Column(Struct, frozen=True):
    name: str = ""
    unit: str = ""
    """From the header, for the cells that have none."""

    @property
    def _metavar(self) -> str:
        return str(FIELDS[self.name].metadata["kind"].metavar) if self.name in FIELDS else ""

    @property
    def holds_figures(self) -> bool:
        return self._metavar in _FIGURES or self.name in _MEASURED

    @property
    def whole(self) -> bool:
        return self._metavar == "N"

    def with_unit(self, cell: str) -> str:
        return f"{cell} {self.unit}" if self.unit and re.fullmatch(r"[\d.,+eE -]+", cell) else cell


def is_carried(name: str) -> bool:
    return fold(name) in _CARRIED or fold(name).startswith("measured")


def key_name(name: str) -> str:
    """Finds the field, or the label that is carried along, that `name` spells."""
    if is_carried(name):
        return _CARRIED.get(fold(name), name)
    if fold(name) in _REMARKS:
        raise InputError(f"unknown field {name!r}. Text of your own goes under 'note'.")
    return field_name(name, (*LABELS[:3], *_MEASURED))


def _known(name: str) -> bool:
    return is_field(name) or fold(name) in _CARRIED


def known_column(header: str) -> Column | None:
    """A header may hold a unit, as `Baseline (ms)` and `params [M]` do."""
    if _known(header):
        return Column(key_name(header))
    if not (match := re.fullmatch(_WITH_UNIT, header)):
        return None
    name, unit = match[1], match[2] or match[3]
    if _known(name + unit):
        return Column(key_name(name + unit))
    if _known(name) and re.fullmatch(_UNITS, unit):
        return Column(key_name(name), unit)
    if fold(name) in ("baseline", "baselinethroughput") and re.fullmatch(_PER_SECOND, unit):
        return Column("baseline_throughput")
    return None


def read_columns(header: Sequence[str], rows: Sequence[Line]) -> list[Column]:
    if "step_seconds" in header:
        fix = "To ask again, keep only the scenario's columns, which come before step_seconds."
        raise InputError(f"this holds answers, as --csv writes them. {fix}")
    columns = [Column("index")] if _is_index(header[0], rows) else []
    columns += [known_column(cell) or Column(cell and key_name(cell)) for cell in header[len(columns) :]]
    names = [column.name for column in columns if column.name]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"the column {repeated!r} appears twice. Keep one.")
    return columns


def _is_index(header: str, rows: Sequence[Line]) -> bool:
    """Recognises the row numbers that pandas and R write. Others, like 2, 4, 8, may be an unnamed field."""
    cells = [row.cells[0] for row in rows if not row.commented]
    if fold(header) not in ("", "unnamed:0", "index", "#") or not all(map(str.isdecimal, cells)):
        return False
    return bool(header) or "0" in cells or cells == [str(index + 1) for index in range(len(cells))]


def _fits(column: Column, cell: str) -> bool:
    try:
        return column.name in FIELDS and parse_field(column.name, cell) is not None
    except InputError:
        return False


def _looks_like_row(cells: Sequence[str], columns: Sequence[Column]) -> bool:
    """Tells whether it has a cell for every field, and most of them are values of their fields."""
    fields = [index for index, column in enumerate(columns) if column.name in FIELDS]
    if len(cells) <= max([1, *fields]):
        return False
    filled = [index for index in fields if cells[index]]
    return 2 * sum(_fits(columns[index], cells[index]) for index in filled) > len(filled) or not filled


def _cells_needed(columns: Sequence[Column]) -> int:
    """Counts the cells up to the last one that holds a field."""
    return max((index + 1 for index, column in enumerate(columns) if column.name in FIELDS), default=0)


def _could_be_row(cells: Sequence[str], columns: Sequence[Column]) -> bool:
    """A line with mistakes in it counts too, if it is wide enough and has a figure where one belongs."""
    figure = any(
        column.holds_figures and cell[:1].isdigit() for column, cell in zip(columns, cells, strict=False)
    )
    shifted = len(cells) > len(columns) and any(map(str.isdecimal, cells))
    return (len(cells) >= _cells_needed(columns) and figure) or shifted or _looks_like_row(cells, columns)


def _hides_rows(line: Line, columns: Sequence[Column], delimiter: str) -> bool:
    """Tells whether what reads as a row with a line break in a cell is several rows between two stray quotes."""
    lines = [[cell.strip(' "') for cell in text.split(delimiter)] for text in line.spanned]
    quoted = [part for cell in line.cells if "\n" in cell for part in cell.split(delimiter)]
    if len(quoted) >= len(columns) - 1 > 1 and re.search(r"(?m)^[\d.,]+$", "\n".join(quoted)):
        return True
    return sum(len(cells) >= len(columns) or _looks_like_row(cells, columns) for cells in lines) > 1


def _is_numbered(line: Line) -> bool:
    """Tells whether its `#` starts a label such as `#1`."""
    return bool(re.match(r"#\d", line.cells[0]))


def row_lines(table: TextTable, columns: Sequence[Column], name: str) -> Iterator[tuple[Line, str | None]]:
    """Yields the lines that are no comments, each with its fault if it has one.

    It refuses a table whose title or quotes hide something.
    """
    _check_title(table.title, columns, name)
    for line in table.rows:
        if line.spanned and _hides_rows(line, columns, table.delimiter):
            raise InputError(OPEN_QUOTE, f"{name}, line {line.number}")
    # Under a column of free text, `#` may start a label as well as a comment.
    labelled = columns[0].name not in (*FIELDS, "index")
    lines = [
        row
        for row in table.rows
        if not row.commented
        or (labelled and any(row.cells[1:]) and (_is_numbered(row) or _could_be_row(row.cells, columns)))
    ]
    needed, ragged = _cells_needed(columns), len(lines) == 1 or len({len(line.cells) for line in lines}) > 1
    ending = takewhile(lambda line: fold(line.cells[0]).rstrip(":") in _SUMMARIES, reversed(lines))
    summaries = {line.number for line in ending}
    named = {index for index, column in enumerate(columns) if column.name}
    fix = "Give every row a cell for each column, with quotes around any that holds a comma."
    for line in lines:
        cells, fault = line.cells, None
        if stray := [cell for index, cell in enumerate(cells) if cell and index not in named]:
            fault = f"{stray[0][:40]!r} is under no column. {fix}"
        elif len(cells) < needed:
            fault = f"the row has fewer cells than the header. {fix}"
        elif ragged and cells[len(columns) :] and _has_split_cell(cells, columns, table.delimiter):
            fault = f"the row has more cells than the header. {fix}"
        elif line.number in summaries or fold(cells[0]) == "subtotal":
            fault = f"{cells[0]!r} looks like a spreadsheet's summary, not a scenario. Remove the row, or rename it."
        elif line.commented and not _is_numbered(line):
            fault = "this could be a comment, or a row whose label starts with #. Remove the line or the #."
        yield line, fault


def _check_title(lines: Sequence[Line], columns: Sequence[Column], name: str) -> None:
    """Refuses a line above the header that says something which would be lost."""
    for line in lines:
        if line.commented:
            continue
        cells, where = [cell for cell in line.cells if cell], f"{name}, line {line.number}"
        # A lone word just above the header has no value after it.
        parts = re.findall(r"[^,;\t| ][^,;\t|]*", ",".join(cells))
        named = parts[:-1] if line is lines[-1] else parts
        for before in re.findall(r"(\w[\w -]{0,60})[:=] *\S", " | ".join(cells)[:2000]):
            words = before.split()
            named += [" ".join(words[-count:]) for count in (3, 2, 1)]
        if field := next(filter(is_field, named), None):
            fix = "Make it a column or a flag, or start the line with # if it is only a remark."
            raise InputError(f"{field!r} is given above the header, where it would be ignored. {fix}", where)
        unquoted = [part.strip('"') for part in parts]
        if len(parts) > 1 and (_could_be_row(line.cells, columns) or _could_be_row(unquoted, columns)):
            raise InputError("this row is above the header. Move the header to the top.", where)


def _has_split_cell(cells: Sequence[str], columns: Sequence[Column], delimiter: str) -> bool:
    """Tells whether a delimiter without quotes may have made two cells of one, in a row that has one too many."""
    for column, (left, right) in zip(columns, pairwise(cells), strict=False):
        figure = left.isdigit() and re.fullmatch(r"\d{3}" if column.whole else r"\d.*", right)
        if left and right and (column.name in LABELS or (figure and delimiter == ",")):
            return True
    return False
