"""Estimates each primitive's device time from its FLOPs, bytes and shape, and its host time from its kind."""

from __future__ import annotations

import numpy as np

from emulator.costs import cudnn, products
from emulator.costs.constants import Group
from emulator.costs.kernels import KERNEL, Floats, Kernels, by_kernel
from emulator.costs.rates import arithmetic_rate, memory_seconds, tensor_core_flops
from emulator.costs.rates import stream_rate as stream_rate
from emulator.costs.table import Table
from emulator.hardware.gpus import Gpu


def _streaming_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> Floats:
    shares = {name: c[f"{name}_bandwidth_share"] for name in ("batch_norm", "pooling", "copy", "reduction")}
    shares |= dict.fromkeys(("normalization", "softmax"), c["normalization_bandwidth_share"])
    share = by_kernel(shares, 1.0)[k.kernel]
    share[(k.kernel == KERNEL["batch_norm"]) & k.channels_last] = c[
        "channels_last_batch_norm_bandwidth_share"
    ]
    arithmetic = k.flops / arithmetic_rate(gpu, "matmul", max(width, 4), False, c)
    return np.maximum(arithmetic, memory_seconds(k.moved, gpu, c) / share)


_MODELS = (
    _streaming_seconds,
    cudnn.depthwise_seconds,
    products.matmul_seconds,
    products.attention_seconds,
    cudnn.convolution_seconds,
    cudnn.recurrent_seconds,
)
_FIRST_ON_TENSOR_CORES = 2
_MODEL_OF = by_kernel(
    {
        "depthwise": 1,
        "matmul": 2,
        "attention": 3,
        "convolution": 4,
        "pointwise": 4,
        "grouped": 4,
        "recurrent": 5,
    },
    0,
).astype(np.intp)
_WIDTHS = 16


def estimate(kernels: Kernels, gpu: Gpu, tf32: bool, c: Group) -> tuple[Floats, Floats]:
    """The seconds of each kernel, and of the transposes that come before it."""
    seconds, transposes = np.zeros((2, len(kernels.kernel)))
    groups = _MODEL_OF[kernels.kernel] * _WIDTHS + kernels.width
    for group in np.flatnonzero(np.bincount(groups)).tolist():
        model, width = divmod(group, _WIDTHS)
        rows = np.flatnonzero(groups == group)
        alike = kernels.select(rows)
        own = _MODELS[model](alike, gpu, width, tf32, c)
        if model >= _FIRST_ON_TENSOR_CORES and tensor_core_flops(gpu, width, tf32):
            before = cudnn.transpose_seconds(alike, gpu, width, c)
            if width == 4:  # allow_tf32 only adds kernels for the library to choose from
                plain = _MODELS[model](alike, gpu, width, False, c)
                faster = own + before < plain
                own, before = np.where(faster, own, plain), before * faster
            transposes[rows] = before
        seconds[rows] = own
    return seconds + kernels.launches * c["kernel_seconds"], transposes


def device_seconds(
    table: Table, batch_ratio: float, input_ratio: float, gpu: Gpu, tf32: bool, c: Group
) -> Floats:
    """Measured times where the table has them, else the roofline; either way with what-ifs' time scales."""
    own, transposes = estimate(table.kernels(batch_ratio, input_ratio), gpu, tf32, c)
    own[table.transposes] = transposes[table.transposes + 1]
    seconds: Floats = np.where(np.isnan(table.device_seconds), own, table.device_seconds)
    return seconds * table.time_scale
