"""The loop's usual iteration, over all its models, as one trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from emulator.capture.record.iterations import period
from emulator.capture.record.recording import SEVERAL_PASSES
from emulator.capture.record.sizes import mean_shape, over_shapes, rescaled, several_batches
from emulator.live.jobs import CallJob
from emulator.live.joining import Part, joined
from emulator.live.weights import Upkeep
from emulator.scenario.fields import Scenario
from emulator.scenario.recorded import DDP_OPTIONS
from emulator.trace.inputs import InputShape, parse_input
from emulator.trace.schema import Optimizer, Trace
from emulator.transforms.layout import with_layout
from emulator.transforms.precision import with_precision

_MOST_EVENTS = 4096
_MOST_PATTERNS = 256
_MOST_OUTSIDE = 0.25
_HEAVIER = 1.05
_SECOND_LENGTH = (
    "A second length, such as that of a decoder's labels, varied between batches. The trace is for the commonest, "
    "so the longest may need more memory."
)


class Event(NamedTuple):
    model: int
    timed: CallJob
    since_forward: int = 0
    """For a backward pass: how many events ago its forward was."""


@dataclass
class Pattern:
    """The iterations that call the same models in the same order."""

    events: Sequence[Event]
    """One micro-batch of an iteration that has the commonest batch size."""
    accumulation: int
    optimizer: Optimizer = "none"
    waits: bool = False
    loaded: int = 0
    """Batches taken from DataLoaders."""
    upkeep: Upkeep = field(default_factory=Upkeep)
    count: int = 0
    batches: Counter[tuple[Trace, int]] = field(default_factory=Counter)
    shapes: Counter[InputShape] = field(default_factory=Counter)

    @property
    def main(self) -> Event:
        return _main(self.events)

    @property
    def is_one_call(self) -> bool:
        """Whether the job of its one pass says all there is to say."""
        simple = len(self.events) == 2 and len(self.shapes) < 2 and not self.upkeep.launches
        return simple or not all(event.timed.own for event in self.events)

    def scenario(self) -> Scenario:
        """The question for `predict`, about one micro-batch."""
        asked = self.main.timed.scenario.but(optimizer=self.optimizer)
        if self.is_one_call:
            return asked
        trace = self.trace()
        return asked.but(trace=trace, input=trace.input)

    def trace(self) -> Trace:
        main, asked = self.main, self.main.timed.scenario
        traces = {event.timed: _as_called(event.timed) for event in self.events}
        parts = [Part(event.model, traces[event.timed], event.since_forward) for event in self.events]
        place = self.events.index(main) - main.since_forward
        trace = joined(parts, place, self.upkeep, self.accumulation)
        if len(self.shapes) > 1:
            seen = list(self.shapes.elements())
            trace = over_shapes(trace, mean_shape(seen), seen)
        loop = replace(
            trace.loop,
            optimizer=self.optimizer,
            input_on=asked.input_on,
            sync=asked.sync or ("step" if self.waits else "none"),
            zero_grad=asked.zero_grad,
            clip=asked.clip,
            cudnn_benchmark=asked.cudnn_benchmark,
            cudnn_v8=asked.cudnn_v8,
            accumulation=self.accumulation,
            strategy=trace.loop.strategy or ("ddp" if asked.strategy == "ddp" else None),
            to_compile=None if asked.compile == "no" else asked.compile,
            **{name: getattr(asked, name) for name in DDP_OPTIONS},
        )
        trained, notes = [event.model for event in self.events if event.since_forward], []
        if len(set(trained)) < len(trained):
            notes.append(SEVERAL_PASSES)
        if len(trained) > 1 and self.loaded > self.accumulation:
            notes.append(several_batches(self.loaded))
        own = main.timed.trace
        others = {other for other, batch in self.batches if batch == main.timed.job.device_batch} - {own}
        if any(_flops(other, own) > _HEAVIER * _flops(own, own) for other in others):
            notes.append(_SECOND_LENGTH)
        if not self.count:
            notes.append("No optimizer stepped, so the trace holds one forward and backward pass.")
        return replace(trace, loop=loop, warnings=(*trace.warnings, *notes))


def _main(events: Sequence[Event]) -> Event:
    """The trained pass with the largest input of its own, which is where the data goes."""
    return max(
        (event for event in events if event.since_forward),
        key=lambda each: (not each.timed.fed, each.timed.input_bytes),
    )


def _flops(trace: Trace, like: Trace) -> float:
    """Of one sample, at the input size of `like`."""
    size = parse_input(like.input).size / parse_input(trace.input).size
    return sum(primitive.flops * size ** primitive.scale[1] for primitive in trace.primitives) / trace.batch


def _as_called(timed: CallJob) -> Trace:
    asked, trace = timed.scenario, timed.trace
    trace = with_precision(trace, asked.precision) if asked.precision else trace
    trace = with_layout(trace, asked.layout) if asked.layout else trace
    size = parse_input(asked.input).size / parse_input(trace.input).size
    return replace(rescaled(trace, timed.job.device_batch / trace.batch, size), input=asked.input)


class Iterations:
    def __init__(self) -> None:
        self.waits = False
        """Whether the host has waited for the GPUs since the last iteration."""
        self.loaded = 0
        self._events: list[Event] = []
        self._latest: Event | None = None
        self._first = self._forwards = 0
        self._patterns: dict[Hashable, Pattern] = {}

    def forward(self, model: int, timed: CallJob) -> int:
        """Returns the event's number, for `backward`."""
        if len(self._events) >= _MOST_EVENTS:
            self._restart()
        self._events.append(Event(model, timed))
        self._forwards += 1
        return self._first + len(self._events) - 1

    def backward(self, forward: int) -> None:
        if (place := forward - self._first) >= 0:
            self._latest = self._events[place]
            self._events.append(self._latest._replace(since_forward=len(self._events) - place))

    def end(self, optimizer: Optimizer, upkeep: Upkeep) -> Pattern | None:
        """Returns the pattern that the iteration followed."""
        events, waits, loaded = self._events, self.waits, self.loaded
        self._restart()
        order = [(event.model, event.since_forward) for event in events]
        if not any(event.since_forward for event in events):
            return None
        length = period(order)
        key = (*order[:length], len(events))
        if key not in self._patterns and len(self._patterns) >= _MOST_PATTERNS:
            return None
        pattern = self._patterns.setdefault(key, Pattern(events[:length], len(events) // length))
        pattern.count += 1
        pattern.optimizer, pattern.upkeep, pattern.waits, pattern.loaded = optimizer, upkeep, waits, loaded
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
        self.waits, self.loaded = False, 0

    def usual(self) -> Pattern | None:
        """The commonest. In a short run that may be the one with the most work."""
        if not self._patterns and self._latest:  # no optimizer has stepped, so one pass must do
            return Pattern([self._latest, self._latest._replace(since_forward=1)], 1, waits=self.waits)
        return max(
            self._patterns.values(), key=lambda p: (p.count, len(p.events) * p.accumulation), default=None
        )

    def leaves_much_out(self, pattern: Pattern) -> bool:
        """Whether many calls of a model were not part of an iteration like that."""
        iterations = sum(pattern.count for pattern in self._patterns.values())
        inside = iterations * pattern.accumulation * sum(not event.since_forward for event in pattern.events)
        return 0 < inside < (1 - _MOST_OUTSIDE) * self._forwards
