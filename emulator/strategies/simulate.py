"""The way in to the simulator. It touches no file, so predicting, fitting and searching all share it."""

from __future__ import annotations

import gc
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import simpy
from msgspec import structs

from emulator.costs.kernels import KERNEL, Floats
from emulator.costs.split import messages_of
from emulator.sim.device import QUEUE_FULL
from emulator.sim.ledger import Account, Memory
from emulator.sim.periods import (
    STEADY,
    cycle_near,
    host_seconds,
    last_period,
    repeat_blocks,
    repeat_spans,
    stretch_between,
    unsteadiness,
)
from emulator.sim.steady import run_steady
from emulator.sim.timeline import Run
from emulator.sim.world import World
from emulator.strategies.data_parallel import DataParallel
from emulator.strategies.ddp import Ddp
from emulator.strategies.job import Batch, Job, Strategy
from emulator.strategies.loop import Rank
from emulator.strategies.pipeline import Pipelined
from emulator.strategies.process import Host
from emulator.strategies.schedules import Action, actions, round_size, warm_up
from emulator.trace.repeats import unrolled

MOST_SHOWN = 64
"""Micro-batches in a timeline."""
DEPTHS = (6, 10, 24)
"""The blocks of each run that are played, in one attempt after another."""
LEAST_DEPTH = 4
_COSTLY_PASSES = 600
_ROUGH = 1.0
"""A costly step may be this unsteady, if its critical path comes round and every rank can keep the pace."""
_WORTH_SHORTENING = 1.5
"""A step is played whole unless it has so many times the micro-batches of a short one."""
_IN_FLIGHT = 3
"""So many micro-batches on a rank show what any further one adds to its memory."""
_LONG_PIPELINE = 32
"""Stages. Beyond it, the short steps of 1F1B and GPipe are as short as they can be."""


def as_run(job: Job) -> Job:
    """With nothing to join, the bare model runs, unless the strategy is what keeps its weights."""
    keeps = job.precision.weights != "own" and job.machine.gpus > 1
    alone = job.replicas * job.degrees.context == 1 and not keeps and job.habits.offload != "all"
    return replace(job, strategy=Strategy()) if alone and not job.strategy.runs_alone else job


def rank_of(job: Job, host: Host) -> Rank:
    """Gives the process of a job without a pipeline."""
    job = as_run(job)
    return job.strategy.program(job, host) if isinstance(job.strategy, DataParallel) else Rank(job, host)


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


def _play(job: Job, laps: Container[int] = (), depth: float = math.inf) -> tuple[Run, list[Host]]:
    """Plays every micro-batch of a steady step. `laps` is as for `Rank.passes`, and `depth` as for `Host`."""
    if job.pipeline.ranks == 1:
        ranks = [rank_of(job, Host(World(), depth=depth))]
        step = partial(ranks[0].step, job.actions(), laps)
    else:
        env, stride = simpy.Environment(), job.mesh.stride("pipeline")
        hosts = [Host(World(env), rank * stride, f", stage {rank}") for rank in range(job.pipeline.ranks)]
        program = Pipelined(as_run(job), hosts)
        ranks, step = [*program.ranks], partial(program.step, laps)
    hosts, devices = [rank.host for rank in ranks], [device for rank in ranks for device in rank.devices]
    min_steps = 3 if job.habits.loader and job.habits.loader.workers else 1
    run = run_steady([host.main for host in hosts], devices, step, job.phases, min_steps)
    for rank in ranks:
        rank.close()
    return run, hosts


def _merges_buckets(job: Job) -> bool:
    """Tells whether only its buckets cut the blocks' passes, and whether they have the links to themselves."""
    strategy, workload = job.strategy, job.workload
    hooks = getattr(strategy, "sync_batchnorm", False) or job.habits.offloads_activations
    split = len(workload.weights.by_group) > 1 or messages_of(workload.trace).sent
    waits = workload.trace.measurements or KERNEL["sync"] in workload.table.kernel[workload.rows.copies > 1]
    return strategy.by_bucket and not (hooks or split or waits or strategy.is_hybrid)


def _by_periods(job: Job, laps: Container[int] = ()) -> tuple[Run, list[Host]]:
    """Plays like blocks only until their period shows, or merges their buckets. If that fails, all are played."""
    longest = max((block.copies + 2 for block in job.workload.rows.blocks), default=0)
    depths = [depth for depth in DEPTHS if 1.5 * depth <= longest and job.pipeline.ranks == 1]
    if depths and (joined := as_run(job)).strategy.by_block:
        for depth in depths:
            run, hosts = _play(job, laps, depth)
            if repeat_blocks(run, hosts[0].block_laps):
                return run, hosts
    elif depths and _merges_buckets(joined):
        run, hosts = _play(job, laps, depths[0])
        # How long a full launch queue holds the host back depends on where the segments are cut.
        if all(span.name != QUEUE_FULL for span, _, _ in run.path):
            return run, hosts
    return _play(job, laps)


