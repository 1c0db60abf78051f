"""The one exception that bad input raises."""

from __future__ import annotations

from collections.abc import Iterable

_LISTED = 14


class InputError(ValueError):
    """Bad input. The message gives the cause and the fix; `where` is the flag, or the file and line."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.message = message
        self.where = where

    def at(self, where: str) -> InputError:
        """The same error, placed at `where` unless it already has a place."""
        return self if self.where else InputError(self.message, where)


def unknown_name(kind: str, name: object, valid: Iterable[str], where: str | None = None) -> InputError:
    """An error for a name that is not among `valid`, offering the one that it misspells."""
    from emulator.common import spelling, vocabulary

    names, text = list(dict.fromkeys(valid)), str(name)[:80]
    message = f"unknown {kind} {text!r}."
    if reason := vocabulary.not_modelled(text):
        near, message = None, f"{message} {reason}"
    elif near := spelling.nearest(text, names):
        message += f" Did you mean {near!r}?"
    if len(names) > _LISTED and not near and not reason:
        names.sort(key=lambda each: each[:3].lower() != text[:3].lower())
        message += f" Choose from {', '.join(names[:_LISTED])}, ..."
    elif 0 < len(names) <= _LISTED:
        message += f" Choose from {', '.join(names)}."
    return InputError(message, where)
