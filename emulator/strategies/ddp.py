"""DistributedDataParallel (c10d/reducer.cpp), and ZeRO stage 1, which shards its optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise
from operator import attrgetter
from typing import ClassVar

from emulator.common.units import MIB
from emulator.costs.segments import even_segment
from emulator.costs.weights import Weight, Weights, pack_overshooting
from emulator.costs.workload import COPY_GRADIENT, GradientWork
from emulator.sim.world import Mark, Process
from emulator.strategies.buckets import Bucket
from emulator.strategies.distributed import Distributed, DistributedHooks, Sharding
from emulator.strategies.job import Job
from emulator.strategies.schedules import Action
from emulator.strategies.stage import Stage, Waits
from emulator.trace.schema import Optimizer

FIRST_BUCKET_BYTES = MIB
BUCKET_BYTES = 25 * MIB
BUFFER_GROUP_BYTES = 250 * MIB


@lru_cache(maxsize=512)
def _assign_buckets(weights: Weights, options: Ddp) -> tuple[Bucket, ...]:
    """Gives them in launch order. Giving `bucket_cap_mb` drops the small first one (_BucketCapacityConfig.create)."""
    cap = options.bucket_mb
    limit, first = (BUCKET_BYTES, FIRST_BUCKET_BYTES) if cap is None else (cap * MIB, None)
    if options.find_unused:  # never rebuilt: cut in registration order, and sent in reverse
        trainable = (weight for weight in weights.parameters if weight.ready is not None or weight.unused)
        groups = pack_overshooting(trainable, limit, first)[::-1]
    elif options.first_step:
        groups = pack_overshooting(weights.trained, float("inf"))
    else:  # Reducer::rebuild_buckets
        groups = [
            group
            for index, part in enumerate(_split(weights.arriving, options.bucket_boundaries))
            for group in pack_overshooting(part, limit, None if index else first)
        ]
    # Unused parameters are marked ready when the first gradient arrives (Reducer::autograd_hook).
    buckets, ready = [], min((weight.ready or 0 for weight in weights.trained), default=0)
    for group in groups:
        buckets.append(Bucket.of(group, ready))
        ready = buckets[-1].ready
    return tuple(buckets)


def _split(arriving: list[Weight], layers: frozenset[str]) -> list[list[Weight]]:
    """Cuts after the last gradient of each of `layers`."""
    names = [f"{weight.name}." for weight in arriving] if layers else []
    ends = {
        max((count for count, name in enumerate(names, 1) if name.startswith(f"{layer}.")), default=0)
        for layer in layers
    }
    cuts = sorted(ends | {0, len(arriving)})
    return [arriving[start:stop] for start, stop in pairwise(cuts)]


@lru_cache(maxsize=512)
def _buffer_groups(weights: Weights) -> list[Bucket]:
    return [Bucket.of(group) for group in pack_overshooting(weights.buffers, BUFFER_GROUP_BYTES)]


@lru_cache(maxsize=512)
def _one_by_one(weights: Weights) -> tuple[Bucket, ...]:
    return tuple(Bucket.of([weight]) for weight in weights.trained)


class Ddp(Distributed, frozen=True):
    name, label, collectives, by_bucket = "ddp", "DDP", ("allreduce",), True
    phases: ClassVar[tuple[str, ...]] = ("load", "forward", "loss", "backward", "allreduce", "optimizer")

    bucket_mb: float | None = None
    bucket_view: bool = False
    find_unused: bool = False
    first_step: bool = False
    """The first step sends everything in one bucket."""
    bucket_boundaries: frozenset[str] = frozenset()
    """Layers after whose gradients a bucket closes."""

    def buckets(self, weights: Weights) -> tuple[Bucket, ...]:
        return _assign_buckets(weights, self)

    def hooks(self, stage: Stage, weights: Weights) -> Reducer:
        return Reducer(stage, weights, self)

    def cautions(self, job: Job) -> Iterator[str]:
        if not self.find_unused and any(weight.unused for weight in job.workload.weights.parameters):
            yield "Some trainable parameters get no gradient, so DDP would fail. Freeze them, or add --find-unused."


class Zero1(Ddp, frozen=True):
    name, label, python_heavy, shards = "zero1", "ZeRO-1", True, ("optimizer",)
    phases = (*Ddp.phases, "allgather")

    sharding: Sharding = "full"

    def hooks(self, stage: Stage, weights: Weights) -> Reducer:
        return ZeroRedundancy(stage, weights, self)


class Reducer(DistributedHooks):
    def __init__(self, stage: Stage, weights: Weights, options: Ddp) -> None:
        super().__init__(stage, weights, options)
        self.options, self.buckets = options, options.buckets(weights)
        # A bucket's cast runs among backward's kernels, so those that have one are not merged.
        if self.job.precision.reduction == "own":
            self.buckets = self.played(self.buckets)
        self.sent: list[Mark] = []
        for bucket in self.buckets if options.overlap and not self.rank.host.memory_only else ():
            stage.after_last[bucket.ready].append(partial(self.allreduce, bucket))

    def allocate(self) -> None:
        super().allocate()
        self.ledger.allocate("buckets", sum([bucket.bytes for bucket in self.buckets]))

    @property
    def kept_gradient_bytes(self) -> float:
        return self.weights.trained_bytes * (not self.options.bucket_view)

    def hands_on(self, action: Action) -> bool:
        return self.options.bucket_view or super().hands_on(action)

    def gradient_work(self, action: Action) -> GradientWork:
        work = super().gradient_work(action)
        return work.plus(COPY_GRADIENT) if action.reduces else work

    def before_forward(self, action: Action) -> Process:
        self.sent = []
        # _sync_buffers. They go only after a forward that synchronised, so once per step.
        for group in () if action.micro_batch else _buffer_groups(self.weights):
            yield from self.replicas.run("forward", "broadcast", group.bytes)
            yield from self.copy_out("forward", "buffers", group)
        if self.options.find_unused:
            seconds = len(self.workload.rows.order) * self.rank.launches("graph_walk")
            yield self.rank.main.spend("forward", "find unused", seconds)

    def allreduce(self, bucket: Bucket, action: Action) -> None:
        reduction = self.job.precision.reduction
        if reduction != "own":  # fp16_compress_hook casts on the way in and on the way out
            moved = 2 * (bucket.bytes + bucket.size.stored_as(reduction))
            self.rank.stream_kernel("allreduce", "cast", moved, 2)
        self.replicas.send("allreduce", "allreduce", bucket, lambda part: part.size.stored_as(reduction))
        self.sent.append(self.replicas.queue.mark)

    def after_backward(self, action: Action) -> Process:
        """Does what Reducer::finalize_backward does."""
        if not action.reduces or self.rank.host.memory_only:
            return
        for bucket in self.buckets[len(self.sent) :]:
            self.allreduce(bucket, action)
        if self.options.find_unused:  # the map of used parameters, an int each
            self.replicas.start("allreduce", "allreduce", 4 * sum(bucket.tensors for bucket in self.buckets))
        for bucket, sent in zip(self.buckets, self.sent, strict=True):
            if not bucket.parts:
                yield from self.replicas.wait(sent)
            if not self.options.bucket_view:
                yield from self.copy_out("allreduce", "copy out", bucket)
        if self.options.find_unused:
            yield from self.replicas.wait()

    def copy_out(self, phase: str, name: str, bucket: Bucket) -> Waits:
        host = bucket.tensors * self.rank.launches("bucket_copy")
        device = self.workload.stream_seconds(2 * bucket.bytes, bucket.tensors)
        segment = even_segment(phase, name, host, device, bucket.tensors)
        return self.rank.device.launch(self.rank.main, segment)


class ZeroRedundancy(Reducer):
    """Under ZeroRedundancyOptimizer, each rank steps its own parameters, then broadcasts them one by one."""

    def __init__(self, stage: Stage, weights: Weights, options: Ddp) -> None:
        super().__init__(stage, weights, options)
        # A tensor is never split, so one rank may own more than its share.
        self.tensors = self.played(_one_by_one(weights))
        largest = max((one.bytes for one in self.tensors if not one.parts), default=0.0)
        largest *= self.workload.trace.loop.strategy != "zero1"  # a recorded one may shard a flat buffer
        share = largest / (weights.trained_bytes or 1)
        self.optimizer_share = max(1 / self.shard_group.placement.ranks, share)

    def step(self, optimizer: Optimizer) -> Process:
        if optimizer == "none":
            return
        yield from self.sharded_step(optimizer, self.optimizer_share, 1 / self.shard_group.placement.ranks)
        for tensor in self.tensors:
            self.shard_group.send("allgather", "broadcast", tensor, attrgetter("bytes"))
        yield from self.shard_group.wait()
