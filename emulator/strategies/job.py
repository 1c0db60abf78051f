"""The typed plan that a scenario resolves into. The simulator reads nothing else."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar

from msgspec import Struct, structs

from emulator.costs.loader import Loader
from emulator.costs.split import Beside
from emulator.costs.weights import StoredAs
from emulator.costs.workload import Workload
from emulator.hardware.machine import Machine
from emulator.hardware.mesh import Mesh
from emulator.strategies.schedules import Action, Schedule, actions, places_of
from emulator.trace.schema import Dtype, InputOn, Optimizer, Sync, ZeroGrad

S = TypeVar("S", bound="Strategy")
SendWait = Literal["overlapped", "blocking", "synchronized"]
Offload = Literal["none", "optimizer", "all"]


class Batch(Struct, frozen=True):
    size: int
    """Samples per micro-batch in one process: all GPUs' under DataParallel, one replica's otherwise."""
    accumulation: int = 1
    passes: int = 1
    """Forward and backward passes over each micro-batch, each with its own gradient exchange."""


class Habits(Struct, frozen=True):
    """How the training loop is written: the scenario's fields of the same names."""

    optimizer: Optimizer = "sgd"
    input_on: InputOn = "host"
    sync: Sync = "step"
    zero_grad: ZeroGrad = "none"
    loader: Loader | None = None
    offload: Offload = "none"
    offloads_activations: bool = False
    clips: bool = False
    """Whether it clips the gradients' norm, as the trainers of language models do."""
    cudnn_benchmark: bool = False
    """Whether cuDNN times its kernels to plan a convolution."""
    checks_loss: bool = False
    """Whether the host looks at every micro-batch's loss, as Hugging Face's Trainer does for NaNs."""
    holds_gathers: bool = False
    """Whether the allocator cannot reuse a gathered activation's memory until the GPU has caught up."""

    @property
    def offloads(self) -> bool:
        return self.offload != "none" or self.offloads_activations


class LoopPrecision(Struct, frozen=True):
    """The trace's tensors have their own types. These are what the loop keeps and sends beside them."""

    compute: Dtype = "fp32"
    weights: StoredAs = "own"
    """As they are kept between steps. FSDP's mixed precision keeps fp32, and casts them as it gathers."""
    reduction: StoredAs = "own"
    """Gradients, as they cross the links."""
    optimizer: StoredAs = "own"
    scaler: bool = False
    """Whether a GradScaler unscales the gradients and checks them."""


class Strategy(Struct, frozen=True):
    """How replicas are joined; this one is the bare model. A subclass's fields are its options.

    Those that have the name of a scenario field take that field's value.
    """

    name: ClassVar[str] = ""
    label: ClassVar[str] = ""
    phases: ClassVar[tuple[str, ...]] = ("load", "forward", "loss", "backward", "optimizer")
    collectives: ClassVar[tuple[str, ...]] = ()
    one_process: ClassVar[bool] = False
    """Whether one process drives all the GPUs, which must then be in one node."""
    python_heavy: ClassVar[bool] = False
    """Whether its own Python is a large part of the step, which a baseline on one GPU cannot show."""
    by_block: ClassVar[bool] = False
    """Whether it has hooks on every block that do the same for all, so that a few blocks show their period."""
    by_bucket: ClassVar[bool] = False
    """Whether it may send many buckets, of which those that repeat can be played as one."""
    runs_alone: ClassVar[bool] = False
    """Whether it also runs on one GPU. Otherwise the bare model does, as a baseline measures it."""
    shards: ClassVar[tuple[str, ...]] = ()
    """What it splits over the GPUs, of `optimizer`, `gradients` and `weights`."""

    @classmethod
    def options(cls) -> dict[str, Any]:
        """Gives each option with its default."""
        return structs.asdict(cls())

    @property
    def reduces_each_batch(self) -> bool:
        """Tells whether every micro-batch sends all that the step's last one does."""
        return False

    @property
    def is_hybrid(self) -> bool:
        return getattr(self, "sharding", None) == "hybrid"

    def with_options(self: S, **changes: Any) -> S:
        """Options that it lacks are passed over."""
        own = {name: changes[name] for name in changes.keys() & self.__struct_fields__}
        return structs.replace(self, **own)

    def shard_ranks(self, replicas: int, in_node: int) -> int:
        """Tells how many of the replicas share one copy of what it shards, if a node holds `in_node` of them."""
        return (in_node if self.is_hybrid else replicas) if self.shards else 1

    def cautions(self, job: Job) -> Iterator[str]:
        """Yields warnings about a job on several GPUs."""
        yield from ()


class AsRecorded(Strategy, frozen=True):
    """The ranks are joined by the collectives that their trace holds."""

    label = "ranks joined as recorded"


class Degrees(Struct, frozen=True):
    """The ranks that each layer is split over. The workload is one rank's share."""

    tensor: int = 1
    context: int = 1
    expert: int = 1


