"""The `-- SCRIPT [ARGS]...` that `run` and `trace record` end with."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from emulator.common.errors import InputError

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")


def split_script(words: Sequence[str], for_ranks: str) -> tuple[str, list[str]]:
    """The script and its arguments, after any `python`. `for_ranks` says what to do instead of a launcher."""
    interpreter = len(words) > 1 and re.fullmatch(r"python[\d.]*", os.path.basename(words[0]))
    script, *arguments = words[1:] if interpreter else words
    if script.startswith("-") or os.path.basename(script) in _LAUNCHERS:
        raise InputError(f"{script!r} is not a Python file. Give the script itself; {for_ranks}")
    return script, arguments
