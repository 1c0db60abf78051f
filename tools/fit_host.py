"""Fits the host's constants to the host times in calibration/gpu/.

Launch costs come from the phases in which the host did not wait, with one speed for each machine. DataParallel's
Python then comes from replicas.csv, and that of FSDP and DTensor from one-rank.csv.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import geometric_mean

import numpy as np

from emulator.common.files import data_folder
from emulator.costs.constants import Constants, Group, constant_entries, default_constants
from emulator.costs.host import launch_counts, step_counts
from emulator.costs.table import Floats
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario
from emulator.scenario.file import Row, read_scenarios
from emulator.sim.device import LAUNCH_QUEUE_DEPTH
from emulator.sim.world import World
from emulator.strategies.job import Job
from emulator.strategies.process import Host
from emulator.strategies.schedules import Action
from emulator.strategies.simulate import rank_of, simulate
from tools.constant_files import TABLES, write_group
from tools.published import family_of
from tools.stage import Priors, Stage, stage_of

_STEPS, _REPLICAS, _ONE_RANK = "steps.csv", "replicas.csv", "one-rank.csv"
_LAUNCH_BOUND = 0.85
"""A run whose kernels take less of its step than this is launch-bound."""
_SPEED_PRIOR = (1.0, 1 / 1.5, 1.5)
_WEIGHT = 30.0
"""One model's weight against the priors, in each phase: three independent times that are 10% off."""
_HIDDEN_SHARE = 0.3
"""Of that weight, for launches that the GPU's work hides. They run slower, after the host's long waits."""
_KEPT_UP = 0.3
"""The GPU keeps up if it has less than this share of both passes left when the host has launched them."""
_ROUNDS = 10
_CAUGHT_UP_SECONDS = 1.5e-3
_LARGE_BYTES = 3e9
"""An optimizer cuts larger weights into so many kernels that it may fill the queue itself."""


@dataclass(frozen=True, eq=False)
class Measured:
    """A row of a table, and the job that it describes."""

    row: Row
    job: Job

    @property
    def machine(self) -> str:
        return self.row.carried["machine"]

    @property
    def family(self) -> str:
        return family_of(self.row.carried["source"])

    def belongs_to(self, name: str | None) -> bool:
        """`name` is a family's or a model's."""
        return name in (self.family, self.row.scenario.model)

    def seconds(self, column: str) -> Floats:
        return np.array([float(cell) / 1e3 for cell in self.row.carried.get(column, "").split()])


@cache
def _measured(table: str) -> tuple[Measured, ...]:
    rows = read_scenarios(data_folder("calibration") / "gpu" / table)
    if error := next((row.error for row in rows if row.error), None):
        raise error
    return tuple(
        Measured(row, resolve(row.scenario).job) for row in rows if "measured_host_ms" in row.carried
    )


@dataclass(frozen=True)
class Phase:
    """Host time that holds no wait for the GPU."""

    run: Measured
    name: str
    seconds: float
    counts: dict[str, float]
    shows: bool
    """Whether the GPU kept up with the host, so that the step waited for these launches."""


def _phases(run: Measured) -> Iterator[Phase]:
    """The host waits when the launch queue is full, for a batch that it copies, and for GradScaler's check."""
    job, host, device = run.job, run.seconds("measured_host_ms"), run.seconds("measured_device_ms")
    if job.batch.accumulation > 1 or job.habits.input_on != "device" or not len(device):
        return
    workload, habits, scaler = job.workload, job.habits, job.precision.scaler
    table, counts = workload.table, launch_counts(workload.trace)
    passes = {
        "forward": workload.rows.copies * ~table.backward,
        "backward": workload.rows.copies * table.backward,
    }
    launched = np.cumsum([0, *(table.launches @ copies for copies in passes.values())])
    host_ends, device_ends = np.cumsum(host), np.cumsum([0, *device[:2]])
    queued = launched[1:] - np.interp(host_ends[:2], device_ends, launched)
    # A phase's kernels are taken to be alike, which is rough, so a queue counts as full from half way.
    has_room = (queued < LAUNCH_QUEUE_DEPTH / 2) | (launched[1:] < LAUNCH_QUEUE_DEPTH)
    behind = device_ends[2] - host_ends[1]
    shows = bool(has_room[1] and behind < _KEPT_UP * device_ends[2])
    for index, (name, copies) in enumerate(passes.items()):
        if has_room[index]:
            yield Phase(run, name, host[index], {key: count @ copies for key, count in counts.items()}, shows)
    syncs = habits.optimizer == "adam-8bit" or (scaler and habits.optimizer != "fused-adam")
    if (
        has_room[1]
        and (behind < _CAUGHT_UP_SECONDS or not syncs)
        and workload.weights.trained_bytes < _LARGE_BYTES
    ):
        own = step_counts(
            habits.optimizer, len(workload.weights.trained), scaler, habits.clips, workload.software
        )
        yield Phase(run, "optimizer", host[2], own, shows)


