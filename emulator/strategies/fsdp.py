"""FSDP, as torch.distributed.fsdp.fully_shard runs it, and ZeRO stage 2, which keeps weights for backward."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import ClassVar, Literal

from emulator.costs.weights import StoredAs, Weights
from emulator.costs.workload import ADD_GRADIENT, KEEP_GRADIENT, GradientWork
from emulator.sim.world import Mark, Process
from emulator.strategies.distributed import Distributed, DistributedHooks, Sharding
from emulator.strategies.job import Job
from emulator.strategies.process import TO_HOST
from emulator.strategies.schedules import Action
from emulator.strategies.shard_units import Unit, shard_units
from emulator.strategies.stage import Stage, Waits
from emulator.trace.blocks import repeated_blocks
from emulator.trace.schema import Optimizer

Prefetch = Literal["none", "backward", "both"]
_MUCH_PADDING = 0.25


class Fsdp(Distributed, frozen=True):
    name, label, python_heavy, by_block = "fsdp", "FSDP", True, True
    phases = ("load", "allgather", "forward", "loss", "backward", "reduce-scatter", "optimizer")
    collectives = ("allgather", "reduce-scatter")
    shards: ClassVar[tuple[str, ...]] = ("optimizer", "gradients", "weights")

    sharding: Sharding = "full"
    shard_group: int = 0
    """The ranks that hybrid sharding shards over, where a recording says so. Otherwise they are a node's."""
    prefetch: Prefetch = "backward"
    mixed_precision: bool = False
    shard_units: tuple[str, ...] | None = None
    """The layers that it wraps; None for the model's repeated blocks."""
    more_units: tuple[str, ...] = ()
    """What it wraps beside the repeated blocks."""
    waits_for_gathers: bool = False
    """Whether a gather starts only when its unit is due, unless `prefetch` is `both`."""
    sync_each_batch: bool = True
    """Without it, each rank keeps whole gradients until the last micro-batch (set_requires_gradient_sync)."""
    sums_copies_once: bool = False
    """Whether replicas of a shard are summed only after the last micro-batch (set_requires_all_reduce)."""
    adapter_units: bool = False
    """Whether each trained matrix has hooks of its own."""

    @property
    def reduces_each_batch(self) -> bool:
        return self.sync_each_batch and not (self.sums_copies_once and self.is_hybrid)

    def shard_ranks(self, replicas: int, in_node: int) -> int:
        recorded = self.shard_group and replicas % self.shard_group == 0
        return super().shard_ranks(replicas, self.shard_group if recorded else in_node)

    def hooks(self, stage: Stage, weights: Weights) -> FullyShard:
        return FullyShard(stage, weights, self)

    def cautions(self, job: Job) -> Iterator[str]:
        if self.shard_units is None and job.pipeline.ranks == 1 and not repeated_blocks(job.workload.trace):
            yield "The model has no repeated blocks, so it is one shard unit: gathered whole, with no overlap."
        weights, ranks = job.workload.weights, job.mesh.placement("context", "shard").ranks
        short = [weight for weight in weights.parameters if weight.rows < ranks and not weight.expert]
        padding = sum(weight.bytes * (ranks / max(weight.rows, 1) - 1) for weight in short) * self.by_block
        if padding > _MUCH_PADDING * weights.parameter_bytes:
            yield (
                f"{self.label} cuts a tensor along its first dimension, padded to the {ranks:,} GPUs. Large ones "
                f"here are shorter, so the weights take {1 + padding / weights.parameter_bytes:.1f} times the memory "
                "and traffic, and more GPUs make it worse. Use --sharding hybrid, or for stacked experts --ep."
            )


class Zero2(Fsdp, frozen=True):
    name, label, shards = "zero2", "ZeRO-2", ("optimizer", "gradients")


