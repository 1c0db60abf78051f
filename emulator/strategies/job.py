"""What a strategy is given: a workload, a machine, and how the loop is written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from emulator.costs.loader import Loader
from emulator.costs.workload import Workload
from emulator.hardware.machine import Machine
from emulator.trace.schema import InputOn, Optimizer, Sync, ZeroGrad

Strategy = Literal["dp", "ddp", "fsdp", "zero1", "zero2"]
Sharding = Literal["full", "hybrid"]
Prefetch = Literal["none", "backward", "both"]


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
    replans: bool = False
    """Whether cuDNN's plans are cached per thread, so that DataParallel's new threads make them again."""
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

    def slowed(self, host: float = 1.0, device: float = 1.0, links: float = 1.0) -> Job:
        """The same job with times multiplied. `links` is on the link inside a node and on the network alike."""
        machine = self.machine
        return self.with_machine(
            host_factor=machine.host_factor * host,
            device_factor=machine.device_factor * device,
            link_factor=machine.link_factor * links,
            network_factor=machine.network_factor * links,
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
