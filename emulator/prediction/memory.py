"""Whether a job fits in its GPUs' memory, the largest batch that would, and what it offloads to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from emulator.common.units import MIB
from emulator.costs.constants import Group
from emulator.costs.lifetimes import distinct_convolutions, footprint_of, saved_tensors
from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.rates import era
from emulator.costs.table import ROLE
from emulator.costs.weights import Weights
from emulator.costs.workload import Workload
from emulator.hardware.recorded import RecordedMemory
from emulator.sim.ledger import Memory
from emulator.strategies.job import Job
from emulator.strategies.offload import saved_by_block
from emulator.strategies.shard_units import shard_units
from emulator.strategies.simulate import as_run, peak_memory
from emulator.trace.schema import UNEXPLAINED, Measurement

_MAX_BATCH = 10**9
_MOST_CUT = 0.9
"""Where the ledger is above the recorded peak, activations give way first, but never to nothing."""


@dataclass(frozen=True)
class MemoryUse:
    peaks: list[Memory]
    """Per GPU of the process, or per rank of the pipeline."""
    job: Job = field(repr=False)
    overhead: Group = field(repr=False)

    @cached_property
    def usable(self) -> float:
        return usable_bytes(self.job, self.overhead)

    @cached_property
    def needed(self) -> float:
        return _needed(self.job, self.peaks, self.overhead)

    @cached_property
    def reserved(self) -> float:
        """This is what the allocator holds. It returns its spare blocks when the GPU has no more, if that is enough."""
        share = 1 + self.overhead["allocator_share"]
        wanted = self.needed * share + _spare_bytes(self.job, self.overhead)
        return min(wanted, max(self.usable, self.needed) * share)

    @cached_property
    def per_gpu(self) -> list[Memory]:
        """This lists the peak of each GPU of the first node."""
        stride = 1 if self.job.one_process else self.job.mesh.stride("pipeline")
        return [self.peaks[gpu // stride] for gpu in range(self.job.machine.node_gpus)]

    @property
    def stages(self) -> list[Memory]:
        return self.peaks if self.job.pipeline.ranks > 1 else []

    @cached_property
    def fullest(self) -> Memory:
        return max(self.peaks, key=lambda peak: peak.total)

    @property
    def most(self) -> float:
        return self.fullest.total

    @property
    def fits(self) -> bool:
        return self.needed <= self.usable

    @property
    def close_call(self) -> bool:
        """Tells whether the need is within the estimate's error of the GPU's memory."""
        return abs(self.needed / self.usable - 1) < self.overhead["close_call_share"]

    @cached_property
    def max_batch_per_gpu(self) -> int:
        """This is 0 if not even one sample fits."""
        return _largest_batch(self.job, self.needed, self.usable, self.overhead)


def _largest_tensor(stages: Sequence[Workload], batch: int) -> float:
    """Only tensors that a step allocates and frees again count."""
    passing = (stage.sizes(batch)[2][stage.table.role != ROLE["parameter"]] for stage in stages)
    return max(float(sizes.max(initial=0.0)) for sizes in passing)


def _needed(job: Job, peaks: list[Memory], overhead: Group) -> float:
    """Adds to the peak what the allocator can neither reuse nor return at that moment."""

    def needed(rank: int, peak: Memory) -> float:
        stages = job.pipeline.stages[rank :: job.pipeline.ranks] or (job.workload,)
        size = peak.total + overhead["split_block_share"] * _largest_tensor(stages, job.device_batch)
        if not job.habits.holds_gathers:
            return size
        # The host is never more than one pass ahead of its GPU.
        one_pass = max(footprint_of(stage, job.batch.size, True).during[:, 0].max() for stage in stages)
        held = min(peak.parts.get("activations", 0.0), float(one_pass))
        return size + overhead["held_gathers_share"] * held

    return max(needed(rank, peak) for rank, peak in enumerate(peaks))


def _spare_bytes(job: Job, overhead: Group) -> float:
    """Counts the blocks that lie unused at the peak: cuDNN's workspaces, and the pools of FSDP's streams."""
    workload, strategy = job.workload, as_run(job).strategy
    largest = _largest_tensor([workload], job.device_batch)
    convolves = distinct_convolutions(workload.table) > 0
    spare = overhead["convolution_spare_tensors"] * largest * convolves
    if not strategy.by_block:
        return spare
    ranks = job.mesh.placement("context", "shard").ranks
    units = shard_units(workload, workload.weights, None, ranks)
    gathers = max(units.root.bytes, 2 * max((unit.bytes for unit in units.wrapped), default=0.0))
    shards = units.padded(job.precision.weights, trained=True) / ranks * (job.habits.offload != "all")
    # A reduce-scatter's input and the gradients that fill it can take the place of a large activation.
    every, dtype = (units.root, *units.wrapped), job.precision.reduction
    inputs = max(unit.gradient_bytes + unit.padded(dtype, trained=True) for unit in every)
    return spare + gathers + shards + max(0.0, inputs - overhead["split_block_share"] * largest)


def usable_bytes(job: Job, overhead: Group) -> float:
    """Gives the most that can be allocated, once the context, NCCL and the allocator have had their share."""
    taken = overhead["context_bytes"] + overhead["communicator_bytes"] * (job.machine.gpus > 1)
    return (job.workload.gpu.memory_bytes - taken) / (1 + overhead["allocator_share"])


def memory_use(job: Job, overhead: Group) -> MemoryUse | None:
    """Gives None for a measured trace that shows neither its peak nor which tensors backward needs."""
    known = job.machine.recorded.memory or len(saved_tensors(job.workload.table))
    if job.workload.trace.measurements and not known:
        return None
    return MemoryUse(peaks_of(job), job, overhead)


def _cublas_workspace(workload: Workload) -> float:
    """PyTorch allocates one for the main thread and one for autograd's (CublasHandlePool.cpp), and cuBLASLt's."""
    if workload.gpu.is_cpu or workload.software.torch < (2, 0):
        return 0.0
    return (2 * (32 if era(workload.gpu) == "hopper" else 8.125) + 1) * MIB


def peaks_of(job: Job) -> list[Memory]:
    """Moves the ledger's peaks by as much as a recording's own peak differed from its ledger."""
    peaks, recorded = peak_memory(job), job.machine.recorded.memory
    if recorded is None:
        workspace = {"workspace": size} if (size := _cublas_workspace(job.workload)) else {}
        return [Memory(peak.parts | workspace) if peak.parts else peak for peak in peaks]
    extra = recorded.fixed_bytes + recorded.sample_bytes * job.device_batch * job.workload.input_ratio

    def moved(parts: dict[str, float]) -> Memory:
        own = {name: size * recorded.other_factor for name, size in parts.items()}
        own["activations"] = parts.get("activations", 0.0) * recorded.activation_factor
        return Memory(own | {UNEXPLAINED: extra} if extra else own)

    return [moved(peak.parts) if peak.parts or not index else peak for index, peak in enumerate(peaks)]


def fit_memory(job: Job, measured: Measurement) -> RecordedMemory | None:
    """`job` is the recorded one. What a step allocates and frees again is taken to grow with the batch."""
    peak, growth = measured.peak_memory_bytes, measured.memory_growth_bytes
    if not (peak or growth):
        return None
    ledger = max(peak_memory(job), key=lambda peak: peak.total)
    activations = ledger.parts.get("activations", 0.0)
    passing = activations + ledger.parts.get("gradients", 0.0) * (job.habits.zero_grad != "keep")
    held, others = ledger.total - passing, ledger.total - activations
    gap = (peak or held + (growth or 0)) - ledger.total
    if gap < 0:
        cut = min(-gap, _MOST_CUT * activations)
        rest = max(0.0, 1 + (gap + cut) / (others or 1))
        return RecordedMemory(0.0, 0.0, 1 - cut / (activations or 1), rest)
    if growth:
        fixed = min(max((peak or 0) - growth - held, 0.0), gap)
    else:
        fixed = gap * others / ledger.total if len(saved_tensors(job.workload.table)) and others else 0.0
    return RecordedMemory(fixed, (gap - fixed) / job.device_batch)


def _largest_batch(job: Job, used: float, usable: float, overhead: Group) -> int:
    def needed(batch: int) -> float:
        other = job.with_batch(size=batch * (job.machine.gpus if job.one_process else 1))
        return _needed(other, peaks_of(other), overhead)

    return most_that_fit(needed, (job.device_batch, used), usable, _MAX_BATCH)


def most_that_fit(needed: Callable[[int], float], known: tuple[int, float], usable: float, most: int) -> int:
    """Memory is nearly linear in the count, so secants close in within a few tries. `known` is a count and its need."""
    previous, latest = known, (1, known[1] if known[0] == 1 else needed(1))
    if latest[1] > usable:
        return 0
    fits, too_large = 1, most + 1
    while too_large - fits > 1:
        slope = (latest[1] - previous[1]) / ((latest[0] - previous[0]) or 1)
        bisected = min(2 * fits, (fits * too_large) ** 0.5)
        guess = latest[0] + (usable - latest[1]) / slope if slope > 0 else bisected
        batch = int(min(max(guess, fits + 1), too_large - 1))
        previous, latest = latest, (batch, needed(batch))
        fits, too_large = (batch, too_large) if latest[1] <= usable else (fits, batch)
    return fits


def stepped_bytes(job: Job, weights: Weights) -> tuple[float, float]:
    """Gives the bytes of the trained weights as the optimizer steps them, and those of its state."""
    cost, stepped = OPTIMIZERS[job.habits.optimizer], job.precision.optimizer
    state = cost.state * weights.trained_bytes_as(cost.state_dtype or stepped)
    return weights.trained_bytes_as(stepped), state


def offloaded_bytes(job: Job) -> int | None:
    """Gives the bytes that the first host's ranks keep in its memory: weights, optimizer state and activations."""
    if not job.habits.offloads:
        return None
    ranks, stage_gpus = job.pipeline.ranks, job.mesh.stride("pipeline")

    def share(weights: Weights) -> float:
        stepped, state = stepped_bytes(job, weights)
        frozen = weights.parameter_bytes - weights.trained_bytes
        size = 2 * stepped + state + frozen * (job.habits.offload == "all")
        if "optimizer" not in job.strategy.shards:
            return size
        sharers = job.mesh.placement("context", "shard").ranks
        return size / (stage_gpus // job.expert_ranks if weights.expert else sharers)

    held = [0.0] * ranks
    for index, stage in enumerate(job.pipeline.stages or (job.workload,)):
        if job.habits.offload != "none":
            held[index % ranks] += sum(map(share, stage.weights.by_group))
        if job.habits.offloads_activations:
            in_flight = min(ranks - index % ranks, job.batch.accumulation)
            held[index % ranks] += in_flight * sum(saved_by_block(stage, job.device_batch).values())
    processes = 1 if job.one_process else job.machine.interconnect.host_gpus
    return round(sum(held[gpu // stage_gpus] for gpu in range(processes)))
