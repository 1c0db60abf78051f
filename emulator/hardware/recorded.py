"""What a recording shows of its machine and its loop, beyond the model's own operators."""

from __future__ import annotations

from msgspec import Struct

PEERS, WRAPPER = "slower ranks", "wrapper"
"""The phases of a recording's waits for its peers, and of its strategy's work beyond the simulated."""


class Reference(Struct, frozen=True):
    """A collective, and what it costs on the recorded machine."""

    op: str
    bytes: float
    seconds: float


class RecordedMemory(Struct, frozen=True):
    """How the recorded peak differs from what the trace's tensors add up to."""

    fixed_bytes: float = 0.0
    sample_bytes: float = 0.0
    activation_factor: float = 1.0
    other_factor: float = 1.0


class Recorded(Struct, frozen=True):
    pauses: tuple[tuple[str, float], ...] = ()
    """Seconds per micro-batch that no operator accounts for, by the name of their phase."""
    peer_seconds: float = 0.0
    """How much later the slowest rank came, per micro-batch."""
    traffic: tuple[tuple[str, float], ...] = ()
    """A factor on the time of the strategy's collectives, for each phase."""
    reference: Reference | None = None
    """The collectives that are part of the trace change as this one does."""
    memory: RecordedMemory | None = None
