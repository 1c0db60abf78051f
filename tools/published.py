"""The published runs that the project carries in calibration/runs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import TypeVar

from emulator.common.errors import InputError
from emulator.common.files import data_folder
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.scenario.file import Row, read_scenarios
from emulator.studies.memory_validation import MemoryRun, memory_runs
from emulator.studies.runs import MeasuredRun, baseline_run, measured_runs

_Run = TypeVar("_Run")
_BUILT_ON = {"llava": "llama", "modernbert": "bert", "deeplabv": "resnet", "resnext": "resnet", "r": "resnet"}
_BUILT_ON |= {
    "roberta": "bert",
    "lraspp": "mobilenet",
    "smollm": "llama",
    "mistral": "llama",
    "olmoe": "olmo",
}


def _read(name: str, runs_of: Callable[[list[Row], str], tuple[list[_Run], list[InputError]]]) -> list[_Run]:
    path = str(data_folder("calibration") / "runs" / f"{name}.csv")
    runs, errors = runs_of(read_scenarios(path), path)
    if errors:
        raise errors[0]
    return runs


@cache
def published(name: str) -> tuple[MeasuredRun, ...]:
    """`dp`, `ddp`, `sharded`, `off-nominal`, `single-gpu`, `pretrain`, `finetune` or `frontier`."""
    return tuple(_read(name, measured_runs))


def published_memory(name: str) -> list[MemoryRun]:
    """Of `pretrain`, `finetune`, `frontier`, `pretrain-memory` or `finetune-oom`."""
    return _read(name, memory_runs)


@cache
def one_gpu_runs() -> tuple[MeasuredRun, ...]:
    """single-gpu.csv, and each distinct baseline of the other runs that presets may be fitted to.

    Baselines of code that no trace describes would bend the roofline, and stay out: Transformer-XL, and 16-bit
    BERT and GPT-2 from before FlashAttention.
    """
    described = [
        run
        for run in published("dp") + published("ddp")
        if run.scenario.model != "transformer"
        and not (run.scenario.precision == "fp16" and architecture(run) in ("bert", "gpt"))
    ]
    return published("single-gpu") + tuple(dict.fromkeys(filter(None, map(baseline_run, described))))


def as_described(run: MeasuredRun) -> MeasuredRun:
    """For the fit, a generic CNN on CIFAR is the CIFAR ResNet, as the note of the one such run says.

    The family has several times its modules, which would teach that each costs DataParallel less than it does.
    """
    if (run.scenario.model, run.scenario.input) != ("cnn", "3x32x32"):
        return run
    return replace(run, scenario=run.scenario.but(model="resnet18-cifar"))


def architecture(run: MeasuredRun) -> str:
    """`vgg` for vgg16_bn. ResNeXt and Wide ResNet count as ResNets."""
    name = (run.scenario.model or "").replace("wide_", "").replace("resnext", "resnet")
    return re.split(r"[^a-z]", name)[0]


def family_of(run: str) -> str:
    """`llama` for `fsdp8-llama8b.0`. A run of calibration/gpu/ is named by its `source`, perhaps after its machine."""
    name = re.sub(r"^(\S+ )?((fsdp|ddp|dp)\d+-)?", "", run)
    family = re.split(r"[^a-z]", name)[0]
    return _BUILT_ON.get(family, family)


def chip_of(gpu: Gpu) -> str:
    """The GPU whatever its board and memory size: every A100 is `a100`."""
    return re.sub(r"-(pcie|sxm\d?|dgxs|\d+gb)", "", gpu.name)


def chip(run: MeasuredRun) -> str:
    return chip_of(find_gpu(run.scenario.gpu or ""))


def cluster_of(machine: str) -> str:
    """Machines that are probably one cluster, or share their code, are left out together."""
    if machine in ("ibm-a100-sxm", "fms-a100"):
        return "ibm-fms"
    prefix = machine.partition("-")[0]
    return prefix if prefix in ("nv", "vtrain", "answerai", "torchtune") else machine


def weak_scaling(runs: Iterable[MeasuredRun]) -> list[tuple[MeasuredRun, MeasuredRun]]:
    """The two ends of each series that differs only in its replicas, if they grow at least fourfold."""
    series = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.scenario.gpus or 1):
        series[run.machine, run.scenario.but(gpus=None, nodes=None, network=None)].append(run)
    ends = ((own[0], own[-1]) for own in series.values())
    return [(few, many) for few, many in ends if (many.scenario.gpus or 1) >= 4 * (few.scenario.gpus or 1)]
