"""Kernels as columns: all that the roofline knows of a piece of device work."""

from __future__ import annotations

from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from emulator.trace.schema import Kind

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

VECTOR_BYTES = 16
"""What one thread can load at once."""

KERNELS = (*get_args(Kind), "pointwise", "grouped", "depthwise", "batch_norm")
"""Kinds, with convolutions and normalisations told apart where their kernels differ."""
CONVOLUTIONS = ("convolution", "pointwise", "grouped", "depthwise")
KERNEL = {name: index for index, name in enumerate(KERNELS)}

STREAMING = (
    *("vector", "function", "converting", "strided", "strided_converting", "transposing"),
    *("concatenation", "strided_concatenation", "dropout", "fused", "scan"),
    *("gather", "element_gather", "scatter_add", "embedding_backward", "index_put"),
    *("sort", "row_sum", "column_sum"),
    *("softmax", "softmax_backward", "layer_norm", "layer_norm_backward", "group_norm"),
    *("nhwc_batch_norm", "nhwc_batch_norm_backward"),
    *("pool", "pool_backward", "sliding_pool", "sliding_pool_backward", "adaptive_pool"),
    *("upsample", "interpolation_backward"),
    *("foreach", "fused_optimizer", "8bit_optimizer", "dequantize"),
)
"""Routines that do little arithmetic. They share one formula, and each has constants of its own."""
ROUTINES = (
    *STREAMING,
    *("batch_norm", "batch_norm_backward", "native_batch_norm", "native_batch_norm_backward"),
    *("matmul", "weight_matmul", "grouped_matmul", "recurrent"),
    *("attention", "flash_attention", "cudnn_attention", "efficient_attention"),
    *("convolution", "convolution_data", "convolution_weight"),
    *("depthwise", "depthwise_data", "depthwise_weight"),
    *("native_depthwise", "native_depthwise_data", "native_depthwise_weight"),
)
"""The CUDA code that an operator runs. Plain `attention` leaves the choice to PyTorch."""
ROUTINE = {name: index for index, name in enumerate(ROUTINES)}


class Kernels(NamedTuple):
    routine: Indices
    width: Indices
    """Bytes of the floats that it works in."""
    flops: Floats
    moved: Floats
    """Bytes read and written."""
    prelude: Floats
    """Bytes that a plain kernel moves first, such as the zeros that it fills its result with."""
    launches: Floats
    elements: Floats
    """The elements of its largest operand or result."""
    spread: Floats
    """The elements of its result."""
    depth: Floats
    """The length of its sums: a matmul's k, a norm's row, the keys per query, or the channels that go in."""
    side: Floats
    """What a tile has to fill: the lesser of a matmul's m and n, a head's width, or the channels that come out."""
    alignment: Floats
    """The bytes, up to 16, that a matmul's rows, or the channels of a convolution's image, are multiples of."""
    taps: Floats
    """The positions in a convolution's filter."""
    stride: Floats
    groups: Floats
    backward: Flags
    channels_last: Flags
    masked: Flags
    dropout: Flags

    def select(self, rows: Indices) -> Kernels:
        return Kernels._make(column[rows] for column in self)

    def are(self, routine: str, *others: str) -> Flags:
        flags: Flags = self.routine == ROUTINE[routine]
        for other in others:
            flags |= self.routine == ROUTINE[other]
        return flags


def overlapped(first: Floats, second: Floats, power: float) -> Floats:
    """The time of work that needs two resources at once. A higher `power` brings it nearer to the longer time."""
    seconds: Floats = (first**power + second**power) ** (1 / power)
    return seconds
