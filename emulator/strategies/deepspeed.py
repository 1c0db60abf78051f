"""DeepSpeed's ZeRO stages (runtime/zero/). The model is 16-bit, and the optimizer steps fp32 masters."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import ClassVar

from emulator.common.units import MIB
from emulator.costs.weights import Weights, pack_within, total_bytes
from emulator.costs.workload import COPY_GRADIENT, GradientWork
from emulator.sim.world import Process
from emulator.strategies.ddp import Zero1
from emulator.strategies.distributed import Distributed, DistributedHooks
from emulator.strategies.fsdp import Fsdp, FullyShard, Zero2
from emulator.strategies.hooks import Hooks
from emulator.strategies.process import TO_HOST
from emulator.strategies.schedules import Action
from emulator.strategies.shard_units import Unit
from emulator.strategies.stage import Stage, Waits
from emulator.trace.schema import Optimizer

_BUCKET_BYTES = 2 * 5e8
"""reduce_bucket_size, in 16 bits."""
_LIVE_BYTES, _SUB_GROUP_BYTES = 2 * 1e9, 4 * 1e9
"""stage3_max_live_parameters in 16 bits, and sub_group_size in 32."""


class Stage0(Distributed, frozen=True):
    name, label, runs_alone = "ddp", "DeepSpeed without ZeRO", True
    phases: ClassVar[tuple[str, ...]] = Zero1.phases
    collectives: ClassVar[tuple[str, ...]] = ("allreduce", "allgather")

    overlap: bool = False
    bucket_mb: float | None = None

    def hooks(self, stage: Stage, weights: Weights) -> ZeroOptimizer:
        return ZeroOptimizer(stage, weights, self)


class Stage1(Stage0, frozen=True):
    name, label = "zero1", "DeepSpeed ZeRO-1"
    shards: ClassVar[tuple[str, ...]] = Zero1.shards


class Stage2(Stage1, frozen=True):
    name, label, shards = "zero2", "DeepSpeed ZeRO-2", Zero2.shards

    @property
    def reduces_each_batch(self) -> bool:
        return True


class Stage3(Fsdp, frozen=True):
    name, label, by_block, runs_alone = "zero3", "DeepSpeed ZeRO-3", False, True

    bucket_mb: float | None = None
    modules_per_stack: int = 1
    """How many modules a stack of experts stands for."""
    recomputes: bool = False

    def hooks(self, stage: Stage, weights: Weights) -> Partitioned:
        return Partitioned(stage, weights, self)


def _bucket_bytes(bucket_mb: float | None) -> float:
    return _BUCKET_BYTES if bucket_mb is None else bucket_mb * MIB


def _step_masters(hooks: Hooks, optimizer: Optimizer, at_once: float) -> Process:
    """The gradients are widened, `at_once` bytes at a time, and the masters are copied back afterwards."""
    masters = hooks.master_bytes * (hooks.job.habits.offload == "none")
    hooks.ledger.allocate("optimizer", min(masters, at_once))
    yield from hooks.estimated_step(optimizer, tensor_share=0.0)  # it steps a few flat tensors
    hooks.ledger.free("optimizer", min(masters, at_once))
    hooks.rank.stream_kernel("optimizer", "copy weights", 3 * masters, 2)


class ZeroOptimizer(DistributedHooks):
    """As in stage_1_and_2.py, it all-reduces each bucket, and stage 2 then keeps only its share of the gradients."""

    def __init__(self, stage: Stage, weights: Weights, options: Stage0) -> None:
        super().__init__(stage, weights, options)
        self.options, self.partitions = options, "gradients" in options.shards
        self.optimizer_share = 1 / self.shard_group.placement.ranks if options.shards else 1.0
        limit = _bucket_bytes(options.bucket_mb)
        self.buffer_bytes = limit * (1 + options.overlap) * bool(options.shards)
        groups = pack_within(weights.arriving, limit)
        hook = self.rank.launches("zero_bucket") * bool(options.shards)
        self.buckets = [partial(self.send, total_bytes(group), len(group) * hook) for group in groups]
        self.in_backward = self.partitions or options.overlap
        for group, send in zip(groups, self.buckets, strict=True) if self.in_backward else ():
            (stage.after if self.partitions else stage.after_last)[group[-1].ready or 0].append(send)
        if self.partitions and weights.trained:
            stage.before[weights.arriving[0].ready or 0].append(self.open_buffer)

    @property
    def kept_gradient_bytes(self) -> float:
        if not self.partitions:
            return self.weights.trained_bytes
        return self.own_bytes("own") * (not self.gradients_on_host)

    @property
    def gradients_on_host(self) -> bool:
        return self.partitions and self.job.habits.offload != "none"

    def hands_on(self, action: Action) -> bool:
        return self.partitions or self.accumulates(action)

    def gradient_work(self, action: Action) -> GradientWork:
        return COPY_GRADIENT if self.partitions else super().gradient_work(action)

    def open_buffer(self, action: Action) -> None:
        self.ledger.allocate("buckets", self.buffer_bytes)

    def send(self, size: float, hook_seconds: float, action: Action) -> None:
        self.rank.main.book("allreduce", "copy in", hook_seconds)
        self.replicas.start("allreduce", "allreduce", size)
        rank, own = self.rank, size * self.optimizer_share
        if self.gradients_on_host:
            rank.over_pcie("offload", TO_HOST, own, *self.replicas.queue.mark, *rank.device.main.mark)
        elif self.partitions and not self.accumulates(action):
            self.ledger.allocate("gradients", own)

    def after_backward(self, action: Action) -> Process:
        if not (self.partitions or action.reduces) or not self.buckets:
            return
        if not self.partitions:
            self.open_buffer(action)
        for send in () if self.in_backward else self.buckets:
            send(action)
        yield from self.replicas.wait()
        self.ledger.free("buckets", self.buffer_bytes)

    def step(self, optimizer: Optimizer) -> Process:
        if not self.partitions:  # the other ranks' shares are dropped first
            self.ledger.free("gradients", self.weights.trained_bytes * (1 - self.optimizer_share))
        yield from _step_masters(self, optimizer, self.stepped_bytes)
        if self.options.shards:
            yield from self.shard_group.run("allgather", "allgather", self.weights.trained_bytes)


class Partitioned(FullyShard):
    """It follows stage3.py: every module has hooks, and the weights that backward needs first stay gathered."""

    options: Stage3

    def __init__(self, stage: Stage, weights: Weights, options: Stage3) -> None:
        super().__init__(stage, weights, options)
        last_first = self.units.wrapped[::-1] if self.ranks > 1 else ()
        totals = accumulate(unit.bytes for unit in last_first)
        self.live = {unit for unit, total in zip(last_first, totals, strict=True) if total <= _LIVE_BYTES}
        # One GPU runs these hooks too, but the one measured run on one leaves no time for them beside its copies.
        for unit in self.units.wrapped or (self.units.root,) if self.ranks > 1 else ():
            self._hook_modules(unit)

    @property
    def gradients_on_host(self) -> bool:
        return self.job.habits.offload != "none"

    def allocate(self) -> None:
        self.ledger.allocate("weights", self.units.padded("own") / self.ranks * (not self.offloaded))
        self.ledger.allocate("gradients", self.own_bytes("own") * (not self.gradients_on_host))
        self.ledger.allocate("buckets", _bucket_bytes(self.options.bucket_mb))
        self.allocate_state(self.master_bytes)

    def accumulates(self, action: Action) -> bool:
        return True

    def reshard(self, unit: Unit, action: Action) -> None:
        if action.kind != "forward" or unit not in self.live:
            super().reshard(unit, action)

    def to_host(self, size: float, action: Action) -> Waits:
        """partition_grads sends a shard down and up again. The last then goes down in fp32, as the host waits."""
        super().to_host(size, action)
        up = self.rank.over_pcie("offload", "from host", size, *self.rank.host.queue(TO_HOST).mark)
        if action.reduces:
            yield from self.rank.main.wait(self.rank.over_pcie("offload", TO_HOST, 2 * size, up))

    def _hook_seconds(self, unit: Unit) -> float:
        return 0.0 if self.ranks > 1 else super()._hook_seconds(unit)  # see `_hook_modules`

    def _hook_modules(self, unit: Unit) -> None:
        """Each module's hooks run in both passes, and again where it is recomputed. Each gradient has one more."""
        per_stack, launches, before = self.options.modules_per_stack, self.rank.launches, self.stage.before

        def count(names: Iterable[str]) -> int:
            return sum(per_stack if ".experts." in name else 1 for name in names)

        modules = {weight.name.removesuffix(".bias").removesuffix(".weight") for weight in unit.weights}
        one_pass = count(modules) * launches("zero_module")
        before[unit.forward[0]].append(partial(self._run_hooks, "allgather", one_pass))
        if unit.backward:
            gradients = count(weight.name for weight in unit.weights if weight.ready is not None)
            before[unit.backward[0]] += [
                partial(self._run_hooks, "allgather", one_pass * (1 + self.options.recomputes)),
                partial(self._run_hooks, "reduce-scatter", gradients * launches("zero_gradient")),
            ]

    def _run_hooks(self, phase: str, seconds: float, action: Action) -> None:
        self.rank.main.book(phase, "copy in", seconds)

    def step(self, optimizer: Optimizer) -> Process:
        seconds = len(self.weights.trained) * self.rank.launches("zero_step")
        self.rank.main.book("optimizer", "norm and unflatten", seconds)
        return _step_masters(self, optimizer, _SUB_GROUP_BYTES)
