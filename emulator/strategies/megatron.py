"""Megatron's own data parallelism (param_and_grad_buffer.py), and its distributed optimizer."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import ClassVar

from emulator.costs.weights import Weights, pack_overshooting, total_bytes
from emulator.costs.workload import ADD_GRADIENT, GradientWork
from emulator.sim.world import Mark, Process
from emulator.strategies.buckets import Bucket
from emulator.strategies.ddp import Ddp, Zero1
from emulator.strategies.distributed import Distributed, DistributedHooks, Sharding
from emulator.strategies.schedules import Action
from emulator.strategies.stage import Stage, Waits
from emulator.trace.schema import DTYPE_BYTES, Optimizer, Trace
from emulator.transforms.linears import inner_linears

_BUCKET_ELEMENTS, _PER_RANK = 40e6, 1e6
"""With overlap, a bucket holds the larger of the first, and the second times the ranks."""


class MegatronDdp(Distributed, frozen=True):
    name, label, by_bucket, runs_alone = "ddp", "DDP", True, True
    phases: ClassVar[tuple[str, ...]] = Ddp.phases
    collectives: ClassVar[tuple[str, ...]] = Ddp.collectives

    overlap: bool = False
    fuses_accumulation: bool = True
    """Whether weight gradients are added up inside their matmul."""
    narrow_bytes: float = 0.0
    """Per element of the narrow copy that Transformer Engine keeps of each linear weight, and of its transpose."""
    fp8_param_gather: bool = False
    """Whether those two replace the 16-bit weights, so that half as much is gathered."""

    def hooks(self, stage: Stage, weights: Weights) -> GradientBuffer:
        return GradientBuffer(stage, weights, self)


class DistributedOptimizer(MegatronDdp, frozen=True):
    name, label, shards = "zero1", "distributed optimizer", Zero1.shards
    phases = ("load", "allgather", "forward", "loss", "backward", "reduce-scatter", "optimizer")
    collectives = ("allgather", "reduce-scatter")

    sharding: Sharding = "full"


@lru_cache(maxsize=1024)
def _buckets(weights: Weights, elements: float) -> tuple[Bucket, ...]:
    """Gives them in the order in which they fill."""
    arriving = weights.arriving
    groups = pack_overshooting(arriving, elements * DTYPE_BYTES[arriving[0].dtype]) if arriving else []
    return tuple(map(Bucket.of, groups))


@lru_cache(maxsize=256)
def _linear_bytes(trace: Trace, weights: Weights) -> float:
    names = {linear.parameter.name for linear in inner_linears(trace) if not linear.routes}
    return total_bytes(weight for weight in weights.parameters if weight.name in names)


class GradientBuffer(DistributedHooks):
    """Gradients add up in one lasting buffer, which is reduced once a step. The optimizer has fp32 master weights."""

    def __init__(self, stage: Stage, weights: Weights, options: MegatronDdp) -> None:
        super().__init__(stage, weights, options)
        self.options, self.sharded = options, bool(options.shards)
        self.group = self.shard_group if self.sharded else self.replicas
        ranks = self.group.placement.ranks
        self.optimizer_share = 1 / ranks if self.sharded else 1.0
        # Only the model's first stage has buckets. The others finish early, and send their gradients in one piece.
        small = options.overlap and not self.rank.host.index and self.workload is self.job.workload
        size = max(_BUCKET_ELEMENTS, _PER_RANK * ranks) if small else float("inf")
        self.buckets = self.played(_buckets(weights, size)) if self.replicas.placement.ranks > 1 else ()
        linear = _linear_bytes(self.workload.trace, weights) if options.fp8_param_gather else 0.0
        self.gathered_share = 1 - linear / 2 / (weights.parameter_bytes or 1)
        self.buffer_bytes = weights.trained_bytes_as(self.job.precision.reduction)
        # A fused matmul reads and writes the buffer, where it would have written one 16-bit gradient.
        further = 2 * self.buffer_bytes / (weights.trained_bytes or 1) - 1
        fused = GradientWork(traffic=further * self.job.machine.constants["accumulation_share"])
        self._adding = fused if options.fuses_accumulation else ADD_GRADIENT
        self.sent, self.gathers = 0, dict[Bucket, Mark]()
        for bucket in self.buckets if options.overlap and not self.rank.host.memory_only else ():
            stage.after_last[bucket.ready].append(partial(self.send, bucket))
            if self.sharded and not bucket.parts:
                stage.before_first[bucket.needed].append(partial(self.await_weights, bucket))

    @property
    def master_bytes(self) -> float:
        """The masters are fp32 weights, unless the model's own are. Beside fp16 gradients there are fp32 ones too."""
        copies = (self.stepped_bytes > self.weights.trained_bytes * self.optimizer_share) * 1
        return self.stepped_bytes * copies * (1 + (self.job.precision.reduction == "fp16"))

    def allocate(self) -> None:
        copies = self.options.narrow_bytes * (not self.options.fp8_param_gather)
        narrow = copies * _linear_bytes(self.workload.trace, self.weights) if copies else 0.0
        self.ledger.allocate("weights", self.weights.parameter_bytes + self.weights.buffer_bytes + narrow)
        self.ledger.allocate("gradients", self.buffer_bytes)
        self.allocate_state(self.master_bytes)
        self.sent = 0

    def accumulates(self, action: Action) -> bool:
        return True

    def gradient_work(self, action: Action) -> GradientWork:
        return self._adding

    def begin(self) -> None:
        """With overlap_param_gather, the weights of the last step arrive while forward runs."""
        for bucket in reversed(self.buckets) if self.sharded and self.options.overlap else ():
            self.gather(bucket)

    def gather(self, bucket: Bucket) -> None:
        self.group.send("allgather", "allgather", bucket, lambda part: part.bytes * self.gathered_share)
        self.gathers[bucket] = self.group.queue.mark

    def await_weights(self, bucket: Bucket, action: Action) -> Waits:
        return self.group.wait(self.gathers[bucket])

    def send(self, bucket: Bucket, action: Action | None = None) -> None:
        reduction, op = self.job.precision.reduction, "reduce-scatter" if self.sharded else "allreduce"
        self.sent += 1
        self.group.send(op, op, bucket, lambda part: part.size.stored_as(reduction))
        if self.sharded:
            size = bucket.size.stored_as(reduction) * self.optimizer_share
            self.copy_group.start("allreduce", "allreduce", size, self.group.queue.mark)

    def reduce(self) -> Process:
        for bucket in self.buckets[self.sent :]:
            self.send(bucket)
        yield from self.group.wait()
        yield from self.copy_group.wait()

    def step(self, optimizer: Optimizer) -> Process:
        optimizer = "fused-adam" if optimizer == "adam" else optimizer
        yield from self.estimated_step(optimizer, self.optimizer_share)
        # The masters are copied back into the model, and the buffer is zeroed.
        moved = 1.5 * self.master_bytes * (self.job.habits.offload == "none") + self.buffer_bytes
        self.rank.stream_kernel("optimizer", "copy weights", moved, 2)
        for bucket in self.buckets if self.sharded and not self.options.overlap else ():
            self.gather(bucket)
            yield from self.group.wait()
