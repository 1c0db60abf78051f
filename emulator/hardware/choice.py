"""Decides which link and network a request means, and which of a calibration's measurements apply to them."""

from __future__ import annotations

from typing import NamedTuple

from emulator.common.errors import InputError
from emulator.hardware.calibration import UNCALIBRATED, Calibration, Curve, NetworkModel
from emulator.hardware.gpus import Gpu, gpu_of
from emulator.hardware.names import CALIBRATED, COLLECTIVES, Network, check_link, check_network, parse_network
from emulator.hardware.network import apparent_network, network_model
from emulator.hardware.node import Node
from emulator.hardware.topology import Wiring, as_measured, resolve_link


class LinkChoice(NamedTuple):
    name: str
    node: Node
    warning: str | None = None
    calibration: Calibration = UNCALIBRATED
    """The calibration, if it was made for this link."""
    host: Calibration = UNCALIBRATED
    """The calibration, if its copies from the host still hold."""
    measured_node: Node | None = None
    """The node that the calibration measured, whether or not it is this one."""


class NetworkChoice(NamedTuple):
    name: str
    network: Network
    model: NetworkModel
    curves: tuple[Curve, ...] = ()
    calibration: Calibration = UNCALIBRATED
    """The calibration, if it was made for this network."""


def _node(gpu: Gpu, wiring: Wiring, backend: str, curves: tuple[Curve, ...] = ()) -> Node:
    gloo = gpu.is_cpu or wiring.form == "loopback"
    return Node(wiring, "gloo" if gloo else backend, not gpu.is_cpu, curves)


def _preset_link(gpu: Gpu, link: str | None, gpus: int, backend: str) -> LinkChoice:
    name = gpu.pcie_link if link == "pcie" else link or gpu.usual_link
    wiring, warning = resolve_link(gpu, name, gpus)
    return LinkChoice(name, _node(gpu, wiring, backend), warning)


def is_loopback(link: str | None, calibration: Calibration | None) -> bool:
    """Tells whether `link`, a checked spelling, asks for gloo's sockets between processes."""
    return (calibration.link if calibration and link == CALIBRATED else link) == "loopback"


def measured_only_gloo(calibration: Calibration | None) -> bool:
    """Only allreduce counts: without NCCL, DataParallel's copies are still stored as its broadcast and reduce."""
    curves = calibration.curves if calibration else ()
    return {curve.backend for curve in curves if curve.op == "allreduce"} == {"gloo"}


def usual_backend(gpu: Gpu, link: str | None, calibration: Calibration | None) -> str:
    """GPUs that were calibrated on gloo alone have no NCCL. A host without GPUs says nothing about that."""
    on_gpus = calibration is not None and calibration.link != "loopback" and calibration.gpu != "cpu"
    gloo = gpu.is_cpu or is_loopback(link, calibration) or (on_gpus and measured_only_gloo(calibration))
    return "gloo" if gloo else "nccl"


def choose_link(
    gpu: Gpu, link: str | None, gpus: int, backend: str, calibration: Calibration | None
) -> LinkChoice:
    """`link` is a checked spelling, and `gpus` the count in the fullest node."""
    if calibration is None:
        if link == CALIBRATED:
            raise InputError("`calibrated` needs a calibration. Add --calibration FILE, or name a link.")
        return _preset_link(gpu, link, gpus, backend)
    measured_gpu = gpu_of(calibration) or gpu  # the topology and curves hold even if it is unknown
    name = check_link(calibration.link or CALIBRATED)
    name = measured_gpu.usual_link if name == CALIBRATED else name
    gpus = max(
        gpus, calibration.topology.gpus or 0, *(curve.gpus // curve.nodes for curve in calibration.curves)
    )
    named = resolve_link(measured_gpu, name, gpus)[0]
    found = as_measured(named, calibration.topology)
    node = _node(gpu, found, backend, calibration.curves)
    if link is None and found.form == "loopback" and backend == "nccl" and not gpu.is_cpu:
        warning = f"The calibration measured gloo between processes, so the {gpu.label}'s link is a preset."
        return _preset_link(gpu, None, gpus, backend)._replace(warning=warning)
    if link is None or link in (CALIBRATED, name) or resolve_link(gpu, link, gpus)[0] in (named, found):
        name = link or (CALIBRATED if node.curves else name)
        return LinkChoice(name, node, None, calibration, calibration, node)
    other = _preset_link(gpu, link, gpus, backend)
    asked = other.node.wiring
    same_slots = (asked.pcie_generation, asked.pcie_lanes) == (named.pcie_generation, named.pcie_lanes)
    if same_slots and found.measured_pcie_rate:
        slots = asked._replace(
            pcie_generation=found.pcie_generation,
            pcie_lanes=found.pcie_lanes,
            measured_pcie_rate=found.measured_pcie_rate,
            desktop=False,
        )
        other = other._replace(node=_node(gpu, slots, backend))
    return other._replace(host=calibration if same_slots else UNCALIBRATED, measured_node=node)


def choose_network(network: str | None, gloo: bool, calibration: Calibration | None) -> NetworkChoice:
    """`network` is a checked spelling."""
    known = calibration or UNCALIBRATED
    own = check_network(known.network or CALIBRATED)
    if network is not None and network not in (CALIBRATED, own):
        other = parse_network(network)
        return NetworkChoice(network, other, network_model(other.kind, gloo))
    curves = [curve for curve in known.curves if curve.nodes > 1 and curve.op in COLLECTIVES]
    if own == CALIBRATED and not curves:
        cause = ", and the calibration has none" if calibration else ""
        raise InputError(
            f"several nodes need a network{cause}. Add one, like --network eth-25g or ib-8x200g."
        )
    resolved = apparent_network(curves) if own == CALIBRATED else parse_network(own)
    model = known.network_model or network_model(resolved.kind, gloo)
    usable = tuple(curve for curve in curves if (curve.backend == "gloo") == gloo)
    return NetworkChoice(own, resolved, model, usable, known)
