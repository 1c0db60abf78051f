"""Infers how the recorded step was run: its batch, input, precision, layout and loop."""

from __future__ import annotations

import math
import re
from collections import Counter

from emulator.capture.profiler.events import Shape
from emulator.capture.profiler.operators import Operator
from emulator.capture.profiler.pace import SteadySteps
from emulator.capture.profiler.parallelism import Parallelism
from emulator.capture.profiler.steps import GRAPH_LAUNCH
from emulator.capture.profiler.timeline import Piece
from emulator.capture.profiler.weights import ProfiledWeight
from emulator.common.errors import InputError
from emulator.costs.table import ARITHMETIC
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Dtype, Family, InputOn, Layout, Loop, Optimizer, Precision

_TF32_SHARE = 0.25
"""TF32 kernels take at least this share of the matmuls' time if it is on; much of the rest is reorders."""
_FP8_SHARE = 0.2
"""An fp8 run spends at least this share of its arithmetic in fp8: attention and the output stay in 16 bits."""
_KERNEL_TYPES: dict[Dtype, str] = {
    "fp8": "fp8|e4m3|e5m2|f8f8|_f8_|nvjet_[qr]",
    "bf16": "bf16|bfloat16|_bbs_",
    "fp16": r"fp16|(?<!b)f16|half|h884|h1688|h16816|hgemm|_hhs_|nvjet_h",
    "fp64": "dgemm|d884|f64",
}


def first_input(operators: list[Operator]) -> tuple[Shape, Dtype]:
    """What the first layer was given; an empty shape if none was recorded."""
    for operator in operators:
        index = int(operator.name in ("aten::embedding", "aten::addmm"))
        if operator.phase == "forward" and (index or operator.kind in ARITHMETIC):
            shape = operator.inputs.shape(index)
            if len(shape) > 1 and all(0 < size < 2**31 for size in shape):
                usual: Dtype = "int64" if operator.name == "aten::embedding" else "fp32"
                return shape, operator.inputs.dtype(index) or usual
    return (), "fp32"


def sample_of(shape: Shape, dtype: Dtype, family: Family) -> str | None:
    sequence = dtype.startswith("int") or (len(shape) == 3 and family != "cnn")
    text = f"seq:{shape[1]}" if shape and sequence else "x".join(map(str, shape[1:]))
    try:
        return str(parse_input(text))
    except InputError:
        return None


def family_of(pieces: list[Piece]) -> Family:
    forward = [piece for piece in pieces if piece.phase == "forward"]
    kinds = Counter(piece.kind for piece in forward)
    products = any(piece.operator.name in ("aten::bmm", "aten::matmul", "aten::baddbmm") for piece in forward)
    if kinds["attention"] or (products and kinds["softmax"] and kinds["convolution"] < kinds["matmul"]):
        return "transformer"
    return "rnn" if kinds["recurrent"] else "cnn" if kinds["convolution"] else "mlp"


def precision_of(
    pieces: list[Piece], operators: list[Operator], weights: list[ProfiledWeight]
) -> Precision | None:
    """Goes by the type in which most arithmetic time was spent: the operands' if recorded, else the kernels'."""
    seconds: Counter[Dtype] = Counter()
    for piece in pieces:
        if piece.kind in ARITHMETIC and piece.phase == "forward":
            names = " ".join(work.name for work in piece.work).lower()
            named = next((dtype for dtype, known in _KERNEL_TYPES.items() if re.search(known, names)), None)
            named = "fp8" if piece.operator.name == "aten::_scaled_mm" else named
            given = None if named == "fp8" else piece.operator.inputs.dtype(0)
            seconds[given or named or "fp32"] += round(piece.device) + 1
    if seconds["fp8"] > _FP8_SHARE * seconds.total():
        return "fp8"
    dtype = seconds.most_common(1)[0][0] if seconds else "fp32"
    if dtype == "fp16" or dtype == "bf16":
        mixed: Precision = "amp" if dtype == "fp16" else "bf16-mixed"
        if any(weight.ready and weight.ready.inputs.dtype(0) for weight in weights):
            casts = max(weights, key=lambda weight: weight.tensor.elements).tensor.dtype == "fp32"
        else:
            nodes = (operator.scope.node for operator in operators)
            casts = any(node and "ToCopyBackward" in node.name for node in nodes)
        return mixed if casts else dtype
    if dtype == "fp64":
        return dtype
    # cuDNN uses TF32 by default, so only the matmuls show that it was asked for.
    kernels = [work for piece in pieces if piece.kind == "matmul" for work in piece.work]
    tf32 = sum(kernel.end - kernel.start for kernel in kernels if re.search("tf32|s1688", kernel.name))
    return "tf32" if tf32 > _TF32_SHARE * sum(kernel.end - kernel.start for kernel in kernels) else None


