"""What it costs to move bytes on one machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from emulator.common.errors import InputError
from emulator.common.text import choose
from emulator.hardware.calibration import UNCALIBRATED, Adjust, Calibration
from emulator.hardware.choice import choose_link, choose_network
from emulator.hardware.copies import Copies
from emulator.hardware.cost import Cost, completed, line, tabulate
from emulator.hardware.gpus import Gpu
from emulator.hardware.mesh import Placement
from emulator.hardware.names import CALIBRATED, COLLECTIVES, MAX_GPUS, OPERATIONS, check_link, check_network
from emulator.hardware.network import Cluster, measured_cost, modelled_cost
from emulator.hardware.node import Node
from emulator.hardware.presets import link_constants
from emulator.hardware.topology import describe, nominal_bandwidth, wiring_warning
from emulator.hardware.usual import host_count, host_gpus, usual_network

_BASES = ("measured", "extrapolated", "preset", "estimated")
_PRESET_GPUS = (2, 8)
_COPIES_TIMED = 64  # beyond so many GPUs, a scatter's further copies are like the first ones


def crowding_power(count: int, fewest: int, most: int = 8) -> float:
    """Says how often a calibration's crowding factor applies to so many GPUs of one node, or to so many nodes."""
    return math.log2(min(max(count, fewest), most) / fewest)


def node_crowding_power(nodes: int) -> float:
    return crowding_power(nodes, 2, 16)


class _Reach(NamedTuple):
    basis: str
    doublings: float = 0.0
    warning: str | None = None


