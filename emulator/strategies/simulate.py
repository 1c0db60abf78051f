"""The way in to the simulator. It touches no file, so predicting, fitting and searching all share it."""

from __future__ import annotations

from emulator.sim.timeline import Run
from emulator.strategies.data_parallel import DataParallel, OneGpu
from emulator.strategies.ddp import Ddp, Zero1
from emulator.strategies.job import Job, Memory
from emulator.strategies.loop import Loop
from emulator.strategies.sharded import Sharded

_LOOPS: dict[str, type[Loop]] = {
    "dp": DataParallel,
    "ddp": Ddp,
    "zero1": Zero1,
    "zero2": Sharded,
    "fsdp": Sharded,
}
LABELS = {"dp": "DataParallel", "ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "fsdp": "FSDP"}


def loop_of(job: Job) -> type[Loop]:
    """One GPU runs the bare model under every strategy: that is what a baseline measures."""
    if job.machine.gpus > 1:
        return _LOOPS[job.options.strategy]
    return OneGpu if job.options.strategy == "dp" else Loop


def phases_of(job: Job) -> tuple[str, ...]:
    """The strategy's own, on any number of GPUs."""
    return _LOOPS[job.options.strategy].phases


def simulate(job: Job) -> Run:
    """One steady-state step."""
    loop = loop_of(job)(job)
    loop.phases = phases_of(job)
    return loop.run()


def peak_memory(job: Job) -> list[Memory]:
    """Per GPU of the first node."""
    return (Sharded if job.options.mixed_precision else loop_of(job)).memory(job)
