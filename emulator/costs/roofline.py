"""Estimates each primitive's device time from its FLOPs and bytes, and its host time from its kind."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.table import CONVOLUTIONS, KERNEL, KERNELS, Floats, Table
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import DTYPE_BYTES, Convolution, Primitive, Trace

_TILED = ("convolution", "pointwise", "grouped", "matmul", "attention", "recurrent")


def _by_kernel(values: dict[str, float], default: float) -> Floats:
    return np.array([values.get(name, default) for name in KERNELS])


def tensor_core_flops(gpu: Gpu, width: int, tf32: bool) -> float | None:
    """The tensor cores' rate for floats of `width` bytes, or None where the ordinary cores do the work."""
    return gpu.half_flops if width == 2 else gpu.tf32_flops if width == 4 and tf32 else None


def _generation_efficiency(gpu: Gpu, constants: Group) -> float:
    return constants.get(f"{gpu.generation}_efficiency", 1.0)


def stream_rate(gpu: Gpu, constants: Group) -> float:
    """Bytes a second that a plain element-wise kernel moves."""
    generation = _generation_efficiency(gpu, constants)
    return gpu.memory_bandwidth * constants["streaming_efficiency"] * generation


@lru_cache(maxsize=512)
def _rates(table: Table, gpu: Gpu, tf32: bool, c: Group) -> tuple[Floats, Floats, Floats]:
    """Per primitive: seconds per FLOP, seconds per byte, and the work below which it cannot fill the GPU."""
    kernel = table.kernel
    tiled = _by_kernel(dict.fromkeys(_TILED, 1.0), 0.0)[kernel] > 0
    tensor_peak = np.zeros(table.rows)
    for width in (2, 4):
        tensor_peak[tiled & (table.width == width)] = tensor_core_flops(gpu, width, tf32) or 0.0
    on_tensor_cores = tensor_peak > 0
    double = table.width == 8
    peak = np.where(on_tensor_cores, tensor_peak, np.where(double, gpu.fp64_flops, gpu.fp32_flops))

    matmul, tensor_matmul = c["matmul_efficiency"], c["tensor_matmul_efficiency"]
    plain = dict.fromkeys(("pointwise", "grouped"), c["pointwise_efficiency"])
    plain |= {"convolution": c["convolution_efficiency"], "depthwise": c["depthwise_efficiency"]}
    tensor = dict.fromkeys(CONVOLUTIONS, c["tensor_convolution_efficiency"])
    tensor["grouped"] *= c["tensor_grouped_share"]
    efficiency = np.where(
        on_tensor_cores, _by_kernel(tensor, tensor_matmul)[kernel], _by_kernel(plain, matmul)[kernel]
    )
    # Winograd and FFT algorithms need stride 1, and cuDNN has none in fp64.
    direct = (kernel == KERNEL["convolution"]) & table.strided & ~on_tensor_cores
    efficiency[direct] = c["pointwise_efficiency"]
    efficiency[double & tiled] = c["fp64_efficiency"]
    efficiency[kernel == KERNEL["recurrent"]] *= c["recurrent_share"]
    on_tensor = np.where(table.width == 2, c["flash_attention_share"], c["tf32_attention_share"])
    attention = np.where(on_tensor_cores, on_tensor, c["attention_share"])
    efficiency *= np.where(kernel == KERNEL["attention"], attention, 1.0)
    half_full = np.where(on_tensor_cores, c["tensor_tile_channels"], c["tile_channels"])
    efficiency /= np.where(tiled, 1 + half_full / table.channels, 1.0)
    # Tiles are fetched again and again, so fast arithmetic on slow memory falls short of its peak.
    refetch = tiled * table.width / (c["tile_flops_per_element"] * gpu.memory_bandwidth)
    per_flop = 1 / (peak * efficiency * c.get(f"clocks_{gpu.clocks}", 1.0)) + refetch

    shares = dict.fromkeys(_TILED, c["tiled_bandwidth_share"])
    shares |= {
        name: c[f"{name}_bandwidth_share"] for name in ("depthwise", "batch_norm", "pooling", "reorder")
    }
    shares |= dict.fromkeys(("normalization", "softmax", "reduction"), c["reduction_bandwidth_share"])
    shares["copy"] = c["copy_bandwidth_share"]
    share = _by_kernel(shares, 1.0)[kernel]
    share[(kernel == KERNEL["batch_norm"]) & table.channels_last] = c[
        "channels_last_batch_norm_bandwidth_share"
    ]
    # ConvParams::use_cudnn_depthwise: PyTorch's own, slower kernel serves only contiguous 32- and 64-bit tensors.
    in_cudnn = table.channels_last | ((table.width == 2) & bool(gpu.half_flops))
    share[(kernel == KERNEL["depthwise"]) & in_cudnn] = c["cudnn_depthwise_bandwidth_share"]
    share[(kernel == KERNEL["reorder"]) & (table.width == 4)] /= c["tf32_reorder_share"]
    ramp = np.where(tiled, c["tiled_ramp_seconds"], 0.0)
    return per_flop, 1 / (gpu.memory_bandwidth * c["streaming_efficiency"] * share), ramp


