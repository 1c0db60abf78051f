"""How one node's GPUs are wired, and what that wiring implies for a ring."""

from __future__ import annotations

import math
from typing import NamedTuple

from emulator.hardware.calibration import Topology
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.hardware.names import ONE_WAY, bus_factor, parse_own_link
from emulator.hardware.presets import link_constants

# Whose NVLink a GPU borrows when it has none of the kind that was asked for.
_LENDERS = dict.fromkeys(("kepler", "maxwell", "pascal", "volta", "turing"), "v100-sxm3")
_LENDERS |= {"ampere": "a100", "cdna2": "a100", "cpu": "a100", "blackwell": "b200"}
_PAIRS = {1: "a bridged pair", 2: "two bridged pairs", 3: "three bridged pairs", 4: "four bridged pairs"}
_MOST_ON_PCIE = 10


class Wiring(NamedTuple):
    """`form` is a `Topology.form`, or `own` or `loopback`. `bandwidth` is the fast link's, nominal."""

    form: str
    pcie_generation: int
    p2p: bool
    generation: int = 0
    bandwidth: float = 0.0
    gpus: int = _MOST_ON_PCIE
    latency: float = 0.0
    measured_pcie_rate: float | None = None

    def on_pcie(self, ranks: int) -> bool:
        return self.form == "pcie" or (self.form == "pairs" and ranks > 2)

    @property
    def pcie(self) -> Wiring:
        """The same machine without its fast link."""
        return Wiring("pcie", self.pcie_generation, self.p2p, measured_pcie_rate=self.measured_pcie_rate)

    @property
    def pcie_rate(self) -> float:
        return self.measured_pcie_rate or link_constants().pcie_copy[self.pcie_generation]


def resolve_link(gpu: Gpu, link: str) -> tuple[Wiring, str | None]:
    """The wiring that a checked link name means on this GPU, and a warning if no such machine is sold."""
    plain = Wiring("pcie", gpu.pcie_generation, gpu.p2p)
    unsold = f"No {gpu.label} machine is sold with {link}; this one is hypothetical."
    if own := parse_own_link(link):
        return plain._replace(form="own", bandwidth=own.bandwidth, latency=own.latency), None
    if link == "loopback":
        return plain._replace(form="loopback"), None
    if link == "pcie":
        return plain, None
    if link.startswith("pcie"):
        wiring = Wiring("pcie", int(link[4]), not link.endswith("nop2p"))
        sold = wiring.pcie_generation <= gpu.pcie_generation and (gpu.p2p or not wiring.p2p)
        return wiring, None if sold else f"{unsold} Its own is {gpu.pcie_link}."
    fast = gpu.nvlink
    forms = {"xgmi": ["xgmi"], "nvswitch": ["switch"], "nvlink": ["pairs", "cube-mesh", "mesh", "switch"]}
    sold = fast is not None and fast.form in forms[link]
    if fast is None or not sold:
        fast = find_gpu("mi300x" if link == "xgmi" else _LENDERS.get(gpu.generation, "h100")).nvlink
        assert fast is not None
        # GPUs that usually sit in a mesh were also sold behind NVSwitch.
        meshed = gpu.nvlink is not None and gpu.nvlink.form in ("cube-mesh", "mesh")
        sold = link == "nvswitch" and meshed and gpu.generation != "pascal"
    wiring = Wiring(fast.form, gpu.pcie_generation, gpu.p2p, fast.generation, fast.gb_per_s * 1e9, fast.gpus)
    return wiring, None if sold else unsold


def as_measured(wiring: Wiring, topology: Topology) -> Wiring:
    """The wiring, corrected by whatever a calibration found."""
    form = topology.form or wiring.form
    wiring = wiring._replace(
        pcie_generation=topology.pcie_generation or wiring.pcie_generation,
        measured_pcie_rate=topology.pcie_bandwidth,
        p2p=wiring.p2p if topology.p2p is None else topology.p2p,
    )
    if form == "pcie":
        return wiring.pcie._replace(gpus=max(topology.gpus or 0, _MOST_ON_PCIE))
    if form in ("own", "loopback"):
        return wiring
    bandwidth = topology.nvlink_bandwidth or wiring.bandwidth
    if not bandwidth:
        return wiring
    gpus = max(wiring.gpus, topology.gpus or 0) if form == wiring.form else topology.gpus or 8
    generation = topology.nvlink_generation or wiring.generation or 3
    return wiring._replace(form=form, generation=generation, bandwidth=bandwidth, gpus=max(gpus, 2))


