"""Repeats a step until its length settles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from emulator.sim.device import Device
from emulator.sim.timeline import Run, Span, latest
from emulator.sim.world import Mark, Process, Thread, World

MAX_STEPS = 12
_SETTLED = 1e-6


def run_steady(
    world: World,
    threads: Sequence[Thread],
    devices: Sequence[Device],
    step: Callable[[], Process],
    phase_names: tuple[str, ...],
    min_steps: int = 1,
) -> Run:
    """Plays `step` over and over, and returns the last one that the devices have finished."""
    played: list[tuple[list[Span], Span, Mark]] = []
    runs: list[Run] = []
    ends = [(0.0, 0.0)]

    def take_finished() -> None:
        for spans, host, queued in played[len(runs) :]:
            if (last := latest((host, *queued))).end == math.inf:
                return
            gaps = host.end - ends[-1][0], last.end - ends[-1][1]
            # While the host uses up or builds a lead, the slower of the two sets the lasting pace.
            runs.append(
                Run(max(gaps), spans, host if gaps[0] > gaps[1] * (1 + _SETTLED) else last, phase_names)
            )
            ends.append((host.end, last.end))

    def loop() -> Process:
        for count in range(1, MAX_STEPS + 1):
            world.spans = []
            yield from step()
            queued = tuple(span for device in devices for span in device.mark)
            played.append((world.spans, latest(each.last for each in threads), queued))
            take_finished()
            drained = len(runs) == count  # so the next step starts exactly as this one did
            repeated = len(runs) > 2 and math.isclose(
                runs[-1].step_seconds, runs[-2].step_seconds, rel_tol=_SETTLED
            )
            if count >= min_steps and (drained or repeated):
                break
        world.spans = []

    world.run(loop())
    world.env.run()
    if len(played) == MAX_STEPS:
        take_finished()
    return runs[-1]
