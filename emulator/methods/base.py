"""A method watches the events of a training loop, and changes the state when one matches."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from emulator.trace.layers import matching_layers
from emulator.trace.paths import inside
from emulator.trace.schema import Trace
from emulator.transforms.editor import with_time_scale
from emulator.transforms.freeze import with_frozen


class Event(Enum):
    """The events are listed in the order in which they happen."""

    FIT_START = "fit_start"
    EPOCH_START = "epoch_start"
    AFTER_LOADER = "after_loader"
    BEFORE_FORWARD = "before_forward"
    AFTER_FORWARD = "after_forward"
    BEFORE_LOSS = "before_loss"
    AFTER_LOSS = "after_loss"
    BEFORE_BACKWARD = "before_backward"
    AFTER_BACKWARD = "after_backward"
    BATCH_END = "batch_end"


@dataclass(kw_only=True, slots=True)
class Wrapping:
    """What goes around the model's layers: checkpoints, DDP and FSDP. Equal ones give the strategy the same options."""

    shards: tuple[str, ...] = field(default=(), compare=False)
    """To read: what the strategy splits over the GPUs."""
    blocks: tuple[str, ...] = field(default=(), compare=False)
    """To read: the model's repeated blocks."""
    recomputed: frozenset[str] = field(default=frozenset(), compare=False)
    """Applied to the trace after the last event, so that what other methods add to these layers is recomputed too."""
    bucket_mb: float | None = None
    bucket_boundaries: frozenset[str] = frozenset()
    shard_units: tuple[str, ...] | None = None


@dataclass(kw_only=True, slots=True)
class State:
    """One step of one epoch. Each epoch starts again from the unchanged workload and sees every event."""

    trace: Trace
    """The workload, in the scenario's precision and layout. Assign a changed copy."""
    epoch: int = 0
    """Counted from 0."""
    progress: float = 0.0
    """The share of training that is done when this epoch starts."""
    strategy: str = "dp"
    gpus: int = 1
    input_ratio: float = 1.0
    """Pixels or tokens per sample, relative to `trace.input`."""
    loader_seconds: float = 0.0
    """A loader worker's extra time per sample."""
    passes: int = 1
    """Forward and backward passes over each micro-batch."""
    compress_gradients: bool = False
    """Gradients cross the links in 16 bits."""
    warnings: list[str] = field(default_factory=list)
    wrapping: Wrapping = field(default_factory=Wrapping)
    """For the built-in methods and schedules. It is not part of the public API."""

    def freeze(self, layers: str) -> None:
        """Does what `requires_grad_(False)` does to the layers that a name or glob matches."""
        paths = frozenset(matching_layers(self.trace, layers, root=True))
        names = frozenset(weight.name for weight in self.trace.parameters if inside(weight.name, paths))
        self.trace = with_frozen(self.trace, names)

    def recompute(self, layers: str) -> None:
        """Puts `torch.utils.checkpoint` around each of the layers that a name or glob matches."""
        self.wrapping.recomputed |= frozenset(matching_layers(self.trace, layers))

    def scale_time(self, layers: str, factor: float) -> None:
        """Multiplies the device time of the layers that a name or glob matches, forward and backward."""
        paths = frozenset(matching_layers(self.trace, layers, root=True))
        self.trace = with_time_scale(self.trace, paths, factor)


class Method:
    """Subclass this. A method is asked about epochs in any order, so it must keep no state of its own."""

    def match(self, event: Event, state: State) -> bool:
        raise NotImplementedError

    def apply(self, event: Event, state: State) -> None:
        raise NotImplementedError
