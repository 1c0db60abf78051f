"""Reads p2pBandwidthLatencyTest, bandwidthTest and nvbandwidth.

Each reader adds to `findings` and says whether it found its tool, so one file may hold several.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from statistics import median

import msgspec

from emulator.calibrate.curves import rounded
from emulator.calibrate.findings import MAX_MATRIX, Findings, Matrix, Series
from emulator.calibrate.importers.lines import FIGURE, Lines, figure
from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.hardware.calibration import Sample

_FLAGS = re.IGNORECASE | re.ASCII
_DEVICE = re.compile(r"Device(?: \d{1,4}:|: \d{1,4},) (?!Device)([A-Z][\w -]{2,79})(?=$|[,(])", _FLAGS)
_P2P_TITLE = re.compile(
    r"P2P (Connectivity)|(?:(Uni|Bi)directional )?P2P=(En|Dis)abled (Bandwidth|Latency)( \(P2P Reads\))?",
    _FLAGS,
)
_COPY_TITLE = re.compile(r"(Host|Device) to (Host|Device) Bandwidth, (\d+) Device", _FLAGS)
_COPY_HEADING = re.compile(r"Transfer Size \(Bytes\) Bandwidth ?\(([GM]B)/s\)", _FLAGS)
_COPY_CSV = re.compile(
    r"bandwidthTest-(\w{3})(?:-(\w{1,9}))?, Bandwidth = (\S{1,40}) ([GM]B)/s, .{0,60}Size = (\S{1,40}) bytes, "
    r"NumDevsUsed = (\d+)",
    _FLAGS,
)
_NVBANDWIDTH = re.compile(r"Running (\w{1,80})\.?$|memcpy (?:CE|SM) .{0,60}bandwidth", _FLAGS)
# bandwidthTest's megabytes are MiB, and its gigabytes 1e9.
_UNITS = {"mb": MIB, "gb": 1e9}
_NVBANDWIDTH_BYTES = 64 * MIB  # its default buffer
# PyTorch copies by writing, one way. The other matrices stand in for that where it is missing.
_WRITES, _READS, HALVED = 3, 2, 1
# The copy engines' figures, since cudaMemcpyAsync uses those.
_FROM_HOST = "host_to_device_memcpy_ce"
_BETWEEN = {"device_to_device_memcpy_write_ce": _WRITES, "device_to_device_memcpy_read_ce": _READS}
_STRAY_LINES = 20
_LARGEST_JSON = 4 * MIB


def read_gpu_names(lines: Lines, findings: Findings) -> None:
    for _, match in lines.matches(_DEVICE):
        findings.name_gpu(match[1])


def _rate(cell: str, scale: float, where: str) -> float:
    return 0.0 if cell.upper() == "N/A" else rounded(figure(cell, where) * scale, 9)


def _matrix(
    lines: Lines, title: int, match: re.Match[str], scale: float, findings: Findings, square: bool = True
) -> Matrix:
    """Reads the table under line `title`: a row of column numbers, then numbered rows. N/A is 0.

    It is empty, with a warning, if the file ends inside it.
    """
    prefix, columns, rows = len(match.string[: match.start()].split()), 0, list[tuple[float, ...]]()
    strays, last = 0, len(lines.lines) - 1
    for index in range(title + 1, min(last + 1, title + 4 * MAX_MATRIX)):
        cells, where = lines.lines[index].split(), lines.where(index)
        findings.count_row(where)
        if len(cells) <= prefix:
            continue
        if not columns and re.fullmatch(r"\d{1,3}", cells[-1], re.ASCII) and int(cells[-1]) < MAX_MATRIX:
            numbers = list(map(str, range(int(cells[-1]) + 1)))
            columns = len(numbers) if cells[-len(numbers) :] == numbers else 0
            if columns:
                continue
        label = cells[-columns - 1] if 0 < columns < len(cells) else ""
        if re.search(rf"(?<![\d.]){len(rows)}$", label) and not (scale != 1 and lines.ends_in_figure(index)):
            rows.append(tuple(_rate(cell, scale, where) for cell in cells[-columns:]))
            if len(rows) == (columns if square else 1):
                return tuple(rows)
        elif index < last and (FIGURE.fullmatch(cells[-1]) or (strays := strays + 1) > _STRAY_LINES):
            break
    else:
        if last < title + 4 * MAX_MATRIX:
            findings.warn(f"{lines.where(title)}: skipped an incomplete matrix, inside which the file ends.")
            return ()
    raise InputError("the matrix under this line is incomplete. Paste all of it.", lines.where(title))


def read_p2p_test(lines: Lines, findings: Findings) -> bool:
    """Takes the P2P=Enabled matrices: PyTorch enables peer access wherever the driver grants it."""
    titles = list(lines.matches(_P2P_TITLE))
    for index, title in titles:
        connectivity, way, state, kind, reads = map(str.lower, title.groups(""))
        if connectivity:
            access = _matrix(lines, index, title, 1.0, findings)
            findings.access = tuple(tuple(map(bool, row)) for row in access) or findings.access
        elif state == "en" and kind == "bandwidth":
            rank, scale = (HALVED, 0.5e9) if way == "bi" else (_READS if reads else _WRITES, 1e9)
            findings.add_peers(_matrix(lines, index, title, scale, findings), rank, lines.where(index))
        elif state == "en" and not (reads and findings.peer_latency):
            findings.peer_latency = _matrix(lines, index, title, 1e-6, findings) or findings.peer_latency
    if titles and not findings.peer_bandwidth:
        findings.warn(f"{lines.name}: has no whole P2P=Enabled bandwidth matrix, which is what PyTorch gets.")
    return bool(titles)


def read_bandwidth_test(lines: Lines, findings: Findings) -> bool:
    rows: list[tuple[str, str, str, str, str, str]] = []
    direction, memory, unit, prefix = "", "", "", 0
    for index, line in enumerate(map(str.lower, lines.lines)):
        if not (direction or "bandwidth" in line):
            continue
        where, cells = lines.where(index), line.split()
        findings.count_row(where)
        if title := _COPY_TITLE.search(line):
            direction = f"{title[1][0]}2{title[2][0]}" if title[3] == "1" else "several"
            memory = unit = ""
        elif cells[-2:] == ["memory", "transfers"]:
            memory = "pinned" if "pinned memory" in line else "pageable"
        elif heading := _COPY_HEADING.search(line):
            unit, prefix = heading[1], len(line[: heading.start()].split())
        elif row := _COPY_CSV.search(line):
            rows.append((row[1] if row[6] == "1" else "several", row[2], row[5], row[3], row[4], where))
        elif direction and unit and len(cells) > prefix:
            size = re.search(r"(?<![\d.])\d{1,20}$", cells[-2], re.ASCII) if len(cells) > 1 else None
            if not size or not (FIGURE.fullmatch(cells[-1]) or len(cells) == prefix + 2):
                direction = ""
            elif lines.ends_in_figure(index):
                findings.warn(f"{where}: skipped a row that is cut short.")
            else:
                rows.append((direction, memory, size[0], cells[-1], unit, where))
    on_device = []
    for direction, memory, amount, rate, unit, where in rows:
        bandwidth, count = figure(rate, where) * _UNITS[unit], int(figure(amount, where))
        if direction == "several":
            findings.warn(f"{lines.name}: skipped bandwidths that are summed over several GPUs.")
        elif direction == "h2d" and bandwidth and count:
            if not memory:
                raise InputError(
                    "does not say whether the memory was pinned. Paste all of the output.", where
                )
            series = Series("copy-pinned" if memory == "pinned" else "copy-pageable", 1, 1)
            findings.add(series, [Sample(count, rounded(count / bandwidth))], Path(lines.name).name)
        elif direction == "d2d" and bandwidth >= 1 and count >= 256 * MIB:  # smaller ones fit in the L2 cache
            on_device.append(bandwidth)
    findings.memory_bandwidth = median(on_device) if on_device else findings.memory_bandwidth
    return bool(rows)


def _add_nvbandwidth(test: str, matrix: Matrix, name: str, where: str, findings: Findings) -> None:
    if test in _BETWEEN:
        findings.add_peers(matrix, _BETWEEN[test], where)
    elif rates := [rate for row in matrix[:1] for rate in row if rate]:
        findings.gpus = len(matrix[0])
        samples = [Sample(_NVBANDWIDTH_BYTES, rounded(_NVBANDWIDTH_BYTES / rate)) for rate in rates]
        findings.add(Series("copy-pinned", 1, 1), samples, Path(name).name)


def read_nvbandwidth(lines: Lines, findings: Findings) -> bool:
    test, found = "", False
    for index, match in lines.matches(_NVBANDWIDTH):
        found = found or not match[1]
        if not match[1] and (test == _FROM_HOST or test in _BETWEEN):
            matrix = _matrix(lines, index, match, 1e9, findings, square=test in _BETWEEN)
            _add_nvbandwidth(test, matrix, lines.name, lines.where(index), findings)
        test = (match[1] or "").lower()
    return found


class _Case(msgspec.Struct):
    name: str
    bandwidth_matrix: list[list[str | float]] = []


class _Report(msgspec.Struct):
    testcases: list[_Case]
    devices: list[str] = msgspec.field(default_factory=list, name="GPU Device list")


def read_nvbandwidth_json(text: str, name: str, findings: Findings) -> bool:
    key = re.search(r'"nvbandwidth"\s{0,9}:', text)
    if not key:
        return False
    prefix = len(text[text.rfind("\n", 0, key.start()) + 1 : key.start()].rstrip("{ \t").split())
    first, *others = text[key.end() : key.end() + _LARGEST_JSON].split("\n")
    body = " ".join([first, *("".join(line.split(None, prefix)[prefix:]) for line in others)])
    try:
        report = msgspec.convert(json.JSONDecoder().raw_decode(body.lstrip())[0], _Report)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise InputError("is nvbandwidth's JSON, but cut short or damaged. Save all of it.", name) from None
    for device in report.devices:
        findings.name_gpu(device.partition(": ")[2].partition("(")[0])
    for case in report.testcases:
        rows = case.bandwidth_matrix
        if case.name == _FROM_HOST or case.name in _BETWEEN:
            widths = set(map(len, rows)) | ({len(rows)} if case.name in _BETWEEN else set())
            if len(widths) > 1 or max([len(rows), *widths]) > MAX_MATRIX:
                raise InputError(f"the matrix of {case.name} is incomplete. Save all of it.", name)
            matrix = tuple(tuple(_rate(str(cell), 1e9, name) for cell in row) for row in rows)
            _add_nvbandwidth(case.name, matrix, name, name, findings)
    return True