class FullyShard(DistributedHooks):
    """It sets FSDPParamGroup's hooks on every unit."""

    def __init__(self, stage: Stage, weights: Weights, options: Fsdp) -> None:
        super().__init__(stage, weights, options)
        self.options, rank = options, self.rank
        self.once = self.job.pipeline.ranks > 1
        """In a pipeline it gathers once a step, keeps whole weights and gradients, and reduces once (stage.py)."""
        self.reduces_once = self.once or not options.sync_each_batch
        self.gathers_late = options.waits_for_gathers and options.prefetch != "both"
        self.offloaded = self.job.habits.offload == "all"
        self.ranks = self.shard_group.placement.ranks
        paths = options.shard_units
        if paths is None and options.more_units:
            paths = (*repeated_blocks(self.workload.trace), *options.more_units)
        self.units = units = shard_units(self.workload, weights, paths, self.ranks, stage.gaps)
        before, after = (stage.before_first, stage.after_last) if self.once else (stage.before, stage.after)
        for unit in (units.root, *units.wrapped):  # where units are nested, the outer one starts first
            if unit is not units.root:
                before[unit.forward[0]].append(partial(self.pre_forward, unit))
            if unit.backward and not self.once:
                before[unit.backward[0]].append(partial(self.pre_backward, unit))
        for unit in reversed(units.wrapped):
            if "weights" in options.shards and not self.once:  # reshard_after_forward spares only the root
                after[unit.forward[1]].append(partial(self.reshard, unit))
            if unit.backward and unit not in units.final:
                after[unit.backward[1]].append(partial(self.post_backward, unit))
        stage.after[units.root.forward[1]].append(self.drop_buffer)
        alike = {unit.path: unit for unit in (units.root, *units.wrapped)}
        self.hook_seconds = {path: self._hook_seconds(unit) for path, unit in alike.items()}
        self.unreduced: dict[Unit, None] = {}
        self.gathering: dict[Unit, Mark] = {}
        self.unsharded: set[Unit] = set()
        self.buffer_free = self.copied_out = self.reduced = rank.device.main.mark
        self.gather_buffer = self.reduce_buffer = 0.0

    def shard_bytes(self, unit: Unit, trained: bool = False) -> float:
        return unit.padded(self.job.precision.weights, trained) / self.ranks

    def own_bytes(self, dtype: StoredAs) -> float:
        return self.units.padded(dtype, trained=True) / self.ranks

    def allocate(self) -> None:
        stored, here = self.job.precision.weights, not self.offloaded
        shards = here * self.units.padded(stored) / self.ranks
        self.ledger.allocate("weights", shards + self.weights.buffer_bytes)
        self.allocate_state()
        if self.job.habits.zero_grad == "keep" and here:
            self.ledger.allocate("gradients", self.own_bytes(stored))

    def gathered_bytes(self, accumulating: bool) -> float:
        weights = self.units.padded("own") * (self.once or "weights" not in self.options.shards)
        shards = self.own_bytes(self.job.precision.weights)
        return weights + (self.weights.trained_bytes - shards) * (self.reduces_once and accumulating)

    def hands_on(self, action: Action) -> bool:
        """Whole gradients are new each time that they are reduced: only their shards are added up."""
        return self.reduces_once and action.micro_batch > 0

    def gradient_work(self, action: Action) -> GradientWork:
        return ADD_GRADIENT if self.hands_on(action) else KEEP_GRADIENT

    def before_forward(self, action: Action) -> Waits:
        # The first gather waits for the optimizer.
        self.buffer_free = self.copied_out = self.rank.device.main.mark
        self.unreduced = dict.fromkeys(reversed(self.units.wrapped))
        return self.unshard(self.units.root)

    def pre_forward(self, unit: Unit, action: Action) -> Process:
        """wait_for_unshard keeps each buffer until the next copy out, so gathers may run two units ahead."""
        previous = self.copied_out
        yield from self.unshard(unit)
        self.buffer_free = previous
        if self.options.prefetch == "both" and unit in self.units.following:
            self.allgather(self.units.following[unit])

    def pre_backward(self, unit: Unit, action: Action) -> Process:
        yield from self.unshard(unit)
        self.drop_buffer(action)
        self.buffer_free = self.copied_out
        if not self.gathers_late:
            self.prefetch_backward(unit)

    def prefetch_backward(self, unit: Unit) -> None:
        if self.options.prefetch != "none" and unit in self.units.preceding:
            self.allgather(self.units.preceding[unit])

    def allgather(self, unit: Unit) -> None:
        if unit.bytes and unit not in self.gathering and unit not in self.unsharded:
            self.rank.main.book("allgather", "copy in", self.hook_seconds[unit.path])
            self.ledger.allocate("buckets", unit.bytes)
            ready = self.buffer_free * (self.options.overlap and not self.gathers_late)
            if self.offloaded:
                shard = self.shard_bytes(unit)
                ready = (self.rank.over_pcie("offload", "from host", shard, *self.buffer_free),)
            self.shard_group.start("allgather", "allgather", unit.bytes, ready)
            self.gathering[unit] = self.shard_group.queue.mark + ready

    def unshard(self, unit: Unit) -> Process:
        self.allgather(unit)
        if unit in self.gathering:
            yield from self.shard_group.wait(self.gathering.pop(unit))
            self.ledger.allocate("buckets", unit.bytes - self.gather_buffer)
            self.gather_buffer = unit.bytes
            self.copied_out = (self.rank.stream_kernel("allgather", "copy out", 2 * unit.bytes),)
            self.unsharded.add(unit)

    def drop_buffer(self, action: Action) -> None:
        self.ledger.free("buckets", self.gather_buffer)
        self.gather_buffer = 0.0

    def reshard(self, unit: Unit, action: Action) -> None:
        if unit in self.unsharded:
            self.unsharded.remove(unit)
            self.ledger.free("buckets", unit.bytes)

    def post_backward(self, unit: Unit, action: Action) -> Process:
        """Waits for the last reduce-scatter, copies the gradients in, and sends them."""
        self.unreduced.pop(unit, None)
        self.reshard(unit, action)
        if self.gathers_late and not self.once and unit not in self.units.final:
            self.prefetch_backward(unit)  # it goes ahead of the reduce-scatter
        size = unit.padded(self.job.precision.reduction, trained=True)
        if not size or (self.reduces_once and not action.reduces):
            return
        self.rank.main.book("reduce-scatter", "copy in", self.hook_seconds[unit.path])
        self.rank.stream_kernel("reduce-scatter", "copy in", unit.gradient_bytes + size, after=self.reduced)
        self.ledger.allocate("gradients", size - self.reduce_buffer)
        self.ledger.free("gradients", unit.gradient_bytes)
        self.reduce_buffer = size
        first_reducing = action._replace(micro_batch=0) if self.reduces_once else action
        if not self.offloaded and (self.once or not self.accumulates(first_reducing)):
            self.ledger.allocate("gradients", self.shard_bytes(unit, trained=True))
        self.shard_group.start("reduce-scatter", "reduce-scatter", size)
        self.reduced = self.shard_group.queue.mark
        if self.gradients_on_host:
            yield from self.to_host(self.shard_bytes(unit, trained=True), action)
        if action.reduces or not self.options.sums_copies_once:
            self.copy_group.start("allreduce", "allreduce", size / self.ranks, self.reduced)

    def to_host(self, size: float, action: Action) -> Waits:
        self.rank.over_pcie("offload", TO_HOST, size, *self.reduced, *self.rank.device.main.mark)
        return ()

    def after_backward(self, action: Action) -> Process:
        """Does what _root_post_backward_final_callback does."""
        if self.once and not action.reduces:
            return
        for unit in [*(unit for unit in self.unreduced if unit not in self.units.final), *self.units.final]:
            yield from self.post_backward(unit, action)
        for unit in list(self.unsharded):
            self.reshard(unit, action)
        never_needed = sum(unit.bytes for unit in self.gathering)
        self.ledger.free("buckets", never_needed)
        self.ledger.free("gradients", self.reduce_buffer)
        self.gathering, self.reduce_buffer = {}, 0.0
        yield from self.shard_group.wait()
        yield from self.copy_group.wait()

    def _hook_seconds(self, unit: Unit) -> float:
        launches = self.rank.launches
        seconds = launches("shard_unit") + len(unit.weights) * launches("shard_tensor")
        if self.options.adapter_units:
            seconds += sum(weight.ready is not None for weight in unit.weights) * launches("adapter_unit")
        return seconds

    def step(self, optimizer: Optimizer) -> Process:
        return self.sharded_step(optimizer, 1 / self.ranks)