def most_gpus(wiring: Wiring) -> float:
    """The most GPUs in any such machine that is sold."""
    return {"own": math.inf, "loopback": math.inf, "pairs": _MOST_ON_PCIE}.get(wiring.form, wiring.gpus)


def describe(wiring: Wiring, gpus: int) -> str:
    pcie = f"PCIe {wiring.pcie_generation}{'' if wiring.p2p else ' without P2P'}"
    nvlink = f"NVLink {wiring.generation}"
    if wiring.form == "pairs" and gpus > 2:
        pairs = _PAIRS.get(gpus // 2, f"{gpus // 2:,} bridged pairs")
        return f"{pairs}{' and a lone GPU' if gpus % 2 else ''}, {pcie} between them"
    return {
        "pcie": pcie,
        "pairs": f"{nvlink} bridge",
        "cube-mesh": f"{nvlink} cube mesh",
        "mesh": f"{nvlink} direct mesh",
        "switch": f"{nvlink} through NVSwitch",
        "xgmi": "xGMI direct mesh",
        "loopback": "sockets within the host",
        "own": f"a link of {wiring.bandwidth / 1e9:g} GB/s and {wiring.latency * 1e6:g} µs a hop",
    }[wiring.form]


def nominal_bandwidth(wiring: Wiring, ranks: int) -> float:
    if wiring.form == "loopback":
        return link_constants().gloo_bandwidth
    return (
        link_constants().pcie_nominal[wiring.pcie_generation] if wiring.on_pcie(ranks) else wiring.bandwidth
    )


def _pcie_ring_rate(wiring: Wiring, op: str, ranks: int) -> float:
    constants = link_constants()
    share = (constants.pcie_ring_share if wiring.p2p else constants.staged_ring_share)[ranks > 2]
    if wiring.form == "pairs" and ranks % 2 == 0:
        share = min(2 * share, constants.one_way_share)  # every other hop is a bridge
    if op in ONE_WAY:
        # A chain has no hop back to its start: two GPUs load one direction only, and longer chains load the
        # links that GPUs share one way but those of the GPUs in the middle both ways.
        share = constants.one_way_share if ranks == 2 else math.sqrt(share * constants.one_way_share)
    return share * wiring.pcie_rate


def ring_rate(wiring: Wiring, op: str, ranks: int) -> float:
    """Bus bandwidth of large messages. On NVLink it is nominal: the curves supply the efficiency."""
    constants = link_constants()
    if wiring.on_pcie(ranks):
        return _pcie_ring_rate(wiring, op, ranks)
    share = 1.0
    if wiring.form == "cube-mesh":
        share = constants.cube_mesh_share[min(wiring.generation, 2)][min(ranks, 8) - 2]
    elif wiring.form in ("mesh", "xgmi"):
        share = min(1.0, (ranks - 1) / (wiring.gpus - 1))  # links to absent GPUs lie idle
    elif wiring.form == "switch" and reduces_in_switch(wiring, op, ranks):
        share = constants.in_switch_share * bus_factor(op, ranks)
    elif wiring.form in ("switch", "pairs") and ranks < 4 and op not in ONE_WAY:
        share = constants.switch_ring_share[ranks - 2]
    return share * wiring.bandwidth


def reduces_in_switch(wiring: Wiring, op: str, ranks: int) -> bool:
    """NVLS: from Hopper on, and faster than the ring beyond four GPUs."""
    return wiring.form == "switch" and wiring.generation >= 4 and op == "allreduce" and ranks > 4


def ring_steps(op: str, ranks: int) -> int:
    return (2 if op == "allreduce" else 1) * (ranks - 1)


def hop_seconds(wiring: Wiring, ranks: int) -> float:
    constants = link_constants()
    if wiring.form == "own":
        return wiring.latency
    return constants.pcie_hop_seconds if wiring.on_pcie(ranks) else constants.nvlink_hop_seconds


def ring_terms(wiring: Wiring, op: str, ranks: int) -> tuple[float, float]:
    """Latency and seconds per byte, as in NCCL's ncclTopoTuneModel."""
    base = 0.0 if wiring.form == "own" else link_constants().base_seconds
    latency = base + ring_steps(op, ranks) * hop_seconds(wiring, ranks)
    return latency, bus_factor(op, ranks) / ring_rate(wiring, op, ranks)
