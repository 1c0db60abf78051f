"""The figures of one machine that past runs can teach, their priors, and the calibration that holds them."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from emulator.calibrate.least_error import GAUSSIAN
from emulator.hardware.calibration import Adjust, Calibration, MeasuredDevice, MeasuredHost
from emulator.prediction.intervals import link_spreads
from emulator.prediction.setup import Setup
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


class Presets:
    """One machine as the presets have it, from a run on its link and a run on its network, which may be the same."""

    def __init__(self, inside: Setup, across: Setup) -> None:
        self._inside, self._network = inside, across.scenario.network
        machine, spread = inside.job.machine, inside.constants.spread
        self.prior = Factors(
            link_slowdown=machine.link.slowdown,
            network_slowdown=across.job.machine.network.slowdown,
            jitter=machine.jitter,
        )
        self.spreads = Factors(
            host=_CORE * spread["host"],
            python=_CORE * spread["python"],
            device=spread["device"],
            link_bandwidth=_CORE * link_spreads(inside)[0],
            network_bandwidth=_CORE * link_spreads(across)[1],
            jitter=spread["jitter"],
            **dict.fromkeys(("link_latency", "network_latency"), spread["latency"]),
            **dict.fromkeys(("link_crowding", "network_crowding", "node_crowding"), spread["crowding"]),
            **dict.fromkeys(("link_slowdown", "network_slowdown"), spread["slowdown"]),
        )
        self._shared = lru_cache(maxsize=64)(self.calibration)

    def tried(self, factors: Factors) -> Calibration:
        """Leaves out the speeds of host and device, so that runs share a calibration and its links' cached costs."""
        return self._shared(factors._replace(host=0.0, device=0.0))

    def calibration(self, factors: Factors) -> Calibration:
        scenario, constants, machine = self._inside.scenario, self._inside.constants, self._inside.job.machine
        host, parallel = machine.host_factor * math.exp(factors.host), constants.parallel
        python = host * math.exp(factors.python)
        return Calibration(
            gpu=scenario.gpu,
            link=scenario.link if machine.gpus > 1 else None,
            network=self._network,
            runs=1,
            adjust=Adjust(*(math.exp(getattr(factors, name)) for name in Adjust.__struct_fields__)),
            host=MeasuredHost(
                launch_seconds=constants.host["launch_seconds"] * host,
                clone_seconds=clone_seconds(constants) * python,
                thread_seconds=parallel["thread_seconds"] * python,
                gil_handoff_seconds=parallel["gil_handoff_seconds"] * python,
                plan_seconds=parallel[replan_constant(self._inside.job.workload.gpu)] * python,
            ),
            device=MeasuredDevice(
                overlap_slowdown=factors.link_slowdown if machine.gpus > 1 else None,
                network_overlap_slowdown=factors.network_slowdown if self._network else None,
                jitter=factors.jitter,
                speed=math.exp(factors.device),
            ),
        )
