"""Reads PyTorch's versions, and finds the one that a trace or a calibration was measured with."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

from emulator.common.errors import InputError
from emulator.frameworks import CURRENT_TORCH
from emulator.hardware.calibration import Calibration
from emulator.trace.schema import Trace

CURRENT = ".".join(map(str, CURRENT_TORCH))


def parse_version(value: object) -> str:
    """Gives `2.8` for `2.8.0+cu126`. A major version alone stands for its last release."""
    from packaging.version import InvalidVersion, Version

    text = str(value).strip().lower()[:60]
    with suppress(InvalidVersion):
        if 1 <= (version := Version(text.removesuffix(".x"))).major <= 9 and version.minor < 100:
            return ".".join(map(str, version.release[:2]))
    raise InputError(f"{text[:40]!r} is not a PyTorch version. Write it like 2.8, or 1 for any 1.x.")


def measured_version(*measurements: Trace | Calibration | None) -> str:
    """Gives the version that the first of these states, or else the current one."""
    for measured in filter(None, measurements):
        with suppress(KeyError, InputError):
            return parse_version(measured.versions["torch"])
    return CURRENT


@cache
def version_numbers(version: str) -> tuple[int, int]:
    major, _, minor = version.partition(".")
    return int(major), int(minor or 99)
