"""The device time of kernels that do little arithmetic. Memory bounds some, and the multiprocessors the rest."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import STREAMING, Floats, Kernels, overlapped
from emulator.costs.rates import (
    arithmetic_rate,
    cached_share,
    clock,
    cycle_rate,
    memory_seconds,
    multiprocessors,
    shared_memory_bytes,
    speed_of,
    stream_rate,
)
from emulator.hardware.gpus import Gpu

_KINDS = {
    "strided": ("converting", "strided", "strided_converting", "transposing", "strided_concatenation"),
    "softmax": ("softmax", "softmax_backward"),
    "layer_norm": ("layer_norm", "layer_norm_backward", "group_norm"),
    "nhwc_batch_norm": ("nhwc_batch_norm", "nhwc_batch_norm_backward"),
    "pooling": ("pool", "pool_backward", "sliding_pool", "sliding_pool_backward", "adaptive_pool"),
    "sum": ("row_sum", "column_sum"),
    "optimizer": ("foreach", "fused_optimizer"),
}
"""The routines that one of a calibration's probes speaks for."""
_ROW_IN_REGISTERS_BYTES = 48 * 1024
_CHANNELS_FOR_A_BLOCK = 64
_MOST_ROWS_FOR_A_BLOCK = 65536


@lru_cache(maxsize=256)
def _coefficients(gpu: Gpu, c: Group) -> Floats:
    """Each routine's constants, as rows. One that a routine lacks adds nothing to its time."""
    speeds = {routine: speed_of(gpu, kind, c) for kind, routines in _KINDS.items() for routine in routines}
    defaults = {"passes": 1.0, "cycles": 0.0, "byte_cycles": 0.0, "row_cycles": 0.0, "seconds": 0.0}
    rows = [[c.get(f"{name}_{key}", default) for name in STREAMING] for key, default in defaults.items()]
    return np.array([*rows, [speeds.get(name, 1.0) for name in STREAMING]])


def streaming_seconds(k: Kernels, gpu: Gpu, c: Group) -> Floats:
    """A thread that loads one element at a time cannot keep enough bytes in flight, so cycles bound it."""
    passes, per_element, per_byte, per_row, start, speed = _coefficients(gpu, c)[:, k.routine]
    # cunn_SoftMaxForward reads a row three times, unless it can keep the row. Backward reads the gradient twice.
    long_rows = k.depth * k.width > _ROW_IN_REGISTERS_BYTES
    passes = passes * np.where(
        long_rows & k.are("softmax"), 2, np.where(long_rows & k.are("softmax_backward"), 4 / 3, 1)
    )
    ragged = k.are("nhwc_batch_norm", "nhwc_batch_norm_backward") & (k.side % _CHANNELS_FOR_A_BLOCK > 0)
    passes = passes * np.where(ragged, c["ragged_channels_factor"], 1)
    # Additions to one address take turns.
    collisions = k.depth * (
        k.are("interpolation_backward") * c["atomic_cycles"] + k.are("index_put") * c["index_put_turn_cycles"]
    )
    cycles = k.elements * (per_element + per_row / k.depth + collisions) + k.moved * per_byte
    cycles *= 1 - c["cached_latency_saving"] * cached_share(k.moved, gpu, c)
    issue = np.maximum(cycles / cycle_rate(gpu, c), k.flops / arithmetic_rate(gpu, 4, False, c))
    # Few columns make few blocks, and each thread then walks down many rows (Reduce.cuh).
    walk = np.minimum(k.depth, _MOST_ROWS_FOR_A_BLOCK) * c["column_sum_walk_cycles"] / clock(gpu)
    issue = np.where(k.are("column_sum"), np.maximum(issue, walk), issue)
    seconds = overlapped(memory_seconds(k.moved, gpu, c) * passes, issue, c["streaming_overlap"])
    total: Floats = seconds / speed + k.prelude / stream_rate(gpu, c) + start * (k.launches > 0)
    return total


def batch_norm_seconds(k: Kernels, gpu: Gpu, c: Group) -> Floats:
    """On contiguous tensors one block works through each channel, so few channels leave the GPU idle."""

    native = k.are("native_batch_norm", "native_batch_norm_backward")

    def own(name: str) -> Floats:
        cudnn = np.where(k.backward, c[f"batch_norm_backward_{name}"], c[f"batch_norm_{name}"])
        return cudnn * np.where(native, c.get(f"native_batch_norm_{name}_factor", 1.0), 1)

    # cuDNN reads a channel that fits in shared memory once (bn_fw_tr_1C11_singleread). Any other is read twice.
    fits = ~native & (k.depth * k.width * np.where(k.backward, 4, 1) <= shared_memory_bytes(gpu))
    chain = k.depth * own("chain_cycles") * multiprocessors(gpu)
    chain *= 1 - c["cached_latency_saving"] * cached_share(k.moved / 2, gpu, c)
    cycles = overlapped(chain, k.elements * own("cycles"), c["batch_norm_overlap"])
    cycles *= np.where(fits, own("single_read_factor"), 1)
    memory = memory_seconds(k.moved, gpu, c) * np.where(fits, 1, np.where(k.backward, 5 / 3, 3 / 2))
    seconds = overlapped(memory, cycles / cycle_rate(gpu, c), c["streaming_overlap"])
    return seconds / speed_of(gpu, "batch_norm", c)
