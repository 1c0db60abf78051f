"""What other tools' output says about a machine, before it is put together as a calibration."""

from __future__ import annotations

import re
from collections import Counter
from itertools import permutations
from typing import NamedTuple

from msgspec import Struct, field

from emulator.common.errors import InputError
from emulator.hardware.calibration import MAX_POINTS, Operation, Sample

MAX_MATRIX = 128
MAX_ROWS = 50_000
MAX_CURVES = 200
_MOST_WARNINGS = 30
_SAME_MACHINE = 1.3  # two runs of a tool on one machine agree within this ratio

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


class Findings(Struct):
    """Importers add to it, one file after another."""

    samples: dict[Series, list[Sample]] = {}
    sources: dict[Series, list[str]] = {}
    gpu_names: Counter[str] = field(default_factory=Counter)
    gpus: int | None = None
    paths: tuple[str, ...] = ()
    access: Access = ()
    peer_bandwidth: Matrix = ()
    peer_rank: int = 0
    """How near the copies of `peer_bandwidth` are to PyTorch's."""
    peer_latency: Matrix = ()
    memory_bandwidth: float | None = None
    versions: dict[str, str] = {}
    unplaced: set[int] = set()
    """The GPU counts of runs that do not say on how many nodes they ran."""
    warnings: list[str] = []
    rows: int = 0

    def count_row(self, where: str) -> None:
        self.rows += 1
        if self.rows > MAX_ROWS:
            raise InputError(f"is past the limit of {MAX_ROWS:,} rows of results. Give fewer runs.", where)

    def warn(self, text: str) -> None:
        text = text if len(self.warnings) < _MOST_WARNINGS else "Further warnings are left out."
        if text not in self.warnings:
            self.warnings.append(text)

    def name_gpu(self, name: str) -> None:
        if name := re.sub(r"(?i)^nvidia ", "", name.strip())[:80]:
            self.gpu_names[name] += 1

    def add(self, series: Series, samples: list[Sample], source: str) -> None:
        if not all(1 <= sample.bytes <= 2**50 and 1e-10 <= sample.seconds <= 1e6 for sample in samples):
            raise InputError("holds a size or a time that no real run gives. Is the file damaged?", source)
        known = self.samples.setdefault(series, [])
        known += samples
        self.sources.setdefault(series, []).append(source)
        if len(known) > MAX_POINTS or len(self.samples) > MAX_CURVES:
            limit = f"{MAX_CURVES} curves of {MAX_POINTS:,} samples"
            raise InputError(f"is past the limit of {limit}. Give fewer runs.", source)

    def add_peers(self, matrix: Matrix, rank: int, where: str) -> None:
        known = self.peer_bandwidth
        if matrix and known:
            pairs = permutations(range(min(len(matrix), len(known))), 2)
            rates = [sorted((known[i][j], matrix[i][j])) for i, j in pairs]
            unlike = sum(high > _SAME_MACHINE * low for low, high in rates) > len(rates) / 2
            if len(matrix) != len(known) or (unlike and rank == self.peer_rank):
                raise InputError(
                    "is a second bandwidth matrix, unlike the first. Give one machine's output.", where
                )
        if matrix and rank > self.peer_rank:
            self.peer_bandwidth, self.peer_rank = matrix, rank
