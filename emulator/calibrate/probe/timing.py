"""Turns repeated timings into samples and sweeps, and runs probes so that one's failure spares the rest."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from statistics import quantiles

import torch

from emulator.calibrate.curves import rounded
from emulator.calibrate.probe.readings import Alive, Effort, Report, failure
from emulator.hardware.calibration import Sample

Timer = Callable[[int], float]
"""Makes so many calls back to back, and gives the seconds per call."""
Slowest = Callable[[list[float]], list[float]]
"""Across ranks, the longest of each timing. Ranks decide by it, so they all make the same calls."""
Probe = tuple[str, Callable[[], None]]

_ROUND_SECONDS = 2e-3
_MOST_CALLS = 10
_SHORTEST = 1e-9
_SMALLEST = 2**20


def take_sample(timer: Timer, effort: Effort, size: int = 1, slowest: Slowest = list) -> Sample:
    """The median and spread. The first call at a size is left out: buffers and connections start lazily."""
    once = max(slowest([timer(1), timer(1)])[1], _SHORTEST)
    calls = min(max(int(_ROUND_SECONDS / once), 1), _MOST_CALLS)
    fewest, most = effort.rounds
    rounds = min(max(int(effort.sample_seconds / (once * calls)), fewest), most)
    times = [once] if once > effort.sample_seconds else []  # too dear to throw away
    times += slowest([timer(calls) for _ in range(rounds - len(times))])
    low, middle, high = quantiles(times, n=4, method="inclusive")
    middle = max(middle, _SHORTEST)
    return Sample(size, rounded(middle), round((high - low) / middle, 3))


def sweep(
    timer_at: Callable[[int], Timer], effort: Effort, largest: int, parts: int = 1, slowest: Slowest = list
) -> Iterator[Sample]:
    """Samples at rising sizes, each a whole number of floats for each of `parts` devices."""
    unit, last = 4 * parts, None
    for size in sorted({asked // unit * unit for asked in effort.sizes if unit <= asked <= largest}):
        # A small size's time is latency, or a disturbance, and says little about the next.
        if last and last.bytes >= _SMALLEST / 4 and last.seconds * size / last.bytes > effort.longest_seconds:
            return
        last = take_sample(timer_at(size), effort, size, slowest)
        yield last


def largest_that_fits(allocate: Callable[[int], object], effort: Effort) -> int:
    """The largest of the sizes for which `allocate` finds the memory."""
    for size in reversed(effort.sizes[1:]):
        try:
            allocate(size)
        except torch.cuda.OutOfMemoryError:
            continue
        return size
    return effort.sizes[0]


def run_probes(probes: Sequence[Probe], report: Report, independent: bool = True) -> None:
    """Ranks are not `independent`: one that went on after a failure would be out of step with the others."""
    for index, (title, probe) in enumerate(probes, 1):
        try:
            probe()
        except Exception as error:
            traceback.print_exc()  # into the log, whole
            report(failure(f"Could not finish measuring {title}", error))
            if not independent:
                raise SystemExit(1) from error
        report(Alive(index / len(probes)))
