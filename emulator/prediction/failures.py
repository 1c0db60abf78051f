"""What failures and checkpoints add to a job.

GPUs fail at random and independently, and any failure stops them all. The job then restarts, reads its last
checkpoint and repeats the work since then. Failures also strike while it writes or restarts. This is the model of
Daly, "A higher order estimate of the optimum checkpoint interval for restart dumps" (2006), without his approximations.
"""

from __future__ import annotations

import math
from bisect import bisect_left

from msgspec import Struct

from emulator.common.errors import InputError
from emulator.common.units import YEAR, parse_bandwidth, parse_seconds
from emulator.prediction.memory import stepped_bytes
from emulator.prediction.setup import Setup

USUAL_RESTART = "10min"
_GRID = 10**12
_HOPELESS = 30.0
"""An exponent is cut off here, where the job would already never end."""


class Failures(Struct, frozen=True):
    """The figures are for the best checkpoint interval."""

    goodput: float
    """The share of the real duration in which the job makes progress that it keeps."""
    interval_seconds: float
    """The training time between two checkpoints."""
    checkpoint_seconds: float
    apart_seconds: float
    """The mean time between two failures of the whole job."""


def with_failures(work: float, step: float, apart: float, checkpoint: float, restart: float) -> Failures:
    """All are seconds. The work is cut into equal parts of at least a step, and each ends with a checkpoint."""

    def real_seconds(parts: int) -> float:
        attempt = min((work / parts + checkpoint) / apart, _HOPELESS)
        return parts * apart * math.exp(min(restart / apart, _HOPELESS)) * math.expm1(attempt)

    def is_past_best(point: int) -> bool:
        return point / _GRID > -math.expm1(-point / _GRID - checkpoint / apart)

    ideal = work / (apart * bisect_left(range(_GRID), True, lo=1, key=is_past_best) / _GRID)
    counts = (max(1, min(count, round(work / step))) for count in (math.floor(ideal), math.ceil(ideal)))
    parts = min(counts, key=real_seconds)
    return Failures(work / real_seconds(parts), work / parts, checkpoint, apart)


def _checkpoint_bytes(setup: Setup) -> float:
    """A checkpoint holds one copy of the trained weights as the optimizer steps them, and the optimizer's state."""
    weights = setup.job.workload.weights
    held = sum(stepped_bytes(setup.job, weights))
    return (setup.size.trained_parameters or 0) * 4 * held / max(weights.trained_bytes_as("fp32"), 1)


def failures_of(setup: Setup, work_seconds: float | None, step_seconds: float) -> Failures | None:
    """Gives None without `mtbf`. A job of unknown size is taken to be a year's work."""
    scenario = setup.scenario
    if not scenario.mtbf:
        return None
    if not scenario.checkpoint_write:
        raise InputError("needs the storage's rate too. Add it, like --checkpoint-write 20GB/s.", "--mtbf")
    checkpoint = _checkpoint_bytes(setup) / parse_bandwidth(scenario.checkpoint_write)
    restart = parse_seconds(scenario.restart or USUAL_RESTART) + checkpoint  # reading is as fast as writing
    apart = parse_seconds(scenario.mtbf) / setup.job.machine.gpus
    return with_failures(work_seconds or YEAR, step_seconds, apart, checkpoint, restart)


def failure_warning(setup: Setup, work_seconds: float | None, failures: Failures | None) -> str | None:
    if failures:
        fix = "Use faster storage, fewer GPUs or more reliable ones."
        return (
            f"Failures come so often that the job would hardly advance. {fix}"
            if failures.goodput < 0.1
            else None
        )
    if setup.scenario.checkpoint_write or setup.scenario.restart:
        return "Failures and checkpoints are not counted without --mtbf. Add it, like --mtbf 5y."
    fix = "To count them, add --mtbf 5y --checkpoint-write 20GB/s, with your own figures."
    is_long = (work_seconds or 0) >= 2 * 86400
    return f"This job takes days, and failures and checkpoints are not counted. {fix}" if is_long else None
