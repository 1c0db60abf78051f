"""The kernels that a calibration times, and the GPU on which the roofline gives those times."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from statistics import geometric_mean

from emulator.common.units import MIB
from emulator.costs import single
from emulator.costs.constants import Group
from emulator.costs.kernels import Kernels
from emulator.costs.rates import MeasuredGpu, measured_speed, number_format
from emulator.costs.roofline import estimate
from emulator.hardware.calibration import Precision
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import DTYPE_BYTES

# A stored calibration holds rates without their shapes, so a change to any of these would misread old files.
SIZES = {"matmul": (512, 1024, 2048, 4096, 8192), "convolution": (1, 4, 16, 64, 256)}
"""A square's side, or a batch. The probe reports the first that fills the device, or else the last."""
FILLS_THE_DEVICE_SECONDS = 0.02
CHANNELS, IMAGE_SIDE = 256, 28
STREAMED_BYTES = 256 * MIB
"""Read once and written once: beyond any cache."""

_ROUNDS = 8
"""Launches and memory take part of a kernel's time, so a rate has to be corrected several times."""


def _seconds(kernel: Kernels, gpu: Gpu, tf32: bool, c: Group) -> float:
    return float(estimate(kernel, gpu, tf32, c)[0][0])


def _probed_kernel(kind: str, width: int, rate: float) -> Kernels:
    """The one at which a probe that reported `rate` had stopped."""
    kernels = [
        single.matmul(n, n, n, width)
        if kind == "matmul"
        else single.convolution(n, CHANNELS, IMAGE_SIDE, width)
        for n in SIZES[kind]
    ]
    return next((each for each in kernels if each.flops[0] / rate >= FILLS_THE_DEVICE_SECONDS), kernels[-1])


def with_memory_rate(gpu: Gpu, rate: float, c: Group) -> Gpu:
    kernel = single.elementwise(2.0 * STREAMED_BYTES)
    for _ in range(_ROUNDS):
        speed = _seconds(kernel, gpu, False, c) * rate / (2 * STREAMED_BYTES)
        gpu = replace(gpu, memory_bandwidth=gpu.memory_bandwidth * speed)
    return gpu


def _with_speed(gpu: Gpu, kind: str, form: str, speed: float) -> Gpu:
    others = gpu.speeds if isinstance(gpu, MeasuredGpu) else ()
    return MeasuredGpu(**{**vars(gpu), "speeds": (*others, (kind, form, speed))})


def with_probed_rates(gpu: Gpu, kind: str, rates: Mapping[Precision, float], c: Group) -> Gpu:
    """fp32 comes before TF32, which may fall back on it. Tensor cores run fp16 and bf16 alike."""
    halves = [rates[name] for name in ("fp16", "bf16") if name in rates and (name == "fp16" or gpu.bf16)]
    measured = {name: rates.get(name) for name in ("fp64", "fp32", "tf32")}
    for form, rate in {**measured, "half": geometric_mean(halves) if halves else None}.items():
        width, tf32 = 2 if form == "half" else DTYPE_BYTES.get(form, 4), form == "tf32"
        if rate is None or number_format(gpu, width, tf32) != form:
            continue
        kernel, speed = _probed_kernel(kind, width, rate), measured_speed(gpu, kind, form)
        seconds = float(kernel.flops[0]) / rate
        if tf32:
            seconds = min(seconds, _seconds(kernel, gpu, False, c))
        for _ in range(_ROUNDS):
            speed *= _seconds(kernel, _with_speed(gpu, kind, form, speed), tf32, c) / seconds
        gpu = _with_speed(gpu, kind, form, speed)
    return gpu
