"""What other tools' output says about a machine, before it is put together as a calibration."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.common.errors import InputError
from emulator.hardware.calibration import MAX_POINTS, Operation, Sample

MAX_LINE = 4000
MAX_MATRIX = 128

# What srun, mpirun, torchrun, a quoting mail client and forks of nccl-tests put before each line.
_PREFIX = re.compile(r"\s*(?:\d+: |\[[^\]]{1,40}\](?:<std\w+>)?:|> )")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_FIGURE = re.compile(r"\d{1,20}(\.\d{0,20})?(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)

Matrix = tuple[tuple[float, ...], ...]
Access = tuple[tuple[bool, ...], ...]
"""Whether the driver grants peer access from row to column."""


class Hints(NamedTuple):
    """What the user says about files that do not say it themselves."""

    collective: str | None = None
    gpus: int | None = None
    nodes: int | None = None
    gpu: str | None = None
    link: str | None = None
    network: str | None = None


class Series(NamedTuple):
    op: Operation
    gpus: int
    nodes: int


@dataclass
class Findings:
    """Importers add to it, one file after another."""

    samples: dict[Series, list[Sample]] = field(default_factory=dict)
    sources: dict[Series, list[str]] = field(default_factory=dict)
    gpu_names: list[str] = field(default_factory=list)
    paths: tuple[str, ...] = ()
    access: Access = ()
    peer_bandwidth: Matrix = ()
    peer_latency: Matrix = ()
    memory_bandwidth: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, series: Series, samples: list[Sample], source: str) -> None:
        if not all(1 <= each.bytes <= 2**50 and 1e-10 <= each.seconds <= 1e6 for each in samples):
            raise InputError("holds a size or a time that no real run gives. Is the file damaged?", source)
        known = self.samples.setdefault(series, [])
        known += samples
        self.sources.setdefault(series, []).append(source)
        if len(known) > MAX_POINTS:
            raise InputError(f"is past the limit of {MAX_POINTS:,} samples a curve. Give fewer runs.", source)


def clean_lines(text: str) -> list[str]:
    """The lines without launchers' prefixes, with single spaces and decimal points."""
    lines = []
    for line in text.split("\n"):
        line = line[:MAX_LINE]
        for _ in range(3):
            if prefix := _PREFIX.match(line):
                line = line[prefix.end() :]
        lines.append(" ".join(_DECIMAL_COMMA.sub(".", line).split()))
    return lines


def figure(text: str, where: str) -> float:
    if not _FIGURE.fullmatch(text) or float(text) > 1e18:
        raise InputError(
            f"{text[:40]!r} is not a finite figure from 0 up. Correct or remove that line.", where
        )
    return float(text)
