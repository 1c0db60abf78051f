"""What happened when, and which of it the step had to wait for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from operator import attrgetter, itemgetter

import numpy as np
from msgspec import Struct, field

from emulator.costs.segments import Folded, Segment
from emulator.costs.table import Floats

_ONCE_A_STEP = ("allgather", "allreduce", "reduce-scatter", "optimizer", "offload")
RESOURCES = ("compute", "host", "link", "network", "loader")
Label = tuple[str, int, int]
"""An action's kind, its micro-batch, and its stage among those of its rank."""


class Launch(Struct, eq=False):
    """A segment as a thread launched it. The factors multiply its host's times and its device's."""

    segment: Segment
    began: float
    ends: float
    host_factor: float
    device_factor: float
    stream_free: float = 0.0

    def since(self, moment: float) -> tuple[Floats, Floats]:
        """Gives the launches from this moment on, and for each the device time of its primitive and all after it."""
        launched = self.segment.launched * self.host_factor + self.began
        first = launched.searchsorted(moment)
        return launched[first:], self.segment.remaining[first:] * self.device_factor

    def deciding(self) -> tuple[float, float]:
        """Gives the row of `since` that holds the segment's end back the most, at its full rate."""
        launched, remaining = _deciding(self.segment, self.host_factor, self.device_factor)
        return self.began + launched, remaining


@lru_cache(maxsize=1024)
def _deciding(segment: Segment, host_factor: float, device_factor: float) -> tuple[float, float]:
    launched, remaining = segment.launched * host_factor, segment.remaining * device_factor
    row = (launched + remaining).argmax()
    return launched.item(row), remaining.item(row)


class Span(Struct, eq=False):
    """A stretch of work on one track. From `start` on it waited for nothing; until then, for `cause`."""

    track: str
    phase: str
    resource: str
    name: str
    start: float = math.inf
    end: float = math.inf
    cause: Span | None = None
    bytes: float = 0.0
    launch: Launch | None = None
    launcher: Span | None = None
    """For a segment on a stream, this is the host's span that launched it."""
    label: Label | None = None
    """A pass's launches carry it, for timelines."""
    slowed_by: Span | None = None
    slowed_seconds: float = 0.0
    """Time lost to the collective `slowed_by`, which is charged to that collective."""
    times: float = 1.0
    """It stands for so many spans of the whole step."""

    def __repr__(self) -> str:
        return f"<{self.name} on {self.track}, from {self.start:.6g} to {self.end:.6g}>"

    @property
    def folded(self) -> tuple[Folded, ...]:
        """Gives the collectives that are folded into it."""
        return self.launch.segment.folded if self.launcher and self.launch else ()

    def pieces(self) -> Iterator[tuple[str, str, float, float]]:
        """Yields the name, layer, start and end of each primitive in it, or else of the span itself."""
        if self.launch is None or not self.launch.segment.primitives:
            yield self.name, "", self.start, self.end
            return
        segment, free = self.launch.segment, self.launch.stream_free
        launched, remaining = self.launch.since(-math.inf)
        if not self.launcher:
            starts, ends = np.append(self.start, launched[:-1]), launched
        else:
            seconds = remaining - np.append(remaining[1:], 0.0)
            starts = np.maximum.accumulate(np.maximum(launched + remaining, free + remaining[0])) - remaining
            stretch = (self.end - starts[0]) / max(starts[-1] + seconds[-1] - starts[0], 1e-15)
            starts = starts[0] + (starts - starts[0]) * stretch
            ends = starts + seconds * stretch
        for primitive, start, end in zip(segment.primitives, starts.tolist(), ends.tolist(), strict=True):
            if end - start > 1e-12:
                yield primitive.name, primitive.layer, start, end


def latest(spans: Iterable[Span]) -> Span:
    return max(spans, key=attrgetter("end"))


@dataclass(frozen=True)
class PhaseTime:
    seconds: float
    """The phase's share of the critical path. These sum to the step."""
    busy_seconds: float
    """How long it ran, hidden or not. In a pipeline, this is on the rank that runs it longest."""


