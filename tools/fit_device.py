"""The first stage of `make fit`: the device constants, from kernel measurements and then from one-GPU runs.

`python -m tools.fit_device` writes them; with `--left-out` it prints the errors on what a fit has not seen.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from emulator.calibrate.least_error import Problem
from emulator.costs.constants import Constants, Group, constant_entries, default_constants
from emulator.costs.kernels import Floats
from emulator.scenario.fields import Scenario
from emulator.studies.runs import MeasuredRun
from tools.constant_files import remarks_on, write_group
from tools.device_errors import KernelErrors, RunErrors
from tools.kernel_table import kernel_timings
from tools.published import architecture, chip, one_gpu_runs, published

_RUN_WEIGHT, _FEW_RUNS = 200.0, 20
"""A machine's weight against the priors. One with fewer runs counts for less: it shows few architectures."""
_KERNEL_WEIGHT = 40.0
"""Of a lone measurement. The rows of one sweep share their GPU's quirks, so n of them count as sqrt(n)."""
_BURST = "burst_speedup"
"""Fitted beside the kernel constants and not shipped: see `Timing.burst`."""
_BURST_PRIOR = 1.1, 1.0, 1.4
_UNFUSED = "bert", "gpt"
"""Their published runs stored the attention scores, which the traces do not. They are judged but teach nothing."""
_STEP = 0.02


@dataclass(frozen=True)
class Stage:
    """Some constants, and the measurements that decide them."""

    names: tuple[str, ...]
    errors_at: Callable[[Group], Floats]
    sources: Sequence[str]
    """The GPU or machine of each measurement."""
    problem: Problem

    def moved(self, values: Group, x: Floats) -> Group:
        return Group(values | dict(zip(self.names, np.exp(x).tolist(), strict=True)))

    def slopes(self, values: Group) -> Floats:
        here = self.errors_at(values)
        moved = [Group(values | {name: values[name] * np.exp(_STEP)}) for name in self.names]
        return np.array([self.errors_at(each) - here for each in moved]).T / _STEP

    def solved(self, values: Group, rounds: int, slopes: Floats | None = None) -> Group:
        """Gauss-Newton from `values`. Near a known fit, its `slopes` can serve throughout."""
        x, errors = np.log([values[name] for name in self.names]), self.errors_at(values)
        for _ in range(rounds):
            now = self.slopes(self.moved(values, x)) if slopes is None else slopes
            x, errors = self.problem.improve(x, errors, now, lambda x: self.errors_at(self.moved(values, x)))
        return self.moved(values, x)

    def without(self, rows: Iterable[bool]) -> Stage:
        weights = np.where(list(rows), 0.0, self.problem.weights)
        return replace(self, problem=replace(self.problem, weights=weights))

    def remarks(self, values: Group) -> dict[str, str]:
        """Why a constant deserves less trust, if it does."""
        x = np.log([values[name] for name in self.names])
        found = remarks_on(self.problem, x, self.errors_at(values), self.slopes(values), self.sources)
        return dict(zip(self.names, found, strict=True))


def _priors(source: str) -> dict[str, tuple[float, float, float]]:
    entries = constant_entries("device").items()
    return {name: (each.value, *each.range) for name, each in entries if each.range and source in each.source}


def _stage(
    priors: dict[str, tuple[float, float, float]],
    errors_at: Callable[[Group], Floats],
    sources: Sequence[str],
    weights: Sequence[float],
) -> Stage:
    """A prior's spread is a quarter of its range, in logs."""
    prior, low, high = np.log(list(priors.values())).T
    problem = Problem(np.array(weights), prior, (high - low) / 4, low, high, outlying=0.12)
    return Stage(tuple(priors), errors_at, sources, problem)


@cache
def _kernel_stage() -> Stage:
    timings = kernel_timings()
    errors, burst = KernelErrors(timings), np.array([each.burst for each in timings])
    sweeps = Counter((each.gpu.name, each.kind, each.dtype) for each in timings)
    return _stage(
        _priors("kernels.csv") | {_BURST: _BURST_PRIOR},
        lambda values: errors(values) - burst * np.log(values[_BURST]),
        [chip(MeasuredRun("", Scenario(gpu=each.gpu.name), 0.0)) for each in timings],
        [
            _KERNEL_WEIGHT * each.trust / sweeps[each.gpu.name, each.kind, each.dtype] ** 0.5
            for each in timings
        ],
    )


def _run_stage(errors: RunErrors) -> Stage:
    machines = [run.machine for run in errors.runs]
    rows = Counter(machines)
    weights = [_RUN_WEIGHT / max(rows[machine], _FEW_RUNS) for machine in machines]
    stage = _stage(_priors("one-GPU runs"), errors, machines, weights)
    return stage.without(architecture(run) in _UNFUSED for run in errors.runs)


