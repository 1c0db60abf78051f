"""The one training loop. It runs a list of actions, and strategies hook into it as they do into PyTorch's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import simpy

from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.segments import Segment
from emulator.costs.workload import ADD_GRADIENT, KEEP_GRADIENT, GradientWork, Workload
from emulator.sim.ledger import MicroBatch
from emulator.sim.timeline import Span
from emulator.sim.world import Process
from emulator.strategies.job import Batch, Job
from emulator.strategies.process import Calls, Host
from emulator.trace.schema import Optimizer

_ZERO = GradientWork(launches=1.0, traffic=1.0)


class Action(NamedTuple):
    kind: Literal["forward", "backward"]
    micro_batch: int
    """Backward passes since the gradients were last cleared."""
    reduces: bool = True
    """False under DDP's no_sync()."""
    loads: bool = True
    """False for a further pass over the same batch."""
    stage: int = 0


Hook = Callable[[Action], Process]


def accumulating(batch: Batch) -> list[Action]:
    """The actions of a loop without a pipeline."""
    kinds: tuple[Literal["forward", "backward"], ...] = ("forward", "backward")
    return [
        Action(kind, index, index == batch.accumulation - 1, not again)
        for index in range(batch.accumulation)
        for again in range(batch.passes)
        for kind in kinds
    ]


