"""The machine that a scenario describes: its links, and how fast its host and devices are."""

from __future__ import annotations

import math

from emulator.common.errors import InputError
from emulator.costs.constants import Constants
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.hardware.interconnect import build_interconnect
from emulator.scenario.defaults import node_sizes
from emulator.scenario.fields import Scenario
from emulator.strategies.job import Machine
from emulator.trace.schema import Trace

_CURRENT_HOSTS_SINCE, _OLDEST_HOST_YEARS = 2023, 4


def build_machine(
    s: Scenario, gpu: Gpu, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Machine:
    sizes = node_sizes(s)
    try:
        interconnect = build_interconnect(gpu, s.link, sizes, s.network, s.backend or "nccl", calibration)
    except InputError as error:
        raise error.at("--network" if len(sizes) > 1 else "--link") from None
    medium = "network" if len(sizes) > 1 else interconnect.transport.replace("-", "_")
    # PCIe has one efficiency with and without P2P, so that P2P can never come out slower.
    on_pcie = medium in ("pcie", "host_memory")
    link_class = f"pcie{min(interconnect.pcie_generation, 4)}" if on_pcie else medium
    # DataParallel's collectives have the GPUs to themselves, as those of the sweeps behind the presets did.
    as_swept = s.strategy == "dp" or interconnect.basis != "preset"
    host_factor = device_factor = 1.0
    if not trace.measurements:
        if not (calibration and calibration.host.launch_seconds):
            age = min(max(_CURRENT_HOSTS_SINCE - gpu.year, 0), _OLDEST_HOST_YEARS) * (not gpu.is_cpu)
            host_factor = math.exp(constants.host["yearly_slowdown"] * age)
        device_factor = 1 / ((calibration and calibration.device.speed) or 1.0)
    slowdown = calibration.device.overlap_slowdown if calibration and interconnect.as_calibrated else None
    usual_jitter = constants.parallel["consumer_jitter" if gpu.clocks == "above" else "jitter"]
    jitters = (s.jitter, calibration.device.jitter if calibration else None, usual_jitter)
    return Machine(
        interconnect,
        sizes,
        sum(sizes),
        constants.parallel,
        host_factor,
        device_factor,
        jitter=next(each for each in jitters if each is not None),
        efficiency=1.0 if as_swept else constants.parallel[f"{link_class}_efficiency"],
        overlap_slowdown=constants.parallel[f"{medium}_slowdown"] if slowdown is None else slowdown,
    )
