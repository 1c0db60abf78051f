"""Reads and writes CSV as spreadsheets really save and open it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from emulator.common.errors import InputError
from emulator.common.text import printable

MAX_ROWS = 100_000
_TITLE_ROWS = 30
_SURE_COMMA = re.compile(r"[\d.]+,(\d{1,2}|\d{4,})|(0|\d{4,}|\d+\.\d{3}),\d+")
_SURE_POINT = re.compile(r"[\d,]+\.(\d{1,2}|\d{4,})|(0|\d{4,}|\d+,\d{3})\.\d+")
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?")


@dataclass(frozen=True)
class Table:
    header: list[str]
    header_line: int
    rows: list[tuple[int, list[str]]]
    """Each row's line and cells; blank rows and comments are left out."""
    decimal_mark: str | None
    """What the file's own figures show it to be, if they do."""
    delimiter: str

    def figure(self, cell: str, whole: bool) -> str:
        """A cell with its decimal mark, if the file has made that clear, as a point."""
        if self.decimal_mark == ",":
            if _DOTTED_THOUSANDS.fullmatch(cell):
                cell = cell.replace(".", "")
            return cell if whole else re.sub(r"^(\d+),(\d+)", r"\1.\2", cell)
        if whole and (self.decimal_mark == "." or self.delimiter == ",") and re.fullmatch(r"\d+\.000", cell):
            return cell.removesuffix(".000")
        if self.decimal_mark == "." and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", cell):
            return cell.replace(",", "")
        return cell


def _split(text: str, delimiter: str, name: str, limit: int) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows: list[tuple[int, list[str]]] = []
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not re.match(r"#(?!\w+[/!?])", cells[0]):
                rows.append((line, cells))
            line = reader.line_num + 1
            if len(rows) >= limit:
                break
    except csv.Error as error:
        raise InputError(f"is not valid CSV ({error}). Check its quotes.", f"{name}, line {line}") from None
    return rows


def parse_table(text: str, name: str, is_column: Callable[[str], bool]) -> Table:
    """The header is the row near the top with the most known columns, under whichever delimiter gives most."""
    text = re.sub(r"\Asep=.$", "", text, flags=re.MULTILINE)
    candidates = [
        ((sum(map(is_column, cells)), -index, len(cells)), delimiter, index)
        for delimiter in ",;\t|"
        for index, (_, cells) in enumerate(_split(text, delimiter, name, _TITLE_ROWS))
    ]
    if not candidates:
        raise InputError("is empty. It needs a header and at least one row.", name)
    _, delimiter, index = max(candidates, key=lambda each: each[0])
    (header_line, header), *rows = _split(text, delimiter, name, MAX_ROWS + _TITLE_ROWS + 2)[index:]
    if len(rows) > MAX_ROWS:
        raise InputError(f"has more than the limit of {MAX_ROWS:,} rows. Split it.", name)
    rows = [(line, cells) for line, cells in rows if cells != header]
    figures = {cell for _, cells in rows for cell in cells if cell[:1].isdigit() and len(cell) < 40}
    comma, point = (any(map(pattern.fullmatch, figures)) for pattern in (_SURE_COMMA, _SURE_POINT))
    # Spreadsheets use semicolons where the comma is taken for decimals.
    comma = comma or (
        delimiter == ";" and not point and any(re.fullmatch(r"\d+,\d+", each) for each in figures)
    )
    return Table(header, header_line, rows, None if comma == point else "," if comma else ".", delimiter)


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