class Run(Struct, eq=False, dict=True):
    """One steady-state step. Its figures are worked out when they are first read, so it must be complete by then."""

    played_seconds: float
    processes: list[list[Span]]
    """The spans of each process, in the order of issue."""
    last: Span
    phase_names: tuple[str, ...]
    number: int = 0
    """So many steps were played before it."""
    repeats: list[tuple[float, float, float]] = field(default_factory=list)
    """Each has the start and the end of a stretch that was played, and how many more of it the step has."""
    bubble_seconds: float = 0.0
    """In a pipeline, the busiest rank waits this long for the others."""
    loader_seconds: float = 0.0
    """The loader's workers hold the step back by this much, where they were not played."""

    @cached_property
    def spans(self) -> list[Span]:
        return list(chain.from_iterable(self.processes))

    @property
    def begin(self) -> float:
        return self.last.end - self.played_seconds

    @property
    def step_seconds(self) -> float:
        repeated = sum([(end - start) * times for start, end, times in self.repeats])
        return self.played_seconds + repeated + self.loader_seconds

    def repeat(self, start: float, end: float, times: float) -> None:
        """Makes a stretch stand for so many more. Repeats inside it come along."""
        self.repeats = [(a, b, own * (1 + times * (start <= a < end))) for a, b, own in self.repeats]
        self.repeats.append((start, end, times))

    def _unrolled(self, played: Floats) -> Floats:
        """Moves moments of the played step to where they lie in the whole one, but for an offset."""
        if not self.repeats:
            return played
        starts, ends, times = np.array(self.repeats).T
        whole: Floats = played + np.minimum(np.maximum(played[:, None], starts), ends) @ times
        return whole

    @cached_property
    def path(self) -> list[tuple[Span, float, float]]:
        """Lists what the step waited for, from when to when, walking back from its end."""
        span: Span | None = self.last
        path, now, begin = [], self.last.end, self.begin
        while span is not None and now > begin:
            start = span.start if span.cause and span.start > begin else begin
            if start <= now:
                path.append((span, start, now))
                now = start
            span = span.cause
        return path

    @cached_property
    def critical_path(self) -> dict[tuple[str, str], float]:
        """Gives its seconds by phase and resource."""
        moments = self._unrolled(np.array([self.last.end] + [start for _, start, _ in self.path]))
        shares: dict[tuple[str, str], float] = defaultdict(float)
        once: dict[str, dict[str, float]] = {phase: defaultdict(float) for phase in _ONCE_A_STEP}
        for (span, _, _), seconds in zip(self.path, (moments[:-1] - moments[1:]).tolist(), strict=True):
            if seconds <= 0:
                continue
            if self.bubble_seconds and span.phase in once:
                once[span.phase][span.track] += seconds
            if span.slowed_by:
                lost = seconds * span.slowed_seconds / (span.end - span.start)
                shares[span.slowed_by.phase, span.slowed_by.resource] += lost
                seconds -= lost
            shares[span.phase, span.resource] += seconds
            for price, share, _, _ in span.folded if span.launcher else ():
                shares[price.phase, price.resource] += seconds * share
                shares[span.phase, span.resource] -= seconds * share
        # Stages gather and reduce one after another. A rank's wait for the others' turns stays with that phase.
        turns = sum(sum(tracks.values()) - max(tracks.values()) for tracks in once.values() if tracks)
        if self.bubble_seconds > turns:
            _move_to_bubble(shares, self.bubble_seconds - turns)
        if self.loader_seconds:
            shares["load", "loader"] += self.loader_seconds
        return shares

    @cached_property
    def resources(self) -> dict[str, float]:
        seconds = dict.fromkeys(RESOURCES, 0.0)
        for (_, resource), share in self.critical_path.items():
            seconds[resource] += share
        return seconds

    @cached_property
    def busy(self) -> dict[str, float]:
        """Gives for each phase the longest that any process's host, or its devices, spend in it."""
        return dict(sorted(chain.from_iterable(map(_busy, self.processes)), key=itemgetter(1)))

    @cached_property
    def phases(self) -> dict[str, PhaseTime]:
        critical, busy = dict.fromkeys(self.phase_names, 0.0), self.busy
        for (phase, _), seconds in self.critical_path.items():
            critical[phase] = critical.get(phase, 0.0) + seconds
        return {name: PhaseTime(own, max(own, busy.get(name, 0.0))) for name, own in critical.items()}

    @cached_property
    def host_seconds(self) -> float:
        """Tells how long the busiest thread works."""
        threads: dict[str, float] = defaultdict(float)
        for span in self.spans:
            if type(span) is Span and span.resource == "host":
                threads[span.track] += (span.end - span.start) * span.times
        return max(threads.values(), default=0.0)

    def summary(self) -> Run:
        """Gives the same figures without the spans, so that they can be kept."""
        run = Run(self.step_seconds, [], Span("", "", "", "end"), self.phase_names)
        vars(run).update(critical_path=self.critical_path, busy=self.busy, host_seconds=self.host_seconds)
        return run


def _busy(spans: list[Span]) -> Iterator[tuple[str, float]]:
    """Yields how long one process is in each phase: on its host, on its devices, and folded into each stream."""
    covered: dict[tuple[str, object], float] = defaultdict(float)
    reached: dict[tuple[str, object], float] = defaultdict(float)
    folding: dict[tuple[str, Segment], float] = defaultdict(float)
    for span in sorted(spans, key=attrgetter("start")):
        start, end, key = span.start, span.end, (span.phase, type(span))
        if end > (before := reached[key]):
            covered[key] += (end - (start if start > before else before)) * span.times
            reached[key] = end
        # A segment's span leaves out what ran before its stream last ran dry, but those collectives count too.
        if span.launcher and (launch := span.launch) and launch.segment.folded:
            seconds = launch.segment.device_seconds * launch.device_factor + span.slowed_seconds
            folding[span.track, launch.segment] += seconds * span.times
    for (track, segment), seconds in folding.items():
        for price, _, running, _ in segment.folded:
            covered[price.phase, track] += running * seconds
    return ((phase, seconds) for (phase, _), seconds in covered.items())


def _move_to_bubble(shares: dict[tuple[str, str], float], seconds: float) -> None:
    """The critical path runs through other stages' passes while the busiest rank waits: that is the bubble."""
    passes = {key: share for key, share in shares.items() if key[0] not in _ONCE_A_STEP}
    moved = min(1.0, seconds / sum(passes.values()))
    for (phase, resource), share in passes.items():
        shares[phase, resource] -= share * moved
        shares["bubble", resource] += share * moved