def _period(job: Job) -> int:
    """Counts the micro-batches after which a schedule repeats."""
    pipeline = job.pipeline
    if pipeline.schedule == "dualpipe-v":
        return pipeline.ranks
    looped = len(pipeline.stages) > pipeline.ranks or pipeline.schedule in ("interleaved", "zero-bubble")
    return (looped and round_size(pipeline.ranks, job.batch.accumulation)) or pipeline.ranks


def _starts_afresh(job: Job) -> bool:
    """Tells whether the host waits for each micro-batch's end, which makes one exactly like the next."""
    return job.habits.checks_loss and job.habits.offload != "all" and job.batch.passes == 1


def _cooling(job: Job) -> int:
    """Counts the micro-batches that come after a step's last steady period."""
    if job.pipeline.ranks == 1:
        return int(not job.strategy.reduces_each_batch or job.habits.offload != "none")
    # They have yet to come back to the first rank when it runs its last forward.
    period, schedule = _period(job), job.pipeline.schedule
    return {"1f1b": period - 1, "gpipe": period - 1, "zero-bubble": period}.get(schedule, 2 * period - 1)


def _fewest(job: Job) -> int:
    """Counts the micro-batches of the shortest step that has a steady period."""
    period, habits = _period(job), job.habits
    if job.pipeline.ranks > 1:
        settles_at_once = len(job.pipeline.stages) > _LONG_PIPELINE and _cooling(job) < period
        return period * (2 if settles_at_once else 4)
    # The first is like the others if each one reduces, and the step before has left nothing behind.
    clean = _starts_afresh(job) and habits.sync != "none" and habits.zero_grad == "none"
    return 1 if clean and not _cooling(job) and as_run(job).strategy.reduces_each_batch else 2 + _cooling(job)


def _short_steps(job: Job) -> Iterator[tuple[int, int, float]]:
    """Yields the steps to try: their micro-batches, their period, and how unsteady they may be."""
    pipeline, fewest, period = job.pipeline, _fewest(job), _period(job)
    # Under 1F1B a rank waits only for its neighbours, so the pace may repeat long before a round is over.
    if pipeline.schedule == "1f1b" and len(pipeline.stages) == pipeline.ranks > 2:
        yield pipeline.ranks + 6, 2, 1e-6
    for played in (fewest, 2 * fewest):
        yield played, period, STEADY if played * len(pipeline.stages) <= 2 * _COSTLY_PASSES else _ROUGH
    yield 4 * fewest, period, _ROUGH
    yield 16 * fewest, period, math.inf


@uncollected()
def simulate(job: Job) -> Run:
    """Gives one steady-state step. Of many micro-batches, only enough are played for their period to show."""
    most = job.batch.accumulation / (1 if _starts_afresh(job) else _WORTH_SHORTENING)
    for played, period, tolerance in _short_steps(job):
        if played < most and (run := _from_short_step(job, played, period, tolerance)):
            return run
    return _with_bubble(*_by_periods(job))


def _from_short_step(job: Job, played: int, period: int, tolerance: float) -> Run | None:
    """Repeats the last period of a step of `played` micro-batches, if its pace has settled."""
    count, loader = job.batch.accumulation, job.habits.loader
    # A loader's workers run beside the step, so they can only set a floor.
    floor = count * loader.period_seconds(job.batch.size) if loader and loader.workers else 0.0
    short, last = job.with_habits(loader=None) if floor else job, played - _cooling(job) - 1
    ends = [last - 2 * period] * (last >= 2 * period) + [last - period, last]
    run, hosts = _by_periods(short.with_batch(accumulation=played), ends)
    times, added, gpipe = (count - played) / period, np.zeros(len(hosts)), job.pipeline.schedule == "gpipe"
    # GPipe's forwards have a period of their own, and no rank waits for a later one, so the slowest sets the pace.
    for kind in ("forward", "backward") if gpipe else ("backward",):
        everyone = [[host.laps[run.number, kind, end] for end in ends] for host in hosts]
        pacer = max(everyone, key=last_period) if gpipe else everyone[0]
        begin, end = pacer[-2].end, pacer[-1].end
        cycle = cycle_near(run, begin, end, period) if len(hosts) > 1 else stretch_between(run, *pacer[-2:])
        busy = [
            host.busy_seconds(laps[-2].end, laps[-1].end) for host, laps in zip(hosts, everyone, strict=True)
        ]
        launching = [host_seconds(laps[-1].since(laps[-2])) for laps in everyone]
        overloaded = len(hosts) > 1 and max(busy + launching) > (1 + STEADY) * (end - begin)
        unsteady = unsteadiness(run, pacer, everyone) if cycle else math.inf
        if (math.inf if overloaded else unsteady) > tolerance:
            return None
        start, stop = cycle or (begin, end)
        run.repeat(start, stop, times * (end - begin) / (stop - start))
        for *_, first, second in everyone:
            repeat_spans(second.since(first), times)
        added += busy
    _with_bubble(run, hosts, times * added)
    run.loader_seconds = max(floor - run.step_seconds, 0.0)
    return run


