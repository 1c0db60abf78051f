"""The GPU catalogue, and the names that people and nvidia-smi give its entries."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from emulator.common.documents import Document, parse_yaml, read_yaml
from emulator.common.errors import InputError, nearest
from emulator.common.files import data_folder, read_text
from emulator.common.text import fold
from emulator.common.units import GIB, MIB
from emulator.hardware.calibration import Calibration
from emulator.hardware.names import Generation, Lanes, Pcie

Clocks = Literal["above", "rated", "capped"]
"""Under load, against the rated boost: consumer cards go above it, and a tight power limit keeps others below."""
_Figure = Annotated[float, Meta(ge=1e-3, le=1e7)]
_Text = Annotated[str, Meta(min_length=1, max_length=200)]

_WITHOUT_BF16 = ("kepler", "maxwell", "pascal", "volta", "turing")
_WITH_FP8 = ("ada", "hopper", "blackwell", "cdna3", "cdna4")
# What a large matmul and an element-wise op usually reach of the datasheet.
_MATMUL_SHARE, _MEMORY_SHARE = 0.75, 0.85
_NEEDED = "name, generation, fp32_tflops, half_tflops, memory_gib and memory_gb_per_s"
_FILLER = re.compile(r"\b(nvidia|geforce|tesla|amd|instinct|generation|edition|hbm\de?)\b|\(readme\)")
_MEMORY = re.compile(r"\b(\d{1,3}) ?gi?b?\b")
_NAMES = re.compile(r"^- \{name: ([^,]+), (?:aliases: \[(.*?)\])?.*$", re.MULTILINE)


class NvLink(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The fast link that a GPU is usually sold with."""

    form: Literal["pairs", "cube-mesh", "mesh", "switch", "xgmi"]
    generation: Annotated[int, Meta(ge=1, le=9)]
    gb_per_s: _Figure
    gpus: Annotated[int, Meta(ge=2, le=1024)]


@dataclass(frozen=True)
class Gpu:
    """Rates are dense peaks in FLOP/s; tensor cores' are with fp32 accumulation."""

    name: str
    label: str
    generation: str
    year: int
    fp64_flops: float
    fp32_flops: float
    tf32_flops: float | None
    half_flops: float | None
    fp8_flops: float | None
    bf16: bool
    memory_bytes: int
    memory_bandwidth: float
    cache_bytes: float
    clocks: Clocks
    pcie_generation: int
    pcie_lanes: Lanes
    p2p: bool
    nvlink: NvLink | None
    source: str
    unchecked: tuple[str, ...]

    @property
    def is_cpu(self) -> bool:
        return self.generation == "cpu"

    @property
    def is_consumer(self) -> bool:
        """Only GeForce and TITAN cards boost above their rated clocks."""
        return self.clocks == "above"

    @property
    def pcie_link(self) -> str:
        return Pcie(
            self.pcie_generation, self.pcie_lanes if self.pcie_lanes < 16 else None, not self.p2p
        ).name

    @property
    def usual_link(self) -> str:
        """Bridges are an extra that most cards go without."""
        if self.is_cpu:
            return "loopback"
        if self.nvlink is None or self.nvlink.form == "pairs":
            return self.pcie_link
        return "xgmi" if self.nvlink.form == "xgmi" else "nvlink"


class _Entry(Struct, frozen=True, forbid_unknown_fields=True):
    name: _Text
    generation: Generation
    fp32_tflops: _Figure
    memory_gib: _Figure
    memory_gb_per_s: _Figure
    label: _Text | None = None
    aliases: tuple[str, ...] = ()
    year: Annotated[int, Meta(ge=2000, le=2100)] | None = None
    fp64_tflops: _Figure | None = None
    tf32_tflops: _Figure | None = None
    half_tflops: _Figure | None = None
    fp8_tflops: _Figure | None = None
    cache_mib: _Figure = 4.0
    clocks: Clocks = "rated"
    pcie: Annotated[int, Meta(ge=3, le=5)] = 4
    pcie_lanes: Lanes = 16
    p2p: bool = False
    nvlink: NvLink | None = None
    source: str = ""
    unchecked: tuple[str, ...] = ()


