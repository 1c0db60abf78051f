"""The device time of convolutions."""

from __future__ import annotations

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import VECTOR_BYTES, Floats, Kernels, overlapped
from emulator.costs.rates import (
    arithmetic_rate,
    cycle_rate,
    era,
    launch_seconds,
    memory_seconds,
    multiprocessors,
    number_format,
    speed_of,
    tensor_core_flops,
)
from emulator.costs.software import Software
from emulator.hardware.gpus import Gpu

_IMAGE_CHANNELS = 4
_PACKED_GROUPS = (2, 4, 8, 16, 32)
_TILE_CHANNELS = 64
_TRANSPOSES = 3
_WIDEST_TILED_FILTER = 25


def _by_pass(k: Kernels, routine: str, name: str, c: Group) -> Floats:
    """The constant of the forward pass, of the input's gradient or of the weight's."""
    data, weight = k.are(f"{routine}_data"), k.are(f"{routine}_weight")
    return np.where(data, c[f"{name}_data"], np.where(weight, c[f"{name}_weight"], c[name]))


def _padding(channels: Floats, tile: int) -> Floats:
    ratio: Floats = np.ceil(channels / tile) * tile / channels
    return ratio


def _tiled_seconds(k: Kernels, flops: Floats, rate: float, cores: str, gpu: Gpu, c: Group) -> Floats:
    """A convolution is a matmul whose left factor is gathered from the image as the kernel goes."""
    data, weight = k.are("convolution_data"), k.are("convolution_weight")
    flops = flops * np.hypot(1, _by_pass(k, "convolution", f"{cores}_conv_tile", c) / k.side)
    flops *= np.hypot(1, _by_pass(k, "convolution", f"{cores}_conv_step", c) / k.depth)
    # A strided input's gradient multiplies zeros, and a strided gather skips part of each line that it loads.
    flops *= k.stride ** np.where(data, c[f"{cores}_stride_data_power"], c[f"{cores}_stride_power"])
    # The last wave leaves multiprocessors idle for the time of one tile. A weight's sum is split among them.
    summed = k.flops / (2 * k.spread)
    unsplit = summed / (1 + summed / np.where(weight, c["conv_weight_split_depth"], c["conv_split_depth"]))
    # Older kernels split less, and have larger tiles.
    flops += (
        2 * c[f"{cores}_conv_idle_elements"] * multiprocessors(gpu) * unsplit / speed_of(gpu, "last_wave", c)
    )
    arithmetic = flops / (rate * _by_pass(k, "convolution", f"{cores}_conv_share", c))
    memory = memory_seconds(k.moved, gpu, c) / c["conv_bandwidth_share"]
    return overlapped(arithmetic, memory, c["conv_overlap"]) + _by_pass(
        k, "convolution", "conv_seconds", c
    ) / speed_of(gpu, "launch", c)


def _on_ordinary_cores(k: Kernels, gpu: Gpu, width: int, c: Group) -> Floats:
    flops = k.flops / np.where(k.groups > 1, c["simt_grouped_conv_share"], 1)
    # Winograd and FFT algorithms need stride 1. cuDNN has none in fp64, and oneDNN does not choose them.
    if width < 8 and not gpu.is_cpu:
        saving = c["winograd_saving" if era(gpu) in ("ampere", "hopper") else "early_winograd_saving"]
        fast = (k.taps > 1) & (k.stride == 1) & (k.groups == 1) & (k.depth > _IMAGE_CHANNELS)
        flops = flops * np.where(fast, 1 - saving, 1)
    seconds = _tiled_seconds(k, flops, arithmetic_rate(gpu, width, False, c), "simt", gpu, c)
    return seconds / speed_of(gpu, "simt_convolution", c, number_format(gpu, width, False))


