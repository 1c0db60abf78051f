"""Applies a scenario's methods and schedule to its job. Only a scenario that has one imports this."""

from __future__ import annotations

from emulator.common.errors import InputError
from emulator.common.units import format_seconds
from emulator.methods.base import State, Wrapping
from emulator.methods.schedule import Scheduled
from emulator.methods.schedule_file import Schedule, read_schedule
from emulator.methods.specs import make_methods, run_methods
from emulator.scenario.completed import Completed
from emulator.strategies.job import Job
from emulator.strategies.registry import STRATEGIES, with_option
from emulator.trace.blocks import repeated_blocks
from emulator.trace.repeats import unrolled
from emulator.trace.schema import Trace
from emulator.transforms.recompute import with_recomputation

PROGRESS_WITHOUT_EPOCHS = 0.75
"""Where a method that changes over training is shown, when the number of epochs is unknown."""


class WhatIfs:
    """The methods and the schedule of a completed scenario, ready to be run on any epoch."""

    def __init__(
        self, scenario: Completed, model: Trace, input_ratio: float, schedule: Schedule | None = None
    ):
        """`model` is in the scenario's precision and layout. `schedule` stands in for the scenario's file."""
        self.scenario, self.model, self.input_ratio = scenario, model, input_ratio
        self.trace, self.methods = unrolled(model), make_methods(scenario.method or ())
        if schedule := schedule or (read_schedule(scenario.schedule) if scenario.schedule else None):
            self.methods.append(Scheduled(schedule))

    def headline(self, trace: Trace | None = None) -> State:
        """Gives the state that a prediction's figures describe. `trace` stands in for the unrolled model."""
        return self.state(0, 0.0 if self.scenario.epochs else PROGRESS_WITHOUT_EPOCHS, trace)

    def state(self, epoch: int, progress: float, trace: Trace | None = None) -> State:
        scenario, trace = self.scenario, trace or self.trace
        state = State(trace=trace, epoch=epoch, progress=progress, input_ratio=self.input_ratio)
        state.strategy, state.gpus = scenario.strategy, scenario.gpus
        state.wrapping = Wrapping(shards=STRATEGIES[scenario.strategy].shards, blocks=repeated_blocks(trace))
        run_methods(self.methods, state)
        try:
            state.trace = with_recomputation(state.trace, state.wrapping.recomputed)
        except InputError as error:
            where = "--method" if scenario.method else scenario.schedule
            raise InputError(f"recomputing {error.message}", where) from None
        state.warnings += _without_effect(scenario, state)
        return state


def changed_loop(job: Job, state: State) -> Job:
    if loader := job.habits.loader:
        slower = loader.taking(loader.sample_seconds + state.loader_seconds)
        job = job.with_habits(loader=slower)
    if state.compress_gradients:
        job = job.with_precision(reduction="fp16")
    wrapping = state.wrapping
    if wrapping.bucket_mb and not getattr(job.strategy, "bucket_mb", None):
        job = job.with_strategy(bucket_mb=wrapping.bucket_mb)
    job = job.with_strategy(bucket_boundaries=wrapping.bucket_boundaries, shard_units=wrapping.shard_units)
    return job.with_batch(passes=state.passes)


def _without_effect(scenario: Completed, state: State) -> list[str]:
    warnings, wrapping = [], state.wrapping
    for name, used, option in (
        ("Compressing gradients", state.compress_gradients, "backend"),
        ("The schedule's bucket_mb", wrapping.bucket_mb, "bucket_mb"),
        ("bucket_boundary", wrapping.bucket_boundaries, "bucket_boundaries"),
        ("shard_unit", wrapping.shard_units is not None, "shard_units"),
    ):
        if used and scenario.strategy not in (strategies := with_option(option)):
            warnings.append(
                f"{name} has no effect under {scenario.strategy}; it is for {', '.join(strategies)}."
            )
    if scenario.bucket_mb and wrapping.bucket_mb not in (None, scenario.bucket_mb):
        warnings.append("--bucket-mb overrules the schedule's bucket_mb.")
    if scenario.find_unused and wrapping.bucket_boundaries:
        warnings.append("bucket_boundary has no effect with --find-unused, which never rebuilds the buckets.")
    if state.loader_seconds and scenario.loader_ms_per_sample is None:
        warnings.append(
            f"The loader needs {format_seconds(state.loader_seconds)} more per sample, and is still assumed "
            "to keep up. To see whether it does, add --loader-ms-per-sample and --workers."
        )
    return warnings
