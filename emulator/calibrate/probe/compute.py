"""Times the host's Python and one device's arithmetic and memory, as scenario/calibrated.py reads them."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import comm, parallel_apply, replicate

from emulator.calibrate.probe.devices import Call, Devices
from emulator.calibrate.probe.readings import Effort, Figure, Note, Report
from emulator.calibrate.probe.timing import Probe, take_sample
from emulator.costs.constants import default_constants
from emulator.costs.probed import CHANNELS, FILLS_THE_DEVICE_SECONDS, IMAGE_SIDE, SIZES, STREAMED_BYTES
from emulator.hardware.calibration import RatedPrecision
from emulator.sim.gil import gil_stretch

_OPS = 200  # well within CUDA's launch queue, so that the host never waits
_REPLICAS = 2, 8
_SHARE_OF_AN_IDLE_CORE = 0.8
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp64": torch.float64}


class _Ops(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, small: torch.Tensor) -> None:
        for _ in range(self.count):
            torch.add(small, small)


def _in_threads(devices: Devices, threads: int, ops: int) -> Call:
    """A thread per replica, each on its own GPU where there are enough."""
    places = [index % len(devices.ids) for index in range(threads)]
    modules, inputs = [_Ops(ops) for _ in places], [(devices.floats(64, index),) for index in places]
    if devices.is_gpu:
        return partial(parallel_apply, modules, inputs, devices=[devices.ids[index] for index in places])

    def plain_threads() -> None:  # parallel_apply needs an accelerator
        started = [threading.Thread(target=m, args=i) for m, i in zip(modules, inputs, strict=True)]
        for thread in started:
            thread.start()
        for thread in started:
            thread.join()

    return plain_threads


def _host_seconds(devices: Devices, effort: Effort, *calls: Call) -> list[float]:
    """The calls take turns, so that a drift in the CPU's speed does not show in their differences."""
    rounds = [[devices.host_seconds(call, 1) for call in calls] for _ in range(2 + 2 * effort.rounds[1])]
    return [median(times[2:]) for times in zip(*rounds, strict=True)]


def handoff_seconds(threads: int, alone: float, contended: float) -> float:
    """The hand-off at which the simulator's GIL stretches one op from `alone` to `contended` seconds."""
    held = alone * min(1.0, default_constants().host["binding_launches"])
    low, high = 0.0, max(contended, 0.0)  # it is a difference, which noise can make negative
    for _ in range(40):
        middle = (low + high) / 2
        too_slow = alone * gil_stretch(threads, held, alone - held, middle) > contended
        low, high = (low, middle) if too_slow else (middle, high)
    return low


def _check_idle(effort: Effort, report: Report) -> None:
    """By our own share of a core: in a container, the load average is the whole host's."""
    start, running = time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < 2 * effort.sample_seconds:
        pass
    if (share := (time.process_time() - running) / elapsed) < _SHARE_OF_AN_IDLE_CORE:
        report(
            Note(
                f"The CPUs were busy (measuring got {share:.0%} of a core), so the host's costs are too high."
            )
        )


def _launches_and_threads(devices: Devices, effort: Effort, report: Report) -> None:
    threads = max(2, len(devices.ids))
    alone, idle, busy = _host_seconds(
        devices,
        effort,
        partial(_Ops(_OPS), devices.floats(64)),
        _in_threads(devices, threads, 0),
        _in_threads(devices, threads, _OPS),
    )
    report(Figure("launch_seconds", alone / _OPS))
    report(Figure("thread_seconds", idle / threads))
    report(Figure("gil_handoff_seconds", handoff_seconds(threads, alone / _OPS, (busy - idle) / _OPS)))


