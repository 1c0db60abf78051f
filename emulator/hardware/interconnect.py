"""What it costs to move bytes on one machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.common.text import choose
from emulator.hardware.calibration import Adjust, Calibration
from emulator.hardware.choice import choose_link, choose_network
from emulator.hardware.copies import Copies, Copy
from emulator.hardware.cost import Cost, completed, line, tabulate
from emulator.hardware.gpus import Gpu
from emulator.hardware.mesh import Placement
from emulator.hardware.names import COLLECTIVES, MAX_GPUS, OPERATIONS, check_link, check_network
from emulator.hardware.network import Cluster, measured_cost, modelled_cost
from emulator.hardware.node import Node
from emulator.hardware.presets import link_constants
from emulator.hardware.topology import describe, most_gpus, nominal_bandwidth, unused_bridge
from emulator.hardware.usual import host_count, host_gpus, usual_network

_BASES = ("measured", "extrapolated", "preset", "estimated")
_PRESET_GPUS = (2, 8)
_COPIES_TIMED = 64  # beyond so many GPUs, a scatter's further copies are like the first ones


def crowding_power(count: int, fewest: int, most: int = 8) -> float:
    """How often a calibration's crowding factor applies to so many GPUs of one node, or to so many nodes."""
    return math.log2(min(max(count, fewest), most) / fewest)


def node_crowding_power(nodes: int) -> float:
    return crowding_power(nodes, 2, 16)


class _Reach(NamedTuple):
    basis: str
    doublings: float = 0.0
    warning: str | None = None


def _reach(basis: str, count: int, measured: Sequence[int], noun: str) -> _Reach:
    """How far `count` lies outside the counts that were measured."""
    nearest = min(max(count, min(measured)), max(measured))
    if count in (1, nearest) or basis == "estimated":
        return _Reach(basis)
    warning = (
        f"Extrapolating to {count:,} {noun}: collectives were timed on their own on "
        f"{'at most' if count > nearest else 'at least'} {nearest:,}, so the range is wider."
    )
    if nearest == 2:
        warning += " Two are often far faster than more; measure at least four."
    return _Reach("extrapolated" if basis == "measured" else basis, abs(math.log2(count / nearest)), warning)


