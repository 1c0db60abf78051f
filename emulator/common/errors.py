"""The one exception that bad input raises."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message gives the cause and the fix; `where` is the flag, or the file and line."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.message, self.where = message, where

    def at(self, where: str) -> InputError:
        """Places the error at `where`, unless it already has a place."""
        return self if self.where else InputError(self.message, where)


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Places at `where` any InputError that has no place yet."""
    try:
        yield
    except InputError as error:
        raise error.at(where) from None


@contextmanager
def blaming_row(where: str) -> Iterator[None]:
    """Puts a file's row before any InputError, which keeps the flag that it names."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error), where) from None


def nearest(typed: str, names: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(typed[:80].lower(), list(names), 1, 0.75)), None)


def unknown_name(kind: str, name: object, valid: Iterable[str], where: str | None = None) -> InputError:
    """Makes the error for a name that is not among `valid`, and offers the one that it misspells."""
    from emulator.common.vocabulary import not_modelled

    names, text = list(dict.fromkeys(valid)), str(name)[:80]
    hint = not_modelled(text) or ((near := nearest(text, names)) and f"Did you mean {near!r}?")
    shown = names if len(names) <= 14 else [] if hint else [*names[:14], ".."]
    parts = f"unknown {kind} {text!r}.", hint, shown and f"Choose from {', '.join(shown)}."
    return InputError(" ".join(str(part) for part in parts if part), where)
