"""The way in to the simulator. It touches no file, so predicting, fitting and searching all share it."""

from __future__ import annotations

from dataclasses import replace

from emulator.sim.ledger import Account, Memory
from emulator.sim.steady import run_steady
from emulator.sim.timeline import Run
from emulator.sim.world import World
from emulator.strategies.job import Job
from emulator.strategies.loop import Rank, accumulating
from emulator.strategies.process import Host

_SHORT_STEPS = (3, 5)
"""Micro-batches in the two steps that a longer one is worked out from."""
MOST_SHOWN = 64
"""Micro-batches in a timeline."""


def rank_of(job: Job, host: Host) -> Rank:
    if job.machine.gpus == 1:
        job = replace(job, strategy=job.strategy.alone())
    return job.strategy.program(job, host) or Rank(job, host)


def simulate_whole(job: Job) -> Run:
    """One steady-state step, with every micro-batch played."""
    rank, actions, loader = rank_of(job, Host(World())), accumulating(job.batch), job.habits.loader
    min_steps = 3 if loader and loader.workers else 1
    return run_steady(
        rank.world, [rank.main], rank.devices, lambda: rank.step(actions), job.strategy.phases, min_steps
    )


def simulate(job: Job) -> Run:
    """One steady-state step. Past the first few, each micro-batch adds what the one before it did."""
    count, (fewer, more) = job.batch.accumulation, _SHORT_STEPS
    if count <= fewer + more:
        return simulate_whole(job)
    loader, floor = job.habits.loader, 0.0
    if loader and loader.workers:  # they run beside the step, so they can only set a floor
        job, floor = job.with_habits(loader=None), count * loader.period_seconds(job.batch.size)
    short, long = (simulate_whole(job.with_batch(accumulation=each)) for each in (fewer, more))
    return long.extended(short, (count - more) / (more - fewer), floor)


def timeline(job: Job) -> Run:
    """A step to look at."""
    return simulate_whole(job.with_batch(accumulation=min(job.batch.accumulation, MOST_SHOWN)))


def peak_memory(job: Job) -> list[Memory]:
    """Per GPU that the process drives. The second micro-batch finds gradients there, and later ones add nothing."""
    job = job.with_batch(accumulation=min(job.batch.accumulation, 2), passes=1).with_habits(loader=None)
    host, accounts = Host(World(), lambda: accounts[len(host.ledgers)]), [Account()]
    accounts += [Account() for _ in range(job.machine.gpus - 1 if job.one_process else 0)]
    # On one GPU, FSDP's mixed precision still keeps fp32 weights beside the ones that it computes with.
    rank = rank_of(job, host) if job.precision.weights == "own" else Rank(job, host)
    host.world.run(rank.step(accumulating(job.batch)))
    return [each.peak for each in accounts]
