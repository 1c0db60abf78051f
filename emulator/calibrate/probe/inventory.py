"""Asks what the machine has and whether it is idle, without putting anything on a GPU."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import torch

from emulator import __version__
from emulator.calibrate.findings import Findings, clean_lines
from emulator.calibrate.importers.nvidia_tools import read_topology
from emulator.calibrate.probe.readings import Inventory, Note
from emulator.common.errors import InputError
from emulator.common.text import strip_ansi

_GPU_ROW = re.compile(r"(\d{1,4}), GPU-([\w-]+), ([^,]*), ([^,]*)", re.ASCII)
_LOOKS, _LOOK_SECONDS = 3, 0.4


def nvidia_smi(*arguments: str) -> str:
    """Empty where there is no such tool, or it fails: all that it tells is optional."""
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return strip_ansi(done.stdout.decode(errors="replace"))


def _rows(uuids: list[str]) -> list[tuple[str, ...]]:
    """nvidia-smi's index, UUID, utilization and driver for each visible GPU; none if they cannot be matched."""
    text = nvidia_smi(
        "--query-gpu=index,uuid,utilization.gpu,driver_version", "--format=csv,noheader,nounits"
    )
    rows = {match[2]: match.groups() for line in text.splitlines() if (match := _GPU_ROW.fullmatch(line))}
    if all(each in rows for each in uuids):
        return [rows[each] for each in uuids]
    # Older releases of torch give no UUID, and nvidia-smi ignores CUDA_VISIBLE_DEVICES.
    return list(rows.values()) if len(rows) == len(uuids) and "CUDA_VISIBLE_DEVICES" not in os.environ else []


def _utilization(uuids: list[str], rows: list[tuple[str, ...]]) -> tuple[float, ...]:
    """The middle of a few looks, so that a desktop's redraw or a job that just ended does not count."""
    looks = [rows]
    for _ in range(_LOOKS - 1 if rows else 0):
        time.sleep(_LOOK_SECONDS)
        looks.append(_rows(uuids) or rows)
    shares = [
        [int(row[2]) / 100 if re.fullmatch("[0-9]{1,3}", row[2]) else 0.0 for row in look] for look in looks
    ]
    return tuple(sorted(each)[_LOOKS // 2] for each in zip(*shares, strict=True))


def _paths(indices: list[int]) -> tuple[str, ...]:
    findings = Findings()
    with suppress(InputError, IndexError):
        read_topology(clean_lines(nvidia_smi("topo", "-m")), "nvidia-smi", findings)
        return tuple(" ".join(findings.paths[row].split()[each] for each in indices) for row in indices)
    return ()


def _versions() -> dict[str, str]:
    versions = {"gpu-emulator": __version__, "python": platform.python_version(), "torch": torch.__version__}
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            versions["cpu"] = model[1]
    return {name: str(value) for name, value in versions.items()}


def take_inventory() -> Inventory | Note:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    versions = _versions()
    if not torch.cuda.is_available():
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and "GPU 0:" in nvidia_smi("-L"):
            return Note(
                f"nvidia-smi lists GPUs, but torch {torch.__version__} cannot use them. Check "
                "CUDA_VISIBLE_DEVICES, and that this torch was built for a CUDA that the driver supports. "
                'To measure the CPU instead, set CUDA_VISIBLE_DEVICES="".',
                failed=True,
            )
        return Inventory((), cores, versions | {"threads": str(torch.get_num_threads())})
    gpus = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
    uuids = [str(getattr(each, "uuid", "")).removeprefix("GPU-") for each in gpus]
    rows = _rows(uuids)
    versions["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
    with suppress(AttributeError):  # a build without NCCL
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    versions |= {"driver": rows[0][3]} if rows else {}
    versions |= {name: value for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")}
    return Inventory(
        tuple(each.name for each in gpus),
        cores,
        versions,
        _paths([int(row[0]) for row in rows]),
        tuple(torch.cuda.can_device_access_peer(each, each + 1) for each in range(len(gpus) - 1)),
        _utilization(uuids, rows),
    )