def _with_bubble(run: Run, hosts: list[Host], unplayed: Floats | float = 0.0) -> Run:
    """Notes how long a pipeline's busiest rank is idle. Each is busy for `unplayed` longer than it was played."""
    if len(hosts) > 1:
        busy = np.array([host.busy_seconds(run.begin, run.last.end) for host in hosts]) + unplayed
        # A rank whose host works throughout is not held up, though its GPU may wait for a neighbour's result.
        run.bubble_seconds = run.step_seconds - max(float(busy.max()), run.host_seconds)
    return run


@uncollected()
def simulate_whole(job: Job) -> Run:
    """Gives one steady-state step, with every micro-batch, block and bucket played."""
    return _with_bubble(*_play(job))


def unrolled_job(job: Job) -> Job:
    """Gives the same job, with a trace that lists every block."""
    stages = tuple(stage.of(unrolled(stage.trace)) for stage in job.pipeline.stages)
    workload = stages[0] if stages else job.workload.of(unrolled(job.workload.trace))
    return replace(job, workload=workload, pipeline=structs.replace(job.pipeline, stages=stages))


def timeline(job: Job) -> Run:
    """Gives a step to look at, with every block under its own name."""
    most = max(MOST_SHOWN // _period(job), 1) * _period(job)
    return simulate_whole(unrolled_job(job).with_batch(accumulation=min(job.batch.accumulation, most)))


def is_costly(job: Job) -> bool:
    """Tells whether one simulation takes so long that an answer should make do with few."""
    played = min(job.batch.accumulation, _WORTH_SHORTENING * _fewest(job))
    return played * len(job.pipeline.stages) > _COSTLY_PASSES


@uncollected()
def peak_memory(job: Job) -> list[Memory]:
    """Gives it for each GPU of the process, or each rank of a pipeline. Later micro-batches add nothing."""
    job = _at_largest_input(job)
    if job.pipeline.ranks > 1:
        job = as_run(job).with_habits(loader=None, input_on="device")
        return [_rank_peak(job, index) for index in range(job.pipeline.ranks)]
    count, zero_grad = min(job.batch.accumulation, 2), job.habits.zero_grad
    depth = LEAST_DEPTH if job.strategy.by_block else math.inf
    if count > 1 and (job.strategy.reduces_each_batch or "gradients" not in job.strategy.shards):
        count, zero_grad = 1, "keep"  # as any micro-batch after the first finds them
    habits = structs.replace(job.habits, loader=None, zero_grad=zero_grad)
    job = replace(job, batch=Batch(job.batch.size, count), habits=habits)
    host = Host(World(), memory_only=True, depth=depth)
    # On one GPU, FSDP's mixed precision still keeps fp32 weights beside the ones that it computes with.
    # And a script's own DDP has its buckets there, though the trainers of language models leave it out.
    own_ddp = isinstance(job.strategy, Ddp) and not job.workload.software.framework
    rank = Rank(job, host) if own_ddp or job.precision.weights != "own" else rank_of(job, host)
    host.world.run(rank.step(job.actions()))
    rank.close()
    idle = job.machine.gpus - len(host.ledgers) if job.one_process else 0
    return [ledger.peak for ledger in host.ledgers] + [Memory()] * idle


def _at_largest_input(job: Job) -> Job:
    """Where a loop's inputs varied, its time is the mean one's, and its memory the largest one's."""
    workload, ratio = job.workload, job.workload.trace.largest_input_ratio
    if ratio == 1:
        return job
    return replace(job, workload=workload.of(workload.trace, workload.input_ratio * ratio))


def _rank_peak(job: Job, index: int) -> Memory:
    """What a rank holds does not depend on when the others are ready, so it plays its actions alone."""
    pipeline, count, host = job.pipeline, job.batch.accumulation, Host(World(), index, memory_only=True)
    rank = Rank(job, host, workloads=[pipeline.stages[place] for place in pipeline.places(index)])
    if pipeline.schedule in ("1f1b", "gpipe"):
        held = min(warm_up(pipeline.schedule, index, pipeline.ranks, 1, count) + 1, count)
        played = min(held, _IN_FLIGHT)
        order = actions("1f1b", 0, played, 1, played + (count > held))
        host.world.run(rank.step(_holding(held - played, order, cast(Account, rank.ledger))))
    else:
        host.world.run(rank.step(job.with_batch(accumulation=min(count, 3 * _period(job))).actions(index)))
    rank.close()
    return host.ledgers[0].peak


def _holding(more: int, order: Sequence[Action], ledger: Account) -> Iterator[Action]:
    """Hands out the actions. From the second until the last, it holds `more` times what the second allocated."""
    yield order[0]
    before = ledger.total
    yield from order[1:-1][:1]
    ledger.allocate("activations", size := more * (ledger.total - before))
    yield from order[2:-1]
    ledger.free("activations", size)
    yield order[-1]
