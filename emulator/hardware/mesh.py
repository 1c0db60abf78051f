"""The device mesh: which ranks form each group, and the nodes that they sit in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from emulator.hardware.calibration import Curve

Axis = Literal["tensor", "context", "shard", "replica", "pipeline"]
AXES: tuple[Axis, ...] = ("tensor", "context", "shard", "replica", "pipeline")
"""The fastest first, as in Megatron's parallel_state.py and torchtitan's parallel_dims.py."""
_TRIED = 32
_Ranks = np.ndarray[Any, Any]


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
    ring_uplinks: float = 0.0
    direct_uplinks: float = 0.0
    """The load on the busiest leaf switch's uplinks if the adapters ran at full rate, in a ring and in all-to-all."""

    def uplink_demand(self, op: str) -> float:
        return self.direct_uplinks if op == "all-to-all" else self.ring_uplinks

    @classmethod
    def in_one_node(cls, ranks: int, scattered: bool = False) -> Placement:
        return cls(ranks, 1, ranks, ranks, scattered=scattered)

    @classmethod
    def across(cls, node_sizes: Sequence[int]) -> Placement:
        return cls(sum(node_sizes), len(node_sizes), max(node_sizes), min(node_sizes))

    @classmethod
    def of(cls, curve: Curve) -> Placement:
        return cls(curve.gpus, curve.nodes, -(-curve.gpus // curve.nodes), curve.gpus // curve.nodes)


class Nodes(Struct, frozen=True, dict=True):
    """The GPUs in each node. Hashing takes the same time for any number of nodes."""

    sizes: tuple[int, ...]
    per_switch: int = 1
    oversubscription: float = 1.0
    """A leaf switch's uplinks carry the rate of `per_switch` nodes, divided by this."""

    def __hash__(self) -> int:
        return hash((len(self.sizes), self.sizes[:1], self.sizes[-1:]))

    @property
    def has_narrow_uplinks(self) -> bool:
        return self.oversubscription > 1 and len(self.sizes) > self.per_switch

    @property
    def fabric(self) -> str:
        """These words follow the network's description."""
        where = f"above each {self.per_switch:,} nodes" if self.per_switch > 1 else "between all nodes"
        return f", oversubscribed {self.oversubscription:g}:1 {where}" * self.has_narrow_uplinks

    @cached_property
    def everyone(self) -> Placement:
        return _with_uplinks(self, Placement.across(self.sizes), 1)

    @lru_cache(maxsize=4096)  # noqa: B019
    def place(self, size: int, stride: int = 1) -> Placement:
        """Of the groups of `size` ranks that lie `stride` apart, the step waits for the one in most nodes."""
        everyone = self.everyone
        if size == everyone.ranks:
            return everyone
        # Where a group starts in its node decides how it spreads, so the first few stand for all.
        blocks = np.arange(0, everyone.ranks - stride * (size - 1), size * stride)[:_TRIED]
        firsts = np.add.outer(blocks, np.arange(min(stride, everyone.largest, _TRIED))).reshape(-1, 1)
        homes = self._homes(firsts + stride * np.arange(size))
        counts = np.unique(homes[np.count_nonzero(np.diff(homes), axis=1).argmax()], return_counts=True)[1]
        group = Placement.across(counts.tolist())
        scattered = 1 < group.largest < everyone.largest and (stride > 1 or group.largest.bit_count() > 1)
        if group.nodes == 1:
            return Placement.in_one_node(size, scattered)
        group = group._replace(sharers=min(stride, everyone.largest), scattered=scattered)
        return _with_uplinks(self, group, stride)

    @lru_cache(maxsize=4096)  # noqa: B019
    def pair(self, first: int, second: int, senders: int) -> Placement:
        """Gives the worst placed of `senders` pairs that send at the same time: from `first` on, to `second` on."""
        one, other = self._homes(np.add.outer((first, second), np.arange(senders)))
        if leaving := np.bincount(one[one != other], minlength=1).max():
            crossing = one // self.per_switch != other // self.per_switch
            demand = _uplink_demand(self, one, one != other, crossing) if self.has_narrow_uplinks else 0.0
            return Placement(2, 2, 1, 1, int(leaving), ring_uplinks=demand)
        start = sum(self.sizes[: one[0]])
        return Placement.in_one_node(2, scattered=(first - start) // 2 != (second - start) // 2)

    def _homes(self, ranks: _Ranks) -> _Ranks:
        return np.searchsorted(np.cumsum(self.sizes), ranks, side="right")


def _uplink_demand(nodes: Nodes, homes: _Ranks, off_node: _Ranks, off_switch: _Ranks) -> float:
    """The arrays give each sender's node, and how much it sends beyond that node and beyond its switch."""
    busiest_node = np.bincount(homes.ravel(), off_node.ravel()).max()
    busiest_switch = np.bincount(homes.ravel() // nodes.per_switch, off_switch.ravel()).max()
    return float(nodes.oversubscription * busiest_switch / (nodes.per_switch * max(busiest_node, 1)))


def _strangers(places: _Ranks) -> _Ranks:
    """Counts, for each rank, the ranks of its row that are in another place."""
    keys = places + (places.max() + 1) * np.arange(len(places))[:, None]
    _, place_of_rank, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(places.shape[1] - counts[place_of_rank].reshape(places.shape))


def _with_uplinks(nodes: Nodes, group: Placement, stride: int) -> Placement:
    """All groups of one kind communicate at the same time, so a switch carries the traffic of them all."""
    if not nodes.has_narrow_uplinks:
        return group
    homes: _Ranks = np.repeat(np.arange(len(nodes.sizes)), nodes.sizes)
    homes = np.resize(homes, max(len(homes) // (group.ranks * stride), 1) * group.ranks * stride)
    homes = homes.reshape(-1, group.ranks, stride).swapaxes(1, 2).reshape(-1, group.ranks)
    switches = homes // nodes.per_switch
    hops = homes != np.roll(homes, -1, axis=1), switches != np.roll(switches, -1, axis=1)
    return group._replace(
        ring_uplinks=_uplink_demand(nodes, homes, *hops),
        direct_uplinks=_uplink_demand(nodes, homes, _strangers(homes), _strangers(switches)),
    )


class Mesh(Struct, frozen=True):
    """Degrees of parallelism. Their product is the number of GPUs."""

    nodes: Nodes
    tensor: int = 1
    context: int = 1
    shard: int = 1
    replica: int = 1
    pipeline: int = 1

    def stride(self, axis: Axis) -> int:
        """Says how far apart the ranks of one of its groups lie."""
        return math.prod(getattr(self, faster) for faster in AXES[: AXES.index(axis)])

    def placement(self, *axes: Axis) -> Placement:
        """Places a group over neighbouring axes, which are given fastest first."""
        return self.nodes.place(math.prod(getattr(self, axis) for axis in axes), self.stride(axes[0]))

    def between_stages(self, source: int, target: int) -> Placement:
        """Places a send from one pipeline rank to another."""
        stride = self.stride("pipeline")
        return self.nodes.pair(source * stride, target * stride, stride)
