"""The clock, and what runs on it: host threads, which are SimPy processes, and device streams."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Generator
from typing import Any

import simpy

from emulator.sim.resources import Burst, Claims, Link, Work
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
        event = simpy.Event(self.env)
        span.waiting += (event.succeed,)
        return event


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
        start = now if (now := world.env.now) > before.end else before.end
        self.last = Span(self.name, phase, resource, name, start, start + seconds * self.factor, before)
        world.spans.append(self.last)

    def wait(self, *spans: Span) -> Process:
        for span in spans:
            if span.end > self.world.env.now:
                yield self.world.ending(span)
            if span.end >= self.last.end:
                self.last = span


class IdleThread(Thread):
    """Takes no time, for a simulation that is only asked for its memory."""

    def book(self, phase: str, name: str, seconds: float, resource: str = "host") -> None:
        pass

    def spend(self, phase: str, name: str, seconds: float, resource: str = "host") -> simpy.Event:
        return simpy.Timeout(self.world.env, 0.0)


class Stream:
    """An in-order queue of device work, which moves on as SimPy's timeouts go off.

    It is no process, since waking one would double the events of a step.
    """

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name
        self.mark: Mark = (world.origin,)
        """All that the next piece of work must wait for."""
        self._queue: deque[Work] = deque()
        """Its first entry is running, or is the next to."""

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

    def put(
        self, work: Work, seconds: float, after: Mark, claims: Claims, bursts: tuple[Burst, ...] = ()
    ) -> Work:
        """The same, for work that others may be waiting for already."""
        work.queue(seconds, self.mark + after, claims, bursts)
        self.world.spans.append(work)
        self._queue.append(work)
        self.mark = (work,)
        if len(self._queue) == 1:
            self._start_next()
        return work

    def _start_next(self, _: object = None) -> None:
        work, env = self._queue[0], self.world.env
        cause, now = work.after[0], env.now
        for span in work.after:
            if span.end == math.inf:
                span.waiting += (self._start_next,)
                return
            if span.end > cause.end:
                cause = span
        if cause.end > now:
            simpy.Timeout(env, cause.end - now).callbacks.append(self._start_next)
            return
        work.cause, work.after = cause, ()
        if work.launch:
            work.launch.stream_free = now
        work.begin(now, self._set_alarm)

    def _set_alarm(self, now: float) -> None:
        work = self._queue[0]
        work.wakes = work.due
        self._alarm = simpy.Timeout(self.world.env, work.due - now if work.due > now else 0.0)
        self._alarm.callbacks.append(self._wake)

    def _wake(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:  # the rate went up, and an earlier alarm was set
            return
        work, now = self._queue[0], self.world.env.now
        if work.due > work.wakes:
            self._set_alarm(now)
            return
        self._queue.popleft().finish(now)
        if self._queue:
            self._start_next()
        waiting, work.waiting = work.waiting, ()
        for tell in waiting:
            tell()
