"""The simulator, played a piece at a time as the real loop reaches forward, backward and the optimizer.

These are the very generators that `predict` runs, so the two cannot drift apart.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import simpy

from emulator.costs.segments import Segment
from emulator.sim.actors import Engine, Process, Stream, Thread, World, latest
from emulator.sim.timeline import Run, Span
from emulator.strategies.job import Job
from emulator.strategies.loop import Loop
from emulator.strategies.simulate import loop_of, phases_of
from emulator.trace.schema import Optimizer

TIMELINE_PASSES = 20
_WINDOW_SPANS = 4000
_PAUSE = simpy.Environment().event()


class Pass(Loop):
    """Mixed into a strategy: one micro-batch's step, which pauses before backward and before the optimizer."""

    index = 0
    """Backward passes since the gradients were last cleared."""
    synchronized = True
    """False under DDP's no_sync()."""
    staged = False
    """The pinned batch went to GPU 0 before it was scattered."""
    stepped_by: Optimizer = "none"
    _in_backward = False
    rest: Process

    def move_input(self) -> Process:
        if self.staged:
            yield from Loop.move_input(self)
            self.options = replace(self.options, input_on="device")
        else:
            yield from super().move_input()

    def micro_batch(self, index: int) -> Process:
        self.options = replace(self.options, accumulation=self.index + 1 + (not self.synchronized))
        yield from super().micro_batch(self.index)

    def play_segment(self, segment: Segment) -> Process:
        if segment.phase == "backward":
            yield from self._before_backward()
        yield from super().play_segment(segment)

    def backward(self) -> Process:
        """Only DataParallel has, and calls, this."""
        yield from self._before_backward()
        yield from super().backward()  # type: ignore[misc]

    def _before_backward(self) -> Process:
        if not self._in_backward:
            self._in_backward = True
            yield _PAUSE

    def optimizer(self) -> Process:
        yield _PAUSE
        self.options = replace(self.options, optimizer=self.stepped_by)
        yield from super().optimizer()


@cache
def _pausing(strategy: type) -> Any:
    return type(strategy.__name__, (Pass, strategy), {})


def _until_pause(process: Process) -> Process:
    for event in process:
        if event is _PAUSE:
            return
        yield event


class Playback:
    """One host and its GPUs, which every pass of every model shares. Memory does not grow with the run."""

    def __init__(self) -> None:
        self.world = World()
        self.main = Thread(self.world, "main thread", 1.0, self.world.origin)
        self.engines: list[Engine] = []
        self.passes = 0
        self._phase_names: dict[str, None] = {}
        self._settled: Counter[tuple[str, str]] = Counter()
        self._settled_until = 0.0
        self._timeline: list[Span] = []

    @property
    def now(self) -> float:
        """The host's clock."""
        return self.main.last.end

    @property
    def last(self) -> Span:
        """The end of all that has been queued."""
        return latest((self.main.last, *(engine.last for engine in self.engines)))

    def new_pass(self, job: Job) -> Pass:
        if self.passes == TIMELINE_PASSES:
            self._timeline = self.timeline()
        self.passes += 1
        if len(self.world.spans) > _WINDOW_SPANS and self.passes > TIMELINE_PASSES:
            self._settle()
        strategy: Any = loop_of(job)
        loop: Pass = _pausing(strategy)(job)
        self._phase_names |= dict.fromkeys(phases_of(job))
        # A loop is born with a machine of its own; move it onto the shared one.
        for own in loop.engines[len(self.engines) :]:
            self.engines.append(Engine(self.world, own.name, own.factor, own.synchronous))
        for own, shared in zip(loop.engines, self.engines, strict=False):
            shared.factor, shared.overlap_rate = own.factor, own.overlap_rate
        self.main.factor = loop.main.factor
        loop.world, loop.main = self.world, self.main
        loop.engines, loop.engine = self.engines[: len(loop.engines)], self.engines[0]
        for each in vars(loop).values():
            if isinstance(each, Stream):
                each.world = self.world
        loop.rest = loop.step()
        return loop

    def resume(self, loop: Pass) -> None:
        """Plays its next part: forward with the loss, backward, or the optimizer."""
        env = self.world.env
        env.run(env.process(_until_pause(loop.rest)))

    def spend(self, phase: str, resource: str, name: str, seconds: float) -> None:
        """Host time that was measured, not simulated."""
        if seconds > 0:
            self.main.last = self.world.add(self.main.name, phase, resource, name, seconds, self.main.last)

    def synchronize(self, span: Span | None = None) -> None:
        self.main.last = latest((self.main.last, span or self.last))

    def timeline(self) -> list[Span]:
        """The first passes."""
        return self._timeline or list(self.world.spans)

    def critical_path(self) -> Counter[tuple[str, str]]:
        """Seconds by phase and resource. They sum to the end of `last`."""
        last = self.last
        return self._settled + Counter(Run(last.end - self._settled_until, [], last, ()).critical_path)

    def phases(self) -> dict[str, float]:
        seconds = dict.fromkeys(self._phase_names, 0.0)
        for (phase, _), share in self.critical_path().items():
            seconds[phase] = seconds.get(phase, 0.0) + share
        return seconds

    def _settle(self) -> None:
        self._settled, self._settled_until = self.critical_path(), self.last.end
        for span in self.world.spans:  # each would otherwise keep all earlier ones alive
            span.cause = None
        self.world.spans.clear()
