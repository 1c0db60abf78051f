"""Works out which link a machine has from what was measured on it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import permutations
from statistics import median
from typing import TypeVar, get_args

from msgspec.structs import replace

from emulator.calibrate.curves import rounded
from emulator.calibrate.findings import Access
from emulator.common.units import MIB
from emulator.hardware.calibration import Curve, Form, P2pLevel, Topology
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.hardware.interconnect import build_interconnect
from emulator.hardware.names import COLLECTIVES, Lanes, Pcie, bus_factor
from emulator.hardware.presets import link_constants
from emulator.hardware.topology import nvlinks
from emulator.hardware.usual import host_gpus, is_rack, usual_network, usual_node_gpus

T = TypeVar("T")

_LARGE = 16 * MIB
_LINKS_TO_A_SWITCH = 8  # no direct mesh of three or more GPUs has this many links between two of them
_IN_SWITCH_GAIN = 1.15  # an allreduce inside NVSwitch shows a bus bandwidth above the link's rate
# The commonest GPU with this form of NVLink and so many links.
_SOLD_WITH = {("cube-mesh", 4): "p100", ("cube-mesh", 6): "v100", ("switch", 6): "v100-sxm3"}
_SOLD_WITH |= {("switch", 8): "a800", ("switch", 18): "h100", ("mesh", 18): "h100", ("pairs", 18): "h100"}
_SOLD_WITH |= {("pairs", 1): "rtx-2080", ("pairs", 2): "rtx-2080-ti", ("pairs", 4): "rtx-3090"}
# NCCL_P2P_LEVEL's spellings, as in ncclGetLevel. The numbers are its old ones.
_LEVELS: dict[str, P2pLevel] = {name: name for name in get_args(P2pLevel)}
_LEVELS |= {"NVB": "NVL", "PXN": "PXB"}
_LEVELS |= {"0": "LOC", "1": "PIX", "2": "PXB", "3": "PHB", "4": "SYS", "5": "SYS"}


def p2p_level(settings: Mapping[str, str]) -> P2pLevel | None:
    """Gives what NCCL's environment variables make of its P2P level."""
    if settings.get("NCCL_P2P_DISABLE", "").strip() == "1":
        return "LOC"
    return _LEVELS.get(settings.get("NCCL_P2P_LEVEL", "").strip().upper())


def likely_gpu(topology: Topology, curves: Sequence[Curve]) -> Gpu | None:
    """Gives a GPU that could have produced output which names none, where the default A100 could not."""
    form = _form_of_paths(topology, None)
    rows = nvlinks(topology, math.inf)
    links = max(map(max if form == "switch" else sum, rows), default=0)
    sold = _SOLD_WITH.get((form or "", links))
    fastest = max([*_peer_rates(topology).values(), _bus_rate(curves) / _IN_SWITCH_GAIN])
    for gpu in map(find_gpu, (sold or "a100", "h100", "b200")):
        if gpu.nvlink and fastest <= gpu.nvlink.gb_per_s * 1e9:
            break
    return None if gpu.name == "a100" else gpu


