"""The published kernel measurements in calibration/kernels.csv, as kernels that the roofline can time."""

from __future__ import annotations

import csv
from dataclasses import dataclass
from functools import cache

from emulator.common.errors import InputError
from emulator.common.files import data_folder, read_text
from emulator.costs import single
from emulator.costs.kernels import Kernels
from emulator.costs.rates import has_halved_tensor_cores
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.trace.schema import DTYPE_BYTES

_LARGE_SQUARE = "8192x8192x8192"
_USUAL_BATCH_AND_HEADS = "8x16"
"""Those of FlashAttention's own benchmark, for rows that do not say."""
_TRUST = {"typical": 3.0}
"""Such a row is the median of hundreds of large shapes."""
_BURST_TRUST = 0.3
"""A burst says little about the sustained rate: the gap between them runs from 5 to 45%."""
_FUSED_BY_CUDNN = ("hopper", "blackwell")


@dataclass(frozen=True, eq=False)
class Timing:
    gpu: Gpu
    kind: str
    """`matmul`, `attention` or `copy`."""
    dtype: str
    kernels: tuple[Kernels, ...]
    seconds: float
    burst: bool
    """The best of many short trials, of a kernel that a long run would bring to the power limit."""
    trust: float


def _matmul(row: dict[str, str]) -> tuple[list[Kernels], float]:
    m, n, k = map(float, (row["shape"] or _LARGE_SQUARE).split("x"))
    product = single.matmul(m, n, k, DTYPE_BYTES.get(row["dtype"], 4))
    cast = [single.elementwise(3 * m * k)] if "includes casting" in row["note"] else []
    return [product, *cast], 2 * m * n * k / (float(row["tflops"]) * 1e12)


def _attention(row: dict[str, str]) -> tuple[list[Kernels], float]:
    batch, heads, tokens, width = map(float, row["shape"].replace("?x?", _USUAL_BATCH_AND_HEADS).split("x"))
    keys, flash2 = (
        tokens / 2 if row["causal"] == "yes" else tokens,
        row["implementation"] in ("flash2", "sdpa"),
    )
    passes = {"forward": [False], "backward": [True], "both": [False, True]}[row["kernel"].partition("-")[2]]
    kernels = [single.attention(batch * heads * tokens, keys, width, backward, flash2) for backward in passes]
    return kernels, sum(float(each.flops[0]) for each in kernels) / (float(row["tflops"]) * 1e12)


def _copy(row: dict[str, str]) -> tuple[list[Kernels], float]:
    rows, columns = map(float, row["shape"].split("x"))
    moved = 2 * rows * columns * DTYPE_BYTES[row["dtype"]]
    return [single.elementwise(moved)], moved / (float(row["gb_per_s"]) * 1e9)


@cache
def kernel_timings() -> tuple[Timing, ...]:
    """Without GPUs that the catalogue lacks, and without attention that the roofline does not describe.

    That is the unfused kind, and cuDNN's before Hopper, where PyTorch chooses FlashAttention.
    """
    timings = []
    for row in csv.DictReader(read_text(data_folder("calibration") / "kernels.csv").splitlines()):
        try:
            gpu = find_gpu(row["gpu"])
        except InputError:
            continue
        how, kind = row["implementation"], row["kernel"].partition("-")[0]
        if how == "eager" or (how == "cudnn" and gpu.generation not in _FUSED_BY_CUDNN):
            continue
        kernels, seconds = {"matmul": _matmul, "attention": _attention, "copy": _copy}[kind](row)
        hot = gpu.clocks == "capped" or (row["dtype"] != "fp32" and not has_halved_tensor_cores(gpu))
        burst = hot and row["group"] in ("best", "square")
        trust = _TRUST.get(row["group"], 1.0) * (_BURST_TRUST if burst else 1.0)
        timings.append(Timing(gpu, kind, row["dtype"], tuple(kernels), seconds, burst, trust))
    return tuple(timings)
