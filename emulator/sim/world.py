"""The clock, and what runs on it: host threads, which are SimPy processes, and device streams."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Generator
from typing import Any

import simpy

from emulator.sim.resources import LATER, Claims, Link, Work
from emulator.sim.timeline import Span

Process = Generator[simpy.Event, Any, None]
Mark = tuple[Span, ...]
"""Work that has been queued and may not have ended yet, as a CUDA event marks it."""


class World:
    """One training process's links, and its spans in the order of issue. A pipeline's ranks share `env`."""

    def __init__(self, env: simpy.Environment | None = None) -> None:
        self.env = env or simpy.Environment()
        self.origin = Span("", "load", "host", "start", 0.0, 0.0)
        self.spans: list[Span] = []
        self.step = 0
        """The number of the step that `spans` belongs to."""
        self.links: dict[str, Link] = defaultdict(Link)

    def run(self, process: Process) -> None:
        """Runs the clock until the process ends. What it has queued may go on."""
        self.env.run(self.env.process(process))


class Thread:
    """A host thread. `factor` multiplies the time of all that it does."""

    def __init__(self, world: World, name: str, factor: float = 1.0, after: Span | None = None) -> None:
        self.world, self.name, self.factor, self.last = world, name, factor, after or world.origin
        self.owed: list[tuple[str, str, float]] = []
        """It books these after its next segment's launches, or before its next collective's."""

    def spawn(self, name: str, stretch: float = 1.0) -> Thread:
        """Gives a thread that starts now and runs `stretch` times as slowly."""
        return Thread(self.world, name, self.factor * stretch, self.last)

    def spend(self, phase: str, name: str, seconds: float, resource: str = "host") -> simpy.Event:
        env = self.world.env
        return simpy.Timeout(env, max(self.book(phase, name, seconds, resource).end - env.now, 0.0))

    def book(self, phase: str, name: str, seconds: float, resource: str = "host") -> Span:
        """Works as `spend` does, but saves an event: the thread sleeps this off the next time that it waits.

        What it queues until then must wait for `last`.
        """
        world, before = self.world, self.last
        start = now if (now := world.env.now) > before.end else before.end
        self.last = Span(self.name, phase, resource, name, start, start + seconds * self.factor, before)
        world.spans.append(self.last)
        return self.last

    def pay(self) -> None:
        while self.owed:
            self.book(*self.owed.pop())

    def wait(self, *spans: Span) -> Process:
        env = self.world.env
        for span in spans:
            if isinstance(span, Work) and span.end == math.inf:
                span.waiting += ((ended := simpy.Event(env)).succeed,)
                yield ended
            elif span.end > env.now:
                yield simpy.Timeout(env, span.end - env.now)
            if span.end > self.last.end * LATER:
                self.last = span


class IdleThread(Thread):
    """Takes no time, for a simulation that is only asked for its memory."""

    def book(self, phase: str, name: str, seconds: float, resource: str = "host") -> Span:
        return self.last


class Stream:
    """An in-order queue of device work."""

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name
        self.mark: Mark = (world.origin,)
        """All that the next piece of work must wait for."""

    def wait(self, *spans: Span) -> None:
        """Does what cudaStreamWaitEvent does."""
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
        work = Work(track or self.name, phase, resource, name, bytes=size, env=self.world.env)
        work.seconds, work.claims = seconds, claims
        return self.put(work, after)

    def put(self, work: Work, after: Mark) -> Work:
        """Queues work that others may be waiting for already."""
        work.after, self.mark = self.mark + after, (work,)
        self.world.spans.append(work)
        work.start_when_ready()
        return work
