"""Finds the period of a run of like blocks, so that a few played ones can stand for them all.

Two things must be shown. The GPU is in the same state after one block as after the one before, so that every
further block would take as long. And the host, whose lead may keep growing, is not what the step waits for.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from emulator.sim.device import LAUNCH_QUEUE_DEPTH
from emulator.sim.resources import Work
from emulator.sim.timeline import Repeat, Run, Span

_SAME = 1e-6
"""Times that differ by less than this share of a period count as equal."""


class Lap(NamedTuple):
    """The moment at which the host has launched one more block."""

    issued: int
    """How many spans the step had by then."""
    host: Span
    device: Span
    """The block's last work on the main stream."""


class Laps(NamedTuple):
    """One pass through a run of blocks, of which `skipped` were left out. `spans` are those of its step."""

    spans: list[Span]
    laps: list[Lap]
    skipped: int


def with_skipped(run: Run, passes: Sequence[Laps]) -> Run | None:
    """The step with all its blocks, or None if those that it played do not show what the others would take."""
    queues: dict[str, list[tuple[float, int, Span]]] = defaultdict(list)
    for index, span in enumerate(run.spans):
        if isinstance(span, Work):
            queues[span.track].append((span.end, index, span))
    on_host, repeats = _waits_for_host(run), []
    for spans, laps, skipped in passes:
        if spans is run.spans:
            steady = (
                Repeat((a.device.end, b.device.end), (a.host.end, b.host.end), skipped)
                for a, b in pairwise(laps)
                if _host_keeps_up(run, laps, a, b, on_host) and all(_same(q, a, b) for q in queues.values())
            )
            if (repeat := next(steady, None)) is None:
                return None
            repeats.append(repeat)
    return run.repeating(repeats)


def _waits_for_host(run: Run) -> list[tuple[float, float]]:
    """The stretches of the critical path that are the host's."""
    return [(start, end) for span, start, end in run.path if not isinstance(span, Work)]


def _host_keeps_up(run: Run, laps: list[Lap], a: Lap, b: Lap, on_host: list[tuple[float, float]]) -> bool:
    begin, end = a.device.end, b.device.end
    period, margin = end - begin, _SAME * (end - begin)
    if not run.begin <= begin < end <= run.last.end:
        return False
    if abs(b.host.end - a.host.end - period) <= margin:
        return True
    spans = run.spans[a.issued : b.issued]
    if _host_seconds(spans) > period or any(
        start < end - margin and stop > begin + margin for start, stop in on_host
    ):
        return False
    if laps[-1].host.end > laps[0].device.start:
        return True
    # The lead dates from before these blocks. More of them would cut it down to a launch queue's worth.
    launches = sum(span.launch.segment.launches for span in spans if span.launcher and span.launch)
    needed = min(laps[-1].device.end - laps[-1].host.end, _host_seconds(run.spans))
    return needed * launches < period * (LAUNCH_QUEUE_DEPTH - launches)


def _host_seconds(spans: list[Span]) -> float:
    return sum(span.end - span.start for span in spans if not isinstance(span, Work))


def _same(queue: list[tuple[float, int, Span]], a: Lap, b: Lap) -> bool:
    """Whether one stream has got as far at the second lap as at the first, or takes no part in either."""
    period = b.device.end - a.device.end
    margin = _SAME * period
    first, second = (bisect_right(queue, (lap.device.end + margin, math.inf)) for lap in (a, b))
    if first == second and (first == len(queue) or queue[first][2].start >= b.device.end - margin):
        return not any(a.issued <= index < b.issued for _, index, _ in queue)
    if second == len(queue):
        return False
    (end, index, work), (later_end, later_index, later) = queue[first], queue[second]
    waiting = work.start >= a.device.end - margin and later.start >= b.device.end - margin
    shifted = abs(later.start - work.start - period) <= margin and abs(later_end - end - period) <= margin
    return later_index - index == b.issued - a.issued and (waiting or shifted)
