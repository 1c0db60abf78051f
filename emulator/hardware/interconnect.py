"""What it costs to move bytes on one machine: the link, the network and any calibration, resolved."""

from __future__ import annotations

import math
from functools import lru_cache

from emulator.common.errors import InputError
from emulator.common.text import choose
from emulator.hardware.calibration import Adjust, Calibration, Curve
from emulator.hardware.copies import Copies, Copy
from emulator.hardware.cost import Cost, completed, tabulate
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.hardware.names import (
    CALIBRATED,
    COLLECTIVES,
    MAX_GPUS,
    OPERATIONS,
    Network,
    check_link,
    check_network,
    parse_network,
)
from emulator.hardware.network import (
    Cluster,
    Group,
    apparent_network,
    measured_cost,
    modelled_cost,
    network_model,
)
from emulator.hardware.node import Node
from emulator.hardware.presets import link_constants
from emulator.hardware.topology import (
    Wiring,
    as_measured,
    describe,
    most_gpus,
    nominal_bandwidth,
    resolve_link,
)

__all__ = ["Copy", "Interconnect", "build_interconnect", "check_link", "check_network"]

_BASES = ("measured", "extrapolated", "preset", "estimated")
_PRESET_GPUS = 8


def _calibrated_wiring(calibration: Calibration, gpu: Gpu) -> tuple[str, Wiring, Wiring]:
    """The link that a calibration was made for: its name, what that name means, and what was found."""
    try:
        gpu = find_gpu(calibration.gpu) if calibration.gpu else gpu
    except InputError:
        pass  # a GPU that the catalogue lacks; its topology and curves still hold
    name = check_link(calibration.link or CALIBRATED)
    name = gpu.usual_link if name == CALIBRATED else name
    named = resolve_link(gpu, name)[0]
    return name, named, as_measured(named, calibration.topology)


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
        self._group = Group(sum(node_sizes), len(node_sizes), max(node_sizes), min(node_sizes))
        self._calibration = calibration
        self._costs: dict[tuple[str, int | None, str], Cost | None] = {}
        self._inside: dict[tuple[str, int], Cost] = {}
        self._warnings: list[str] = []
        self._backend = "gloo" if gpu.is_cpu or link == "loopback" else backend
        self._resolve_link(gpu, link)
        self._resolve_network(network)
        wiring, local = self._node.wiring, self._group.largest
        self.description = describe(wiring, local)
        if self._node.gloo and wiring.form != "own":
            self.description = "gloo through host memory"
        staged = self._node.gloo or (wiring.on_pcie(local) and not wiring.p2p)
        self.transport = "host-memory" if staged else "pcie" if wiring.on_pcie(local) else "nvlink"
        self.nominal_bandwidth = nominal_bandwidth(wiring, local)
        if self._cluster:
            rate = self._cluster.network.nics * self._cluster.network.rate
            self.nominal_bandwidth = min(rate, self.nominal_bandwidth) if local > 1 else rate
        self.basis, self.extrapolation = self._assess()
        self.warnings = tuple(self._warnings)

    def _resolve_link(self, gpu: Gpu, link: str | None) -> None:
        calibration, staged = self._calibration, not gpu.is_cpu
        self._measured_node: Node | None = None
        made_for = host = False
        if calibration is not None:
            name, named, found = _calibrated_wiring(calibration, gpu)
            self._measured_node = Node(found, self._backend, staged, calibration.curves)
            asked = None if link in (None, CALIBRATED, name) else resolve_link(gpu, str(link))[0]
            made_for = asked in (None, named, found)
            host = asked is None or asked.pcie_generation == named.pcie_generation
            if link is None and found.form == "loopback" and self._backend != "gloo":
                made_for = host = False
                self._warnings.append(
                    f"The calibration measured CPU processes, so the {gpu.label}'s link is a preset."
                )
        elif link == CALIBRATED:
            raise InputError(
                "the link `calibrated` needs a calibration. Add --calibration FILE, or name a link."
            )
        if made_for and self._measured_node:
            self._node = self._measured_node
            self.link = link or (CALIBRATED if self._node.curves else name)
        else:
            self.link = link or gpu.usual_link
            wiring, warning = resolve_link(gpu, self.link)
            self._node = Node(wiring, "gloo" if wiring.form == "loopback" else self._backend, staged)
            if warning and self._group.largest > 1:
                self._warnings.append(warning)
        if self._node.wiring.form == "loopback" and not self._node.gloo:
            self._backend = "gloo"
            return self._resolve_link(gpu, link)
        if self.link == "pcie" and not made_for:
            self.link = gpu.pcie_link
        self._link_calibration = calibration if made_for else None
        self._copies = Copies(
            self._node.wiring,
            self._group.largest,
            self._link_calibration,
            calibration if made_for or host else None,
        )

    def _resolve_network(self, network: str | None) -> None:
        self.network: str | None = None
        self.network_kind: str | None = None
        self.network_description: str | None = None
        self._cluster: Cluster | None = None
        self._network_curves: list[Curve] = []
        self._network_adjust = Adjust()
        if self._group.nodes == 1:
            return
        calibration = self._calibration or Calibration()
        curves = [each for each in calibration.curves if each.nodes > 1 and each.op in COLLECTIVES]
        own = check_network(calibration.network or CALIBRATED)
        made_for = network in (None, CALIBRATED, own)
        self.network = own if made_for else str(network)
        resolved: Network
        if self.network != CALIBRATED:
            resolved = parse_network(self.network)
            self.network_description = resolved.description
        elif curves:
            resolved = apparent_network(curves)
            self.network_description = "the network as calibrated"
        else:
            cause = ", and the calibration has none" if self._calibration else ""
            raise InputError(
                f"several nodes need a network{cause}. Add one, like --network eth-25g or ib-8x200g."
            )
        self.network_kind = resolved.kind
        model = network_model(resolved.kind, self._node.gloo)
        if made_for:
            model = calibration.network_model or model
            self._network_curves = [each for each in curves if each.backend == self._backend]
            self._network_adjust = calibration.adjust
        self._cluster = Cluster(self._node, self._node_cost, resolved, model)

    def _assess(self) -> tuple[str, float]:
        """The weaker of the link's and the network's basis, and how far beyond any measurement they are."""
        group, wiring = self._group, self._node.wiring
        found = []
        if group.largest > 1 or group.nodes == 1:
            counts = [each.gpus for each in self._node.guides(group.largest)]
            basis = "measured" if counts else "estimated" if wiring.form == "own" else "preset"
            found.append(self._reach(basis, group.largest, counts or [2, _PRESET_GPUS], "GPUs in a node"))
            if group.largest > most_gpus(wiring) and not self._node.gloo:
                self._warnings.append(
                    f"No machine is sold with {group.largest:,} GPUs on {describe(wiring, 2)}; this one is hypothetical."
                )
        if self._network_curves:
            counts = [each.nodes for each in self._network_curves]
            basis, beyond = self._reach("measured", group.nodes, counts, "nodes")
            local = min(
                abs(math.log2(group.largest / Group.of(each).largest)) for each in self._network_curves
            )
            swapped = self._link_calibration is None and group.largest > 1
            return "extrapolated" if local or swapped else basis, beyond + local
        if self._cluster:
            found.append(self._reach("preset", group.nodes, [2, link_constants().measured_nodes], "nodes"))
        return max((basis for basis, _ in found), key=_BASES.index), max(beyond for _, beyond in found)

    def _reach(self, basis: str, count: int, measured: list[int], noun: str) -> tuple[str, float]:
        nearest = min(max(count, min(measured)), max(measured))
        if count in (1, nearest) or basis == "estimated":
            return basis, 0.0
        self._warnings.append(f"Extrapolating to {count:,} {noun}: the nearest measurement has {nearest:,}.")
        return "extrapolated" if basis == "measured" else basis, abs(math.log2(count / nearest))

    def collective_seconds(self, op: str, size: float, ranks: int | None = None, span: str = "all") -> float:
        """The time of one collective of `size` bytes, counted as nccl-tests does.

        With `ranks`, only the first so many GPUs of a node take part. `span` is `all`, `node` (inside one
        node) or `across` (one rank per node, while the node's other GPUs do the same on the same adapters).
        """
        try:
            cost = self._costs[op, ranks, span]
        except KeyError:
            cost = self._costs[op, ranks, span] = self._cost(
                choose("collective", op, OPERATIONS), ranks, span
            )
        return cost.at(size) if cost else 0.0

    def host_copy(self, device: int, size: float, pinned: bool) -> Copy:
        return self._copies.host_copy(device, size, pinned)

    def peer_copy(self, source: int, target: int, size: float) -> Copy:
        return self._copies.peer_copy(source, target, size)

    def _cost(self, op: str, ranks: int | None, span: str) -> Cost | None:
        group = self._group
        if span == "across":
            group = Group(group.nodes, group.nodes, 1, 1, sharers=group.largest)
        elif span == "node" or group.nodes == 1 or ranks not in (None, group.ranks):
            ranks = min(ranks or group.largest, group.largest)
            return self._node_cost(op, ranks) if ranks > 1 else None
        if self._cluster is None:
            return None
        if op not in COLLECTIVES:
            raise InputError(f"{op} is DataParallel's, which runs on one node. Leave out the other nodes.")
        if self._network_curves and self._measured_node:
            measured_on = self._cluster
            if self._node is not self._measured_node:
                measured_on = measured_on._replace(node=self._measured_node, inside=self._measured_node.cost)
            cost = measured_cost(self._cluster, measured_on, self._network_curves, op, group)
            return cost.adjusted(self._network_adjust.network_latency, self._network_adjust.network_bandwidth)
        return modelled_cost(self._cluster._replace(adjust=self._network_adjust), op, group)

    def _node_cost(self, op: str, ranks: int) -> Cost:
        if (op, ranks) not in self._inside:
            adjust = self._link_calibration.adjust if self._link_calibration else Adjust()
            if op in COLLECTIVES:
                cost = self._node.cost(op, ranks).adjusted(adjust.link_latency, adjust.link_bandwidth)
            else:
                cost = self._serial_copies(op, ranks, adjust)
            self._inside[op, ranks] = cost
        return self._inside[op, ranks]

    def _serial_copies(self, op: str, ranks: int, adjust: Adjust) -> Cost:
        """comm.cpp's scatter and gather: one copy after another between GPU 0 and each of the others."""
        pairs = [(0, other) if op == "scatter" else (other, 0) for other in range(1, min(ranks, 65))]
        repeats = (ranks - 1) / len(pairs)
        cost = tabulate(
            lambda size: repeats * sum(self.peer_copy(*pair, size / ranks).seconds for pair in pairs)
        )
        for curve in self._link_calibration.curves if self._link_calibration else ():
            if (curve.op, curve.gpus) == (op, ranks):
                return completed(curve, cost).adjusted(adjust.link_latency, adjust.link_bandwidth)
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
