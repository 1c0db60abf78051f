"""Host threads, streams and links.

Threads are SimPy processes. A stream or link serves work in order, so when something is put on one, its end is
known at once and needs no event: events are spent only where a thread's own clock moves.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Generator, Iterable
from operator import attrgetter
from typing import Any

import numpy as np
import simpy

from emulator.costs.segments import Segment
from emulator.sim.timeline import Launch, Span

Process = Generator[simpy.Event, Any, None]

LAUNCH_QUEUE_DEPTH = 1024
"""Launches that CUDA holds for a device before the next one blocks the host."""

_end = attrgetter("end")


def latest(spans: Iterable[Span]) -> Span:
    return max(spans, key=_end)


class World:
    """The clock, the record of spans, and the links that copies queue on."""

    def __init__(self) -> None:
        self.env = simpy.Environment()
        self.origin = Span("", "load", "host", "start", 0.0, 0.0, None)
        self.spans: list[Span] = []
        self._links: dict[str, Span] = {}

    def add(
        self, track: str, phase: str, resource: str, name: str, seconds: float, cause: Span, size: float = 0.0
    ) -> Span:
        span = Span(track, phase, resource, name, cause.end, cause.end + seconds, cause, size)
        self.spans.append(span)
        return span

    def copy(
        self, phase: str, name: str, size: float, seconds: float, route: tuple[str, ...], *after: Span
    ) -> Span:
        """A point-to-point copy. Copies that share a link take turns, so no link exceeds its rate."""
        cause = latest((*after, *(self._links[link] for link in route if link in self._links)))
        span = self.add(f"link {route[0] if route else 'direct'}", phase, "link", name, seconds, cause, size)
        span.route = route
        self._links.update(dict.fromkeys(route, span))
        return span


class Thread:
    """A host thread. Its methods return the event that its process must yield."""

    def __init__(self, world: World, name: str, factor: float, after: Span) -> None:
        self.world, self.name, self.factor, self.last = world, name, factor, after

    def spawn(self, name: str, stretch: float = 1.0) -> Thread:
        """A thread that starts now and runs `stretch` times as slowly."""
        return Thread(self.world, name, self.factor * stretch, self.last)

    def spend(self, phase: str, name: str, seconds: float) -> simpy.Event:
        return self.wait(self.world.add(self.name, phase, "host", name, seconds * self.factor, self.last))

    def wait(self, span: Span) -> simpy.Event:
        if span.end >= self.last.end:
            self.last = span
        env = self.world.env
        return env.timeout(max(0.0, self.last.end - env.now))


class Stream:
    """An in-order queue of device work."""

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name, self.last = world, name, world.origin

    def wait(self, *spans: Span) -> None:
        """cudaStreamWaitEvent."""
        self.last = latest((self.last, *spans))

    def run(
        self, phase: str, resource: str, name: str, seconds: float, *after: Span, size: float = 0.0
    ) -> Span:
        self.last = self.world.add(
            self.name, phase, resource, name, seconds, latest((self.last, *after)), size
        )
        return self.last


class Engine:
    """A device. A CPU is `synchronous`: the launching thread does the work itself."""

    def __init__(self, world: World, name: str, factor: float, synchronous: bool = False) -> None:
        self.world, self.name, self.factor, self.synchronous = world, name, factor, synchronous
        self.main = Stream(world, f"{name} compute")
        self.streams: dict[int | str, Stream] = {0: self.main}
        self.overlapped: Span | None = None
        """The last collective queued beside compute. Until it ends, compute runs at `overlap_rate`."""
        self.overlap_rate = 1.0
        self._done: dict[int, Span] = {}
        self._launch_counts = [0.0]
        self._launched = [(world.origin, 0.0)]

    def stream(self, key: int | str) -> Stream:
        if key not in self.streams:
            name = key if isinstance(key, str) else f"stream {key}"
            self.streams[key] = Stream(self.world, f"{self.name} {name}")
        return self.streams[key]

    @property
    def last(self) -> Span:
        return latest(stream.last for stream in self.streams.values())

    def kernel(self, phase: str, name: str, seconds: float, *after: Span) -> Span:
        return self.main.run(phase, "compute", name, seconds * self.factor, *after)

    def play(self, thread: Thread, segment: Segment) -> simpy.Event:
        """Launches a segment; the event fires when the thread may go on."""
        stream = self.stream(segment.stream)
        launch = Launch(segment, thread.last.end, thread.factor, self.factor, stream.last.end)
        resource = "loader" if segment.resource == "loader" else "host"
        seconds = segment.host_seconds * thread.factor
        resume = host = self.world.add(
            thread.name, segment.phase, resource, segment.name, seconds, thread.last
        )
        host.launch = launch
        if segment.waits:
            stream.wait(*self._finished(segment.waits))
        if segment.device_seconds:
            if self.synchronous:
                stream.wait(host)
            queued = self._enqueue(stream, host, launch)
            resume = queued if self.synchronous else self._queue_has_room(host, queued, segment)
        self._done[segment.last_row] = stream.last
        if segment.syncs is not None:
            resume = latest((resume, *(self._finished(segment.syncs) or [stream.last])))
        return thread.wait(resume)

    def _finished(self, rows: tuple[int, ...]) -> list[Span]:
        return [self._done[row] for row in rows if row in self._done]

    def _enqueue(self, stream: Stream, host: Span, launch: Launch) -> Span:
        segment, free = launch.segment, stream.last.end
        work = segment.device_seconds * self.factor
        beside = self.overlapped
        until, rate = (beside.end, self.overlap_rate) if beside and beside.end > free else (0.0, 1.0)
        start, cause = free, stream.last
        if host.end > free:  # the stream may run dry, and then waits for a launch
            launched = segment.launched * launch.host_factor + launch.began
            # In work time, which passes at `rate` until the collective ends, the usual recurrence holds.
            clock = launched if rate == 1 else np.maximum(launched, until - (until - launched) * rate)
            ends = clock + segment.remaining * self.factor
            row = int(ends.argmax())
            if ends[row] > max(free, until - (until - free) * rate) + work:
                start, cause, work = float(launched[row]), host, float(segment.remaining[row]) * self.factor
        lost = min(max(until - start, 0.0), work / rate) * (1 - rate)
        span = Span(
            stream.name, segment.phase, segment.resource, segment.name, start, start + work + lost, cause
        )
        span.launch = launch._replace(stream_free=free) if free != launch.stream_free else launch
        if lost:
            span.slowed_by, span.slowed_seconds = beside, lost
        self.world.spans.append(span)
        stream.last = span
        return span

    def _queue_has_room(self, host: Span, queued: Span, segment: Segment) -> Span:
        """What the host waits for before its last launch fits in the queue: `host` itself, if nothing."""
        counts = self._launch_counts
        counts.append(counts[-1] + segment.launches)
        self._launched.append((queued, segment.device_seconds * self.factor))
        must_finish = counts[-1] - LAUNCH_QUEUE_DEPTH
        if must_finish <= 0:
            return host
        index = bisect_left(counts, must_finish)
        if index > LAUNCH_QUEUE_DEPTH:  # a live run never ends, so forget what has long left the queue
            del counts[: index - 1], self._launched[: index - 1]
            index = 1
        span, work = self._launched[index]
        moment = span.end - work * (counts[index] - must_finish) / (counts[index] - counts[index - 1])
        if moment <= host.end:
            return host
        return Span(host.track, span.phase, span.resource, "launch queue full", moment, moment, span)
