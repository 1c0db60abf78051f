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
_REACH = np.array(Factors(0.7, 0.7, 1, 1.2, 2.5, 0.4, 1.2, 2.5, 0.4, 0.5, 0.5, 0.1))
"""How far one step may go: further than this, the slopes say little."""
_STEP = 0.02


def _usual_error(trial: Trial, prior: Factors) -> float:
    """What is left once the machine is known. Measured compute is nearly exact, so it grows with all the rest."""
    setup, spread = trial.setup, trial.setup.constants.spread
    if not (setup.baseline or setup.trace.measurements):
        return spread["fitted_compute"]
    step = trial.step(prior)
    compute = step.resources["compute"] / step.step_seconds * math.exp(trial.log_error(prior))
    return spread["floor"] + spread["fitted_overhead"] * min(abs(1 - compute), 1.0)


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
    usual = np.array(
        [_usual_error(each, presets.prior) for each in trials] + [each.device_spread for each in baselines]
    )
    # Baselines of one model share the roofline's error on it, so together they count once.
    models = min(len({each.setup.trace.name for each in baselines.values()}), _INDEPENDENT_MODELS)
    shares = np.array(
        [min(1, _INDEPENDENT_RUNS / count)] * count + [models / len(baselines) for _ in baselines]
    )
    x, errors = prior, errors_at(prior)
    for iteration in range(_ITERATIONS):
        low, high = np.maximum(LOWEST, x - _REACH), np.minimum(HIGHEST, x + _REACH)
        outlying = np.maximum(_OUTLYING * usual, 2 * np.median(np.abs(errors[:count])))
        problem = Problem(shares / usual, prior, spreads, low, high, outlying, usual, np.array(TAILS))
        cost = problem.cost(x, errors)
        x, errors = problem.improve(x, errors, slopes_at(x), errors_at)
        if progress:
            progress(iteration + 1, _ITERATIONS)
        if cost - problem.cost(x, errors) < _SETTLED:
            break
    return Factors(*x.tolist())
