"""The one exception that bad input raises."""

from __future__ import annotations

from collections.abc import Iterable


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
    """An error for a name that is not among `valid`, offering the nearest one."""
    import difflib

    names = list(dict.fromkeys(valid))
    text = str(name)[:80]
    lowered = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(text.lower(), lowered, n=1, cutoff=0.4)
    message = f"unknown {kind} {text!r}."
    if nearest:
        message += f" Did you mean {lowered[nearest[0]]!r}?"
    if names and (len(names) <= 14 or not nearest):
        message += f" Choose from {', '.join(names[:14])}{', ...' if len(names) > 14 else '.'}"
    return InputError(message, where)
