"""What happened when, and which of it the step had to wait for."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from emulator.costs.segments import Folded, Segment
from emulator.costs.table import Floats

K = TypeVar("K")
_ONCE_A_STEP = ("allgather", "allreduce", "reduce-scatter", "optimizer", "offload")
RESOURCES = ("compute", "host", "link", "network", "loader")


class Launch:
    """A segment as a thread launched it."""

    __slots__ = ("_arrays", "_factors", "began", "ends", "segment", "stream_free")

    def __init__(self, segment: Segment, began: float, ends: float, factors: tuple[float, float]) -> None:
        """`factors` are on the host's time and on the device's."""
        self.segment, self.began, self.ends, self.stream_free = segment, began, ends, began
        self._factors = factors
        self._arrays: tuple[Floats, Floats] | None = None

    def arrays(self) -> tuple[Floats, Floats]:
        """When each primitive is launched, and the device time of it and all after it."""
        if self._arrays is None:
            host, device = self._factors
            self._arrays = self.segment.launched * host + self.began, self.segment.remaining * device
        return self._arrays

    def at(self, row: int) -> tuple[float, float]:
        """Gives one row of `arrays`."""
        segment, (host, device) = self.segment, self._factors
        return segment.launched.item(row) * host + self.began, segment.remaining.item(row) * device

    def earliest_end(self, now: float, rate: float, due: float) -> tuple[float, int]:
        """Gives the end that the launches from `now` on allow, and the row that decides it, if it is past `due`."""
        if rate == 1:
            launched, remaining = self.at(row := _deciding_row(self.segment, self._factors))
            if launched >= now or launched + remaining <= due:
                return launched + remaining, row
        times, left = self.arrays()
        first = int(times.searchsorted(now))
        if first == len(times):
            return due, 0
        ends = times[first:] + left[first:] / rate
        return ends.item(row := int(ends.argmax())), first + row


@lru_cache(maxsize=1024)
def _deciding_row(segment: Segment, factors: tuple[float, float]) -> int:
    return int((segment.launched * factors[0] + segment.remaining * factors[1]).argmax())


@dataclass(slots=True, eq=False)
class Span:
    """A stretch of work on one track. From `start` on it waited for nothing; until then, for `cause`."""

    track: str
    phase: str
    resource: str
    name: str
    start: float
    end: float
    cause: Span | None = field(repr=False)
    bytes: float = 0.0
    launch: Launch | None = None
    launcher: Span | None = field(default=None, repr=False)
    """For a segment on a stream: the host's span that launched it."""
    slowed_by: Span | None = field(default=None, repr=False)
    slowed_seconds: float = 0.0
    """Time lost to the collective `slowed_by`, which is charged to that collective."""
    waiting: tuple[Callable[[], object], ...] = field(default=(), repr=False)
    """These are called when it ends."""
    label: tuple[str, int, int] | None = None
    """On a pass's launches, for timelines: the action's kind, micro-batch and stage among its rank's."""

    @property
    def folded(self) -> tuple[Folded, ...]:
        """The collectives that are folded into it."""
        return self.launch.segment.folded if self.launch and self.launcher else ()

    def pieces(self) -> Iterator[tuple[str, str, float, float]]:
        """Name, layer, start and end of each primitive in it, or else of the span itself."""
        if self.launch is None or not self.launch.segment.primitives:
            yield self.name, "", self.start, self.end
            return
        segment, free = self.launch.segment, self.launch.stream_free
        launched, remaining = self.launch.arrays()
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


def _with_bubble(shares: dict[tuple[str, str], float], seconds: float) -> dict[tuple[str, str], float]:
    """The critical path runs through other stages' passes while the busiest rank waits: that is the bubble."""
    passes = {key: each for key, each in shares.items() if key[0] not in _ONCE_A_STEP}
    moved = min(1.0, seconds / sum(passes.values()))
    for key, each in passes.items():
        shares[key] -= each * moved
        shares["bubble", key[1]] += each * moved
    return shares


@dataclass(frozen=True)
class PhaseTime:
    seconds: float
    """The phase's share of the critical path. These sum to the step."""
    busy_seconds: float
    """How long it ran anywhere, hidden or not."""


class Repeat(NamedTuple):
    """A stretch of a played step that stands for so many more: when the GPU ran it, and when the host did."""

    device: tuple[float, float]
    host: tuple[float, float]
    times: float


def _clock(stretches: Sequence[tuple[tuple[float, float], float]]) -> Callable[[float], float]:
    """From a moment of the played step to that of the whole one, in which each stretch comes so many more times."""
    knots, lines = [], [(1.0, 0.0)]
    for moment, change in sorted(edge for (a, b), times in stretches for edge in ((a, times), (b, -times))):
        knots.append(moment)
        lines.append((lines[-1][0] + change, lines[-1][1] - change * moment))

    def clock(moment: float) -> float:
        slope, offset = lines[bisect_right(knots, moment)]
        return slope * moment + offset

    return clock if knots else float


