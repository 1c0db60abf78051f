"""Kernels as columns: all that the roofline knows of a piece of device work."""

from __future__ import annotations

from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from emulator.trace.schema import Kind

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

KERNELS = (*get_args(Kind), "pointwise", "grouped", "depthwise", "batch_norm")
"""Kinds, with convolutions and normalisations told apart where their kernels differ."""
CONVOLUTIONS = ("convolution", "pointwise", "grouped", "depthwise")
KERNEL = {name: index for index, name in enumerate(KERNELS)}


class Kernels(NamedTuple):
    kernel: Indices
    width: Indices
    """Bytes of the floats that it works in."""
    flops: Floats
    moved: Floats
    """Bytes read and written."""
    launches: Floats
    depth: Floats
    """The length of its sums: a matmul's k, or the keys that one query attends to, on average."""
    side: Floats
    """What a tile has to fill: the lesser of a matmul's m and n, a head's width, or a convolution's channels."""
    spread: Floats
    """The elements that its tiles are spread over: the result, or a convolution's smaller activation."""
    transposed: Floats
    """Bytes that cuDNN moves if this convolution is to run on tensor cores."""
    backward: Flags
    strided: Flags
    channels_last: Flags
    flash2: Flags
    """Attention that asks for FlashAttention-2, and not for the GPU's best kernel."""

    def select(self, rows: Indices) -> Kernels:
        return Kernels._make(column[rows] for column in self)


def by_kernel(values: dict[str, float], default: float) -> Floats:
    """An array to index with `Kernels.kernel`."""
    return np.array([values.get(name, default) for name in KERNELS])