def _as_constants(values: Group) -> Constants:
    return default_constants().replaced(
        {f"device.{name}": values[name] for name in constant_entries("device")}
    )


@dataclass(frozen=True, eq=False)
class DeviceFit:
    values: Group
    runs: Stage
    kernel_slopes: Floats
    run_slopes: Floats

    def without(self, gpu: str = "", model: str = "", machine: str = "") -> Group:
        values = self.values
        if gpu in (kernels := _kernel_stage()).sources:
            values = kernels.without(each == gpu for each in kernels.sources).solved(
                values, 4, self.kernel_slopes
            )
        left_out = (
            chip(run) == gpu or architecture(run) == model or run.machine == machine for run in one_gpu_runs()
        )
        return self.runs.without(left_out).solved(values, 4, self.run_slopes)


@cache
def _shipped_fit() -> DeviceFit:
    values = _kernel_stage().solved(Group(default_constants().device | {_BURST: _BURST_PRIOR[0]}), 4)
    runs = _run_stage(RunErrors.simulated(one_gpu_runs(), _as_constants(values)))
    return DeviceFit(values, runs, _kernel_stage().slopes(values), runs.slopes(values))


@cache
def device_constants_without(gpu: str = "", architecture: str = "", machine: str = "") -> Group:
    """The `device` group, fitted again without a GPU (as `chip` names it), an architecture or a machine.

    A GPU is left out of the kernel measurements as well as the runs.
    """
    return _as_constants(_shipped_fit().without(gpu, architecture, machine)).device


def fit_from_priors() -> tuple[Group, dict[str, str]]:
    """The constants, and remarks on them. Of the fitted values, only the host's bear on the result."""
    priors = {name: each.value for name, each in constant_entries("device").items()}
    values = _kernel_stage().solved(Group(priors | {_BURST: _BURST_PRIOR[0]}), 10)
    errors = RunErrors.simulated(one_gpu_runs(), _as_constants(values))
    values = _run_stage(errors).solved(values, 5)
    runs = _run_stage(errors.anchored(_as_constants(values)))
    values = runs.solved(values, 5)
    return values, _kernel_stage().remarks(values) | runs.remarks(values)


def write_device_constants() -> None:
    write_group("device", *fit_from_priors())


def _report(title: str, groups: Iterable[str], errors: Iterable[float], least_rows: int) -> None:
    by_group = defaultdict(list)
    for group, error in zip(groups, errors, strict=True):
        by_group[group].append(abs(np.expm1(error)))
    medians = {group: np.median(each) for group, each in by_group.items() if len(each) >= least_rows}
    pooled = np.concatenate(list(by_group.values()))
    print(
        f"{title}: median {np.median(pooled):.1%}, p90 {np.quantile(pooled, 0.9):.1%} of {len(pooled)} rows; "
        f"mean of medians {np.mean(list(medians.values())):.1%}\n   ",
        ", ".join(f"{group} {median:.1%}" for group, median in medians.items()),
    )


def print_left_out_errors() -> None:
    stage, fit, timings = _kernel_stage(), _shipped_fit(), kernel_timings()
    errors, gpus = np.zeros(len(timings)), np.array(stage.sources)
    for gpu in set(stage.sources):
        values = stage.without(gpus == gpu).solved(fit.values, 4, fit.kernel_slopes)
        errors[gpus == gpu] = stage.errors_at(values)[gpus == gpu]
    kinds = [f"{each.kind} {each.dtype.replace('bf16', 'fp16')}" for each in timings]
    _report("kernels, in the fit", kinds, stage.errors_at(fit.values), 1)
    _report("kernels, GPU left out", kinds, errors, 1)
    _report("kernels, GPU left out", stage.sources, errors, 5)
    runs, listed = one_gpu_runs(), len(published("single-gpu"))
    machines = [run.machine for run in runs]
    for name, key in (("gpu", chip), ("architecture", architecture)):
        groups = {group: device_constants_without(**{name: group}) for group in set(map(key, runs))}
        folds = {group: _as_constants(values) for group, values in groups.items()}
        steps = [run.log_error(folds[key(run)]) for run in runs]
        _report(f"single-gpu.csv, {name} left out", machines[:listed], steps[:listed], 5)
        _report(f"with the baselines, {name} left out", machines, steps, 5)
        fused = [row for row, run in enumerate(runs) if architecture(run) not in _UNFUSED]
        _report("those, less unfused attention", [machines[i] for i in fused], [steps[i] for i in fused], 5)


if __name__ == "__main__":
    print_left_out_errors() if "--left-out" in sys.argv else write_device_constants()
