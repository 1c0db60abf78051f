"""The way in to the simulator. It touches no file, so predicting, fitting and searching all share it."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial

from emulator.sim.ledger import Memory
from emulator.sim.periods import with_skipped
from emulator.sim.steady import run_steady
from emulator.sim.timeline import Repeat, Run
from emulator.sim.world import World
from emulator.strategies.data_parallel import DataParallel
from emulator.strategies.ddp import Ddp
from emulator.strategies.job import Job
from emulator.strategies.loop import LOSS_CHECK, Rank
from emulator.strategies.pipeline import Pipelined
from emulator.strategies.process import Host
from emulator.strategies.schedules import Action, actions, round_size
from emulator.trace.repeats import unrolled

MOST_SHOWN = 64
"""Micro-batches in a timeline."""
DEPTHS = (5, 10, 24)
"""The blocks of each run that are played, in one attempt after another."""
LEAST_DEPTH = 4
_COSTLY_PASSES = 600
_LONG_PIPELINE = 32
"""Stages. Beyond it, the short steps are as short as they can be."""


def as_run(job: Job) -> Job:
    """With nothing to join, the bare model runs, unless the strategy is what keeps its weights."""
    keeps = job.precision.weights != "own" and job.machine.gpus > 1
    if job.replicas * job.degrees.context == 1 and not keeps and job.habits.offload != "all":
        return replace(job, strategy=job.strategy.alone())
    return job


def rank_of(job: Job, host: Host) -> Rank:
    """The process of a job without a pipeline."""
    job = as_run(job)
    return job.strategy.program(job, host) if isinstance(job.strategy, DataParallel) else Rank(job, host)


def _actions(job: Job, rank: int = 0) -> tuple[Action, ...]:
    pipeline, batch = job.pipeline, job.batch
    stages = len(pipeline.stages) // pipeline.ranks or 1
    return actions(pipeline.schedule, rank, pipeline.ranks, stages, batch.accumulation, batch.passes)


@contextmanager
def uncollected() -> Iterator[None]:
    """A step makes thousands of objects that all stay alive, and the collector would walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _min_steps(job: Job) -> int:
    return 3 if job.habits.loader and job.habits.loader.workers else 1


def _one_rank(job: Job, host: Host) -> Run:
    with closing(rank_of(job, host)) as rank:
        step = partial(rank.step, _actions(job))
        return run_steady(host.world, [rank.main], rank.devices, step, job.phases, _min_steps(job))


@uncollected()
def _by_periods(job: Job) -> Run:
    """Every micro-batch is played, but like blocks only until their period shows. If none does, they all are."""
    skips = job.pipeline.ranks == 1 and as_run(job).strategy.by_block
    longest = max((block.copies + 2 for block in job.workload.rows.blocks), default=0) * skips
    for depth in (depth for depth in DEPTHS if 1.5 * depth <= longest):
        host = Host(World(), depth=depth)
        if run := with_skipped(_one_rank(job, host), host.passes):
            return run
    return simulate_whole(job)


@uncollected()
def simulate_whole(job: Job) -> Run:
    """One steady-state step, with every micro-batch and every block played."""
    world = World()
    if job.pipeline.ranks == 1:
        return _one_rank(job, Host(world))
    stride = job.mesh.stride("pipeline")
    hosts = [Host(world, rank * stride, f", stage {rank}") for rank in range(job.pipeline.ranks)]
    program = Pipelined(as_run(job), hosts)
    threads, devices = [each.main for each in program.ranks], [each.device for each in program.ranks]
    run = run_steady(world, threads, devices, program.step, job.phases, _min_steps(job))
    for rank in program.ranks:
        rank.close()
    return replace(run, bubble_seconds=program.bubble_seconds)


@lru_cache(maxsize=32)
@uncollected()
def _short_step(job: Job) -> Run:
    """Jobs that differ only in their number of micro-batches share these, so they are kept."""
    return _by_periods(job).summary()


def _period(job: Job) -> int:
    """Micro-batches after which a schedule repeats."""
    pipeline = job.pipeline
    if pipeline.schedule == "dualpipe-v":
        return pipeline.ranks
    looped = len(pipeline.stages) > pipeline.ranks or pipeline.schedule in ("interleaved", "zero-bubble")
    return (looped and round_size(pipeline.ranks, job.batch.accumulation)) or pipeline.ranks


def _short_steps(job: Job) -> tuple[int, int]:
    """Micro-batches in the two steps that a longer one is worked out from."""
    period, stages = _period(job), len(job.pipeline.stages)
    if not stages:
        return (1, 2) if job.strategy.reduces_each_batch else (2, 3)
    if stages <= _LONG_PIPELINE:
        return 2 * period, 4 * period
    # A looped schedule is still warming up throughout its first round.
    return (period, 2 * period) if stages == job.pipeline.ranks else (2 * period, 3 * period)


