"""The simulator, played a piece at a time as the real loop reaches forward, backward and the optimizer.

It drives the very loop that `predict` runs, so the two cannot drift apart.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import lru_cache

from msgspec import structs

from emulator.costs.constants import Group
from emulator.costs.segments import even_segment
from emulator.costs.workload import Workload
from emulator.hardware.machine import Machine
from emulator.sim.ledger import MicroBatch
from emulator.sim.timeline import Run, Span
from emulator.sim.world import Mark, World
from emulator.strategies.job import Job
from emulator.strategies.loop import Rank
from emulator.strategies.process import Calls, Host
from emulator.strategies.schedules import Action
from emulator.strategies.simulate import rank_of
from emulator.trace.schema import Optimizer

TIMELINE_PASSES = 20
_WINDOW_SPANS = 4000


@lru_cache(maxsize=512)
def _without_starts(workload: Workload) -> Workload:
    free = {"forward_start_launches": 0.0, "backward_start_launches": 0.0}
    return replace(workload, host_constants=Group(workload.host_constants | free))


class Playback:
    """One host and its GPUs, which every pass of every model shares. Memory does not grow with the run."""

    def __init__(self) -> None:
        self.world = World()
        self.host = Host(self.world)
        self.main = self.host.main
        self.passes = 0
        self._phase_names: dict[str, None] = {}
        self._settled: Counter[tuple[str, str]] = Counter()
        self._settled_until = 0.0
        self._timeline: list[Span] = []
        self._job: Job | None = None
        self._pass = ""
        self._start_seconds: dict[str, float] = {}
        """Once two calls have shared a pass, its start is charged here, and no longer by each call's job."""
        self._launches = self._moved_bytes = 0

    @property
    def now(self) -> float:
        """The host's clock."""
        return self.main.last.end

    @property
    def mark(self) -> Mark:
        """All that has been queued."""
        return (self.main.last, *(span for device in self.host.devices for span in device.mark))

    def forward(self, job: Job, action: Action) -> Rank:
        """Plays the input's copy, forward and the loss. The rank that it returns plays the rest."""
        if self.passes == TIMELINE_PASSES:
            self._timeline = list(self.world.spans)
        self.passes += 1
        if len(self.world.spans) > _WINDOW_SPANS and self.passes > TIMELINE_PASSES:
            self._settle()
        self._phase_names |= dict.fromkeys(job.strategy.phases)
        if (self._start_seconds or self._pass == "forward") and not job.workload.trace.measurements:
            host = job.workload.host_constants
            self._start_seconds = {
                name: host[f"{name}_start_launches"] * host["launch_seconds"]
                for name in ("forward", "backward")
            }
            job = replace(job, workload=_without_starts(job.workload))
        self._enter("forward")
        rank, self._job = rank_of(job, self.host), job
        self.world.run(rank.begin())
        self.world.run(rank.act(action))
        return rank

    def backward(self, rank: Rank, action: Action) -> None:
        """Plays a backward pass. A later one through the same forward pass finds its graph retained."""
        self._enter("backward")
        stage = rank.stages[0]
        stage.tensors.setdefault(action.micro_batch, MicroBatch(stage.workload, rank.job.batch.size, False))
        self.world.run(rank.act(action._replace(kind="backward")))

    def _enter(self, name: str) -> None:
        if name != self._pass and self._start_seconds:
            self.world.env.run(self.main.spend(name, f"start {name}", self._start_seconds[name]))
        self._pass = name

    def step(self, rank: Rank, optimizer: Optimizer) -> None:
        self.world.run(rank.finish(optimizer))

    def collective(self, machine: Machine, op: str, size: int, ranks: int) -> None:
        """Plays a collective that the script calls itself. The GPU's later work waits for it."""
        if self._job is None or ranks == 1:
            return
        own, queue = self._job.machine, self.host.queue("collectives")
        machine = structs.replace(machine, host_factor=own.host_factor, device_factor=own.device_factor)
        calls = Calls(replace(self._job, machine=machine), self.host)
        calls.collective(op, op, size, machine.nodes.place(ranks, 1), queue)
        calls.device.main.wait(*queue.mark)

    def launch(self, moved_bytes: int) -> None:
        """Counts an element-wise kernel of the script's own. Those in a row are played together, by `spend`."""
        self._launches, self._moved_bytes = self._launches + 1, self._moved_bytes + moved_bytes

    def spend(self, phase: str, resource: str, name: str, seconds: float) -> None:
        """Plays host time that was measured, not simulated."""
        if self._launches and self._job:
            workload, count = self._job.workload, self._launches
            host, device = count * workload.launch_seconds, workload.stream_seconds(self._moved_bytes, count)
            segment = even_segment("optimizer", "work on weights", host, device, count)
            self.world.run(self.host.devices[0].play(self.main, segment))
            self._launches = self._moved_bytes = 0
        if seconds > 0:
            self.world.env.run(self.main.spend(phase, name, seconds / self.main.factor, resource))

    def synchronize(self, mark: Mark = ()) -> None:
        self.world.run(self.main.wait(*(mark or self.mark)))

    def timeline(self) -> list[Span]:
        """The spans of the first passes."""
        self.synchronize()
        return self._timeline or list(self.world.spans)

    def critical_path(self) -> Counter[tuple[str, str]]:
        """The seconds by phase and resource, up to the host's clock."""
        return self._settled + Counter(
            Run(self.now - self._settled_until, [], self.main.last, ()).critical_path
        )

    def phases(self) -> dict[str, float]:
        seconds = dict.fromkeys(self._phase_names, 0.0)
        for (phase, _), share in self.critical_path().items():
            seconds[phase] = seconds.get(phase, 0.0) + share
        return seconds

    def _settle(self) -> None:
        self._settled, self._settled_until = self.critical_path(), self.now
        for span in self.world.spans:  # each would otherwise keep all earlier ones alive
            if span.end <= self.now:
                span.cause = span.slowed_by = span.launcher = None
        self.world.spans = [span for span in self.world.spans if span.end > self.now]
