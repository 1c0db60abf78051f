"""Measured kernels: our own operators and sweeps in calibration/gpu/, and the published ones in kernels.csv."""

from __future__ import annotations

import csv
import gzip
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, cast

from emulator.common.errors import InputError
from emulator.common.files import data_folder
from emulator.costs import single
from emulator.costs.optimizers import PASSES, optimizer_pass
from emulator.costs.rates import has_halved_tensor_cores
from emulator.costs.single import Call
from emulator.hardware.gpus import Gpu, find_gpu
from emulator.trace.schema import Convolution, Dtype, Layout, Tensor
from tools.operator_calls import Row, calls_of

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
    origin: Literal["step", "sweep", "published"]
    gpu: Gpu
    kind: str
    precision: str | None
    calls: Sequence[Call]
    seconds: float
    weight: float = 1.0
    """In a step, how often it ran. In the published table, how far it is trusted."""
    burst: bool = False
    """The best of many short trials, which end before the power limit acts."""
    run: str = ""
    phase: str = ""


def _rows(name: str) -> Iterator[dict[str, str]]:
    path = data_folder("calibration") / name
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", newline="") as file:
        yield from csv.DictReader(file)


def _dtype(name: str) -> Dtype:
    return cast(Dtype, "fp32" if name == "tf32" else name)


def _optimizer_calls(row: Row, step: dict[str, str]) -> list[Call]:
    """The profiler gives no shapes for a list of tensors, but an optimizer's list is that of all weights."""
    name = row.name.partition("::")[2]
    if name == "optimizer_update_8bit_blockwise":
        return [optimizer_pass(name, row.tensor(1).elements, row.tensor(1).dtype)]
    if name not in PASSES or not step or step["tuning"] or int(row.cells["kernels"]) > 1000:
        return []
    return [
        optimizer_pass(
            name, int(step["measured_parameters"]), "bf16" if step["precision"] == "bf16" else "fp32"
        )
    ]


@cache
def step_timings() -> tuple[Timing, ...]:
    """Every distinct operator of the measured steps."""
    steps = {step["source"]: step for step in _rows("gpu/steps.csv")}
    timings = []
    for cells in _rows("gpu/operators.csv.gz"):
        row, step, count = Row(cells), steps.get(cells["run"], {}), float(cells["calls"])
        calls = (cells["phase"] == "optimizer" and _optimizer_calls(row, step)) or calls_of(row)
        gpu, run = find_gpu(cells["machine"].partition("-")[0]), f"{cells['machine']} {cells['run']}"
        seconds, precision = (
            float(cells["total_us"]) / count / 1e6,
            "fp32" if step.get("precision") == "fp32" else None,
        )
        if seconds:
            timings.append(
                Timing("step", gpu, row.name, precision, calls, seconds, count, False, run, cells["phase"])
            )
    return tuple(timings)


def _swept(kernel: str, dtype: Dtype, text: dict[str, str]) -> Sequence[Call]:
    """Forward, and then the parts of backward."""
    size = {name: int(value) for name, value in text.items() if value.isdigit()}
    if kernel == "matmul":
        m, n, k = size["m"], size["n"], size["k"]
        left, right = (k, m) if text["form"] == "tn" else (m, k), (n, k) if text["form"] == "nt" else (k, n)
        result = single.matmul(m, n, k, dtype).writes[0]
        product = single.product(Tensor(left, dtype), Tensor(right, dtype), result, k)
        return [single.weight_gradient(product) if text["form"] == "tn" else product]
    if kernel == "experts":
        return single.grouped_matmul(**size)
    if kernel == "attention":
        query, key, value = (
            Tensor((size["batch"], size[heads], size["length"], size[width]), dtype)
            for heads, width in (("heads", "width"), ("kv_heads", "width"), ("kv_heads", "value_width"))
        )
        name = f"aten::_{text['backend']}_attention"
        return single.attention(name, query, key, value, text["mask"] == "causal", text["mask"] == "explicit")
    groups = size["in"] if size["depthwise"] else 1
    shape = Convolution(size["in"], size["out"], (size["kernel"],) * 2, size["stride"], groups)
    layout: Layout = "channels-last" if size["channels_last"] else "contiguous"
    return single.square_convolution(shape, size["batch"], size["side"], dtype, layout)


