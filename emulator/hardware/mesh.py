"""The device mesh: which ranks form each group, and the nodes that they sit in."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from emulator.hardware.calibration import Curve

Axis = Literal["tensor", "context", "shard", "replica", "pipeline"]
AXES: tuple[Axis, ...] = ("tensor", "context", "shard", "replica", "pipeline")
"""The fastest first, as in Megatron's parallel_state.py and torchtitan's parallel_dims.py."""
_TRIED = 32


class Placement(NamedTuple):
    """Where one group's ranks sit. `sharers` such groups use each node's adapters at the same time."""

    ranks: int
    nodes: int
    largest: int
    smallest: int
    """The most and the fewest of its ranks in any of its nodes."""
    sharers: int = 1
    scattered: bool = False
    """Whether its ranks in a node are other than neighbours, which bridges and a cube mesh join best."""

    @classmethod
    def in_one_node(cls, ranks: int, scattered: bool = False) -> Placement:
        return cls(ranks, 1, ranks, ranks, scattered=scattered)

    @classmethod
    def of(cls, curve: Curve) -> Placement:
        return cls(curve.gpus, curve.nodes, -(-curve.gpus // curve.nodes), curve.gpus // curve.nodes)


@dataclass(frozen=True)
class Nodes:
    """The GPUs in each node. Hashing takes the same time for any number of nodes."""

    sizes: tuple[int, ...]

    def __hash__(self) -> int:
        return hash((len(self.sizes), self.sizes[:1], self.sizes[-1:]))

    @property
    def everyone(self) -> Placement:
        return _everyone(self)

    def place(self, size: int, stride: int = 1) -> Placement:
        """Of the groups of `size` ranks that lie `stride` apart, the one in most nodes: the step waits for it."""
        return _place(self, size, stride)

    def pair(self, first: int, second: int, senders: int) -> Placement:
        """The worst placed of `senders` pairs that send at the same time: from `first` on, to `second` on."""
        return _pair(self, first, second, senders)


@lru_cache(maxsize=4096)
def _pair(nodes: Nodes, first: int, second: int, senders: int) -> Placement:
    one, other = np.searchsorted(
        np.cumsum(nodes.sizes), np.add.outer((first, second), np.arange(senders)), "right"
    )
    leaving = np.bincount(one[one != other], minlength=1).max()
    if leaving:
        return Placement(2, 2, 1, 1, int(leaving))
    start = sum(nodes.sizes[: one[0]])
    return Placement.in_one_node(2, scattered=(first - start) // 2 != (second - start) // 2)


@lru_cache(maxsize=256)
def _everyone(nodes: Nodes) -> Placement:
    return Placement(sum(nodes.sizes), len(nodes.sizes), max(nodes.sizes), min(nodes.sizes))


@lru_cache(maxsize=4096)
def _place(nodes: Nodes, size: int, stride: int) -> Placement:
    everyone = nodes.everyone
    if size == everyone.ranks:
        return everyone
    # Where a group starts in its node decides how it spreads, so the first few stand for all.
    blocks = np.arange(0, everyone.ranks - stride * (size - 1), size * stride)[:_TRIED]
    firsts = np.add.outer(blocks, np.arange(min(stride, everyone.largest, _TRIED))).reshape(-1, 1)
    homes = np.searchsorted(np.cumsum(nodes.sizes), firsts + stride * np.arange(size), side="right")
    counts = np.unique(homes[np.count_nonzero(np.diff(homes), axis=1).argmax()], return_counts=True)[1]
    most = int(counts.max())
    scattered = 1 < most < everyone.largest and (stride > 1 or most.bit_count() > 1)
    if len(counts) == 1:
        return Placement.in_one_node(size, scattered)
    return Placement(size, len(counts), most, int(counts.min()), min(stride, everyone.largest), scattered)


@dataclass(frozen=True)
class Mesh:
    """Degrees of parallelism. Their product is the number of GPUs."""

    nodes: Nodes
    tensor: int = 1
    context: int = 1
    shard: int = 1
    replica: int = 1
    pipeline: int = 1

    def stride(self, axis: Axis) -> int:
        """How far apart the ranks of one of its groups lie."""
        return math.prod(getattr(self, each) for each in AXES[: AXES.index(axis)])

    def placement(self, *axes: Axis) -> Placement:
        """Of a group over neighbouring axes, the fastest first."""
        return self.nodes.place(math.prod(getattr(self, each) for each in axes), self.stride(axes[0]))

    def between_stages(self, source: int, target: int) -> Placement:
        """Of a send from one pipeline rank to another."""
        stride = self.stride("pipeline")
        return self.nodes.pair(source * stride, target * stride, stride)
