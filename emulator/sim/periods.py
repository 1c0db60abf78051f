"""Lets a few played blocks, or micro-batches, stand for all that are like them.

For blocks, two things must be shown. The GPU is in the same state after one block as after the one before, so that
every further block would take as long. And the host, whose lead may keep growing, is not what the step waits for.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations, pairwise

from msgspec import Struct

from emulator.sim.device import LAUNCH_QUEUE_DEPTH
from emulator.sim.resources import Work
from emulator.sim.timeline import Run, Span
from emulator.sim.world import Mark, Thread

_SAME = 1e-6
"""Times that differ by less than this share of a period count as equal."""
STEADY = 0.002
"""Paces that differ by less than this share count as settled."""
_Queue = list[tuple[float, int, Span]]
"""The work on one stream, each with its end and its place among the step's spans."""


class Lap(Struct, dict=True):
    """The moment at which a host has launched one more block, or one more period of micro-batches."""

    step: int
    spans: list[Span]
    """All that its process issues in that step."""
    issued: int
    """How many of them it had issued by then."""
    host: Span
    queued: Mark
    """The work that ends the lap."""

    @cached_property
    def end(self) -> float:
        return max([span.end for span in self.queued])

    def since(self, earlier: Lap) -> list[Span]:
        """Gives what was issued since another lap."""
        return self.spans[earlier.issued : self.issued]

    @classmethod
    def of(cls, thread: Thread, queued: Mark) -> Lap:
        world = thread.world
        return cls(world.step, world.spans, len(world.spans), thread.last, queued)


def repeat_spans(spans: Iterable[Span], times: float) -> None:
    """Makes them stand for so many more."""
    for span in spans:
        span.times *= 1 + times


def last_period(laps: Sequence[Lap]) -> float:
    return round(laps[-1].end - laps[-2].end, 9)


def unsteadiness(run: Run, pacer: Sequence[Lap], everyone: Sequence[Sequence[Lap]]) -> float:
    """Tells by what share one process's last period of micro-batches may differ from the lasting pace.

    It is held against the period before it, the slowest process and any host that matters. Each has two or three laps.
    """
    paces = [later.end - earlier.end for earlier, later in pairwise(pacer)]
    paces.append(max(map(last_period, everyone)))
    host_pace = max(laps[-1].host.end - laps[-2].host.end for laps in everyone)
    if host_pace > paces[-1] or _waits_for_host(run, pacer[-2].end, pacer[-1].end):
        paces.append(host_pace)
    return max(paces) / min(paces) - 1


def stretch_between(run: Run, first: Lap, second: Lap) -> tuple[float, float]:
    """Gives one period of the critical path.

    After the last lap, the host may be in the optimizer while the GPU finishes. The period then starts earlier, where
    the path leaves the host before the first lap.
    """
    begin, end = first.end, second.end
    on_host = (until for span, _, until in run.path if type(span) is Span and until <= first.host.end)
    start = next(on_host, begin)
    stop = start + end - begin
    parts_blocks = any(start <= at < begin or stop <= at < end for at, _, _ in run.repeats)
    return (start, stop) if _waits_for_host(run, second.host.end, end) and not parts_blocks else (begin, end)


def cycle_near(run: Run, begin: float, end: float, micro_batches: int) -> tuple[float, float] | None:
    """Finds a stretch in which the critical path comes back to the same pass, at the pace of `begin` to `end`.

    Only such a stretch can be repeated. Between stages that are alike, the path may wander for a whole period.
    """
    # Where a backlog of sends sets the pace, passes that match it in the cool-down do so by chance.
    if not any(span.launch for span, start, stop in run.path if begin < stop and start < end):
        return None
    visits: dict[object, list[tuple[float, int]]] = defaultdict(list)
    for span, _, stop in reversed(run.path):
        if span.launch and (label := (span.launcher or span).label):
            visits[span.track, span.launch.segment, label[2]].append((stop, label[1]))
    cycles, pace = [], (end - begin) / micro_batches
    for own in visits.values():
        periods_apart = (
            pair for pair in combinations(own, 2) if (pair[1][1] - pair[0][1]) % micro_batches == 0
        )
        for (start, first), (stop, last) in (*periods_apart, (own[0], own[-1])):
            if first < last and math.isclose(stop - start, (last - first) * pace, rel_tol=STEADY):
                cycles.append((start, stop))
    return min(cycles, key=lambda cycle: abs(cycle[0] - begin) + abs(cycle[1] - end), default=None)