def _on_tensor_cores(k: Kernels, gpu: Gpu, width: int, c: Group) -> tuple[Floats, Floats]:
    """They read channels-last, so cuDNN transposes every contiguous operand and result."""
    form = number_format(gpu, width, True)
    # cuDNN packs groups of a few widths into one tile, as a block-diagonal matrix. Others get kernels of their own.
    packed = (k.groups > 1) & (k.side == k.depth) & np.isin(k.side, _PACKED_GROUPS)
    tiles = k._replace(
        side=np.where(packed, _PACKED_GROUPS[-1], k.side), depth=np.where(packed, _PACKED_GROUPS[-1], k.depth)
    )
    flops = k.flops * tiles.side / k.side / np.where(packed, c["packed_groups_share"], 1)
    # The last tile of channels is computed whole.
    flops *= (
        np.where(k.depth > _IMAGE_CHANNELS, _padding(tiles.depth, _TILE_CHANNELS), 1)
        ** c["conv_depth_padding_power"]
    )
    flops *= _padding(tiles.side, _TILE_CHANNELS) ** c["conv_side_padding_power"]
    seconds = _tiled_seconds(tiles, flops, arithmetic_rate(gpu, width, True, c), "tensor", gpu, c)
    seconds += np.where((k.groups > 1) & ~packed, k.groups * c["group_seconds"], 0)
    aligned, weights = k.alignment == VECTOR_BYTES, k.depth * k.side * k.groups * k.taps
    cycles = k.moved / width * np.where(aligned, c["transpose_cycles"], c["unaligned_transpose_cycles"])
    image = np.minimum(k.depth, k.side) <= _IMAGE_CHANNELS  # its three channels are padded to a vector
    cycles += (
        image * k.elements * c["image_padding_cycles"] + (k.taps > 1) * weights * c["filter_transpose_cycles"]
    )
    transposes = overlapped(
        2 * memory_seconds(k.moved, gpu, c), cycles / cycle_rate(gpu, c), c["streaming_overlap"]
    )
    transposes += _TRANSPOSES * launch_seconds(gpu, c)
    # A plain 1x1 convolution is a batch of matmuls as it stands, if its channels are aligned.
    plain = (k.taps == 1) & (k.stride == 1) & aligned
    speed = speed_of(gpu, "transpose", c)
    return seconds / speed_of(gpu, "convolution", c, form), transposes * ~(k.channels_last | plain) / speed


def convolution_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> tuple[Floats, Floats]:
    """The seconds of each convolution, and of its transposes. allow_tf32 only adds kernels to choose from."""
    if not tensor_core_flops(gpu, width, tf32):
        return _on_ordinary_cores(k, gpu, width, c), np.zeros(len(k.flops))
    seconds, transposes = _on_tensor_cores(k, gpu, width, c)
    if width < 4:
        return seconds, transposes
    plain = _on_ordinary_cores(k, gpu, width, c)
    faster = seconds + transposes < plain
    return np.where(faster, seconds, plain), transposes * faster


def depthwise_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, software: Software, c: Group) -> Floats:
    """ConvParams::use_cudnn_depthwise gives cuDNN channels-last tensors, and 16-bit ones at stride 1."""
    data, weight = k.are("depthwise_data"), k.are("depthwise_weight")
    tiled = (width == 2 and bool(gpu.half_flops)) & (k.stride == 1) & (k.taps <= _WIDEST_TILED_FILTER)
    engine = np.where(k.channels_last, 2, tiled.astype(np.intp))

    def own(name: str) -> Floats:
        chosen: Floats = np.array([c[f"{each}_depthwise_{name}"] for each in ("native", "nchw", "nhwc")])[
            engine
        ]
        return chosen

    # A thread makes one element of the result. For the input's gradient it tries every tap, hit or miss.
    outputs = k.flops / (2 * k.taps)
    threads = np.where(data, k.elements, outputs)
    cycles = threads * (own("cycles") + k.taps * own("tap_cycles") * np.where(k.channels_last, width / 2, 1))
    cycles *= np.where(
        data & (k.stride > 1), own("strided_data_factor"), np.where(weight, own("weight_factor"), 1)
    )
    # Beyond 5x5, cuDNN has no tiled kernel for the weight's gradient.
    untiled = weight & k.channels_last & (k.taps > _WIDEST_TILED_FILTER)
    cycles *= np.where(untiled, c["wide_filter_factor" if width == 2 else "wide_filter_fp32_factor"], 1)
    issue = np.maximum(cycles / cycle_rate(gpu, c), k.flops / arithmetic_rate(gpu, max(width, 4), False, c))
    seconds = overlapped(memory_seconds(k.moved, gpu, c), issue, c["streaming_overlap"]) + own("seconds")
    return seconds / np.where(engine > 0, speed_of(gpu, "cudnn_depthwise", c), speed_of(gpu, "depthwise", c))