@dataclass(frozen=True, eq=False)
class Run:
    """One steady-state step."""

    step_seconds: float
    spans: list[Span]
    last: Span
    phase_names: tuple[str, ...]
    bubble_seconds: float = 0.0
    """In a pipeline: how long the busiest rank waits for the others."""
    repeats: tuple[Repeat, ...] = ()
    """`step_seconds` includes them, and `spans` does not."""

    @property
    def begin(self) -> float:
        return self.last.end - self.step_seconds + sum((b - a) * times for (a, b), _, times in self.repeats)

    @cached_property
    def path(self) -> list[tuple[Span, float, float]]:
        """What the step waited for, from when to when, walking back from its end for the length of one step."""
        span: Span | None = self.last
        path, now, begin = [], self.last.end, self.begin
        while span is not None and now > begin:
            start = span.start if span.cause and span.start > begin else begin
            if start < now:
                path.append((span, start, now))
                now = start
            span = span.cause
        return path

    @cached_property
    def critical_path(self) -> dict[tuple[str, str], float]:
        """Seconds by phase and resource."""
        shares: dict[tuple[str, str], float] = defaultdict(float)
        clock = _clock([(repeat.device, repeat.times) for repeat in self.repeats])
        now = clock(self.last.end)
        once: dict[str, dict[str, float]] = {phase: defaultdict(float) for phase in _ONCE_A_STEP}
        for span, start, _ in self.path:
            seconds = now - (now := clock(start))
            if span.phase in once:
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
        return _with_bubble(shares, self.bubble_seconds - turns) if self.bubble_seconds > turns else shares

    @cached_property
    def resources(self) -> dict[str, float]:
        path = self.critical_path.items()
        return {name: sum(seconds for (_, each), seconds in path if each == name) for name in RESOURCES}

    @cached_property
    def busy(self) -> dict[str, float]:
        """For each phase, the longer of the host's time in it and the devices'."""
        busy: dict[str, float] = defaultdict(float)
        for on_host in (False, True):
            clock = _clock(
                [(repeat.host if on_host else repeat.device, repeat.times) for repeat in self.repeats]
            )
            covered: dict[str, float] = defaultdict(float)
            totals: dict[tuple[str, str], float] = defaultdict(float)
            folding: dict[tuple[str, Segment], float] = defaultdict(float)
            spans = [span for span in self.spans if (type(span) is Span) == on_host]
            for span in sorted(spans, key=attrgetter("start")):
                phase, start, end = span.phase, span.start, span.end
                if (until := covered[phase]) < end:
                    totals["", phase] += clock(end) - clock(start if start > until else until)
                    covered[phase] = end
                if span.launcher and span.launch and span.launch.segment.folded:
                    folding[span.track, span.launch.segment] += clock(end) - clock(start)
            for (track, segment), seconds in folding.items():
                for price, _, share, _ in segment.folded:
                    totals[track, price.phase] += share * seconds
            for (_, phase), seconds in totals.items():
                busy[phase] = max(busy[phase], seconds)
        return busy

    @cached_property
    def thread_seconds(self) -> dict[str, float]:
        """How long each host thread works, on the critical path or off it."""
        clock = _clock([(repeat.host, repeat.times) for repeat in self.repeats])
        seconds: dict[str, float] = defaultdict(float)
        for span in self.spans:
            if type(span) is Span and span.resource == "host":
                seconds[span.track] += clock(span.end) - clock(span.start)
        return seconds

    @cached_property
    def phases(self) -> dict[str, PhaseTime]:
        critical: dict[str, float] = defaultdict(float)
        for (phase, _), seconds in self.critical_path.items():
            critical[phase] += seconds
        names = dict.fromkeys((*self.phase_names, *critical))
        return {
            name: PhaseTime(critical[name], max(critical[name], self.busy.get(name, 0.0))) for name in names
        }

    @property
    def host_load(self) -> float:
        """The share of the step for which the busiest thread works."""
        return max(self.thread_seconds.values(), default=0.0) / (self.step_seconds or 1.0)

    def repeating(self, repeats: Sequence[Repeat]) -> Run:
        """This run with more repeats. Those that it has already are repeated with any that hold them."""
        own = [
            Repeat(
                *inner[:2], inner.times * (1 + sum(n for (a, b), _, n in repeats if a <= inner.device[0] < b))
            )
            for inner in self.repeats
        ]
        every = (*own, *repeats)
        seconds = self.last.end - self.begin + sum((b - a) * times for (a, b), _, times in every)
        return Run(seconds, self.spans, self.last, self.phase_names, self.bubble_seconds, every)

    def summary(self) -> Run:
        """Gives the same figures without the spans, so that they can be kept."""
        end = Span("", self.last.phase, self.last.resource, "end", self.last.end, self.last.end, None)
        run = Run(self.step_seconds, [], end, self.phase_names, self.bubble_seconds)
        vars(run).update(critical_path=self.critical_path, busy=self.busy, thread_seconds=self.thread_seconds)
        return run

    def plus(self, others: Mapping[Run, float], floor: float = 0.0) -> Run:
        """This run, and so many times each of the others. A loader may hold it to `floor`."""
        terms = {**others, self: 1 + others.get(self, 0.0)}
        own = sum(each.step_seconds * times for each, times in terms.items())
        return _Sum(max(own, floor), self.spans, self.last, self.phase_names, terms=terms, own_seconds=own)


@dataclass(frozen=True, eq=False)
class _Sum(Run):
    _: KW_ONLY
    terms: Mapping[Run, float]
    own_seconds: float

    def _summed(self, part: Callable[[Run], Mapping[K, float]]) -> dict[K, float]:
        total: dict[K, float] = defaultdict(float)
        for run, times in self.terms.items():
            for key, seconds in part(run).items():
                total[key] += seconds * times
        return {key: max(0.0, each) for key, each in total.items()}

    @cached_property
    def critical_path(self) -> dict[tuple[str, str], float]:
        summed = self._summed(attrgetter("critical_path"))
        scale = self.own_seconds / sum(summed.values())
        path = defaultdict(float, {key: each * scale for key, each in summed.items()})
        path["load", "loader"] += self.step_seconds - self.own_seconds
        return path

    @cached_property
    def busy(self) -> dict[str, float]:
        return self._summed(attrgetter("busy"))

    @cached_property
    def thread_seconds(self) -> dict[str, float]:
        return self._summed(attrgetter("thread_seconds"))