def _gpu(entry: _Entry, name: str, source: str) -> Gpu:
    return Gpu(
        name=name,
        label=entry.label or entry.name,
        generation=entry.generation,
        year=entry.year or min(gpu.year for gpu in all_gpus() if gpu.generation == entry.generation),
        fp64_flops=(entry.fp64_tflops or entry.fp32_tflops / 64) * 1e12,
        fp32_flops=entry.fp32_tflops * 1e12,
        tf32_flops=entry.tf32_tflops and entry.tf32_tflops * 1e12,
        half_flops=entry.half_tflops and entry.half_tflops * 1e12,
        fp8_flops=entry.fp8_tflops and entry.fp8_tflops * 1e12,
        bf16=entry.generation not in _WITHOUT_BF16,
        memory_bytes=round(entry.memory_gib * GIB),
        memory_bandwidth=entry.memory_gb_per_s * 1e9,
        cache_bytes=entry.cache_mib * MIB,
        clocks=entry.clocks,
        pcie_generation=entry.pcie,
        pcie_lanes=entry.pcie_lanes,
        p2p=entry.p2p,
        nvlink=entry.nvlink,
        source=source,
        unchecked=entry.unchecked,
    )


@cache
def _catalogue() -> tuple[dict[str, str], dict[str, list[str]]]:
    """The sources, and the unparsed lines by name: parsing them all would slow every start by 15 ms."""
    text = read_text(data_folder("calibration") / "gpus.yaml")
    lines: dict[str, list[str]] = {}
    for match in _NAMES.finditer(text):
        for name in [match[1], *(match[2].split(", ") if match[2] else [])]:
            lines.setdefault(fold(name), []).append(match[0])
    return parse_yaml(text.partition("\ngpus:")[0], "gpus.yaml").data["sources"], lines


@cache
def _parse(line: str) -> Gpu:
    entry = parse_yaml(line[2:], "gpus.yaml").convert(_Entry)
    sources = "; ".join(_catalogue()[0][mark] for mark in entry.source.split())
    return _gpu(entry, entry.name, sources or "general knowledge")


def all_gpus() -> list[Gpu]:
    return [_parse(line) for line in dict.fromkeys(line for gpu in _catalogue()[1].values() for line in gpu)]


def _digits(name: str) -> list[str]:
    """They are those of the first number, in any order."""
    return sorted("".join(re.findall(r"\d+", name)[:1]))


@cache
def _look_up(name: str) -> Gpu:
    lines = _catalogue()[1]
    text = _FILLER.sub(" ", re.sub(r"[_\-]", " ", name.lower()))
    if fold(text) in lines:
        return _parse(lines[fold(text)][0])
    if memory := _MEMORY.search(text):
        for line in lines.get(fold(text.replace(memory[0], " ")), []):
            # CUDA offers up to a tenth less than the box says.
            if 0.9 <= _parse(line).memory_bytes / GIB / max(int(memory[1]), 1) <= 1.01:
                return _parse(line)
    if fold(text) == "radeongraphics":
        raise InputError(f"ROCm calls many GPUs {name!r}. Name the model, such as mi250 or mi300x.")
    # Another number is another product: an rtx-4070 is no misspelt rtx-4090. One zero too many is a slip.
    alike = [
        gpu.name for gpu in all_gpus() if _digits(text) in (_digits(gpu.name), ["0", *_digits(gpu.name)])
    ]
    hint = f" Did you mean {near!r}?" if (near := nearest("-".join(text.split()), alike)) else ""
    raise InputError(
        f"unknown GPU {name[:80]!r}.{hint} `list gpus` shows the catalogue; "
        "for any other, run `gpu-emulator calibrate` on it, or give the path of a YAML file with its "
        f"{_NEEDED}."
    )


