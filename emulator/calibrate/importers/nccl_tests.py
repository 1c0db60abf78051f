"""Reads nccl-tests and rccl-tests output, and works out from its columns what it does not say."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from emulator.calibrate.curves import rounded
from emulator.calibrate.findings import Findings, Hints, Series
from emulator.calibrate.importers.lines import FIGURE, Lines
from emulator.calibrate.importers.nccl_log import Log, LoggedRun, overlap
from emulator.common.errors import InputError
from emulator.common.text import fold, plural
from emulator.hardware.calibration import Operation, Sample
from emulator.hardware.names import MAX_GPUS, bus_factor


class _Test(NamedTuple):
    """What a test measures, if we model it, and how its rows look. `split` tests count elements per rank."""

    op: Operation | None
    reduces: bool
    rooted: bool
    split: bool
    checks_in_place: bool = True


TESTS = {
    "allreduce": _Test("allreduce", reduces=True, rooted=False, split=False),
    "allgather": _Test("allgather", reduces=False, rooted=False, split=True),
    "reduce-scatter": _Test("reduce-scatter", reduces=True, rooted=False, split=True),
    "broadcast": _Test("broadcast", reduces=False, rooted=True, split=False),
    "reduce": _Test("reduce", reduces=True, rooted=True, split=False),
    "alltoall": _Test("all-to-all", reduces=False, rooted=False, split=True, checks_in_place=False),
    "sendrecv": _Test("send", reduces=True, rooted=False, split=False, checks_in_place=False),
    "gather": _Test(None, reduces=False, rooted=True, split=True),
    "scatter": _Test(None, reduces=False, rooted=True, split=True),
}


def _has_columns(test: str, ranks: int | None, run: LoggedRun) -> bool:
    """Tells whether this test on so many ranks could have printed the run's sizes and rates."""
    kind, looks = TESTS[test], run.rows[0].looks
    # Before 2.13, sendrecv has no redop.
    reduces = kind.reduces and not (test == "sendrecv" and looks.rooted is None)
    if reduces != looks.reduces or kind.rooted != bool(looks.rooted):
        return False
    if ranks == 1:
        return looks.shares == 1 and (run.factor[0] <= 0 or run.factor[0] <= 1 <= run.factor[1])
    if kind.split != (looks.shares > 1) or (ranks and kind.split and looks.shares != ranks):
        return False
    if ranks is None and (test == "allreduce" or kind.split):
        return True
    factor = bus_factor(kind.op or test, ranks or 2)
    return run.factor[0] <= factor <= run.factor[1]


def _has_checks(test: str, run: LoggedRun) -> bool:
    """A test without an in-place form prints N/A there, or before 2.13 an error."""
    row = max(run.rows, key=lambda row: (len(row.checks), row.size))
    if len(row.checks) < 2 or row.checks[0] == "n/a":
        return True
    wrong = row.looks.rooted is None and not row.looks.reduces and row.checks[1] not in ("0", "0e+00")
    return (wrong or row.checks[1].startswith("n")) != TESTS[test].checks_in_place


def _ranks(run: LoggedRun, hints: Hints) -> int | None:
    """Counts the ranks by the device list, else by the columns where only one count fits, else by the flag."""
    listed, shares = run.listing.ranks, run.rows[0].looks.shares
    if listed and any(_has_columns(test, listed, run) for test in TESTS):
        return listed
    if 1 < shares <= MAX_GPUS:
        return shares
    tests = [test for test in TESTS if _has_columns(test, None, run) and _has_checks(test, run)]
    said = "allreduce" in (fold(run.named), hints.collective)
    if "allreduce" in tests and (said or len(tests) == 1) and run.factor[1] < 2:
        fewest, most = (2 / (2 - bound) for bound in run.factor)  # the factor is 2(n - 1)/n
        if math.ceil(fewest) == math.floor(most) > 1:
            return math.floor(most)
    return hints.gpus


def _identify(run: LoggedRun, hints: Hints) -> tuple[list[str], int | None]:
    """Gives the tests that it may be, and its ranks. A name in the log holds unless the columns rule it out."""
    if any(row.counts_received for row in run.rows):
        if run.rows[0].looks.rooted is not None or run.named == "hypercube":
            return ["hypercube"], None
        run.factor = 0.0, math.inf  # early releases counted so for every split test
    if run.named == "alltoallv":
        return [run.named], None
    ranks = _ranks(run, hints)
    tests = [test for test in TESTS if _has_columns(test, ranks, run)]
    if named := [test for test in tests if fold(test) == fold(run.named)]:
        tests = named
    elif run.named == "hypercube" and run.rows[0].looks.shares > 1:
        return [run.named], None
    elif ranks != 1:
        tests = [test for test in tests if _has_checks(test, run)]
    if run.own_list and run.listing.ranks > (ranks or (0 if not tests else MAX_GPUS)):
        raise InputError(
            f"lists {plural(run.listing.ranks, 'rank')}, but its bus bandwidths are not those of so many. "
            "Give each run with its own device list.",
            run.where,
        )
    if not tests:
        count = f" on {plural(ranks, 'GPU')}" if ranks else ""
        raise InputError(
            f"its columns fit no nccl-tests collective{count}. Check --gpus and the file.", run.where
        )
    return [hints.collective] if hints.collective and hints.collective in tests else tests, ranks


