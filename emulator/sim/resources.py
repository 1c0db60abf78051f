"""What work shares, and how its rate follows from who else is there."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simpy

from emulator.costs.segments import Folded
from emulator.sim.timeline import Span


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
        if self.users[work] or not (taken := max(self.users.values())):
            return 1.0
        work.slowed_by = max(self.users, key=self.users.__getitem__)
        return 1 - taken


Claims = tuple[tuple[Link, float], ...]


class Burst(NamedTuple):
    """Collectives that are folded into a segment, and the links that they load while they run."""

    loads: dict[Link, float]
    folded: Folded

    @property
    def crowding(self) -> float:
        """How many times as long they take beside the links' other users."""
        return max([1.0, *(load + sum(link.users.values()) for link, load in self.loads.items())])


class Work(Span):
    """A span that was put on a stream. Its start and end are not known until the clock reaches them."""

    __slots__ = (
        "after",
        "bursts",
        "claims",
        "due",
        "left",
        "rate",
        "seconds",
        "set_alarm",
        "since",
        "started",
        "starved",
        "wakes",
    )

    def queue(
        self, seconds: float, after: tuple[Span, ...], claims: Claims, bursts: tuple[Burst, ...]
    ) -> None:
        self.seconds = self.left = seconds
        """At its full rate: since `start`, and still to do."""
        self.after, self.claims, self.bursts = after, claims, bursts
        self.due = math.inf
        """When it will end, if no rate changes."""
        self.wakes = -math.inf
        """When its stream next looks at it."""
        self.started: simpy.Event | None = None

    def begin(self, now: float, set_alarm: Callable[[float], None]) -> None:
        self.start = self.since = now
        self.set_alarm, self.rate, shared = set_alarm, 1.0, False
        self.starved: int | None = None
        """The primitive whose launch decides its end, if one does."""
        for resource, load in self.claims:
            shared = shared or bool(resource.users)
            resource.users[self] = load
        if shared:
            self._tell_others(now)
            self.rate = self.present_rate()
        self._plan(now)
        set_alarm(now)
        if self.started:
            self.started.succeed()

    def finish(self, now: float) -> None:
        if self.starved is not None:
            self._restart(self.starved)
        self.end, shared = now, False
        if self.slowed_by:
            self.slowed_seconds = max(0.0, now - self.start - self.seconds)
        for resource, _ in self.claims:
            del resource.users[self]
            shared = shared or bool(resource.users)
        if shared:
            self._tell_others(now)
        del self.set_alarm  # or the stream and its work would keep each other alive

    def present_rate(self) -> float:
        if self.bursts:
            return 1 / self._stretch()
        rate = 1.0
        for resource, _ in self.claims:
            if len(resource.users) > 1:
                rate = min(rate, resource.rate(self))
        return rate

    def _stretch(self) -> float:
        """A segment's kernels lose multiprocessors to other collectives, and its own collectives lose links."""
        computing = 1 - sum(burst.folded.lost for burst in self.bursts)
        stretch = 1 + computing * (1 / self.claims[0][0].rate(self) - 1)
        for burst in self.bursts:
            if (longer := (burst.crowding - 1) * burst.folded.running - burst.folded.spare) > 0:
                stretch += longer
                self.slowed_by = next(
                    user for link in burst.loads for user, load in link.users.items() if load
                )
        return stretch

    def _tell_others(self, now: float) -> None:
        """Gives those that share a resource with it their new rates."""
        others = [each for resource, _ in self.claims for each in resource.users if each is not self]
        for each in others:
            if (rate := each.present_rate()) != each.rate:
                each._advance(now)
                each.rate = rate
                each._plan(now)
                if each.due < each.wakes:  # if it is due later instead, its stream finds out on waking
                    each.set_alarm(now)

    def _plan(self, now: float) -> None:
        """It cannot end before what is yet to be launched has."""
        self.due = now + self.left / self.rate
        if (launch := self.launch) and launch.ends > now:
            end, row = launch.earliest_end(now, self.rate, self.due)
            if end > self.due:
                self.due, self.starved = end, row

    def _restart(self, row: int) -> None:
        """The stream ran dry until this primitive was launched, so nothing before that delays its end."""
        assert self.launch
        (self.start, self.seconds), self.cause = self.launch.at(row), self.launcher

    def _advance(self, now: float) -> None:
        """Takes off what was done since the rate last changed."""
        self.left -= (now - self.since) * self.rate
        if (launch := self.launch) and launch.ends > self.since:
            times, remaining = launch.arrays()
            first = times.searchsorted(self.since)
            left = remaining[first:] - np.maximum(now - times[first:], 0.0) * self.rate
            if len(left) and left.item(row := left.argmax()) > self.left:
                self.left = left.item(row)
                self._restart(int(first + row))
        self.left, self.since, self.starved = max(self.left, 0.0), now, None
