"""FSDP, as torch.distributed.fsdp.fully_shard runs it, and ZeRO stage 2, which keeps weights for backward."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from emulator.sim.actors import Process, Stream
from emulator.sim.timeline import Span
from emulator.strategies.job import Job, Memory
from emulator.strategies.loop import peak
from emulator.strategies.rank import Rank
from emulator.workload.lifetimes import activation_bytes
from emulator.workload.optimizers import OPTIMIZERS
from emulator.workload.segments import Segment
from emulator.workload.trace import DTYPE_BYTES, Trace
from emulator.workload.weights import Weight
from emulator.workload.workload import Workload


@dataclass(frozen=True, eq=False)
class Unit:
    """A wrapped module, with the first and last rows of its forward and of its backward."""

    path: str
    bytes: float
    gradient_bytes: float
    tensors: int
    forward: tuple[int, int]
    backward: tuple[int, int] | None


@lru_cache(maxsize=256)
def repeated_blocks(trace: Trace) -> tuple[str, ...]:
    """What people wrap: the outermost numbered modules that have layers with parameters inside them."""
    blocks: dict[str, None] = {}
    for parameter in trace.parameters:
        parts = parameter.name.split(".")
        depth = next(
            (i for i, part in enumerate(parts[:-2]) if part[-1:].isdigit() and _numbered(parts, i)), None
        )
        if depth is not None:
            blocks[".".join(parts[: depth + 1])] = None
    return tuple(blocks)


def _numbered(parts: list[str], index: int) -> bool:
    """`h.3` and `encoder_layer_3` are blocks; `layer1` is only a stage if `layer1.0` lies inside it."""
    return parts[index].isdigit() or not any(part[-1:].isdigit() for part in parts[index + 1 : -2])


def _owner(path: str, units: frozenset[str]) -> str:
    while path and path not in units:
        path = path.rpartition(".")[0]
    return path


@lru_cache(maxsize=256)
def shard_units(workload: Workload, paths: tuple[str, ...] | None, ranks: int) -> tuple[Unit, ...]:
    """The root, which holds the leftover parameters, then the others in forward order."""
    trace = workload.trace
    wrapped = frozenset(repeated_blocks(trace) if paths is None else paths)
    owners = {layer: _owner(layer, wrapped) for layer in {each.layer for each in trace.primitives}}
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row, (each, phase) in enumerate(zip(trace.primitives, workload.table.phases, strict=True)):
        if each.kind != "accumulate":
            rows[owners[each.layer], phase].append(row)
    # A module that the trace never shows running cannot be gathered in time, so it stays with the root.
    wrapped = frozenset(path for path in wrapped if rows[path, "forward"])
    held: dict[str, list[Weight]] = {"": []}
    for weight in workload.weights.parameters:
        held.setdefault(_owner(weight.name, wrapped), []).append(weight)

    def padded(weight: Weight) -> float:
        """Dimension 0 is padded to a multiple of the ranks (_get_dim0_padded_size)."""
        rows = max(weight.rows, 1)
        return weight.bytes * math.ceil(rows / ranks) * ranks / rows

    units = []
    for path, weights in held.items():
        trained = [each for each in weights if each.ready is not None]
        forward = rows[path, "forward"] if path else [0, workload.table.rows - 1]
        backward = rows[path, "backward"] + [each.ready or 0 for each in trained]
        span = (min(backward), max(backward)) if backward and path else None
        size, gradients = sum(map(padded, weights)), sum(map(padded, trained))
        units.append(Unit(path, size, gradients, len(weights), (forward[0], forward[-1]), span))
    return (units[0], *sorted(units[1:], key=lambda each: each.forward))


def _shard_ranks(job: Job) -> int:
    return min(job.machine.node_sizes) if job.options.sharding == "hybrid" else job.machine.gpus


def _master_ratio(job: Job) -> float:
    """Bytes of a stored shard per byte gathered: under mixed precision, shards stay in fp32."""
    parameters = job.workload.weights.parameters
    return 4 / DTYPE_BYTES[parameters[0].dtype] if job.options.mixed_precision else 1.0


class Sharded(Rank):
    phases = ("load", "allgather", "forward", "loss", "backward", "reduce-scatter", "optimizer")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.ranks = _shard_ranks(job)
        self.root, *self.units = shard_units(job.workload, job.options.shard_units, self.ranks)
        self.span = "node" if job.options.sharding == "hybrid" else "all"
        self.replicas = Stream(self.world, "link between replicas")
        self.in_backward = sorted(
            (each for each in self.units if each.backward), key=lambda u: u.backward or ()
        )
        self.forward_from = {unit.forward[0]: index for index, unit in enumerate(self.units)}
        self.backward_from = {unit.backward[0]: i for i, unit in enumerate(self.in_backward) if unit.backward}
        self.backward_until = {unit.backward[1]: unit for unit in self.in_backward if unit.backward}
        self.gathering: dict[Unit, Span] = {}
        self.copied_out = self.reduced = self.world.origin

    def micro_batch(self, index: int) -> Process:
        starts = [row - 1 for row in (*self.forward_from, *self.backward_from)]
        cuts = (*starts, *self.backward_until, *self.exchanges)
        self.copied_out = self.engine.main.last  # the first gather waits for the optimizer
        yield from self.unshard(self.root)
        yield from self.play(self.workload.segments(self.options.batch, cuts))
        yield from self.reduce_scatter(self.root)
        yield from self.wait_for(self.queue.last)
        yield from self.wait_for(self.replicas.last)
        yield from self.end_phase()

    def play_segment(self, segment: Segment) -> Process:
        first_row, prefetch = segment.last_row + 1 - len(segment.primitives), self.options.prefetch
        if (index := self.forward_from.get(first_row)) is not None:
            yield from self.unshard(self.units[index])
            for unit in self.units[index + 1 : index + 2] if prefetch == "both" else ():
                yield from self.allgather(unit)
        if (index := self.backward_from.get(first_row)) is not None and self.options.strategy == "fsdp":
            yield from self.unshard(self.in_backward[index])
            for unit in self.in_backward[index + 1 : index + 2] if prefetch != "none" else ():
                yield from self.allgather(unit)
        yield from super().play_segment(segment)
        if segment.last_row in self.backward_until:
            yield from self.reduce_scatter(self.backward_until[segment.last_row])

    def allgather(self, unit: Unit) -> Process:
        """It reuses the buffer of the last one, so it waits for that copy out: it runs one unit ahead."""
        if unit.bytes and unit not in self.gathering:
            yield self.main.spend("allgather", "copy in", self.hook_seconds(unit))
            after = self.copied_out if self.options.overlap else self.engine.main.last
            yield from self.collective("allgather", "allgather", unit.bytes, after, span=self.span)
            self.gathering[unit] = self.queue.last

    def unshard(self, unit: Unit) -> Process:
        yield from self.allgather(unit)
        if unit.bytes:
            yield from self.wait_for(self.gathering.pop(unit))
            seconds = self.workload.stream_seconds(2 * unit.bytes)
            self.copied_out = self.engine.kernel("allgather", "copy out", seconds, self.main.last)

    def reduce_scatter(self, unit: Unit) -> Process:
        """FSDPParamGroup.post_backward: wait for the last one, copy the gradients in, and send."""
        if not (size := unit.gradient_bytes):
            return
        if self.options.compress_gradients:
            size *= 2 / DTYPE_BYTES[self.workload.weights.parameters[0].dtype]
        yield self.main.spend("reduce-scatter", "copy in", self.hook_seconds(unit))
        seconds = self.workload.stream_seconds(unit.gradient_bytes + size)
        self.engine.kernel("reduce-scatter", "copy in", seconds, self.main.last, self.reduced)
        yield from self.collective("reduce-scatter", "reduce-scatter", size, span=self.span)
        self.reduced = self.queue.last
        if self.span == "node" and self.machine.nodes > 1:
            shard = size / self.ranks
            yield from self.collective(
                "allreduce", "allreduce", shard, self.reduced, span="across", queue=self.replicas
            )

    def hook_seconds(self, unit: Unit) -> float:
        return self.launches("shard_unit") + unit.tensors * self.launches("shard_tensor")

    def optimizer(self) -> Process:
        if self.options.optimizer != "none":
            share = _master_ratio(self.job) / self.ranks
            yield self.engine.play(
                self.main, self.workload.optimizer_step(self.options.optimizer, 1.0, share)
            )

    @classmethod
    def memory(cls, job: Job) -> list[Memory]:
        workload, options, ranks = job.workload, job.options, _shard_ranks(job)
        root, *units = shard_units(workload, options.shard_units, ranks)
        share, cost, rows = _master_ratio(job) / ranks, OPTIMIZERS[options.optimizer], workload.table.rows
        # One more moment follows the trace's last: the optimizer's step.
        gathered, gradients, state = np.zeros((3, rows + 1))
        gathered[:rows] = root.bytes
        gradients[rows - 1] += root.gradient_bytes
        trained = sum(unit.gradient_bytes for unit in (root, *units)) * share
        kept = options.zero_grad == "keep" or options.accumulation > 1
        gradients[0 if kept else rows :] += root.gradient_bytes * share
        for unit in units:
            first, last = unit.backward or unit.forward
            # Beside a unit's own weights lies a gather buffer: its own, or that of the next unit.
            gathered[unit.forward[0] : unit.forward[1] + 1] += 2 * unit.bytes
            if options.strategy == "zero2":
                gathered[unit.forward[1] + 1 : last + 1] += unit.bytes
            elif unit.backward:
                gathered[first : last + 1] += 2 * unit.bytes
            # Its full gradients, and the buffer of the reduce-scatter before.
            gradients[first : last + 1] += 2 * unit.gradient_bytes
            gradients[0 if kept else last :] += unit.gradient_bytes * share
        state += trained * cost.state
        state[-1] += trained * cost.scratch
        activations = activation_bytes(workload, options.batch)
        stored = sum(unit.bytes for unit in (root, *units)) * share + workload.weights.buffer_bytes
        own = peak(
            {"weights": stored},
            buckets=gathered,
            gradients=gradients,
            optimizer=state,
            activations=np.append(activations, activations[-1]),
        )
        return [own] * job.machine.node_sizes[0]