def _nodes(run: LoggedRun, ranks: int, hints: Hints, findings: Findings) -> int:
    listing = run.listing
    if listing.twice and (hints.nodes or 1) <= listing.nodes:
        raise InputError(
            "two ranks have one host and bus id, so they shared a GPU and measured no link. Run it with a GPU "
            "for each rank; or, if the hosts only share a name, add --nodes N.",
            listing.twice,
        )
    if len(listing.places) == ranks and not listing.twice:
        return listing.nodes
    if listing.local_gpus == ranks:
        return 1
    if hints.nodes and hints.gpus and hints.gpus != ranks:
        return math.ceil(ranks * min(hints.nodes, hints.gpus) / hints.gpus)  # as many GPUs to a node
    if not hints.nodes and (nodes := listing.nodes_of(ranks)):
        return nodes
    findings.unplaced.add(ranks)
    if len(findings.unplaced) > 1 and hints.nodes != 1:
        *fewer, most = sorted(findings.unplaced)
        raise InputError(
            f"there are runs on {', '.join(map(str, fewer[-9:]))} and {most} GPUs, which do not say on how many "
            f"nodes. Add --gpus {most} --nodes N for the largest; the others then get as many GPUs to a node.",
            run.where,
        )
    if hints.nodes is None:
        raise InputError(f"does not say how many nodes its {ranks} GPUs were in. Add --nodes N.", run.where)
    if hints.nodes > ranks:
        raise InputError(f"has {ranks} GPUs, too few for --nodes {hints.nodes}. Correct the flag.", run.where)
    return hints.nodes


def read_nccl_tests(lines: Lines, hints: Hints, findings: Findings) -> bool:
    """Adds every run in the text to `findings`, and tells whether the tool showed up at all."""
    log = Log(lines, findings)
    runs = [(run, *_identify(run, hints)) for run in _merged(log.runs)]
    # So that a refusal can name every count at once.
    for run, _, ranks in () if hints.gpus else runs:
        placed = (1, len(run.listing.places), run.listing.local_gpus)
        if ranks and ranks not in placed and not run.listing.nodes_of(ranks):
            findings.unplaced.add(ranks)
    for run, tests, ranks in runs:
        op = next((TESTS[test].op for test in tests if test in TESTS and TESTS[test].op), None)
        if ranks == 1:
            findings.warn(f"{run.where}: skipped a run on one GPU, which measures no link.")
            continue
        if op is None:
            findings.warn(f"{run.where}: skipped NCCL's {' or '.join(tests)}, which is not modelled.")
            continue
        if len(tests) > 1:
            raise InputError(
                f"could be {' or '.join(tests)}: its columns do not tell. Add --collective {tests[0]} "
                "or whichever it was.",
                run.where,
            )
        if ranks is None:
            raise InputError("does not say how many GPUs took part. Add --gpus N, over all nodes.", run.where)
        nodes = _nodes(run, ranks, hints, findings)
        for flag, found in {"collective": tests[0], "gpus": ranks, "nodes": nodes}.items():
            if (said := getattr(hints, flag)) not in (None, found):
                findings.warn(f"{run.where}: shows {found}, so --{flag} {said} does not apply to it.")
        if any(FIGURE.fullmatch(check) and float(check) >= 1 for row in run.rows for check in row.checks):
            findings.warn(f"{run.where}: NCCL gave wrong results in this run; distrust its times.")
        samples = [Sample(row.size, rounded(row.seconds, 9)) for row in run.rows]
        findings.add(Series(op, ranks, nodes), samples, Path(lines.name).name)
    return log.started


def _merged(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Joins runs of one test that were started once per size: a small size alone cannot be identified."""
    merged: list[LoggedRun] = []
    latest: dict[object, LoggedRun] = {}
    for run in runs:
        row = max(run.rows, key=lambda row: len(row.checks))
        listing, unchecked = run.listing, tuple(check == "n/a" for check in row.checks)
        devices = len(listing.places), listing.ranks, listing.nodes, listing.local_gpus
        key = run.named, devices, row.looks, unchecked
        earlier = latest.get(key)
        if earlier and (factor := overlap(earlier.factor, run.factor)):
            earlier.rows += run.rows
            earlier.factor = factor
        else:
            merged.append(run)
            latest[key] = run
    return merged
