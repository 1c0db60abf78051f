"""The device time of matmuls and fused attention. Their constants come from calibration/kernels.csv."""

from __future__ import annotations

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import Floats, Kernels
from emulator.costs.rates import (
    arithmetic_rate,
    multiprocessors,
    stream_rate,
    tensor_core_flops,
    tensor_family,
)
from emulator.hardware.gpus import Gpu

_USUAL_HEAD = 128
_WITH_MEASURED_ATTENTION = ("ampere", "ada", "hopper", "blackwell")


def matmul_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> Floats:
    """Tiles of the result go to the multiprocessors in waves. A skinny matmul is bound by its operands' bytes."""
    padded = k.flops * np.hypot(1, c["matmul_tile_side"] / k.side)
    # The last wave leaves multiprocessors idle for the time of one tile. cuBLAS splits a long sum among them.
    unsplit = k.depth / (1 + k.depth / c["matmul_split_depth"])
    persistent = tensor_core_flops(gpu, width, tf32) and tensor_family(gpu) in ("hopper", "blackwell")
    idle = c["persistent_idle_elements" if persistent else "matmul_idle_elements"] * multiprocessors(gpu)
    rate = arithmetic_rate(gpu, "matmul", width, tf32, c)
    arithmetic = (padded + 2 * idle * unsplit) / rate
    memory = k.moved / (stream_rate(gpu, c) * c["matmul_bandwidth_share"])
    seconds: Floats = np.cbrt(arithmetic**3 + memory**3)  # the two overlap, but not wholly
    return seconds


def _attention_rate(k: Kernels, gpu: Gpu, width: int, c: Group) -> Floats | float:
    """Forward, on long sequences."""
    rate = arithmetic_rate(gpu, "matmul", width, True, c)
    if not tensor_core_flops(gpu, width, True):
        return rate * c["fp32_attention_share"]
    if width == 4:  # OpMultiplyAddFastF32 makes each product of three in TF32, whatever allow_tf32 says
        return rate * c["tf32_attention_share"]
    if gpu.generation not in _WITH_MEASURED_ATTENTION:
        return rate * c["other_attention_share"]
    # FlashAttention-2 uses Ampere's instructions, which reach only a part of later tensor cores' rate.
    flash2 = c.get(f"{tensor_family(gpu)}_flash2_share", c["attention_share"])
    return rate * np.where(k.flash2, flash2, c["attention_share"])


def attention_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, c: Group) -> Floats:
    """Traces count 4 x batch x heads x queries x keys x head width FLOPs forward, and 2.5 times that backward.

    A causal mask halves both, as its kernels skip half of the scores; `depth` is then half of the sequence.
    """
    rate = _attention_rate(k, gpu, width, c) * np.where(k.backward, c["attention_backward_share"], 1)
    # The softmax costs the same per score however narrow the head.
    rate = rate * c["narrow_head_share"] ** np.log2(np.maximum(_USUAL_HEAD / k.side, 1))
    # Blocks of queries go to the multiprocessors. Few blocks leave some idle, and each block starts and ends once.
    each = k.spread / multiprocessors(gpu)
    arithmetic = k.flops / rate * np.hypot(1, c["attention_idle_elements"] / each)
    blocks = (
        np.where(np.isfinite(each), each, 0) * c["attention_block_seconds"] * np.where(k.backward, 2.5, 1)
    )
    seconds: Floats = np.maximum(arithmetic + blocks, k.moved / stream_rate(gpu, c))
    return seconds
