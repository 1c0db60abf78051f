"""Repeats a step until its length settles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from emulator.sim.device import Device
from emulator.sim.timeline import Run, Span, latest
from emulator.sim.world import Mark, Process, Thread

MAX_STEPS = 12
_SETTLED = 1e-6


def run_steady(
    threads: Sequence[Thread],
    devices: Sequence[Device],
    step: Callable[[], Process],
    phase_names: tuple[str, ...],
    min_steps: int = 1,
) -> Run:
    """Plays `step` over and over, and returns the last one that the devices have finished.

    `threads` has the main thread of each process.
    """
    played: list[tuple[list[list[Span]], Span, Mark]] = []
    runs: list[Run] = []
    ends = [(0.0, 0.0)]

    def take_finished() -> None:
        for spans, host, queued in played[len(runs) :]:
            if (last := latest((host, *queued))).end == math.inf:
                return
            host_gap, gap = host.end - ends[-1][0], last.end - ends[-1][1]
            # While the host uses up or builds a lead, the slower of the two sets the lasting pace.
            pace = host if host_gap > gap * (1 + _SETTLED) else last
            runs.append(Run(max(host_gap, gap), spans, pace, phase_names, len(runs)))
            ends.append((host.end, last.end))

    def loop() -> Process:
        for count in range(1, MAX_STEPS + 1):
            yield from step()
            spans = [thread.world.spans for thread in threads]
            queued = tuple(span for device in devices for span in device.mark)
            played.append((spans, latest(thread.last for thread in threads), queued))
            for thread in threads:
                thread.world.spans, thread.world.step = [], count
            take_finished()
            drained = len(runs) == count  # so the next step starts exactly as this one did
            lengths = [run.played_seconds for run in runs[-2:]]
            settled = drained or (len(runs) > 2 and math.isclose(*lengths, rel_tol=_SETTLED))
            if settled and count >= min_steps:
                break

    threads[0].world.run(loop())
    threads[0].world.env.run()
    if len(played) == MAX_STEPS:
        take_finished()
    return runs[-1]
