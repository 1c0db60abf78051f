"""Measures this machine: as much as it allows, in processes that can be stopped. This file needs no torch."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from emulator.calibrate.findings import Hints
from emulator.calibrate.probe.assembly import assemble, self_checked
from emulator.calibrate.probe.processes import keep_logs, supervise, terminations_interrupt
from emulator.calibrate.probe.readings import Alive, Effort, Figure, Inventory, Note, Order, Point, Reading
from emulator.common.errors import InputError
from emulator.common.progress import Progress
from emulator.common.text import plural
from emulator.hardware.calibration import Calibration

DEFAULT_TIMEOUT_SECONDS = 120.0
_BUSY = 0.3
_LONGEST_ON_LOOPBACK = 0.15  # seconds; its rate has long been level by then
_CPU_RANKS, _MAX_CPU_RANKS = (2, 4), 64


class ProbeLaunch(NamedTuple):
    """This process's place under torchrun."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


class NothingMeasured(OSError):
    """The machine, not the input, is at fault."""


@dataclass(frozen=True)
class Measured:
    calibration: Calibration | None
    """None on every rank but the first."""
    complete: bool


def torchrun_launch() -> ProbeLaunch | None:
    values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if not all(value.isdecimal() and len(value) < 9 for value in values):
        return None
    launch = ProbeLaunch(*map(int, values))
    return launch if launch.ranks > 1 else None


def measure(
    effort: Effort,
    hints: Hints,
    timeout_seconds: float,
    allow_busy: bool,
    say: Callable[[str], None],
    progress: Progress,
) -> Measured:
    """A stage that fails costs only the rest of itself; an interruption ends them all."""
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError("measuring needs torch", name="torch")
    launch, readings = torchrun_launch(), list[Reading]()
    leads = launch is None or launch.rank == 0
    # As under torchrun, a process has one thread unless the user says otherwise.
    environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    if launch is None and sys.platform != "win32":
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory(prefix="gpu-emulator-") as folder, terminations_interrupt():
        order = Order("inventory", effort, folder, timeout_seconds)
        supervise([order], environment, readings.append)
        inventory = next((reading for reading in readings if isinstance(reading, Inventory)), None)
        if inventory is None:
            raise NothingMeasured(_faults(readings) + _where_logs_are(folder))
        gpus, ranks = _counts(inventory, hints.gpus, launch)
        readings += _check_idle(inventory.utilization[:gpus], allow_busy)
        if leads:
            say(_scope(inventory, gpus, ranks, launch))
        stages = _stages(replace(order, gpus=gpus), ranks, launch)
        environment["NCCL_DEBUG"] = os.environ.get("NCCL_DEBUG", "WARN")  # else it logs no cause
        try:
            for index, orders in enumerate(stages):

                def report(reading: Reading, index: int = index) -> None:
                    readings.append(reading)
                    if isinstance(reading, Alive) and reading.done:
                        progress(index + reading.done, len(stages))

                supervise(orders, environment, report)
                if any(isinstance(reading, Note) and reading.final for reading in readings):
                    break
        except KeyboardInterrupt:
            readings.append(Note("Measuring was interrupted.", failed=True))
        faults = _faults(readings)
        logs = _where_logs_are(folder) if faults else ""
        if not leads and faults:
            raise NothingMeasured(faults + logs)
        if not leads:
            return Measured(None, True)
        if not any(isinstance(reading, Point | Figure) for reading in readings):
            raise NothingMeasured(f"{faults}\nNothing was measured, so no file was written.{logs}")
        if logs:
            say(logs.strip())
        calibration = assemble(readings, inventory, gpus, hints)
        with suppress(KeyboardInterrupt):
            calibration = self_checked(calibration, readings, folder)
        return Measured(calibration, not faults)


def _faults(readings: list[Reading]) -> str:
    return "\n".join(dict.fromkeys(note.text for note in readings if isinstance(note, Note) and note.failed))


def _where_logs_are(folder: str) -> str:
    path = keep_logs(folder)
    return f"\nThe workers' logs are in {path}." if path else ""


def _counts(inventory: Inventory, asked: int | None, launch: ProbeLaunch | None) -> tuple[int, int]:
    """The GPUs to use on this node, and the ranks on it."""
    visible = len(inventory.names)
    if launch and asked:
        raise InputError("torchrun decides how many GPUs take part. Use its --nproc-per-node.", "--gpus")
    wanted = launch.local_ranks if launch else asked
    if wanted and wanted > (visible or _MAX_CPU_RANKS):
        have = (
            f"only {plural(visible, 'GPU')} can be seen"
            if visible
            else f"the limit on CPUs is {_MAX_CPU_RANKS}"
        )
        raise InputError(
            f"asks for {wanted:,}, but {have}. Give fewer.", "--nproc-per-node" if launch else "--gpus"
        )
    if visible:
        return wanted or visible, wanted or visible
    return 0, wanted or min(max(inventory.cpu_cores, _CPU_RANKS[0]), _CPU_RANKS[1])


def _check_idle(utilization: tuple[float, ...], allowed: bool) -> list[Note]:
    busy = ", ".join(
        f"GPU {index} at {share:.0%}" for index, share in enumerate(utilization) if share >= _BUSY
    )
    if busy and not allowed:
        raise NothingMeasured(
            f"another job is running ({busy}), which would distort every timing. Wait for it, choose idle "
            "GPUs with CUDA_VISIBLE_DEVICES, or add --allow-busy."
        )
    return [Note(f"Another job was running ({busy}), so the figures are probably too slow.")] if busy else []


def _scope(inventory: Inventory, gpus: int, ranks: int, launch: ProbeLaunch | None) -> str:
    between = f"{launch.ranks} ranks under torchrun" if launch else f"{ranks} local processes"
    if not gpus:
        links = f", and gloo between {between}" if launch or ranks > 1 else ""
        return f"PyTorch sees no GPU. Measuring the host, the CPU as a device{links}."
    found = f"{gpus} × {inventory.names[0]}"
    if gpus == 1 and not launch:
        return f"{found}. Measuring the host, compute and copies from the host; links will be presets."
    return f"{found}. Measuring the host, compute, copies, and collectives between {between}."


def _stages(order: Order, ranks: int, launch: ProbeLaunch | None) -> list[list[Order]]:
    local = [replace(order, stage="local")]
    if launch:  # the ranks meet first, so that none has to wait for rank 0
        place = {"rank": launch.rank, "ranks": launch.ranks, "local_rank": launch.local_rank}
        together = [replace(order, stage="ranks", rendezvous="env://", **place)]
        return [together, local] if launch.rank == 0 else [together]
    if not order.gpus:
        order = replace(order, effort=replace(order.effort, longest_seconds=_LONGEST_ON_LOOPBACK))
    order = replace(
        order,
        stage="ranks",
        rendezvous=f"file:///{Path(order.folder, 'store').as_posix().lstrip('/')}",
        ranks=ranks,
    )
    together = [replace(order, rank=rank, local_rank=rank) for rank in range(ranks)]
    return [local, together] if ranks > 1 else [local]
