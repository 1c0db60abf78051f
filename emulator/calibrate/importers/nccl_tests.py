"""Reads nccl-tests and rccl-tests output, and works out from its columns what it does not say."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

from emulator.calibrate.curves import rounded
from emulator.calibrate.findings import Findings, Hints, Series, figure
from emulator.common.errors import InputError
from emulator.common.text import fold, plural
from emulator.hardware.calibration import Operation, Sample
from emulator.hardware.names import COLLECTIVES, MAX_GPUS, bus_factor


class _Test(NamedTuple):
    """How a test's rows look. `split` tests count elements per rank."""

    reduces: bool
    rooted: bool
    split: bool
    checks_in_place: bool = True


TESTS = {
    "allreduce": _Test(reduces=True, rooted=False, split=False),
    "allgather": _Test(reduces=False, rooted=False, split=True),
    "reduce-scatter": _Test(reduces=True, rooted=False, split=True),
    "broadcast": _Test(reduces=False, rooted=True, split=False),
    "reduce": _Test(reduces=True, rooted=True, split=False),
    "alltoall": _Test(reduces=False, rooted=False, split=True, checks_in_place=False),
    "sendrecv": _Test(reduces=True, rooted=False, split=False, checks_in_place=False),
    "gather": _Test(reduces=False, rooted=True, split=True),
    "scatter": _Test(reduces=False, rooted=True, split=True),
}
_WIDTHS = {"int8": 1, "uint8": 1, "half": 2, "bfloat16": 2, "float": 4, "int32": 4, "uint32": 4}
_WIDTHS |= {"double": 8, "int64": 8, "uint64": 8, "f8e4m3": 1, "f8e5m2": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_REDUCTIONS = ("sum", "prod", "max", "min", "avg", "mulsum")

_ROW = re.compile(
    rf"(-?\d+) (\d+) ({'|'.join(_WIDTHS)})\b(?: ({'|'.join(_REDUCTIONS)}|none)\b)?(.*)", re.ASCII
)
_RANK = re.compile(
    r"Rank (\d{1,7}) (?:Group (\d+) )?Pid \d+ on (\S+) device \d+ \[\S*\] (.+)", re.I | re.ASCII
)
_START = re.compile(r"nThread (\d{1,4}) nGpus (\d{1,4})", re.I | re.ASCII)
_HEADER = re.compile(r"\bsize count type\b", re.I)
_NAMED = re.compile(r"\b([a-z_]{1,20})_perf\b")
_VERSION = re.compile(r"\b([NR]CCL) version ?:? (\d[\w.]{0,20})|(nccl)-library=(\d{1,8})", re.ASCII)


class Row(NamedTuple):
    """The out-of-place half of a line."""

    size: int
    shares: float  # size over count x element width: the rank count for a split test, else 1
    redop: str | None
    root: int | None
    seconds: float
    algbw: float
    busbw: float
    checks: tuple[str, ...]


@dataclass
class Run:
    where: str
    named: str | None = None
    local_gpus: int | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    gpu_names: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)


def parse_runs(lines: list[str], name: str, findings: Findings) -> list[Run]:
    runs = [Run(name)]
    has_root: bool | None = None
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number}"
        if version := _VERSION.search(line):
            findings.versions[(version[1] or version[3]).lower()] = version[2] or version[4]
        if match := _ROW.match(line.lower()):
            if row := _row(match, has_root, where):
                runs[-1].rows.append(row)
            else:
                findings.warnings.append(f"{where}: skipped a row that is cut short.")
            continue
        named = None if "concluded" in line else _NAMED.search(line)
        start, rank, header = _START.search(line), _RANK.search(line), _HEADER.search(line)
        if (named or start or rank or header) and runs[-1].rows:
            # A second table under one device list, as when the list was printed once, keeps that list.
            runs.append(Run(where, hosts=dict(runs[-1].hosts) if header else {}))
        run = runs[-1]
        if named:
            run.named = next((test for test in TESTS if fold(test) == fold(named[1])), named[1])
        elif start:
            run.local_gpus = int(start[1]) * int(start[2])
        elif rank:
            if int((rank[2] or "0")[:9]):
                raise InputError("this run was split into groups. Run it without NCCL_TESTS_SPLIT.", where)
            run.hosts[int(rank[1])] = rank[3]
            run.gpu_names.append(rank[4])
        elif header:
            has_root = " root " in line.lower()
            if "cputime" in line.lower():
                raise InputError("these are host times, not the collective's. Run it without -C 1.", where)
    return [run for run in runs if run.rows]


def _row(match: re.Match[str], has_root: bool | None, where: str) -> Row | None:
    cells = match[5].split()
    if has_root is None:
        has_root = len(cells) % 4 == 1
    root = cells.pop(0) if has_root and cells else None
    if len(cells) < 4 or not re.fullmatch(r"-?\d{1,7}", root or "0", re.ASCII):
        return None
    size, count, time, algbw, busbw = (figure(each, where) for each in (match[1], match[2], *cells[:3]))
    if size and (not time or abs(size / time / 1e3 - algbw) > 0.011 + algbw * (0.02 + 0.01 / time)):
        raise InputError("the time does not match the size and algbw. Correct or remove that line.", where)
    shares = size / (count * _WIDTHS[match[3]]) if count else 0.0
    checks = tuple(cells[3:8:4])
    return Row(
        int(size), shares, match[4], None if root is None else int(root), time / 1e6, algbw, busbw, checks
    )


