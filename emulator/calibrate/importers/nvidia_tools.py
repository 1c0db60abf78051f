"""Reads `nvidia-smi topo -m`, p2pBandwidthLatencyTest, bandwidthTest and nvbandwidth.

Each reader adds to `findings` and says whether it found its tool, so one file may hold several.
"""

from __future__ import annotations

import re
from pathlib import Path
from statistics import median

from emulator.calibrate.curves import rounded
from emulator.calibrate.findings import MAX_MATRIX, Findings, Matrix, Series, figure
from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.hardware.calibration import Sample

_FLAGS = re.IGNORECASE | re.ASCII
_PATH = re.compile(r"X|NV\d{1,2}|PIX|PXB|PHB|NODE|SYS|SOC", re.ASCII)
_DEVICE = re.compile(r"Device(?: \d+:|: \d+,) ([^,(]+)", _FLAGS)
_P2P_TITLE = re.compile(
    r"P2P (Connectivity)|Unidirectional P2P=Enabled (Bandwidth)|P2P=Enabled (Latency)", _FLAGS
)
_COPY_TITLE = re.compile(r"(Host|Device) to (Host|Device) Bandwidth, (\d+) Device", _FLAGS)
_COPY_CSV = re.compile(
    r"bandwidthTest-(\w+)(?:-(\w+))?, Bandwidth = (\S+) ([GM]B)/s, .*Size = (\S+) bytes, NumDevsUsed = (\d+)",
    _FLAGS,
)
# bandwidthTest's megabytes are MiB, and its gigabytes 1e9.
_UNITS = {"mb": MIB, "gb": 1e9}
_NVBANDWIDTH_BYTES = 64 * MIB  # its default buffer


def gpu_names(lines: list[str]) -> list[str]:
    return [match[1].strip() for line in lines if (match := _DEVICE.match(line))]


def _once(known: object, found: object, what: str, where: str) -> None:
    if known and known != found:
        raise InputError(f"is a second {what}, unlike the first. Give one machine's output, once.", where)


def read_topology(lines: list[str], name: str, findings: Findings) -> bool:
    rows: list[tuple[list[str], str]] = []
    tables = []
    for number, line in enumerate(lines, 1):
        cells = line.upper().split()
        if len(cells) > 1 and re.fullmatch(r"GPU\d+", cells[0]) and _PATH.fullmatch(cells[1]):
            if cells[0] == "GPU0":
                rows = []
                tables.append(rows)
            rows.append((cells, f"{name}, line {number}"))
    columns = max((len(re.findall(r"\bGPU\d+\b", line.upper())) for line in lines), default=0)
    for rows in tables:
        count = len(rows)
        if count > MAX_MATRIX:
            raise InputError(f"is past the limit of {MAX_MATRIX} GPUs in a node.", name)
        for index, (cells, where) in enumerate(rows):
            codes = cells[1 : count + 1]
            whole = len(codes) == count >= columns and all(map(_PATH.fullmatch, codes))
            if not whole or cells[0] != f"GPU{index}" or codes[index] != "X":
                raise InputError(
                    "this topology matrix is incomplete. Paste all of `nvidia-smi topo -m`.", where
                )
        paths = tuple(" ".join(cells[1 : count + 1]) for cells, _ in rows)
        _once(findings.paths, paths, "topology", rows[0][1])
        findings.paths = paths
    return bool(tables)


def _matrix(lines: list[str], title: int, name: str, scale: float, square: bool = True) -> Matrix:
    """The table under line `title`: a row of column numbers, then numbered rows. N/A is 0."""
    end = min(len(lines), title + 4 * MAX_MATRIX)
    body = [(lines[i].split(), f"{name}, line {i + 1}") for i in range(title + 1, end) if lines[i]]
    columns = sum(cell.isdigit() for cell in body[0][0]) if body else 0
    count = columns if square else 1
    rows = body[1 : count + 1]
    whole = 0 < columns <= MAX_MATRIX and len(rows) == count
    if not whole or any(cells[0] != str(i) or len(cells) != columns + 1 for i, (cells, _) in enumerate(rows)):
        raise InputError(
            "the matrix under this line is incomplete. Paste all of it.", f"{name}, line {title + 1}"
        )
    return tuple(
        tuple(0.0 if cell.upper() == "N/A" else rounded(figure(cell, where) * scale, 9) for cell in cells[1:])
        for cells, where in rows
    )


