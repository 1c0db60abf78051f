"""Estimates each primitive's device time from its routine, FLOPs, bytes and shape."""

from __future__ import annotations

import numpy as np

from emulator.costs import cudnn
from emulator.costs.attention import attention_seconds
from emulator.costs.constants import Group
from emulator.costs.kernels import ROUTINES, STREAMING, Floats, Kernels
from emulator.costs.products import matmul_seconds, recurrent_seconds
from emulator.costs.rates import (
    has_fp4,
    has_halved_tensor_cores,
    launch_seconds,
    tensor_core_flops,
    tensor_family,
)
from emulator.costs.software import Software
from emulator.costs.streaming import batch_norm_seconds, streaming_seconds
from emulator.costs.table import ARITHMETIC, Table
from emulator.hardware.gpus import Gpu

_FORMULAS = ("streaming", "batch_norm", "convolution", "depthwise", "matmul", "attention", "recurrent")
_FORMULA_OF = np.array(
    [
        0 if routine in STREAMING else next(index for index, name in enumerate(_FORMULAS) if name in routine)
        for routine in ROUTINES
    ]
)
_BY_WIDTH = {
    "depthwise": cudnn.depthwise_seconds,
    "matmul": matmul_seconds,
    "attention": attention_seconds,
    "recurrent": recurrent_seconds,
}
_WIDTHS = 16


def allows_tf32(precision: str | None, in_cudnn: bool) -> bool:
    """PyTorch's default allows TF32 in cuDNN, and not in matmuls. Autocast leaves both switches as they are."""
    return precision == "tf32" or (in_cudnn and precision != "fp32")


def estimate(
    kernels: Kernels, gpu: Gpu, precision: str | None, software: Software, c: Group
) -> tuple[Floats, Floats]:
    """The seconds of each kernel, and of the transposes that come before it."""
    seconds, transposes = np.zeros((2, len(kernels.routine)))
    formulas = _FORMULA_OF[kernels.routine]
    groups = formulas * _WIDTHS + kernels.width * (formulas > 1)
    for group in np.flatnonzero(np.bincount(groups)).tolist():
        formula, width = _FORMULAS[group // _WIDTHS], group % _WIDTHS
        rows = np.flatnonzero(groups == group)
        alike, tf32 = kernels.select(rows), allows_tf32(precision, formula != "matmul")
        if formula == "convolution":
            seconds[rows], transposes[rows] = cudnn.convolution_seconds(alike, gpu, width, tf32, c)
        elif formula in _BY_WIDTH:
            seconds[rows] = _BY_WIDTH[formula](alike, gpu, width, tf32, software, c)
        else:
            seconds[rows] = (batch_norm_seconds if formula == "batch_norm" else streaming_seconds)(
                alike, gpu, c
            )
    return seconds * (kernels.launches > 0) + kernels.launches * launch_seconds(gpu, c), transposes


def tensor_core_seconds(kernels: Kernels, gpu: Gpu, precision: str | None) -> Floats:
    """How long each kernel keeps the tensor cores busy, if that can bring this GPU to its power limit."""
    formulas = _FORMULA_OF[kernels.routine]
    if has_halved_tensor_cores(gpu):
        return np.zeros(len(formulas))
    peaks = [
        [
            (name in ARITHMETIC and tensor_core_flops(gpu, width, allows_tf32(precision, name != "matmul")))
            or np.inf
            for width in range(9)
        ]
        for name in _FORMULAS
    ]
    busy: Floats = kernels.flops / np.array(peaks)[formulas, kernels.width]
    return busy


def throttled(seconds: Floats, busy: Floats, load: Floats | float, c: Group) -> Floats:
    """The clock falls as the tensor cores' `load`, their busy share of the time, takes the GPU to its power limit."""
    return seconds + busy * load * c["power_slowdown"]


def _as_timed(kernels: Kernels, gpu: Gpu, precision: str | None, software: Software, c: Group) -> Kernels:
    """Only PyTorch's own fp8 matmuls were timed. Faster narrow ones count as fewer FLOPs of those."""
    speed = (
        c["engine_fp8_speed"] if software.framework_spec.layers.transformer_engine and gpu.fp8_flops else 1.0
    )
    speed *= c["fp4_speed"] if precision == "nvfp4" and has_fp4(gpu) else 1.0
    return kernels._replace(flops=kernels.flops / np.where(kernels.width == 1, speed, 1))


def running_seconds(
    kernels: Kernels, repeats: Floats, gpu: Gpu, precision: str | None, software: Software, c: Group
) -> tuple[Floats, Floats]:
    """As `estimate`, for kernels that run over and over, each so many times in a round."""
    kernels = _as_timed(kernels, gpu, precision, software, c)
    own, transposes = estimate(kernels, gpu, precision, software, c)
    busy = tensor_core_seconds(kernels, gpu, precision)
    return throttled(own, busy, busy @ repeats / ((own + transposes) @ repeats or 1.0), c), transposes


def device_seconds(
    table: Table,
    batch_ratio: float,
    input_ratio: float,
    gpu: Gpu,
    software: Software,
    c: Group,
    repeats: Floats | None = None,
) -> Floats:
    """Measured times where the table has them, else the roofline; either way with what-ifs' time scales."""
    kernels = table.kernels(batch_ratio, input_ratio)
    repeats = table.repeats if repeats is None else repeats
    own, transposes = running_seconds(kernels, repeats, gpu, table.precision, software, c)
    if tensor_family(gpu) == "blackwell":  # its kernels were only timed in short bursts
        busy = tensor_core_seconds(
            _as_timed(kernels, gpu, table.precision, software, c), gpu, table.precision
        )
        own += busy * c["blackwell_step_slowdown"]
    own[table.transposes] = transposes[table.transposes + 1]
    seconds: Floats = np.where(np.isnan(table.device_seconds), own, table.device_seconds)
    return seconds * table.time_scale