def _factor(test: str, ranks: int) -> float:
    return 1.0 if test == "sendrecv" or ranks == 1 else bus_factor(test, ranks)


def _fits(test: str, ranks: int | None, run: Run) -> bool:
    """Whether this test on so many ranks could have printed the run's rows."""
    looks, row = TESTS[test], max(run.rows, key=lambda each: each.size)
    # Releases before 2.13 print only the columns that apply, and their sendrecv has no redop.
    reduces = looks.reduces and not (test == "sendrecv" and row.root is None)
    if reduces != (row.redop in _REDUCTIONS) or looks.rooted != (row.root is not None and row.root >= 0):
        return False
    if ranks != 1 and (
        looks.split != (row.shares > 1.5) or (ranks and looks.split and round(row.shares) != ranks)
    ):
        return False
    if len(row.checks) == 2 and row.checks[0] != "n/a":
        # Those releases may print an error for a test that has no in-place form, where later ones print N/A.
        wrong = row.root is None and not reduces and row.checks[1] not in ("0", "0e+00")
        if (wrong or row.checks[1] == "n/a") == looks.checks_in_place:
            return False
    if ranks is None or ranks == 1:
        return test == "allreduce" or looks.split or abs(row.busbw - row.algbw) < 0.011
    factor = _factor(test, ranks)
    return abs(row.busbw - factor * row.algbw) <= 0.0051 * (1 + factor) + 1e-6 * row.busbw


def _ranks(run: Run, hints: Hints) -> int | None:
    """From the device list, else from the columns where only one count fits them, else from the flag."""
    if run.hosts and any(_fits(test, max(run.hosts) + 1, run) for test in TESTS):
        return max(run.hosts) + 1
    shares = round(max(run.rows, key=lambda each: each.size).shares)
    if 1 < shares <= MAX_GPUS:
        return shares
    tests = [test for test in TESTS if _fits(test, None, run)]
    if tests == ["allreduce"] or "allreduce" in (run.named, hints.collective):
        counts = [count for count in range(2, 513) if _fits("allreduce", count, run)]
        if len(counts) == 1:
            return counts[0]
    return hints.gpus


def _identify(run: Run, hints: Hints) -> tuple[list[str], int | None]:
    ranks = _ranks(run, hints)
    if run.named and run.named not in TESTS:
        return [run.named], ranks
    tests = [test for test in TESTS if _fits(test, ranks, run)]
    if not tests:
        count = f" on {plural(ranks, 'GPU')}" if ranks else ""
        raise InputError(
            f"its columns fit no nccl-tests collective{count}. Check --gpus and the file.", run.where
        )
    return next(([said] for said in (run.named, hints.collective) if said in tests), tests), ranks


def _nodes(run: Run, ranks: int, hints: Hints) -> int:
    if len(run.hosts) == ranks:
        return len(set(run.hosts.values()))
    if run.local_gpus == ranks:
        return 1
    if hints.nodes is None:
        raise InputError(f"does not say how many nodes its {ranks} GPUs were in. Add --nodes N.", run.where)
    if hints.nodes > ranks:
        raise InputError(f"has {ranks} GPUs, too few for --nodes {hints.nodes}. Correct the flag.", run.where)
    return hints.nodes


def read_nccl_tests(lines: list[str], name: str, hints: Hints, findings: Findings) -> bool:
    """Adds every run in the text to `findings`. False if there is none."""
    runs = parse_runs(lines, name, findings)
    for run in _merged(runs):
        findings.gpu_names += run.gpu_names
        tests, ranks = _identify(run, hints)
        if ranks == 1:
            findings.warnings.append(f"{run.where}: skipped a run on one GPU, which measures no link.")
            continue
        if not set(tests) & set(COLLECTIVES):
            findings.warnings.append(
                f"{run.where}: skipped NCCL's {' or '.join(tests)}, which is not modelled."
            )
            continue
        if len(tests) > 1:
            raise InputError(
                f"could be {' or '.join(tests)}: its columns do not tell. Add --collective {tests[0]} "
                "or whichever it was.",
                run.where,
            )
        if ranks is None:
            raise InputError("does not say how many GPUs took part. Add --gpus N, over all nodes.", run.where)
        series = Series(cast(Operation, tests[0]), ranks, _nodes(run, ranks, hints))
        for flag, said, found in zip(("collective", "gpus", "nodes"), hints, series, strict=False):
            if said not in (None, found):
                findings.warnings.append(
                    f"{run.where}: shows {found}, so --{flag} {said} does not apply to it."
                )
        if any(check.isdigit() and check.strip("0") for row in run.rows for check in row.checks):
            findings.warnings.append(f"{run.where}: NCCL gave wrong results in this run; distrust its times.")
        if samples := [Sample(row.size, rounded(row.seconds, 9)) for row in run.rows if row.size]:
            findings.add(series, samples, Path(name).name)
    return bool(runs)


def _merged(runs: list[Run]) -> list[Run]:
    """Joins runs of one test that were started once per size: a small size alone cannot be identified."""
    merged: dict[object, Run] = {}
    for run in runs:
        row = max(run.rows, key=lambda each: each.size)
        unchecked = tuple(check == "n/a" for check in row.checks)
        looks = row.redop, row.root, round(row.shares), unchecked
        hosts = tuple(run.hosts.items()) or run.where
        factor = round(row.busbw / row.algbw, 1) if len(run.rows) > 1 and row.algbw > 0.5 else None
        first = merged.setdefault((run.named, hosts, looks, factor), run)
        if first is not run:
            first.rows += run.rows
    return list(merged.values())