def simulate(job: Job) -> Run:
    """One steady-state step. Past the first few, micro-batches add what those before them did."""
    count, (fewer, more) = job.batch.accumulation, _short_steps(job)
    # A host that waits for each micro-batch's end starts the next afresh, so one step shows what each takes.
    afresh = job.habits.checks_loss and job.habits.offload != "all" and job.batch.passes == 1
    # Where each one reduces, the first is then like the others, if the step before has left nothing behind.
    clean = job.habits.sync != "none" and job.habits.zero_grad == "none"
    alike = afresh and clean and as_run(job).strategy.reduces_each_batch
    more -= alike
    if count <= more + fewer * (not afresh):
        return _by_periods(job)
    loader, floor = job.habits.loader, 0.0
    if loader and loader.workers:  # they run beside the step, so they can only set a floor
        job, floor = job.with_habits(loader=None), count * loader.period_seconds(job.batch.size)
    if not afresh:
        play = _short_step if job.pipeline.ranks > 1 else _by_periods
        short, long = (play(job.with_batch(accumulation=played)) for played in (fewer, more))
        times = (count - more) / (more - fewer)
        return long.plus({long: times, short: -times}, floor)
    long = _by_periods(job.with_batch(accumulation=more))
    start, end, *_ = [long.begin] * alike + [span.end for span in long.spans if span.name == LOSS_CHECK]
    whole = long.repeating([Repeat((start, end), (start, end), count - more)])
    return whole.plus({}, floor) if floor else whole


def unrolled_job(job: Job) -> Job:
    """The same job, with a trace that lists every block."""
    stages = tuple(stage.of(unrolled(stage.trace)) for stage in job.pipeline.stages)
    workload = stages[0] if stages else job.workload.of(unrolled(job.workload.trace))
    return replace(job, workload=workload, pipeline=replace(job.pipeline, stages=stages))


def timeline(job: Job) -> Run:
    """A step to look at."""
    most = max(MOST_SHOWN // _period(job), 1) * _period(job)
    return simulate_whole(unrolled_job(job).with_batch(accumulation=min(job.batch.accumulation, most)))


def is_costly(job: Job) -> bool:
    """Whether one simulation takes so long that an answer should make do with few."""
    played = min(job.batch.accumulation, sum(_short_steps(job)))
    return played * len(job.pipeline.stages) > _COSTLY_PASSES


@uncollected()
def peak_memory(job: Job) -> list[Memory]:
    """Per GPU of the process, or in a pipeline per rank. Once gradients are there, micro-batches add nothing."""
    job, count = _at_largest_input(job).with_batch(passes=1).with_habits(loader=None), job.batch.accumulation
    if job.pipeline.ranks > 1:
        most = (2 if job.pipeline.schedule == "1f1b" else 3) * _period(job)
        peaks = _pipeline_peaks(job.with_batch(accumulation=min(count, most)))
        if count > most and job.pipeline.schedule == "gpipe":  # which keeps them all until backward starts
            fewer, more = (_pipeline_peaks(job.with_batch(accumulation=n), n + 2) for n in (most, most + 1))
            grown = (own.extended(other, count - most) for own, other in zip(fewer, more, strict=True))
            return [max(pair, key=lambda each: each.total) for pair in zip(peaks, grown, strict=True)]
        return peaks
    depth = LEAST_DEPTH if job.strategy.by_block else math.inf
    if count > 1 and (job.strategy.reduces_each_batch or "gradients" not in job.strategy.shards):
        job, count = job.with_habits(zero_grad="keep"), 1  # as any micro-batch after the first finds them
    job = job.with_batch(accumulation=min(count, 2))
    host = Host(World(), memory_only=True, depth=depth)
    # On one GPU, FSDP's mixed precision still keeps fp32 weights beside the ones that it computes with.
    # And a script's own DDP has its buckets there, though the trainers of language models leave it out.
    wraps = job.precision.weights != "own" or (
        isinstance(job.strategy, Ddp) and not job.workload.software.framework
    )
    rank = Rank(job, host) if wraps else rank_of(job, host)
    host.world.run(rank.step(_actions(job)))
    idle = job.machine.gpus - len(host.ledgers) if job.one_process else 0
    return [each.peak for each in host.ledgers] + [Memory()] * idle


def _at_largest_input(job: Job) -> Job:
    """Where a loop's inputs varied, its time is the mean one's, and its memory the largest one's."""
    workload, ratio = job.workload, job.workload.trace.largest_input_ratio
    return (
        job
        if ratio == 1
        else replace(job, workload=workload.of(workload.trace, workload.input_ratio * ratio))
    )


def _pipeline_peaks(job: Job, only: int = 0) -> list[Memory]:
    """What a rank holds does not depend on when the others are ready, so each plays its actions alone.

    `only` stops it after so many.
    """
    job, peaks, ranks = as_run(job).with_habits(input_on="device"), [], job.pipeline.ranks
    for index in range(ranks):
        host = Host(World(), index, memory_only=True)
        rank = Rank(job, host, workloads=[job.pipeline.stages[place] for place in job.pipeline.places(index)])
        # Under 1F1B, a rank holds no more once it has warmed up and run a backward and a forward.
        enough = ranks - index + 1 if job.pipeline.schedule == "1f1b" else job.batch.accumulation
        order = _actions(job.with_batch(accumulation=min(job.batch.accumulation, enough)), index)
        for part in (rank.begin(), *map(rank.act, order[:only])) if only else [rank.step(order)]:
            host.world.run(part)
        peaks.append(rank.ledger.peak)
        rank.close()
    return peaks
