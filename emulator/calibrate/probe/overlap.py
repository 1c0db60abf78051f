"""Times how much of its rate compute loses while allreduces run."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import nn

from emulator.calibrate.probe.devices import Call, Devices
from emulator.calibrate.probe.readings import Effort
from emulator.calibrate.probe.timing import Slowest, take_sample

_COMPUTE_SECONDS = 0.02
_MOST_IN_FLIGHT = 300
_MOST_SLOWDOWN = 0.9


def mixed_layer(devices: Devices) -> Call:
    """Bound by arithmetic in part and by memory in part, as backward is."""
    channels, batch = (128, 64) if devices.place().type == "cuda" else (32, 4)
    layer = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU())
    images = torch.randn(batch, channels, 56, 56, device=devices.place())
    return partial(layer.to(devices.place()).requires_grad_(False), images)


def overlap_slowdown(
    devices: Devices,
    effort: Effort,
    layer: Call,
    allreduce: Callable[..., Any],
    line_up: Call,
    slowest: Slowest,
) -> float:
    """From a layer's time alone, and beside more allreduces of a bucket than it lasts."""
    sending, computing = (
        take_sample(partial(devices.queued_seconds, call, before=line_up), effort, 1, slowest).seconds
        for call in (allreduce, layer)
    )
    lasting = min(_COMPUTE_SECONDS, _MOST_IN_FLIGHT * sending / 3)
    calls = min(math.ceil(lasting / computing), 100)
    in_flight = min(math.ceil(3 * calls * computing / sending), _MOST_IN_FLIGHT)
    works: list[Any] = []

    def send() -> None:
        line_up()
        works.extend(allreduce(async_op=True) for _ in range(in_flight))

    def finish() -> None:
        while works:
            works.pop().wait()

    # The streams are held for all these launches. A fast link would else be done before the layer starts.
    (launching,) = slowest([devices.host_seconds(send, 1) + calls * devices.host_seconds(layer, calls)])
    finish()
    times = []
    for _ in range(effort.rounds[0] + 2):
        times += [devices.queued_seconds(layer, calls, before, launching) for before in (line_up, send)]
        finish()
    times = slowest(times)
    kept = median(alone / beside for alone, beside in zip(times[::2], times[1::2], strict=True))
    return min(max(1 - kept, 0.0), _MOST_SLOWDOWN)
