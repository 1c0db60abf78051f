"""The GPU catalogue, and the names that people and nvidia-smi give its entries."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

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

_WITHOUT_TENSOR_CORES = ("kepler", "maxwell", "pascal", "cpu")
_WITHOUT_BF16 = ("kepler", "maxwell", "pascal", "volta", "turing")
_WITH_FP8 = ("ada", "hopper", "blackwell", "cdna3", "cdna4")
# What a large matmul and an element-wise op usually reach of the datasheet.
_MATMUL_SHARE, _MEMORY_SHARE = 0.75, 0.85
_NEEDED = "name, generation, fp32_tflops, half_tflops, memory_gib and memory_gb_per_s"
_FILLER = r"\b(nvidia|geforce|tesla|amd|instinct|generation|edition|hbm\de?)\b|\(readme\)"


class NvLink(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The fast link that a GPU is usually sold with."""

    form: Literal["pairs", "cube-mesh", "mesh", "switch", "xgmi"]
    generation: Annotated[int, Meta(ge=1, le=9)]
    gb_per_s: _Figure
    gpus: Annotated[int, Meta(ge=2, le=1024)]


class Gpu(Struct, frozen=True, forbid_unknown_fields=True):
    """The fields are those of a GPU's file, in a datasheet's units. The properties are in FLOP/s and bytes.

    Rates are dense peaks, and those of tensor cores are with fp32 accumulation.
    """

    name: _Text
    generation: Generation
    fp32_tflops: _Figure
    memory_gib: _Figure
    memory_gb_per_s: _Figure
    label: _Text = ""
    aliases: tuple[str, ...] = ()
    year: Annotated[int, Meta(ge=2000, le=2100)] = 0
    fp64_tflops: _Figure | None = None
    tf32_tflops: _Figure | None = None
    half_tflops: _Figure | None = None
    fp8_tflops: _Figure | None = None
    cache_mib: _Figure = 4.0
    clocks: Clocks = "rated"
    pcie_generation: Annotated[int, Meta(ge=3, le=5)] = field(default=4, name="pcie")
    pcie_lanes: Lanes = 16
    p2p: bool = False
    nvlink: NvLink | None = None
    source: str = ""
    unchecked: tuple[str, ...] = ()

    @property
    def fp64_flops(self) -> float:
        return (self.fp64_tflops or self.fp32_tflops / 64) * 1e12

    @property
    def fp32_flops(self) -> float:
        return self.fp32_tflops * 1e12

    @property
    def tf32_flops(self) -> float | None:
        return self.tf32_tflops and self.tf32_tflops * 1e12

    @property
    def half_flops(self) -> float | None:
        return self.half_tflops and self.half_tflops * 1e12

    @property
    def fp8_flops(self) -> float | None:
        return self.fp8_tflops and self.fp8_tflops * 1e12

    @property
    def memory_bytes(self) -> int:
        return round(self.memory_gib * GIB)

    @property
    def memory_bandwidth(self) -> float:
        return self.memory_gb_per_s * 1e9

    @property
    def cache_bytes(self) -> float:
        return self.cache_mib * MIB

    @property
    def bf16(self) -> bool:
        return self.generation not in _WITHOUT_BF16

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


def _completed(gpu: Gpu, name: str, source: str) -> Gpu:
    year = gpu.year or min(other.year for other in all_gpus() if other.generation == gpu.generation)
    return replace(gpu, name=name, label=gpu.label or gpu.name, year=year, source=source)


@cache
def _catalogue() -> tuple[dict[str, str], dict[str, list[str]]]:
    """Gives the sources, and the unparsed lines by name: parsing them all would slow every start by 15 ms."""
    text = read_text(data_folder("calibration") / "gpus.yaml")
    lines: dict[str, list[str]] = {}
    for match in re.finditer(r"(?m)^- \{name: ([^,]+), (?:aliases: \[(.*?)\])?.*$", text):
        for name in [match[1], *(match[2].split(", ") if match[2] else [])]:
            lines.setdefault(fold(name), []).append(match[0])
    return parse_yaml(text.partition("\ngpus:")[0], "gpus.yaml").data["sources"], lines


@cache
def _parse(line: str) -> Gpu:
    gpu = parse_yaml(line[2:], "gpus.yaml").convert(Gpu)
    sources = "; ".join(_catalogue()[0][mark] for mark in gpu.source.split())
    return _completed(gpu, gpu.name, sources or "general knowledge")


