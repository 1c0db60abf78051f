"""How one node's GPUs are wired, and what that wiring implies for a ring."""

from __future__ import annotations

import math
import re
from itertools import combinations
from typing import NamedTuple

from emulator.hardware.calibration import Topology
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.hardware.names import ONE_WAY, bus_factor, parse_own_link, parse_pcie
from emulator.hardware.presets import link_constants

# Whose NVLink a GPU borrows when it has none of the kind that was asked for.
_LENDERS = dict.fromkeys(("kepler", "maxwell", "pascal", "volta", "turing"), "v100-sxm3")
_LENDERS |= {"ampere": "a100", "cdna2": "a100", "cpu": "a100", "blackwell": "b200"}
_PAIRS = {1: "a bridged pair", 2: "two bridged pairs", 3: "three bridged pairs", 4: "four bridged pairs"}
MOST_ON_PCIE = 10
_NVLINK = r"NV[0-9]{1,2}"
# NCCL's path types, nearest first. nvidia-smi's NODE is NCCL's PHB, and SOC is an old name of SYS.
_DISTANCES = {"LOC": 0, "NVL": 1, "PIX": 2, "PXB": 3, "PHB": 4, "NODE": 4, "SYS": 5, "SOC": 5}


class Wiring(NamedTuple):
    """`form` is a `Topology.form`, or `own` or `loopback`. `bandwidth` is the fast link's, nominal."""

    form: str
    pcie_generation: int
    p2p: bool
    generation: int = 0
    bandwidth: float = 0.0
    gpus: int = MOST_ON_PCIE
    latency: float = 0.0
    measured_pcie_rate: float | None = None
    pcie_lanes: int = 16
    nccl_p2p_gpus: float = math.inf
    """`p2p` is peer access, which copies use. NCCL uses it among at most so many GPUs; 0 rules out NVLink too."""
    nvlinks: tuple[tuple[int, ...], ...] = ()
    """The links between each two GPUs, where a calibration shows them."""
    desktop: bool = False
    """Whether the GPUs share a desktop's few lanes. A server has lanes for each."""
    scattered: bool = False
    """Whether the ranks are not the first GPUs, so that the fast links need not join them."""

    def nvlinks_between(self, source: int, target: int) -> int | None:
        return self.nvlinks[source][target] if max(source, target) < len(self.nvlinks) else None

    def bridged(self, source: int, target: int) -> bool:
        """Unless a calibration shows otherwise, bridges join 0 to 1, 2 to 3, and so on."""
        if min(source, target) < len(self.nvlinks):
            return bool(self.nvlinks_between(source, target))
        return source // 2 == target // 2

    def bridges(self, ranks: int) -> int:
        """Counts the bridges among the first so many GPUs, which are the ones that a job gets."""
        known = min(ranks, len(self.nvlinks))
        return sum(self.bridged(*pair) for pair in combinations(range(known), 2)) + (ranks - known) // 2

    def on_pcie(self, ranks: int) -> bool:
        """Tells whether NCCL's ring crosses PCIe."""
        on_bridge = ranks < 2 or (ranks == 2 and self.bridged(0, 1) and not self.scattered)
        unbridged = self.form == "pairs" and not on_bridge
        return self.form == "pcie" or unbridged or not self.nccl_p2p_gpus

    def staged(self, ranks: int) -> bool:
        """Tells whether NCCL's hops over PCIe go through host memory."""
        return not self.p2p or ranks > self.nccl_p2p_gpus

    def ring_lanes(self, ranks: int) -> float:
        """Gives the fewest lanes that a GPU has while all of them send. Boards split their lanes in halves."""
        shared = link_constants().desktop_lanes[self.pcie_generation] / (1 << (ranks - 1).bit_length())
        return min(shared, self.pcie_lanes) if self.desktop else self.pcie_lanes

    @property
    def pcie(self) -> Wiring:
        """Gives the same machine without its fast link."""
        return self._replace(
            form="pcie", generation=0, bandwidth=0.0, gpus=MOST_ON_PCIE, latency=0.0, nvlinks=()
        )

    @property
    def pcie_rate(self) -> float:
        usual = link_constants().pcie_copy[self.pcie_generation] * self.pcie_lanes / 16
        return self.measured_pcie_rate or usual

    @property
    def pcie_nominal(self) -> float:
        return link_constants().pcie_nominal[self.pcie_generation] * self.pcie_lanes / 16


