"""A pipeline: one rank for each stage's GPUs, all in one world, passing activations and their gradients on."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from emulator.hardware.machine import Traffic
from emulator.sim.resources import Claims, Work
from emulator.sim.timeline import Span, latest
from emulator.sim.world import Mark, Process
from emulator.strategies.job import Job
from emulator.strategies.loop import Rank
from emulator.strategies.process import Host
from emulator.strategies.schedules import Action, actions

_Mailbox = dict[tuple[str, int, int], Work]
"""By kind, receiving stage and micro-batch. Whichever side gets there first makes the entry."""


class PipelineRank(Rank):
    def __init__(self, job: Job, host: Host, index: int, mailbox: _Mailbox) -> None:
        pipeline = job.pipeline
        self.places = pipeline.places(index)
        super().__init__(job, host, workloads=[pipeline.stages[place] for place in self.places])
        self.index, self.mailbox, self.pipeline = index, mailbox, pipeline
        self.waits: list[tuple[Mark, Span]] = []
        """Each time that it needed another stage's result: its own work until then, and that result's transfer."""
        self.send_of = cache(self._send_of)

    def _send_of(self, stage: int, step: int) -> tuple[float, float, Traffic, Claims]:
        """Its bytes, its seconds, and how it travels. A gradient is as large as what the earlier stage sent."""
        pipeline, mesh, gather_seconds = self.pipeline, self.job.mesh, 0.0
        size = sum(pipeline.stages[min(stage, stage + step)].role_bytes("output", self.job.batch.size))
        if pipeline.scatters and mesh.tensor > 1:
            gather_seconds = self.machine.traffic("allgather", size, mesh.placement("tensor")).seconds
            size /= mesh.tensor
        target = next(rank for rank in range(pipeline.ranks) if stage + step in pipeline.places(rank))
        ends = mesh.between_stages(self.index, target)
        traffic, loads = self.traffic("send", size, ends)
        return (
            size,
            (traffic.seconds + gather_seconds) * (target != self.index),
            traffic,
            self.device.claims(loads),
        )

    def act(self, action: Action, loads: bool = True) -> Process:
        stage, step = self.places[action.stage], 1 if action.kind == "forward" else -1
        others = range(len(self.pipeline.stages) * (action.kind != "weights"))
        if stage - step in others:
            arriving = self.mailbox[action.kind, stage, action.micro_batch]
            self.waits.append((self.device.main.mark, arriving))
            yield from self.wait_for(arriving)
        yield from super().act(action, loads and not stage)
        if stage + step in others:
            leaving = self.mailbox[action.kind, stage + step, action.micro_batch]
            size, seconds, traffic, claims = self.send_of(stage, step)
            self.main.book("send", "launch send", self.launches("collective"))
            queue = self.host.queue(f"{action.kind} sends")
            leaving.track, leaving.resource, leaving.bytes = queue.name, traffic.resource, size
            # A send takes few multiprocessors, so it claims the links alone.
            queue.put(leaving, seconds, (self.main.last, *self.device.main.mark), claims)
            if self.pipeline.send_wait != "overlapped":
                yield from self.wait_for(leaving)

    def wait_for(self, transfer: Span) -> Process:
        self.device.main.wait(transfer)
        if self.pipeline.send_wait == "synchronized" or self.device.synchronous:
            yield from self.main.wait(transfer)

    def idle_seconds(self, own_end: Mark, all_end: float) -> float:
        waited = sum(max(0.0, arriving.start - latest(mark).end) for mark, arriving in self.waits)
        return waited + all_end - latest(own_end).end


class Pipelined:
    """One step of all the ranks."""

    def __init__(self, job: Job, hosts: Sequence[Host]) -> None:
        self.job, self.world = job, hosts[0].world
        self.mailbox: _Mailbox = defaultdict(
            lambda: Work("", "send", "link", "send", math.inf, math.inf, None)
        )
        self.ranks = [PipelineRank(job, host, index, self.mailbox) for index, host in enumerate(hosts)]
        self.bubble_seconds = 0.0
        """How long the busiest rank waited for the others."""

    def step(self) -> Process:
        job, env, pipeline = self.job, self.world.env, self.job.pipeline
        self.mailbox.clear()

        def passes(rank: PipelineRank) -> Process:
            rank.waits = [((rank.main.last,), rank.main.last)]
            yield from rank.begin()
            each = len(rank.stages)
            for action in actions(
                pipeline.schedule, rank.index, pipeline.ranks, each, job.batch.accumulation
            ):
                yield from rank.act(action)
            yield from rank.end_passes()

        def update(rank: PipelineRank, everyone: Mark) -> Process:
            yield from rank.main.wait(*everyone)  # clipping reads the norm of every stage's gradients
            if pipeline.tied_bytes and not rank.index:  # finalize_model_grads sums the two copies' gradients
                ends, queue = job.mesh.between_stages(0, pipeline.ranks - 1), rank.host.queue("embeddings")
                rank.collective("allreduce", "allreduce", pipeline.tied_bytes, ends, queue)
                rank.device.main.wait(*queue.mark)
            yield from rank.finish(job.habits.optimizer)

        yield from [env.process(passes(rank)) for rank in self.ranks]
        ends = [(rank.main.last, *rank.device.mark) for rank in self.ranks]
        everyone = tuple(span for mark in ends for span in mark)
        yield from [env.process(update(rank, everyone)) for rank in self.ranks]
        last = latest(everyone).end
        self.bubble_seconds = min(
            rank.idle_seconds(end, last) for rank, end in zip(self.ranks, ends, strict=True)
        )
