"""One GPU's memory, as a ledger of what the program allocates and frees.

PyTorch's allocator acts when an operator is launched, not when it runs, so the order is the host's.
"""

from __future__ import annotations

from functools import lru_cache

from msgspec import Struct, field

from emulator.costs.lifetimes import footprint_of
from emulator.costs.segments import Segment
from emulator.costs.workload import Workload

PARTS = ("weights", "buckets", "gradients", "optimizer", "activations")


class Memory(Struct, frozen=True):
    """One GPU's peak allocation: bytes by part, at the moment of the peak."""

    parts: dict[str, float] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return sum(self.parts.values())


class MicroBatch(Struct, eq=False):
    """The tensors of one forward and backward pass, and how many bytes of them are in the ledger."""

    workload: Workload
    size: int
    hands_on: bool
    """Whether each new gradient is freed once it has been added to one that is already there."""
    activations: float = 0.0
    gradients: float = 0.0


class Ledger:
    """Keeps nothing, for a simulation that is only asked for its time."""

    @property
    def peak(self) -> Memory:
        return Memory()

    def allocate(self, part: str, size: float) -> None:
        pass

    def free(self, part: str, size: float) -> None:
        self.allocate(part, -size)

    def borrow(self, part: str, size: float) -> None:
        """Allocates scratch space for one operator."""
        self.allocate(part, size)
        self.free(part, size)

    def follow(self, tensors: MicroBatch, segment: Segment) -> None:
        """Allocates and frees what the segment's primitives do."""

    def lap(self, tensors: MicroBatch, skipped: int) -> None:
        """A block has run. So many that follow are left out, and each would have changed as much as it did."""

    def close(self, tensors: MicroBatch) -> None:
        """Frees its batch and its outputs. Gradients that were not handed on stay."""
        self.free("activations", tensors.activations)


@lru_cache(maxsize=8192)
def _levels(workload: Workload, size: int, hands_on: bool, segment: Segment) -> list[list[float]]:
    """Gives the bytes of activations and of new gradients at the segment's fullest, and after it."""
    footprint, first, last = footprint_of(workload, size, hands_on), segment.first_row, segment.last_row
    fullest = first + int(footprint.total[first : last + 1].argmax())
    return [footprint.during[fullest].tolist(), footprint.after[last].tolist()]


class Account(Ledger):
    def __init__(self) -> None:
        self.held = dict.fromkeys(PARTS, 0.0)
        self.total = self.most = 0.0
        self._at_most: dict[str, float] = {}
        self._at_lap = self.held, 0.0, 0.0

    def allocate(self, part: str, size: float) -> None:
        self.held[part] = self.held.get(part, 0.0) + size
        self.total += size
        if self.total > self.most:
            self.most, self._at_most = self.total, self.held.copy()

    @property
    def peak(self) -> Memory:
        return Memory({part: max(size, 0.0) for part, size in self._at_most.items()})

    def follow(self, tensors: MicroBatch, segment: Segment) -> None:
        for activations, gradients in _levels(tensors.workload, tensors.size, tensors.hands_on, segment):
            self.held["gradients"] += gradients - tensors.gradients
            self.total += gradients - tensors.gradients
            self.allocate("activations", activations - tensors.activations)
            tensors.activations, tensors.gradients = activations, gradients

    def lap(self, tensors: MicroBatch, skipped: int) -> None:
        if skipped:
            held, activations, gradients = self._at_lap
            self.held = {part: size + skipped * (size - held[part]) for part, size in self.held.items()}
            self.total = sum(self.held.values())
            tensors.activations += skipped * (tensors.activations - activations)
            tensors.gradients += skipped * (tensors.gradients - gradients)
        self._at_lap = self.held.copy(), tensors.activations, tensors.gradients
