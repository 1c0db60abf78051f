"""What a reader of an imported trace must know before trusting it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from emulator.capture.profiler.pace import SteadySteps
from emulator.capture.profiler.steps import MICROSECOND
from emulator.common.text import plural
from emulator.common.units import format_seconds
from emulator.sim.replay import replay
from emulator.trace.schema import UNEXPLAINED, Trace

_UNEVEN = 2.0
"""Steps this many times apart are not one workload."""
_HOST_BOUND = 0.2
"""With this share of the step spent waiting for the host, the profiler's cost to the host shows."""


def caveats(trace: Trace, pace: SteadySteps, with_peers: bool) -> Iterator[str]:
    if trace.gpu is None:
        yield "The profiler file does not name its GPU. Import it with --gpu before trying another."
    yield from _about_steps(pace)
    if trace.loop.optimizer == "none":
        yield "The profile holds no optimizer step, so none is counted. To add one, give `predict` --optimizer."
    run = replay(trace)
    path = run.critical_path.items()
    host = sum(seconds for (phase, resource), seconds in path if resource == "host" and phase != UNEXPLAINED)
    if host > _HOST_BOUND * run.step_seconds:
        yield (
            f"{host / run.step_seconds:.0%} of the step is the host's time, which includes the profiler's own "
            "overhead, so unprofiled steps are likely faster. `trace record` takes that overhead out."
        )
    kept = Counter(row.collective.op for row in trace.primitives if row.collective and row.owner == "model")
    if kept:
        yield (
            f"The model's own collectives ({', '.join(f'{count} {op}' for op, count in kept.most_common())}) keep "
            "their place in the step, and their recorded times are scaled to other links."
        )
    alone = len(pace.steps) == 1 and trace.world_size > 1 and pace.typical.exchanges
    if kept["send"] or kept["recv"]:
        yield "A send or recv lasts until the other rank is ready, so a faster link may save less than predicted."
    elif not with_peers and (kept or alone):
        yield "Collectives may include waiting for peers. Import every rank's file to take that out."


def _about_steps(pace: SteadySteps) -> Iterator[str]:
    steps = pace.steps
    if len(steps) < 3:
        yield f"Only {plural(len(steps), 'step')} could be used, which may not be typical. Profile 3 or more."
    lengths = [step.own_length * MICROSECOND for step in steps]
    if not pace.workers and max(lengths) > _UNEVEN * min(lengths):
        yield (
            f"The recorded steps run from {format_seconds(min(lengths))} to {format_seconds(max(lengths))}; "
            "the median one was kept. Check that it is the one you mean."
        )
    optimized = sum(step.optimizes for step in steps)
    if 0 < optimized < len(steps):
        yield (
            f"The optimizer ran in {optimized} of {len(steps)} steps, and one of those was kept. "
            "Give `predict` --accumulation if the others were micro-batches."
        )
