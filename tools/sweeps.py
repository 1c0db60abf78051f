"""Loads the published sweeps that calibration/sweeps.yaml lists."""

from __future__ import annotations

import csv
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple, cast

from msgspec import Struct

from emulator.calibrate.curves import fit_curve
from emulator.calibrate.findings import Findings, Hints, Series
from emulator.calibrate.importers.nccl_tests import TESTS
from emulator.calibrate.importers.outputs import read_output
from emulator.common.documents import read_yaml
from emulator.common.files import data_folder, read_text
from emulator.common.text import choose
from emulator.hardware.calibration import Curve, Operation, Sample
from emulator.hardware.gpus import find_gpu
from emulator.hardware.names import RINGS
from emulator.hardware.topology import Wiring, resolve_link


class _Entry(Struct, forbid_unknown_fields=True):
    machine: str
    files: str
    gpu: str
    link: str
    network: str | None = None
    mesh: int | None = None


class Sweep(NamedTuple):
    machine: str
    wiring: Wiring
    network: str | None
    curve: Curve


def load_sweeps(folder: Path) -> list[Sweep]:
    manifest = list(csv.DictReader(read_text(folder / "manifest.csv").splitlines()))
    sweeps = []
    for entry in read_yaml(data_folder("calibration") / "sweeps.yaml").convert(list[_Entry]):
        wiring = resolve_link(find_gpu(entry.gpu), entry.link, gpus=8)[0]
        if entry.mesh:
            wiring = wiring._replace(form="mesh", gpus=entry.mesh)
        for row in manifest:
            if fnmatch(row["file"], f"nccl-tests/{entry.files}"):
                origin = row["source"].partition(":")[0]
                for (op, gpus, nodes), samples in _read(folder / row["file"], row).samples.items():
                    curve = fit_curve(op, gpus, samples, nodes, source=origin)
                    sweeps.append(Sweep(entry.machine, wiring, entry.network if nodes > 1 else None, curve))
    return sweeps


def _read(path: Path, facts: dict[str, str]) -> Findings:
    findings = Findings()
    if path.suffix != ".csv":
        hints = Hints(
            choose("collective", facts["collective"], TESTS), int(facts["gpus"]), int(facts["nodes"])
        )
        read_output(read_text(path), path.name, hints, findings)
        return findings
    # aiconfigurator's tables count elements and milliseconds.
    for row in csv.DictReader(read_text(path).splitlines()):
        op = choose("collective", row["op_name"], TESTS)
        if row["nccl_dtype"] == "half" and op in RINGS:
            sample = Sample(2 * int(row["message_size"]), float(row["latency"]) / 1e3)
            findings.add(Series(cast(Operation, op), int(row["num_gpus"]), 1), [sample], path.name)
    return findings
