"""Tells a loop's steady steps from its start, and finds how long a step takes in the long run."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, replace
from itertools import pairwise

from emulator.capture.profiler.steps import MICROSECOND, ProfiledStep, Training
from emulator.common.errors import InputError
from emulator.common.text import plural
from emulator.common.units import format_seconds

_NOTICED = 0.05
"""A smaller share of a step is not worth acting on."""
_UNCOUNTED = "at most steps, so its workers cannot be counted."
_PAIRS = 4
"""A period must show in at least this many pairs of steps."""
_REPEATING = 0.5
"""Waits that are a period apart differ by less than this share of what other waits do."""
_WARMING = 2.0
"""Leading steps that are this many times as long as the later ones are still warming up."""


@dataclass(frozen=True)
class SteadySteps:
    """Times are in microseconds."""

    steps: tuple[ProfiledStep, ...]
    typical: ProfiledStep
    """The real step of median length.

    Medians per operator would drop every stall that moves about, and so sum to less than any real step;
    means would spread one slow step over all. A real step also keeps its waits consistent.
    """
    length: float
    spread: float
    workers: int | None = None
    """If the loader's workers set the pace: how many there seem to be."""
    loader_wait: float = 0.0
    """How long the mean step waits for those workers."""


def find_pace(training: Training, warnings: list[str]) -> SteadySteps:
    steps = _without_warm_up(_without_compilation(training.steps, warnings), warnings)
    lengths = [step.length for step in steps]
    periods = [later.done - earlier.done for earlier, later in pairwise(steps)] or [steps[0].busy]
    if statistics.median(periods) > (1 + _NOTICED) * statistics.median(lengths) and _falls_behind(steps):
        warnings.append(
            f"The host's steps of {_text(statistics.median(lengths))} ran ahead of the GPU, so the step is the "
            f"GPU's {_text(statistics.median(periods))}."
        )
        lengths = periods[:1] * (len(steps) - len(periods)) + periods
    timed = list(zip(lengths, steps, strict=True))
    timed = [(taken, step) for taken, step in timed if step.optimizes] or timed
    lengths = [taken for taken, _ in timed]
    middle, length = statistics.median_low(lengths), statistics.median(lengths)
    if middle <= 0:
        raise InputError(
            "has damaged times: the GPU finishes later steps no later than earlier ones. Profile it again."
        )
    typical = next(step for taken, step in timed if taken == middle)
    # A step that is shorter than its GPU work only shows the host running ahead.
    spread = statistics.pstdev(max(taken, min(step.busy, length)) for taken, step in timed) / length
    return _with_loader(SteadySteps(steps, typical, length, spread), warnings)


def _text(microseconds: float) -> str:
    return format_seconds(microseconds * MICROSECOND)


def _falls_behind(steps: tuple[ProfiledStep, ...]) -> bool:
    """Whether the GPU's backlog grows, rather than coming and going with the host's stalls."""
    lags = [step.done - step.end for step in steps]
    return len(steps) == 1 or lags[-1] - lags[0] > _NOTICED * (steps[-1].end - steps[0].end)


def _without_compilation(steps: tuple[ProfiledStep, ...], warnings: list[str]) -> tuple[ProfiledStep, ...]:
    """The rest of such a step is no use either: it tunes kernels and fills caches."""
    kept = tuple(step for step in steps if step.compiling <= _NOTICED * step.length)
    if not kept:
        compiling, whole = sum(step.compiling for step in steps), sum(step.length for step in steps)
        raise InputError(
            f"has no step without compilation: torch.compile took {_text(compiling)} of the {_text(whole)} profiled. "
            "Profile later steps, with schedule=torch.profiler.schedule(wait=5, warmup=2, active=5)."
        )
    if len(kept) < len(steps):
        warnings.append(f"Left out {plural(len(steps) - len(kept), 'step')} in which torch.compile compiled.")
    return kept