def resolve_link(gpu: Gpu, link: str, gpus: int) -> tuple[Wiring, str | None]:
    """Gives the wiring that a checked link name means for a node of `gpus`, and a warning if none such is sold."""
    few = gpus <= link_constants().desktop_gpus
    plain = Wiring(
        "pcie", gpu.pcie_generation, gpu.p2p, pcie_lanes=gpu.pcie_lanes, desktop=few and gpu.is_consumer
    )
    unsold = f"No {gpu.label} machine is sold with {link}; this one is hypothetical."
    if own := parse_own_link(link):
        return plain._replace(form="own", bandwidth=own.bandwidth, latency=own.latency), None
    if link == "loopback":
        return plain._replace(form="loopback"), None
    if pcie := parse_pcie(link):
        usual = "desktop" if few and (gpu.is_consumer or pcie.without_p2p) and pcie.lanes != 16 else "server"
        wiring = plain._replace(
            pcie_generation=pcie.generation or gpu.pcie_generation,
            pcie_lanes=pcie.lanes or gpu.pcie_lanes,
            p2p=not pcie.without_p2p and bool(pcie.generation or gpu.p2p),
            desktop=(pcie.host or usual) == "desktop",
        )
        fits = wiring.pcie_generation <= gpu.pcie_generation and wiring.pcie_lanes <= gpu.pcie_lanes
        sold = fits and (gpu.p2p or not wiring.p2p)
        own_link = f"{gpu.pcie_link}-{pcie.host}" if pcie.host else gpu.pcie_link
        return wiring, None if sold else f"{unsold} Its own is {own_link}."
    fast = gpu.nvlink
    forms = {"xgmi": ["xgmi"], "nvswitch": ["switch"], "nvlink": ["pairs", "cube-mesh", "mesh", "switch"]}
    sold = fast is not None and fast.form in forms[link]
    if fast is None or not sold:
        fast = find_gpu("mi300x" if link == "xgmi" else _LENDERS.get(gpu.generation, "h100")).nvlink
        assert fast is not None
        # GPUs that usually sit in a mesh were also sold behind NVSwitch.
        meshed = gpu.nvlink is not None and gpu.nvlink.form in ("cube-mesh", "mesh")
        sold = link == "nvswitch" and meshed and gpu.generation != "pascal"
    wiring = plain._replace(
        form=fast.form, generation=fast.generation, bandwidth=fast.gb_per_s * 1e9, gpus=fast.gpus
    )
    return wiring, None if sold else unsold


def nccl_p2p_gpus(topology: Topology) -> float:
    """Counts the first GPUs among which NCCL uses P2P, as ncclTopoCheckP2p decides it."""
    if topology.nccl_p2p_level == "LOC":
        return 0
    limit = _DISTANCES[topology.nccl_p2p_level or "PXB"]
    for gpu, row in enumerate(topology.paths):
        if any(_DISTANCES.get(code, 0) > limit for code in row.split()[:gpu]):
            return max(gpu, 2 if topology.amd_host and not topology.nccl_p2p_level else 1)
    return 1 if topology.nccl_p2p_level == "NVL" else math.inf


def nvlinks(topology: Topology, pcie_nominal: float) -> tuple[tuple[int, ...], ...]:
    """Counts each pair's links from nvidia-smi's codes, or as 1 where a copy was faster than PCIe allows."""
    if topology.paths:
        codes = (row.split() for row in topology.paths)
        return tuple(
            tuple(int(code[2:]) if re.fullmatch(_NVLINK, code) else 0 for code in row) for row in codes
        )
    rates = enumerate(topology.peer_bandwidth)
    return tuple(tuple(int(i != j and rate > pcie_nominal) for j, rate in enumerate(row)) for i, row in rates)


