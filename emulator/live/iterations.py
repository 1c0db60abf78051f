"""The loop's usual iteration, over all its models, as one trace."""

from __future__ import annotations

import statistics
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec.structs import replace

from emulator.capture.record.loop import SEVERAL_BATCHES, SEVERAL_PASSES, period
from emulator.capture.record.sizes import mean_shape, over_shapes
from emulator.live.clock import Clock
from emulator.live.jobs import CallJob
from emulator.live.joining import PassEvent, joined
from emulator.live.samples import Samples
from emulator.live.weights import Upkeep
from emulator.scenario.fields import Scenario
from emulator.scenario.recorded import DDP_OPTIONS
from emulator.sim.timeline import latest
from emulator.sim.world import Mark
from emulator.trace.inputs import InputShape, parse_input, size_ratio
from emulator.trace.schema import Optimizer, Trace

_MOST_EVENTS = 4096
_MOST_PATTERNS = 256
_STEPS_KEPT = 10_000
_MOST_OUTSIDE = 0.25
_HEAVIER = 1.05
_AS_ASKED = ("input_on", "zero_grad", "clip", "cudnn_benchmark", "cudnn_v8", *DDP_OPTIONS)


@dataclass
class Pattern:
    """The iterations that call the same models in the same order."""

    events: Sequence[PassEvent]
    """One micro-batch of an iteration that has the commonest batch size."""
    accumulation: int
    optimizer: Optimizer = "none"
    waits: bool = False
    loaded: int = 0
    """How many batches it takes from DataLoaders."""
    upkeep: Upkeep = field(default_factory=Upkeep)
    count: int = 0
    batches: Counter[tuple[Trace, int]] = field(default_factory=Counter)
    shapes: Counter[InputShape] = field(default_factory=Counter)

    @property
    def main(self) -> PassEvent:
        return _main(self.events)

    def scenario(self) -> Scenario:
        """The question for `predict`, about one micro-batch."""
        asked = self.main.timed.scenario.but(optimizer=self.optimizer)
        one_call = len(self.events) == 2 and len(self.shapes) < 2 and not self.upkeep.launches
        if one_call or not all(event.timed.own for event in self.events):
            return asked
        trace = self.trace()
        return asked.but(trace=trace, input=trace.input)

    def trace(self) -> Trace:
        main, asked = self.main, self.main.timed.scenario
        forward = self.events.index(main) - main.since_forward
        trace = joined(self.events, forward, self.upkeep, self.accumulation)
        if len(self.shapes) > 1:
            seen = list(self.shapes.elements())
            trace = over_shapes(trace, mean_shape(seen), seen)
        loop = replace(
            trace.loop,
            optimizer=self.optimizer,
            sync=asked.sync or ("step" if self.waits else "none"),
            accumulation=self.accumulation,
            strategy=trace.loop.strategy or ("ddp" if asked.strategy == "ddp" else None),
            to_compile=None if asked.compile == "no" else asked.compile,
            **{name: getattr(asked, name) for name in _AS_ASKED},
        )
        return replace(trace, loop=loop, warnings=(*trace.warnings, *self._warnings(main.timed)))

    def _warnings(self, main: CallJob) -> Iterator[str]:
        trained = [event.model for event in self.events if event.since_forward]
        if len(set(trained)) < len(trained):
            yield SEVERAL_PASSES
        if len(trained) > 1 and self.loaded > self.accumulation:
            yield SEVERAL_BATCHES.format(self.loaded)
        others = {other for other, batch in self.batches if batch == main.job.device_batch} - {main.trace}
        if any(_flops(other, main.trace) > _HEAVIER * _flops(main.trace, main.trace) for other in others):
            yield (
                "A second length, such as that of a decoder's labels, varied between batches. The trace is for the "
                "commonest, so the longest may need more memory."
            )
        if not self.count:
            yield "No optimizer stepped, so the trace holds one forward and backward pass."


def _main(events: Sequence[PassEvent]) -> PassEvent:
    """The trained pass with the largest input of its own, which is where the data goes."""
    trained = (event for event in events if event.since_forward)
    return max(trained, key=lambda event: (not event.timed.fed, event.timed.input_bytes))


def _flops(trace: Trace, like: Trace) -> float:
    """Counts those of one sample, at the input size of `like`."""
    size = size_ratio(like.input, trace.input)
    return sum(primitive.flops * size ** primitive.scale[1] for primitive in trace.primitives) / trace.batch


