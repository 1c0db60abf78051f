"""Repeats a step until its length settles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from emulator.sim.actors import Engine, Process, Thread, World, latest
from emulator.sim.timeline import Run

MAX_STEPS = 12


def run_steady(
    world: World,
    main: Thread,
    engines: Sequence[Engine],
    step: Callable[[], Process],
    phase_names: tuple[str, ...],
    min_steps: int = 1,
) -> Run:
    """Plays `step` on the main thread, over and over, and returns the last one."""
    runs: list[Run] = []

    def loop() -> Process:
        host_end = device_end = host_gap = device_gap = 0.0
        while len(runs) < MAX_STEPS:
            first_span = len(world.spans)
            yield from step()
            last = latest((main.last, *(engine.last for engine in engines)))
            gaps = main.last.end - host_end, last.end - device_end
            # While the host uses up or builds a lead, the slower of the two sets the lasting pace.
            pace = max(gaps)
            runs.append(
                Run(pace, world.spans[first_span:], main.last if gaps[0] > gaps[1] else last, phase_names)
            )
            drained = last.end <= main.last.end  # so the next step starts exactly as this one did
            repeated = len(runs) > 2 and math.isclose(pace, max(host_gap, device_gap), rel_tol=1e-6)
            if len(runs) >= min_steps and (drained or repeated):
                return
            host_end, device_end, (host_gap, device_gap) = main.last.end, last.end, gaps

    world.env.run(world.env.process(loop()))
    return runs[-1]