def _priors(table: str) -> Priors:
    return {
        f"{group}.{name}": (entry.value, *entry.range)
        for group in ("host", "parallel")
        for name, entry in constant_entries(group).items()
        if entry.range and TABLES + table in entry.source
    }


def _stage(
    priors: Priors,
    errors_at: Callable[[Group], Floats],
    runs: Sequence[Measured],
    alike: Sequence[object],
    shares: Floats | float = 1.0,
) -> Stage:
    """Measurements that are `alike` each count for less. A host's times repeat to about 5%."""
    rows = Counter(alike)
    weights = shares * np.array([_WEIGHT / math.sqrt(rows[key]) for key in alike])
    return stage_of(priors, errors_at, [run.family for run in runs], weights.tolist(), 0.05, 0.15)


def _at_priors(stage: Stage) -> Group:
    return stage.moved(Group(), stage.problem.prior)


@cache
def host_phases() -> tuple[Phase, ...]:
    bare = [run for run in _measured(_REPLICAS) if run.job.machine.gpus == 1]
    return tuple(phase for run in (*_measured(_STEPS), *bare) for phase in _phases(run))


def _speeds(values: Group) -> dict[str, float]:
    """Each machine's factor on host time. The usual host is their mean, however many runs each has."""
    machines = sorted({phase.run.machine for phase in host_phases()})
    usual = geometric_mean(values[machine] for machine in machines)
    return {machine: values[machine] / usual for machine in machines}


@cache
def _launch_stage() -> Stage:
    """Its values are the constants, and a speed under each machine's name."""
    phases, priors = host_phases(), _priors(_STEPS)
    runs = [phase.run for phase in phases]
    counts = np.array([[p.counts.get(name.removeprefix("host."), 0.0) for name in priors] for p in phases])
    launches = np.array([phase.seconds for phase in phases]) / default_constants().host["launch_seconds"]

    def errors_at(values: Group) -> Floats:
        speeds = _speeds(values)
        predicted = counts @ [values[name] for name in priors] * [speeds[run.machine] for run in runs]
        errors: Floats = np.log(predicted / launches)
        return errors

    alike = [(p.run.row.scenario.model, p.run.job.workload.table.rows, p.name, p.shows) for p in phases]
    shares = np.array([1.0 if phase.shows else _HIDDEN_SHARE for phase in phases])
    return _stage(priors | {run.machine: _SPEED_PRIOR for run in runs}, errors_at, runs, alike, shares)


@cache
def _launch_fit(family: str | None) -> Group:
    stage = _launch_stage().without(phase.run.belongs_to(family) for phase in host_phases())
    return stage.solved(_at_priors(stage), _ROUNDS)


def _launching(family: str | None) -> Constants:
    return default_constants().replaced({name: _launch_fit(family)[name] for name in _priors(_STEPS)})


def _replicate_and_forward(job: Job) -> Floats:
    """The host's seconds in DataParallel's `replicate` and in its `parallel_apply`."""
    world = World()
    world.run(rank_of(job, Host(world)).act(Action("forward", 0)))
    spans = [span for span in world.spans if span.resource == "host"]
    replicate, forward = ([span for span in spans if span.phase == name] for name in ("replicate", "forward"))
    start, cloned = min(span.start for span in replicate), max(span.end for span in replicate)
    return np.array([cloned - start, max(span.end for span in forward) - cloned])


def _replicated() -> list[Measured]:
    return [run for run in _measured(_REPLICAS) if run.job.machine.gpus > 1]


def _with_bare_step(run: Measured) -> Scenario:
    """The run, with its model's bare step as the baseline if that was timed on the same machine."""
    asked = run.row.scenario
    for bare in _measured(_REPLICAS):
        alike = (bare.row.scenario.model, bare.row.scenario.precision) == (asked.model, asked.precision)
        if alike and bare.machine == run.machine and bare.job.machine.gpus == 1:
            return asked.but(baseline_ms=float(bare.row.carried["measured_ms"]))
    return asked


