"""Sets a time that the user measured against the prediction, and finds what would explain a gap."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from emulator.common.errors import InputError, blaming
from emulator.common.units import MIB
from emulator.costs.loader import Loader
from emulator.hardware.names import bus_factor
from emulator.prediction.baseline import HOST_RANGE
from emulator.prediction.predict import Prediction
from emulator.scenario.kinds import DURATION
from emulator.scenario.pace import parse_pace
from emulator.strategies.job import Job

Period = Literal["step", "epoch"]
PROBE_BYTES = 64 * MIB
"""The all-reduce whose bus bandwidth stands for the link's speed."""

_LINK_RANGE, _CLOSE_ENOUGH = (1 / 10, 1000.0), 0.002


@dataclass(frozen=True)
class Cause:
    """One change that would, alone, give the observed time."""

    resource: Literal["link", "network", "host", "compute", "loader"]
    slowdown: float | None = None
    """Its time over what was assumed; None for a loader that was assumed to keep up."""
    bus_bandwidth: float | None = None
    """For a link or network: that of a 64 MiB all-reduce, as nccl-tests would report it."""
    samples_per_second: float | None = None
    """For a loader: what it delivers, over all GPUs."""


@dataclass(frozen=True)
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
    """Reads `82s`, `410ms/step`, `82s per epoch`, or a rate such as `2.4 it/s` or `3200 tokens/s`."""
    text = str(value)[:200].strip()
    named = re.search(r"(?:/|\bper\b)?\s*(step|epoch|job)$", text, re.IGNORECASE)
    with blaming("--observed"):
        if pace := parse_pace(value):
            return DURATION.parse(pace.step_seconds(step_samples, sample)), "step"
        seconds: float = DURATION.parse(text[: named.start()] if named else value)
    return seconds, None if not named else "step" if named[1].lower() == "step" else "epoch"


def explain(answer: Prediction, observed: object) -> Observation:
    """A bare time is whichever of a step and an epoch it is nearer to."""
    seconds, period = parse_observed(observed, answer.scenario["global_batch"], answer.scenario["input"])
    if period == "epoch" and not answer.epoch_seconds:
        raise InputError("an epoch needs its size. Add --samples, --tokens or --dataset.", "--observed")
    guessed = period is None
    if period is None:
        period = (
            "epoch"
            if answer.epoch_seconds and seconds**2 > answer.epoch_seconds * answer.step_seconds
            else "step"
        )
    predicted = answer.epoch_seconds if period == "epoch" and answer.epoch_seconds else answer.step_seconds
    expected = (
        answer.step_seconds_low <= seconds / predicted * answer.step_seconds <= answer.step_seconds_high
    )

    def solved(job_at: Callable[[float], Job], low: float, high: float) -> float | None:
        """Finds the factor on a time that gives the observed one, by bisecting its logarithm."""

        def excess(factor: float) -> float:
            changed = answer.estimate.of(job_at(factor))
            epoch = changed.epoch if period == "epoch" else None
            return (epoch.seconds if epoch else changed.step_seconds) - seconds

        if excess(low) > 0 or excess(high) < 0:
            return None
        while high / low > 1 + _CLOSE_ENOUGH:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if excess(middle) > 0 else (middle, high)
        return math.sqrt(low * high)

    causes = () if expected else tuple(_causes(answer, solved, slower=seconds > predicted))
    return Observation(seconds, period, guessed, predicted, expected, causes)


def _causes(answer: Prediction, solved: Callable[..., float | None], slower: bool) -> Iterator[Cause]:
    job, machine, batch = answer.job, answer.job.machine, answer.job.batch
    if machine.gpus > 1 and (factor := solved(lambda by: job.slowed(links=by), *_LINK_RANGE)):
        seconds = machine.interconnect.collective_seconds("allreduce", PROBE_BYTES) * factor
        rate = PROBE_BYTES * bus_factor("allreduce", machine.gpus) / seconds
        yield Cause("network" if machine.node_count > 1 else "link", factor, bus_bandwidth=rate)
    if factor := solved(lambda by: job.slowed(host=by), *HOST_RANGE):
        yield Cause("host", factor)
    known = job.habits.loader if job.habits.loader and job.habits.loader.sample_seconds else None
    # Without a loader of the user's, vary one that just keeps up.
    usual = known or Loader(answer.step_seconds / (batch.size * batch.accumulation), workers=1)

    def loader(by: float) -> Loader:
        return usual.taking(usual.sample_seconds * by)

    if (known or slower) and (factor := solved(lambda by: job.with_habits(loader=loader(by)), 1e-2, 1e3)):
        rate = job.step_samples / batch.accumulation / loader(factor).period_seconds(batch.size)
        yield Cause("loader", factor if known else None, samples_per_second=rate)
    if answer.basis["compute"] != "measured" and (
        factor := solved(lambda by: job.slowed(device=by), 1 / 4, 4)
    ):
        yield Cause("compute", factor)
