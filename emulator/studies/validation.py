"""Our error against measured runs, beside that of two naive predictors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from emulator.common.errors import blaming_row
from emulator.costs.constants import Constants
from emulator.costs.kernels import KERNEL
from emulator.hardware.names import bus_factor
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import on_one_gpu, resolve
from emulator.strategies.job import Job
from emulator.studies.runs import MeasuredRun

MIN_ROWS = 5
"""A machine with fewer rows is left out of averages over machines."""


@dataclass(frozen=True)
class Outcome:
    """Every time is the counterpart of `run.seconds`: a step, or an epoch."""

    run: MeasuredRun
    label: str
    predicted: float
    low: float
    high: float
    no_overhead: float
    """The time if each GPU ran as it does alone."""
    ring: float
    """That, plus a ring allreduce of the gradients at the link's nominal bandwidth."""

    @property
    def error(self) -> float:
        return self.predicted / self.run.seconds - 1

    @property
    def interval_needed(self) -> float:
        """This is the factor on the interval's width, in logs, that would just cover the measurement."""
        edge = self.low if self.error > 0 else self.high
        return math.log(self.run.seconds / self.predicted) / math.log(edge / self.predicted)


@dataclass(frozen=True)
class Score:
    """Errors are shares of the measured time; all but `bias` are absolute."""

    rows: int
    median_error: float
    p90_error: float
    bias: float
    """The median signed error; above 0 if we predict too slow."""
    coverage: float
    interval_width: float
    """The median half-width of the 90% interval."""
    no_overhead_error: float
    ring_error: float


def _own_share_seconds(job: Job) -> float:
    """Gives the time of the kernels of a split model's average rank, in one step."""
    stages = job.pipeline.stages or (job.workload,)
    kernels = {stage: stage.table.kernel[stage.rows.order] != KERNEL["collective"] for stage in set(stages)}
    seconds = {stage: stage.times(job.batch.size)[1][rows].sum() for stage, rows in kernels.items()}
    return float(sum(map(seconds.__getitem__, stages))) * job.batch.accumulation / job.pipeline.ranks


def judge(run: MeasuredRun, constants: Constants | None = None) -> Outcome:
    with blaming_row(run.where):
        asked = pin_baseline(run.scenario)
        answer = Estimate(setup := resolve(asked, constants))
        job, full, predicted = setup.job, setup.scenario, run.predicted(setup, answer.step_seconds)
        if full.is_split:
            compute = _own_share_seconds(job)
        else:
            alone = on_one_gpu(asked.but(batch_per_gpu=full.batch_per_gpu, strategy=full.strategy))
            compute = Estimate(resolve(alone, constants)).step_seconds
    ring_bytes = bus_factor("allreduce", full.gpus) * job.workload.weights.trained_bytes
    ring, steps = ring_bytes / job.machine.interconnect.nominal_bandwidth, predicted / answer.step_seconds
    gpus = f"{full.gpus} × {job.workload.gpu.label}"
    label = f"{setup.trace.name}, {full.precision}, {full.strategy}, {gpus}, {full.link}"
    low, high = answer.uncertainty.interval(predicted)
    return Outcome(run, label, predicted, low, high, compute * steps, (compute + ring) * steps)


def score(outcomes: Sequence[Outcome]) -> Score:
    figures = attrgetter("run.seconds", "predicted", "low", "high", "no_overhead", "ring")
    measured, predicted, low, high, no_overhead, ring = np.array(list(map(figures, outcomes))).T
    errors = predicted / measured - 1
    return Score(
        len(outcomes),
        float(np.median(np.abs(errors))),
        float(np.percentile(np.abs(errors), 90)),
        float(np.median(errors)),
        float(np.mean((low <= measured) & (measured <= high))),
        float(np.median((high - low) / (2 * predicted))),
        float(np.median(np.abs(no_overhead / measured - 1))),
        float(np.median(np.abs(ring / measured - 1))),
    )


def score_by_machine(outcomes: Sequence[Outcome]) -> dict[str, Score]:
    machines = dict.fromkeys(outcome.run.machine for outcome in outcomes)
    return {name: score([own for own in outcomes if own.run.machine == name]) for name in machines}


def mean_over_machines(scores: Iterable[Score]) -> Score | None:
    """Each machine with enough rows counts once, however many it has."""
    counted = [list(vars(score).values()) for score in scores if score.rows >= MIN_ROWS]
    if not counted:
        return None
    return Score(sum(rows for rows, *_ in counted), *np.mean(counted, axis=0)[1:].tolist())
