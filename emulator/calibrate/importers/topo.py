"""Reads the matrices of `nvidia-smi topo -m` and `nvidia-smi topo -p2p`."""

from __future__ import annotations

import re

from msgspec import Struct

from emulator.calibrate.findings import MAX_MATRIX, Findings
from emulator.calibrate.importers.lines import Lines
from emulator.common.errors import InputError

_PATH = r"X|NV\d{1,2}|PIX|PXB|PHB|NODE|SYS|SOC"
_STATUSES = {"OK", "CNS", "GNS", "TNS", "NS", "DR", "U"}
_ROW = re.compile(rf"GPU(\d{{1,4}})((?: (?:{_PATH}|{'|'.join(sorted(_STATUSES))})(?!\S))+)(?! =)", re.ASCII)
_HEADER = re.compile(r"GPU0(?: GPU[1-9]\d{0,3}\b)+", re.ASCII)
_SEPARATORS = re.compile(r'[ |,;"]+')  # of a table that went through Markdown or a spreadsheet
_ASKED = re.compile(r"TOPO -+P2P ([RWNAP])\b")


class _Table(Struct):
    columns: int
    asked: str
    rows: list[tuple[int, list[str], str]] = []


def _tables(lines: Lines, findings: Findings) -> list[_Table]:
    tables: list[_Table] = []
    columns, asked = 0, ""
    for index, line in enumerate(map(str.upper, lines.lines)):
        line = _SEPARATORS.sub(" ", line) if "GPU" in line else line
        if row := _ROW.search(line):
            findings.count_row(lines.where(index))
            if not tables or columns or not int(row[1]):
                tables.append(_Table(columns, asked))
                columns, asked = 0, ""
            tables[-1].rows.append((int(row[1]), row[2].split(), lines.where(index)))
        elif header := _HEADER.search(line):
            columns = len(header[0].split())
        elif command := _ASKED.search(line):
            asked = command[1]
    return tables


def read_topology(lines: Lines, findings: Findings) -> bool:
    tables = _tables(lines, findings)
    for table in tables:
        count, start = len(table.rows), table.rows[0][2]
        if count > MAX_MATRIX:
            raise InputError(f"is past the limit of {MAX_MATRIX} GPUs in a node.", start)
        for index, (gpu, codes, where) in enumerate(table.rows):
            if gpu != index or len(codes) < count or count < table.columns or codes[index] != "X":
                raise InputError(
                    "this topology matrix is incomplete or damaged. Paste all of `nvidia-smi topo -m`.", where
                )
        rows = [codes[:count] for _, codes, _ in table.rows]
        statuses = {code for row in rows for code in row} & _STATUSES
        if not statuses:
            paths = tuple(map(" ".join, rows))
            if findings.paths not in ((), paths):
                raise InputError("is a second topology, unlike the first. Give one machine's output.", start)
            findings.paths = paths
        # `-p2p n` and `-p2p a` print NS for want of NVLink or of atomics, where reads may well work.
        elif table.asked in ("R", "W") or not (table.asked or statuses & {"NS", "U"}):
            findings.access = tuple(tuple(code in ("OK", "X") for code in row) for row in rows)
        else:
            findings.warn(f"{start}: skipped a P2P matrix that is not known to be `nvidia-smi topo -p2p r`.")
    return bool(tables)