def _check_plausible(entry: _Entry, document: Document) -> None:
    """Refuses a figure that is far from any card's, or from the card's other figures, and names the likely unit."""
    fp32, half = entry.fp32_tflops, entry.half_tflops or entry.fp32_tflops
    slow_half = entry.generation in ("kepler", "maxwell", "pascal", "cpu")
    # Real cards have from 4 to 200 GB/s for each fp32 TFLOP/s, and tensor cores up to 35 times as fast.
    ranges = {
        "fp32_tflops": (0.01, 1000, "TFLOP/s", "GFLOP/s", "PFLOP/s"),
        "memory_gib": (0.25, 2000, "GiB", "MiB", "TiB"),
        "memory_gb_per_s": (max(fp32, 5), max(fp32 * 1000, 2000), "GB/s", "MB/s", "TB/s"),
        "half_tflops": (0 if slow_half else fp32 / 2, fp32 * 200, "TFLOP/s", "GFLOP/s", "PFLOP/s"),
        "tf32_tflops": (fp32 / 4, fp32 * 100, "TFLOP/s", "GFLOP/s", "PFLOP/s"),
        "fp8_tflops": (half / 2, max(half * 16, fp32 * 200), "TFLOP/s", "GFLOP/s", "PFLOP/s"),
        "fp64_tflops": (0, fp32 * 4, "TFLOP/s", "GFLOP/s", "PFLOP/s"),
        "cache_mib": (0.1, 1200, "MiB", "KiB", "GiB"),
        "nvlink": (5, 20_000, "GB/s", "MB/s", "TB/s"),
    }
    for key, (low, high, unit, smaller, larger) in ranges.items():
        figure = entry.nvlink and entry.nvlink.gb_per_s if key == "nvlink" else getattr(entry, key)
        if figure and not low <= figure <= high:
            step = 1024 if unit.endswith("iB") else 1000
            likely, meant = (smaller, figure / step) if figure > high else (larger, figure * step)
            point = ", or has it a point for thousands" * (figure < low)
            raise InputError(
                f"{figure:g} {unit} is not plausible for this card. Is the figure in {likely}{point}? "
                f"Then write {meant:.5g}.",
                f"{document.where(key)}, {key}",
            )


def find_gpu(name: str) -> Gpu:
    """A GPU by short name, by what nvidia-smi prints, or from the user's own YAML file.

    A GPU from a file has that path as its `name`, so that `find_gpu(gpu.name)` always finds it again.
    """
    name = name.strip()
    if name.lower().endswith((".yaml", ".yml")):
        document = read_yaml(os.path.expanduser(name))
        if not isinstance(document.data, dict):
            raise InputError(f"does not describe a GPU. Give its {_NEEDED}, as `key: value` lines.", name)
        entry = document.convert(_Entry)
        _check_plausible(entry, document)
        return _gpu(entry, name, entry.source or name)
    return _look_up(name[:200])


def gpu_of(calibration: Calibration) -> Gpu | None:
    """The GPU that a calibration was made on: the catalogue's entry, or one built from what was measured.

    A built one has the driver's name, which `find_gpu` does not know.
    """
    with suppress(InputError):
        return find_gpu(calibration.gpu or "")
    card, device, topology = calibration.card, calibration.device, calibration.topology
    peaks = {precision: rate / _MATMUL_SHARE / 1e12 for precision, rate in device.matmul_flops.items()}
    if not (calibration.gpu and card and device.memory_bandwidth and "fp32" in peaks):
        return None
    tensor_cores = card.generation not in ("kepler", "maxwell", "pascal", "cpu")
    half = (peaks.get("fp16") or peaks.get("bf16")) if tensor_cores else None
    nvlink = None
    if topology.form and topology.form != "pcie" and topology.nvlink_bandwidth:
        gpus = 2 if topology.form == "pairs" else max(topology.gpus or 8, 2)
        nvlink = NvLink(topology.form, topology.nvlink_generation or 3, topology.nvlink_bandwidth / 1e9, gpus)
    entry = _Entry(
        name=calibration.gpu,
        generation=card.generation,
        fp32_tflops=peaks["fp32"],
        fp64_tflops=peaks.get("fp64"),
        tf32_tflops=peaks.get("tf32"),
        half_tflops=half,
        fp8_tflops=2 * half if half and card.generation in _WITH_FP8 else None,
        memory_gib=card.memory_bytes / GIB,
        memory_gb_per_s=device.memory_bandwidth / _MEMORY_SHARE / 1e9,
        cache_mib=(card.cache_bytes or 4 * MIB) / MIB,
        pcie=topology.pcie_generation or 4,
        pcie_lanes=topology.pcie_lanes or 16,
        p2p=bool(topology.p2p),
        nvlink=nvlink,
    )
    return _gpu(entry, entry.name, "measured by `gpu-emulator calibrate`")
