"""Reads quantities as people write them, and prints them. Inside, everything is seconds and bytes."""

import math
import re
from collections.abc import Iterable, Mapping

from emulator.common.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30
YEAR = 365.25 * 86400
LARGEST = 1e18  # so that products of a few quantities stay finite
_QUANTITY = r"(?a)([+-]?[\d.][\d.,_' ]*(?:[eE][+-]?\d+)?)\s*(\D*)"
_GROUPED = r"\+?[1-9]\d{0,2}([.,])\d{3}(?=[.,])(\1\d{3})*((?!\1)[.,]\d+)?"
_SIGN = r"US\$|[+$€£¥₹]|[A-Z]{3}"
_DOUBTFUL = rf"((?:{_SIGN})? ?)([1-9]\d{{0,2}})([.,])(\d{{3}})(?![\d.,]|[eE][+-]?\d)(.*)"
_DECIMAL = rf"(?:{_SIGN})? ?[\d.,' ]*\d([.,])\d+(?![\d.,])"
_CLOCK = r"(?a)(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)"
_MONEY = r"(US\$|[$€£¥₹]|[A-Z]{3})? ?([\d.][\d.,' ]*?) ?([$€£¥₹]|[A-Z]{3})?( ?/ ?h(r|our)?)?"
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": KIB, "mi": MIB, "gi": GIB, "ti": 2**40}
_COUNTS = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_SECONDS = {
    **{"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "d": 86400, "day": 86400, "days": 86400},
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("y", "yr", "year", "years"), YEAR),
}
_OTHER = {".": ",", ",": "."}


def decimal_marks(figures: Iterable[tuple[str, bool]]) -> set[str]:
    """Finds the decimal marks that a file's figures prove. Each comes with whether it must be a whole number."""
    marks = set()
    for text, whole in set(figures):
        if doubtful := re.fullmatch(_DOUBTFUL, text):
            marks |= {_OTHER[doubtful[3]]} if whole and not doubtful[5] and doubtful[4] != "000" else set()
        elif decimal := re.match(_DECIMAL, text[:100]):
            marks.add(_OTHER[decimal[1]] if decimal[0].count(decimal[1]) > 1 else decimal[1])
    return marks


def plain_figure(text: str, whole: bool, marks: set[str], delimiter: str = "") -> str:
    """Settles whether `1.250` or `2,500` holds decimals or thousands, from its file's `marks` and delimiter."""
    if not (doubtful := re.fullmatch(_DOUBTFUL, text)):
        return text
    sign, front, mark, back, unit = doubtful.groups()
    counted = whole and not unit
    # Spreadsheets use semicolons where the comma is taken for decimals. Elsewhere a point is one by default.
    usual = mark == "." and delimiter != ";"
    if counted and back != "000":
        is_decimal = False if not usual or marks == {","} else None
    elif usual:
        is_decimal = None if "," in marks or (counted and not marks and not delimiter) else True
    elif len(marks) == 1:
        is_decimal = None if counted and mark in marks else mark in marks
    else:
        is_decimal = False if counted and delimiter != ";" and not marks else None
    decimal = f"{front}.{back}".rstrip("0").rstrip(".")
    if is_decimal is None:
        fix = f"Write {decimal}{'0' * (back[-1] != '0')}{unit} or {front}{back}{unit}."
        raise InputError(f"{text!r} is ambiguous: its {mark!r} could mark decimals or thousands. {fix}")
    return sign + (decimal if is_decimal else front + back) + unit


def _split(value: object, example: str, whole: bool = False) -> tuple[float, str]:
    """Gives the number that `value` starts with, which is not negative, and the unit after it."""
    text = plain_figure(" ".join(str(value).replace("\u2019", "'").split()), whole, set())
    match = re.fullmatch(_QUANTITY, text) if len(text) < 100 else None
    number, unit = match.groups() if match else ("", "")
    number = re.sub(r"_|[' ](?=\d{3}(?!\d))", "", number.strip())
    number = number.replace(grouped[1], "") if (grouped := re.fullmatch(_GROUPED, number)) else number
    if number.startswith("-") and number.strip("-0."):
        raise InputError(f"{text!r} is negative. Write it like {example}.")
    try:
        return float(number.replace(",", ".")), unit.strip()
    except ValueError:
        raise InputError(f"{text[:40]!r} is not a finite number. Write it like {example}.") from None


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
    return _scaled(value, {"": 1.0}, "12.5")


def parse_fraction(value: object) -> float:
    return _scaled(value, {"": 1.0, "%": 0.01}, "0.05 or 5%")


def split_money(value: object) -> tuple[float, str]:
    """Gives an amount and its currency, which may be empty: `28`, `$28`, `28,50 €`, `28 USD/h`."""
    match = re.fullmatch(_MONEY, " ".join(str(value).split())[:100])
    if not match or (match[1] and match[3]):
        return parse_number(value), ""
    return parse_number(match[2]), match[1] or match[3] or ""


