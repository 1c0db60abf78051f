"""Finds the host and device speeds that explain a step time measured on one GPU.

That is one equation for two unknowns. Every pair that fits is weighed by how usual each speed is, and the answer
is their mean. So a launch-bound baseline says much about the host and little about the device, and the spread
of the pairs goes into the interval.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from emulator.costs.table import Floats
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate

HOST_RANGE = (1 / 4, 6.0)
"""What real CPUs and PyTorch versions span, against the usual host."""

_BALANCES = np.array([-5, -2.5, -1.5, -1, -0.6, -0.3, 0, 0.3, 0.6, 1, 1.5, 2.5, 5])
"""Logs of host factor over device factor at which the step is simulated."""
_FINE = np.linspace(-5, 5, 401)
_TAIL = 4
"""Degrees of freedom of the device's prior: the roofline is now and then far out."""
_LEAST_COMPUTE = 0.05


@dataclass(frozen=True)
class Speeds:
    """Factors on host and device time."""

    host: float
    device: float


@dataclass(frozen=True)
class Solution:
    best: Speeds
    others: tuple[Speeds, Speeds]
    """Pairs that fit as well, one standard deviation to either side."""
    reproduced: bool


@lru_cache(maxsize=4096)
def _response(job: Job) -> tuple[float, Floats]:
    """The step is fixed + device factor x f(balance). Returns the fixed time (input copy, loader) and log f."""
    resources = simulate(job).resources
    fixed = resources["link"] + resources["loader"]
    steps = np.array([simulate(job.slowed(host=math.exp(each))).step_seconds for each in _BALANCES])
    return fixed, np.interp(_FINE, _BALANCES, np.log(np.maximum(steps - fixed, steps * 1e-3)))


@lru_cache(maxsize=4096)
def solve(job: Job, step_seconds: float, host_spread: float, device_spread: float) -> Solution:
    """The spreads are those of the logs of the two factors, before the baseline was known."""
    fixed, response = _response(job)
    device = math.log(max(step_seconds - fixed, step_seconds * _LEAST_COMPUTE)) - response
    host = device + _FINE
    outside = np.maximum(0, np.maximum(host - math.log(HOST_RANGE[1]), math.log(HOST_RANGE[0]) - host))
    surprise = (host / host_spread) ** 2 / 2 + (outside / 0.05) ** 2
    surprise += (_TAIL + 1) / 2 * np.log1p((device / device_spread) ** 2 / _TAIL)
    weights = np.exp(surprise.min() - surprise)
    weights /= weights.sum()
    mean = float(weights @ _FINE)
    deviation = math.sqrt(float(weights @ (_FINE - mean) ** 2))

    def speeds(balance: float, correction: float = 1.0) -> Speeds:
        factor = math.exp(np.interp(balance, _FINE, device)) * correction
        return Speeds(factor * math.exp(balance), factor)

    correction, reproduced = _correction(job, speeds(mean), step_seconds, fixed)
    others = speeds(mean - deviation, correction), speeds(mean + deviation, correction)
    return Solution(speeds(mean, correction), others, reproduced)


def _correction(job: Job, speeds: Speeds, target: float, fixed: float) -> tuple[float, bool]:
    """The common factor on both speeds that makes the simulated step equal the target, by secants."""
    if target * (1 - _LEAST_COMPUTE) <= fixed:
        return 1.0, False
    factor, previous = 1.0, (0.0, fixed)
    for _ in range(12):
        step = simulate(job.slowed(speeds.host * factor, speeds.device * factor)).step_seconds
        if math.isclose(step, target, rel_tol=1e-7):
            return factor, True
        if step == previous[1]:
            break
        slope = (step - previous[1]) / (factor - previous[0])
        previous, factor = (factor, step), min(max(factor + (target - step) / slope, factor / 4), factor * 4)
    return 1.0, False
