"""A pipeline: one rank for each stage's GPUs, all on one clock, passing activations and their gradients on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cache, partial

from emulator.sim.resources import Claims, Work
from emulator.sim.timeline import Span, latest
from emulator.sim.world import Mark, Process, Stream
from emulator.strategies.job import Job
from emulator.strategies.loop import Rank
from emulator.strategies.process import Host
from emulator.strategies.schedules import Action

_Mailbox = dict[tuple[str, int, int], Work]
"""It holds the sends by kind, receiving stage and micro-batch. Whichever side gets there first makes the entry."""


class PipelineRank(Rank):
    def __init__(self, job: Job, host: Host, index: int, mailbox: _Mailbox) -> None:
        self.index, self.mailbox, self.places = index, mailbox, job.pipeline.places(index)
        super().__init__(job, host, workloads=[job.pipeline.stages[place] for place in self.places])
        self.receives: list[tuple[Mark, Span]] = []
        """Each time that it needed another stage's result: its own work until then, and that result's transfer."""
        self._route = cache(self._find_route)
        self._host_waits = job.pipeline.send_wait == "synchronized" or self.device.synchronous

    def _find_route(self, kind: str, stage: int, step: int) -> tuple[Stream, str, float, float, Claims]:
        """Gives a send's queue, resource, bytes, seconds and claims. A gradient is as large as its activation."""
        pipeline, mesh, target, gather_seconds = self.job.pipeline, self.job.mesh, stage + step, 0.0
        size = sum(pipeline.stages[min(stage, target)].role_bytes("output", self.job.batch.size))
        if pipeline.scatters and mesh.tensor > 1:
            gather_seconds = self.machine.traffic("allgather", size, mesh.placement("tensor")).seconds
            size /= mesh.tensor
        neighbours = ((self.index + offset) % pipeline.ranks for offset in (-1, 0, 1))
        receiver = next(rank for rank in neighbours if target in pipeline.places(rank))
        traffic, loads = self.traffic("send", size, mesh.between_stages(self.index, receiver))
        seconds = (traffic.seconds + gather_seconds) * (receiver != self.index)
        # A send takes few multiprocessors, so it claims the links alone.
        return self.host.queue(f"{kind} sends"), traffic.resource, size, seconds, self.device.claims(loads)

    def act(self, action: Action, loads: bool = True) -> Process:
        kind, stage = action.kind, self.places[action.stage]
        stream, pipeline = self.device.main, self.job.pipeline
        step, stages = 1 if kind == "forward" else -1, 0 if kind == "weights" else len(pipeline.stages)
        if 0 <= stage - step < stages:
            arriving = self.mailbox[kind, stage, action.micro_batch]
            self.receives.append((stream.mark, arriving))
            stream.wait(arriving)
            if self._host_waits:
                yield from self.main.wait(arriving)
        yield from Rank.act(self, action, not stage)
        if 0 <= stage + step < stages:
            send = self.mailbox[kind, stage + step, action.micro_batch]
            queue, send.resource, send.bytes, send.seconds, send.claims = self._route(kind, stage, step)
            send.track = queue.name
            queue.put(send, (self.main.book("send", "launch send", self.collective_launch), *stream.mark))
            if pipeline.send_wait != "overlapped":
                stream.wait(send)
                if self._host_waits:
                    yield from self.main.wait(send)

    def update(self, own: Mark, everyone: Span) -> Process:
        """Clipping reads the norm of every stage's gradients, so each rank waits for the last of them."""
        job = self.job
        yield from self.main.wait(everyone)
        if job.pipeline.tied_bytes and not self.index:  # finalize_model_grads sums the two copies' gradients
            ends, queue = job.mesh.between_stages(0, job.pipeline.ranks - 1), self.host.queue("embeddings")
            self.collective("allreduce", "allreduce", job.pipeline.tied_bytes, ends, queue)
            self.device.main.wait(*queue.mark)
        yield from self.finish(job.habits.optimizer)
        waits = [(max([span.end for span in mark]), send.start) for mark, send in self.receives]
        self.host.idle += [wait for wait in (*waits, (latest(own).end, everyone.end)) if wait[0] < wait[1]]
        self.receives = []


class Pipelined:
    """All the ranks of a pipeline."""

    def __init__(self, job: Job, hosts: Sequence[Host]) -> None:
        self.job, self.env = job, hosts[0].world.env
        self.mailbox: _Mailbox = defaultdict(partial(Work, "", "send", "link", "send", env=self.env))
        self.ranks = [PipelineRank(job, host, index, self.mailbox) for index, host in enumerate(hosts)]

    def step(self, laps: Container[int] = ()) -> Process:
        self.mailbox.clear()
        yield from [self.env.process(rank.passes(self.job.actions(rank.index), laps)) for rank in self.ranks]
        marks = [(rank.main.last, *rank.device.mark) for rank in self.ranks]
        first = self.ranks[0].main
        yield from first.wait(*(span for mark in marks for span in mark))
        updates = (rank.update(own, first.last) for rank, own in zip(self.ranks, marks, strict=True))
        yield from [self.env.process(update) for update in updates]
