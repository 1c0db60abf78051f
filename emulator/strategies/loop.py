"""The one training loop. It runs a list of actions, and strategies hook into it as they do into PyTorch's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import simpy

from emulator.costs.segments import Segment, pause
from emulator.costs.split import Exchange, Price, copies_share, exchanges_of
from emulator.costs.workload import GradientWork, Workload
from emulator.hardware.mesh import Axis
from emulator.hardware.recorded import PEERS
from emulator.sim.ledger import MicroBatch
from emulator.sim.timeline import Span
from emulator.sim.world import Process
from emulator.strategies.hooks import Hooks
from emulator.strategies.job import Job
from emulator.strategies.process import Calls, Host
from emulator.strategies.schedules import Action
from emulator.trace.schema import Optimizer

LOSS_CHECK = "Trainer"
_ZERO = GradientWork(launches=1.0, traffic=1.0)


Hook = Callable[[Action], Process]


class Stage:
    """The layers that a rank holds, with the hooks that run before and after given rows of their trace."""

    def __init__(self, rank: Rank, workload: Workload) -> None:
        self.rank, self.workload, job = rank, workload, rank.job
        self.before: dict[int, list[Hook]] = defaultdict(list)
        self.after: dict[int, list[Hook]] = defaultdict(list)
        self.before_first: dict[int, list[Hook]] = defaultdict(list)
        """These run only in the step's first forward."""
        self.after_last: dict[int, list[Hook]] = defaultdict(list)
        """These run only in the backward that reduces."""
        self.hooks = [
            job.strategy.hooks(self, each) or Hooks(self, each) for each in workload.weights.by_group
        ]
        self._prices = tuple(map(self._price, exchanges_of(workload.trace).distinct))
        self._defers = job.pipeline.schedule == "zero-bubble"
        self._tensors: dict[int, MicroBatch] = {}
        self._plays: dict[tuple[bool, bool, GradientWork], list[tuple[list[Hook], Segment, list[Hook]]]] = {}

    def _price(self, exchange: Exchange) -> Price:
        rank, job, (per_batch, per_input) = self.rank, self.rank.job, exchange.scale
        growth = (
            job.batch.size / self.workload.trace.batch
        ) ** per_batch * self.workload.input_ratio**per_input
        expert = exchange.axis == "expert"
        group = (
            job.machine.nodes.place(job.degrees.expert)
            if expert
            else job.mesh.placement(cast(Axis, exchange.axis))
        )
        if expert:
            growth *= copies_share(
                job.habits.experts_per_copy, group.nodes if group.nodes > 1 else group.ranks
            )
        traffic = job.machine.traffic(exchange.op, exchange.bytes * growth, group)
        seconds = traffic.seconds / rank.device.factor  # which the device will multiply it by
        return Price(
            seconds,
            rank.launches("collective"),
            traffic.slowdown,
            f"{exchange.axis}-parallel",
            traffic.resource,
        )

    def forward(self, action: Action) -> Process:
        size = self.rank.job.batch.size
        self._tensors[action.micro_batch] = MicroBatch(self.workload, size, self.hooks[0].hands_on(action))
        for each in self.hooks:
            yield from each.before_forward(action)
        yield from self._play(action)

    def backward(self, action: Action) -> Process:
        rank = self.rank
        yield from self._play(action)
        rank.spent.append(self._tensors.pop(action.micro_batch))
        if self._defers:
            rank.ledger.allocate("activations", self.workload.weight_gradients(rank.job.batch.size)[1])
        yield from rank.end_phase()
        for each in self.hooks:
            yield from each.after_backward(action)
        yield from rank.end_phase()

    def weights(self, action: Action) -> Process:
        segment, waiting = self.workload.weight_gradients(self.rank.job.batch.size)
        self.rank.ledger.free("activations", waiting)
        yield from self.rank.device.play(
            self.rank.main, segment, (action.kind, action.micro_batch, action.stage)
        )
        for each in self.hooks if action.reduces else ():
            yield from each.after_backward(action)

    def _hooked(
        self, backward: bool, once: bool, work: GradientWork
    ) -> list[tuple[list[Hook], Segment, list[Hook]]]:
        """A pass's segments, cut only where it has hooks, each with those that come before and after it."""
        before, after = [self.before], [self.after]
        (after if backward else before).append(
            (self.after_last if backward else self.before_first) if once else {}
        )
        cuts = (*(row - 1 for each in before for row in each), *(row for each in after for row in each))
        return [
            (
                [hook for each in before for hook in each.get(segment.first_row, ())],
                segment,
                [hook for each in after for hook in each.get(segment.last_row, ())],
            )
            for segment in self.workload.passes(
                self.rank.job.batch.size, cuts, work, self._prices, self._defers
            )[backward]
        ]

    def _play(self, action: Action) -> Process:
        rank, tensors, phase = self.rank, self._tensors[action.micro_batch], None
        backward, label = action.kind == "backward", (action.kind, action.micro_batch, action.stage)
        key = (
            backward,
            action.reduces if backward else not action.micro_batch,
            self.hooks[0].gradient_work(action),
        )
        if key not in self._plays:
            self._plays[key] = self._hooked(*key)
        for before, segment, after in self._plays[key]:
            for hook in before:
                yield from hook(action)
            if segment.phase != phase:
                phase = segment.phase
                yield from rank.end_phase()
            rank.ledger.follow(tensors, segment)
            yield from rank.device.play(rank.main, segment, label)
            for hook in after:
                yield from hook(action)

    def play_recorded(self, phase: str, share: float = 1.0) -> Process:
        """What the trace itself recorded for the input copy or the optimizer."""
        for segment in self.workload.segments(self.rank.job.device_batch):
            if segment.phase == phase:
                yield from self.rank.device.play(self.rank.main, segment, share=share)