def read_p2p_test(lines: list[str], name: str, findings: Findings) -> bool:
    """Takes the P2P=Enabled matrices: PyTorch enables peer access wherever the driver grants it."""
    titles = [(index, match) for index, line in enumerate(lines) if (match := _P2P_TITLE.match(line))]
    for index, title in titles:
        if title[1]:
            access = _matrix(lines, index, name, 1.0)
            findings.access = tuple(tuple(map(bool, row)) for row in access)
        elif title[2]:
            matrix = _matrix(lines, index, name, 1e9)
            _once(findings.peer_bandwidth, matrix, "bandwidth matrix", f"{name}, line {index + 1}")
            findings.peer_bandwidth = matrix
        else:
            findings.peer_latency = _matrix(lines, index, name, 1e-6)
    return bool(titles)


def read_bandwidth_test(lines: list[str], name: str, findings: Findings) -> bool:
    rows: list[tuple[str, str, str, str, str, str]] = []
    direction = memory = unit = devices = ""
    for number, line in enumerate(lines, 1):
        where, cells = f"{name}, line {number}", line.lower().split()
        if title := _COPY_TITLE.match(line):
            direction, memory, unit, devices = f"{title[1][0]}2{title[2][0]}".lower(), "", "", title[3]
        elif cells[1:] == ["memory", "transfers"]:
            memory = cells[0]
        elif heading := re.search(r"Bandwidth ?\(([GM]B)/s\)", line, _FLAGS):
            unit = heading[1].lower()
        elif row := _COPY_CSV.match(line.lower()):
            rows.append((row[1] if row[6] == "1" else "several", row[2], row[5], row[3], row[4], where))
        elif direction and unit and len(cells) == 2 and cells[0].isdigit():
            rows.append((direction if devices == "1" else "several", memory, cells[0], cells[1], unit, where))
        elif cells and unit:
            direction = ""
    on_device = []
    for direction, memory, size, rate, unit, where in rows:
        bandwidth, count = figure(rate, where) * _UNITS[unit], int(figure(size, where))
        if direction == "several":
            findings.warnings.append(f"{name}: skipped bandwidths that are summed over several GPUs.")
        elif direction == "h2d" and bandwidth and count:
            series = Series("copy-pinned" if memory == "pinned" else "copy-pageable", 1, 1)
            findings.add(series, [Sample(count, rounded(count / bandwidth))], Path(name).name)
        elif direction == "d2d" and bandwidth >= 1 and count >= 256 * MIB:  # smaller ones fit in the L2 cache
            on_device.append(bandwidth)
    findings.memory_bandwidth = median(on_device) if on_device else findings.memory_bandwidth
    return bool(rows)


def read_nvbandwidth(lines: list[str], name: str, findings: Findings) -> bool:
    """Takes the copy engines' figures, since cudaMemcpyAsync uses those."""
    test, found = "", False
    for index, line in enumerate(lines):
        if line.lower().startswith("running "):
            test = line[8:].rstrip(".").lower()
        elif line.lower().startswith("memcpy ") and "bandwidth" in line.lower():
            found = True
            if test == "host_to_device_memcpy_ce":
                rates = [rate for rate in _matrix(lines, index, name, 1e9, square=False)[0] if rate]
                samples = [Sample(_NVBANDWIDTH_BYTES, rounded(_NVBANDWIDTH_BYTES / rate)) for rate in rates]
                if samples:
                    findings.add(Series("copy-pinned", 1, 1), samples, Path(name).name)
            elif test == "device_to_device_memcpy_write_ce":  # after the read test, and as PyTorch copies
                findings.peer_bandwidth = _matrix(lines, index, name, 1e9)
            elif test == "device_to_device_memcpy_read_ce":
                findings.peer_bandwidth = findings.peer_bandwidth or _matrix(lines, index, name, 1e9)
    return found