def device_seconds(
    table: Table, batch_ratio: float, input_ratio: float, gpu: Gpu, tf32: bool, c: Group
) -> Floats:
    """Measured times where the table has them, else the roofline; either way with what-ifs' time scales."""
    flops, moved, tensor_bytes = table.sizes(batch_ratio, input_ratio)
    per_flop, per_byte, ramp = _rates(table, gpu, tf32, c)
    # A small problem leaves multiprocessors idle, the more so on a wider GPU.
    idle = c["fill_elements"] * gpu.fp32_flops / 1e13 / table.parallel_elements(tensor_bytes)
    arithmetic = flops * per_flop * (1 + np.sqrt(idle))
    # What the last kernel wrote is still in the L2 cache, if it fits.
    cached = c["cache_saving"] / (1 + (moved / gpu.cache_bytes) ** 2)
    work = np.hypot(arithmetic + np.sqrt(arithmetic * ramp), moved * per_byte * (1 - cached))
    estimate = work / _generation_efficiency(gpu, c) + table.launches * c["kernel_seconds"]
    seconds: Floats = np.where(np.isnan(table.device_seconds), estimate, table.device_seconds)
    return seconds * table.time_scale


@lru_cache(maxsize=512)
def host_seconds(table: Table, c: Group) -> tuple[Floats, Floats]:
    """Per primitive: all its host time, and the part of it that holds the GIL."""
    launches = dict.fromkeys(CONVOLUTIONS, c["convolution_launches"])
    launches |= dict.fromkeys(("batch_norm", "normalization"), c["normalization_launches"])
    launches |= dict.fromkeys(("matmul", "attention"), c["matmul_launches"])
    launches |= dict.fromkeys(("view", "accumulate", "sync"), c["view_launches"])
    launches |= {"recurrent": c["convolution_launches"], "reorder": 0.0}
    dispatch = (
        _by_kernel(launches, 1.0)[table.kernel] + np.maximum(table.launches - 1, 0) * c["kernel_launches"]
    )
    dispatch *= np.where(table.backward, c["backward_factor"], 1.0)
    # Autograd's own nodes run without the GIL, and cuDNN makes its reorders inside the convolution's call.
    in_python = ~table.backward & (table.kernel != KERNEL["reorder"])
    python = table.module_calls * c["module_call_launches"]
    total = (dispatch + python) * c["launch_seconds"]
    held = (np.minimum(dispatch, c["binding_launches"]) * in_python + python) * c["launch_seconds"]
    share = np.where(np.isnan(table.gil_share), held / np.maximum(total, 1e-12), table.gil_share)
    total = np.where(np.isnan(table.host_seconds), total, table.host_seconds)
    return total, total * share


def large_kernel_flops(gpu: Gpu, kind: str, precision: str, constants: Group) -> float:
    """The rate of a matmul, or of a 3x3 convolution of 256 channels, that is large enough to fill the device."""
    convolution = Convolution(256, 256, (3, 3)) if kind == "convolution" else None
    only = Primitive(0, kind, "matmul", "forward", flops=1.0, convolution=convolution)
    trace = Trace(format="", version=1, name="", origin="family", family="mlp", batch=1, primitives=(only,))
    table = Table(trace)
    table.width[:] = DTYPE_BYTES.get(precision, 4)
    generation = _generation_efficiency(gpu, constants)
    return float(generation / _rates(table, gpu, precision == "tf32", constants)[0][0])
