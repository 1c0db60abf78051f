"""Finds the factors that best explain one machine's runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from emulator.calibrate.factors import HIGHEST, LOWEST, TAILS, Factors, Presets
from emulator.calibrate.least_error import Problem
from emulator.calibrate.trials import Trial
from emulator.costs.table import Floats

_ITERATIONS, _SETTLED = 8, 0.1
_INDEPENDENT_RUNS, _INDEPENDENT_MODELS = 12, 6
"""Runs share the model's errors, so more than these add no further weight against the priors."""
_OUTLYING = 5
"""A run that is so many times its usual error off is an outlier, unless most runs are."""
_REACH = np.array(Factors(0.7, 0.7, 1, 1.2, 2.5, 0.4, 1.2, 2.5, 0.4, 0.4, 0.5, 0.5, 0.1))
"""How far one step may go: further than this, the slopes say little."""
_STEP = 0.02
_STILL_TOO_FAST = 2
"""In usual errors, for the median run."""
_SLOWER = Factors(link_bandwidth=-1, network_bandwidth=-1), Factors(host=0.45)


def _usual_errors(trials: Sequence[Trial], prior: Factors) -> list[float]:
    """What is left once the machine is known.

    Measured compute is nearly exact, so it grows with the rest of the step. A machine on which that rest is
    usually large is noisy in all its runs.
    """
    spread, rests = trials[0].setup.constants.spread, {}
    for each in trials:
        if each.setup.baseline or each.setup.trace.measurements:
            step = each.step(prior)
            compute = step.resources["compute"] / step.step_seconds * math.exp(each.log_error(prior))
            rests[each] = min(abs(1 - compute), 1.0)
    usual = float(np.median(list(rests.values()) or 0.0))
    return [
        spread["floor"] + spread["fitted_overhead"] * (rests[each] + usual)
        if each in rests
        else spread["fitted_compute"]
        for each in trials
    ]


def best_factors(
    trials: Sequence[Trial], presets: Presets, progress: Callable[[float, float], None] | None = None
) -> Factors:
    """A baseline counts too, as a run from names alone: it tells host from device."""
    baselines = {each.setup.baseline.equation: each for each in trials if each.setup.baseline}

    def baseline_errors(x: Floats) -> Floats:
        factors = Factors(*x.tolist())
        return np.array([each.log_error(trial.usual_speeds(factors)) for each, trial in baselines.items()])

    def errors_at(x: Floats) -> Floats:
        factors = Factors(*x.tolist())
        return np.append([each.log_error(factors) for each in trials], baseline_errors(x))

    def slopes_at(x: Floats) -> Floats:
        factors, here = Factors(*x.tolist()), baseline_errors(x)
        of_baselines = np.array([baseline_errors(x + each) - here for each in np.eye(len(x)) * _STEP]).T
        return np.vstack([[each.slopes(factors) for each in trials], of_baselines / _STEP])

    prior, spreads, count = np.array(presets.prior), np.array(presets.spreads), len(trials)
    usual = np.array(_usual_errors(trials, presets.prior) + [each.device_spread for each in baselines])
    # Baselines of one model share the roofline's error on it, so together they count once.
    models = min(len({each.setup.trace.name for each in baselines.values()}), _INDEPENDENT_MODELS)
    shares = np.array(
        [min(1, _INDEPENDENT_RUNS / count)] * count + [models / len(baselines) for _ in baselines]
    )

    def problem(x: Floats, errors: Floats) -> Problem:
        low, high = np.maximum(LOWEST, x - _REACH), np.minimum(HIGHEST, x + _REACH)
        outlying = np.maximum(_OUTLYING * usual, 2 * np.median(np.abs(errors[:count])))
        return Problem(shares / usual, prior, spreads, low, high, outlying, usual, np.array(TAILS))

    def descend(x: Floats) -> tuple[Floats, Floats]:
        errors = errors_at(x)
        for iteration in range(_ITERATIONS):
            near = problem(x, errors)
            cost = near.cost(x, errors)
            x, errors = near.improve(x, errors, slopes_at(x), errors_at)
            if progress:
                progress(iteration + 1, _ITERATIONS)
            if cost - near.cost(x, errors) < _SETTLED:
                break
        return x, errors

    found = [descend(prior)]
    if np.median(found[0][1][:count] / usual[:count]) < -_STILL_TOO_FAST:
        # A link or a host that the presets hide behind compute has no slope to follow, so start from a slow one.
        for direction in np.array(_SLOWER):
            starts = [prior + times * direction for times in range(1, 6)]
            found.append(descend(min(starts, key=lambda x: np.abs(errors_at(x)[:count]).sum())))
    judge = problem(*found[0])
    return Factors(*min(found, key=lambda each: judge.cost(*each))[0].tolist())