@cache
def _replica_stage(family: str | None) -> Stage:
    """Each run gives two measurements. A host's speed drifts, so the bare steps timed beside them give it."""
    runs, priors = _replicated(), _priors(_REPLICAS)
    speeds, launching = _speeds(_launch_fit(family)), _launching(family)
    searches = [name for name in priors if name.startswith("host.")]
    for machine in speeds:
        asked = [_with_bare_step(run) for run in runs if run.machine == machine]
        if shown := {resolve(s, launching).job.machine.host_factor for s in asked if s.has_baseline}:
            speeds[machine] = geometric_mean(shown)

    @cache
    def jobs_at(*values: float) -> list[Job]:
        constants = launching.replaced(dict(zip(searches, values, strict=True)))
        return [resolve(run.row.scenario, constants).job.slowed(speeds[run.machine]) for run in runs]

    def errors_at(values: Group) -> Floats:
        jobs, parallel = jobs_at(*(values[name] for name in searches)), launching.replaced(values).parallel
        predicted = [_replicate_and_forward(job.with_machine(constants=parallel)) for job in jobs]
        errors: Floats = np.log(np.ravel(predicted) / measured)
        return errors

    measured = np.ravel([run.seconds("measured_dp_host_ms")[1:3] for run in runs])
    alike = [(run.row.carried["source"].partition("-")[2], part) for run in runs for part in range(2)]
    twice = [run for run in runs for _ in range(2)]
    return _stage(priors, errors_at, twice, alike).without(run.belongs_to(family) for run in twice)


@cache
def _replica_fit() -> tuple[Group, Floats]:
    """The constants, and the errors' slopes there."""
    stage = _replica_stage(None)
    near = stage.solved(_at_priors(stage), _ROUNDS, stage.slopes(_at_priors(stage)))
    slopes = stage.slopes(near)
    return stage.solved(near, _ROUNDS, slopes), slopes


def _rank_stage() -> Stage:
    runs, priors = [run for run in _measured(_ONE_RANK) if run.job.machine.gpus > 1], _priors(_ONE_RANK)
    speeds, launching = _speeds(_launch_fit(None)), _launching(None)

    def errors_at(values: Group) -> Floats:
        constants = launching.replaced(values)
        jobs = (resolve(run.row.scenario, constants).job.slowed(speeds[run.machine]) for run in runs)
        errors: Floats = np.log([simulate(job).step_seconds for job in jobs] / measured)
        return errors

    measured = np.ravel([run.seconds("measured_ms") for run in runs])
    return _stage(priors, errors_at, runs, [run.row.carried["source"].partition(".")[0] for run in runs])


@cache
def host_constants_without(family: str | None) -> Constants:
    """The default constants, with this stage's as the other families of models alone would have them.

    `family` is as `family_of` gives it. A model's whole name leaves out only that model, and None nothing.
    """
    values, slopes = _replica_fit()
    if any(run.belongs_to(family) for run in _replicated()):
        values = _replica_stage(family).solved(values, _ROUNDS, slopes)
    return _launching(family).replaced(values)


def write_host_constants() -> None:
    ranks = _rank_stage()
    shared = ranks.solved(_at_priors(ranks), _ROUNDS)
    constants = host_constants_without(None).replaced(shared)
    said = _launch_stage().remarks(_launch_fit(None)) | _replica_stage(None).remarks(_replica_fit()[0])
    said |= ranks.remarks(shared)
    for group in ("host", "parallel"):
        own = {
            name.removeprefix(f"{group}."): text
            for name, text in said.items()
            if name.startswith(f"{group}.")
        }
        write_group(group, getattr(constants, group), own)


def replica_errors() -> list[tuple[Measured, float]]:
    """For each DataParallel run whose bare step was timed on the same machine: the relative error of replicate
    plus forward, with that step as the baseline and the run's model left out."""
    errors = []
    for run in _replicated():
        if (asked := _with_bare_step(run)).has_baseline:
            predicted = _replicate_and_forward(resolve(asked, host_constants_without(asked.model)).job).sum()
            errors.append((run, float(predicted / run.seconds("measured_dp_host_ms")[1:3].sum() - 1)))
    return errors


def measured_steps() -> tuple[Measured, ...]:
    return _measured(_STEPS)


def is_launch_bound(run: Measured) -> bool:
    """A step that was not profiled is launch-bound if the GPU kept up with the host."""
    if len(busy := run.seconds("measured_busy_ms")):
        return bool(busy[0] < _LAUNCH_BOUND * run.seconds("measured_ms")[0])
    return any(phase.shows for phase in host_phases() if phase.run is run)