class Experts(Struct, frozen=True):
    """How tokens reach the experts of other ranks."""

    tensor: int = 1
    """The neighbouring ranks that each expert is divided among."""
    per_copy: int = 1
    """The most experts that one copy of a token serves, if they share a node or a rank."""
    groups: tuple[int, int] = (1, 1)
    """The groups of experts that a token may use, and how many there are."""
    beside: Beside = ""


class Pipeline(Struct, frozen=True):
    stages: tuple[Workload, ...] = ()
    """In the model's order. Empty without a pipeline."""
    ranks: int = 1
    schedule: Schedule = "1f1b"
    send_wait: SendWait = "blocking"
    """What waits for a send: nothing, the stream, or the host too."""
    tied_bytes: float = 0.0
    """The gradient of an embedding that the first and the last stage both hold."""
    scatters: bool = False
    """Whether each tensor rank sends only its slice, which the next stage gathers."""

    def places(self, rank: int) -> tuple[int, ...]:
        """Gives the places in the model of the stages that a rank holds."""
        return places_of(self.schedule, rank, self.ranks, len(self.stages) // self.ranks)


@dataclass(frozen=True)
class Job:
    workload: Workload
    """In a pipeline, the first stage."""
    machine: Machine
    strategy: Strategy
    batch: Batch
    habits: Habits
    precision: LoopPrecision
    degrees: Degrees = field(default_factory=Degrees)
    pipeline: Pipeline = field(default_factory=Pipeline)
    experts: Experts = field(default_factory=Experts)

    def with_batch(self, **changes: Any) -> Job:
        return replace(self, batch=structs.replace(self.batch, **changes))

    def with_habits(self, **changes: Any) -> Job:
        return replace(self, habits=structs.replace(self.habits, **changes))

    def with_precision(self, **changes: Any) -> Job:
        return replace(self, precision=structs.replace(self.precision, **changes))

    def with_strategy(self, **changes: Any) -> Job:
        return replace(self, strategy=self.strategy.with_options(**changes))

    def with_machine(self, **changes: Any) -> Job:
        return replace(self, machine=structs.replace(self.machine, **changes))

    def with_recorded(self, **changes: Any) -> Job:
        return self.with_machine(recorded=structs.replace(self.machine.recorded, **changes))

    def slowed(self, host: float = 1.0, device: float = 1.0, links: float = 1.0) -> Job:
        """Multiplies its times. `links` is on the link inside a node and on the network alike."""
        machine = self.machine
        return self.with_machine(
            host_factor=machine.host_factor * host,
            device_factor=machine.device_factor * device,
            link_factor=machine.link_factor * links,
            network_factor=machine.network_factor * links,
        )

    def actions(self, rank: int = 0) -> tuple[Action, ...]:
        """Gives what a pipeline's rank, or the one that stands for all without a pipeline, does in a step."""
        pipeline, batch = self.pipeline, self.batch
        stages = len(pipeline.stages) // pipeline.ranks or 1
        return actions(pipeline.schedule, rank, pipeline.ranks, stages, batch.accumulation, batch.passes)

    @cached_property
    def mesh(self) -> Mesh:
        nodes, tensor, context = self.machine.nodes, self.degrees.tensor, self.degrees.context
        replicas = self.replicas
        in_node = max(1, nodes.everyone.smallest // (tensor * context))
        shard = self.strategy.shard_ranks(replicas, math.gcd(in_node, replicas))
        return Mesh(nodes, tensor, context, shard, replicas // shard, self.pipeline.ranks)

    @property
    def replicas(self) -> int:
        return self.machine.gpus // (self.degrees.tensor * self.degrees.context * self.pipeline.ranks)

    @property
    def expert_ranks(self) -> int:
        """Counts the ranks that hold one copy of the experts between them."""
        return self.degrees.expert * self.experts.tensor

    @property
    def phases(self) -> tuple[str, ...]:
        """Lists them in the order in which a step meets them."""
        own, degrees = self.strategy.phases, structs.asdict(self.degrees)
        split = [f"{axis}-parallel" for axis, ranks in degrees.items() if ranks > 1]
        split = [] if self.workload.trace.shares_model else split  # its collectives are in its passes
        split += ["send", "bubble"] * (self.pipeline.ranks > 1)
        after = own.index("backward") + 1
        return (*own[:after], *split, *own[after:], *["offload"] * self.habits.offloads)

    @property
    def one_process(self) -> bool:
        return self.strategy.one_process or self.machine.gpus == 1

    @property
    def loaders(self) -> int:
        """Counts the processes that each get a batch of their own."""
        return 1 if self.one_process else self.replicas

    @property
    def step_samples(self) -> int:
        """Counts the samples of an optimizer step, over all GPUs."""
        return self.batch.size * self.batch.accumulation * self.loaders

    @property
    def device_batch(self) -> int:
        """Gives the largest micro-batch that one GPU gets."""
        return -(-self.batch.size // self.machine.gpus) if self.one_process else self.batch.size
