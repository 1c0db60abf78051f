"""Works out which link a machine has from what was measured on it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec.structs import replace

from emulator.calibrate.curves import rounded
from emulator.common.units import MIB
from emulator.hardware.calibration import Curve, Form, Topology
from emulator.hardware.gpus import Gpu
from emulator.hardware.names import RINGS, bus_factor
from emulator.hardware.presets import link_constants

_LARGE = 16 * MIB
_LINKS_TO_A_SWITCH = 8  # no direct mesh of three or more GPUs has this many links between two of them


def identify_link(
    gpu: Gpu | None, topology: Topology, curves: Sequence[Curve]
) -> tuple[str | None, Topology]:
    """The link's name, if anything shows it, and the topology with its form and PCIe rate filled in.

    `topology` brings what was read off the machine: any of `paths`, `p2p` and the peer matrices.
    """
    constants = link_constants()
    peers = topology.peer_bandwidth
    hops = [rate for i in range(len(peers) - 1) if (rate := peers[i][i + 1])]
    local = [
        each for each in curves if each.nodes == 1 and each.backend == "nccl" and each.bytes[-1] >= _LARGE
    ]
    rings = [_rate(each) * bus_factor(each.op, each.gpus) for each in local if each.op in RINGS]
    form = _form_of_paths(topology.paths, gpu) or _form_of_rates(max(hops + rings, default=0.0), gpu)

    pcie = next((_rate(each) for each in local if each.op == "copy-pinned"), None)
    p2p = topology.p2p
    if pcie is None and hops and form == "pcie":
        pcie = min(hops) / (constants.staged_peer_share if p2p is False else 1.0)
    generation = None
    if pcie:
        rate = pcie = rounded(max(pcie, 1e3), 4)
        generation = min(
            constants.pcie_copy, key=lambda each: abs(math.log(constants.pcie_copy[each] / rate))
        )
    if form != "pcie":
        p2p = None  # the access may be NVLink's, which says nothing about PCIe
    gpus = max(len(topology.paths), len(peers)) or topology.gpus
    topology = replace(
        topology, gpus=gpus, form=form, pcie_generation=generation, pcie_bandwidth=pcie, p2p=p2p
    )
    if form != "pcie":
        return ("xgmi" if form == "xgmi" else "nvlink") if form else None, topology
    if gpu:
        generation, p2p = generation or gpu.pcie_generation, gpu.p2p if p2p is None else p2p
    return f"pcie{generation}{'-nop2p' if p2p is False else ''}" if generation else "pcie", topology


def _rate(curve: Curve) -> float:
    return curve.bytes[-1] / curve.seconds[-1]


def _form_of_paths(paths: Sequence[str], gpu: Gpu | None) -> Form | None:
    if len(paths) < 2:
        return None
    links = [[int(code[2:]) for code in row.split() if code.startswith("NV")] for row in paths]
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


def _form_of_rates(fastest: float, gpu: Gpu | None) -> Form | None:
    """Only NVLink beats PCIe's line rate. Two GPUs of a direct mesh have one link, and may stay below it."""
    if not fastest:
        return None
    nominal = link_constants().pcie_nominal
    limit, fast = nominal[gpu.pcie_generation if gpu else max(nominal)], gpu.nvlink if gpu else None
    if fast and fast.form in ("mesh", "xgmi"):
        limit = min(limit, fast.gb_per_s * 1e9 / (fast.gpus - 1) / 2)
    return "pcie" if fastest <= limit else fast.form if fast else "switch"
