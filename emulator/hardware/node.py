"""Collectives inside one node: the nearest measured curve, carried over by the ring's mechanics."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

from emulator.hardware.calibration import Calibration, Curve
from emulator.hardware.cost import Cost, completed, fastest, line, tabulate
from emulator.hardware.names import COLLECTIVES, bus_factor
from emulator.hardware.presets import link_constants, preset
from emulator.hardware.topology import Wiring, as_measured, ring_steps, ring_terms

_LIKE = {"broadcast": "reduce", "reduce": "broadcast", "allgather": "reduce-scatter"}
_LIKE |= {"reduce-scatter": "allgather", "all-to-all": "allgather", "send": "broadcast"}


def distance(curve: Curve, op: str, ranks: int) -> float:
    """Says how poor a guide `curve` is, in doublings. More GPUs guide better than fewer: they met every hop."""
    doublings = math.log2(ranks / curve.gpus)
    unlike = 0.9 if curve.op not in ("all-to-all", "send") else 10.0  # those use no ring
    other = 0.0 if curve.op == op else 0.1 if _LIKE.get(op) == curve.op else unlike
    return (doublings if doublings > 0 else -0.4 * doublings) + other + 0.01 * (curve.op != "allreduce")


def carried_over(cost: Cost, source: tuple[float, float], target: tuple[float, float]) -> Cost:
    return cost.stretched(target[0] / source[0] if source[0] else 1.0, target[1] / source[1])


def preset_name(wiring: Wiring, ranks: int) -> str:
    if wiring.on_pcie(ranks):
        return "pcie-nop2p" if wiring.staged(ranks) else "pcie"
    return "xgmi" if wiring.form == "xgmi" else f"nvlink{min(max(wiring.generation, 2), 5)}"


def from_preset(calibration: Calibration, wiring: Wiring, op: str, ranks: int) -> Cost:
    """Gives the cost on `wiring`, from a preset that was measured on a wiring of the same class."""
    measured_on = as_measured(Wiring("pcie", 4, True), calibration.topology)
    curve = min(calibration.curves, key=lambda curve: distance(curve, op, ranks))
    source = ring_terms(measured_on, curve.op, curve.gpus)
    return carried_over(completed(curve), source, ring_terms(wiring, op, ranks))


def typical_cost(wiring: Wiring, op: str, ranks: int) -> Cost:
    """Gives NCCL's cost on a machine that nobody measured."""
    if wiring.form == "own":
        return line(*ring_terms(wiring, op, ranks))
    cost = from_preset(preset(preset_name(wiring, ranks)), wiring, op, ranks)
    if wiring.form == "pcie" and wiring.staged(ranks):
        return cost
    # The presets come from different hosts and NCCL releases; that must not make the better link lose.
    lesser = wiring._replace(p2p=False) if wiring.form == "pcie" else wiring.pcie
    return fastest(cost, typical_cost(lesser, op, ranks))


def gloo_terms(op: str, ranks: int, hop: float, rate: float) -> tuple[float, float]:
    """gloo has a ring and a binomial broadcast. ProcessGroupGloo's reduce-scatter is a whole allreduce."""
    if op in ("broadcast", "send"):
        rounds = 1 if op == "send" else math.ceil(math.log2(ranks))
        return hop * (1 + rounds), rounds / rate
    op = "allgather" if op in ("allgather", "all-to-all") else "allreduce"
    return hop * (1 + ring_steps(op, ranks)), bus_factor(op, ranks) / rate


class Node:
    """One node's collectives on one backend. `staged` is whether gloo has to copy from a GPU and back."""

    def __init__(self, wiring: Wiring, backend: str, staged: bool, curves: Sequence[Curve] = ()) -> None:
        self.wiring = self._measured_on = wiring
        self.gloo = backend == "gloo"
        self.staging = 2 / wiring.pcie_rate if self.gloo and staged else 0.0
        self.curves = [
            curve
            for curve in curves
            if curve.nodes == 1 and curve.backend == backend and curve.op in COLLECTIVES
        ]

    def scattered(self) -> Node:
        """Gives the same node, for ranks that are not neighbours. The curves were measured among its first GPUs."""
        node = copy.copy(self)
        node.wiring = self.wiring._replace(scattered=True)
        return node

    def guides(self, ranks: int) -> list[Curve]:
        """Gives the measurements that bear on `ranks` GPUs: a bridge says nothing about the PCIe beyond it."""
        on_pcie = self.wiring.on_pcie(ranks)
        return [
            curve for curve in self.curves if self.gloo or self._measured_on.on_pcie(curve.gpus) == on_pcie
        ]

    def cost(self, op: str, ranks: int) -> Cost:
        if not (guides := self.guides(ranks)):
            return self._typical(self.wiring, op, ranks)
        curve = min(guides, key=lambda curve: distance(curve, op, ranks))
        measured = self._measured_on, curve.op, curve.gpus
        cost = completed(curve, self._typical(*measured))
        cost = carried_over(cost, self._terms(*measured), self._terms(self.wiring, op, ranks))
        if curve.op == op or self.gloo or self.wiring.form == "own" or self.wiring.on_pcie(ranks):
            return cost
        # Where PCIe would beat the fast link's preset at this operation, a derived curve gains as much.
        fast = from_preset(preset(preset_name(self.wiring, ranks)), self.wiring, op, ranks)
        typical = self._typical(self.wiring, op, ranks)
        return tabulate(lambda size: cost.at(size) * typical.at(size) / fast.at(size), cost.sizes)

    def _typical(self, wiring: Wiring, op: str, ranks: int) -> Cost:
        return line(*self._terms(wiring, op, ranks)) if self.gloo else typical_cost(wiring, op, ranks)

    def _terms(self, wiring: Wiring, op: str, ranks: int) -> tuple[float, float]:
        if not self.gloo:
            return ring_terms(wiring, op, ranks)
        constants = link_constants()
        sockets = constants.gloo_hop_seconds, constants.gloo_bandwidth
        hop, rate = (wiring.latency, wiring.bandwidth) if wiring.form == "own" else sockets
        latency, slope = gloo_terms(op, ranks, hop, rate)
        return latency, slope + self.staging
