"""The step of a job that differs from a simulated one only in its machine's speeds."""

from __future__ import annotations

from collections.abc import Mapping

from emulator.strategies.job import Job
from emulator.strategies.simulate import is_costly, simulate, uncollected

FACTORS = {
    "compute": "device_factor",
    "host": "host_factor",
    "link": "link_factor",
    "network": "network_factor",
}
"""By resource: the field of a machine that multiplies its times."""


@uncollected()
def nearby_seconds(job: Job, resources: Mapping[str, float], other: Job) -> float:
    """`resources` is the critical path of `job`. For a long pipeline, the path is taken to stay where it is."""
    return along_path(job, resources, other) if is_costly(job) else simulate(other).step_seconds


def along_path(job: Job, resources: Mapping[str, float], other: Job) -> float:
    ratios = {
        name: getattr(other.machine, factor) / getattr(job.machine, factor)
        for name, factor in FACTORS.items()
    }
    return sum(seconds * ratios.get(name, 1.0) for name, seconds in resources.items())
