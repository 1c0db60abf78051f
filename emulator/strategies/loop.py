"""The one training loop. It runs a list of actions, and strategies hook into it as they do into PyTorch's."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from emulator.costs.segments import pause
from emulator.costs.workload import GradientWork, Workload
from emulator.hardware.recorded import PEERS
from emulator.sim.ledger import MicroBatch
from emulator.sim.timeline import Span
from emulator.sim.world import Process
from emulator.strategies.hooks import Hooked, Hooks
from emulator.strategies.job import Job
from emulator.strategies.offload import ActivationOffload
from emulator.strategies.process import Calls, Host
from emulator.strategies.schedules import Action
from emulator.strategies.stage import Stage
from emulator.trace.schema import Optimizer

_ZERO = GradientWork(launches=1.0, traffic=1.0)


class Rank(Calls):
    """A step is `begin`, `act` for each action, the strategy's last reductions, and `finish`."""

    input_phase = "load"

    def __init__(
        self, job: Job, host: Host, devices: int = 1, slowest: int = 0, workloads: Sequence[Workload] = ()
    ) -> None:
        super().__init__(job, host, devices, slowest)
        self.stages = [Stage(self, workload) for workload in workloads or [job.workload]]
        hooks = job.strategy.hooks if isinstance(job.strategy, Hooked) else Hooks
        self.hooks = [
            [hooks(stage, group) for group in stage.workload.weights.by_group] for stage in self.stages
        ]
        """For each stage, those of each group of its weights."""
        for stage in self.stages if job.habits.offloads_activations else ():
            ActivationOffload(stage)
        self.spent: list[MicroBatch] = []
        """Micro-batches whose inputs and outputs the loop still refers to."""
        self._loaded = self.world.origin
        recorded = self.machine.recorded
        self._pauses = [
            pause(name, seconds, seconds * (not self.device.synchronous))
            for name, seconds in (*recorded.pauses, (PEERS, recorded.peer_seconds))
            if seconds
        ]

    def step(self, actions: Iterable[Action], laps: Container[int] = ()) -> Process:
        yield from self.passes(actions, laps)
        yield from self.finish(self.job.habits.optimizer)

    def passes(self, actions: Iterable[Action], laps: Container[int]) -> Process:
        """The host notes when it has got past each micro-batch in `laps`. The step's start counts as -1."""
        if -1 in laps:
            self.host.note_lap("backward", -1)
        yield from self.begin()
        for action in actions:
            yield from self.act(action)
            if action.micro_batch in laps and not action.stage:
                self.host.note_lap(action.kind, action.micro_batch)
        for own in reversed(self.hooks):
            for hooks in own:
                yield from hooks.reduce() or ()

    def begin(self) -> Process:
        for stage, own in zip(self.stages, self.hooks, strict=True):
            for hooks in own:
                hooks.allocate()
                yield from hooks.begin() or ()
            if self.job.habits.zero_grad == "keep" and not stage.workload.trace.measurements:
                zeroing = stage.workload.each_parameter("optimizer", "zero_grad", _ZERO)
                yield from self.device.play(self.main, zeroing)

    def act(self, action: Action, loads: bool = True) -> Process:
        while self.spent:
            self.ledger.close(self.spent.pop())
        if action.kind != "forward":
            yield from self.backward(action)
            if self.job.habits.checks_loss:
                yield from self.check_loss()
            return
        if loads and action.loads:
            yield from self.next_batch()
            yield from self.move_input()
        for segment in self._pauses:
            yield from self.device.play(self.main, segment)
        yield from self.forward(action)

    def check_loss(self) -> Process:
        """Trainer keeps nothing else of a micro-batch. It then walks the model, to count FLOPs and set its mode."""
        yield from self.main.wait(*self.device.main.mark)
        while self.spent:
            self.ledger.close(self.spent.pop())
        workload = self.job.workload
        launches = len(workload.weights.parameters) * workload.host_constants["trainer_tensor_launches"]
        yield self.main.spend("backward", "Trainer", launches * workload.launch_seconds)

    def forward(self, action: Action) -> Process:
        stage, own = self.stages[action.stage], self.hooks[action.stage]
        size, hands_on = self.job.batch.size, own[0].hands_on(action)
        stage.tensors[action.micro_batch] = MicroBatch(stage.workload, size, hands_on)
        for hooks in own:
            yield from hooks.before_forward(action) or ()
        yield from stage.play(action, own[0].gradient_work(action))

    def backward(self, action: Action) -> Process:
        """Plays a backward pass, or the weight gradients that a zero-bubble schedule has put off."""
        stage, own, size = self.stages[action.stage], self.hooks[action.stage], self.job.batch.size
        if action.kind == "weights":
            segment, waiting = stage.workload.weight_gradients(size)
            self.ledger.free("activations", waiting)
            yield from self.device.launch(self.main, segment, (action.kind, action.micro_batch, action.stage))
        else:
            yield from stage.play(action, own[0].gradient_work(action))
            self.spent.append(stage.tensors.pop(action.micro_batch))
            if action.defers:
                self.ledger.allocate("activations", stage.workload.weight_gradients(size)[1])
        yield from self.end_phase()
        for hooks in own:
            yield from hooks.after_backward(action) or ()
        yield from self.end_phase()

    def finish(self, optimizer: Optimizer) -> Process:
        for own in self.hooks:
            for hooks in own:
                yield from hooks.step(optimizer)
        if self.job.habits.sync != "none":
            yield from self.synchronize()
        yield from self.main.wait(self.main.last)

    def close(self) -> None:
        """A rank, its stages and their hooks refer to each other, and would keep every span of a step alive."""
        for part in (*self.stages, self):
            vars(part).clear()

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
            sizes = workload.role_bytes("input", size) + workload.role_bytes("label", size)
            yield from self.move_to_first_gpu(sizes)

    def move_to_first_gpu(self, sizes: list[float]) -> Process:
        input_on = self.job.habits.input_on
        if input_on != "device" and not self.device.synchronous:
            for size in sizes:
                yield from self.upload(self.input_phase, 0, size, input_on == "pinned")
