"""Runs of primitives that a thread launches on one stream without waiting for anything."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from emulator.costs.table import Floats, table_of
from emulator.trace.schema import UNEXPLAINED, Primitive, Trace

Traffic = tuple[tuple[tuple[str, str], float, float], ...]
"""Folded collectives: their phase and resource, and the shares of the device time that they cost and run for."""


@dataclass(slots=True, eq=False)
class Segment:
    """Inside one, end[i] = max(launch[i], end[i-1]) + time[i], so the last end is max(launch + remaining)."""

    phase: str
    launched: Floats
    """Host time from the segment's start to each launch."""
    remaining: Floats
    """Device time of each primitive and all after it."""
    host_seconds: float
    device_seconds: float
    launches: float
    name: str
    primitives: Sequence[Primitive] = ()
    last_row: int = -1
    stream: int = 0
    waits: tuple[int, ...] = ()
    """Rows on other streams that the first primitive waits for."""
    syncs: tuple[int, ...] | None = None
    """The host then waits: for these rows, or if there are none, for the stream."""
    resource: str = "compute"
    traffic: Traffic = ()
    shown_as: str = ""
    """If it is a wait and no work: the phase that reports give it."""
    exchanges: bool = False
    """Whether it is a recorded collective."""

    @property
    def first_row(self) -> int:
        return self.last_row + 1 - len(self.primitives)


def even_segment(phase: str, name: str, host_seconds: float, device_seconds: float, launches: int) -> Segment:
    """Many like operators, such as one per parameter. Three points describe a straight line well enough."""
    launches = max(launches, 1)
    done = np.array([0.0, (launches - 1) // 2, launches - 1]) / launches
    launched, remaining = (done + 1 / launches) * host_seconds, (1 - done) * device_seconds
    return Segment(phase, launched, remaining, host_seconds, device_seconds, launches, name)


def pause(name: str, host_seconds: float, device_seconds: float) -> Segment:
    """A wait of the host and of the main stream, side by side."""
    launched, remaining = np.zeros(1), np.array([device_seconds])
    return Segment(name, launched, remaining, host_seconds, device_seconds, 1, name, shown_as=name)


@lru_cache(maxsize=512)
def _natural_cuts(trace: Trace) -> frozenset[int]:
    """Rows that must start a segment."""
    table, primitives = table_of(trace), trace.primitives
    cuts = {0, table.rows}
    for row, each in enumerate(primitives):
        if table.phases[row] != table.phases[row - 1] or each.stream != primitives[row - 1].stream:
            cuts.add(row)
        if _recorded_collective(each) or each.owner == "loader" or each.name.startswith(UNEXPLAINED):
            cuts.update((row, row + 1))
        if each.kind == "sync":
            cuts.add(row + 1)
        elif each.waits:
            cuts.add(row)
        cuts.update(table.row_of[waited] + 1 for waited in each.waits if waited in table.row_of)
    return frozenset(cuts)


def cut_segments(trace: Trace, host: Floats, device: Floats, after: Iterable[int]) -> tuple[Segment, ...]:
    """The trace with these times, cut wherever it must be and after each row in `after`."""
    table = table_of(trace)
    launched, ended = np.cumsum(np.append(0.0, host)), np.cumsum(np.append(0.0, device))
    launches = np.cumsum(np.append(0.0, table.launches))

    def rows(primitive: Primitive) -> tuple[int, ...]:
        return tuple(table.row_of[each] for each in primitive.waits if each in table.row_of)

    segments = []
    for start, stop in pairwise(sorted(_natural_cuts(trace).union(row + 1 for row in after))):
        first, last = trace.primitives[start], trace.primitives[stop - 1]
        segments.append(
            Segment(
                table.phases[start],
                launched[start + 1 : stop + 1] - launched[start],
                ended[stop] - ended[start:stop],
                float(launched[stop] - launched[start]),
                float(ended[stop] - ended[start]),
                float(launches[stop] - launches[start]),
                table.phases[start],
                trace.primitives[start:stop],
                stop - 1,
                first.stream,
                () if first.kind == "sync" else rows(first),
                rows(last) if last.kind == "sync" else None,
                _resource(first),
                shown_as=UNEXPLAINED if first.name.startswith(UNEXPLAINED) else "",
                exchanges=_recorded_collective(first),
            )
        )
    return tuple(segments)


def _recorded_collective(primitive: Primitive) -> bool:
    return primitive.kind == "collective" and not (primitive.collective and primitive.collective.axis)


def _resource(first: Primitive) -> str:
    if first.owner == "loader":
        return "loader"
    return "link" if _recorded_collective(first) or first.phase == "load" else "compute"
