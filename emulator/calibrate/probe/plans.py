"""Times what a new thread pays to plan a convolution. DataParallel starts new ones in every step."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import torch

from emulator.calibrate.probe.devices import Devices
from emulator.calibrate.probe.readings import Effort, Figure, Report
from emulator.calibrate.probe.timing import Probe

# Input channels, output channels, kernel, stride and pixels a side, as in a residual network.
_SHAPES = [
    (3, 64, 7, 2, 56),
    (64, 64, 3, 1, 28),
    (64, 128, 3, 2, 28),
    (64, 128, 1, 2, 28),
    (128, 128, 3, 1, 14),
]
_SHAPES += [(128, 256, 3, 2, 14), (256, 64, 1, 1, 7), (256, 256, 3, 1, 7), (256, 512, 1, 1, 7)]


def _plans(devices: Devices, effort: Effort, report: Report) -> None:
    zeros, batch = partial(torch.zeros, device=devices.place()), 32 if devices.place().type == "cuda" else 1
    first, *others = (
        partial(
            torch.conv2d,
            zeros(batch, ins, side, side),
            zeros(outs, ins, kernel, kernel),
            None,
            stride,
            kernel // 2,
        )
        for ins, outs, kernel, stride, side in _SHAPES
    )

    def extra_seconds() -> float:
        first()  # takes the thread's cuDNN handle, which is no part of a plan
        new, known = (devices.host_seconds(lambda: [call() for call in others], 1) for _ in range(2))
        return (new - known) / len(others)

    times = []
    for _ in range(2 + effort.rounds[1]):
        with ThreadPoolExecutor(1) as new_thread:
            times.append(new_thread.submit(extra_seconds).result())
    # The first threads also load the kernels, which a process does once.
    report(Figure("plan_seconds", max(median(times[2:]), 0.0)))


def plan_probes(devices: Devices, effort: Effort, report: Report) -> list[Probe]:
    """Before 2.1 threads shared their plans (Conv_v8.cpp), so such a torch cannot show what later ones pay."""
    probe = partial(_plans, devices.only(devices.ids[:1]), effort, report)
    return [("a new thread's convolution plans", probe)] if torch.__version__ >= "2.1" else []
