"""What the profiled steps took, in time and memory."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np

from emulator.capture.profiler.events import Recording
from emulator.capture.profiler.pace import SteadySteps
from emulator.capture.profiler.steps import MICROSECOND, ProfiledStep, Training
from emulator.trace.schema import Measurement

_HOST_TYPE = 0
"""c10::DeviceType::CPU."""


def seconds(microseconds: float) -> float:
    return round(microseconds * MICROSECOND, 9)


def measurement_of(training: Training, pace: SteadySteps, batch: int) -> Measurement:
    busy = statistics.median(step.busy for step in pace.steps)
    peak, growth = _memory(training.recording, pace.steps, on_cpu=not len(training.work.events))
    sizes = [step.collective_bytes for step in pace.steps if step.collective_bytes is not None]
    return Measurement(
        batch,
        len(pace.steps),
        seconds(pace.length),
        round(pace.spread, 6),
        device_busy_seconds=seconds(busy) if busy else None,
        collective_bytes=min(round(statistics.median(sizes)), 2**62) if sizes else None,
        peak_memory_bytes=peak,
        memory_growth_bytes=growth,
    )


def _memory(
    recording: Recording, steps: Sequence[ProfiledStep], on_cpu: bool
) -> tuple[int | None, int | None]:
    """The peak, and how far it lies above the least that a step held, if profile_memory=True was set.

    Files from before late 2021 have no running totals, and a CPU's start at zero with the profiler. Those
    give only the second figure.
    """
    events = recording.memory
    wanted = np.array([(kind == _HOST_TYPE) == on_cpu for kind, _ in recording.lanes], dtype=bool)
    events = events[wanted[events["lane"]]]
    if not len(events):
        return None, None
    events = events[events["lane"] == np.bincount(events["lane"]).argmax()]
    changes = events["link"].astype(float)
    counted = bool((events["length"] >= 0).all()) and not on_cpu
    totals = events["length"] if counted else changes.cumsum()
    peak = growth = 0.0
    for step in steps:
        rows = slice(*np.searchsorted(events["start"], (step.start, step.end)).tolist())
        if len(held := np.append(totals[rows], totals[rows] - changes[rows])):
            peak, growth = max(peak, held.max()), max(growth, held.max() - held.min())
    growth = min(growth, peak if counted else 2.0**60)
    return (int(peak) or None) if counted else None, int(growth) or None