def _without_warm_up(steps: tuple[ProfiledStep, ...], warnings: list[str]) -> tuple[ProfiledStep, ...]:
    usual = statistics.fmean(step.length for step in steps[1:] or steps)
    for first, step in enumerate(steps):
        # With gradient accumulation, the first step may simply be the one that runs the optimizer.
        later = [other.own_length for other in steps[first + 1 :] if other.optimizes == step.optimizes]
        if not later or step.own_length <= max(_WARMING * statistics.median_high(later), usual):
            break
    if first:
        warnings.append(
            f"Left out {plural(first, 'slow step')} at the start as warm-up; the first took {_text(steps[0].length)}."
        )
    return steps[first:]


def _period(steps: tuple[ProfiledStep, ...]) -> int | None:
    """Finds after how many steps the waits for the loader repeat, if they vary and do repeat."""
    cap = sorted(step.loading for step in steps)[-2:][0]  # an epoch's first batch takes longer than any other
    waits = [min(step.loading, cap) for step in steps]
    lags = range(1, min(len(waits) - _PAIRS, len(waits) * 2 // 3) + 1)
    change = {
        lag: statistics.fmean(abs(a - b) for a, b in zip(waits, waits[lag:], strict=False)) for lag in lags
    }
    if len(change) < 2:
        return None
    # Multiples of the period repeat about as well, so the first lag that is near the best is taken.
    usual = statistics.fmean(change.values())
    period = next(lag for lag in lags if change[lag] <= min(change.values()) + 0.15 * usual)
    varies = usual > _NOTICED * statistics.fmean(step.length for step in steps)
    return period if varies and period > 1 and change[period] < _REPEATING * usual else None


def _with_loader(pace: SteadySteps, warnings: list[str]) -> SteadySteps:
    """Workers deliver in turn, so the waits of a loop that outruns them repeat with their number.

    They start together, and until they drift apart the loop waits only once in each round.
    """
    steps = pace.steps
    waits, lengths = sorted(step.loading for step in steps), [step.length for step in steps]
    if sum(waits) <= _NOTICED * sum(lengths):
        return pace
    # An epoch's first batch takes longer than any other, which must not hide the waits that recur.
    *others, longest = waits
    usual = others[-1] if sum(others) > _NOTICED * sum(lengths) else longest
    stalls = [index for index, step in enumerate(steps) if step.loading > usual / 2]
    if period := _period(steps):
        stalls = list(range((len(steps) - 1) % period, len(steps), period))
    if len(steps) > 1 and len(stalls) == 1:
        warnings.append(
            f"One step waited {_text(longest)} for the DataLoader. If that recurs, the loader sets the pace; "
            "to see it, profile at least twice as many steps as the loader has workers."
        )
        # The batch that starts an epoch always has to be waited for.
        calm = tuple(step for step in steps if step.loading <= longest / 2)
        return replace(pace, typical=calm[0], length=calm[0].length) if len(calm) == 1 else pace
    workers = statistics.median_low([later - earlier for earlier, later in pairwise(stalls)] or [1])
    rounds = steps if workers == 1 else steps[stalls[0] + 1 : stalls[-1] + 1]
    if workers == 1 and len(stalls) == len(steps):
        length, wait = pace.length, pace.typical.loading
    else:
        length = statistics.fmean(step.length for step in rounds)
        wait = statistics.fmean(step.loading for step in rounds)
    bursts = f"in a pattern that repeats every {workers} steps, so it is taken to have {workers} workers"
    when = f"{bursts}. Try more with --workers." if workers > 1 else _UNCOUNTED
    warnings.append(
        f"The DataLoader sets the pace, at a batch every {_text(length)} on average. The loop waits for it {when}"
    )
    times = [sum(lengths[a + 1 : b + 1]) / (b - a) for a, b in pairwise(stalls)] or [length]
    spread = statistics.pstdev(times) / length
    return replace(pace, length=length, spread=spread, workers=workers, loader_wait=wait)
