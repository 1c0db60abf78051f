"""Puts a scenario's GPUs into nodes, and names the network between them if the user did not."""

from __future__ import annotations

import math
from collections.abc import Iterator

from emulator.common.errors import InputError
from emulator.common.text import plural
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.hardware.mesh import Nodes
from emulator.hardware.names import CALIBRATED, MAX_GPUS, parse_network
from emulator.hardware.topology import MOST_ON_PCIE
from emulator.hardware.usual import host_count, host_gpus, is_rack, usual_network, usual_node_gpus
from emulator.scenario.fields import Scenario
from emulator.scenario.gpu import DEFAULT_GPU, gpu_name, gpu_named, known_gpu
from emulator.scenario.sources import calibration_of, trace_of


def _gpus(asked: Scenario) -> int | None:
    """A split model needs the GPUs of one copy, at least."""
    per_node = asked.gpus_per_node
    if asked.gpus or not asked.is_split or isinstance(per_node, str) or (per_node and asked.nodes):
        return asked.gpus
    return math.lcm(asked.replica_gpus, (asked.pp or 1) * (asked.ep or 1), per_node or 1)


def node_sizes(asked: Scenario) -> tuple[int, ...]:
    """Gives the GPUs in each node, the fullest first, for a scenario that went through `in_nodes`."""
    gpus, nodes, per_node = _gpus(asked), asked.nodes, asked.gpus_per_node
    if isinstance(per_node, str):
        sizes = tuple(sorted(map(int, per_node.split("+")), reverse=True))
    elif per_node:
        gpus = gpus or per_node * (nodes or 1)
        if gpus > MAX_GPUS:
            raise InputError(f"{gpus:,} GPUs are past the limit of {MAX_GPUS:,}. Use fewer.", "--nodes")
        full, rest = divmod(gpus, per_node)
        sizes = (per_node,) * full + (rest,) * bool(rest)
    else:
        gpus, nodes = gpus or 1, nodes or 1
        if nodes > gpus:
            cause = f"{nodes:,} nodes are more than {plural(gpus, 'GPU')}. --gpus is the total over all nodes"
            raise InputError(f"{cause}: give at least {nodes:,}.", "--nodes")
        size, larger = divmod(gpus, nodes)
        return (size + 1,) * larger + (size,) * (nodes - larger)
    if (gpus or sum(sizes)) != sum(sizes) or (nodes or len(sizes)) != len(sizes):
        cause = f"{per_node} per node makes {plural(sum(sizes), 'GPU')} in {plural(len(sizes), 'node')}"
        raise InputError(f"{cause}, which --gpus or --nodes contradicts. Leave one out.", "--gpus-per-node")
    return sizes


def nodes_of(asked: Scenario) -> Nodes:
    return Nodes(node_sizes(asked), asked.nodes_per_switch or 1, asked.oversubscription or 1.0)


def in_nodes(
    asked: Scenario, gpu: Gpu, calibration: Calibration | None, recorded_gpus: int = 1
) -> tuple[Scenario, list[str]]:
    """Spreads more GPUs than a usual node holds over several, and says what was assumed."""
    known, notes, sizes = calibration or Calibration(), [], node_sizes(asked)
    has_network = asked.network or known.network or any(curve.nodes > 1 for curve in known.curves)
    gpus, noun = sum(sizes), "rack" if is_rack(gpu) else "node"
    # A launch file counts a rack's trays as nodes. No tray has more than two adapters for each GPU.
    like_trays = sizes[1:] and is_rack(gpu) and sizes[0] == host_gpus(gpu, sizes[0])
    if like_trays and (not has_network or (_adapters(asked) or 0) > 2 * host_gpus(gpu, gpus)):
        notes.append(
            f"NVLink joins the {gpu.label}'s hosts, so these {len(sizes):,} are taken to be trays of a rack, and a "
            "node is the rack. If a network joins them instead, give one tray's adapters as --network."
        )
        asked = asked.updated(gpus=gpus, nodes=None, gpus_per_node=None)
    if gpus > 1 and not (asked.nodes or asked.gpus_per_node):
        measured = max([known.topology.gpus or 0, *(curve.gpus // curve.nodes for curve in known.curves)])
        size = usual_node_gpus(gpu, gpus) if is_rack(gpu) else max(usual_node_gpus(gpu), measured)
        if gpus > size and (asked.network or gpus > _most_in_one_node(asked, gpu, known, recorded_gpus)):
            asked = asked.updated(gpus_per_node=size)
            if not has_network:
                network = usual_network(gpu, size)
                asked = asked.updated(network=network.name)
                notes.append(
                    f"{gpus:,} GPUs are taken to be {-(-gpus // size):,} {noun}s of {size} on "
                    f"{network.described(noun)}, as is usual for the {gpu.label}. "
                    "If yours differ, give --network and --gpus-per-node."
                )
    return asked, [*notes, *_surprises(asked, gpu)]


def _adapters(asked: Scenario) -> int | None:
    return parse_network(asked.network).nics if asked.network and asked.network != CALIBRATED else None


def _most_in_one_node(asked: Scenario, gpu: Gpu, calibration: Calibration, recorded_gpus: int) -> float:
    """One process, or a link that no cluster's nodes have, asks for one node of any size."""
    other_link = asked.link not in (None, "nvlink", "nvswitch", "xgmi", CALIBRATED)
    on_sockets = gpu.is_cpu or (calibration.link == "loopback" and asked.backend != "nccl")
    # A recording does not say what its nodes were, and its link is whatever joined all its GPUs.
    if asked.strategy == "dp" or other_link or on_sockets or recorded_gpus > usual_node_gpus(gpu):
        return math.inf
    if asked.link == "nvswitch" and gpu.nvlink:
        return gpu.nvlink.gpus
    return MOST_ON_PCIE if gpu.usual_link.startswith("pcie") else 0


def _surprises(asked: Scenario, gpu: Gpu) -> Iterator[str]:
    sizes = node_sizes(asked)
    if asked.network and not sizes[1:] and sizes[0] > 1 and not (asked.nodes or asked.gpus_per_node):
        yield "--network has no effect on one node. Add --nodes or --gpus-per-node."
    if (asked.oversubscription or 1) > 1 and len(sizes) <= (asked.nodes_per_switch or 1):
        yield "--oversubscription has no effect here, because all the GPUs are under one switch."
    trays = sizes[0] / host_gpus(gpu, sizes[0])
    if trays > 1 and asked.strategy == "dp":
        yield "One process cannot reach the GPUs of other trays, so this is hypothetical. Use --strategy ddp."
    if sizes[1:] and (_adapters(asked) or trays) < trays:
        yield (
            f"--network counts the adapters of a whole rack, and {asked.network} has fewer than one a tray. "
            f"The usual is {usual_network(gpu, sizes[0]).name}."
        )


def hosts_and_nodes(asked: Scenario) -> tuple[int, tuple[int, ...]]:
    """Counts the hosts and gives the node sizes of a scenario as it was asked."""
    calibration, trace = calibration_of(asked), trace_of(asked) if asked.trace else None
    gpu = known_gpu(gpu_name(asked, trace, calibration), calibration) or gpu_named(DEFAULT_GPU)
    sizes = node_sizes(in_nodes(asked, gpu, calibration, trace.world_size if trace else 1)[0])
    return host_count(gpu, sizes), sizes
