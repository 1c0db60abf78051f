"""Reads and writes CSV as spreadsheets really save and open it."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice, product
from typing import NamedTuple

from emulator.common.errors import InputError
from emulator.common.text import fold, printable

MAX_ROWS, MAX_COLUMNS, MAX_CELLS, _MAX_LINE = 100_000, 500, 4_000_000, 131_072
OPEN_QUOTE = "a quote opens here and is not closed on this line, which would hide rows. Close or remove it."
# #N/A, #REF! and ##### are what a spreadsheet saves for a cell that it cannot show.
_COMMENT = re.compile(r'\s*"?#(?!\w+[/!?]|#{2,}[,;\t|])')


class Line(NamedTuple):
    number: int
    cells: list[str]
    commented: bool = False
    spanned: Sequence[str] = ()  # its lines in the file, if a quoted cell runs over several


class TextTable(NamedTuple):
    title: list[Line]
    header: Line
    rows: list[Line]  # without blank lines and repeats of the header
    delimiter: str


def _record(lines: Sequence[str], start: int, stop: int, delimiter: str) -> tuple[Line, int]:
    """Reads the record at `start`, and gives the next line's index. That is past `stop` if a quote stays open."""
    source = chain((lines[index] + "\n" for index in range(start, stop)), [""])
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    try:
        cells, end = next(reader) or [""], start + reader.line_num
    except csv.Error:  # a cell grew past the limit
        end = stop + 1
    cells = [cell.strip() for cell in (cells if end <= stop else lines[start].split(delimiter))]
    spanned = lines[start:end] if start + 1 < end <= stop else ()
    return Line(start + 1, cells, bool(_COMMENT.match(lines[start])), spanned), end


def _find_header(lines: list[str], name: str, is_column: Callable[[str], bool]) -> tuple[Line, int, str]:
    """Finds the line near the top with the most known columns, under whichever delimiter gives most."""
    filled = [index for index, line in enumerate(lines) if line.strip(' ,;\t|"')]
    plain = islice((index for index in filled if not _COMMENT.match(lines[index])), 30)
    found = []
    for index, delimiter in product(sorted({*filled[:30], *plain}), ",;\t|"):
        line, end = _record(lines, index, stop := min(index + 8, len(lines)), delimiter)
        if line.commented and line.cells[0] != "#":  # as NumPy's savetxt writes a header
            line.cells[0] = line.cells[0].lstrip("# ")
        known = sum(map(is_column, line.cells[: MAX_COLUMNS + 1]))
        convincing = 2 * known > sum(map(bool, line.cells))
        if end <= stop and (convincing or not line.commented):  # a commented header gives way to a plain one
            rank = convincing and not line.commented and known > 1, known - line.commented / 2, -index
            found.append(((*rank, len(line.cells)), line, end, delimiter))
    if not found:
        cause = "has no header, or a quote in it is never closed" if filled else "is empty"
        raise InputError(f"{cause}. It needs a header and at least one row.", name)
    _, best, _, delimiter = max(found, key=lambda entry: entry[0])
    return next(entry[1:] for entry in found if (entry[1].cells, entry[3]) == (best.cells, delimiter))


def parse_table(text: str, name: str, is_column: Callable[[str], bool]) -> TextTable:
    limits = f"{MAX_COLUMNS} columns, {MAX_ROWS:,} rows, {MAX_CELLS:,} cells or lines of {_MAX_LINE:,}"
    too_large = InputError(f"is past the limit of {limits} characters. Split it.", name)
    if text.count("\n") > 10 * MAX_ROWS or max(map(text.count, ",;\t|")) > MAX_CELLS:
        raise too_large
    lines = re.sub(r'(?m)\A"?sep=."?$', "", text).split("\n")
    header, index, delimiter = _find_header(lines, name, is_column)
    title = [_record(lines, start, start + 1, delimiter)[0] for start in range(header.number - 1)]
    names, rows = [fold(cell) for cell in header.cells if cell], list[Line]()
    while index < len(lines) and len(rows) <= MAX_ROWS:
        # A quote in a comment opens nothing.
        stop = index + 1 if _COMMENT.match(lines[index]) and lines[index].lstrip()[0] == "#" else len(lines)
        row, end = _record(lines, index, stop, delimiter)
        index, filled, where = min(end, stop), list(filter(None, row.cells)), f"{name}, line {row.number}"
        if end > len(lines) and not (row.commented and stop == row.number):
            raise InputError(OPEN_QUOTE, where)
        if not filled or list(map(fold, filled)) == names:
            continue
        if not row.commented and len(filled) > 1 and all(map(is_column, filled)):
            raise InputError("a second table, with other columns, starts here. Keep one in a file.", where)
        rows.append(row)
    if len(rows) > MAX_ROWS or len(header.cells) > MAX_COLUMNS or max(map(len, lines)) > _MAX_LINE:
        raise too_large
    return TextTable([line for line in title if any(line.cells)], header, rows, delimiter)


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    if isinstance(value, list | tuple | str):
        text = printable(value if isinstance(value, str) else " ".join(map(str, value)))
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return "yes" if value is True else "no" if value is False else value


def format_csv(records: Sequence[Mapping[str, object]], columns: Sequence[str]) -> str:
    rows: list[Iterable[object]] = [columns, *(map(record.get, columns) for record in records)]
    csv.writer(output := io.StringIO(), lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return output.getvalue()
