"""A training speed as logs print it: `1.9 s/it`, `2.4 it/s`, `900 samples/s` or `3200 tokens/s`."""

from __future__ import annotations

import re

from msgspec import Struct

from emulator.common.errors import InputError
from emulator.common.units import parse_number, parse_seconds
from emulator.trace.inputs import parse_input

_NOUNS = {
    **dict.fromkeys(("it", "iter", "iteration", "step"), "step"),
    **dict.fromkeys(("sample", "image", "img", "example", "sequence", "seq"), "sample"),
    **dict.fromkeys(("token", "tok"), "token"),
}
_NOUN, _PER = f"({'|'.join(_NOUNS)})s?", r"(?: ?/ ?| per )"
_RATE, _TIME = rf"(.*?[\d.]) ?([km]?) ?{_NOUN}{_PER}(?:s|sec|second)", rf"(.*?){_PER}{_NOUN}"
_LEAST, _MOST = 1e-12, 1e9


class Pace(Struct, frozen=True):
    seconds: float
    per: str
    """`step` (an optimizer step, which is an `it`), `sample` or `token`. The last two count all GPUs."""

    def __str__(self) -> str:
        return f"{1 / self.seconds:.12g} {self.per}s/s"

    def step_seconds(self, step_samples: int, sample: str | None) -> float:
        """Gives the time of a step of so many samples, each of the shape `sample`."""
        if self.per != "token":
            return self.seconds * (step_samples if self.per == "sample" else 1)
        if not sample or (shape := parse_input(sample)).kind != "sequence":
            raise InputError("tokens/s needs a sequence as input, like --input seq:512. Or give samples/s.")
        return self.seconds * step_samples * shape.size


def parse_pace(value: object) -> Pace | None:
    """Gives None if `value` does not say what it is per."""
    text = " ".join(str(value)[:200].lower().split())
    if rate := re.fullmatch(_RATE, text):
        count = parse_number(rate[1]) * {"": 1, "k": 1e3, "m": 1e6}[rate[2]]
        pace = Pace(1 / count if count else 0.0, _NOUNS[rate[3]])
    elif time := re.fullmatch(_TIME, text):
        pace = Pace(parse_seconds(time[1]), _NOUNS[time[2]])
    else:
        return None
    if not _LEAST <= pace.seconds <= _MOST:
        raise InputError(f"{text!r} is out of range. Write it like 2.4 it/s or 900 samples/s.")
    return pace
