"""Tells a slip of the finger from another word."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

from emulator.common.vocabulary import FILLERS


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name[:200].lower())


def likeness(typed: str, name: str) -> float:
    return SequenceMatcher(None, "".join(_words(typed)), "".join(_words(name))).ratio()


def _one_slip(first: str, second: str, replacing: bool) -> bool:
    """Whether they differ by at most one character added, dropped, swapped with the next, or replaced."""
    start = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    if start is None:
        return abs(len(first) - len(second)) <= 1
    a, b = first[start:], second[start:]
    swapped = a[:2] == b[1::-1] and a[2:] == b[2:]
    return a[1:] == b or a == b[1:] or swapped or (replacing and a[1:] == b[1:])


def _could_mean(typed: list[str], name: list[str]) -> bool:
    whole, other = "".join(typed), "".join(name)
    if "".join(word for word in typed if word not in FILLERS) == other:
        return True
    if len(whole) < 3:
        return False
    if other.startswith(whole):
        return True
    # Another number is another product: an rtx-4070 is no misspelt rtx-4090.
    if not _one_slip(re.sub(r"\D", "", whole), re.sub(r"\D", "", other), replacing=False):
        return False
    if _one_slip(whole, other, replacing=True):
        return True
    # A word that both have does not make the rest alike: baseline_lr is no misspelt baseline_ms.
    rest = ["".join(word for word in own if word not in both) for own, both in ((typed, name), (name, typed))]
    return min(likeness(*rest), likeness(whole, other)) >= 0.8


def nearest(typed: str, names: Iterable[str]) -> str | None:
    """The name that `typed` misspells or shortens, if there is one."""
    return _nearest(typed, tuple(names))


@lru_cache(maxsize=512)
def _nearest(typed: str, names: tuple[str, ...]) -> str | None:
    """A mistake in a table tends to be repeated in every row."""
    words = _words(typed)
    near = [name for name in names if _could_mean(words, _words(name))]
    letters = sorted("".join(words))
    return max(
        near, key=lambda name: (sorted("".join(_words(name))) == letters, likeness(typed, name)), default=None
    )
