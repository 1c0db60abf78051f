"""Sets a time that the user measured against the prediction, and finds what would explain a gap."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.costs.loader import Loader
from emulator.hardware.names import bus_factor
from emulator.prediction.baseline import HOST_RANGE
from emulator.prediction.predict import Prediction
from emulator.scenario.fields import DURATION
from emulator.scenario.pace import parse_pace
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate

Period = Literal["step", "epoch"]
PROBE_BYTES = 64 * MIB
"""The all-reduce whose bus bandwidth stands for the link's speed."""

_LINK_RANGE, _DEVICE_RANGE = (1 / 10, 1000.0), (1 / 4, 4.0)
_CLOSE_ENOUGH = 0.002


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One change that would, alone, give the observed time."""

    resource: Literal["link", "network", "host", "compute", "loader"]
    slowdown: float | None = None
    """Its time over what was assumed; None for a loader that was assumed to keep up."""
    bus_bandwidth: float | None = None
    """For a link or network: that of a 64 MiB all-reduce, as nccl-tests would report it."""
    samples_per_second: float | None = None
    """For a loader: what it delivers, over all GPUs."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    seconds: float
    period: Period
    period_guessed: bool
    predicted_seconds: float
    expected: bool
    """Whether it lies in the 90% interval."""
    causes: tuple[Cause, ...]


def parse_observed(
    value: object, step_samples: int = 1, sample: str | None = None
) -> tuple[float, Period | None]:
    """`82s`, `410ms/step`, `82s per epoch`, or a rate such as `2.4 it/s` or `3200 tokens/s`."""
    text = str(value)[:200].strip()
    named = re.search(r"(?:/|\bper\b)?\s*(step|epoch|job)$", text, re.IGNORECASE)
    try:
        if pace := parse_pace(value):
            return DURATION.parse(pace.step_seconds(step_samples, sample)), "step"
        seconds: float = DURATION.parse(text[: named.start()] if named else value)
    except InputError as error:
        raise error.at("--observed") from None
    return seconds, None if not named else "step" if named[1].lower() == "step" else "epoch"


def explain(p: Prediction, observed: object) -> Observation:
    """A bare time is whichever of a step and an epoch it is nearer to."""
    seconds, period = parse_observed(observed, p.scenario["global_batch"], p.scenario["input"])
    if period == "epoch" and not p.epoch_seconds:
        raise InputError("an epoch needs its size. Add --samples, --tokens or --dataset.", "--observed")
    guessed = period is None
    if period is None:
        period = "epoch" if p.epoch_seconds and seconds**2 > p.epoch_seconds * p.step_seconds else "step"
    predicted = p.epoch_seconds if period == "epoch" and p.epoch_seconds else p.step_seconds
    expected = p.step_seconds_low <= seconds / predicted * p.step_seconds <= p.step_seconds_high

    def excess(job: Job) -> float:
        if period == "step":
            return simulate(job).step_seconds / seconds - 1
        epoch = p.estimate.of(job).epoch
        return epoch.seconds / seconds - 1 if epoch else 0.0

    causes = () if expected else tuple(_causes(p, excess, seconds / predicted))
    return Observation(
        seconds=seconds,
        period=period,
        period_guessed=guessed,
        predicted_seconds=predicted,
        expected=expected,
        causes=causes,
    )


def _causes(p: Prediction, excess: Callable[[Job], float], ratio: float) -> Iterator[Cause]:
    job, machine = p.job, p.job.machine
    if machine.gpus > 1 and (factor := _root(lambda x: excess(job.slowed(links=x)), *_LINK_RANGE)):
        rate = PROBE_BYTES * bus_factor("allreduce", machine.gpus)
        rate /= machine.interconnect.collective_seconds("allreduce", PROBE_BYTES) * factor
        yield Cause(
            resource="network" if machine.node_count > 1 else "link", slowdown=factor, bus_bandwidth=rate
        )
    if factor := _root(lambda x: excess(job.slowed(host=x)), *HOST_RANGE):
        yield Cause(resource="host", slowdown=factor)

    own = job.habits.loader
    known = own if own and own.sample_seconds else None
    # Without a loader of the user's, vary one that just keeps up.
    batch = job.batch.size
    usual = known or Loader(p.step_seconds / (batch * job.batch.accumulation), workers=1)

    def loader(factor: float) -> Loader:
        return replace(usual, sample_seconds=usual.sample_seconds * factor)

    if (known or ratio > 1) and (
        factor := _root(lambda x: excess(job.with_habits(loader=loader(x))), 1e-2, 1e3)
    ):
        rate = job.step_samples / job.batch.accumulation / loader(factor).period_seconds(batch)
        yield Cause(resource="loader", slowdown=factor if known else None, samples_per_second=rate)
    if p.basis["compute"] != "measured" and (
        factor := _root(lambda x: excess(job.slowed(device=x)), *_DEVICE_RANGE)
    ):
        yield Cause(resource="compute", slowdown=factor)


def _root(excess: Callable[[float], float], low: float, high: float) -> float | None:
    """Where a rising function crosses zero, by bisection of the logarithm. None if it does not."""
    if excess(low) > 0 or excess(high) < 0:
        return None
    while high / low > 1 + _CLOSE_ENOUGH:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if excess(middle) > 0 else (middle, high)
    return math.sqrt(low * high)