def _waits_for_host(run: Run, begin: float, end: float) -> bool:
    margin = _SAME * (end - begin)
    begin, end = begin + margin, end - margin
    inside = (span for span, start, stop in run.path if begin < stop and start < end and start < stop)
    return begin < end and Span in map(type, inside)


def repeat_blocks(run: Run, passes: Sequence[tuple[list[Lap], int]]) -> bool:
    """Adds the blocks that each pass left out, and tells whether those played showed what they would take."""
    queues: dict[str, _Queue] = defaultdict(list)
    for index, span in enumerate(run.spans):
        if type(span) is Work:
            queues[span.track].append((span.end, index, span))
    for laps, skipped in (own for own in passes if own[0][0].step == run.number):
        for first, second in pairwise(laps):
            alike = all(_same(queue, first, second) for queue in queues.values())
            if alike and _host_keeps_up(run, laps, first, second):
                run.repeat(first.end, second.end, skipped)
                repeat_spans((span for span in second.since(first) if type(span) is Span), skipped)
                for queue in queues.values():
                    repeat_spans((work for *_, work in queue[slice(*_ended(queue, first, second))]), skipped)
                break
        else:
            return False
    return True


def _host_keeps_up(run: Run, laps: list[Lap], first: Lap, second: Lap) -> bool:
    begin, end = first.end, second.end
    period, margin = end - begin, _SAME * (end - begin)
    if not run.begin <= begin < end <= run.last.end:
        return False
    if abs(second.host.end - first.host.end - period) <= margin:
        # The GPU lags, so by then the critical path may be in what the host does after these blocks.
        return not _waits_for_host(run, max(begin, laps[-1].host.end), end)
    spans = second.since(first)
    if host_seconds(spans) > period or _waits_for_host(run, begin, end):
        return False
    if laps[-1].host.end > laps[0].queued[0].start:
        return True
    # The lead dates from before these blocks. More of them would cut it down to a launch queue's worth.
    launches = sum(span.launch.segment.launches for span in spans if span.launcher and span.launch)
    lead = period * (LAUNCH_QUEUE_DEPTH - launches)
    return (laps[-1].end - laps[-1].host.end) * launches < lead or host_seconds(run.spans) * launches < lead


def host_seconds(spans: list[Span]) -> float:
    return sum([span.end - span.start for span in spans if type(span) is Span])


def _ended(queue: _Queue, first: Lap, second: Lap) -> list[int]:
    """Counts the work that one stream has finished at each lap."""
    margin = _SAME * (second.end - first.end)
    return [bisect_right(queue, (lap.end + margin, math.inf)) for lap in (first, second)]


def _same(queue: _Queue, first: Lap, second: Lap) -> bool:
    """Tells whether one stream has got as far at the second lap as at the first, or takes no part in either."""
    begin, end = first.end, second.end
    period, margin = end - begin, _SAME * (end - begin)
    at_first, at_second = _ended(queue, first, second)
    if at_first == at_second and (at_first == len(queue) or queue[at_first][2].start >= end - margin):
        return not any(first.issued <= index < second.issued for _, index, _ in queue)
    if at_second == len(queue):
        return False
    (_, index, work), (_, later_index, later) = queue[at_first], queue[at_second]
    waiting = work.start >= begin - margin and later.start >= end - margin
    shifted = max(abs(later.start - work.start - period), abs(later.end - work.end - period)) <= margin
    return later_index - index == second.issued - first.issued and (waiting or shifted)