@cache
def sweep_timings() -> tuple[Timing, ...]:
    """Kernels at random sizes, each repeated alone on a hot GPU."""
    timings = []
    for row in _rows("gpu/kernels.csv"):
        sizes = dict(pair.split("=") for pair in row["sizes"].split())
        forward, *backward = _swept(row["kernel"], _dtype(row["dtype"]), sizes)
        for calls, micros in (([forward], row["forward_us"]), (backward, row["backward_us"])):
            if micros:
                timings.append(
                    Timing(
                        "sweep", find_gpu(row["gpu"]), row["kernel"], row["dtype"], calls, float(micros) / 1e6
                    )
                )
    return tuple(timings)


def _matmul(row: dict[str, str]) -> tuple[list[Call], float]:
    m, n, k = map(int, (row["shape"] or _LARGE_SQUARE).split("x"))
    cast = [single.elementwise(3 * m * k // 8)] if "includes casting" in row["note"] else []
    return [single.matmul(m, n, k, _dtype(row["dtype"])), *cast], 2 * m * n * k / (
        float(row["tflops"]) * 1e12
    )


def _attention(row: dict[str, str]) -> tuple[list[Call], float]:
    tensor = Tensor(tuple(map(int, row["shape"].replace("?x?", _USUAL_BATCH_AND_HEADS).split("x"))), "bf16")
    name = "flash_attention" if row["implementation"] in ("flash2", "sdpa") else "cudnn_attention"
    both = single.attention(name, tensor, tensor, tensor, row["causal"] == "yes")
    calls = {"forward": both[:1], "backward": both[1:], "both": both}[row["kernel"].partition("-")[2]]
    return list(calls), sum(call.fields["flops"] for call in calls) / (float(row["tflops"]) * 1e12)


def _copy(row: dict[str, str]) -> tuple[list[Call], float]:
    rows, columns = map(int, row["shape"].split("x"))
    call = single.elementwise(rows * columns, _dtype(row["dtype"]))
    return [call], 2 * call.reads[0].bytes / (float(row["gb_per_s"]) * 1e9)


@cache
def published_timings() -> tuple[Timing, ...]:
    """Without GPUs that the catalogue lacks, and without attention that the roofline does not describe.

    That is the unfused kind, and cuDNN's before Hopper, where PyTorch chooses FlashAttention.
    """
    rows = []
    for row in _rows("kernels.csv"):
        try:
            gpu = find_gpu(row["gpu"])
        except InputError:
            continue
        how = row["implementation"]
        if how != "eager" and (how != "cudnn" or gpu.generation in _FUSED_BY_CUDNN):
            rows.append((gpu, row["kernel"].partition("-")[0], row))
    # The rows of one sweep share their GPU's quirks, so n of them count as the square root of n.
    sweeps, timings = Counter((gpu, kind, row["dtype"]) for gpu, kind, row in rows), []
    for gpu, kind, row in rows:
        calls, seconds = {"matmul": _matmul, "attention": _attention, "copy": _copy}[kind](row)
        hot = gpu.clocks == "capped" or (row["dtype"] != "fp32" and not has_halved_tensor_cores(gpu))
        burst = hot and row["group"] in ("best", "square")
        trust = (
            _TRUST.get(row["group"], 1.0)
            * (_BURST_TRUST if burst else 1.0)
            / sweeps[gpu, kind, row["dtype"]] ** 0.5
        )
        timings.append(Timing("published", gpu, kind, row["dtype"], calls, seconds, trust, burst))
    return tuple(timings)
