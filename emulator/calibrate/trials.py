"""A past run on machines that differ by a few factors: its error, and that error's slopes, in few simulations."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from emulator.calibrate.factors import HIGHEST, Factors, Presets
from emulator.hardware.interconnect import crowding_power, node_crowding_power
from emulator.prediction.baseline import Speeds, with_python_kept
from emulator.prediction.resolve import Setup
from emulator.scenario.calibrated import calibrated_constants
from emulator.scenario.machine import build_machine
from emulator.sim.timeline import Run
from emulator.strategies.process import expected_maximum
from emulator.strategies.simulate import simulate
from emulator.studies.runs import MeasuredRun

_STEP = 0.1
_LATENCY_STEP = 0.7


class Trial:
    """`setup` is the run under the presets' prior. Its trace and its baseline are worked out only that once."""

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
        """The critical path gives those of host and device. Of the rest, only what this run uses is tried."""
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