def _cloning(devices: Devices, effort: Effort, report: Report) -> None:
    """replicate's own Python. The broadcast is timed elsewhere, and without it this needs no second GPU."""

    def no_broadcast(tensors: Sequence[torch.Tensor], ids: Sequence[int]) -> list[list[torch.Tensor]]:
        return [[tensor.detach() for tensor in tensors]] * len(ids)

    def layer() -> list[nn.Module]:
        return [nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4)]

    # Six modules and twelve tensors to a block.
    model = nn.Sequential(*(nn.Sequential(*layer(), nn.ReLU(), *layer()) for _ in range(16)))
    with mock.patch.object(comm, "broadcast_coalesced", no_broadcast):
        few, many = _host_seconds(
            devices, effort, *(partial(replicate, model, range(count), detach=True) for count in _REPLICAS)
        )
    per_replica = (many - few) / (_REPLICAS[1] - _REPLICAS[0])
    report(Figure("clone_seconds", per_replica / len(list(model.modules()))))


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn
    before = products.allow_tf32, convolutions.allow_tf32
    products.allow_tf32 = convolutions.allow_tf32 = allowed
    try:
        yield
    finally:
        products.allow_tf32, convolutions.allow_tf32 = before


def _random(devices: Devices, precision: RatedPrecision, *shape: int) -> torch.Tensor:
    """Not zeros: they draw less power, so the clock would stay higher than in training."""
    return torch.randn(shape, dtype=_DTYPES.get(precision, torch.float32), device=devices.place())


def _matmul(devices: Devices, precision: RatedPrecision, side: int) -> tuple[Call, float]:
    left, right, product = (_random(devices, precision, side, side) for _ in range(3))
    return partial(torch.mm, left, right, out=product), 2.0 * side**3


def _convolution(devices: Devices, precision: RatedPrecision, batch: int) -> tuple[Call, float]:
    """In the layout that needs no reorder, since the roofline adds those itself."""
    plain = devices.is_gpu and precision == "fp32"
    layout = torch.contiguous_format if plain else torch.channels_last
    images = _random(devices, precision, batch, CHANNELS, IMAGE_SIDE, IMAGE_SIDE).contiguous(
        memory_format=layout
    )
    weight = _random(devices, precision, CHANNELS, CHANNELS, 3, 3).contiguous(memory_format=layout)
    return partial(torch.conv2d, images, weight, padding=1), 2.0 * images.numel() * CHANNELS * 9


_KERNELS = {"matmul": _matmul, "convolution": _convolution}


def _arithmetic(
    devices: Devices, effort: Effort, report: Report, kind: str, precision: RatedPrecision
) -> None:
    with allowing_tf32(precision == "tf32"):
        for size in SIZES[kind]:
            call, flops = _KERNELS[kind](devices, precision, size)
            seconds = take_sample(partial(devices.queued_seconds, call), effort).seconds
            if seconds >= min(FILLS_THE_DEVICE_SECONDS, effort.sample_seconds):
                break
    report(Figure(f"{kind}_flops", flops / seconds, precision))


def _memory(devices: Devices, effort: Effort, report: Report) -> None:
    source, target = devices.floats(STREAMED_BYTES), devices.floats(STREAMED_BYTES)
    timer = partial(devices.queued_seconds, partial(torch.add, source, 1.0, out=target))
    report(Figure("memory_bandwidth", 2 * STREAMED_BYTES / take_sample(timer, effort).seconds))


def compute_probes(devices: Devices, effort: Effort, report: Report) -> list[Probe]:
    first = devices.only(devices.ids[:1])
    return [
        ("the CPUs' load", partial(_check_idle, effort, report)),
        ("launches and threads", partial(_launches_and_threads, devices, effort, report)),
        ("replicate", partial(_cloning, first, effort, report)),
        ("memory throughput", partial(_memory, first, effort, report)),
        *(
            (f"{kind} in {precision}", partial(_arithmetic, first, effort, report, kind, precision))
            for precision in first.precisions()
            for kind in _KERNELS
            if (kind, precision) != ("convolution", "fp64")
        ),
    ]
