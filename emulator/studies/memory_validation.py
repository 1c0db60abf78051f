"""Our peak memory, and our verdict on whether a run fits, against runs that really ran or ran out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from emulator.common.errors import InputError, blaming_row
from emulator.common.text import choose
from emulator.common.units import MIB, parse_number, parse_yes_no
from emulator.costs.constants import Constants
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.scenario.defaults import with_shared_strategy
from emulator.scenario.fields import Scenario
from emulator.scenario.file import Row

_COLUMNS = frozenset({"measured_memory_mib", "measured_oom"})
_KINDS = ("allocated", "reserved", "nvidia-smi")


@dataclass(frozen=True)
class MemoryRun:
    machine: str
    scenario: Scenario
    ran_out: bool
    allocated: float | None
    """This is in bytes. What was reserved, or what nvidia-smi showed, is only an upper bound, and is not kept."""
    where: str


@dataclass(frozen=True)
class MemoryOutcome:
    run: MemoryRun
    predicted: float
    fits: bool
    close_call: bool = False


@dataclass(frozen=True)
class MemoryScore:
    allocated_rows: int
    median_error: float | None
    bias: float | None
    ran: int
    ran_right: int
    """Of those that ran, how many we said would fit."""
    ran_out: int
    ran_out_right: int


def tells_of_memory(row: Row) -> bool:
    return not _COLUMNS.isdisjoint(row.carried)


def memory_runs(rows: Sequence[Row], path: str) -> tuple[list[MemoryRun], list[InputError]]:
    """Gives nothing unless some row tells of memory. Then a row with only a time counts too, as a run that fitted."""
    runs, errors = list[MemoryRun](), list[InputError]()
    if not any(map(tells_of_memory, rows)):
        return runs, errors
    for row, scenario in zip(rows, with_shared_strategy([row.scenario for row in rows]), strict=True):
        carried = row.carried
        if row.error or not (tells_of_memory(row) or row.timed):
            continue
        try:
            kind = choose("measured_memory_kind", carried.get("measured_memory_kind", "allocated"), _KINDS)
            size = parse_number(carried["measured_memory_mib"]) if "measured_memory_mib" in carried else None
            if size is not None and size <= 0:
                raise InputError("measured_memory_mib must be above 0. Give the peak, or leave it empty.")
            ran_out = parse_yes_no(carried.get("measured_oom", "no"))
        except InputError as error:
            errors.append(row.fault(error))
            continue
        allocated = size * MIB if size and kind == "allocated" and not ran_out else None
        machine = carried.get("machine") or Path(path).stem
        runs.append(MemoryRun(machine, scenario, ran_out, allocated, row.where))
    return runs, errors


def judge_memory(run: MemoryRun, constants: Constants | None = None) -> MemoryOutcome | None:
    """Gives None for a trace that says nothing of memory."""
    with blaming_row(run.where):
        use = Estimate(resolve(run.scenario, constants)).memory
    return MemoryOutcome(run, use.most, use.fits, use.close_call) if use else None


def score_memory(outcomes: Sequence[MemoryOutcome]) -> MemoryScore:
    errors = [own.predicted / own.run.allocated - 1 for own in outcomes if own.run.allocated]
    ran, ran_out = ([own.fits for own in outcomes if own.run.ran_out == out] for out in (False, True))
    error, bias = (median(map(abs, errors)), median(errors)) if errors else (None, None)
    return MemoryScore(len(errors), error, bias, len(ran), sum(ran), len(ran_out), ran_out.count(False))


def score_memory_by_machine(outcomes: Sequence[MemoryOutcome]) -> dict[str, MemoryScore]:
    machines = dict.fromkeys(outcome.run.machine for outcome in outcomes)
    return {name: score_memory([own for own in outcomes if own.run.machine == name]) for name in machines}