def as_measured(wiring: Wiring, topology: Topology) -> Wiring:
    """Corrects the wiring by whatever a calibration found."""
    form = topology.form or wiring.form
    wiring = wiring._replace(
        pcie_generation=topology.pcie_generation or wiring.pcie_generation,
        measured_pcie_rate=topology.pcie_bandwidth,
        pcie_lanes=topology.pcie_lanes or wiring.pcie_lanes,
        p2p=wiring.p2p if topology.p2p is None else topology.p2p,
        desktop=wiring.desktop and not (topology.pcie_lanes or topology.pcie_bandwidth),
    )
    if form in ("own", "loopback"):
        return wiring
    wiring = wiring._replace(nccl_p2p_gpus=nccl_p2p_gpus(topology))
    if form == "pcie":
        return wiring.pcie._replace(gpus=max(topology.gpus or 0, MOST_ON_PCIE))
    bandwidth = topology.nvlink_bandwidth or wiring.bandwidth
    if not bandwidth:
        return wiring
    gpus = max(wiring.gpus, topology.gpus or 0) if form == wiring.form else topology.gpus or 8
    generation = topology.nvlink_generation or wiring.generation or 3
    links = nvlinks(topology, wiring.pcie_nominal) if topology.paths or form == "pairs" else ()
    return wiring._replace(
        form=form,
        generation=generation,
        bandwidth=bandwidth,
        gpus=max(gpus, 2),
        nvlinks=links if any(map(any, links)) else (),
    )


def describe(wiring: Wiring, gpus: int) -> str:
    pcie = f"PCIe {wiring.pcie_generation}{f' x{wiring.pcie_lanes}' if wiring.pcie_lanes < 16 else ''}"
    if not wiring.p2p:
        pcie += " without P2P"
    elif gpus > 1 and wiring.staged(gpus):
        pcie += " (NCCL through host memory)"
    host = ", in a desktop" if wiring.desktop else ", in a server"
    if (lanes := wiring.ring_lanes(gpus)) < wiring.pcie_lanes:
        host += f" with {lanes:.2g} lanes each"
    nvlink = f"NVLink {wiring.generation}"
    if wiring.form == "pairs" and gpus > 2 and wiring.nccl_p2p_gpus and (count := wiring.bridges(gpus)):
        pairs, rest = _PAIRS.get(count, f"{count:,} bridged pairs"), gpus - 2 * count
        lone = "" if rest <= 0 else " and a lone GPU" if rest == 1 else f" and {rest:,} lone GPUs"
        return f"{pairs}{lone}, {pcie} between them{host}"
    if wiring.on_pcie(gpus):
        return pcie + host * (gpus > 1)
    return {
        "pairs": f"{nvlink} bridge",
        "cube-mesh": f"{nvlink} cube mesh",
        "mesh": f"{nvlink} direct mesh",
        "switch": f"{nvlink} through NVSwitch",
        "xgmi": "xGMI direct mesh",
        "loopback": "sockets within the host",
        "own": f"a link of {wiring.bandwidth / 1e9:g} GB/s and {wiring.latency * 1e6:g} µs a hop",
    }[wiring.form]


def wiring_warning(wiring: Wiring, gpus: int) -> str | None:
    """Warns of more GPUs than any such machine has, or of a job on two that misses the machine's bridges."""
    most = {"own": math.inf, "loopback": math.inf, "pairs": MOST_ON_PCIE}.get(wiring.form, wiring.gpus)
    if gpus > most:
        return f"No machine is sold with {gpus:,} GPUs on {describe(wiring, 1)}; this one is hypothetical."
    if wiring.form != "pairs" or gpus != 2 or wiring.bridged(0, 1):
        return None
    pairs = (pair for pair in combinations(range(len(wiring.nvlinks)), 2) if wiring.bridged(*pair))
    first, second = next(pairs, (0, 0))
    advice = f" To use a bridge, calibrate and train with CUDA_VISIBLE_DEVICES={first},{second}."
    return f"A job on two GPUs gets 0 and 1, which no bridge joins.{advice if second else ''}"