def in_racks(gpu: Gpu | None, curve: Curve) -> Curve:
    """A log counts hosts. If their pace is nearer to a rack's NVLink than to a network's, a node is the rack."""
    local = -(-curve.gpus // curve.nodes)
    if not gpu or not is_rack(gpu) or curve.nodes == 1 or local > host_gpus(gpu, local):
        return curve

    def misfit(nodes: int) -> float:
        size = -(-curve.gpus // nodes)
        machine = build_interconnect(gpu, None, (size,) * nodes, usual_network(gpu, size).name)
        return abs(math.log(machine.collective_seconds(curve.op, curve.bytes[-1]) / curve.seconds[-1]))

    racks = -(-curve.gpus // usual_node_gpus(gpu, curve.gpus))
    return replace(curve, nodes=min(curve.nodes, racks, key=misfit))


def identify_link(
    gpu: Gpu | None, topology: Topology, curves: Sequence[Curve], access: Access = ()
) -> tuple[str | None, Topology]:
    """Gives the link's name, if anything shows it, and the topology with its form and rates filled in.

    `topology` brings what was read off the machine: any of `paths`, the peer matrices and GPU 0's slot.
    """
    constants, peers = link_constants(), _peer_rates(topology)
    limit = _pcie_limit(gpu)
    links = nvlinks(topology, limit)
    form = _form_of_paths(topology, gpu) or _form_of_rates(peers, _bus_rate(curves), limit, gpu)

    def on_pcie(source: int, target: int) -> bool:
        if any(map(any, links)) and max(source, target) < len(links):
            return not links[source][target]
        return form in ("pcie", None)

    # Access over NVLink says nothing about PCIe.
    granted = [access[i][j] for i, j in permutations(range(len(access)), 2) if on_pcie(i, j)]
    p2p = all(granted) if granted and form in ("pcie", "pairs", None) else None
    form = form or ("pcie" if p2p is False else None)
    pcie = next((_rate(curve) for curve in _local(curves) if curve.op == "copy-pinned"), None)
    hops = [rate for (i, j), rate in peers.items() if j == i + 1 and on_pcie(i, j)]
    if pcie is None and hops and form == "pcie":
        pcie = min(hops) / (constants.staged_peer_share if p2p is False else 1.0)
    pcie = pcie and rounded(max(pcie, 1e3), 4)
    generation, lanes = _slot(pcie, topology, gpu)
    topology = replace(
        topology,
        gpus=max(len(topology.paths), len(topology.peer_bandwidth), len(access)) or topology.gpus,
        form=form,
        pcie_generation=generation,
        pcie_lanes=lanes,
        pcie_bandwidth=pcie,
        p2p=p2p,
    )
    if _bus_rate(curves) > limit and topology.nccl_p2p_level == "LOC":  # the setting was another run's
        topology = replace(topology, nccl_p2p_level=None)
    fast = [rate for pair, rate in peers.items() if not on_pcie(*pair) and rate > limit]
    # The catalogue's rate stands beside measured collectives, which need it only for ratios.
    if form in ("switch", "pairs") and fast and not (gpu and gpu.nvlink and _bus_rate(curves)):
        topology = replace(topology, nvlink_bandwidth=rounded(median(fast) / constants.nvlink_copy_share, 4))
    if form == "pairs" and _bus_rate([curve for curve in curves if curve.gpus == 2]) > limit:
        topology = _with_bridge_first(topology, links)
    if form != "pcie":
        return ("xgmi" if form == "xgmi" else "nvlink") if form else None, topology
    if gpu:
        generation, p2p = generation or gpu.pcie_generation, gpu.p2p if p2p is None else p2p
        lanes = lanes or gpu.pcie_lanes
    return Pcie(generation, None if lanes == 16 else lanes, p2p is False).name, topology


def _rate(curve: Curve) -> float:
    return curve.bytes[-1] / curve.seconds[-1]


def _local(curves: Sequence[Curve]) -> list[Curve]:
    in_node = (curve for curve in curves if curve.nodes == 1 and curve.backend == "nccl")
    return [curve for curve in in_node if curve.bytes[-1] >= _LARGE]


def _bus_rate(curves: Sequence[Curve]) -> float:
    """Gives the best bus bandwidth of any collective inside a node, or 0 if there is none."""
    collectives = (curve for curve in _local(curves) if curve.op in COLLECTIVES)
    return max((_rate(curve) * bus_factor(curve.op, curve.gpus) for curve in collectives), default=0.0)


def _peer_rates(topology: Topology) -> dict[tuple[int, int], float]:
    peers = topology.peer_bandwidth
    return {(i, j): peers[i][j] for i, j in permutations(range(len(peers)), 2) if peers[i][j]}


def _slot(rate: float | None, read: Topology, gpu: Gpu | None) -> tuple[int | None, Lanes | None]:
    """Takes the driver's generation and lanes, unless a copy beat them. Otherwise it takes those that fit."""
    constants = link_constants()
    generation, lanes = read.pcie_generation, read.pcie_lanes
    if not rate or (generation and lanes and rate <= constants.pcie_nominal[generation] * lanes / 16):
        return generation, lanes
    # Half the lanes give the rate of the generation before. Either name would do, so the lanes fall last.
    widest: Lanes = gpu.pcie_lanes if gpu else 16
    slots: list[tuple[int, Lanes]] = [(3, lanes) for lanes in get_args(Lanes) if lanes < widest]
    slots += [(name, widest) for name in constants.pcie_copy]
    return min(slots, key=lambda slot: abs(math.log(constants.pcie_copy[slot[0]] * slot[1] / 16 / rate)))


def _with_bridge_first(topology: Topology, links: Sequence[Sequence[int]]) -> Topology:
    """A sweep on two GPUs used a bridge, so a job on two gets that pair: it is renumbered as 0 and 1."""
    count = len(links)
    pair = next((pair for pair in permutations(range(count), 2) if links[pair[0]][pair[1]]), ())
    order = [*pair, *(index for index in range(count) if index not in pair)]

    def moved(rows: Sequence[Sequence[T]]) -> tuple[tuple[T, ...], ...]:
        places = order if len(rows) == count else range(len(rows))
        return tuple(tuple(rows[i][j] for j in places) for i in places)

    return replace(
        topology,
        paths=tuple(map(" ".join, moved([row.split() for row in topology.paths]))),
        peer_bandwidth=moved(topology.peer_bandwidth),
        peer_latency=moved(topology.peer_latency),
    )


def _form_of_paths(topology: Topology, gpu: Gpu | None) -> Form | None:
    paths = topology.paths
    if len(paths) < 2:
        return None
    links = [[count for count in row if count] for row in nvlinks(topology, math.inf)]
    neighbours = max(map(len, links))
    usual = gpu.nvlink.form if gpu and gpu.nvlink else None
    if not neighbours:
        return "pcie"
    if neighbours == 1:
        return usual if len(paths) == 2 and usual else "pairs"
    if min(map(len, links)) < len(paths) - 1 or len(set(links[0])) > 1:
        return "mesh" if usual == "mesh" else "cube-mesh"
    if len(paths) > 4 or links[0][0] >= _LINKS_TO_A_SWITCH:
        return "switch"
    return "cube-mesh" if usual == "cube-mesh" else "mesh"


def _pcie_limit(gpu: Gpu | None) -> float:
    """Only NVLink beats PCIe's line rate. Two GPUs of a direct mesh have one link, and may stay below it."""
    nominal = link_constants().pcie_nominal
    limit, fast = nominal[gpu.pcie_generation if gpu else max(nominal)], gpu.nvlink if gpu else None
    if fast and fast.form in ("mesh", "xgmi"):
        limit = min(limit, fast.gb_per_s * 1e9 / (fast.gpus - 1) / 2)
    return limit


def _form_of_rates(
    peers: Mapping[tuple[int, int], float], bus: float, limit: float, gpu: Gpu | None
) -> Form | None:
    fastest = max([*peers.values(), bus])
    if fastest <= limit:
        return "pcie" if fastest else None
    usual = (gpu or find_gpu("a100")).nvlink
    sources = [source for (source, _), rate in peers.items() if rate > limit]
    if sources and len(sources) < len(peers) and len(set(sources)) == len(sources):
        return "pairs"
    if usual is None:
        return "switch"
    # On a board of four without a switch, a pair has a third of the links.
    is_board = usual.form == "switch" and len(sources) == len(peers) == 12
    return "mesh" if is_board and max(peers.values()) < usual.gb_per_s * 0.4e9 else usual.form
