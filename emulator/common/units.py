"""Reads quantities as people write them, and prints them. Inside, everything is seconds and bytes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from emulator.common.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30
LARGEST = 1e18
"""No quantity that we read may exceed this, so that products of a few of them stay finite."""

_QUANTITY = re.compile(r"([+-]?(?:\d[\d,_' ]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(\D*)", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DOTTED = re.compile(r"[1-9]\d{0,2}(\.\d{3}){1,6},\d+|[1-9]\d{0,2}(\.\d{3}){2,6}(?![\d.,])", re.ASCII)
_MONEY = re.compile(
    r"(US\$|[$€£¥₹]|[A-Z]{3})? ?([\d.][\d.,' ]*?) ?([$€£¥₹]|[A-Z]{3})?(?: ?/ ?(?:h|hr|hour))?"
)
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": KIB, "mi": MIB, "gi": GIB, "ti": 2**40}
_COUNTS = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_SECONDS = {
    **{"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "min": 60.0, "mins": 60.0, "m": 60.0},
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_YES = {"yes": True, "true": True, "on": True, "y": True, "1": True}
_NO = {"no": False, "false": False, "off": False, "n": False, "0": False}


def _split(value: object, example: str, whole: bool = False) -> tuple[float, str]:
    """The finite, non-negative number that `value` starts with, and the unit after it."""
    text = " ".join(str(value).replace("\u2019", "'").split())
    if dotted := _DOTTED.match(text):
        text = dotted[0].replace(".", "").replace(",", ".") + text[dotted.end() :]
    match = _QUANTITY.fullmatch(text) if len(text) < 100 else None
    if not match:
        raise InputError(f"{text[:40]!r} is not a finite number. Write it like {example}.")
    digits, unit = re.sub(r"_|[' ](?=\d{3}(?!\d))", "", match[1].strip()), match[2].strip()
    if _GROUPED.fullmatch(digits):
        if digits.count(",") == 1 and "." not in digits and (unit or not whole):
            raise InputError(
                f"{text!r} is ambiguous: its comma could mark decimals or thousands. "
                f"Write {digits.replace(',', '.')} or {digits.replace(',', '')}."
            )
        digits = digits.replace(",", "")
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        raise InputError(f"{text!r} is not a number. Write it like {example}.") from None
    if number < 0:
        raise InputError(f"{text!r} is negative. Write it like {example}.")
    return _bounded(number, value), unit


def _bounded(number: float, value: object) -> float:
    if number > LARGEST or 0 < number < 1 / LARGEST:
        raise InputError(f"{str(value)!r} is out of range: figures run from {1 / LARGEST:g} to {LARGEST:g}.")
    return number


def _scaled(value: object, units: Mapping[str, float], example: str, whole: bool = False) -> float:
    number, unit = _split(value, example, whole)
    if unit.lower() not in units:
        cause = f"has the unknown unit {unit!r}" if unit else "has no unit"
        raise InputError(f"{str(value)!r} {cause}. Write it like {example}.")
    return _bounded(number * units[unit.lower()], value)


def parse_number(value: object) -> float:
    """A finite number that is not negative; `1e9` and a decimal comma are fine."""
    return _scaled(value, {"": 1.0}, "12.5")


def split_money(value: object) -> tuple[float, str]:
    """An amount and its currency, which may be empty: `28`, `$28`, `28,50 €`, `28 USD/h`."""
    match = _MONEY.fullmatch(" ".join(str(value).split())[:100])
    if not match or (match[1] and match[3]):
        return parse_number(value), ""
    return parse_number(match[2]), match[1] or match[3] or ""


def parse_fraction(value: object) -> float:
    """A share, as `0.05` or `5%`."""
    return _scaled(value, {"": 1.0, "%": 0.01}, "0.05 or 5%")


def parse_count(value: object) -> int:
    """A whole number, perhaps with a suffix: `25557032`, `1.3B`, `50k`."""
    if dotted := re.fullmatch(r"([1-9]\d{0,2})\.000", str(value).strip()):
        raise InputError(
            f"{dotted[0]!r} is ambiguous: its point could mark decimals or thousands. "
            f"Write {dotted[1]} or {dotted[1]}000."
        )
    number = _scaled(value, _COUNTS, "128, 50k or 1.3B", whole=True)
    if not math.isclose(number, round(number), rel_tol=1e-12):
        raise InputError(f"{str(value)!r} is not a whole number. Write it like 128, 50k or 1.3B.")
    return round(number)


def parse_seconds(value: object, bare_unit: str | None = None) -> float:
    """A duration such as `82s`, `16min` or `1h30min`. A bare number is in `bare_unit`, or is refused."""
    units = {**_SECONDS, "": _SECONDS[bare_unit]} if bare_unit else _SECONDS
    parts = re.split(r"(?<=[hdnm])\s*(?=\d)", str(value).strip().lower()[:100], maxsplit=3)
    if len(parts) > 1:
        units = _SECONDS
    return sum(_scaled(part, units, "82s, 16min or 1.5h") for part in parts)


def _bytes_per_unit(unit: str, value: object, example: str) -> float:
    match = re.fullmatch(r"((?i:[kmgt]i?)?)(B|b|(?i:bytes?|bits?))?", unit)
    if not match:
        raise InputError(f"{str(value)!r} has an unknown unit. Write it like {example}.")
    prefix, base = match[1].lower(), match[2] or ""
    if not base and len(prefix) == 1:
        prefix += "i"  # nccl-tests reads 64M as 64 MiB
    in_bits = base.lower().startswith("bit") or (base == "b" and not prefix.endswith("i"))
    return _PREFIXES[prefix] / (8 if in_bits else 1)


def parse_bytes(value: object) -> int:
    """A size: `64MiB`, `1GB`, `4096`. `64M` is 64 MiB, as in nccl-tests."""
    example = "64MiB or 1GB"
    number, unit = _split(value, example, whole=True)
    if re.fullmatch(r"(?i:[kmgt])b", unit):
        raise InputError(
            f"{str(value)!r} could be bits or bytes. Write {unit.upper()} or {unit[0].upper()}bit."
        )
    return round(_bounded(number * _bytes_per_unit(unit, value, example), value))


def parse_bandwidth(value: object) -> float:
    """Bytes a second, from `40GB/s` (bytes) or `100Gb/s` and `100Gbps` (bits)."""
    example = "40GB/s (bytes) or 100Gb/s (bits)"
    number, unit = _split(value, example)
    match = re.fullmatch(r"(.*(?i:b|bytes?|bits?))\s*(?i:/\s*s|ps)", unit)
    if not match:
        raise InputError(f"{str(value)!r} is not a rate. Write it like {example}.")
    if re.fullmatch(r"[kgt]b/s", unit):
        raise InputError(f"{str(value)!r} could be bits or bytes. Write it like {example}.")
    return _bounded(number * _bytes_per_unit(match[1], value, example), value)


def parse_yes_no(value: object) -> bool:
    answer = {**_YES, **_NO}.get(str(value).strip().lower())
    if answer is None:
        raise InputError(f"{str(value)[:40]!r} is neither yes nor no. Write one of them.")
    return answer


def _figure(number: float) -> str:
    return (
        f"{number:,.0f}" if abs(number) >= 99.95 else f"{number:.1f}" if abs(number) >= 1 else f"{number:.2g}"
    )


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit that suits a duration, and its length in seconds."""
    for name, length, start in (("days", 86400, 3 * 86400), ("h", 3600, 7200), ("min", 60, 180), ("s", 1, 1)):
        if abs(seconds) >= start:
            return name, length
    return ("µs", 1e-6) if 0 < abs(seconds) < 1e-3 else ("ms", 1e-3)


def format_seconds(seconds: float, like: float | None = None, unit: bool = True) -> str:
    """A duration in the unit that suits `like` (by default, itself)."""
    name, length = time_unit(seconds if like is None else like)
    figure = f"{seconds / length:.2f}" if 0 < abs(seconds) < 9.995 * length else _figure(seconds / length)
    return f"{figure} {name}" if unit else figure


def format_bytes(size: float) -> str:
    for name, length in (("TiB", 2**40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= length:
            return f"{_figure(size / length).removesuffix('.0')} {name}"
    return f"{size:.0f} B"


def format_count(count: float) -> str:
    for name, length in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= length:
            return f"{_figure(count / length)}{name}"
    return f"{count:.0f}"
