"""The device time of convolutions."""

from __future__ import annotations

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import VECTOR_BYTES, Flags, Floats, Kernels, overlapped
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
_WIDEST_TILED_FILTER = 5 * 5
_WIDEST_FAST_FILTER = 3 * 3 * 3


def _by_pass(k: Kernels, name: str, c: Group) -> Floats:
    """The constant of the forward pass, of the input's gradient or of the weight's."""
    data, weight = k.are("convolution_data"), k.are("convolution_weight")
    return np.where(data, c[f"{name}_data"], np.where(weight, c[f"{name}_weight"], c[name]))


def _padding(channels: Floats) -> Floats:
    ratio: Floats = np.ceil(channels / _TILE_CHANNELS) * _TILE_CHANNELS / channels
    return ratio


def _on_image(k: Kernels) -> Flags:
    few: Flags = (np.minimum(k.depth, k.side) <= _IMAGE_CHANNELS) & (k.groups == 1)
    return few


def _tiled_flops(k: Kernels, cores: str, width: int, gpu: Gpu, c: Group) -> Floats:
    """A convolution is a matmul whose left factor is gathered as the kernel goes. This is what it costs as one."""
    data, weight = k.are("convolution_data"), k.are("convolution_weight")
    summed = np.maximum(k.flops / (2 * k.spread), 1)
    tile = c.get(f"{era(gpu)}_{cores}_tile_factor", 1.0)
    flops = k.flops * np.hypot(1, tile * _by_pass(k, f"{cores}_conv_tile", c) / k.side)
    flops *= np.hypot(1, tile * _by_pass(k, f"{cores}_conv_step_bytes", c) / (k.depth * width))
    flops *= 1 + c[f"{cores}_conv_pipeline_depth"] / summed * 2 / width
    # A strided input's gradient multiplies zeros, and a strided gather skips part of each line that it loads.
    flops *= k.stride ** np.where(data, c[f"{cores}_stride_data_power"], c[f"{cores}_stride_power"])
    # The last wave leaves multiprocessors idle for the time of one tile. A weight's sum is split among them.
    unsplit = summed / (1 + weight * summed / c["conv_split_depth"])
    idle = c[f"{cores}_conv_idle_elements"] * multiprocessors(gpu) / speed_of(gpu, "last_wave", c)
    return (flops + 2 * idle * unsplit) / _by_pass(k, f"{cores}_conv_share", c)


def _with_memory(k: Kernels, arithmetic: Floats, gpu: Gpu, c: Group) -> Floats:
    memory = memory_seconds(k.moved, gpu, c) / (c["conv_bandwidth_share"] * speed_of(gpu, "conv_memory", c))
    return overlapped(arithmetic, memory, c["conv_overlap"]) + c["conv_seconds"] / speed_of(gpu, "launch", c)


def _on_ordinary_cores(k: Kernels, gpu: Gpu, width: int, c: Group) -> Floats:
    flops = _tiled_flops(k, "simt", 4, gpu, c) / np.where(k.groups > 1, c["simt_grouped_conv_share"], 1)
    flops *= np.where(
        _on_image(k), c["simt_first_layer_factor"] * k.stride ** c["simt_first_layer_stride_power"], 1
    )
    # Winograd and FFT algorithms need stride 1. cuDNN has none in fp64, and oneDNN does not choose them.
    if width < 8 and not gpu.is_cpu:
        saving = c["winograd_saving" if era(gpu) in ("ampere", "hopper") else "early_winograd_saving"]
        fast = (k.taps > 1) & (k.stride == 1) & (k.groups == 1) & (k.depth > _IMAGE_CHANNELS)
        flops *= np.where(fast, 1 - saving, 1)
    speed = speed_of(gpu, "simt_convolution", c, number_format(gpu, width, False))
    return _with_memory(k, flops / (arithmetic_rate(gpu, width, False, c) * speed), gpu, c)


