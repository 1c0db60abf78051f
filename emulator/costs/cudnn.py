"""The device time of cuDNN's convolutions and recurrent layers. Their constants come from training runs."""

from __future__ import annotations

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import KERNEL, Floats, Kernels
from emulator.costs.rates import arithmetic_rate, memory_seconds, tensor_core_flops
from emulator.hardware.gpus import Gpu


def _tiled_seconds(k: Kernels, arithmetic: Floats, gpu: Gpu, c: Group) -> Floats:
    # Few tiles leave multiprocessors idle, and a short kernel is over before it has filled them all.
    arithmetic = arithmetic * (1 + c["cudnn_fill_elements"] / k.spread)
    arithmetic += np.sqrt(arithmetic * c["cudnn_ramp_seconds"])
    seconds: Floats = np.hypot(arithmetic, memory_seconds(k.moved, gpu, c) / c["cudnn_bandwidth_share"])
    return seconds + c["cudnn_call_seconds"] * (k.launches > 0)


def convolution_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> Floats:
    """A large, wide convolution is a matmul, and runs at that rate. Transposes are not included."""
    if tensor_core_flops(gpu, width, tf32):
        flops, grouped = k.flops * (1 + c["tensor_tile_channels"] / k.side), c["tensor_grouped_share"]
    else:
        flops, grouped = k.flops * (1 + c["tile_channels"] / k.side), c["grouped_share"]
        # Winograd and FFT algorithms need stride 1. cuDNN has none in fp64, and oneDNN does not choose them.
        if width < 8 and not gpu.is_cpu:
            flops[(k.kernel == KERNEL["convolution"]) & ~k.strided] *= 1 - c["winograd_saving"]
    flops[k.kernel == KERNEL["grouped"]] /= grouped
    return _tiled_seconds(k, flops / arithmetic_rate(gpu, "convolution", width, tf32, c), gpu, c)


def depthwise_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> Floats:
    """Never on tensor cores."""
    rate = arithmetic_rate(gpu, "convolution", max(width, 4), False, c) * c["depthwise_share"]
    # ConvParams::use_cudnn_depthwise: PyTorch's own, slower kernel serves only contiguous 32- and 64-bit tensors.
    in_cudnn = k.channels_last | (width == 2 and bool(gpu.half_flops))
    share = np.where(in_cudnn, c["cudnn_depthwise_bandwidth_share"], c["depthwise_bandwidth_share"])
    seconds: Floats = np.hypot(k.flops / rate, memory_seconds(k.moved, gpu, c) / share)
    return seconds


def recurrent_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> Floats:
    return _tiled_seconds(k, k.flops / arithmetic_rate(gpu, "matmul", width, tf32, c), gpu, c)


def transpose_seconds(k: Kernels, gpu: Gpu, width: int, c: Group) -> Floats:
    share = c["tf32_transposed_share" if width == 4 else "transposed_share"]
    return share * memory_seconds(k.transposed, gpu, c) + c["kernel_seconds"] * (k.transposed > 0)
