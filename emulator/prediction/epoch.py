"""An epoch: a slow first step, steady steps, and a ragged last one."""

from __future__ import annotations

from msgspec import Struct

from emulator.common.errors import InputError
from emulator.common.text import plural
from emulator.costs.constants import Group
from emulator.costs.lifetimes import distinct_convolutions
from emulator.strategies.data_parallel import search_seconds
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate


class Epoch(Struct, frozen=True):
    steps: int
    seconds: float
    """The first epoch of a run."""
    later_seconds: float
    """Any later one, which finds its plans made and its buckets rebuilt."""
    ragged: bool = False
    """Whether the last batch is a second shape, which needs plans of its own."""

    def total_seconds(self, epochs: int | None) -> float:
        return self.seconds + ((epochs or 1) - 1) * self.later_seconds


def simulate_epoch(job: Job, step_seconds: float, samples: int, drop_last: bool, overhead: Group) -> Epoch:
    """The cost is the same for any number of samples. DistributedSampler pads every rank to equal length."""
    batch, loader = job.batch, job.habits.loader
    own = -(-samples // job.loaders)
    batches = own // batch.size if drop_last else -(-own // batch.size)
    if not batches:
        cause = f"an epoch of {plural(samples, 'sample')} does not fill one batch."
        raise InputError(f"{cause} Use a smaller batch.", "--drop-last")
    last_batch = batch.size if drop_last else own - (batches - 1) * batch.size
    steps = -(-batches // batch.accumulation)
    last_count = batches - (steps - 1) * batch.accumulation

    workers = loader.workers if loader else 0
    if workers:  # the queue below accounts for them
        job = job.with_habits(loader=None)
        step_seconds = simulate(job).step_seconds
    last_seconds = step_seconds
    if job.pipeline.ranks > 1:  # its schedule needs whole rounds, so the last step is taken to be full
        last_count = batch.accumulation
    elif (last_batch, last_count) != (batch.size, batch.accumulation):
        mean_batch = round(((last_count - 1) * batch.size + last_batch) / last_count)
        last_seconds = simulate(job.with_batch(size=mean_batch, accumulation=last_count)).step_seconds
    later = (steps - 1) * step_seconds + last_seconds
    if loader and workers:
        handed = loader.finish_seconds(batches, batch.size, last_batch, step_seconds / batch.accumulation)
        later = workers * overhead["worker_start_seconds"] + handed + last_seconds / last_count

    plans = distinct_convolutions(job.workload.table) * plan_seconds(job, overhead)
    ragged = last_batch != batch.size and batches > 1
    once = max(plans, _measured_warm_up(job)) + plans * ragged
    if not job.one_process and steps > 1 and (first := job.with_strategy(first_step=True)) != job:
        once += max(0.0, simulate(first).step_seconds - step_seconds)
    return Epoch(steps, later + once, later, ragged)


def plan_seconds(job: Job, overhead: Group) -> float:
    """Gives what the first convolution of a new shape costs, with `cudnn.benchmark`'s search."""
    return overhead["plan_seconds"] + search_seconds(job) * job.machine.host_factor


def _measured_warm_up(job: Job) -> float:
    timed = job.workload.trace.measurements
    return (timed[0].first_step_seconds or 0.0) - (timed[0].step_seconds or 0.0) if timed else 0.0
