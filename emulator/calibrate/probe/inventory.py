"""Asks what the machine has, whether it is idle, and whether torch can use it."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from emulator import __version__
from emulator.calibrate.findings import Findings
from emulator.calibrate.importers.lines import Lines
from emulator.calibrate.importers.topo import read_topology
from emulator.calibrate.probe.devices import Devices, has_nccl
from emulator.calibrate.probe.readings import Inventory, Note, failure
from emulator.common.errors import InputError
from emulator.common.text import plain_lines
from emulator.hardware.calibration import Card
from emulator.hardware.names import Generation

_GPU_ROW = re.compile(r"(\d{1,4}), GPU-([\w-]+), ([^,]*), ([^,]*)", re.ASCII)
_SLOT_ROW = re.compile(r"^(\d{1,4}), (\d), (\d{1,2})\s*$", re.ASCII | re.MULTILINE)
_LOOKS, _LOOK_SECONDS = 3, 0.4
# The lowest compute capability of each generation. ROCm reports gfx942 as 9.4.
_CUDA: dict[Generation, tuple[int, int]] = {
    "blackwell": (10, 0),
    "hopper": (9, 0),
    "ada": (8, 9),
    "ampere": (8, 0),
}
_CUDA |= {"turing": (7, 5), "volta": (7, 0), "pascal": (6, 0), "maxwell": (5, 0), "kepler": (0, 0)}
_ROCM: dict[tuple[int, int], Generation] = {(9, 4): "cdna3", (9, 5): "cdna4"}


def nvidia_smi(*arguments: str) -> str:
    """Empty where there is no such tool, or it fails: all that it tells is optional."""
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return plain_lines(done.stdout.decode(errors="replace"))


def _rows(uuids: list[str]) -> list[tuple[str, ...]]:
    """nvidia-smi's index, UUID, utilization and driver for each visible GPU; none if they cannot be matched."""
    text = nvidia_smi(
        "--query-gpu=index,uuid,utilization.gpu,driver_version", "--format=csv,noheader,nounits"
    )
    rows = {match[2]: match.groups() for line in text.splitlines() if (match := _GPU_ROW.fullmatch(line))}
    if all(uuid in rows for uuid in uuids):
        return [rows[uuid] for uuid in uuids]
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
    return tuple(sorted(column)[_LOOKS // 2] for column in zip(*shares, strict=True))


def _paths(indices: list[int]) -> tuple[str, ...]:
    findings = Findings()
    with suppress(InputError, IndexError):
        read_topology(Lines(nvidia_smi("topo", "-m"), "nvidia-smi"), findings)
        return tuple(" ".join(findings.paths[row].split()[index] for index in indices) for row in indices)
    return ()


def _slots(indices: list[int]) -> tuple[tuple[int, int], ...]:
    """The highest generation that GPU and host share, since an idle link drops to a lower one."""
    text = nvidia_smi("--query-gpu=index,pcie.link.gen.max,pcie.link.width.current", "--format=csv,noheader")
    slots = {
        int(index): (int(generation), int(lanes)) for index, generation, lanes in _SLOT_ROW.findall(text)
    }
    return tuple(slots[index] for index in indices) if slots.keys() >= set(indices) else ()


def _card(properties: Any) -> Card:
    capability = properties.major, properties.minor
    generation = next(name for name, lowest in _CUDA.items() if capability >= lowest)
    if torch.version.hip:
        generation = _ROCM.get(capability, "cdna2")
    return Card(generation, properties.total_memory, getattr(properties, "L2_cache_size", 0) or None)


def usable_cores(root: Path = Path("/")) -> int:
    """A container sees all of the host's cores, but gets only its cgroups' quota of them."""
    cores: list[float] = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    groups = [Path()]
    with suppress(OSError):
        for own in re.findall(r"^\d+:(?:|.*\bcpu\b.*):/(.*)$", (root / "proc/self/cgroup").read_text(), re.M):
            groups += [Path(own), *Path(own).parents]
    for group in groups:
        for mount, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with suppress(OSError, ValueError, ZeroDivisionError):  # no limit reads `max` or -1
                texts = ((root / "sys/fs/cgroup" / mount / group / name).read_text() for name in names)
                quota, period = map(int, " ".join(texts).split())
                cores += [quota / period] if quota > 0 else []
    return max(int(min(cores)), 1)


def first_kernel(devices: Devices) -> Note | None:
    """torch.cuda.is_available() is also true of a card for which the build holds no kernels."""
    for index, device in enumerate(devices.ids):
        try:
            devices.floats(4, index).add_(1).item()
        except RuntimeError as error:
            text = failure(f"GPU {device} cannot run a kernel", error).text
            if "no kernel image" in str(error) or "invalid device function" in str(error):
                gpu = torch.cuda.get_device_properties(device)
                text = (
                    f"torch {torch.__version__} holds no kernels for the {gpu.name} (sm_{gpu.major}{gpu.minor}), "
                    f"only for {', '.join(torch.cuda.get_arch_list())}. Install a build for this card, "
                    "or leave it out with CUDA_VISIBLE_DEVICES."
                )
            return Note(text, failed=True, final=True)
    return None


def _versions() -> dict[str, str]:
    versions = {"gpu-emulator": __version__, "python": platform.python_version(), "torch": torch.__version__}
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            versions["cpu"] = model[1]
    return {name: str(value) for name, value in versions.items()}


def take_inventory() -> Inventory | Note:
    """Puts nothing on a GPU, since another job may be using it."""
    cores, versions = usable_cores(), _versions()
    if not torch.cuda.is_available():
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and "GPU 0:" in nvidia_smi("-L"):
            return Note(
                f"nvidia-smi lists GPUs, but torch {torch.__version__} cannot use them. Check "
                "CUDA_VISIBLE_DEVICES, and that this torch was built for a CUDA that the driver supports. "
                'To measure the CPU instead, set CUDA_VISIBLE_DEVICES="".',
                failed=True,
            )
        return Inventory((), cores, versions | {"threads": str(torch.get_num_threads())})
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    uuids = [str(getattr(gpu, "uuid", "")).removeprefix("GPU-") for gpu in gpus]
    rows = _rows(uuids)
    versions["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
    versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl() else "none"
    versions |= {"driver": rows[0][3]} if rows else {}
    versions |= {name: value for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")}
    ids, indices = range(len(gpus)), [int(row[0]) for row in rows]
    return Inventory(
        tuple(gpu.name for gpu in gpus),
        cores,
        versions,
        _paths(indices),
        tuple(tuple(i == j or torch.cuda.can_device_access_peer(i, j) for j in ids) for i in ids),
        _utilization(uuids, rows),
        _slots(indices),
        _card(gpus[0]),
    )
