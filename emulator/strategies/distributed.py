"""What the strategies with a process per GPU share: a process group, and SyncBatchNorm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Literal

from emulator.costs.rows import Rows
from emulator.costs.table import kernel_of
from emulator.costs.weights import Weights
from emulator.hardware.calibration import Backend
from emulator.hardware.mesh import Placement
from emulator.sim.world import Mark, Process
from emulator.strategies.buckets import Bucket, merged
from emulator.strategies.hooks import Hooked, Hooks
from emulator.strategies.process import Calls
from emulator.strategies.schedules import Action
from emulator.strategies.stage import Stage, Waits

Sharding = Literal["full", "hybrid"]
_FLOAT = 4


class Distributed(Hooked, frozen=True):
    overlap: bool = True
    sync_batchnorm: bool = False
    backend: Backend = "nccl"


class ProcessGroup:
    """Its collectives run one after another, on a stream of their own."""

    def __init__(
        self, rank: Calls, placement: Placement, options: Distributed, name: str = "collectives"
    ) -> None:
        self.rank, self.placement, self.options, self.queue = rank, placement, options, rank.host.queue(name)

    def start(self, phase: str, op: str, size: float, after: Mark = ()) -> None:
        if self.placement.ranks == 1:
            return
        self.rank.collective(phase, op, size, self.placement, self.queue, after)
        if not self.options.overlap:
            self.rank.device.main.wait(*self.queue.mark)

    def send(self, phase: str, op: str, bucket: Bucket, size_of: Callable[[Bucket], float]) -> None:
        """Starts a bucket's collective. A merged one follows the one before it, at its parts' mean slowdown."""
        if not bucket.parts or self.placement.ranks == 1:
            return self.start(phase, op, size_of(bucket))
        rank, main, seconds, lost = self.rank, self.rank.device.main, defaultdict[str, float](float), 0.0
        for part, count in bucket.parts:
            resource, own, (*_, (_, slowdown)) = rank.priced(phase, op, size_of(part), self.placement)
            seconds[resource] += count * own
            lost += count * own * slowdown
            rank.main.owed.append((phase, f"launch {op}", count * rank.collective_launch))
        after, total = () if self.options.overlap else main.mark, sum(seconds.values())
        claims = ((rank.device.multiprocessors, lost / total),)
        for resource, own in seconds.items():
            self.queue.run(phase, resource, op, own, after, claims, size_of(bucket) * own / total)
        if not self.options.overlap:
            main.wait(*self.queue.mark)

    def wait(self, mark: Mark = ()) -> Waits:
        """Waits as Work.wait() does, by default for all that was started. Under gloo, the host waits too."""
        self.rank.device.main.wait(*(mark := mark or self.queue.mark))
        return self.rank.main.wait(*mark) if self.options.backend == "gloo" else ()

    def run(self, phase: str, op: str, size: float) -> Waits:
        self.start(phase, op, size)
        return self.wait()


@lru_cache(maxsize=256)
def _batch_norm_exchanges(rows: Rows) -> dict[int, tuple[str, int]]:
    """Gives by row its phase, and the bytes that SyncBatchNorm sends per rank (modules/_functions.py)."""
    exchanges, trace = {}, rows.trace
    for row, primitive in enumerate(rows.primitives):
        shapes = [trace.tensors[tensor].shape for tensor in primitive.reads]
        if kernel_of(primitive) == "batch_norm" and shapes:
            channels = next((shape[0] for shape in shapes if len(shape) == 1), (*shapes[0], 1, 1)[1])
            exchanges[row] = (str(primitive.phase), (2 * channels + (primitive.phase == "forward")) * _FLOAT)
    return exchanges


class DistributedHooks(Hooks):
    def __init__(self, stage: Stage, weights: Weights, options: Distributed) -> None:
        super().__init__(stage, weights)
        self.mesh = mesh = self.job.mesh
        everyone, shards = mesh.placement("context", "shard", "replica"), mesh.placement("context", "shard")
        copies = mesh.placement("replica")
        if weights.expert:  # the ranks of a stage that hold the same experts
            spread = self.job.expert_ranks
            holders = mesh.stride("pipeline") // spread
            sharing = math.gcd(holders, max(1, mesh.stride("replica") // spread))
            everyone, shards = mesh.nodes.place(holders, spread), mesh.nodes.place(sharing, spread)
            copies = mesh.nodes.place(holders // sharing, spread * sharing)
        self.replicas = ProcessGroup(self.rank, everyone, options)
        self.shard_group = ProcessGroup(self.rank, shards, options)
        self.copy_group = ProcessGroup(self.rank, copies, options, "between replicas")
        """Where shards are replicated: the ranks that hold the same one."""
        if options.sync_batchnorm and not weights.expert:
            for row, exchange in _batch_norm_exchanges(self.workload.rows).items():
                stage.after[row].append(partial(self.sync_batchnorm, *exchange))

    def played(self, buckets: tuple[Bucket, ...]) -> tuple[Bucket, ...]:
        return merged(buckets) if self.rank.host.depth < math.inf else buckets

    def sync_batchnorm(self, phase: str, size: int, action: Action) -> Process:
        main, group = self.rank.main, self.replicas
        yield main.spend(phase, "SyncBatchNorm", self.rank.launches("sync_batchnorm"))
        if phase == "forward":
            yield from group.run(phase, "allgather", size * group.placement.ranks)
            yield from main.wait(*group.queue.mark)  # a mask on the gathered counts makes the host wait too
        else:
            yield from group.run(phase, "allreduce", size)
