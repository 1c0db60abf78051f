"""The device time of fused attention, by the back end that scaled_dot_product_attention picks."""

from __future__ import annotations

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import Floats, Kernels, overlapped
from emulator.costs.rates import (
    arithmetic_rate,
    cycle_rate,
    memory_seconds,
    mma_share,
    multiprocessors,
    speed_of,
    tensor_core_flops,
    tensor_family,
)
from emulator.costs.routines import ATTENTION_BACKWARD_FLOPS
from emulator.costs.software import Software
from emulator.hardware.gpus import Gpu

_BACK_ENDS = ("cudnn", "flash", "efficient", "efficient_fp32")
_CUDNN, _FLASH, _EFFICIENT, _EFFICIENT_FP32 = range(len(_BACK_ENDS))
_WITH_MEASURED_ATTENTION = ("ampere", "ada", "hopper", "blackwell")
_USUAL_HEAD, _HEAD_STEP = 128, 32


def _back_ends(k: Kernels, gpu: Gpu, width: int, software: Software) -> np.ndarray:
    """As select_sdp_backend (sdp_utils.cpp). FlashAttention takes no mask, and only 16-bit tensors."""
    if width > 2:
        return np.full(len(k.flops), _EFFICIENT_FP32)
    family = tensor_family(gpu)
    prefers_cudnn = software.torch >= (2, 9) or (
        family == "blackwell" and software.framework_spec.prefers_cudnn_on_blackwell
    )
    cudnn = k.are("cudnn_attention") | (k.are("attention") & prefers_cudnn)
    cudnn &= family in ("hopper", "blackwell") and software.torch >= (2, 1)
    efficient = k.are("efficient_attention") | k.masked
    return np.where(cudnn, _CUDNN, np.where(efficient, _EFFICIENT, _FLASH))


def attention_seconds(k: Kernels, gpu: Gpu, width: int, tf32: bool, software: Software, c: Group) -> Floats:
    """Traces count 4 x batch x heads x queries x keys x head width FLOPs forward, and 2.5 times that backward.

    A causal kernel skips half of the scores; `depth` is then half of the sequence.
    """
    back_end = _back_ends(k, gpu, width, software)

    def own(name: str) -> Floats:
        values = [[c[f"{end}_{way}{name}"] for way in ("", "backward_")] for end in _BACK_ENDS]
        chosen: Floats = np.array(values)[back_end, k.backward.astype(np.intp)]
        return chosen

    # In 32 bits, OpMultiplyAddFastF32 makes each product of three in TF32, whatever allow_tf32 says.
    rate = arithmetic_rate(gpu, width, True, c) * np.where(back_end == _CUDNN, 1, mma_share(gpu, c))
    if not tensor_core_flops(gpu, width, True):
        rate = rate * c["simt_attention_share"]
    else:
        rate = rate * own("attention_share")
        if gpu.generation not in _WITH_MEASURED_ATTENTION:
            rate = rate * c["other_attention_share"]
    # The blocks at the end of a row of scores, or on the diagonal, are computed whole.
    whole = 1 + own("edge_keys") / k.depth
    scores = whole * k.flops / (4 * k.side) / np.where(k.backward, ATTENTION_BACKWARD_FLOPS, 1)
    padded = np.maximum(np.ceil(k.side / _HEAD_STEP) * _HEAD_STEP, c["least_head_width"]) / k.side
    # A wide head leaves fewer registers, and so smaller blocks.
    spills = np.maximum(k.side / _USUAL_HEAD, 1) ** np.where(
        k.backward, c["wide_head_backward_power"], c["wide_head_power"]
    )
    arithmetic = whole * k.flops * padded * spills / rate
    per_score = c["softmax_score_cycles"] + k.dropout * np.where(
        k.backward, c["dropout_score_backward_cycles"], c["dropout_score_cycles"]
    )
    # Blocks of queries go to the multiprocessors, so few blocks leave some idle.
    idle = np.hypot(1, c["attention_idle_elements"] * multiprocessors(gpu) / k.spread)
    seconds = (arithmetic + scores * per_score / cycle_rate(gpu, c)) * idle
    seconds *= np.where(k.masked & (back_end == _CUDNN), c["cudnn_mask_factor"], 1)
    seconds += np.where(k.backward, c["attention_backward_seconds"], c["attention_seconds"])
    if software.torch < (2, 1):
        seconds /= c["first_flash_share"]
    # Backward adds up the queries' gradient in fp32, in kernels of their own before and after.
    memory = memory_seconds(k.moved, gpu, c)
    seconds = (
        overlapped(seconds, memory, c["matmul_overlap"])
        + k.backward * memory * c["attention_backward_passes"]
    )
    return seconds / np.where(k.masked, speed_of(gpu, "masked_attention", c), speed_of(gpu, "attention", c))
