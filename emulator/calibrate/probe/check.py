"""The self-check's training runs: a small residual network that no probe was taken on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import nn

from emulator.calibrate.probe.devices import Devices
from emulator.calibrate.probe.readings import CAPTURED_TRACE, RECORDED_TRACE, Effort, Report, Trained
from emulator.calibrate.probe.timing import Probe
from emulator.capture.meta.capture import capture
from emulator.capture.record.recorder import record
from emulator.trace.file import write_trace

_WARM_UP = 5  # DDP rebuilds its buckets in the second step
_CLASSES = 100


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_unit(width, width, 1), *_unit(width, width, 1)[:-1])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(images + self.body(images))


def _unit(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]


def _shape(devices: Devices) -> tuple[int, int, int]:
    """Width, batch per device and pixels a side: tens of milliseconds a step on either kind of device."""
    return (64, 64, 112) if devices.place().type == "cuda" else (16, 16, 32)


def _network(devices: Devices) -> nn.Module:
    torch.manual_seed(0)
    layers, inputs = [], 3
    for stage in range(4):
        width = _shape(devices)[0] * 2**stage
        layers += [*_unit(inputs, width, 2), _Block(width)]
        inputs = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, _CLASSES)
    return nn.Sequential(*layers, *head).to(devices.place())


def _loop(model: nn.Module, devices: Devices) -> tuple[Callable[[], None], torch.optim.Optimizer]:
    """One step, written as `predict` assumes by default."""
    _, batch, side = _shape(devices)
    batch *= len(devices.ids)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(_CLASSES, (batch,))
    optimizer, place = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), devices.place()

    def step() -> None:
        optimizer.zero_grad()
        inputs, targets = images.to(place), labels.to(place)
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        loss.item()

    return step, optimizer


def _step_seconds(model: nn.Module, devices: Devices, effort: Effort) -> float:
    step, _ = _loop(model, devices)
    return median([devices.host_seconds(step, 1) for _ in range(_WARM_UP + effort.steps)][_WARM_UP:])


def train_ranks(devices: Devices, effort: Effort) -> float:
    """This rank's step under DDP."""
    ids = devices.ids if devices.place().type == "cuda" else None
    return _step_seconds(nn.parallel.DistributedDataParallel(_network(devices), ids), devices, effort)


def check_probes(devices: Devices, effort: Effort, folder: str, report: Report) -> list[Probe]:
    first = devices.only(devices.ids[:1])

    def train(on: Devices) -> None:
        model = nn.DataParallel(_network(on), on.ids) if len(on.ids) > 1 else _network(on)
        report(Trained("dp", (len(on.ids),), _step_seconds(model, on, effort)))

    def record_it() -> None:
        model = _network(first)
        step, optimizer = _loop(model, first)
        with record(model, optimizer, steps=effort.steps, warmup=_WARM_UP) as recorder:
            for _ in range(10 * (_WARM_UP + effort.steps)):
                if not recorder.done:
                    step()
        recorder.save(Path(folder, RECORDED_TRACE))

    def capture_it() -> None:
        _, batch, side = _shape(first)
        trace = capture(_network(first).cpu(), input=f"3x{side}x{side}", batch=batch)
        write_trace(trace, Path(folder, CAPTURED_TRACE))

    several = [("DataParallel's self-check", partial(train, devices))] if len(devices.ids) > 1 else []
    # Recording comes after every timing: launches stay slower once the profiler has been attached.
    return [
        ("the self-check's shapes", capture_it),
        *several,
        ("the self-check on one device", partial(train, first)),
        ("the self-check's trace", record_it),
    ]
