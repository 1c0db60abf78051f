"""What a measuring process is told, and what it reports: a line of JSON for each reading, as it is taken."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from emulator.calibrate.findings import Access
from emulator.hardware.calibration import Backend, Card, Operation, Sample

Stage = Literal["inventory", "local", "ranks"]
RECORDED_TRACE, CAPTURED_TRACE = "recorded.json.gz", "captured.json.gz"
"""The self-check's model, in the order's folder."""


class Effort(Struct, frozen=True):
    sizes: tuple[int, ...]
    sample_seconds: float
    """The time to spend on one size, as far as `rounds` allows."""
    rounds: tuple[int, int]
    """The fewest and the most timings of one size."""
    longest_seconds: float
    """A sweep ends before the size at which one call would take longer."""
    steps: int
    """Timed training steps in the self-check."""


FULL = Effort(tuple(2**power for power in range(10, 29)), 0.12, (5, 20), 1.5, 30)
QUICK = Effort(tuple(2**power for power in range(10, 27, 2)), 0.04, (3, 9), 1.5, 10)


class Order(Struct, frozen=True):
    stage: Stage
    effort: Effort
    folder: str
    timeout_seconds: float
    gpus: int = 0
    """How many of this node's GPUs to use; 0 for the CPU."""
    rendezvous: str = ""
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0


class _Reading(Struct, frozen=True, tag=True):
    pass


class Alive(_Reading, frozen=True):
    """`done` is the share of the stage that is behind this process, if it knows."""

    done: float | None = None


class Note(_Reading, frozen=True):
    text: str
    failed: bool = False
    """Whether something that should have been measured is missing."""
    final: bool = False
    """Whether every later stage would fail in the same way."""


class Inventory(_Reading, frozen=True):
    """Of the visible GPUs, in CUDA's order."""

    names: tuple[str, ...]
    cpu_cores: int
    versions: dict[str, str]
    paths: tuple[str, ...] = ()
    peer_access: Access = ()
    utilization: tuple[float, ...] = ()
    slots: tuple[tuple[int, int], ...] = ()
    """Each GPU's PCIe generation and lanes."""
    card: Card | None = None
    """The first GPU."""


class Point(_Reading, frozen=True):
    op: Operation
    gpus: int
    nodes: int
    backend: Backend
    source: str
    sample: Sample


class Pair(_Reading, frozen=True):
    source: int
    target: int
    latency: float
    bandwidth: float


class Figure(_Reading, frozen=True):
    """A field of the calibration's `host` or `device`."""

    name: str
    value: float
    key: str | None = None
    """The precision or the kernel, for a field that has a value for each."""


class Trained(_Reading, frozen=True):
    strategy: Literal["dp", "ddp"]
    node_sizes: tuple[int, ...]
    step_seconds: float
    backend: Backend = "nccl"


Reading = Alive | Note | Inventory | Point | Pair | Figure | Trained
Report = Callable[[Reading], None]


def gist(message: str) -> str:
    """Both ends of a long message, without its C++ stack: CUDA puts the cause first, and NCCL last."""
    lines = (
        line for line in message.splitlines() if not line.startswith(("frame #", "Exception raised from"))
    )
    text = " ".join(" ".join(lines).split())
    text = text if len(text) <= 600 else f"{text[:200]} … {text[-400:]}"
    if "/dev/shm" in message:
        text += " If /dev/shm is full, enlarge it: in Docker, with --shm-size=1g."
    return text


def failure(what: str, error: Exception) -> Note:
    cause = f"{type(error).__name__}: {gist(str(error))}"
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        cause = "out of memory. Stop other jobs on this machine, and measure again."
    return Note(f"{what}: {cause}", failed=True)


def doublings(most: int) -> list[int]:
    """2, 4, 8, ... and `most` itself."""
    return sorted({min(2**power, most) for power in range(1, most.bit_length() + 1)} - {1})
