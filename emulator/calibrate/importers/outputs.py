"""Builds a calibration from other tools' output, whose kind is told from its content."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from emulator.calibrate.curves import fit_curve
from emulator.calibrate.findings import Findings, Hints
from emulator.calibrate.importers import nvidia_tools
from emulator.calibrate.importers.lines import Lines, decode_log
from emulator.calibrate.importers.nccl_tests import read_nccl_tests
from emulator.calibrate.importers.topo import read_topology
from emulator.calibrate.machine import identify_link, in_racks, likely_gpu, p2p_level
from emulator.common.errors import InputError
from emulator.common.files import MAX_TEXT_BYTES, PathLike, read_bytes
from emulator.common.text import plural
from emulator.common.units import MIB, format_bytes
from emulator.hardware.calibration import Calibration, Curve, MeasuredDevice, Topology
from emulator.hardware.gpus import Gpu, find_gpu, gpu_of
from emulator.hardware.names import COLLECTIVES

MAX_FILES = 1000
MAX_LINES = 500_000
MAX_BYTES = 2 * MAX_TEXT_BYTES
_DISAGREE = 1.5
_NOISY = 0.08
_READERS = (
    read_topology,
    nvidia_tools.read_p2p_test,
    nvidia_tools.read_bandwidth_test,
    nvidia_tools.read_nvbandwidth,
)


def read_output(text: str, name: str, hints: Hints, findings: Findings) -> None:
    """Adds everything that one file holds to `findings`."""
    lines = Lines(text, name)
    found = [
        read_nccl_tests(lines, hints, findings),
        nvidia_tools.read_nvbandwidth_json(text, name, findings),
        *(read(lines, findings) for read in _READERS),
    ]
    if not any(found):
        raise InputError(
            "holds no results of nccl-tests, rccl-tests, `nvidia-smi topo -m`, p2pBandwidthLatencyTest, "
            "bandwidthTest or nvbandwidth. Save the tool's whole output, and give that file.",
            name,
        )
    nvidia_tools.read_gpu_names(lines, findings)


def import_calibration(paths: Sequence[PathLike], hints: Hints) -> Calibration:
    """Gives one machine's calibration. Its notes say what was skipped and what is doubtful."""
    if len(paths) > MAX_FILES:
        raise InputError(f"{len(paths):,} files are past the limit of {MAX_FILES:,}. Give fewer.")
    texts, size, lines = {}, 0, 0
    for path in dict.fromkeys(map(str, paths)):
        texts[path] = text = decode_log(content := read_bytes(path, MAX_TEXT_BYTES))
        size, lines = size + len(content), lines + text.count("\n")
        if size > MAX_BYTES or lines > MAX_LINES:
            raise InputError(
                f"takes the files past the limit of {format_bytes(MAX_BYTES)} or {MAX_LINES:,} lines in all. "
                "Leave out NCCL's own log lines: grep -v 'NCCL INFO'.",
                path,
            )
    findings = Findings()
    for path, text in texts.items():
        read_output(text, path, hints, findings)
    return assemble(findings, hints)


def assemble(findings: Findings, hints: Hints) -> Calibration:
    notes = list(findings.warnings)
    if not (findings.samples or findings.paths or findings.peer_bandwidth or findings.access):
        advice = (
            f"Nothing is left to calibrate from. Give a sweep on several GPUs ({', '.join(COLLECTIVES)}), "
            "a topology, or copies to or between GPUs."
        )
        raise InputError("\n".join([*dict.fromkeys(notes[:10]), advice]))
    sources = {series: ", ".join(dict.fromkeys(names)) for series, names in findings.sources.items()}
    curves = tuple(
        fit_curve(series.op, series.gpus, samples, series.nodes, source=sources[series])
        for series, samples in sorted(findings.samples.items())
    )
    notes += [doubt for curve in curves for doubt in _doubts(curve)]
    read = Topology(
        gpus=findings.gpus,
        paths=findings.paths,
        peer_bandwidth=findings.peer_bandwidth,
        peer_latency=findings.peer_latency,
        nccl_p2p_level=p2p_level(findings.versions),
    )
    _check_one_machine(findings, curves, notes)
    name, gpu = _gpu(findings.gpu_names, hints, notes)
    if name is None and (gpu := likely_gpu(read, curves)):
        name = gpu.name
        notes.append(
            f"The output names no GPU. Its NVLink is like the {gpu.label}'s, so that is assumed; "
            "if it is another, add --gpu."
        )
    on_hosts, curves = curves, tuple(in_racks(gpu, curve) for curve in curves)
    if curves != on_hosts:
        notes.append(
            "The hosts exchange data as fast as only NVLink can, so a node is taken to be a whole rack."
        )
    link, topology = identify_link(gpu, read, curves, findings.access)
    if hints.link:
        link, topology = hints.link, replace(topology, form=topology.form if findings.paths else None)
    return Calibration(
        date=datetime.date.today().isoformat(),
        gpu=name,
        link=link,
        network=hints.network,
        versions=findings.versions,
        notes=tuple(dict.fromkeys(notes)),
        device=MeasuredDevice(memory_bandwidth=findings.memory_bandwidth),
        topology=topology,
        curves=curves,
    )


def _check_one_machine(findings: Findings, curves: Sequence[Curve], notes: list[str]) -> None:
    """The matrices may cover fewer GPUs than `nvidia-smi` shows, but nothing can have used more."""
    used = [curve.gpus // curve.nodes for curve in curves]
    used += [len(findings.peer_bandwidth), len(findings.access)]
    if 0 < (shown := len(findings.paths)) < max(used):
        raise InputError(
            f"the topology shows {plural(shown, 'GPU')}, but a measurement used {max(used)} in one node. "
            "Give one machine's output, and all of `nvidia-smi topo -m`."
        )
    if 0 < len(findings.peer_bandwidth) < shown:
        notes.append(
            f"Copies were measured between {len(findings.peer_bandwidth)} GPUs, taken to be the first of {shown}."
        )
    if findings.peer_rank == nvidia_tools.HALVED:
        notes.append(
            "Copies between GPUs are taken as half of the bidirectional rate; one way may be faster."
        )


def _gpu(counts: Counter[str], hints: Hints, notes: list[str]) -> tuple[str | None, Gpu | None]:
    """Gives the name to store, and the catalogue's entry. A log's name is never taken for a path."""
    printed = counts.most_common(1)[0][0] if counts else ""
    if len(counts) > 1 and not hints.gpu:
        notes.append(
            f"The output names several GPUs ({', '.join(list(counts)[:5])}); taking {printed}. "
            "A calibration describes one machine."
        )
    if printed.lower().endswith((".yaml", ".yml")):
        printed = ""
    gpu = gpu_of(Calibration(gpu=printed))
    if hints.gpu:
        given = find_gpu(hints.gpu)
        if gpu and gpu != given:
            notes.append(
                f"The output names the {gpu.label}, but --gpu makes this a calibration of the {given.label}."
            )
        return given.name, given
    if printed and not gpu:
        notes.append(f"The catalogue lacks {printed!r}. Give --gpu when you predict.")
    return gpu.name if gpu else printed or None, gpu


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
    largest = [sample.seconds for sample in curve.samples if sample.bytes == curve.samples[-1].bytes]
    if max(largest) > _DISAGREE * min(largest):
        doubts.append(
            f"The runs of {title} differ {max(largest) / min(largest):.1f}-fold. Were the settings the same?"
        )
    return doubts
