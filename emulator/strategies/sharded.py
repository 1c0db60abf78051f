"""FSDP, as torch.distributed.fsdp.fully_shard runs it, and ZeRO stage 2, which keeps weights for backward."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from emulator.costs.lifetimes import activation_bytes, gradient_bytes
from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.segments import Segment
from emulator.costs.table import Floats
from emulator.sim.actors import Process, Stream
from emulator.sim.timeline import Span
from emulator.strategies.job import Job, Memory
from emulator.strategies.loop import peak
from emulator.strategies.rank import Rank
from emulator.strategies.shard_units import Unit, Units, shard_units
from emulator.trace.schema import DTYPE_BYTES


def _shard_ranks(job: Job) -> int:
    return min(job.machine.nodes.sizes) if job.options.sharding == "hybrid" else job.machine.gpus


def _master_ratio(job: Job) -> float:
    """Bytes of a stored shard per byte gathered: under mixed precision, shards stay in fp32."""
    parameters = job.workload.weights.parameters
    return 4 / DTYPE_BYTES[parameters[0].dtype] if job.options.mixed_precision else 1.0


class Sharded(Rank):
    phases = ("load", "allgather", "forward", "loss", "backward", "reduce-scatter", "optimizer")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.ranks = _shard_ranks(job)
        self.units = units = shard_units(job.workload, job.options.shard_units, self.ranks)
        self.span = "node" if job.options.sharding == "hybrid" else "all"
        self.replicas = Stream(self.world, "link between replicas")
        # By row. Where units are nested, the outer one starts first and ends last.
        self.forward_from: dict[int, list[Unit]] = defaultdict(list)
        self.backward_from: dict[int, list[Unit]] = defaultdict(list)
        self.backward_until: dict[int, list[Unit]] = defaultdict(list)
        for unit in (units.root, *units.wrapped):
            if unit is not units.root:
                self.forward_from[unit.forward[0]].append(unit)
            if unit.backward:
                self.backward_from[unit.backward[0]].append(unit)
                if unit not in units.final:
                    self.backward_until[unit.backward[1]].insert(0, unit)
        self.gathering: dict[Unit, Span] = {}
        self.unsharded: set[Unit] = set()
        self.buffer_free = self.copied_out = self.reduced = self.world.origin

    def micro_batch(self, index: int) -> Process:
        starts = [row - 1 for row in (*self.forward_from, *self.backward_from)]
        cuts = (*starts, *self.backward_until, *self.exchanges)
        self.gathering, self.unsharded = {}, set()
        self.buffer_free = self.copied_out = self.engine.main.last  # the first gather waits for the optimizer
        yield from self.unshard(self.units.root)
        yield from self.play(self.workload.segments(self.options.batch, cuts))
        for unit in self.units.final:
            yield from self.post_backward(unit)
        yield from self.wait_for(self.queue.last)
        yield from self.wait_for(self.replicas.last)
        yield from self.end_phase()

    def play_segment(self, segment: Segment) -> Process:
        first_row = segment.last_row + 1 - len(segment.primitives)
        for unit in self.forward_from.get(first_row, ()):
            yield from self.pre_forward(unit)
        for unit in self.backward_from.get(first_row, ()):
            yield from self.pre_backward(unit)
        yield from super().play_segment(segment)
        for unit in self.backward_until.get(segment.last_row, ()):
            yield from self.post_backward(unit)

    def pre_forward(self, unit: Unit) -> Process:
        """wait_for_unshard keeps each buffer until the next copy out, so gathers may run two units ahead."""
        previous = self.copied_out
        yield from self.unshard(unit)
        self.buffer_free = previous
        if self.options.strategy == "fsdp":  # reshard_after_forward, which spares only the root
            self.unsharded.discard(unit)
        if self.options.prefetch == "both" and unit in self.units.following:
            yield from self.allgather(self.units.following[unit])

    def pre_backward(self, unit: Unit) -> Process:
        yield from self.unshard(unit)
        self.buffer_free = self.copied_out
        if self.options.prefetch != "none" and unit in self.units.preceding:
            yield from self.allgather(self.units.preceding[unit])

    def allgather(self, unit: Unit) -> Process:
        if unit.bytes and unit not in self.gathering and unit not in self.unsharded:
            yield self.main.spend("allgather", "copy in", self.hook_seconds(unit))
            after = self.buffer_free if self.options.overlap else self.engine.main.last
            yield from self.collective("allgather", "allgather", unit.bytes, after, span=self.span)
            self.gathering[unit] = self.queue.last

    def unshard(self, unit: Unit) -> Process:
        yield from self.allgather(unit)
        if unit in self.gathering:
            yield from self.wait_for(self.gathering.pop(unit))
            seconds = self.workload.stream_seconds(2 * unit.bytes)
            self.copied_out = self.engine.kernel("allgather", "copy out", seconds, self.main.last)
            self.unsharded.add(unit)

    def post_backward(self, unit: Unit) -> Process:
        """Waits for the last reduce-scatter, copies the gradients in, and sends them."""
        if not (size := unit.gradient_bytes):
            return
        if self.options.compress_gradients:
            size *= 2 / DTYPE_BYTES[self.workload.weights.parameters[0].dtype]
        yield self.main.spend("reduce-scatter", "copy in", self.hook_seconds(unit))
        seconds = self.workload.stream_seconds(unit.gradient_bytes + size)
        self.engine.kernel("reduce-scatter", "copy in", seconds, self.main.last, self.reduced)
        yield from self.collective("reduce-scatter", "reduce-scatter", size, span=self.span)
        self.reduced = self.queue.last
        if self.span == "node" and self.machine.node_count > 1:
            shard = size / self.ranks
            yield from self.collective(
                "allreduce", "allreduce", shard, self.reduced, span="across", queue=self.replicas
            )

    def hook_seconds(self, unit: Unit) -> float:
        return self.launches("shard_unit") + unit.tensors * self.launches("shard_tensor")

    def optimizer(self) -> Process:
        yield from self.estimated_optimizer(byte_share=_master_ratio(self.job) / self.ranks)

    @classmethod
    def memory(cls, job: Job) -> list[Memory]:
        """Two moments follow the trace's: the last reduce-scatter, and the optimizer's step."""
        workload, options, ranks = job.workload, job.options, _shard_ranks(job)
        units = shard_units(workload, options.shard_units, ranks)
        every = (units.root, *units.wrapped)
        share, cost = _master_ratio(job) / ranks, OPTIMIZERS[options.optimizer]
        trained = sum(unit.gradient_bytes for unit in every) * share
        state = np.full(workload.table.rows + 2, trained * cost.state)
        state[-1] += trained * cost.scratch
        own = peak(
            {"weights": sum(unit.bytes for unit in every) * share + workload.weights.buffer_bytes},
            buckets=_gathered_bytes(job, units),
            gradients=_gradient_bytes(job, units, share),
            optimizer=state,
            activations=np.pad(activation_bytes(workload, options.batch), (0, 2), "edge"),
        )
        return [own] * job.machine.node_gpus


def _gathered_bytes(job: Job, units: Units) -> Floats:
    """Per moment: whole weights, and the buffers that they are gathered into."""
    options, rows, root = job.options, job.workload.table.rows, units.root
    gathered = np.zeros(rows + 2)
    gathered[:rows] = root.bytes
    # In forward a buffer lives until the next unit starts, and the last one until the model returns.
    starts = [0, *(unit.forward[0] for unit in units.wrapped), root.forward[1] + 1]
    for index, unit in enumerate((root, *units.wrapped)):
        early = options.prefetch == "both" and index > 1
        gathered[starts[index - early] : starts[index + 1]] += unit.bytes
    for unit in units.wrapped:
        if options.strategy == "zero2":
            gathered[unit.forward[0] : unit.backward[1] if unit.backward else rows] += unit.bytes
        else:
            gathered[unit.forward[0] : unit.forward[1] + 1] += unit.bytes
            gathered[slice(*unit.backward or (0, 0))] += unit.bytes
    if options.strategy == "fsdp" and options.prefetch != "none":
        for unit, fetched in units.preceding.items():
            if unit.backward:
                gathered[unit.backward[0] : fetched.backward[0] if fetched.backward else rows] += (
                    fetched.bytes
                )
    return gathered


def _gradient_bytes(job: Job, units: Units, share: float) -> Floats:
    """Per moment: whole gradients until their unit is reduced, the reduce-scatter's input, and the shards."""
    options, rows = job.options, job.workload.table.rows
    gradients = np.pad(gradient_bytes(job.workload, False), (0, 2), "edge")
    kept = options.zero_grad == "keep" or options.accumulation > 1
    early = [(unit.backward[1], unit) for unit in units.wrapped if unit.backward and unit not in units.final]
    reduced = [*sorted(early, key=lambda each: each[0]), *((rows, unit) for unit in units.final)]
    for (row, unit), until in zip(reduced, [*(row for row, _ in reduced[1:]), rows + 1], strict=True):
        gradients[row + 1 :] -= unit.unpadded_gradient_bytes
        gradients[row : max(until, row + 1)] += unit.gradient_bytes
        gradients[0 if kept else row :] += unit.gradient_bytes * share
    return np.maximum(gradients, 0.0)
