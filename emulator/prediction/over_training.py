"""Follows a what-if over the epochs of training."""

from __future__ import annotations

from dataclasses import fields
from itertools import pairwise

from msgspec import structs

from emulator.methods.base import State
from emulator.prediction.epoch import plan_seconds
from emulator.prediction.estimate import epoch_of
from emulator.prediction.memory import memory_use
from emulator.prediction.setup import Setup
from emulator.prediction.what_if import TrainingStage
from emulator.scenario.build import changed_job, what_ifs_of
from emulator.scenario.what_if import PROGRESS_WITHOUT_EPOCHS, WhatIfs
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate

MAX_SAMPLED_EPOCHS = 100
"""Longer runs are cut into this many stretches, and each is taken to be like its first epoch."""


def over_training(setup: Setup, fits_memory: bool, warnings: list[str]) -> tuple[TrainingStage, ...]:
    """Gives the stretches of like epochs, and adds warnings about them."""
    what_ifs = what_ifs_of(setup.scenario, setup.constants)
    spans = _spans(what_ifs)
    states = [state for _, _, state in spans]
    warnings += [warning for state in states for warning in state.warnings]
    if len(states) == 1 and _same(states[0], State(trace=what_ifs.trace, input_ratio=what_ifs.input_ratio)):
        warnings.append("The what-if changes nothing in this scenario.")
    if len(states) > 1 and not setup.scenario.epochs:
        warnings.append(
            f"The methods change over training, and this is {PROGRESS_WITHOUT_EPOCHS:.0%} of the way through. "
            "Add --epochs for the whole of it."
        )
    plain = setup.plain_job()
    jobs = [(first, stop, changed_job(plain, state)) for first, stop, state in spans]
    for first, _, job in jobs if len(jobs) > 1 and fits_memory else ():
        if (memory := memory_use(job, setup.constants.overhead)) and not memory.fits:
            warnings.append(f"In epoch {first + 1:,} this does not fit in memory, so it would stop there.")
            break
    return _stages(setup, jobs) if setup.scenario.epochs else ()


def _same(one: State, other: State) -> bool:
    """Traces compare by identity, and users' methods may build an equal one for every epoch."""
    ignored = ("trace", "epoch", "progress", "strategy", "gpus", "warnings")
    names = [field.name for field in fields(one) if field.name not in ignored]
    same_trace = one.trace is other.trace or structs.astuple(one.trace) == structs.astuple(other.trace)
    return same_trace and all(getattr(one, name) == getattr(other, name) for name in names)


def _spans(what_ifs: WhatIfs) -> list[tuple[int, int, State]]:
    """Lists each stretch of like epochs: its first, the one after its last, and what the methods make of it."""
    epochs = what_ifs.scenario.epochs
    if not epochs:
        start, shown = what_ifs.state(0, 0.0), what_ifs.headline()
        return [(0, 1, state) for state in ([shown] if _same(start, shown) else [start, shown])]
    count, spans = min(epochs, MAX_SAMPLED_EPOCHS), list[tuple[int, int, State]]()
    for first, stop in pairwise(epochs * index // count for index in range(count + 1)):
        state = what_ifs.state(first, first / epochs)
        if spans and _same(spans[-1][2], state):
            first, _, state = spans.pop()
        spans.append((first, stop, state))
    return spans


def _stages(setup: Setup, jobs: list[tuple[int, int, Job]]) -> tuple[TrainingStage, ...]:
    stages, planned = [], set[object]()
    for first, stop, job in jobs:
        step = simulate(job).step_seconds
        if (epoch := epoch_of(setup.with_job(job), step)) is None:
            return ()
        shapes = _convolution_shapes(job)
        plans = len(shapes - planned) * plan_seconds(job, setup.constants.overhead) * (1 + epoch.ragged)
        planned |= shapes
        once = plans if first else epoch.seconds - epoch.later_seconds
        stages.append(TrainingStage(first + 1, stop, step, once + (stop - first) * epoch.later_seconds))
    return tuple(stages)


def _convolution_shapes(job: Job) -> set[object]:
    """An engine creates a plan for each of these the first time that it meets it."""
    trace, shapes = job.workload.trace, set[object]()
    for primitive in (primitive for primitive in trace.primitives if primitive.convolution):
        size = trace.tensors[primitive.reads[0]].shape if primitive.reads else primitive.flops
        shapes.add((primitive.name, primitive.convolution, size, job.workload.input_ratio))
    return shapes
