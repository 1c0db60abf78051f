"""Work on a device, what it shares with other work, and how its rate follows from who else is there."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct
from simpy import Environment, Event, Timeout

from emulator.costs.segments import Folded
from emulator.sim.timeline import Launch, Span

LATER = 1 + 1e-10
"""What is later only by rounding does not take over the critical path, which so stays on one of like stages."""


class Link:
    """Its users' loads are the shares of it that each would take alone. Past 1, all slow down alike."""

    def __init__(self) -> None:
        self.users: dict[Work, float] = {}

    def rate(self, work: Work) -> float:
        """Where a segment's own collectives come and go, it is the mean over the time with and without them."""
        total = sum(self.users.values())
        rate = usual = 1 / max(1.0, total)
        for user in self.users:
            for burst in user.bursts:
                if load := burst.loads.get(self):
                    share = min(1.0, burst.folded.running * burst.crowding * user.present_rate())
                    rate -= share * (usual - 1 / max(1.0, total + load))
        return max(rate, 1 / (total + 1)) if rate < usual else usual


class Multiprocessors(Link):
    """A GPU's compute. A collective's load is the share that it takes away, and a kernel's is 0.

    Kernels on several streams do not slow one another: only measured traces have those, and their times include it.
    """

    def rate(self, work: Work) -> float:
        taken = 0.0
        for user, load in () if self.users[work] else self.users.items():
            if load > taken:
                work.slowed_by, taken = user, load
        return 1 - taken


Claims = tuple[tuple[Link, float], ...]


class Burst(Struct):
    """Collectives that are folded into a segment, and the links that they load while they run."""

    loads: dict[Link, float]
    folded: Folded

    @property
    def crowding(self) -> float:
        """Tells how many times as long they take beside the links' other users."""
        most = 1.0
        for link, load in self.loads.items():
            if (total := sum(link.users.values(), load)) > most:
                most = total
        return most


class Work(Span, kw_only=True):
    """A span on a stream. Its start and end are not known until the clock reaches them.

    SimPy's timeouts move it on. It is no process, since waking one would double the events of a step.
    """

    env: Environment
    seconds: float = 0.0
    """What it takes from `start` on, at its full rate."""
    claims: Claims = ()
    bursts: tuple[Burst, ...] = ()
    after: tuple[Span, ...] = ()
    started: Event | None = None
    waiting: tuple[Callable[[], object], ...] = ()
    """These are called when it ends."""
    rate: float = 1.0
    due: float = math.inf
    """It ends then, unless a rate changes."""
    _left: float = 0.0
    """What it had left to do at `_since`, at its full rate."""
    _since: float = 0.0
    _feeder: Launch | None = None
    """This is its launch, if that may not keep ahead of it."""
    _starved: tuple[float, float] | None = None
    """If a launch decides its end, this is the moment of that launch and what is left to do then."""
    _alarm: Event | None = None
    _wakes: float = 0.0

    def start_when_ready(self, _: object = None) -> None:
        cause = self.after[0]
        for span in self.after:
            if span.end > cause.end * LATER:
                cause = span
        if cause.end == math.inf:
            assert isinstance(cause, Work)
            cause.waiting += (self.start_when_ready,)
            return
        if cause.end > (now := self.env.now):
            Timeout(self.env, cause.end - now).callbacks.append(self.start_when_ready)
            return
        self.cause, self.after, self._left, shared = cause, (), self.seconds, False
        self.start = self._since = now
        if launch := self.launch:
            launch.stream_free = now
            if launch.ends > now and sum(row := launch.deciding()) > now + self.seconds:
                self._feeder, self._starved = launch, row
        for resource, load in self.claims:
            if resource.users:
                shared = True
            resource.users[self] = load
        if shared:
            self._tell_others(now)
            self.rate = self.present_rate()
        self._plan(now)
        if self.started:
            self.started.succeed()

    def _plan(self, now: float) -> None:
        """Works out when it is due, which cannot be before what is yet to be launched has run."""
        due = now + self._left / self.rate
        if self._starved and self.rate == 1 and self._starved[0] >= now:
            due = sum(self._starved)
        elif self._feeder and self._feeder.ends > now:
            times, left = self._feeder.since(now)
            ends, self._starved = times + left / self.rate, None
            if len(ends) and ends.item(row := ends.argmax()) > due:
                due, self._starved = ends.item(row), (times.item(row), left.item(row))
        self.due = due
        if self._alarm is None or due < self._wakes:  # if it is due later instead, it finds out on waking
            self._set_alarm(now)

    def _set_alarm(self, now: float) -> None:
        self._wakes = due = self.due
        self._alarm = alarm = Timeout(self.env, due - now if due > now else 0.0)
        alarm.callbacks.append(self._wake)

    def _wake(self, alarm: Event) -> None:
        if alarm is not self._alarm:  # its rate went up, and an earlier alarm was set
            return
        now = self.env.now
        if self.due > self._wakes:
            self._set_alarm(now)
            return
        if self._starved:
            (self.start, self.seconds), self.cause = self._starved, self.launcher
        if self.slowed_by:
            self.slowed_seconds = max(0.0, now - self.start - self.seconds)
        self.end, self._alarm, shared = now, None, False
        for resource, _ in self.claims:
            del resource.users[self]
            if resource.users:
                shared = True
        if shared:
            self._tell_others(now)
        waiting, self.waiting = self.waiting, ()
        for tell in waiting:
            tell()

    def present_rate(self) -> float:
        if self.bursts:
            return 1 / self._stretch()
        rate = 1.0
        for resource, _ in self.claims:
            if len(resource.users) > 1 and (allowed := resource.rate(self)) < rate:
                rate = allowed
        return rate

    def _stretch(self) -> float:
        """A segment's kernels lose multiprocessors to other collectives, and its own collectives lose links."""
        stretch, multiprocessors = 1.0, self.claims[0][0]
        if len(multiprocessors.users) > 1:
            computing = 1 - sum(burst.folded.lost for burst in self.bursts)
            stretch += computing * (1 / multiprocessors.rate(self) - 1)
        for burst in self.bursts:
            if (longer := (burst.crowding - 1) * burst.folded.running - burst.folded.spare) > 0:
                stretch += longer
                self.slowed_by = next(
                    user for link in burst.loads for user, load in link.users.items() if load
                )
        return stretch

    def _tell_others(self, now: float) -> None:
        """Gives their new rates to the other users of what it loads."""
        for resource, load in self.claims:
            for other in resource.users if load or self.bursts else ():
                if other is not self and (rate := other.present_rate()) != other.rate:
                    other._advance(now)
                    other.rate = rate
                    other._plan(now)

    def _advance(self, now: float) -> None:
        """Takes off what was done since its rate last changed."""
        left = self._left - (now - self._since) * self.rate
        if (launch := self._feeder) and launch.ends > self._since:
            times, remaining = launch.since(self._since)
            lefts = remaining - np.maximum(now - times, 0.0) * self.rate
            if len(lefts) and lefts.item(row := lefts.argmax()) > left:
                # The stream ran dry until this primitive was launched, so nothing before that delays its end.
                left, self.cause = lefts.item(row), self.launcher
                self.start, self.seconds = times.item(row), remaining.item(row)
        self._left, self._since, self._starved = max(left, 0.0), now, None