class Hooks:
    """What happens around a stage's passes. These are the bare model's; a strategy overrides what it changes."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.rank, self.job, self.workload = stage, stage.rank, stage.rank.job, stage.workload
        self.ledger, self.weights = stage.rank.ledger, stage.workload.weights
        self.optimizer_share = 1.0
        """Of the trained parameters, whose state this rank holds."""

    def allocate(self) -> None:
        """What is there when a step starts."""
        self.ledger.allocate("weights", self.weights.parameter_bytes + self.weights.buffer_bytes)
        self.allocate_state()
        if self.job.habits.zero_grad == "keep":
            self.ledger.allocate("gradients", self.weights.trained_bytes)

    def allocate_state(self) -> None:
        self.ledger.allocate("optimizer", self.stepped_bytes * OPTIMIZERS[self.job.habits.optimizer].state)

    @property
    def stepped_bytes(self) -> float:
        return self.weights.trained_bytes_as(self.job.precision.optimizer) * self.optimizer_share

    def hands_on(self, action: Action) -> bool:
        """Whether each new gradient is freed once it has been added or copied to where it stays."""
        return self.accumulates(action)

    def accumulates(self, action: Action) -> bool:
        """AccumulateGrad takes over a first gradient for nothing, and adds any later one."""
        return action.micro_batch > 0 or self.job.habits.zero_grad == "keep"

    def gradient_work(self, action: Action) -> GradientWork:
        trace = self.workload.trace
        in_times = trace.measurements and trace.loop.zero_grad == "keep"
        return ADD_GRADIENT if self.accumulates(action) and not in_times else KEEP_GRADIENT

    def before_forward(self, action: Action) -> Process:
        yield from ()

    def after_backward(self, action: Action) -> Process:
        yield from ()

    def step(self, optimizer: Optimizer) -> Process:
        if "optimizer" in self.workload.phases and self.workload.trace.loop.optimizer in (None, optimizer):
            self.ledger.borrow("optimizer", self.stepped_bytes * OPTIMIZERS[optimizer].scratch)
            yield from self.stage.play_recorded("optimizer")
        else:
            yield from self.estimated_step(optimizer)

    def estimated_step(self, optimizer: Optimizer, tensor_share: float = 1.0) -> Process:
        rank, scaler = self.rank, self.job.precision.scaler
        if scaler and optimizer in (
            "sgd",
            "adam",
        ):  # GradScaler.step reads found_inf, unless the step is fused
            yield from rank.main.wait(*rank.device.mark)
        self.ledger.borrow("optimizer", self.stepped_bytes * OPTIMIZERS[optimizer].scratch)
        if optimizer != "none":
            segment = self.workload.optimizer_step(optimizer, scaler, tensor_share, self.stepped_bytes)
            yield from rank.device.play(rank.main, segment)


class Stage:
    """The layers that a rank holds, with the hooks that run before and after given rows of their trace."""

    def __init__(self, rank: Rank, workload: Workload) -> None:
        self.rank, self.workload = rank, workload
        self.before: dict[int, list[Hook]] = defaultdict(list)
        self.after: dict[int, list[Hook]] = defaultdict(list)
        self.hooks = rank.job.strategy.hooks(self) or Hooks(self)
        self._cuts = (*(row - 1 for row in self.before), *self.after)
        self._tensors: dict[int, MicroBatch] = {}

    def forward(self, action: Action) -> Process:
        size = self.rank.job.batch.size
        self._tensors[action.micro_batch] = MicroBatch(self.workload, size, self.hooks.hands_on(action))
        yield from self.hooks.before_forward(action)
        yield from self._play(action, self._passes(action)[0])

    def backward(self, action: Action) -> Process:
        yield from self._play(action, self._passes(action)[1])
        yield from self.rank.end_phase()
        yield from self.hooks.after_backward(action)
        yield from self.rank.end_phase()
        self.rank.spent.append(self._tensors.pop(action.micro_batch))

    def _passes(self, action: Action) -> tuple[Sequence[Segment], Sequence[Segment]]:
        return self.workload.passes(self.rank.job.batch.size, self._cuts, self.hooks.gradient_work(action))

    def _play(self, action: Action, segments: Iterable[Segment]) -> Process:
        rank, tensors, phase = self.rank, self._tensors[action.micro_batch], None
        for segment in segments:
            for hook in self.before.get(segment.first_row, ()):
                yield from hook(action)
            if segment.phase != phase:
                phase = segment.phase
                yield from rank.end_phase()
            rank.ledger.follow(tensors, segment)
            yield from rank.device.play(rank.main, segment)
            for hook in self.after.get(segment.last_row, ()):
                yield from hook(action)

    def play_recorded(self, phase: str) -> Process:
        """What the trace itself recorded for the input copy or the optimizer."""
        for segment in self.workload.segments(self.rank.job.device_batch):
            if segment.phase == phase:
                yield from self.rank.device.play(self.rank.main, segment)


class Rank(Calls):
    """A step is `begin`, `act` for each action, and `finish`."""

    input_phase = "load"

    def __init__(self, job: Job, host: Host, devices: int = 1, slowest: int = 0) -> None:
        super().__init__(job, host, devices, slowest)
        self.stages = [Stage(self, job.workload)]
        self.spent: list[MicroBatch] = []
        """Micro-batches whose inputs and outputs the loop still refers to."""
        self._loaded = self.world.origin

    def step(self, actions: Iterable[Action]) -> Process:
        yield from self.begin()
        for action in actions:
            yield from self.act(action)
        yield from self.finish(self.job.habits.optimizer)

    def begin(self) -> Process:
        for stage in self.stages:
            stage.hooks.allocate()
            if self.job.habits.zero_grad == "keep" and not stage.workload.trace.measurements:
                yield from self.device.play(
                    self.main, stage.workload.each_parameter("optimizer", "zero_grad", _ZERO)
                )

    def act(self, action: Action) -> Process:
        while self.spent:
            self.ledger.close(self.spent.pop())
        if action.kind == "backward":
            yield from self.backward(action)
            return
        if action.loads:
            yield from self.next_batch()
            yield from self.move_input()
        yield from self.forward(action)

    def forward(self, action: Action) -> Process:
        return self.stages[action.stage].forward(action)

    def backward(self, action: Action) -> Process:
        return self.stages[action.stage].backward(action)

    def finish(self, optimizer: Optimizer) -> Process:
        for stage in self.stages:
            yield from stage.hooks.step(optimizer)
        if self.job.habits.sync != "none":
            yield from self.synchronize()

    def end_phase(self) -> Iterable[simpy.Event]:
        return self.synchronize() if self.job.habits.sync == "phase" else ()

    def next_batch(self) -> Process:
        if (loader := self.job.habits.loader) is None:
            return
        # Workers hand over a batch every period; without any, the main thread does the work.
        track, after = ("loader", self._loaded) if loader.workers else (self.main.name, self.main.last)
        first = loader.workers and self._loaded is self.world.origin
        seconds = 0.0 if first else loader.period_seconds(self.job.batch.size)
        self._loaded = Span(track, "load", "loader", "next batch", after.end, after.end + seconds, after)
        self.world.spans.append(self._loaded)
        yield from self.main.wait(self._loaded)

    def move_input(self) -> Process:
        workload, size = self.job.workload, self.job.batch.size
        if "load" in workload.phases and workload.trace.loop.input_on in (None, self.job.habits.input_on):
            yield from self.stages[0].play_recorded("load")
        else:
            yield from self.move_to_first_gpu(
                workload.role_bytes("input", size) + workload.role_bytes("label", size)
            )

    def move_to_first_gpu(self, sizes: list[float]) -> Process:
        input_on = self.job.habits.input_on
        if input_on != "device" and not self.device.synchronous:
            for size in sizes:
                yield from self.upload(self.input_phase, 0, size, input_on == "pinned")