class Iterations:
    def __init__(self, clock: Clock) -> None:
        self.samples, self._clock = Samples(), clock
        self.saved = False
        """Whether the script has written a checkpoint in this iteration."""
        self._events: list[PassEvent] = []
        self._latest: PassEvent | None = None
        self._first = self._forwards = self._batches_before = 0
        self._patterns: dict[Hashable, Pattern] = {}
        self._ends: deque[Mark | float] = deque(maxlen=_STEPS_KEPT)
        self._followed: deque[Pattern | None] = deque(maxlen=_STEPS_KEPT)

    def forward(self, model: int, timed: CallJob) -> int:
        """Returns the event's number, for `backward`."""
        if len(self._events) >= _MOST_EVENTS:
            self._restart()
        self._events.append(PassEvent(model, timed))
        self._forwards += 1
        return self._first + len(self._events) - 1

    def backward(self, forward: int) -> None:
        if (place := forward - self._first) >= 0:
            self._latest = self._events[place]
            self._events.append(self._latest._replace(since_forward=len(self._events) - place))

    def end(self, optimizer: Optimizer, upkeep: Upkeep) -> None:
        if pattern := self._counted(self._events):
            pattern.optimizer, pattern.upkeep, pattern.waits = optimizer, upkeep, self._clock.waited
            pattern.loaded = self.samples.batches - self._batches_before
        self._restart()
        self._followed.append(None if self.saved else pattern)
        self.saved, ends, playback = False, self._ends, self._clock.playback
        ends.append(playback.mark)
        # A mark keeps its spans alive, so each becomes a time once the GPUs have got there.
        for index in reversed(range(len(ends))):
            if isinstance(mark := ends[index], float):
                break
            ends[index] = mark if latest(mark).end > playback.now else latest(mark).end

    def _counted(self, events: list[PassEvent]) -> Pattern | None:
        """Counts an iteration in with those like it, and returns their pattern."""
        if not any(event.since_forward for event in events):
            return None
        order = [(event.model, event.since_forward) for event in events]
        length = period(order)
        key = (*order[:length], len(events))
        if key not in self._patterns and len(self._patterns) >= _MOST_PATTERNS:
            return None
        pattern = self._patterns.setdefault(key, Pattern(events[:length], len(events) // length))
        pattern.count += 1
        for start in range(0, len(events), length):
            timed = _main(events[start : start + length]).timed
            pattern.batches[batch := (timed.trace, timed.job.device_batch)] += 1
            if pattern.batches[batch] == max(pattern.batches.values()):
                pattern.events = events[start : start + length]
            if timed.own:
                pattern.shapes[parse_input(timed.scenario.input)] += 1
        return pattern

    def _restart(self) -> None:
        self._first, self._events = self._first + len(self._events), []
        self._clock.waited, self._batches_before = False, self.samples.batches

    def usual(self) -> Pattern | None:
        """Returns the commonest pattern. Of those that tie, as in a short run, the one with the most work wins."""
        if not self._patterns and self._latest:  # no optimizer has stepped, so one pass must do
            events = [self._latest, self._latest._replace(since_forward=1)]
            return Pattern(events, 1, waits=self._clock.waited)
        patterns = self._patterns.values()
        return max(
            patterns,
            key=lambda pattern: (pattern.count, len(pattern.events) * pattern.accumulation),
            default=None,
        )

    def step_seconds(self) -> float | None:
        """Returns the median. Where inputs vary it is the mean, which one evaluation or checkpoint would swamp."""
        usual, ends = self.usual(), [end if isinstance(end, float) else latest(end).end for end in self._ends]
        if not (steps := [later - earlier for earlier, later in pairwise(ends)]):
            return None
        if not usual or len(usual.shapes) < 2:
            return statistics.median(steps)
        followed = zip(steps, list(self._followed)[1:], strict=True)
        return statistics.fmean([seconds for seconds, pattern in followed if pattern is usual] or steps)

    def trace(self, own_collectives: bool) -> Trace | None:
        if (usual := self.usual()) is None:
            return None
        trace, loader = usual.trace(), self.samples.loader
        loop = (
            replace(trace.loop, samples=loader.samples, drop_last=loader.drop_last) if loader else trace.loop
        )
        return replace(trace, loop=loop, warnings=(*trace.warnings, *self._left_out(usual, own_collectives)))

    def _left_out(self, usual: Pattern, own_collectives: bool) -> Iterator[str]:
        iterations = sum(pattern.count for pattern in self._patterns.values())
        inside = iterations * usual.accumulation * sum(not event.since_forward for event in usual.events)
        if 0 < inside < (1 - _MOST_OUTSIDE) * self._forwards:
            yield "The trace is of the commonest iteration. Many calls were outside it, as in evaluation or rollouts."
        if own_collectives:
            yield "The script's own collectives are not in the trace. Gradients are exchanged as --strategy says."