def all_gpus() -> list[Gpu]:
    return [_parse(line) for line in dict.fromkeys(line for gpu in _catalogue()[1].values() for line in gpu)]


def _digits(name: str) -> list[str]:
    """Gives the digits of the first number in a name, sorted, so that two swapped ones still match."""
    return sorted("".join(re.findall(r"\d+", name)[:1]))


@cache
def _look_up(name: str) -> Gpu:
    lines = _catalogue()[1]
    text = name.lower().replace("_", " ").replace("-", " ")
    text = text if fold(text) in lines else re.sub(_FILLER, " ", text)
    if fold(text) in lines:
        return _parse(lines[fold(text)][0])
    if memory := re.search(r"\b(\d{1,3}) ?gi?b?\b", text):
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


def _check_plausible(gpu: Gpu, document: Document) -> None:
    """Refuses a figure that is far from any card's, or from the card's other figures, and names the likely unit."""
    fp32, half = gpu.fp32_tflops, gpu.half_tflops or gpu.fp32_tflops
    # Real cards have from 4 to 200 GB/s for each fp32 TFLOP/s, and tensor cores up to 35 times as fast.
    flops = ("TFLOP/s", "GFLOP/s", "PFLOP/s")
    ranges = {
        "fp32_tflops": (0.01, 1000, flops),
        "memory_gib": (0.25, 2000, ("GiB", "MiB", "TiB")),
        "memory_gb_per_s": (max(fp32, 5), max(fp32 * 1000, 2000), ("GB/s", "MB/s", "TB/s")),
        "half_tflops": (0 if gpu.generation in _WITHOUT_TENSOR_CORES else fp32 / 2, fp32 * 200, flops),
        "tf32_tflops": (fp32 / 4, fp32 * 100, flops),
        "fp8_tflops": (half / 2, max(half * 16, fp32 * 200), flops),
        "fp64_tflops": (0, fp32 * 4, flops),
        "cache_mib": (0.1, 1200, ("MiB", "KiB", "GiB")),
        "nvlink": (5, 20_000, ("GB/s", "MB/s", "TB/s")),
    }
    for key, (low, high, (unit, smaller, larger)) in ranges.items():
        figure = gpu.nvlink and gpu.nvlink.gb_per_s if key == "nvlink" else getattr(gpu, key)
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
    """Finds a GPU by its short name, by what nvidia-smi prints, or in the user's own YAML file.

    A GPU from a file has that path as its `name`, so that `find_gpu(gpu.name)` always finds it again.
    """
    name = name.strip()
    if not name.lower().endswith((".yaml", ".yml")):
        return _look_up(name[:200])
    document = read_yaml(os.path.expanduser(name))
    if not isinstance(document.data, dict):
        raise InputError(f"does not describe a GPU. Give its {_NEEDED}, as `key: value` lines.", name)
    stated = {key: value for key, value in document.data.items() if value is not None}
    gpu = Document(stated, document.name, document.root).convert(Gpu)
    _check_plausible(gpu, document)
    return _completed(gpu, name, gpu.source or name)


def gpu_of(calibration: Calibration) -> Gpu | None:
    """Gives the GPU that a calibration was made on: the catalogue's entry, or one built from what was measured.

    A built one has the driver's name, which `find_gpu` does not know.
    """
    with suppress(InputError):
        return find_gpu(calibration.gpu or "")
    card, device, topology = calibration.card, calibration.device, calibration.topology
    peaks = {precision: rate / _MATMUL_SHARE / 1e12 for precision, rate in device.matmul_flops.items()}
    if not (calibration.gpu and card and device.memory_bandwidth and "fp32" in peaks):
        return None
    half = None if card.generation in _WITHOUT_TENSOR_CORES else peaks.get("fp16") or peaks.get("bf16")
    nvlink = None
    if topology.form and topology.form != "pcie" and topology.nvlink_bandwidth:
        gpus = 2 if topology.form == "pairs" else max(topology.gpus or 8, 2)
        nvlink = NvLink(topology.form, topology.nvlink_generation or 3, topology.nvlink_bandwidth / 1e9, gpus)
    gpu = Gpu(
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
        pcie_generation=topology.pcie_generation or 4,
        pcie_lanes=topology.pcie_lanes or 16,
        p2p=bool(topology.p2p),
        nvlink=nvlink,
    )
    return _completed(gpu, gpu.name, "measured by `gpu-emulator calibrate`")
