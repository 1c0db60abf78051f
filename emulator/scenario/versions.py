"""PyTorch's versions, and what changed between them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from emulator.common.errors import InputError
from emulator.frameworks import CURRENT_TORCH
from emulator.hardware.calibration import Calibration
from emulator.trace.schema import Trace

CURRENT = ".".join(map(str, CURRENT_TORCH))


def parse_version(value: object) -> str:
    """`2.8` from `2.8.0+cu126`. A major version alone stands for its last release."""
    from packaging.version import InvalidVersion, Version

    text = str(value).strip().lower()[:60]
    with suppress(InvalidVersion):
        if 1 <= (version := Version(text.removesuffix(".x"))).major <= 9 and version.minor < 100:
            return ".".join(map(str, version.release[:2]))
    raise InputError(f"{text[:40]!r} is not a PyTorch version. Write it like 2.8, or 1 for any 1.x.")


def default_version(trace: Trace, calibration: Calibration | None) -> str:
    """A trace that was not timed has the version that it was captured with, which says nothing of the user's."""
    return _stated(trace.versions if trace.measurements else {}) or calibrated_version(calibration)


def calibrated_version(calibration: Calibration | None) -> str:
    return _stated(calibration.versions if calibration else {}) or CURRENT


def _stated(versions: Mapping[str, str]) -> str | None:
    with suppress(KeyError, InputError):
        return parse_version(versions["torch"])
    return None


def version_numbers(version: str) -> tuple[int, int]:
    major, _, minor = version.partition(".")
    return int(major), int(minor or 99)


def at_least(version: str, major: int, minor: int) -> bool:
    return version_numbers(version) >= (major, minor)
