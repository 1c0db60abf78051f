"""The bottleneck: the resource that would shorten the step most if it were twice as fast.

That need not be the one with the largest share of the critical path, since another may be hidden just behind it.
"""

from __future__ import annotations

from collections.abc import Mapping

from emulator.prediction.nearby import FACTORS, nearby_seconds
from emulator.strategies.job import Job
from emulator.strategies.simulate import is_costly, simulate

LINKS = ("link", "upload")
"""What the resource `link` stands for: traffic between the GPUs of a node, and copies from the host."""
_FACTORS = FACTORS | {"upload": "upload_factor"}
_SPEEDUP = 2.0
_NEGLIGIBLE = 0.005
_MARGIN = 1.25
"""Compute that runs beside a collective is slowed, and the critical path charges that to the collective."""


def sped_up(job: Job, *parts: str, times: float = _SPEEDUP) -> Job:
    """`parts` are `compute`, `host`, `link`, `upload`, `network` or `loader`."""
    if "loader" in parts and (loader := job.habits.loader):
        job = job.with_habits(loader=loader.taking(loader.sample_seconds / times))
    factors = [_FACTORS[part] for part in parts if part != "loader"]
    return job.with_machine(**{name: getattr(job.machine, name) / times for name in factors})


def find_bottleneck(job: Job, resources: Mapping[str, float]) -> str:
    """A speed-up saves little more than its part of the critical path, so few resources need to be simulated."""
    step, ranked = sum(resources.values()), sorted(resources, key=resources.__getitem__, reverse=True)
    most = {name: resources[name] * (1 - 1 / _SPEEDUP) * _MARGIN for name in ranked}
    if most[ranked[1]] < _NEGLIGIBLE * step:
        return ranked[0]
    saved: dict[str, float] = {}
    for name in ranked:
        if most[name] > max(saved.values(), default=0.0):
            faster = sped_up(job, *(LINKS if name == "link" else [name]))
            saved[name] = step - nearby_seconds(job, resources, faster)
    return max(saved, key=saved.__getitem__)


def slower_link(job: Job) -> str:
    """Names the one of `LINKS` whose speed-up helps more."""
    if job.machine.gpus == 1:
        return "upload"
    if is_costly(job):  # a pipeline uploads only tokens
        return "link"
    return min(LINKS, key=lambda name: simulate(sped_up(job, name)).step_seconds)
