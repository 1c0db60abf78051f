"""Collectives across nodes: NCCL's ring, tree and in-switch reduction, and gloo's ring."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from emulator.hardware.calibration import Adjust, Curve, NetworkModel
from emulator.hardware.cost import Cost, completed, line, tabulate
from emulator.hardware.names import Network, bus_factor
from emulator.hardware.node import Node, distance, gloo_terms
from emulator.hardware.presets import LinkConstants, link_constants, preset
from emulator.hardware.topology import reduces_in_switch, ring_steps


class Group(NamedTuple):
    """The ranks of one collective. `sharers` such groups use each node's adapters at the same time."""

    ranks: int
    nodes: int
    largest: int
    smallest: int
    sharers: int = 1

    @classmethod
    def of(cls, curve: Curve) -> Group:
        return cls(curve.gpus, curve.nodes, -(-curve.gpus // curve.nodes), curve.gpus // curve.nodes)


class Cluster(NamedTuple):
    """Nodes on a network. `inside` gives the cost of (operation, ranks) within one node."""

    node: Node
    inside: Callable[[str, int], Cost]
    network: Network
    model: NetworkModel
    adjust: Adjust = Adjust()

    def node_rate(self, group: Group) -> float:
        """Payload bytes a second in and out of one node, for this group."""
        # A GPU drives one adapter, or several slow ones up to the rate of its own PCIe link.
        gpus = group.smallest * group.sharers
        rate = self.network.nics * self.network.rate * self.model.efficiency
        if not self.node.gloo:
            rate = min(rate, gpus * self.node.wiring.pcie_rate)
        if self.model.host_bandwidth:
            rate = 1 / (1 / rate + 1 / self.model.host_bandwidth)
        return rate * self.adjust.network_bandwidth / group.sharers


def network_model(kind: str, gloo: bool) -> NetworkModel:
    """gloo speaks TCP whatever the adapters could do."""
    model = preset("eth" if gloo else kind).network_model
    assert model is not None
    return model


def modelled_cost(cluster: Cluster, op: str, group: Group, constants: LinkConstants | None = None) -> Cost:
    """The cheapest algorithm at each size, which is how ncclTopoGetAlgoTime chooses."""
    constants = constants or link_constants()
    if cluster.node.gloo:
        return _gloo_cost(cluster, op, group)
    ranks, nodes, local = group.ranks, group.nodes, group.largest
    wire, hop = 1 / cluster.node_rate(group), cluster.model.hop_seconds * cluster.adjust.network_latency
    base, local_hop, local_wire = constants.base_seconds, 0.0, 0.0
    inside = line(0.0, 0.0)
    if local > 1:
        inside = cluster.inside(op, local)
        ring = cluster.inside("allgather" if reduces_in_switch(cluster.node.wiring, op, local) else op, local)
        local_hop = inside.latency / (ring_steps(op, local) + 4)
        local_wire = ring.slope / bus_factor("allgather" if ring != inside else op, local)
    passes = 2 if op == "allreduce" else 1
    ring_latency = base + passes * ((ranks - nodes) * local_hop + (nodes - 1) * hop)
    ring_slope = bus_factor(op, ranks) * max(wire, local_wire)
    tree_latency = base + 2 * ((local - 1) * local_hop + math.log2(nodes) * hop)
    # Between two nodes each byte crosses once each way; in a larger double tree, twice.
    across = min(nodes - 1, 2) * wire
    within = inside.slope if reduces_in_switch(cluster.node.wiring, op, local) else 2 * local_wire
    tree_slope = max(across, within) / constants.tree_share

    def seconds(size: float) -> float:
        # A ring's hops hide behind one another's data once the chunks are large. Its low-latency protocol
        # sends a flag with every word, which halves the rate.
        best = min(
            math.hypot(ring_latency * constants.ring_hop_factor, size * ring_slope),
            ring_latency + 2 * size * ring_slope,
        )
        if op == "allreduce":
            fill = constants.pipeline_fill * math.sqrt(tree_latency * size * tree_slope)
            best = min(best, tree_latency + fill + size * tree_slope)
        return max(best, inside.at(size))

    return tabulate(seconds)


def _gloo_cost(cluster: Cluster, op: str, group: Group) -> Cost:
    constants = link_constants()
    rate = min(cluster.node_rate(group), constants.gloo_bandwidth * cluster.adjust.network_bandwidth)
    hop = max(cluster.model.hop_seconds, constants.gloo_hop_seconds) * cluster.adjust.network_latency
    latency, slope = gloo_terms(op, group.ranks, hop, rate)
    inside = cluster.inside(op, group.largest) if group.largest > 1 else line(0.0, 0.0)
    return line(max(latency, inside.latency), max(slope + cluster.node.staging, inside.slope))


def measured_cost(
    cluster: Cluster, measured_on: Cluster, curves: Sequence[Curve], op: str, group: Group
) -> Cost:
    """The nearest measurement, times the ratio of the modelled costs."""

    def remoteness(curve: Curve) -> float:
        return distance(curve, op, group.ranks) + abs(math.log2(group.nodes / curve.nodes))

    curve = min(curves, key=remoteness)
    source = modelled_cost(measured_on, curve.op, Group.of(curve))
    target = modelled_cost(cluster, op, group)
    measured = completed(curve, source)
    return tabulate(lambda size: measured.at(size) * target.at(size) / source.at(size), measured.sizes)


def apparent_network(curves: Sequence[Curve]) -> Network:
    """A network that explains the curves, for carrying them to other node counts when nobody named it."""
    curve = max(curves, key=lambda each: (each.nodes, each.bytes[-1]))
    crossings = bus_factor(curve.op, curve.gpus)
    if curve.op == "allreduce" and curve.nodes == 2 and curve.backend == "nccl":
        crossings = 1 / link_constants().tree_share
    rate = crossings * curve.bytes[-1] / curve.seconds[-1]
    tcp = network_model("eth", gloo=True)
    if tcp.host_bandwidth and rate < 0.7 * tcp.host_bandwidth:
        return Network("eth", 1, 1 / (1 / rate - 1 / tcp.host_bandwidth) / tcp.efficiency)
    return Network("ib", 1, rate / network_model("ib", gloo=False).efficiency)
