"""Runs of primitives that a thread launches on one stream without waiting for anything."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from emulator.costs.rows import Rows
from emulator.costs.split import Price
from emulator.costs.table import Floats, table_of
from emulator.trace.schema import UNEXPLAINED, Primitive


class Folded(NamedTuple):
    """The collectives of one kind inside a segment. The amounts are shares of its device time."""

    price: Price
    lost: float
    """What the stream loses to them."""
    running: float
    spare: float
    """How much longer they could run behind the kernels that they are beside."""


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
    first_row: int = 0
    last_row: int = -1
    stream: int = 0
    waits: tuple[int, ...] = ()
    """Rows on other streams that the first primitive waits for."""
    syncs: tuple[int, ...] | None = None
    """The host then waits: for these rows, or if there are none, for the stream."""
    resource: str = "compute"
    folded: tuple[Folded, ...] = ()
    shown_as: str = ""
    """If it is a wait and no work: the phase that reports give it."""
    exchanges: bool = False
    """Whether it is a recorded collective."""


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
def _natural_cuts(rows: Rows) -> frozenset[int]:
    """Rows that must start a segment."""
    table, primitives = table_of(rows.trace), rows.trace.primitives
    cuts = {0}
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
    return frozenset((*np.flatnonzero(np.isin(rows.order, list(cuts))).tolist(), len(rows.order)))


def cut_segments(rows: Rows, host: Floats, device: Floats, after: Iterable[int]) -> tuple[Segment, ...]:
    """The step with these times, cut wherever it must be and after each row in `after`."""
    table = table_of(rows.trace)
    launched, ended, launches = (
        np.append(0.0, each).cumsum() for each in (host, device, table.launches[rows.order])
    )

    def waited(primitive: Primitive) -> tuple[int, ...]:
        return tuple(table.row_of[each] for each in primitive.waits if each in table.row_of)

    segments = []
    for start, stop in pairwise(sorted(_natural_cuts(rows).union(row + 1 for row in after))):
        first, last, phase = (
            rows.primitives[start],
            rows.primitives[stop - 1],
            table.phases[rows.order[start]],
        )
        segments.append(
            Segment(
                phase,
                launched[start + 1 : stop + 1] - launched[start],
                ended[stop] - ended[start:stop],
                float(launched[stop] - launched[start]),
                float(ended[stop] - ended[start]),
                float(launches[stop] - launches[start]),
                phase,
                rows.primitives[start:stop],
                start,
                stop - 1,
                first.stream,
                () if first.kind == "sync" else waited(first),
                waited(last) if last.kind == "sync" else None,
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
