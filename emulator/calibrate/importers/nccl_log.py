"""Cuts the output of nccl-tests or rccl-tests into runs, and checks each row against itself."""

from __future__ import annotations

import math
import re
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from emulator.calibrate.findings import Findings
from emulator.calibrate.importers.lines import FIGURE, Lines, figure, rounding
from emulator.common.errors import InputError

_WIDTHS = {"int8": 1, "uint8": 1, "half": 2, "bfloat16": 2, "float": 4, "int32": 4, "uint32": 4}
_WIDTHS |= {"double": 8, "int64": 8, "uint64": 8, "f8e4m3": 1, "f8e5m2": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_REDUCTIONS = "sum|prod|max|min|avg|mulsum"
_LARGEST_NODE = 72
_FLAGS = re.IGNORECASE | re.ASCII

_ROW = re.compile(
    rf"(?<![\d.])(\d{{1,20}}) (\d{{1,20}}) ({'|'.join(_WIDTHS)})\b(?: (?:({_REDUCTIONS})|none)\b)?", _FLAGS
)
_RANK = re.compile(
    r"Rank (\d{1,6}) (?:Group (\d{1,6}) )?Pid \d{1,10} on (\S{1,255}) device (\d{1,4}) \[(\S{0,20})\] ?(.{0,80})",
    _FLAGS,
)
_START = re.compile(r"nThread (\d{1,4}) nGpus (\d{1,4})", _FLAGS)
_HEADER = re.compile(r"\bsize count type\b(?: redop)?", _FLAGS)
_NAMED = re.compile(
    r"(?<![a-z])(all_?reduce|all_?gather|reduce_?scatter|broadcast|reduce|alltoallv?|sendrecv|gather|scatter|hypercube)"
    r"_perf(?![a-z])",
    _FLAGS,
)
_FAILED = re.compile(r"Test (?:\w{1,8} )?failure.{0,200}", _FLAGS)
_LOGGED = re.compile(r" [NR]CCL (?:INFO|WARN) ", _FLAGS)
_VERSION = re.compile(r"\b([NR]CCL) version ?:? (\d[\w.]{0,20})|(nccl)-library=(\d{1,8})", re.ASCII)
_SETTING = re.compile(r"(NCCL_P2P_(?:DISABLE|LEVEL))(=| set by environment to )(\w{1,8})", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)|-[\d.]+")
_Range = tuple[float, float]


class Looks(NamedTuple):
    """What tells one test's rows from another's. Releases before 2.13 print no root where there is none."""

    reduces: bool
    rooted: bool | None
    shares: int  # size over count x element width: the rank count for a test that counts per rank, else 1


class SweepRow(NamedTuple):
    """The out-of-place half of a line. `checks` are the error columns of both halves."""

    size: int
    seconds: float
    looks: Looks
    factor: _Range  # the range of busbw over algbw that their rounding allows
    checks: tuple[str, ...]
    counts_received: bool  # algbw leaves out a rank's own share


class _Place(NamedTuple):
    host: str
    device: int
    bus: str
    where: str


class Listing(Struct, dict=True):
    """What a run's device list says. It is whole by the time that the run has a row."""

    local_gpus: int | None = None
    """How many GPUs each process drives."""
    places: dict[int, _Place] = {}

    @property
    def ranks(self) -> int:
        return max(self.places, default=-1) + 1

    @cached_property
    def nodes(self) -> int:
        return len({place.host for place in self.places.values()})

    @cached_property
    def twice(self) -> str | None:
        """Gives where a GPU appears for the second time."""
        seen = set()
        for host, device, bus, where in self.places.values():
            # An id without its domain says little: Azure has every GPU on bus 0, and Grace on bus 1.
            if (host, device, bus) in seen and not re.fullmatch(r"0x0?[01]|[0:.]*", bus, re.IGNORECASE):
                return where
            seen.add((host, device, bus))
        return None

    def nodes_of(self, ranks: int) -> int | None:
        """Counts the nodes of a list that leaves ranks out, if only one size of node agrees with those it shows."""
        places, sizes = self.places.items(), []
        for size in (size for size in range(1, min(ranks, _LARGEST_NODE) + 1) if ranks % size == 0):
            pairs = {(rank // size, place.host) for rank, place in places}
            if len(pairs) == len(dict(pairs)) == self.nodes:
                sizes.append(size)
        # A launcher that shows each rank only its own GPU makes every device number 0.
        if len(sizes) > 1 and any(place.device for _, place in places):
            sizes = [size for size in sizes if all(rank % size == place.device for rank, place in places)]
        return ranks // sizes[0] if len(sizes) == 1 and len(places) > 1 else None


class LoggedRun(Struct):
    """Rows of one test on one set of ranks. `own_list` is false if the device list was an earlier run's."""

    where: str
    named: str | None
    listing: Listing
    own_list: bool
    rows: list[SweepRow] = []
    factor: _Range = (0.0, math.inf)


def overlap(first: _Range, second: _Range) -> _Range | None:
    low, high = max(first[0], second[0]), min(first[1], second[1])
    return (low, high) if low <= high else None


class Log:
    """`runs` holds a run for each rising series of sizes. `started` is whether the tool showed up at all."""

    def __init__(self, lines: Lines, findings: Findings) -> None:
        self.runs: list[LoggedRun] = []
        self._lines, self._findings = lines, findings
        self._listing, self._columns = Listing(), list[str]()
        self._named: str | None = None
        self._open: LoggedRun | None = None
        self._begun: int | None = None  # where a run began that has no row yet
        self._used = False  # whether the device list has had rows
        failure = ""
        for index, line in enumerate(lines.lines):
            if row := _ROW.search(line):
                self._add_row(row, index)
            elif line:
                self._read(line, index)
            if not failure and (failed := _FAILED.search(line)):
                failure = f"{lines.where(index)}: the run failed ({failed[0]}). NCCL_DEBUG=WARN shows why."
        if failure:
            findings.warn(failure)
        elif self._begun is not None:
            findings.warn(f"{lines.where(self._begun)}: this run ends before its first result. Did it hang?")
        self.started = bool(self.runs or failure or self._begun is not None)

    def _read(self, line: str, index: int) -> None:
        where, findings = self._lines.where(index), self._findings
        if version := _VERSION.search(line):
            findings.versions[(version[1] or version[3]).lower()] = version[2] or version[4]
        names = {match.lower() for match in _NAMED.findall(line)}
        for name, how, value in _SETTING.findall(line):
            if names or how != "=":  # a command or NCCL's own log, not advice in passing
                findings.versions[name] = value
        start, rank, header = _START.search(line), _RANK.search(line), _HEADER.search(line)
        if start or rank or header:
            self._begun = index if self._begun is None else self._begun
            if self._open:  # a name holds for one run
                self._open = self._named = None
        if len(names) == 1 and "concluded" not in line.lower() and (name := names.pop()) != self._named:
            self._named, self._open = name, None
        if start or (rank and (self._used or int(rank[1]) in self._listing.places)):
            self._listing, self._used = Listing(int(start[1]) * int(start[2]) if start else None), False
        if rank:
            if int(rank[2] or 0):
                raise InputError("this run was split into groups. Run it without NCCL_TESTS_SPLIT.", where)
            self._listing.places[int(rank[1])] = _Place(rank[3], int(rank[4]), rank[5], where)
            findings.name_gpu(rank[6])
        elif header:
            self._columns = line[header.end() :].lower().split()
            if "cputime" in self._columns:
                raise InputError("these are host times, not the collective's. Run it without -C 1.", where)

    def _add_row(self, match: re.Match[str], index: int) -> None:
        where = self._lines.where(index)
        self._findings.count_row(where)
        if not int(match[1]):
            return
        row = _row(match, self._columns, where, self._lines.ends_in_figure(index))
        if row is None:
            self._findings.warn(f"{where}: skipped a row that is cut short.")
            return
        run = self._open
        if run is None or row.size <= run.rows[-1].size or row.looks != run.rows[-1].looks:
            where = where if self._begun is None else self._lines.where(self._begun)
            run = self._open = LoggedRun(where, self._named, self._listing, not self._used)
            self.runs.append(run)
        self._begun, self._used = None, True
        if not (factor := overlap(run.factor, row.factor)):
            raise InputError(
                "busbw over algbw differs from the rows above, so this row is damaged or of another run. "
                "Correct or remove that line.",
                self._lines.where(index),
            )
        run.rows.append(row)
        run.factor = factor


def _row(match: re.Match[str], columns: list[str], where: str, cut: bool) -> SweepRow | None:
    """Reads a row by the header's columns. Without a header that fits, the time comes first, after the root if any."""
    cells = _LOGGED.split(match.string[match.end() :])[0].lower().split()
    size, count = int(match[1]), int(match[2])
    shares = size / (max(count, 1) * _WIDTHS[match[3].lower()])
    layouts = [(1, 2, 3)] if cells[:1] in (["-1"], ["0"]) else [(0, 1, 2), (1, 2, 3)]
    if {"time", "algbw", "busbw"} <= set(columns):
        layouts.insert(0, (columns.index("time"), columns.index("algbw"), columns.index("busbw")))
    # The last figure may be cut if the file ends inside it, or if the header promises more.
    whole_cells = len(cells) - (cut or not {"#wrong", "error", "time"}.isdisjoint(columns[len(cells) :]))
    faults = []
    for places in layouts:
        texts = [cells[place] for place in places if place < whole_cells]
        if len(texts) < 3 or not all(FIGURE.fullmatch(text) or _NOT_FINITE.fullmatch(text) for text in texts):
            continue
        try:
            seconds, factor, counts_received = _checked_figures(texts, size, shares, where)
        except InputError as error:
            faults.append(error)
            continue
        root = cells[0] if places[0] and re.fullmatch(r"-?\d{1,7}", cells[0], re.ASCII) else None
        looks = Looks(bool(match[4]), None if root is None else int(root) >= 0, round(shares))
        return SweepRow(size, seconds, looks, factor, _checks(cells, columns, places[0]), counts_received)
    if faults:
        raise faults[0]
    return None


def _checked_figures(texts: list[str], size: int, shares: float, where: str) -> tuple[float, _Range, bool]:
    """Holds a row's time, algbw and busbw against its size, and gives what they say, as `SweepRow` has it."""
    time, algbw, busbw = (figure(text, where) for text in texts)
    on_time, on_algbw, on_busbw = map(rounding, texts)
    rate, slack = size / max(time, 1e-9) / 1e3, 2 * on_algbw + algbw * (0.02 + on_time / max(time, 1e-9))
    whole = abs(rate - algbw) <= slack
    received = shares > 1.5 and algbw == busbw and abs(rate * (1 - 1 / max(shares, 2)) - algbw) <= slack
    if not time or abs(shares - round(shares)) > 0.01 * shares or not (whole or received):
        raise InputError(
            "the time does not match the size, count and algbw. Correct or remove that line.", where
        )
    lowest = (busbw - on_busbw) / (algbw + on_algbw)
    highest = (busbw + on_busbw) / (algbw - on_algbw) if algbw > on_algbw else math.inf
    return time / 1e6, (lowest * (1 - 1e-6), highest * (1 + 1e-6)), not whole


def _checks(cells: list[str], columns: list[str], time: int) -> tuple[str, ...]:
    found = [index for index, name in enumerate(columns) if name in ("#wrong", "error")]
    if not (found and columns[time : time + 1] == ["time"]):
        found = [time + 3, time + 3 + (len(cells) - time) // 2]  # the halves are equally wide
        found = found if len(cells) - time in (8, 16) else found[:1]
    return tuple(cells[place] for place in found if place < len(cells))
