"""Decides whether a table's `1.250` and `2,500` hold decimals or thousands, or refuses with both readings."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from emulator.common.errors import InputError

_FIGURE = re.compile(r"(\+?\d[\d.,]{0,40})(\s*(?:[^\d.,\s][^\n]*)?)", re.ASCII)
_EITHER = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}")
_OTHER = {".": ",", ",": "."}


def _split(cell: str) -> tuple[str, str]:
    """The digits and what follows them. A figure with an exponent has no thousands, so it is left alone."""
    match = _FIGURE.fullmatch(cell)
    return (match[1], match[2]) if match and not re.match(r"[eE][+-]?\d", match[2]) else ("", cell)


def _shown_mark(cell: str, whole: bool) -> str | None:
    """The decimal mark that a figure proves by itself."""
    digits, unit = _split(cell)
    if either := _EITHER.fullmatch(digits):
        return _OTHER[either[1]] if whole and not unit and not digits.endswith("000") else None
    for mark, group in _OTHER.items():
        if re.fullmatch(
            rf"(\d+|\d{{1,3}}([{group}]\d{{3}})+)[{mark}]\d+|\d{{1,3}}([{group}]\d{{3}}){{2,}}", digits
        ):
            return mark
    return None


@dataclass(frozen=True)
class Notation:
    delimiter: str
    marks: frozenset[str]
    """The decimal marks that the table's figures prove. Two prove nothing."""

    @classmethod
    def of(cls, delimiter: str, figures: Iterable[tuple[str, bool]]) -> Notation:
        """From the cells of the columns that hold figures, each with whether it must be a whole number."""
        return cls(delimiter, frozenset(filter(None, (_shown_mark(*each) for each in set(figures)))))

    def plain(self, cell: str, whole: bool) -> str:
        """The cell, rewritten if its one mark could be either. Other figures can only settle a doubt."""
        digits, unit = _split(cell)
        if not (either := _EITHER.fullmatch(digits)):
            return cell
        mark = either[1]
        decimal, thousands = digits.replace(",", ".").rstrip("0").rstrip("."), digits.replace(mark, "")
        counted = whole and not unit
        # Spreadsheets use semicolons where the comma is taken for decimals. Elsewhere a point is one, unless
        # the table gives reason to doubt it.
        usual_point = mark == "." and self.delimiter != ";"
        if counted and "." in decimal:
            is_decimal = False if not usual_point or self.marks == {","} else None
        elif usual_point:
            is_decimal = None if "," in self.marks else True
        elif len(self.marks) == 1:
            is_decimal = mark in self.marks
            is_decimal = None if is_decimal and counted else is_decimal
        else:
            is_decimal = False if counted and self.delimiter != ";" and not self.marks else None
        if is_decimal is None:
            raise InputError(
                f"{cell!r} is ambiguous: its {'point' if mark == '.' else 'comma'} could mark decimals or "
                f"thousands. Write {decimal}{'0' * ('.' in decimal and len(decimal) == len(digits))}{unit} or "
                f"{thousands}{unit}."
            )
        return (decimal if is_decimal else thousands) + unit
