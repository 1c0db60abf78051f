"""Builds a calibration from other tools' output, whose kind is told from its content."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from emulator.calibrate.curves import fit_curve
from emulator.calibrate.findings import Findings, Hints, clean_lines
from emulator.calibrate.importers import nvidia_tools
from emulator.calibrate.importers.nccl_tests import read_nccl_tests
from emulator.calibrate.machine import identify_link
from emulator.common.errors import InputError
from emulator.common.files import PathLike, read_text
from emulator.common.units import MIB, format_bytes
from emulator.hardware.calibration import Calibration, Curve, Device, Topology
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.hardware.names import COLLECTIVES

MAX_FILES = 1000
_NOISY = 0.08
_READERS = (
    nvidia_tools.read_topology,
    nvidia_tools.read_p2p_test,
    nvidia_tools.read_bandwidth_test,
    nvidia_tools.read_nvbandwidth,
)


def read_output(text: str, name: str, hints: Hints, findings: Findings) -> None:
    """Adds everything that one file holds to `findings`."""
    lines = clean_lines(text)
    found = [
        read_nccl_tests(lines, name, hints, findings),
        *(read(lines, name, findings) for read in _READERS),
    ]
    if not any(found):
        raise InputError(
            "holds no results of nccl-tests, rccl-tests, `nvidia-smi topo -m`, p2pBandwidthLatencyTest, "
            "bandwidthTest or nvbandwidth. Save the tool's whole output, and give that file.",
            name,
        )
    findings.gpu_names += nvidia_tools.gpu_names(lines)


def import_calibration(paths: Sequence[PathLike], hints: Hints) -> Calibration:
    """One machine's calibration. Its notes say what was skipped and what is doubtful."""
    if len(paths) > MAX_FILES:
        raise InputError(f"{len(paths):,} files are past the limit of {MAX_FILES:,}. Give fewer.")
    findings = Findings()
    for path in dict.fromkeys(map(str, paths)):
        read_output(read_text(path), path, hints, findings)
    return assemble(findings, hints)


def assemble(findings: Findings, hints: Hints) -> Calibration:
    notes = list(findings.warnings)
    if not (findings.samples or findings.paths or findings.peer_bandwidth or findings.access):
        advice = (
            f"Nothing is left to calibrate from. Give a sweep on several GPUs ({', '.join(COLLECTIVES)}), "
            "a topology, or copies to or between GPUs."
        )
        raise InputError("\n".join([*dict.fromkeys(notes[:10]), advice]))
    gpu = find_gpu(hints.gpu) if hints.gpu else _gpu(findings.gpu_names, notes)
    sources = {series: ", ".join(dict.fromkeys(names)) for series, names in findings.sources.items()}
    curves = tuple(
        fit_curve(series.op, series.gpus, samples, series.nodes, source=sources[series])
        for series, samples in sorted(findings.samples.items())
    )
    notes += [doubt for curve in curves for doubt in _doubts(curve)]
    read = Topology(
        paths=findings.paths,
        peer_bandwidth=findings.peer_bandwidth,
        peer_latency=findings.peer_latency,
    )
    link, topology = identify_link(gpu, read, curves, findings.access)
    if hints.link:
        link, topology = hints.link, replace(topology, form=topology.form if findings.paths else None)
    return Calibration(
        date=datetime.date.today().isoformat(),
        gpu=gpu.name if gpu else None,
        link=link,
        network=hints.network,
        versions=findings.versions,
        notes=tuple(dict.fromkeys(notes)),
        device=Device(memory_bandwidth=findings.memory_bandwidth),
        topology=topology,
        curves=curves,
    )


def _gpu(names: list[str], notes: list[str]) -> Gpu | None:
    if not names:
        return None
    counts = Counter(name.removeprefix("NVIDIA ")[:80] for name in names)
    name = counts.most_common(1)[0][0]
    if len(counts) > 1:
        notes.append(
            f"The output names several GPUs ({', '.join(list(counts)[:5])}); taking {name}. "
            "A calibration describes one machine."
        )
    try:
        return None if name.lower().endswith((".yaml", ".yml")) else find_gpu(name)
    except InputError:
        notes.append(f"The catalogue lacks {name!r}. Give --gpu when you predict.")
        return None


def _doubts(curve: Curve) -> list[str]:
    if curve.op not in COLLECTIVES:
        return []
    title = f"{curve.op} on {curve.gpus} GPUs"
    doubts = []
    if curve.samples[0].bytes > MIB:
        doubts.append(
            f"{title} starts at {format_bytes(curve.samples[0].bytes)}, so its latency is a preset's."
        )
    if curve.samples[-1].bytes < 16 * MIB:
        doubts.append(
            f"{title} ends at {format_bytes(curve.samples[-1].bytes)}, below the size of a gradient bucket. "
            "Run it again with -b 1K -e 256M -f 2."
        )
    if (curve.median_error or 0) > _NOISY:
        doubts.append(f"{title} is noisy. Run it again on an idle machine, with more iterations (-n 50).")
    return doubts
