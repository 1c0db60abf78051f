"""The figures of one machine that past runs can teach, their priors, and the calibration that holds them."""

from __future__ import annotations

import math
from typing import NamedTuple

from emulator.calibrate.least_error import GAUSSIAN
from emulator.hardware.calibration import Adjust, Calibration, Device, Host
from emulator.prediction.intervals import link_spreads
from emulator.prediction.resolve import Setup
from emulator.scenario.calibrated import clone_seconds
from emulator.strategies.data_parallel import replan_constant


class Factors(NamedTuple):
    """Logs of factors on what the presets assume, and then three shares."""

    host: float = 0.0
    python: float = 0.0
    device: float = 0.0
    link_bandwidth: float = 0.0
    link_latency: float = 0.0
    link_crowding: float = 0.0
    network_bandwidth: float = 0.0
    network_latency: float = 0.0
    network_crowding: float = 0.0
    node_crowding: float = 0.0
    link_slowdown: float = 0.0
    network_slowdown: float = 0.0
    jitter: float = 0.0


LOWEST = Factors(-2, -2, -4, -7, -2, -1.2, -7, -2, -0.7, -0.7, 0, 0, 0)
HIGHEST = Factors(2.5, 2.5, 4, 3, 7, 0.35, 3, 7, 0.35, 0.35, 0.98, 0.98, 0.3)
"""A slowdown near 1 is a machine on which nothing overlaps."""
TAILS = Factors(*[GAUSSIAN] * len(Factors._fields))._replace(
    host=4, python=4, device=4, link_bandwidth=3, link_latency=3, network_bandwidth=3, network_latency=3
)
"""Most machines are near their presets, and a few are far off in one of these."""
_CORE = 0.75
"""The scale of such a prior, over its standard deviation."""


class Presets(NamedTuple):
    """Two of the machine's runs as the presets have them: one on its link, and one on its network if it has one."""

    inside: Setup
    across: Setup

    @property
    def prior(self) -> Factors:
        machine = self.inside.job.machine
        slowdowns = machine.link.slowdown, self.across.job.machine.network.slowdown
        return Factors(link_slowdown=slowdowns[0], network_slowdown=slowdowns[1], jitter=machine.jitter)

    @property
    def spreads(self) -> Factors:
        s, link, network = (
            self.inside.constants.spread,
            link_spreads(self.inside)[0],
            link_spreads(self.across)[1],
        )
        return Factors(
            host=_CORE * s["host"],
            python=_CORE * s["python"],
            device=s["device"],
            link_bandwidth=_CORE * link,
            link_latency=s["latency"],
            link_crowding=s["crowding"],
            network_bandwidth=_CORE * network,
            network_latency=s["latency"],
            network_crowding=s["crowding"],
            node_crowding=s["crowding"],
            link_slowdown=s["slowdown"],
            network_slowdown=s["slowdown"],
            jitter=s["jitter"],
        )

    def calibration(self, factors: Factors) -> Calibration:
        scenario, constants, machine = self.inside.scenario, self.inside.constants, self.inside.job.machine
        host, parallel = machine.host_factor * math.exp(factors.host), constants.parallel
        python = host * math.exp(factors.python)
        network = self.across.scenario.network
        return Calibration(
            gpu=scenario.gpu,
            link=scenario.link if machine.gpus > 1 else None,
            network=network,
            runs=1,
            adjust=Adjust(*(math.exp(getattr(factors, name)) for name in Adjust.__struct_fields__)),
            host=Host(
                launch_seconds=constants.host["launch_seconds"] * host,
                clone_seconds=clone_seconds(constants) * python,
                thread_seconds=parallel["thread_seconds"] * python,
                gil_handoff_seconds=parallel["gil_handoff_seconds"] * python,
                plan_seconds=parallel[replan_constant(self.inside.job.workload.gpu)] * python,
            ),
            device=Device(
                overlap_slowdown=factors.link_slowdown if machine.gpus > 1 else None,
                network_overlap_slowdown=factors.network_slowdown if network else None,
                jitter=factors.jitter,
                speed=math.exp(factors.device),
            ),
        )
