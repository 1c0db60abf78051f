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


def _loop(job: Job) -> type[Loop]:
    """One GPU runs the bare model under every strategy: that is what a baseline measures."""
    if job.machine.gpus > 1:
        return _LOOPS[job.options.strategy]
    return OneGpu if job.options.strategy == "dp" else Loop


def simulate(job: Job) -> Run:
    """One steady-state step."""
    loop = _loop(job)(job)
    loop.phases = _LOOPS[job.options.strategy].phases
    return loop.run()


def peak_memory(job: Job) -> list[Memory]:
    """Per GPU of the first node."""
    return (Sharded if job.options.mixed_precision else _loop(job)).memory(job)