def nominal_bandwidth(wiring: Wiring, ranks: int) -> float:
    if wiring.form == "loopback":
        return link_constants().gloo_bandwidth
    return wiring.pcie_nominal if wiring.on_pcie(ranks) else wiring.bandwidth


def _pcie_ring_rate(wiring: Wiring, op: str, ranks: int) -> float:
    constants, staged = link_constants(), wiring.staged(ranks)
    if op in ONE_WAY and ranks == 2:  # the two load one direction only, as a copy does
        return (constants.staged_peer_share if staged else constants.one_way_share) * wiring.pcie_rate
    paired = wiring.form == "pairs" and not wiring.scattered and 2 * wiring.bridges(ranks) == ranks
    if paired and not staged and op != "all-to-all":
        # Every other hop is a bridge, so each GPU loads its lanes one way. Host memory is no faster for that.
        share = constants.one_way_share
    elif op in ONE_WAY:
        # A chain has no hop back to its start. It loads shared links one way, and the middle GPUs' both ways.
        share = math.sqrt(constants.pcie_ring_share[1] * constants.one_way_share)
    else:
        share = constants.staged_ring_share if staged else constants.pcie_ring_share[ranks > 2]
    return share * wiring.pcie_rate * wiring.ring_lanes(ranks) / wiring.pcie_lanes


def ring_rate(wiring: Wiring, op: str, ranks: int) -> float:
    """Gives the bus bandwidth of large messages. On NVLink it is nominal: the curves supply the efficiency."""
    constants = link_constants()
    if wiring.on_pcie(ranks):
        return _pcie_ring_rate(wiring, op, ranks)
    share = 1.0
    ranks = 2 if op == "send" else ranks  # it uses only the links to the next GPU
    if wiring.form == "cube-mesh":
        shares = constants.cube_mesh_all_to_all_share if op == "all-to-all" else constants.cube_mesh_share
        share = shares[min(wiring.generation, 2)][0 if wiring.scattered else min(ranks, 8) - 2]
    elif wiring.form in ("mesh", "xgmi"):
        share = min(1.0, (ranks - 1) / (wiring.gpus - 1))  # links to absent GPUs lie idle
    elif wiring.form == "switch" and reduces_in_switch(wiring, op, ranks):
        share = constants.in_switch_share * bus_factor(op, ranks)
    elif wiring.form in ("switch", "pairs") and ranks < 4 and op not in ONE_WAY:
        share = constants.switch_ring_share[ranks - 2]
    return share * wiring.bandwidth


def reduces_in_switch(wiring: Wiring, op: str, ranks: int) -> bool:
    """NVLS came with Hopper, and is faster than the ring beyond four GPUs."""
    in_use = wiring.form == "switch" and not wiring.on_pcie(ranks)
    return in_use and wiring.generation >= 4 and op == "allreduce" and ranks > 4


def ring_steps(op: str, ranks: int) -> int:
    return 1 if op == "send" else (2 if op == "allreduce" else 1) * (ranks - 1)


def ring_terms(wiring: Wiring, op: str, ranks: int) -> tuple[float, float]:
    """Gives the latency and the seconds per byte, as in NCCL's ncclTopoTuneModel."""
    constants = link_constants()
    hop = constants.pcie_hop_seconds if wiring.on_pcie(ranks) else constants.nvlink_hop_seconds
    base, hop = (0.0, wiring.latency) if wiring.form == "own" else (constants.base_seconds, hop)
    latency = base + ring_steps(op, ranks) * hop
    return latency, bus_factor(op, ranks) / ring_rate(wiring, op, ranks)
