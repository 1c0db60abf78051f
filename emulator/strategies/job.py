"""What a strategy is given: a workload, a machine, and how the loop is written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from emulator.costs.constants import Group
from emulator.costs.loader import Loader
from emulator.costs.workload import Workload
from emulator.hardware.interconnect import Interconnect
from emulator.trace.schema import InputOn, Optimizer, Sync, ZeroGrad

Strategy = Literal["dp", "ddp", "fsdp", "zero1", "zero2"]
Sharding = Literal["full", "hybrid"]
Prefetch = Literal["none", "backward", "both"]


@dataclass(frozen=True)
class Machine:
    interconnect: Interconnect
    node_sizes: tuple[int, ...]
    gpus: int
    constants: Group
    """The `parallel` group."""
    host_factor: float = 1.0
    """This and the other factors multiply times. Baselines, calibrations and intervals set them."""
    device_factor: float = 1.0
    link_factor: float = 1.0
    """On traffic between GPUs."""
    jitter: float = 0.0
    """The standard deviation of compute time between GPUs and steps, as a share."""
    efficiency: float = 1.0
    """The share of the curves' speed that collectives reach in training."""
    overlap_slowdown: float = 0.0
    """The share of its rate that compute loses while a collective runs beside it."""

    @property
    def nodes(self) -> int:
        return len(self.node_sizes)

    def collective_seconds(self, op: str, size: float, ranks: int | None = None, span: str = "all") -> float:
        return (
            self.interconnect.collective_seconds(op, size, ranks, span) * self.link_factor / self.efficiency
        )


@dataclass(frozen=True)
class Options:
    """Scenario fields of the same names, resolved, and what what-ifs change beyond the trace."""

    strategy: Strategy
    batch: int
    """Samples per micro-batch in one process: all GPUs' under DataParallel, one GPU's otherwise."""
    optimizer: Optimizer = "sgd"
    input_on: InputOn = "host"
    sync: Sync = "step"
    zero_grad: ZeroGrad = "none"
    accumulation: int = 1
    loss_in_model: bool = False
    loader: Loader | None = None
    slow_gpu: float = 1.0
    overlap: bool = True
    bucket_mb: float | None = None
    bucket_view: bool = False
    find_unused: bool = False
    sync_batchnorm: bool = False
    backend: str = "nccl"
    sharding: Sharding = "full"
    prefetch: Prefetch = "backward"
    mixed_precision: bool = False
    first_step: bool = False
    """DDP's first step sends everything in one bucket."""
    passes: int = 1
    """Forward and backward passes over each micro-batch, each with its own gradient exchange."""
    compress_gradients: bool = False
    """Gradients cross the links in 16 bits."""
    bucket_boundaries: frozenset[str] = frozenset()
    """Layers after whose gradients a bucket closes."""
    shard_units: tuple[str, ...] | None = None
    """Layers that FSDP wraps; None for the model's repeated blocks."""


@dataclass(frozen=True)
class Job:
    workload: Workload
    machine: Machine
    options: Options

    def with_options(self, **changes: Any) -> Job:
        return Job(self.workload, self.machine, replace(self.options, **changes))

    def with_machine(self, **changes: Any) -> Job:
        return Job(self.workload, replace(self.machine, **changes), self.options)

    def slowed(self, host: float = 1.0, device: float = 1.0) -> Job:
        """The same job with host and device times multiplied."""
        machine = self.machine
        return self.with_machine(
            host_factor=machine.host_factor * host, device_factor=machine.device_factor * device
        )

    @property
    def one_process(self) -> bool:
        return self.options.strategy == "dp" or self.machine.gpus == 1

    @property
    def step_samples(self) -> int:
        """Samples per optimizer step, over all GPUs."""
        processes = 1 if self.one_process else self.machine.gpus
        return self.options.batch * self.options.accumulation * processes

    @property
    def device_batch(self) -> int:
        """The largest micro-batch that one GPU gets."""
        return -(-self.options.batch // self.machine.gpus) if self.one_process else self.options.batch


@dataclass(frozen=True)
class Memory:
    """One GPU's peak allocation: bytes by part, at the moment of the peak."""

    parts: dict[str, float] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return sum(self.parts.values())
