"""A GPU: its streams, and the queue of launches that lets the host run ahead of them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable

import simpy

from emulator.costs.segments import Segment
from emulator.sim.resources import Burst, Claims, Multiprocessors, Work
from emulator.sim.timeline import Label, Launch, Span
from emulator.sim.world import Mark, Process, Stream, Thread, World

LAUNCH_QUEUE_DEPTH = 1024
"""Launches that CUDA holds for a device before the next one blocks the host."""
QUEUE_FULL = "launch queue full"
_CLOSE = 1e-4


class Device:
    """`factor` multiplies its kernels' times. A CPU is `synchronous`: the launching thread does the work itself."""

    def __init__(self, world: World, name: str, factor: float = 1.0, synchronous: bool = False) -> None:
        self.world, self.name, self.factor, self.synchronous = world, name, factor, synchronous
        self.exchange: tuple[float, str] | None = None
        """For recorded collectives on another link: the factor on their times, and the resource that they need."""
        self.main = Stream(world, f"{name} compute")
        self.streams: dict[int | str, Stream] = {0: self.main}
        self.multiprocessors = Multiprocessors()
        self._computing: Claims = ((self.multiprocessors, 0.0),)
        self._bursts: dict[Segment, tuple[Claims, tuple[Burst, ...]]] = {}
        self._after_row: dict[int, Mark] = {}
        self._launched: deque[tuple[Work, float, float]] = deque()
        """What may still be in the launch queue, with its launches and its seconds."""
        self._launches = 0.0

    def stream(self, key: int | str) -> Stream:
        if key not in self.streams:
            name = key if isinstance(key, str) else f"stream {key}"
            self.streams[key] = Stream(self.world, f"{self.name} {name}")
        return self.streams[key]

    @property
    def mark(self) -> Mark:
        """Marks all that has been queued, on any stream."""
        return tuple(span for stream in self.streams.values() for span in stream.mark)

    def claims(self, loads: Iterable[tuple[str, float]]) -> Claims:
        return tuple([(self.world.links[link], load) for link, load in loads])

    def _with_bursts(self, segment: Segment) -> tuple[Claims, tuple[Burst, ...]]:
        """A segment loads its links only in bursts, so its own claims on them are of nothing."""
        if segment not in self._bursts:
            bursts = tuple(Burst(dict(self.claims(own.price.loads)), own) for own in segment.folded)
            links = {link: 0.0 for burst in bursts for link in burst.loads}
            self._bursts[segment] = (*self._computing, *links.items()), bursts
        return self._bursts[segment]

    def kernel(self, phase: str, name: str, seconds: float, *after: Span) -> Span:
        return self.main.run(phase, "compute", name, seconds * self.factor, after, self._computing)

    def play(
        self, thread: Thread, segment: Segment, label: Label | None = None, share: float = 1.0
    ) -> Process:
        """Launches a segment, and ends when the thread may go on. `share` is the part of its compute to run."""
        yield from self.launch(thread, segment, label, share)
        yield from thread.wait(thread.last)

    def launch(
        self, thread: Thread, segment: Segment, label: Label | None = None, share: float = 1.0
    ) -> Iterable[simpy.Event]:
        """Works as `play` does, but the thread only books its time, which is enough if it has the streams to itself."""
        stream, before = self.stream(segment.stream) if segment.stream else self.main, thread.last
        phase, factor, needs = segment.phase, self.factor * share, segment.resource
        if segment.shown_as:  # the GPU idles, so a faster one would not shorten it
            phase, factor, needs = segment.shown_as, thread.factor, "host"
        elif segment.exchanges and self.exchange:
            factor, needs = self.exchange
        resource = "loader" if segment.resource == "loader" else "host"
        host = thread.book(phase, segment.name, segment.host_seconds, resource)
        host.label, host.launch = label, Launch(segment, host.start, host.end, thread.factor, factor)
        if segment.waits:
            stream.wait(*self._marks(segment.waits))
        if seconds := segment.device_seconds * factor:
            claims, bursts = self._with_bursts(segment) if segment.folded else (self._computing, ())
            work = Work(stream.name, phase, needs, segment.name, launch=host.launch, env=self.world.env)
            work.launcher, work.seconds, work.claims, work.bursts = host, seconds, claims, bursts
            stream.put(work, (host if self.synchronous else before,))
            self._launched.append((work, segment.launches, seconds))
            self._launches += segment.launches
        self._after_row[segment.last_row] = stream.mark
        if thread.owed:
            thread.pay()
        if self.synchronous and seconds:
            yield from thread.wait(work)
        if self._launches > LAUNCH_QUEUE_DEPTH:
            yield from self._wait_for_room(thread)
        if segment.syncs is not None:
            yield from thread.wait(*(self._marks(segment.syncs) or stream.mark))

    def _marks(self, rows: tuple[int, ...]) -> list[Span]:
        return [span for row in rows for span in self._after_row.get(row, ())]

    def _wait_for_room(self, thread: Thread) -> Process:
        """Waits until the thread's last launch fits in the queue. A segment's kernels are taken to be alike."""
        while self._launches - self._launched[0][1] >= LAUNCH_QUEUE_DEPTH:
            self._launches -= self._launched.popleft()[1]
        env, (work, launches, seconds) = self.world.env, self._launched[0]
        may_remain = seconds * (1 - (self._launches - LAUNCH_QUEUE_DEPTH) / launches)
        if work.due == math.inf:
            work.started = work.started or simpy.Event(env)
            yield work.started
        # Its rate may rise at any moment, so sleep only for as long as it would need at its full rate.
        while work.end == math.inf:
            if (wait := (work.due - env.now) * work.rate - may_remain) <= _CLOSE * seconds:
                break
            yield simpy.Timeout(env, wait)
        if (now := env.now) > thread.last.end:
            thread.last = Span(thread.name, work.phase, work.resource, QUEUE_FULL, now, now, work)


class IdleDevice(Device):
    """Launches nothing, for a simulation that is only asked for its memory."""

    def kernel(self, phase: str, name: str, seconds: float, *after: Span) -> Span:
        return self.world.origin

    def launch(
        self, thread: Thread, segment: Segment, label: Label | None = None, share: float = 1.0
    ) -> Iterable[simpy.Event]:
        return ()
