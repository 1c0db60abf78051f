"""A machine as training meets it: its links, and how fast its host and its GPUs are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from emulator.hardware.interconnect import Interconnect
from emulator.hardware.mesh import Nodes, Placement
from emulator.hardware.recorded import Recorded


class BesideTraining(NamedTuple):
    """How one link behaves while the GPUs also compute. It holds for a preset and a measured curve alike."""

    efficiency: float = 1.0
    """The share of the curve's speed that a collective reaches."""
    slowdown: float = 0.0
    """The share of its rate that compute loses while a collective runs."""

    def with_odds(self, factor: float) -> BesideTraining:
        """Multiplies the odds of the slowdown, which keeps it below 1."""
        odds = factor * self.slowdown / (1 - self.slowdown)
        return self._replace(slowdown=odds / (1 + odds))


UNHINDERED = BesideTraining()


class Traffic(NamedTuple):
    """One collective, when nothing else uses its links."""

    seconds: float
    resource: str
    """This is `link` or `network`, whichever sets its pace."""
    link_load: float
    network_load: float
    """The shares of its time for which it keeps the node's link and the adapters busy."""
    slowdown: float
    uplink_load: float = 0.0
    """The share of its time for which it keeps the leaf switch's uplinks busy."""


class Machine(Struct, frozen=True):
    interconnect: Interconnect
    nodes: Nodes
    constants: Mapping[str, float]
    """These are the `parallel` group."""
    host_factor: float = 1.0
    """This and the other factors multiply times. Baselines, calibrations and intervals set them."""
    device_factor: float = 1.0
    link_factor: float = 1.0
    """This is for traffic between the GPUs of a node."""
    network_factor: float = 1.0
    upload_factor: float = 1.0
    """This is for copies from the host."""
    jitter: float = 0.0
    """The standard deviation of compute time between GPUs and steps, as a share."""
    slow_gpu: float = 1.0
    """This multiplies the time of one GPU among several."""
    link: BesideTraining = UNHINDERED
    network: BesideTraining = UNHINDERED
    recorded: Recorded = Recorded()

    @property
    def gpus(self) -> int:
        return self.nodes.everyone.ranks

    @property
    def node_count(self) -> int:
        return len(self.nodes.sizes)

    @property
    def hosts(self) -> int:
        return self.interconnect.hosts

    @property
    def node_gpus(self) -> int:
        """Counts the GPUs of the fullest node."""
        return self.nodes.everyone.largest

    @property
    def host_optimizer_bandwidth(self) -> float:
        """This is a whole node's. Hosts with more GPUs have more CPUs, though not in proportion."""
        bandwidth = self.constants["host_optimizer_bandwidth"]
        return bandwidth * self.node_gpus / math.sqrt(self.interconnect.host_gpus)

    def idle_seconds(self, op: str, size: float, group: Placement) -> float:
        """Times a collective that has the GPUs to itself, as DataParallel's do and a sweep's did."""
        return self.interconnect.cost(op, group, self.link_factor, self.network_factor).at(size)

    def traffic(self, op: str, size: float, group: Placement) -> Traffic:
        """Times a collective beside training. Each link that it crosses brings its own efficiency and slowdown."""
        cost, link, network = self.interconnect.cost, self.link, self.network
        factors = self.link_factor / link.efficiency, self.network_factor / network.efficiency
        seconds = cost(op, group, *factors).at(size)
        if group.nodes == 1:
            return Traffic(seconds, "link", 1.0, 0.0, link.slowdown)
        own_part = size * group.largest / group.ranks if op == "all-to-all" else size
        local = Placement.in_one_node(group.largest, group.scattered)
        inside = min(cost(op, local, *factors).at(own_part) / seconds, 1.0)
        unhindered = group._replace(ring_uplinks=0.0, direct_uplinks=0.0)
        across = min(cost(op, unhindered, factors[0] * 1e-6, factors[1]).at(size) / seconds, 1.0)
        uplinks = min(across * group.uplink_demand(op), 1.0)
        # The bytes that cross the node's own link cost compute as much as they would without a network.
        slowdown = max(network.slowdown * across, link.slowdown * inside)
        resource = "link" if inside > max(across, uplinks) else "network"
        return Traffic(seconds, resource, inside, across, slowdown, uplinks)
