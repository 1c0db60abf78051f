"""Runs of primitives that a thread launches on one stream without waiting for anything."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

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


class Segment(Struct, eq=False):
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


@lru_cache(maxsize=4096)
def even_segment(phase: str, name: str, host_seconds: float, device_seconds: float, launches: int) -> Segment:
    """Stands for many like operators, such as one per parameter. Three points describe a straight line well enough."""
    launches = max(launches, 1)
    done = np.array([0.0, (launches - 1) // 2, launches - 1]) / launches
    launched, remaining = (done + 1 / launches) * host_seconds, (1 - done) * device_seconds
    return Segment(phase, launched, remaining, host_seconds, device_seconds, launches, name)


def pause(name: str, host_seconds: float, device_seconds: float) -> Segment:
    """Makes the host and the main stream wait, side by side."""
    launched, remaining = np.zeros(1), np.array([device_seconds])
    return Segment(name, launched, remaining, host_seconds, device_seconds, 1, name, shown_as=name)


@lru_cache(maxsize=512)
def _natural_cuts(rows: Rows) -> frozenset[int]:
    """Gives the rows that must start a segment."""
    table, cuts, previous = table_of(rows.trace), set[int](), None
    for row, (primitive, phase) in enumerate(zip(rows.trace.primitives, table.phases, strict=True)):
        kind, waits, place = primitive.kind, primitive.waits, (phase, primitive.stream)
        alone = primitive.owner == "loader" or primitive.name.startswith(UNEXPLAINED) or _exchanges(primitive)
        if alone or place != previous or (waits and kind != "sync"):
            cuts.add(row)
        if alone or kind == "sync":
            cuts.add(row + 1)
        if waits:
            cuts.update(waited + 1 for waited in table.rows_of(waits))
        previous = place
    return frozenset((*np.flatnonzero(np.isin(rows.order, list(cuts))).tolist(), len(rows.order)))


def cut_segments(rows: Rows, host: Floats, device: Floats, after: Iterable[int]) -> tuple[Segment, ...]:
    """Cuts the step with these times wherever it must be cut, and after each row in `after`."""
    table, segments = table_of(rows.trace), []
    counts = table.launches[rows.order]
    launched, ended, launches = (np.append(0.0, own).cumsum() for own in (host, device, counts))
    for start, stop in pairwise(sorted(_natural_cuts(rows).union(row + 1 for row in after))):
        primitives, phase = rows.primitives[start:stop], table.phases[rows.order.item(start)]
        first, last, exchanges = primitives[0], primitives[-1], _exchanges(primitives[0])
        resource = "link" if exchanges or first.phase == "load" else "compute"
        segment = Segment(
            phase,
            launched[start + 1 : stop + 1] - launched[start],
            ended[stop] - ended[start:stop],
            launched.item(stop) - launched.item(start),
            ended.item(stop) - ended.item(start),
            launches.item(stop) - launches.item(start),
            phase,
            primitives,
            start,
            stop - 1,
            first.stream,
            waits=() if first.kind == "sync" else table.rows_of(first.waits),
            syncs=table.rows_of(last.waits) if last.kind == "sync" else None,
            resource="loader" if first.owner == "loader" else resource,
            shown_as=UNEXPLAINED if first.name.startswith(UNEXPLAINED) else "",
            exchanges=exchanges,
        )
        segments.append(segment)
    return tuple(segments)


def _exchanges(primitive: Primitive) -> bool:
    """Tells whether it is a recorded collective, and not one that splitting added."""
    return primitive.kind == "collective" and not (primitive.collective and primitive.collective.axis)