def _reach(basis: str, count: int, measured: Sequence[int], noun: str) -> _Reach:
    """Says how far `count` lies outside the counts that were measured."""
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
    """Make one with `build_interconnect`, which shares each among the predictions for its machine.

    `node_sizes` holds each node's GPU count. Without a `link`, it takes the calibration's or the GPU's usual one.
    """

    def __init__(
        self,
        gpu: Gpu,
        link: str | None,
        node_sizes: tuple[int, ...],
        network: str | None,
        backend: str = "nccl",
        calibration: Calibration | None = None,
    ) -> None:
        if not node_sizes or min(node_sizes) < 1 or sum(node_sizes) > MAX_GPUS:
            raise InputError(f"every node needs a GPU, and the limit is {MAX_GPUS:,} GPUs in all.")
        link = None if link is None else check_link(link)
        network = None if network is None else check_network(network)
        backend = choose("backend", backend, ("nccl", "gloo"))
        self._group = group = Placement.across(node_sizes)
        self._link = choose_link(gpu, link, group.largest, backend, calibration)
        node, wiring, local = self._link.node, self._link.node.wiring, group.largest
        self.hosts, self.host_gpus = host_count(gpu, node_sizes), host_gpus(gpu, local)
        self.node_noun = "rack" if self.host_gpus < local else "node"
        self.nominal_bandwidth = nominal_bandwidth(wiring, local)

        self._network = choose_network(network, node.gloo, calibration) if group.nodes > 1 else None
        self.network: str | None = None
        self.network_kind: str | None = None
        self.network_description: str | None = None
        if self._network:
            self.network, adapters = self._network.name, self._network.network
            self.network_kind, described = adapters.kind, adapters.described(self.node_noun)
            self.network_description = (
                "the network as calibrated" if self.network == CALIBRATED else described
            )
            if gpu.nvlink and self.node_noun == "rack":  # idle trays take their adapters with them
                nics = min(adapters.nics, max(local, adapters.nics * local // gpu.nvlink.gpus))
                self._network = self._network._replace(network=adapters._replace(nics=nics))
            inside = self.nominal_bandwidth if local > 1 else math.inf
            self.nominal_bandwidth = min(self._network.network.node_rate, inside)
        # The newest GPUs reach their own adapter by a faster port than the one to their host.
        self._port_rate = usual_network(gpu, 1).rate if wiring.form == "switch" else 0.0
        self._scattered = node.scattered() if wiring.form in ("pairs", "cube-mesh") else node
        self._pair_unbridged = not all(wiring.bridged(first, first + 1) for first in range(0, local - 1, 2))
        self.cost, self._inside = lru_cache(maxsize=512)(self._cost), cache(self._node_cost)
        copies = Copies(wiring, self.host_gpus, self._link.calibration, self._link.host)
        self.host_copy, self.peer_copy = copies.host_copy, copies.peer_copy

        self.link, self.as_given, self.on_cpus = self._link.name, wiring.form == "own", gpu.is_cpu
        through_gloo, on_pcie = node.gloo and not self.as_given, wiring.on_pcie(local)
        self.description = "gloo through host memory" if through_gloo else describe(wiring, local)
        staged = node.gloo or (on_pcie and wiring.staged(local))
        self.transport = "host-memory" if staged else "pcie" if on_pcie else "nvlink"
        self.crowds_host = staged and not node.gloo and local > 2
        """Whether more than two GPUs send their rings through the one host's memory."""
        self.in_desktop = on_pcie and not node.gloo and wiring.ring_lanes(local) < wiring.pcie_lanes
        """Whether a desktop's few lanes hold the collectives back."""
        self.link_calibrated = self._link.calibration is not UNCALIBRATED
        self.network_calibrated = self._network is not None and self._network.calibration is not UNCALIBRATED
        self.as_calibrated = self.link_calibrated and (self._network is None or self.network_calibrated)
        """Whether the link, and the network if there is one, are those that the calibration was made for."""

        reaches = self._reaches()
        self.basis = max((reach.basis for reach in reaches), key=_BASES.index)
        self.link_basis = reaches[0].basis
        """The basis of the link inside a node, whatever the network's is."""
        self.extrapolation = max(reach.doublings for reach in reaches)
        warnings = [self._link.warning if local > 1 else None, *(reach.warning for reach in reaches)]
        warnings.append(None if node.gloo else wiring_warning(wiring, local))
        self.warnings = tuple(filter(None, warnings))

    def _reaches(self) -> list[_Reach]:
        group, node, network = self._group, self._link.node, self._network
        if network and network.curves:  # these include the link inside each node
            across = _reach("measured", group.nodes, [curve.nodes for curve in network.curves], "nodes")
            sizes = [Placement.of(curve).largest for curve in network.curves]
            within = _reach("measured", group.largest, sizes, "GPUs in a node")
            unlike = group.largest not in sizes or (not self.link_calibrated and group.largest > 1)
            return [across, within, _Reach("extrapolated" if unlike else "measured")]
        reaches = []
        if group.largest > 1 or network is None:
            counts = [guide.gpus for guide in node.guides(group.largest)]
            basis = "measured" if counts else "estimated" if node.wiring.form == "own" else "preset"
            reaches.append(_reach(basis, group.largest, counts or _PRESET_GPUS, "GPUs in a node"))
        if network:
            reaches.append(_reach("preset", group.nodes, (2, link_constants().measured_nodes), "nodes"))
        return reaches

    def basis_of(self, *ops: str) -> str:
        """Gives `basis`, or `extrapolated` if one of these collectives is derived from another's measurements."""
        group, calibration = self._group, self._link.calibration
        curves = self._network.curves if self._network else self._link.node.guides(group.largest)
        measured: set[str] = {curve.op for curve in curves}
        if self._network is None:
            copied = {curve.op for curve in calibration.curves}
            peers = calibration.topology.peer_bandwidth or "copy-peer" in copied
            measured |= {op for op in ("scatter", "gather") if peers or op in copied}
        derived = group.ranks > 1 and not measured.issuperset(ops)
        return "extrapolated" if derived and self.basis == "measured" else self.basis

    def collective_seconds(self, op: str, size: float, group: Placement | None = None) -> float:
        """Times `size` bytes, counted as nccl-tests does, on an idle machine. The group is all GPUs by default."""
        return self.cost(choose("collective", op, OPERATIONS), group or self._group).at(size)

    def _cost(self, op: str, group: Placement, link_factor: float = 1.0, network_factor: float = 1.0) -> Cost:
        """The factors multiply the time of the hops inside a node, and of those between nodes."""
        network, link = self._network, self._link
        # A part of a node waits for the part that is joined worst.
        scattered = group.scattered or (self._pair_unbridged and group.largest < self._group.largest)
        node = self._scattered if scattered else link.node

        def inside(op: str, ranks: int) -> Cost:
            return self._inside(node, op, ranks).adjusted(link_factor, 1 / link_factor)

        if op == "send" and group.nodes > 1:  # as in nccl-tests, each rank sends to the next
            group = group._replace(ranks=2, nodes=2, largest=1, smallest=1, scattered=False)
        if network is None or group.nodes == 1:
            return inside(op, group.ranks) if group.ranks > 1 else line(0.0, 0.0)
        if op not in COLLECTIVES:
            raise InputError(f"{op} is DataParallel's, which runs on one node. Leave out the other nodes.")
        cluster = Cluster(node, inside, network.network, network.model, port_rate=self._port_rate)
        adjust = network.calibration.adjust
        crowded = adjust.network_crowding ** crowding_power(group.largest, 1)
        crowded *= adjust.node_crowding ** node_crowding_power(group.nodes)
        adjust = Adjust(
            network_bandwidth=adjust.network_bandwidth * crowded / network_factor,
            network_latency=adjust.network_latency * network_factor,
        )
        if not network.curves:
            return modelled_cost(cluster._replace(adjust=adjust), op, group)
        measured = link.measured_node or link.node
        measured_on = cluster._replace(node=measured, inside=measured.cost)
        return measured_cost(cluster._replace(adjust=adjust), measured_on, network.curves, op, group)

    def _node_cost(self, node: Node, op: str, ranks: int) -> Cost:
        if op not in COLLECTIVES:
            return self._serial_copies(op, ranks)
        return self._adjusted(node.cost(op, ranks), ranks)

    def _adjusted(self, cost: Cost, ranks: int) -> Cost:
        adjust = self._link.calibration.adjust
        crowded = adjust.link_crowding ** crowding_power(ranks, 2)
        return cost.adjusted(adjust.link_latency, adjust.link_bandwidth * crowded)

    def _serial_copies(self, op: str, ranks: int) -> Cost:
        """comm.cpp's scatter and gather make one copy after another between GPU 0 and each of the others."""
        others = range(1, min(ranks, _COPIES_TIMED + 1))
        pairs = [(0, other) if op == "scatter" else (other, 0) for other in others]
        repeats = (ranks - 1) / len(pairs)
        cost = tabulate(
            lambda size: repeats * sum(self.peer_copy(*pair, size / ranks).seconds for pair in pairs)
        )
        for curve in self._link.calibration.curves:
            if (curve.op, curve.gpus) == (op, ranks):
                return self._adjusted(completed(curve, cost), 2)
        return cost


build_interconnect = lru_cache(maxsize=1024)(Interconnect)
