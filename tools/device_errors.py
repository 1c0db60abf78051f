"""One-GPU runs' log errors as quick functions of the device constants: all their kernels are timed in one pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from emulator.costs.constants import Constants, Group
from emulator.costs.kernels import Floats, Kernels
from emulator.costs.roofline import estimate, tensor_core_seconds, throttled
from emulator.prediction.resolve import resolve
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate
from emulator.studies.runs import MeasuredRun

_SLOWDOWNS = np.log([0.5, 0.8, 1.0, 1.25, 2.0])


class _Totals:
    """The device time of each job's passes."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        groups, self.busy = defaultdict(list), np.zeros(len(jobs))
        for number, job in enumerate(jobs):
            work, table = job.workload, job.workload.table
            kernels = table.kernels(job.device_batch / work.trace.batch, work.input_ratio)
            self.busy[number] = tensor_core_seconds(kernels, work.gpu, table.precision) @ table.repeats
            # A model repeats its layers, so each distinct kernel is timed once.
            launched = np.flatnonzero(kernels.launches)
            columns = np.ascontiguousarray(np.array(kernels.select(launched), dtype=float).T)
            whole_rows = columns.view(f"V{columns.shape[1] * columns.itemsize}").ravel()
            _, rows, alike = np.unique(whole_rows, return_index=True, return_inverse=True)
            part = np.full(len(rows), number), np.bincount(alike, table.repeats[launched])
            groups[work.gpu, table.precision, work.software].append((*part, *kernels.select(launched[rows])))
        self.groups = {
            key: list(map(np.concatenate, zip(*parts, strict=True))) for key, parts in groups.items()
        }

    def __call__(self, constants: Group) -> Floats:
        totals = np.zeros(len(self.busy))
        for conditions, (numbers, repeats, *columns) in self.groups.items():
            own, transposes = estimate(Kernels(*columns), *conditions, constants)
            totals += np.bincount(numbers, (own + transposes) * repeats, len(totals))
        return throttled(totals, self.busy, self.busy / totals, constants)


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
        jobs = [resolve(run.scenario, constants).job for run in runs]
        steps = [
            [simulate(job.slowed(device=factor)).step_seconds for factor in np.exp(_SLOWDOWNS).tolist()]
            for job in jobs
        ]
        totals, measured = _Totals(jobs), np.array([[run.seconds] for run in runs])
        return RunErrors(runs, totals, totals(constants.device), np.log(np.array(steps) / measured))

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
