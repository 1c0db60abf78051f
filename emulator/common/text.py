"""Keeps users' text as text, and compares names as people type them."""

import re
from collections.abc import Iterable

from emulator.common.errors import unknown_name

_CONTROL = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def plain_lines(text: str) -> str:
    """Gives plain newlines and spaces, without a BOM, colour codes or DOS's end mark."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text.lstrip("\ufeff").rstrip("\x1a"))


def printable(text: object) -> str:
    """Gives one line that cannot steer a terminal: control characters are spelled out."""
    line = str(text)
    return line if line.isprintable() else re.sub(_CONTROL, lambda match: ascii(match[0])[1:-1], line)


def fold(name: object) -> str:
    """Gives a name without its letter case, spaces, hyphens and underscores."""
    return "".join(str(name).split()).replace("_", "").replace("-", "").lower()


def choose(kind: str, name: object, valid: Iterable[str]) -> str:
    """Finds the valid name that `name` spells, whatever its case and spacing."""
    by_fold = {fold(choice): choice for choice in valid}
    if fold(name) not in by_fold:
        raise unknown_name(kind, name, by_fold.values())
    return by_fold[fold(name)]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
