"""The machine that a scenario describes: its links, and how fast its host and devices are."""

from __future__ import annotations

import math

from emulator.common.errors import blaming
from emulator.costs.constants import Constants
from emulator.hardware.calibration import Calibration, MeasuredDevice
from emulator.hardware.interconnect import Interconnect, build_interconnect
from emulator.hardware.machine import BesideTraining, Machine
from emulator.scenario.completed import Completed
from emulator.scenario.nodes import nodes_of
from emulator.strategies.process import expected_maximum

_CURRENT_HOSTS_SINCE, _OLDEST_HOST_YEARS = 2022, 8


def build_machine(scenario: Completed, calibration: Calibration | None, constants: Constants) -> Machine:
    """`calibration` stands in for the scenario's own, and `constants` already hold what it measured."""
    gpu, nodes, backend = scenario.sources.gpu, nodes_of(scenario), scenario.backend
    with blaming("--network" if scenario.nodes > 1 else "--link"):
        links = build_interconnect(gpu, scenario.link, nodes.sizes, scenario.network, backend, calibration)
    host_factor = device_factor = 1.0
    if not scenario.sources.trace.measurements:
        if not (calibration and calibration.host.launch_seconds):
            age = min(max(_CURRENT_HOSTS_SINCE - gpu.year, 0), _OLDEST_HOST_YEARS) * (not gpu.is_cpu)
            host_factor = math.exp(constants.host["yearly_slowdown"] * age)
        device_factor = 1 / ((calibration and calibration.device.speed) or 1.0)
    usual_jitter = constants.parallel["consumer_jitter" if gpu.is_consumer else "jitter"]
    measured = calibration.device.jitter if calibration else None
    jitter = usual_jitter if measured is None else measured
    if links.hosts > 1:
        # This is as much more jitter between all the GPUs as would give the wait for the slowest host.
        slowest_node = constants.parallel["node_jitter"] * expected_maximum(links.hosts)
        jitter += slowest_node / expected_maximum(scenario.gpus)
    link, network = _beside_training(links, calibration, constants)
    return Machine(
        links,
        nodes,
        constants.parallel,
        host_factor,
        device_factor,
        jitter=jitter if scenario.jitter is None else scenario.jitter,
        slow_gpu=scenario.slow_gpu,
        link=link,
        network=network,
    )


def _beside_training(
    interconnect: Interconnect, calibration: Calibration | None, constants: Constants
) -> tuple[BesideTraining, BesideTraining]:
    """Gives how the link inside a node, and then the network, run beside training."""
    usual, medium = constants.parallel, interconnect.transport.replace("-", "_")
    # PCIe has one efficiency with and without P2P, so that P2P can never come out slower.
    link_class = "nvlink" if medium == "nvlink" else "pcie"
    link = BesideTraining(usual[f"{link_class}_efficiency"], usual[f"{medium}_slowdown"])
    network = BesideTraining(usual["network_efficiency"], usual["network_slowdown"])
    if interconnect.crowds_host:
        link = link._replace(efficiency=link.efficiency * usual["crowded_host_efficiency"])
    if interconnect.as_given:  # a rate that the user states is the one that training gets
        link = link._replace(efficiency=1.0)
    if interconnect.on_cpus:  # no kernel takes multiprocessors from them
        link, network = link._replace(efficiency=1.0), network._replace(efficiency=1.0)
    device = calibration.device if calibration else MeasuredDevice()
    inside, across = device.overlap_slowdown, device.network_overlap_slowdown
    if inside is not None and interconnect.link_calibrated:
        link = link._replace(slowdown=inside)
    if (across := inside if across is None else across) is not None and interconnect.network_calibrated:
        network = network._replace(slowdown=across)
    return link, network
