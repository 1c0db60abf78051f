"""Reads and writes CSV as spreadsheets really save and open it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from emulator.common.errors import InputError
from emulator.common.text import fold, printable

MAX_ROWS = 100_000
MAX_COLUMNS = 500
MAX_CELLS = 4_000_000
OPEN_QUOTE = (
    "a quote opens here and is not closed on this line, which would hide rows. Close it or remove it."
)
_MAX_LINES = 10 * MAX_ROWS
_MAX_LINE = 131_072
_TITLE_ROWS = 30
_HEADER_LINES = 8
# #N/A, #REF! and ##### are what a spreadsheet saves for a cell that it cannot show.
_COMMENT = re.compile(r'\s*"?#(?!\w+[/!?]|#{2,}[,;\t|])')


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]
    commented: bool = False
    """It starts with `#`."""
    spanned: tuple[str, ...] = ()
    """Its lines as they are in the file, if a quoted cell runs over several."""


@dataclass(frozen=True)
class Table:
    """Every line that is not blank or a repeat of the header."""

    title: list[Line]
    header: Line
    rows: list[Line]
    delimiter: str


def _record(lines: Sequence[str], start: int, stop: int, delimiter: str) -> tuple[list[str], int]:
    """The cells that begin at `start`, and the next line's index. That is past `stop` if a quote stays open."""
    if '"' not in lines[start]:
        return [cell.strip() for cell in lines[start].split(delimiter)], start + 1
    source = chain((lines[index] + "\n" for index in range(start, stop)), [""])
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    try:
        return [cell.strip() for cell in next(reader)], start + reader.line_num
    except csv.Error:  # a cell grew past the limit
        return [], stop + 1


def _find_header(lines: list[str], is_column: Callable[[str], bool]) -> tuple[Line, int, str] | None:
    """The line near the top with the most known columns, under whichever delimiter gives most."""
    found = []
    filled = (index for index, line in enumerate(lines) if line.strip(' ,;\t|"'))
    plain = (index for index, line in enumerate(lines) if line.strip(' ,;\t|"') and not _COMMENT.match(line))
    for index in {*islice(filled, _TITLE_ROWS), *islice(plain, _TITLE_ROWS)}:
        stop = min(index + _HEADER_LINES, len(lines))
        commented = bool(_COMMENT.match(lines[index]))
        for delimiter in ",;\t|":
            cells, end = _record(lines, index, stop, delimiter)
            if not cells or end > stop:
                continue
            if commented and cells[0] != "#":  # as NumPy's savetxt writes a header
                cells[0] = cells[0].lstrip("# ")
            known = sum(map(is_column, cells[: MAX_COLUMNS + 1]))
            convincing = 2 * known > sum(map(bool, cells))
            if convincing or not commented:
                # A header that is commented out gives way to one that is not.
                rank = (convincing and not commented and known > 1, known - commented / 2, -index, len(cells))
                found.append((rank, (Line(index + 1, cells), end, delimiter)))
    if not found:
        return None
    best = max(found, key=lambda each: each[0])[1]
    same = (each for _, each in found if (each[0].cells, each[2]) == (best[0].cells, best[2]))
    return min(same, key=lambda each: each[1])


def parse_table(text: str, name: str, is_column: Callable[[str], bool]) -> Table:
    if text.count("\n") > _MAX_LINES or max(map(text.count, ",;\t|")) > MAX_CELLS:
        raise InputError(f"is past the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. Split it.", name)
    lines = re.sub(r'\A"?sep=."?$', "", text, flags=re.MULTILINE).split("\n")
    if long := next((number for number, line in enumerate(lines, 1) if len(line) > _MAX_LINE), None):
        raise InputError(
            f"is past the limit of {_MAX_LINE:,} characters. Shorten it.", f"{name}, line {long}"
        )
    if not (found := _find_header(lines, is_column)):
        cause = "has no header, or a quote in it is never closed" if text.strip() else "is empty"
        raise InputError(f"{cause}. It needs a header and at least one row.", name)
    header, index, delimiter = found
    if len(header.cells) > MAX_COLUMNS:
        raise InputError(f"has more than the limit of {MAX_COLUMNS} columns. Keep fewer.", name)

    def alone(index: int) -> Line:
        cells, end = _record(lines, index, index + 1, delimiter)
        if end > index + 1:  # a quote in a title or a comment opens nothing
            cells = [cell.strip() for cell in lines[index].split(delimiter)]
        return Line(index + 1, cells, bool(_COMMENT.match(lines[index])))

    title = [line for line in map(alone, range(header.number - 1)) if any(line.cells)]
    names = [fold(each) for each in header.cells if each]
    rows: list[Line] = []
    while index < len(lines):
        where = f"{name}, line {index + 1}"
        if _COMMENT.match(lines[index]) and not lines[index].lstrip().startswith('"'):
            row, end = alone(index), index + 1
        else:
            cells, end = _record(lines, index, len(lines), delimiter)
            if end > len(lines):
                raise InputError(OPEN_QUOTE, where)
            spanned = tuple(lines[index:end]) if end > index + 1 else ()
            row = Line(index + 1, cells, bool(_COMMENT.match(lines[index])), spanned)
        index = end
        filled = [each for each in row.cells if each]
        if not filled or (len(filled) == len(names) and list(map(fold, filled)) == names):
            continue
        if not row.commented and len(filled) > 1 and all(map(is_column, filled)):
            raise InputError(
                "a second table, with other columns, starts here. Keep one table in a file.", where
            )
        rows.append(row)
        if len(rows) > MAX_ROWS:
            raise InputError(f"has more than the limit of {MAX_ROWS:,} rows. Split it.", name)
    return Table(title, header, rows, delimiter)


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if isinstance(value, str):
        value = printable(value)
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return value


def format_csv(records: Sequence[Mapping[str, object]], columns: Iterable[str] | None = None) -> str:
    names = list(columns or dict.fromkeys(key for record in records for key in record))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(record.get(name)) for name in names] for record in records)
    return output.getvalue()