class Interconnect:
    """Make one with `build_interconnect`."""

    def __init__(
        self,
        gpu: Gpu,
        link: str | None,
        node_sizes: tuple[int, ...],
        network: str | None,
        backend: str,
        calibration: Calibration | None,
    ) -> None:
        self._group = group = Placement(sum(node_sizes), len(node_sizes), max(node_sizes), min(node_sizes))
        self._link = choose_link(gpu, link, group.largest, backend, calibration)
        node, local = self._link.node, group.largest
        self.hosts = host_count(gpu, node_sizes)
        self.host_gpus, self.node_noun = (
            host_gpus(gpu, local),
            "rack" if host_gpus(gpu, local) < local else "node",
        )
        self._network = (
            choose_network(network, node.gloo, calibration, self.node_noun) if group.nodes > 1 else None
        )
        if (
            self._network and gpu.nvlink and self.node_noun == "rack"
        ):  # idle trays take their adapters with them
            whole = self._network.network
            nics = min(whole.nics, max(local, whole.nics * local // gpu.nvlink.gpus))
            self._network = self._network._replace(network=whole._replace(nics=nics))
        # The newest GPUs reach their own adapter by a faster port than the one to their host.
        self._port_rate = usual_network(gpu, 1).rate if node.wiring.form == "switch" else 0.0
        self._adjust = self._link.calibration.adjust if self._link.calibration else Adjust()
        self._copies = Copies(node.wiring, self.host_gpus, self._link.calibration, self._link.host)
        self.cost = lru_cache(maxsize=512)(self._cost)
        self._inside: dict[tuple[Node, str, int], Cost] = {}
        self._scattered = node.scattered() if node.wiring.form in ("pairs", "cube-mesh") else node
        self._pair_unbridged = not all(
            node.wiring.bridged(first, first + 1) for first in range(0, local - 1, 2)
        )

        self.link = self._link.name
        self.network = self._network.name if self._network else None
        self.network_kind = self._network.network.kind if self._network else None
        self.network_description = self._network.description if self._network else None
        through_gloo = node.gloo and node.wiring.form != "own"
        self.description = "gloo through host memory" if through_gloo else describe(node.wiring, local)
        on_pcie = node.wiring.on_pcie(local)
        staged = node.gloo or (on_pcie and node.wiring.staged(local))
        self.transport = "host-memory" if staged else "pcie" if on_pcie else "nvlink"
        self.crowds_host = staged and not node.gloo and local > 2
        """Whether more than two GPUs send their rings through the one host's memory."""
        self.in_desktop = on_pcie and not node.gloo and node.wiring.ring_lanes(local) < node.wiring.pcie_lanes
        """Whether a desktop's few lanes hold the collectives back."""
        self.as_given, self.on_cpus = node.wiring.form == "own", gpu.is_cpu
        self.link_calibrated = self._link.calibration is not None
        self.network_calibrated = self._network is not None and self._network.calibrated
        self.nominal_bandwidth = nominal_bandwidth(node.wiring, local)
        if self._network:
            rate = self._network.network.nics * self._network.network.rate
            self.nominal_bandwidth = min(rate, self.nominal_bandwidth) if local > 1 else rate

        reaches = self._reaches()
        self.basis = max((reach.basis for reach in reaches), key=_BASES.index)
        self.link_basis = reaches[0].basis
        """That of the link inside a node, whatever the network's is."""
        self.extrapolation = max(reach.doublings for reach in reaches)
        warnings = [self._link.warning if local > 1 else None, *(reach.warning for reach in reaches)]
        warnings.append(None if node.gloo else unused_bridge(node.wiring, local))
        if local > most_gpus(node.wiring) and not node.gloo:
            wiring = describe(node.wiring, 1)
            warnings.append(f"No machine is sold with {local:,} GPUs on {wiring}; this one is hypothetical.")
        self.warnings = tuple(filter(None, warnings))

    def _reaches(self) -> list[_Reach]:
        group, node, network = self._group, self._link.node, self._network
        if network and network.curves:  # these include the link inside each node
            across = _reach("measured", group.nodes, [curve.nodes for curve in network.curves], "nodes")
            sizes = [Placement.of(curve).largest for curve in network.curves]
            within = _reach("measured", group.largest, sizes, "GPUs in a node")
            unlike = group.largest not in sizes or (self._link.calibration is None and group.largest > 1)
            return [across, within, _Reach("extrapolated" if unlike else "measured")]
        reaches = []
        if group.largest > 1 or network is None:
            counts = [guide.gpus for guide in node.guides(group.largest)]
            basis = "measured" if counts else "estimated" if node.wiring.form == "own" else "preset"
            reaches.append(_reach(basis, group.largest, counts or _PRESET_GPUS, "GPUs in a node"))
        if network:
            reaches.append(_reach("preset", group.nodes, (2, link_constants().measured_nodes), "nodes"))
        return reaches

    @property
    def as_calibrated(self) -> bool:
        """Whether the link, and the network if there is one, are those that the calibration was made for."""
        return self.link_calibrated and (self._network is None or self.network_calibrated)

    def basis_of(self, *ops: str) -> str:
        """`basis`, but `extrapolated` if one of these collectives is derived from another's measurements."""
        group, calibration = self._group, self._link.calibration
        curves = self._network.curves if self._network else self._link.node.guides(group.largest)
        measured: set[str] = {curve.op for curve in curves}
        if calibration and self._network is None:
            copied = {curve.op for curve in calibration.curves}
            peers = calibration.topology.peer_bandwidth or "copy-peer" in copied
            measured |= {op for op in ("scatter", "gather") if peers or op in copied}
        derived = group.ranks > 1 and not measured.issuperset(ops)
        return "extrapolated" if derived and self.basis == "measured" else self.basis

    def collective_seconds(self, op: str, size: float, group: Placement | None = None) -> float:
        """One collective of `size` bytes, counted as nccl-tests does, on an idle machine. By default, on all GPUs."""
        return self.cost(choose("collective", op, OPERATIONS), group or self._group).at(size)

    def host_copy(self, device: int, size: float, pinned: bool) -> Copy:
        return self._copies.host_copy(device, size, pinned)

    def peer_copy(self, source: int, target: int, size: float) -> Copy:
        return self._copies.peer_copy(source, target, size)

    def _cost(self, op: str, group: Placement, link_factor: float = 1.0, network_factor: float = 1.0) -> Cost:
        """The factors multiply the time of the hops inside a node, and of those between nodes."""
        network, link = self._network, self._link
        # A part of a node waits for the part that is joined worst.
        scattered = group.scattered or (self._pair_unbridged and group.largest < self._group.largest)
        node = self._scattered if scattered else link.node

        def inside(op: str, ranks: int) -> Cost:
            return self._node_cost(node, op, ranks).adjusted(link_factor, 1 / link_factor)

        if op == "send" and group.nodes > 1:  # as in nccl-tests, each rank sends to the next
            group = group._replace(ranks=2, nodes=2, largest=1, smallest=1, scattered=False)
        if network is None or group.nodes == 1:
            return inside(op, group.ranks) if group.ranks > 1 else line(0.0, 0.0)
        if op not in COLLECTIVES:
            raise InputError(f"{op} is DataParallel's, which runs on one node. Leave out the other nodes.")
        cluster = Cluster(node, inside, network.network, network.model, port_rate=self._port_rate)
        crowded = network.adjust.network_crowding ** crowding_power(group.largest, 1)
        crowded *= network.adjust.node_crowding ** node_crowding_power(group.nodes)
        adjust = replace(
            network.adjust,
            network_bandwidth=network.adjust.network_bandwidth * crowded / network_factor,
            network_latency=network.adjust.network_latency * network_factor,
        )
        if not network.curves:
            return modelled_cost(cluster._replace(adjust=adjust), op, group)
        measured = link.measured_node or link.node
        measured_on = cluster._replace(node=measured, inside=measured.cost)
        return measured_cost(cluster._replace(adjust=adjust), measured_on, network.curves, op, group)

    def _node_cost(self, node: Node, op: str, ranks: int) -> Cost:
        if (node, op, ranks) not in self._inside:
            cost = self._adjusted(node.cost(op, ranks), ranks) if op in COLLECTIVES else None
            self._inside[node, op, ranks] = cost or self._serial_copies(op, ranks)
        return self._inside[node, op, ranks]

    def _adjusted(self, cost: Cost, ranks: int) -> Cost:
        adjust = self._adjust
        crowded = adjust.link_crowding ** crowding_power(ranks, 2)
        return cost.adjusted(adjust.link_latency, adjust.link_bandwidth * crowded)

    def _serial_copies(self, op: str, ranks: int) -> Cost:
        """comm.cpp's scatter and gather: one copy after another between GPU 0 and each of the others."""
        others = range(1, min(ranks, _COPIES_TIMED + 1))
        pairs = [(0, other) if op == "scatter" else (other, 0) for other in others]
        repeats = (ranks - 1) / len(pairs)
        cost = tabulate(
            lambda size: repeats * sum(self.peer_copy(*each, size / ranks).seconds for each in pairs)
        )
        for curve in self._link.calibration.curves if self._link.calibration else ():
            if (curve.op, curve.gpus) == (op, ranks):
                return self._adjusted(completed(curve, cost), 2)
        return cost


@lru_cache(maxsize=1024)
def build_interconnect(
    gpu: Gpu,
    link: str | None,
    node_sizes: tuple[int, ...],
    network: str | None,
    backend: str = "nccl",
    calibration: Calibration | None = None,
) -> Interconnect:
    """`node_sizes` holds each node's GPU count. Without a `link`: the calibration's, else the GPU's usual."""
    if not node_sizes or min(node_sizes) < 1 or sum(node_sizes) > MAX_GPUS:
        raise InputError(f"every node needs a GPU, and the limit is {MAX_GPUS:,} GPUs in all.")
    return Interconnect(
        gpu,
        None if link is None else check_link(link),
        node_sizes,
        None if network is None else check_network(network),
        choose("backend", backend, ("nccl", "gloo")),
        calibration,
    )
