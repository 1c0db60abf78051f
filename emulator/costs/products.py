"""The device time of matmuls and of recurrent layers."""

from __future__ import annotations

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import VECTOR_BYTES, Floats, Kernels, overlapped
from emulator.costs.rates import (
    arithmetic_rate,
    memory_seconds,
    mma_share,
    multiprocessors,
    number_format,
    speed_of,
    tensor_core_flops,
    tensor_family,
)
from emulator.costs.software import Software
from emulator.hardware.gpus import Gpu

_GATES = 4
"""Of an LSTM. Backward sums over all of them."""


def _rate(gpu: Gpu, width: int, tf32: bool, software: Software, c: Group) -> float:
    rate = arithmetic_rate(gpu, width, tf32, c)
    before_hipblaslt = gpu.generation.startswith("cdna") and software.torch < (2, 3) and width < 4
    return rate * c["rocblas_share"] if before_hipblaslt else rate


def _cores(gpu: Gpu, width: int, tf32: bool) -> str:
    """cuBLAS has a family of kernels for each. Hopper's persistent ones share out the tiles themselves."""
    if not tensor_core_flops(gpu, width, tf32):
        return "simt"
    return "persistent" if tensor_family(gpu) in ("hopper", "blackwell") else "tensor"


def _idle_flops(depth: Floats, cores: str, gpu: Gpu, c: Group) -> Floats:
    """The last wave leaves multiprocessors idle for the time of one tile. cuBLAS splits a long sum among them."""
    unsplit = depth / (1 + depth / c["matmul_split_depth"])
    return 2 * c[f"{cores}_idle_elements"] * multiprocessors(gpu) * unsplit


def matmul_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, software: Software, c: Group) -> Floats:
    """allow_tf32 only adds kernels for cuBLAS to choose from."""
    if width == 1 and not gpu.fp8_flops:
        width = 2
    seconds = _tiled_seconds(k, gpu, width, tf32, software, c)
    if tf32 and width == 4:
        seconds = np.minimum(seconds, _tiled_seconds(k, gpu, width, False, software, c))
    return seconds


def _tiled_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, software: Software, c: Group) -> Floats:
    """Tiles of the result go to the multiprocessors in waves. A skinny matmul is bound by its operands' bytes."""
    cores, grouped = _cores(gpu, width, tf32), k.are("grouped_matmul")
    tile = np.where(grouped, c["grouped_tile_side"], c[f"{cores}_tile_side"])
    # A tile fills its pipeline before its first product, and writes its results after the last.
    pipeline = np.where(grouped, c["grouped_pipeline_depth"], c[f"{cores}_pipeline_depth"]) * 2 / width
    padded = k.flops * np.hypot(1, tile / k.side) * (1 + pipeline / k.depth)
    arithmetic = (padded + _idle_flops(k.depth, cores, gpu, c)) / _rate(gpu, width, tf32, software, c)
    arithmetic /= np.where(grouped, c["grouped_matmul_share"] * speed_of(gpu, "grouped_matmul", c), 1)
    # From Hopper on, TF32's instructions cannot transpose their factors, as those for 16 bits can.
    if cores == "persistent" and width == 4:
        arithmetic /= np.where(k.are("weight_matmul"), c["tf32_weight_share"], 1)
    # Rows that are no multiple of 16 bytes get an older kernel, which loads less at a time.
    if cores != "simt":
        narrow = c["unaligned_share"] * (k.alignment / width) ** c["alignment_power"] * mma_share(gpu, c)
        share = np.minimum(narrow * c.get(f"{number_format(gpu, width, tf32)}_unaligned_factor", 1.0), 1)
        arithmetic /= np.where(k.alignment < VECTOR_BYTES, share * speed_of(gpu, "unaligned_matmul", c), 1)
    memory = memory_seconds(k.moved, gpu, c) / np.where(
        grouped, c["grouped_bandwidth_share"], c["matmul_bandwidth_share"]
    )
    seconds: Floats = overlapped(arithmetic, memory, c["matmul_overlap"]) + np.where(
        grouped, c["grouped_matmul_seconds"], c["matmul_seconds"]
    )
    return seconds


def recurrent_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, software: Software, c: Group) -> Floats:
    """The state's product is a thin matmul for each time step, which a kernel for the gates follows.

    The input's product, and the weights' gradients, are large matmuls over all time steps.
    """
    stepped = k.flops / np.where(k.backward, 4, 2)
    idle = _idle_flops(k.depth * np.where(k.backward, _GATES, 1), _cores(gpu, width, tf32), gpu, c)
    flops = k.flops - stepped + np.hypot(stepped, k.launches / 2 * idle * c["recurrent_idle_factor"])
    seconds: Floats = flops / arithmetic_rate(gpu, width, tf32, c) + memory_seconds(k.moved, gpu, c)
    return seconds + k.launches * c["recurrent_step_seconds"]
