"""Finds the host and device speeds that explain a measured step time.

That is one equation for two unknowns. Every pair that fits is weighed by how usual each speed is, and the answer
is their mean. So a launch-bound baseline says much about the host and little about the device, and the spread
of the pairs goes into the interval.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from emulator.costs.constants import Group
from emulator.costs.table import Floats
from emulator.strategies.data_parallel import PYTHON_COSTS
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate

HOST_RANGE = (1 / 4, 6.0)
"""What real CPUs and PyTorch versions span, against the usual host."""

_BALANCES = np.linspace(-5, 5, 401)
"""Logs of host factor over device factor."""
_TAIL = 4
"""Degrees of freedom of the device's prior: the roofline is now and then far out."""
_LEAST_COMPUTE = 0.05
_TOLERANCE, _MOST_HALVINGS = 0.01, 4


class Speeds(NamedTuple):
    """Factors on host and device time."""

    host: float
    device: float


class Equation(Struct, frozen=True, eq=False):
    """step = fixed + device factor x response(balance). Nothing here simulates."""

    step_seconds: float
    fixed_seconds: float
    """Transfers and the loader."""
    log_response: Floats
    host_spread: float
    device_spread: float
    correction: float = 1.0
    """On both factors, for what the response leaves out."""

    def _log_device(self) -> Floats:
        rest = max(self.step_seconds - self.fixed_seconds, self.step_seconds * _LEAST_COMPUTE)
        return math.log(rest * self.correction) - self.log_response

    def balance(self, usual: Speeds) -> tuple[float, float]:
        """Gives its mean and standard deviation, on a machine where these factors are the usual ones."""
        device = self._log_device()
        host, device = device + _BALANCES - math.log(usual.host), device - math.log(usual.device)
        outside = np.maximum(0, np.maximum(host - math.log(HOST_RANGE[1]), math.log(HOST_RANGE[0]) - host))
        surprise = (host / self.host_spread) ** 2 / 2 + (outside / 0.05) ** 2
        surprise += (_TAIL + 1) / 2 * np.log1p((device / self.device_spread) ** 2 / _TAIL)
        weights = np.exp(surprise.min() - surprise)
        weights /= weights.sum()
        mean = float(weights @ _BALANCES)
        return mean, math.sqrt(float(weights @ (_BALANCES - mean) ** 2))

    def speeds(self, balance: float) -> Speeds:
        factor = math.exp(np.interp(balance, _BALANCES, self._log_device()))
        return Speeds(factor * math.exp(balance), factor)

    def log_error(self, speeds: Speeds) -> float:
        """Gives the log of the step at these speeds over the measured one."""
        response = math.exp(np.interp(math.log(speeds.host / speeds.device), _BALANCES, self.log_response))
        return math.log((self.fixed_seconds + speeds.device * response) / self.step_seconds)


class Solution(Struct, frozen=True):
    best: Speeds
    others: tuple[Speeds, Speeds]
    """Pairs that fit as well, one standard deviation to either side."""
    reproduced: bool
    equation: Equation


def with_python_kept(job: Job, host: float) -> Job:
    """Takes a baseline's factor on host time off DataParallel's Python costs, for when a calibration gives those.

    On a machine that is known, that factor says only how the model's own launches differ from our estimate.
    """
    costs = job.machine.constants
    return job.with_machine(constants=Group({**costs, **{name: costs[name] / host for name in PYTHON_COSTS}}))


def without_workers(job: Job) -> Job:
    """Workers load beside the step, so they explain none of it. Without any, loading is part of the step."""
    return job.with_habits(loader=None) if job.habits.loader and job.habits.loader.workers else job


class _Tangent(NamedTuple):
    """The step at one host factor. Its slope is the host's part of the critical path."""

    host: float
    seconds: float
    slope: float

    def at(self, host: float) -> float:
        return self.seconds + self.slope * (host - self.host)


def _tangent(job: Job, host: float) -> _Tangent:
    run = simulate(job.slowed(host=host))
    return _Tangent(host, run.step_seconds, run.resources["host"] / host)


def _between(job: Job, left: _Tangent, right: _Tangent, halvings: int = _MOST_HALVINGS) -> list[_Tangent]:
    """The step is convex in the host factor, so it lies between the chord and the two tangents.

    It is simulated where the tangents meet, until little room is left there.
    """
    if right.slope <= left.slope or not halvings:
        return []
    host = (left.at(0.0) - right.at(0.0)) / (right.slope - left.slope)
    chord = np.interp(host, (left.host, right.host), (left.seconds, right.seconds))
    if not left.host < host < right.host or chord < left.at(host) * (1 + _TOLERANCE):
        return []
    middle = _tangent(job, host)
    return [*_between(job, left, middle, halvings - 1), middle, *_between(job, middle, right, halvings - 1)]


@lru_cache(maxsize=4096)
def _response(job: Job) -> tuple[float, Floats]:
    """Gives the fixed time, and the log of the rest at each balance."""
    run, hosts = simulate(job), np.exp(_BALANCES)
    fixed = run.step_seconds - run.resources["host"] - run.resources["compute"]
    usual = _Tangent(1.0, run.step_seconds, run.resources["host"])
    fast, slow = _tangent(job, hosts.item(0)), _tangent(job, hosts.item(-1))
    points = np.array([fast, *_between(job, fast, usual), usual, *_between(job, usual, slow), slow])
    steps = np.interp(hosts, points[:, 0], points[:, 1])
    return fixed, np.log(np.maximum(steps - fixed, steps * 1e-3))


@lru_cache(maxsize=4096)
def solve(job: Job, step_seconds: float, host_spread: float, device_spread: float) -> Solution:
    """The spreads are those of the logs of the two factors, before the baseline was known."""
    equation = Equation(step_seconds, *_response(job), host_spread, device_spread)
    mean, deviation = equation.balance(Speeds(1.0, 1.0))
    reproduced, speeds, fixed = False, equation.speeds(mean), equation.fixed_seconds
    if step_seconds * (1 - _LEAST_COMPUTE) > fixed:
        slowed = job.slowed(*speeds)
        factor, reproduced = matching_factor(lambda by: slowed.slowed(by, by), step_seconds, fixed)
        equation = structs.replace(equation, correction=factor if reproduced else 1.0)
    others = equation.speeds(mean - deviation), equation.speeds(mean + deviation)
    return Solution(equation.speeds(mean), others, reproduced, equation)


def matching_factor(
    job_at: Callable[[float], Job], target: float, fixed: float, tolerance: float = 1e-7
) -> tuple[float, bool]:
    """Looks by secants for the factor at which a job's step takes `target`, and tells whether it was found.

    The search starts at 1, and takes `fixed` for the step at 0.
    """
    factor, (last_factor, last_step) = 1.0, (0.0, fixed)
    for _ in range(12):
        step = simulate(job_at(factor)).step_seconds
        if math.isclose(step, target, rel_tol=tolerance):
            return factor, True
        if step == last_step:
            break
        guess = factor + (target - step) * (factor - last_factor) / (step - last_step)
        last_factor, last_step, factor = factor, step, min(max(guess, factor / 4), factor * 4)
    return factor, False
