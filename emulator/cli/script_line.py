"""The `-- SCRIPT [ARGS]...` that `run` and `trace record` end with, and what that script prints."""

import atexit
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress

from emulator.common.errors import InputError

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")


def split_script(words: Sequence[str], for_ranks: str) -> tuple[str, list[str]]:
    """Gives the script and its arguments, after any `python`. `for_ranks` says what to do instead of a launcher."""
    interpreter = len(words) > 1 and re.fullmatch(r"python[\d.]*", os.path.basename(words[0]))
    script, *arguments = words[1:] if interpreter else words
    if script.startswith("-") or os.path.basename(script) in _LAUNCHERS:
        raise InputError(f"{script!r} is not a Python file. Give the script itself; {for_ranks}")
    return script, arguments


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Diverts stdout, with what child processes and C libraries print, and what the script's exit handlers will."""
    with ExitStack() as stack:
        with suppress(OSError):  # stdout may be closed
            stack.callback(os.close, saved := os.dup(1))
            stack.callback(os.dup2, saved, 1)
            _divert()
        stack.callback(atexit.register, _divert)  # the last to be registered runs first
        stack.callback(_flush)
        with redirect_stdout(sys.stderr):
            yield


def _flush() -> None:
    if sys.__stdout__ and not sys.__stdout__.closed:
        sys.__stdout__.flush()


def _divert() -> None:
    with suppress(OSError):
        _flush()
        os.dup2(2, 1)
