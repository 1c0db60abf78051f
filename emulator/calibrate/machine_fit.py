"""Finds the factors that best explain one machine's runs, in few simulations of each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from emulator.calibrate.factors import HIGHEST, LOWEST, TAILS, Factors, Presets
from emulator.calibrate.least_error import Problem
from emulator.common.progress import Progress
from emulator.costs.table import Floats
from emulator.hardware.interconnect import crowding_power, node_crowding_power
from emulator.prediction.baseline import Speeds, with_python_kept
from emulator.prediction.setup import Setup
from emulator.scenario.calibrated import calibrated_constants
from emulator.scenario.machine import build_machine
from emulator.sim.timeline import Run
from emulator.strategies.process import expected_maximum
from emulator.strategies.simulate import simulate
from emulator.studies.runs import MeasuredRun

_ITERATIONS, _SETTLED = 8, 0.1
_INDEPENDENT_RUNS, _INDEPENDENT_MODELS = 12, 6
"""Runs share the model's errors, so more than these add no further weight against the priors."""
_OUTLYING = 5
"""A run that is so many times its usual error off is an outlier, unless most runs are."""
_REACH = np.array(Factors(0.7, 0.7, 1, 1.2, 2.5, 0.4, 1.2, 2.5, 0.4, 0.4, 0.5, 0.5, 0.1))
"""How far one step may go: further than this, the slopes say little."""
_STILL_TOO_FAST = 2
"""A fit is stuck if the median run is predicted too fast by so many of its usual errors."""
_SLOWER = Factors(link_bandwidth=-1, network_bandwidth=-1), Factors(host=0.45)
_STEP, _LATENCY_STEP, _BASELINE_STEP = 0.1, 0.7, 0.02
"""Slopes are taken over these changes in a factor's log."""


class Trial:
    """A past run on machines that differ by a few factors.

    `setup` is the run under the presets' prior. Its trace and its baseline are worked out only that once.
    """

    def __init__(self, run: MeasuredRun, setup: Setup, presets: Presets) -> None:
        self.run, self.setup, self._presets = run, setup, presets
        self._scenario = replace(setup.scenario, jitter=run.scenario.jitter)
        self.step = lru_cache(maxsize=16)(self._step)

    def usual_speeds(self, factors: Factors) -> Speeds:
        if self.setup.trace.measurements:
            return Speeds(1.0, 1.0)
        return Speeds(math.exp(factors.host), math.exp(-factors.device))

    def _speeds(self, factors: Factors) -> Speeds:
        usual, baseline = self.usual_speeds(factors), self.setup.baseline
        return baseline.equation.speeds(baseline.equation.balance(usual)[0]) if baseline else usual

    def _step(self, factors: Factors) -> Run:
        setup, calibration, speeds = self.setup, self._presets.tried(factors), self._speeds(factors)
        constants = calibrated_constants(setup.constants, calibration)
        machine = build_machine(self._scenario, calibration, constants)
        job = replace(setup.job, machine=machine).slowed(speeds.host, speeds.device)
        return simulate(with_python_kept(job, speeds.host / self.usual_speeds(factors).host))

    def log_error(self, factors: Factors) -> float:
        return math.log(self.run.predicted(self.setup, self.step(factors).step_seconds) / self.run.seconds)

    def slopes(self, factors: Factors) -> Factors:
        """The critical path gives the slopes of host and device. Of the rest, only what this run uses is tried."""
        job, step = self.setup.job, self.step(factors)
        machine, slopes = job.machine, dict.fromkeys(Factors._fields, 0.0)

        def moved(name: str, by: float) -> Factors:
            return factors._replace(**{name: getattr(factors, name) + by})

        def try_moving(name: str, by: float = _STEP) -> None:
            by = by if getattr(factors, name) + by <= getattr(HIGHEST, name) else -by
            slopes[name] = math.log(self.step(moved(name, by)).step_seconds / step.step_seconds) / by

        for medium, used, fewest in (("link", machine.node_gpus, 2), ("network", machine.node_count, 1)):
            if used == 1:
                continue
            if self.setup.scenario.is_language:  # it is slow to simulate, and its messages are large
                slopes[f"{medium}_bandwidth"] = -step.resources[medium] / step.step_seconds
            else:
                try_moving(f"{medium}_bandwidth", -_STEP)
                try_moving(f"{medium}_latency", _LATENCY_STEP)
            power = crowding_power(machine.node_gpus, fewest)
            slopes[f"{medium}_crowding"] = slopes[f"{medium}_bandwidth"] * power
            if not job.one_process and job.pipeline.ranks == 1:
                try_moving(f"{medium}_slowdown")
        slopes["node_crowding"] = slopes["network_bandwidth"] * node_crowding_power(machine.node_count)
        if job.one_process and machine.gpus > 1:
            try_moving("python")

        compute = step.resources["compute"] / step.step_seconds
        host = step.resources["host"] / step.step_seconds
        here = self._speeds(factors)
        for name in ("host", "device"):
            there = self._speeds(moved(name, _STEP))
            change = host * math.log(there.host / here.host) + compute * math.log(there.device / here.device)
            # Python's costs follow the machine's host, and not what the baseline makes of it.
            kept = math.log(there.host / here.host) - _STEP * (name == "host")
            slopes[name] = (change - slopes["python"] * kept) / _STEP
        if self.run.scenario.jitter is None:
            slowest = expected_maximum(machine.gpus)
            slopes["jitter"] = compute * slowest / (1 + factors.jitter * slowest)
        return Factors(**slopes)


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
        of_baselines = np.array(
            [baseline_errors(x + move) - here for move in np.eye(len(x)) * _BASELINE_STEP]
        ).T
        return np.vstack([[trial.slopes(factors) for trial in trials], of_baselines / _BASELINE_STEP])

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