def layout_of(pieces: list[Piece]) -> Layout:
    votes = []
    for piece in (piece for piece in pieces if piece.phase == "forward"):
        shape, strides = piece.operator.inputs.shape(0), piece.operator.inputs.strides
        if piece.kind == "convolution" and len(shape) == 4 and strides and len(strides[0]) == 4:
            votes.append(strides[0][1] == 1 and shape[1] > 1)
        elif "batch_norm" in piece.operator.name and piece.work:
            votes.append(any(re.search("(?i)nhwc|channels_last", work.name) for work in piece.work))
    return "channels-last" if 2 * sum(votes) > len(votes) else "contiguous"


def uploads(pieces: list[Piece]) -> list[Piece]:
    """The copies that bring the batch to the GPU."""
    return [piece for piece in pieces if piece.phase == "load" and piece.uploads]


def loop_of(
    pieces: list[Piece],
    operators: list[Operator],
    pace: SteadySteps,
    batch: int,
    parallelism: Parallelism | None,
) -> Loop:
    copies = uploads(pieces)
    input_on: InputOn = "device"
    if copies:
        name = max(copies, key=lambda copy: copy.device).work[0].name
        pageable = "Pageable" in name or ("Pinned" not in name and any(copy.blocks for copy in copies))
        input_on = "host" if pageable else "pinned"
    loaders = [operator for operator in operators if operator.owner == "loader"]
    loading = sum(loader.end - loader.start for loader in loaders)
    inline = bool(loaders) and all("SingleProcess" in loader.name for loader in loaders)
    if pace.workers and not inline:
        loading = pace.length * pace.workers
    clearing = [operator for operator in operators if "zero_grad" in operator.scope.optimizer]
    keeps = any(operator.name.endswith(("zero_", "fill_")) for operator in clearing)
    passes = (operator for operator in operators if operator.phase in ("forward", "backward"))
    graphs = any(re.match(GRAPH_LAUNCH, call.name) for operator in passes for call in operator.calls)
    compiled = any(operator.scope.compiled for operator in operators)
    return Loop(
        optimizer=_optimizer(operators),
        input_on=input_on,
        sync="step" if _waits_between_steps(pieces) else "none",
        zero_grad="keep" if keeps else "none",
        workers=0 if inline else pace.workers,
        loader_ms_per_sample=loading / 1000 / batch if inline or pace.workers else None,
        unknown=("workers",) if pace.workers == 1 and not inline else (),
        strategy=None if parallelism == "shared" else parallelism,
        compile="cuda-graphs" if graphs else "yes" if compiled else None,
    )


def _optimizer(operators: list[Operator]) -> Optimizer | None:
    stepping = [operator for operator in operators if operator.scope.optimizer.startswith("Optimizer.step")]
    name = stepping[0].scope.optimizer.lower() if stepping else ""
    by_hand = any(operator.phase == "optimizer" and not operator.scope.optimizer for operator in operators)
    if not (name or by_hand):
        return "none"
    if "adam" in name:
        fused = "fused" in name or any("_fused_" in operator.name for operator in stepping)
        return "fused-adam" if fused else "adam"
    return "sgd" if "sgd" in name else "lamb" if "lamb" in name else None


def _waits_between_steps(pieces: list[Piece]) -> bool:
    """Whether the host waits for the main stream after the optimizer and before it loads the next batch.

    Other waits are primitives only: moved to the step's end, they would stop the loader from overlapping.
    """
    launching = ((index, piece) for index, piece in enumerate(pieces) if piece.work)
    stepped = [index for index, piece in launching if piece.phase == "backward" or piece.operator.steps]
    for piece in pieces[stepped[-1] + 1 :] + pieces if stepped else ():
        if piece.kind == "sync" and piece.stream == 0:
            return True
        if piece.owner == "loader" or piece.phase == "forward" or piece.uploads:
            break
    return False


def batch_from_copy(pieces: list[Piece], sample: str | None) -> int | None:
    """Where shapes are missing but the size of a sample is known, the input copy's bytes give the batch."""
    size = max((upload.work[0].bytes for upload in uploads(pieces)), default=0)
    if not sample or not size or (shape := parse_input(sample)).kind == "sequence":
        return None
    batch, left_over = divmod(size, 4 * math.prod(shape.dims))
    return None if left_over or batch > 2**31 else batch
