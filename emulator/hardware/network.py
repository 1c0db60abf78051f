"""Collectives across nodes: NCCL's ring, tree and in-switch reduction, and gloo's ring."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from emulator.hardware.calibration import Adjust, Curve, NetworkModel
from emulator.hardware.cost import Cost, completed, line, tabulate
from emulator.hardware.mesh import Placement
from emulator.hardware.names import Network, bus_factor
from emulator.hardware.node import Node, distance, gloo_terms
from emulator.hardware.presets import link_constants, preset
from emulator.hardware.topology import reduces_in_switch, ring_steps


class Cluster(NamedTuple):
    """Nodes on a network. `inside` gives the cost of (operation, ranks) within one node."""

    node: Node
    inside: Callable[[str, int], Cost]
    network: Network
    model: NetworkModel
    adjust: Adjust = Adjust()
    port_rate: float = 0.0
    """A GPU's rate to its adapter, where that is above its rate to the host."""

    def node_rate(self, op: str, group: Placement) -> float:
        """Gives the payload bytes a second in and out of one node, for this group."""
        # A GPU drives one adapter, or several slow ones up to the rate of its own PCIe link.
        gpus = group.smallest * group.sharers
        rate = self.network.node_rate * self.model.efficiency / max(1.0, group.uplink_demand(op))
        if not self.node.gloo:
            rate = min(rate, gpus * max(self.node.wiring.pcie_rate, self.port_rate * self.model.efficiency))
        if self.model.host_bandwidth:
            rate = 1 / (1 / rate + 1 / self.model.host_bandwidth)
        return rate * self.adjust.network_bandwidth / group.sharers


def network_model(kind: str, gloo: bool) -> NetworkModel:
    """gloo speaks TCP whatever the adapters could do."""
    model = preset("eth" if gloo else kind).network_model
    assert model is not None
    return model


def modelled_cost(cluster: Cluster, op: str, group: Placement) -> Cost:
    """Takes the cheapest algorithm at each size, which is how ncclTopoGetAlgoTime chooses."""
    if cluster.node.gloo:
        return _gloo_cost(cluster, op, group)
    if op in ("all-to-all", "send"):
        return _direct_cost(cluster, op, group)
    ranks, nodes, local = group.ranks, group.nodes, group.largest
    model, wiring, base = cluster.model, cluster.node.wiring, link_constants().base_seconds
    wire, slower = 1 / cluster.node_rate(op, group), cluster.adjust.network_latency
    inside, local_hop, local_wire, local_tree = line(0.0, 0.0), 0.0, 0.0, 0.0
    if local > 1:
        inside = cluster.inside(op, local)
        local_hop = inside.latency / (ring_steps(op, local) + base / link_constants().nvlink_hop_seconds)
        in_switch = reduces_in_switch(wiring, op, local)
        ring_op = "allgather" if in_switch else op
        local_wire = cluster.inside(ring_op, local).slope / bus_factor(ring_op, local)
        local_tree = inside.slope if in_switch else 2 * local_wire
        if not wiring.on_pcie(local):
            local_wire *= (local - 1) / local  # one hop of each ring leaves through an adapter instead

    passes = 2 if op == "allreduce" else 1
    start = model.start_seconds * slower
    local_latency = passes * (ranks - nodes) * local_hop
    network_hops = passes * (nodes - 1) * slower
    ring_slope = bus_factor(op, ranks) * max(wire, local_wire)
    tree_latency = start + 2 * ((local - 1) * local_hop + math.log2(nodes) * model.hop_seconds * slower)
    # Between two nodes each byte crosses once each way; in a larger double tree, twice.
    tree_slope = max(min(nodes - 1, 2) * wire, local_tree) / model.tree_share

    # At full bandwidth a ring's hops hide behind one another's data.
    full_hop = model.hop_seconds + model.ring_hop_seconds
    full = link_constants().full_rate_hops * local_latency + network_hops * full_hop

    def fill(latency: float, on_wire: float) -> float:
        return model.pipeline_fill * math.sqrt(latency * on_wire)

    def seconds(size: float) -> float:
        # A ring's low-latency protocol sends a flag with every word, which halves the rate.
        best = min(
            start + math.hypot(full, size * ring_slope) + fill(start, size * ring_slope),
            start + local_latency + network_hops * model.hop_seconds + 2 * size * ring_slope,
        )
        if op == "allreduce":
            best = min(best, tree_latency + size * tree_slope + fill(tree_latency, size * tree_slope))
        return max(best, inside.at(size))

    return tabulate(seconds)


def _direct_cost(cluster: Cluster, op: str, group: Placement) -> Cost:
    """ncclSend and ncclRecv use no ring, so every byte for another node leaves through its own node's adapters."""
    model, local = cluster.model, group.largest
    leaving = 1.0 if op == "send" else local * (group.ranks - local) / group.ranks
    hops = math.log2(group.nodes) * model.hop_seconds
    wire = line(
        (model.start_seconds + hops) * cluster.adjust.network_latency, leaving / cluster.node_rate(op, group)
    )
    if local == 1:
        return wire
    inside = cluster.inside(op, local)
    return tabulate(lambda size: max(wire.at(size), inside.at(size * local / group.ranks)))


def _gloo_cost(cluster: Cluster, op: str, group: Placement) -> Cost:
    constants = link_constants()
    rate = min(cluster.node_rate(op, group), constants.gloo_bandwidth * cluster.adjust.network_bandwidth)
    hop = max(cluster.model.hop_seconds, constants.gloo_hop_seconds) * cluster.adjust.network_latency
    latency, slope = gloo_terms(op, group.ranks, hop, rate)
    inside = cluster.inside(op, group.largest) if group.largest > 1 else line(0.0, 0.0)
    return line(max(latency, inside.latency), max(slope + cluster.node.staging, inside.slope))


def measured_cost(
    cluster: Cluster, measured_on: Cluster, curves: Sequence[Curve], op: str, group: Placement
) -> Cost:
    """Scales the nearest measurement by the ratio of the modelled costs."""

    def unlikeness(curve: Curve) -> float:
        return distance(curve, op, group.ranks) + abs(math.log2(group.nodes / curve.nodes))

    curve = min(curves, key=unlikeness)
    source = modelled_cost(measured_on, curve.op, Placement.of(curve))
    target = modelled_cost(cluster, op, group)
    measured = completed(curve, source)
    return tabulate(lambda size: measured.at(size) * target.at(size) / source.at(size), measured.sizes)


def apparent_network(curves: Sequence[Curve]) -> Network:
    """Gives a network that explains the curves, for carrying them to other node counts when nobody named it."""
    curve = max(curves, key=lambda curve: (curve.nodes, curve.bytes[-1]))
    crossings = bus_factor(curve.op, curve.gpus)
    if curve.op == "allreduce" and curve.nodes == 2 and curve.backend == "nccl":
        crossings = min(crossings, 1 / network_model("ib", gloo=False).tree_share)
    rate = crossings * curve.bytes[-1] / curve.seconds[-1]
    tcp = network_model("eth", gloo=True)
    if tcp.host_bandwidth and rate < 0.7 * tcp.host_bandwidth:
        return Network("eth", 1, 1 / (1 / rate - 1 / tcp.host_bandwidth) / tcp.efficiency)
    return Network("ib", 1, rate / network_model("ib", gloo=False).efficiency)