def _on_tensor_cores(k: Kernels, gpu: Gpu, width: int, c: Group) -> Floats:
    # cuDNN packs groups of a few widths into one tile, as a block-diagonal matrix. Others get kernels of their own.
    packed = (k.groups > 1) & (k.side == k.depth) & np.isin(k.side, _PACKED_GROUPS)
    widened = np.where(packed, _PACKED_GROUPS[-1] / k.side, 1)
    tiles = k._replace(flops=k.flops * widened, side=k.side * widened, depth=k.depth * widened)
    flops = _tiled_flops(tiles, "tensor", width, gpu, c)
    packing = c["packed_groups_speed" if width == 2 else "tf32_packed_groups_speed"]
    flops /= np.where(packed, packing * speed_of(gpu, "packed_groups", c), 1)
    # The last tile of channels is computed whole.
    flops *= (
        _padding(tiles.depth) ** c["conv_depth_padding_power"]
        * _padding(tiles.side) ** c["conv_side_padding_power"]
    )
    ragged = (tiles.depth % _TILE_CHANNELS > 0) | (tiles.side % _TILE_CHANNELS > 0)
    flops *= np.where(
        ragged, np.where(k.backward, c["ragged_conv_backward_factor"], c["ragged_conv_factor"]), 1
    )
    flops *= np.where(k.taps > _WIDEST_FAST_FILTER, c["wide_conv_factor"], 1)
    arithmetic = flops / arithmetic_rate(gpu, width, True, c)
    if width == 4:  # TF32's instructions need both factors dense along the sum, as only forward has them
        arithmetic *= np.where(k.backward, c["tf32_backward_factor"], 1)
    # An image's three channels fill no vector, so its kernel waits for the gather, an element at a time.
    gathered = (
        k.flops / (2 * np.maximum(k.side, k.depth)) * np.ceil(np.maximum(k.side, k.depth) / _TILE_CHANNELS)
    )
    cycles = gathered * _by_pass(k, "first_layer_cycles", c)
    # The usual stems, at stride 2, have kernels of their own (image_first_layer).
    cycles *= np.where(k.stride == 2, c["stem_factor" if width == 2 else "tf32_stem_factor"], 1)
    first_layer = np.maximum(cycles / cycle_rate(gpu, c), k.flops / arithmetic_rate(gpu, width, True, c))
    seconds = _with_memory(k, np.where(_on_image(k), first_layer, arithmetic), gpu, c)
    seconds += np.where((k.groups > 1) & ~packed, k.groups * c["group_seconds"], 0)
    return seconds / speed_of(gpu, "convolution", c, number_format(gpu, width, True))


def _transposes(k: Kernels, gpu: Gpu, width: int, c: Group) -> Floats:
    """Tensor cores read channels-last, so cuDNN transposes every contiguous operand and result."""
    aligned, weights = k.alignment == VECTOR_BYTES, k.depth * k.side * k.groups * k.taps
    cycles = k.moved / width * np.where(aligned, c["transpose_cycles"], c["unaligned_transpose_cycles"])
    pixels = k.flops / (2 * weights) * k.stride**2
    cycles += (
        _on_image(k) * pixels * c["image_padding_cycles"]
        + (k.taps > 1) * weights * c["filter_transpose_cycles"]
    )
    seconds = overlapped(
        2 * memory_seconds(k.moved, gpu, c), cycles / cycle_rate(gpu, c), c["streaming_overlap"]
    )
    # A plain 1x1 convolution is a batch of matmuls as it stands, if its channels are aligned.
    plain = (k.taps == 1) & (k.stride == 1) & aligned
    needed = ~k.channels_last * np.where(plain, c.get(f"{era(gpu)}_pointwise_transposes", 0.0), 1)
    total: Floats = (seconds + _TRANSPOSES * launch_seconds(gpu, c)) * needed / speed_of(gpu, "transpose", c)
    return total


def convolution_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> tuple[Floats, Floats]:
    """The seconds of each convolution, and of its transposes. allow_tf32 only adds kernels to choose from."""
    if not tensor_core_flops(gpu, width, tf32):
        return _on_ordinary_cores(k, gpu, width, c), np.zeros(len(k.flops))
    seconds, transposes = _on_tensor_cores(k, gpu, width, c), _transposes(k, gpu, width, c)
    if width < 4:
        return seconds, transposes
    plain = _on_ordinary_cores(k, gpu, width, c)
    faster = seconds + transposes < plain
    return np.where(faster, seconds, plain), transposes * faster


def depthwise_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, software: Software, c: Group) -> Floats:
    """ConvParams::use_cudnn_depthwise gives cuDNN channels-last tensors, and fp16 ones at stride 1."""
    data, weight = (k.are(f"depthwise_{part}", f"native_depthwise_{part}") for part in ("data", "weight"))
    tiled = (width == 2 and bool(gpu.half_flops)) & (k.stride == 1) & (k.taps <= _WIDEST_TILED_FILTER)
    tiled &= k.are("depthwise", "depthwise_data", "depthwise_weight")
    engine = np.where(k.channels_last, 2, tiled.astype(np.intp))

    def own(name: str) -> Floats:
        return np.take([c[f"{prefix}_depthwise_{name}"] for prefix in ("native", "nchw", "nhwc")], engine)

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
