"""Time against message size, and the ways in which one such curve is derived from another."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

from emulator.common.units import KIB, MIB
from emulator.hardware.calibration import Curve

GRID = (0.0, *(2.0**power for power in range(10, 41)))
_LATENCY_BOUND = 16 * KIB
_BANDWIDTH_BOUND = 64 * MIB


class Cost(NamedTuple):
    """Straight lines through points that start at size 0 and never fall; `slope` goes on from the last."""

    sizes: tuple[float, ...]
    seconds: tuple[float, ...]
    slope: float

    @property
    def latency(self) -> float:
        return self.seconds[0]

    def at(self, size: float) -> float:
        sizes, seconds, slope = self
        index = bisect_right(sizes, size) - 1
        if index + 1 < len(sizes):
            slope = (seconds[index + 1] - seconds[index]) / (sizes[index + 1] - sizes[index])
        return seconds[index] + (size - sizes[index]) * slope

    def stretched(self, latency: float, load: float) -> Cost:
        """Gives the cost with `latency` times the fixed part, when each byte loads the wire `load` times as much.

        Protocols switch at a given load on the wire, so the curve's bends move along the size axis.
        """
        shift = self.latency * (latency - 1)
        return Cost(
            tuple(size / load for size in self.sizes),
            tuple(seconds + shift for seconds in self.seconds),
            self.slope * load,
        )

    def adjusted(self, latency: float, bandwidth: float) -> Cost:
        """Gives the cost with `latency` times the fixed part and `bandwidth` times the rate."""
        fixed = self.latency
        seconds = tuple(fixed * latency + (time - fixed) / bandwidth for time in self.seconds)
        return Cost(self.sizes, seconds, self.slope / bandwidth)


def line(latency: float, slope: float) -> Cost:
    return Cost((0.0,), (latency,), slope)


def tabulate(seconds_at: Callable[[float], float], sizes: Iterable[float] = ()) -> Cost:
    """Takes a function's values on the standard grid and at `sizes`, raised where they would fall."""
    points = tuple(sorted({*GRID, *sizes}))
    seconds = tuple(accumulate(map(seconds_at, points), max))
    return Cost(points, seconds, (seconds[-1] - seconds[0]) / points[-1])


def fastest(first: Cost, second: Cost) -> Cost:
    return tabulate(lambda size: min(first.at(size), second.at(size)), first.sizes + second.sizes)


def completed(curve: Curve, prior: Cost | None = None) -> Cost:
    """Extends a measured curve to every size. Outside the measured range it takes the shape of `prior`."""
    sizes, seconds = [float(size) for size in curve.bytes], list(curve.seconds)
    if prior is None or sizes[0] <= _LATENCY_BOUND:
        head = [(0.0, seconds[0])]
    else:
        latency = prior.latency * min(1.0, seconds[0] / prior.at(sizes[0]))
        scale = (seconds[0] - latency) / (prior.at(sizes[0]) - prior.latency or 1.0)
        known = zip(prior.sizes, prior.seconds, strict=True)
        head = [(size, latency + (time - prior.latency) * scale) for size, time in known if size < sizes[0]]
    fixed = head[0][1]
    slope = max(seconds[-1] - fixed, seconds[-1] / 2) / sizes[-1]
    if prior is not None and seconds[-1] < 2 * fixed:
        slope = min(prior.slope, seconds[-1] / sizes[-1])  # the sweep ended before bandwidth showed
    elif prior is not None and sizes[-1] < _BANDWIDTH_BOUND:
        slope *= min(1.0, prior.slope * sizes[-1] / (prior.at(sizes[-1]) - prior.latency or 1.0))
    return Cost((*(size for size, _ in head), *sizes), (*(time for _, time in head), *seconds), slope)
