"""DistributedDataParallel (c10d/reducer.cpp), and ZeRO stage 1, which shards its optimizer."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from emulator.common.units import MIB
from emulator.costs.segments import Segment, even_segment
from emulator.costs.weights import Weight, Weights, pack_overshooting, total_bytes
from emulator.costs.workload import COPY_GRADIENT
from emulator.sim.actors import Process
from emulator.sim.timeline import Span
from emulator.strategies.job import Job, Memory
from emulator.strategies.loop import replica_memory
from emulator.strategies.rank import Rank
from emulator.trace.schema import DTYPE_BYTES

FIRST_BUCKET_BYTES = MIB
BUCKET_BYTES = 25 * MIB
BUFFER_GROUP_BYTES = 250 * MIB


@dataclass(frozen=True)
class Bucket:
    bytes: float
    tensors: int
    half_bytes: float
    """Its size in 16 bits."""
    ready: int
    """The row after which it can go: its own gradients are in, and every earlier bucket has gone."""


@lru_cache(maxsize=512)
def assign_buckets(
    weights: Weights,
    bucket_mb: float | None = None,
    find_unused: bool = False,
    first_step: bool = False,
    boundaries: frozenset[str] = frozenset(),
) -> tuple[Bucket, ...]:
    """In launch order. Giving `bucket_cap_mb` drops the small first bucket (_BucketCapacityConfig.create)."""
    limit, first = (BUCKET_BYTES, FIRST_BUCKET_BYTES) if bucket_mb is None else (bucket_mb * MIB, None)
    if find_unused:  # never rebuilt: cut in registration order, and sent in reverse
        groups = pack_overshooting(weights.trained, limit, first)[::-1]
    elif first_step:
        groups = pack_overshooting(weights.trained, float("inf"))
    else:  # Reducer::rebuild_buckets
        arriving = sorted(weights.trained, key=lambda each: each.ready or 0)
        groups = [
            group
            for index, part in enumerate(_split(arriving, boundaries))
            for group in pack_overshooting(part, limit, None if index else first)
        ]
    buckets, ready = [], 0
    for group in groups:
        ready = max(ready, *(each.ready or 0 for each in group))
        size = total_bytes(group)
        buckets.append(Bucket(size, len(group), size * 2 / DTYPE_BYTES[group[0].dtype], ready))
    return tuple(buckets)


def _split(arriving: list[Weight], layers: frozenset[str]) -> list[list[Weight]]:
    """Cut after the last gradient of each of `layers`."""
    ends = {
        max((i + 1 for i, each in enumerate(arriving) if f"{each.name}.".startswith(f"{layer}.")), default=0)
        for layer in layers
    }
    cuts = sorted(ends | {0, len(arriving)})
    return [arriving[start:stop] for start, stop in pairwise(cuts)]


@lru_cache(maxsize=512)
def _buffer_groups(weights: Weights) -> list[tuple[float, int]]:
    return [(total_bytes(each), len(each)) for each in pack_overshooting(weights.buffers, BUFFER_GROUP_BYTES)]


_copy_out = lru_cache(maxsize=4096)(even_segment)


def _owned_share(job: Job) -> float:
    """Of the optimizer's state, under ZeRO-1. A tensor is never split, so one rank may own more than its share."""
    weights = job.workload.weights
    return max(1 / job.machine.gpus, max(each.bytes for each in weights.trained) / weights.trained_bytes)


class Ddp(Rank):
    phases: tuple[str, ...] = ("load", "forward", "loss", "backward", "allreduce", "optimizer")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        options = job.options
        self.buckets = assign_buckets(
            job.workload.weights,
            options.bucket_mb,
            options.find_unused,
            options.first_step,
            options.bucket_boundaries,
        )
        self.waiting: deque[Bucket] = deque()
        self.sent: list[Span] = []

    def micro_batch(self, index: int) -> Process:
        options, workload = self.options, self.workload
        if index == 0:  # buffers go only after a forward that synchronised, so once per step
            yield from self.broadcast_buffers()
        if options.find_unused:
            yield self.main.spend("forward", "find unused", workload.table.rows * self.launches("graph_walk"))
        work, cuts = self.accumulating(index), tuple(self.exchanges)
        if index < options.accumulation - 1:  # no_sync()
            yield from self.play(workload.segments(options.batch, cuts, work))
            return
        if options.overlap:
            cuts += tuple(bucket.ready for bucket in self.buckets)
        self.waiting, self.sent = deque(self.buckets), []
        yield from self.play(workload.segments(options.batch, cuts, work + COPY_GRADIENT))
        yield from self.finalize_backward()
        yield from self.end_phase()

    def broadcast_buffers(self) -> Process:
        """DistributedDataParallel._sync_buffers: flatten, broadcast, and copy each buffer back."""
        for size, tensors in _buffer_groups(self.workload.weights):
            yield from self.blocking("forward", "broadcast", size)
            yield self.engine.play(self.main, self.copies("forward", "buffers", size, tensors))

    def play_segment(self, segment: Segment) -> Process:
        yield from super().play_segment(segment)
        while self.options.overlap and self.waiting and self.waiting[0].ready <= segment.last_row:
            yield from self.allreduce(self.waiting.popleft())

    def allreduce(self, bucket: Bucket) -> Process:
        size = bucket.bytes
        if self.options.compress_gradients:  # fp16_compress_hook casts on the way in and on the way out
            size = bucket.half_bytes
            casts = self.workload.stream_seconds(2 * (bucket.bytes + size), 2)
            self.engine.kernel("allreduce", "cast", casts, self.main.last)
        yield from self.collective("allreduce", "allreduce", size)
        self.sent.append(self.queue.last)

    def finalize_backward(self) -> Process:
        while self.waiting:
            yield from self.allreduce(self.waiting.popleft())
        if self.options.find_unused:  # the map of used parameters, an int each
            yield from self.collective("allreduce", "allreduce", 4 * len(self.workload.weights.trained))
        for bucket, sent in zip(self.buckets, self.sent, strict=True):
            yield from self.wait_for(sent)
            if not self.options.bucket_view:
                yield self.engine.play(
                    self.main, self.copies("allreduce", "copy out", bucket.bytes, bucket.tensors)
                )
        yield from self.wait_for(self.queue.last)

    def copies(self, phase: str, name: str, size: float, tensors: int) -> Segment:
        host = tensors * self.launches("bucket_copy")
        return _copy_out(phase, name, host, self.workload.stream_seconds(2 * size, tensors), tensors)

    @classmethod
    def memory(cls, job: Job) -> list[Memory]:
        share = _owned_share(job) if job.options.strategy == "zero1" else 1.0
        own = replica_memory(job, job.options.batch, share, job.workload.weights.trained_bytes)
        return [own] * job.machine.node_gpus


class Zero1(Ddp):
    """ZeroRedundancyOptimizer: each rank steps its own parameters, then broadcasts them one by one."""

    phases = ("load", "forward", "loss", "backward", "allreduce", "optimizer", "allgather")

    def optimizer(self) -> Process:
        if self.options.optimizer == "none":
            return
        yield from self.estimated_optimizer(1 / self.machine.gpus, _owned_share(self.job))
        for each in self.workload.weights.trained:
            yield from self.collective("allgather", "broadcast", each.bytes)
        yield from self.wait_for(self.queue.last)
