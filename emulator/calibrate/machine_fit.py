"""Finds the factors that best explain one machine's runs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from emulator.calibrate.factors import HIGHEST, LOWEST, TAILS, Factors, Presets
from emulator.calibrate.least_error import Problem
from emulator.calibrate.trials import Trial
from emulator.costs.table import Floats
from emulator.scenario.sources import Progress

_ITERATIONS, _SETTLED = 8, 0.1
_INDEPENDENT_RUNS, _INDEPENDENT_MODELS = 12, 6
"""Runs share the model's errors, so more than these add no further weight against the priors."""
_OUTLYING = 5
"""A run that is so many times its usual error off is an outlier, unless most runs are."""
_REACH = np.array(Factors(0.7, 0.7, 1, 1.2, 2.5, 0.4, 1.2, 2.5, 0.4, 0.4, 0.5, 0.5, 0.1))
"""How far one step may go: further than this, the slopes say little."""
_STEP = 0.02
_STILL_TOO_FAST = 2
"""A fit is stuck if the median run is predicted too fast by so many of its usual errors."""
_SLOWER = Factors(link_bandwidth=-1, network_bandwidth=-1), Factors(host=0.45)


def _usual_errors(trials: Sequence[Trial], prior: Factors) -> list[float]:
    """Gives the error that each run keeps once the machine is known.

    Measured compute is nearly exact, so the error grows with the rest of the step. A machine on which that rest
    is usually large is noisy in all its runs.
    """
    spread, rests = trials[0].setup.constants.spread, {}
    for trial in trials:
        if trial.setup.baseline or trial.setup.trace.measurements:
            step = trial.step(prior)
            compute = step.resources["compute"] / step.step_seconds * math.exp(trial.log_error(prior))
            rests[trial] = min(abs(1 - compute), 1.0)
    usual = float(np.median(list(rests.values()) or 0.0))
    errors = {
        trial: spread["floor"] + spread["fitted_overhead"] * (rest + usual) for trial, rest in rests.items()
    }
    return [errors.get(trial, spread["fitted_compute"]) for trial in trials]


def best_factors(trials: Sequence[Trial], presets: Presets, progress: Progress | None = None) -> Factors:
    """A baseline counts too, as a run from names alone: it tells host from device."""
    baselines = {trial.setup.baseline.equation: trial for trial in trials if trial.setup.baseline}

    def baseline_errors(x: Floats) -> Floats:
        factors = Factors(*x.tolist())
        return np.array(
            [baseline.log_error(trial.usual_speeds(factors)) for baseline, trial in baselines.items()]
        )

    def errors_at(x: Floats) -> Floats:
        factors = Factors(*x.tolist())
        return np.append([trial.log_error(factors) for trial in trials], baseline_errors(x))

    def slopes_at(x: Floats) -> Floats:
        factors, here = Factors(*x.tolist()), baseline_errors(x)
        of_baselines = np.array([baseline_errors(x + move) - here for move in np.eye(len(x)) * _STEP]).T
        return np.vstack([[trial.slopes(factors) for trial in trials], of_baselines / _STEP])

    prior, spreads, count = np.array(presets.prior), np.array(presets.spreads), len(trials)
    usual = np.array(
        _usual_errors(trials, presets.prior) + [baseline.device_spread for baseline in baselines]
    )
    # Baselines of one model share the roofline's error on it, so together they count once.
    models = min(len({trial.setup.trace.name for trial in baselines.values()}), _INDEPENDENT_MODELS)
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
    return Factors(*min(found, key=lambda result: judge.cost(*result))[0].tolist())
