"""The shape of one sample: `3x224x224`, `seq:384` or a feature count."""

from __future__ import annotations

import math
import re
from typing import Literal

from msgspec import Struct

from emulator.common.errors import InputError
from emulator.common.units import parse_count, parse_number

USUAL_LENGTH = 2048
"""A language model's tokens per sample, unless it has fewer positions."""


class InputShape(Struct, frozen=True):
    kind: Literal["image", "sequence", "features"]
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        """What the second exponent of a `Scale` refers to: pixels per channel, tokens or features."""
        return math.prod(self.dims[1:]) if self.kind == "image" else self.dims[0]

    def __str__(self) -> str:
        return ("seq:" if self.kind == "sequence" else "") + "x".join(map(str, self.dims))


def parse_length(value: object) -> int:
    """A context length is named in powers of two: 128k is 131,072 tokens, and 1M is 1,048,576."""
    match = re.fullmatch(r"([\d.]{1,9}) ?([kKM])", str(value).strip())
    return round(parse_number(match[1]) * 1024 ** (1 + (match[2] == "M"))) if match else parse_count(value)


def parse_input(value: object) -> InputShape:
    text = re.sub(r"\s+", "", str(value)).lower().replace("×", "x").replace("*", "x")
    if thousands := re.fullmatch(r"seq[:=](.*k)", text):
        text = f"seq:{parse_length(thousands[1])}"
    match = re.fullmatch(r"(seq[:=])([1-9][0-9]{0,7})|([1-9][0-9]{0,7}(?:x[1-9][0-9]{0,4}){0,3})", text)
    if not match:
        raise InputError(
            f"{str(value)[:40]!r} is not the shape of one sample. Write 3x224x224, seq:384 or a feature count."
        )
    dims = tuple(int(size) for size in (match[2] or match[3]).split("x"))
    return InputShape("sequence" if match[1] else "image" if len(dims) > 1 else "features", dims)


def size_ratio(sample: str | None, other: str | None) -> float:
    """Divides the pixels, tokens or features of one sample by those of another."""
    return parse_input(sample).size / parse_input(other).size