def parse_count(value: object) -> int:
    number = _scaled(value, _COUNTS, "128, 50k or 1.3B", whole=True)
    if not math.isclose(number, round(number), rel_tol=1e-12):
        raise InputError(f"{str(value)!r} is not a whole number. Write it like 128, 50k or 1.3B.")
    return round(number)


def parse_seconds(value: object, bare_unit: str | None = None) -> float:
    """Reads `82s`, `1h30min` or `0:01:30`. A bare number is in `bare_unit`, or is refused."""
    text = str(value).strip().lower()[:100]
    if clock := re.fullmatch(_CLOCK, text):
        text = f"{clock[1] or 0}d{clock[2]}h{clock[3]}m{clock[4].replace(',', '.')}s"
    elif re.match(r"\d+:\d", text):
        raise InputError(f"{text[:40]!r} is ambiguous. Write hours:minutes:seconds, like 0:01:30, or 90s.")
    parts = re.split(r"(?<=[hdnm])\s*(?=\d)", text, maxsplit=3)
    units = {**_SECONDS, "": _SECONDS[bare_unit]} if bare_unit and len(parts) == 1 else _SECONDS
    return sum(_scaled(part, units, "82s, 16min or 0:01:30") for part in parts)


def _bytes(value: object, per: str, doubtful: str, example: str) -> float:
    """Reads a size whose unit is followed by `per`. A unit that matches `doubtful` could be bits or bytes."""
    number, unit = _split(value, example, whole=not per)
    if re.fullmatch(doubtful, unit):
        raise InputError(f"{str(value)!r} could be bits or bytes. Write it like {example}.")
    if not (match := re.fullmatch(rf"((?i:[kmgt]i?)?)(B|b|(?i:bytes?|bits?)){per or '?'}", unit)):
        raise InputError(f"{str(value)!r} is not a {'rate' if per else 'size'}. Write it like {example}.")
    prefix, base = match[1].lower(), match[2] or ""
    prefix += "i" * (not base and len(prefix) == 1)  # nccl-tests reads 64M as 64 MiB
    in_bits = base.lower().startswith("bit") or (base == "b" and not prefix.endswith("i"))
    return _bounded(number * _PREFIXES[prefix] / (8 if in_bits else 1), value)


def parse_bytes(value: object) -> int:
    return round(_bytes(value, "", r"(?i:[kmgt])b", "64MiB, 1GB or 8Gbit"))


def parse_bandwidth(value: object) -> float:
    return _bytes(value, r"\s*(?i:/\s*s|ps)", r"[kgt]b/s", "40GB/s (bytes) or 100Gb/s (bits)")


def parse_yes_no(value: object) -> bool:
    if not (answer := re.fullmatch(r"(yes|true|on|y|1)|no|false|off|n|0", str(value).strip().lower())):
        raise InputError(f"{str(value)[:40]!r} is neither yes nor no. Write one of them.")
    return bool(answer[1])


def _figure(number: float) -> str:
    return format(number, ",.0f" if abs(number) >= 99.95 else ".1f" if abs(number) >= 1 else ".2g")


def time_unit(seconds: float) -> tuple[str, float]:
    """Gives the unit that suits a duration, and its length in seconds."""
    for name, length, start in (("days", 86400, 3 * 86400), ("h", 3600, 7200), ("min", 60, 180), ("s", 1, 1)):
        if abs(seconds) >= start:
            return name, length
    return ("µs", 1e-6) if 0 < abs(seconds) < 1e-3 else ("ms", 1e-3)


def format_seconds(seconds: float, like: float | None = None, unit: bool = True) -> str:
    """Writes a duration in the unit that suits `like`, which by default is itself."""
    name, length = time_unit(seconds if like is None else like)
    figure = f"{seconds / length:.2f}" if 0 < abs(seconds) < 9.995 * length else _figure(seconds / length)
    return f"{figure} {name}" if unit else figure


def format_bytes(size: float) -> str:
    name = next((name for name in ("Ti", "Gi", "Mi", "Ki") if size >= _PREFIXES[name.lower()]), "")
    return f"{_figure(size / _PREFIXES[name.lower()]).removesuffix('.0') if name else round(size)} {name}B"


def format_count(count: float) -> str:
    name = next((name for name in "TBMk" if count >= _COUNTS[name.lower()]), "")
    return f"{_figure(count / _COUNTS[name.lower()])}{name}" if name else f"{count:.0f}"


def within(number: float, low: float, high: float) -> float:
    if not low <= number <= high:
        raise InputError(f"{number:g} is out of range. Give a figure from {low:g} to {high:g}.")
    return number
