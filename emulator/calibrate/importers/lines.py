"""A tool's output as lines. A launcher may put anything before each, so readers never start from the left."""

from __future__ import annotations

import re
from collections.abc import Iterator
from decimal import Decimal

from emulator.common.errors import InputError
from emulator.common.text import plain_lines

MAX_LINE = 4000

_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
FIGURE = re.compile(r"\d{1,20}(\.\d{0,20})?(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)


def decode_log(content: bytes) -> str:
    """Keeps the ASCII, which is all that matters in a log. A job that is killed leaves NULs or half a character."""
    return plain_lines(content.replace(b"\0", b"").decode("ascii", errors="replace").replace("\ufffd", " "))


class Lines:
    """Each line is given single spaces and decimal points."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.lines = [" ".join(_DECIMAL_COMMA.sub(".", line[:MAX_LINE]).split()) for line in text.split("\n")]

    def where(self, index: int) -> str:
        return f"{self.name}, line {index + 1}"

    def matches(self, pattern: re.Pattern[str]) -> Iterator[tuple[int, re.Match[str]]]:
        return ((index, match) for index, line in enumerate(self.lines) if (match := pattern.search(line)))

    def ends_in_figure(self, index: int) -> bool:
        """Tells whether the file stops inside this line's last figure, which the tool prints with decimals."""
        return index == len(self.lines) - 1 and not re.search(r"(\.\d+|/a)$", self.lines[index][-9:], re.I)


def figure(text: str, where: str) -> float:
    if not FIGURE.fullmatch(text) or float(text) > 1e18:
        raise InputError(
            f"{text[:40]!r} is not a finite figure from 0 up. Correct or remove that line.", where
        )
    return float(text)


def rounding(text: str) -> float:
    """Gives the most by which a printed figure is off. Large ones get fewer decimals, to keep the columns' width."""
    return 0.51 * 10.0 ** int(Decimal(text).as_tuple().exponent)
