"""Lone kernels, as benchmarks and the calibration's probes run them."""

from __future__ import annotations

import numpy as np

from emulator.costs.kernels import KERNEL, Kernels


def _kernel(name: str, width: int, **columns: float) -> Kernels:
    plain = {"flops": 0.0, "launches": 1.0, "depth": 1.0, "side": 1.0, "spread": 1.0, "transposed": 0.0}
    flags = dict.fromkeys(("backward", "strided", "channels_last", "flash2"), False)
    values = {"kernel": KERNEL[name], "width": width, **plain, **flags, **columns}
    return Kernels._make(np.array([values[column]]) for column in Kernels._fields)


def elementwise(moved: float) -> Kernels:
    return _kernel("elementwise", 4, moved=moved)


def matmul(m: float, n: float, k: float, width: int) -> Kernels:
    """The product of fp8 factors is written in 16 bits."""
    moved = (m + n) * k * width + m * n * max(width, 2)
    return _kernel("matmul", width, flops=2.0 * m * n * k, moved=moved, depth=k, side=min(m, n), spread=m * n)


def convolution(batch: int, channels: int, image_side: int, width: int) -> Kernels:
    """3x3, with as many channels out as in, and in a layout that needs no transposes."""
    images, weights = batch * channels * image_side**2, 9 * channels**2
    flops, moved = 2.0 * images * 9 * channels, float((2 * images + weights) * width)
    return _kernel("convolution", width, flops=flops, moved=moved, side=channels, spread=images)


def attention(queries: float, keys: float, head_width: float, backward: bool, flash2: bool) -> Kernels:
    """In 16 bits. `queries` counts all heads and samples, and `keys` those that one query attends to."""
    elements = queries * head_width
    return _kernel(
        "attention",
        2,
        flops=(10.0 if backward else 4.0) * elements * keys,
        moved=(8.0 if backward else 4.0) * elements * 2,
        launches=3.0 if backward else 1.0,
        depth=keys,
        side=head_width,
        spread=elements,
        backward=backward,
        flash2=flash2,
    )