class Rank(Calls):
    """A step is `begin`, `act` for each action, `end_passes` and `finish`."""

    input_phase = "load"

    def __init__(
        self, job: Job, host: Host, devices: int = 1, slowest: int = 0, workloads: Sequence[Workload] = ()
    ) -> None:
        super().__init__(job, host, devices, slowest)
        self.stages = [Stage(self, each) for each in workloads or [job.workload]]
        self.spent: list[MicroBatch] = []
        """Micro-batches whose inputs and outputs the loop still refers to."""
        self._loaded = self.world.origin

    def step(self, actions: Iterable[Action]) -> Process:
        yield from self.begin()
        for action in actions:
            yield from self.act(action)
        yield from self.end_passes()
        yield from self.finish(self.job.habits.optimizer)

    def begin(self) -> Process:
        for stage in self.stages:
            for hooks in stage.hooks:
                hooks.allocate()
                yield from hooks.begin()
            if self.job.habits.zero_grad == "keep" and not stage.workload.trace.measurements:
                yield from self.device.play(
                    self.main, stage.workload.each_parameter("optimizer", "zero_grad", _ZERO)
                )

    def act(self, action: Action) -> Process:
        while self.spent:
            self.ledger.close(self.spent.pop())
        if action.kind != "forward":
            yield from self.backward(action)
            if self.job.habits.checks_loss:
                yield from self.check_loss()
            return
        if action.loads:
            yield from self.next_batch()
            yield from self.move_input()
        recorded = self.machine.recorded
        for name, seconds in (*recorded.pauses, (PEERS, recorded.peer_seconds)):
            if seconds:
                yield from self.device.play(
                    self.main, pause(name, seconds, seconds * (not self.device.synchronous))
                )
        yield from self.forward(action)

    def check_loss(self) -> Process:
        """Trainer keeps nothing else of a micro-batch. It then walks the model, to count FLOPs and set its mode."""
        yield from self.main.wait(*self.device.main.mark)
        while self.spent:
            self.ledger.close(self.spent.pop())
        workload = self.job.workload
        launches = len(workload.weights.parameters) * workload.host_constants["trainer_tensor_launches"]
        yield self.main.spend("backward", LOSS_CHECK, launches * workload.launch_seconds)

    def forward(self, action: Action) -> Process:
        return self.stages[action.stage].forward(action)

    def backward(self, action: Action) -> Process:
        stage = self.stages[action.stage]
        return stage.backward(action) if action.kind == "backward" else stage.weights(action)

    def end_passes(self) -> Process:
        for stage in reversed(self.stages):
            for hooks in stage.hooks:
                yield from hooks.reduce()

    def finish(self, optimizer: Optimizer) -> Process:
        for stage in self.stages:
            for hooks in stage.hooks:
                yield from hooks.step(optimizer)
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
