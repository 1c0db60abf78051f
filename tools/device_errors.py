"""Log errors as quick functions of the device constants: all measurements' kernels are timed in one pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulator.costs.constants import Constants, Group
from emulator.costs.kernels import Floats, Kernels
from emulator.costs.roofline import estimate
from emulator.hardware.gpus import Gpu
from emulator.prediction.resolve import resolve
from emulator.strategies.simulate import simulate
from emulator.studies.runs import MeasuredRun
from tools.kernel_table import Timing

_SLOWDOWNS = np.log([0.5, 0.8, 1.0, 1.25, 2.0])


class _Totals:
    """The device time of several measurements, each given as its number, GPU, use of TF32 and kernels."""

    def __init__(self, parts: Iterable[tuple[int, Gpu, bool, Kernels]]) -> None:
        groups, self.count = defaultdict(list), 0
        for number, gpu, tf32, kernels in parts:
            # A model repeats its layers, so each distinct kernel is timed once.
            busy = kernels.select(np.flatnonzero(kernels.launches))
            columns = np.ascontiguousarray(np.array(busy, dtype=float).T)
            whole_rows = columns.view(f"V{columns.shape[1] * columns.itemsize}").ravel()
            _, rows, repeats = np.unique(whole_rows, return_index=True, return_counts=True)
            groups[gpu, tf32].append((np.full(len(rows), number), repeats, *busy.select(rows)))
            self.count = max(self.count, number + 1)
        self.groups = {
            key: list(map(np.concatenate, zip(*each, strict=True))) for key, each in groups.items()
        }

    def __call__(self, constants: Group) -> Floats:
        totals = np.zeros(self.count)
        for (gpu, tf32), (numbers, repeats, *columns) in self.groups.items():
            own, transposes = estimate(Kernels(*columns), gpu, tf32, constants)
            totals += np.bincount(numbers, (own + transposes) * repeats, self.count)
        return totals


class KernelErrors:
    def __init__(self, timings: Sequence[Timing]) -> None:
        self.measured = np.array([each.seconds for each in timings])
        self.totals = _Totals(
            (number, each.gpu, each.dtype == "tf32", kernel)
            for number, each in enumerate(timings)
            for kernel in each.kernels
        )

    def __call__(self, constants: Group) -> Floats:
        errors: Floats = np.log(self.totals(constants) / self.measured)
        return errors


@dataclass(frozen=True, eq=False)
class RunErrors:
    """Each run is simulated with its device at a few speeds. Other constants then only move it along that curve."""

    runs: Sequence[MeasuredRun]
    totals: _Totals
    simulated_totals: Floats
    curves: Floats
    """The log error of each run at each of the slowdowns."""

    @staticmethod
    def simulated(runs: Sequence[MeasuredRun], constants: Constants) -> RunErrors:
        parts, curves = [], []
        for number, run in enumerate(runs):
            job = resolve(run.scenario, constants).job
            work = job.workload
            kernels = work.table.kernels(job.device_batch / work.trace.batch, work.input_ratio)
            parts.append((number, work.gpu, work.trace.precision == "tf32", kernels))
            steps = [simulate(job.slowed(device=each)).step_seconds for each in np.exp(_SLOWDOWNS).tolist()]
            curves.append(np.log(steps) - np.log(run.seconds))
        totals = _Totals(parts)
        return RunErrors(runs, totals, totals(constants.device), np.array(curves))

    def anchored(self, constants: Constants) -> RunErrors:
        """With the curves shifted so that they agree with the simulator at `constants`."""
        shifts = np.array([run.log_error(constants) for run in self.runs]) - self(constants.device)
        return replace(self, curves=self.curves + shifts[:, None])

    def __call__(self, constants: Group) -> Floats:
        slowdown = np.log(self.totals(constants) / self.simulated_totals)
        rows, left = np.arange(len(slowdown)), np.searchsorted(_SLOWDOWNS[1:-1], slowdown)
        share = (slowdown - _SLOWDOWNS[left]) / np.diff(_SLOWDOWNS)[left]
        errors: Floats = self.curves[rows, left] * (1 - share) + self.curves[rows, left + 1] * share
        return errors
