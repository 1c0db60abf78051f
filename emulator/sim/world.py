"""The clock, and the two kinds of SimPy process that run on it: host threads and device streams."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Generator
from typing import Any

import simpy

from emulator.sim.resources import Claims, Link, Work
from emulator.sim.timeline import Span

Process = Generator[simpy.Event, Any, None]
Mark = tuple[Span, ...]
"""Work that has been queued and may not have ended yet, as a CUDA event marks it."""


class World:
    def __init__(self) -> None:
        self.env = simpy.Environment()
        self.origin = Span("", "load", "host", "start", 0.0, 0.0, None)
        self.spans: list[Span] = []
        self.links: dict[str, Link] = defaultdict(Link)

    def run(self, process: Process) -> None:
        """Until the process ends. What it has queued may go on."""
        self.env.run(self.env.process(process))

    def ending(self, span: Span) -> simpy.Event:
        """An event at the end of a span that has not ended yet."""
        if span.end < math.inf:
            return self.env.timeout(span.end - self.env.now)
        span.finished = span.finished or self.env.event()
        return span.finished


class Thread:
    """A host thread. `factor` multiplies the time of all that it does."""

    def __init__(self, world: World, name: str, factor: float = 1.0, after: Span | None = None) -> None:
        self.world, self.name, self.factor, self.last = world, name, factor, after or world.origin

    def spawn(self, name: str, stretch: float = 1.0) -> Thread:
        """A thread that starts now and runs `stretch` times as slowly."""
        return Thread(self.world, name, self.factor * stretch, self.last)

    def spend(self, phase: str, name: str, seconds: float, resource: str = "host") -> simpy.Event:
        env = self.world.env
        self.book(phase, name, seconds, resource)
        return simpy.Timeout(env, self.last.end - env.now)

    def book(self, phase: str, name: str, seconds: float, resource: str = "host") -> None:
        """As `spend`, but it saves an event: the thread sleeps this off the next time that it spends anything.

        What it queues until then must wait for `last`.
        """
        world, before = self.world, self.last
        start = max(world.env.now, before.end)
        self.last = Span(self.name, phase, resource, name, start, start + seconds * self.factor, before)
        world.spans.append(self.last)

    def wait(self, *spans: Span) -> Process:
        for each in spans:
            if each.end > self.world.env.now:
                yield self.world.ending(each)
            if each.end >= self.last.end:
                self.last = each


class IdleThread(Thread):
    """Takes no time, for a simulation that is only asked for its memory."""

    def book(self, phase: str, name: str, seconds: float, resource: str = "host") -> None:
        pass

    def spend(self, phase: str, name: str, seconds: float, resource: str = "host") -> simpy.Event:
        return simpy.Timeout(self.world.env, 0.0)


class Stream:
    """An in-order queue of device work, served by a process of its own."""

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name
        self.mark: Mark = (world.origin,)
        """All that the next piece of work must wait for."""
        self._queue: deque[Work] = deque()
        self._idle: simpy.Event | None = None
        self._process: simpy.Process | None = None

    def wait(self, *spans: Span) -> None:
        """cudaStreamWaitEvent."""
        self.mark += spans

    def run(
        self,
        phase: str,
        resource: str,
        name: str,
        seconds: float,
        after: Mark = (),
        claims: Claims = (),
        size: float = 0.0,
        track: str = "",
    ) -> Work:
        """Queues work that takes `seconds` if it has the resources in `claims` to itself."""
        work = Work(track or self.name, phase, resource, name, math.inf, math.inf, None, size)
        return self.put(work, seconds, after, claims)

    def put(self, work: Work, seconds: float, after: Mark, claims: Claims) -> Work:
        """The same, for work that others may be waiting for already."""
        work.queue(seconds, self.mark + after, claims)
        self.world.spans.append(work)
        self._queue.append(work)
        self.mark = (work,)
        if self._process is None:
            self._process = self.world.env.process(self._serve())
        elif self._idle:
            self._idle.succeed()
            self._idle = None
        return work

    def _serve(self) -> Process:
        world, env = self.world, self.world.env
        assert self._process
        while True:
            if not self._queue:
                self._idle = env.event()
                yield self._idle
            work = self._queue.popleft()
            cause, now = work.after[0], env.now
            for each in work.after:
                if each.end > now:
                    yield world.ending(each)
                    now = env.now
                if each.end > cause.end:
                    cause = each
            work.cause, work.after = cause, ()
            if work.launch:
                work.launch.stream_free = now
            work.begin(now, self._process)
            while work.due > work.wakes:
                work.wakes = work.due
                try:  # noqa: SIM105, as `suppress` costs more than the event does
                    yield simpy.Timeout(env, max(work.due - now, 0.0))
                except simpy.Interrupt:  # its rate went up
                    pass
                now = env.now
            work.finish(now)
