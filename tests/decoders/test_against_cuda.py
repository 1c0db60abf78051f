"""Written models against the operators that real GPUs ran, and the memory that they held."""

import csv
import gzip
import json
import math
import statistics
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import pytest

from emulator.models.decoders import config
from emulator.prediction.resolve import resolve
from emulator.scenario.file import read_scenarios
from emulator.strategies.simulate import peak_memory

MEASURED = Path(__file__).parents[2] / "calibration" / "gpu"
DTYPES = {"float": "fp32", "c10::BFloat16": "bf16", "c10::Half": "fp16"}
NAMES = {
    **dict.fromkeys(("_to_copy", "clone", "copy_"), "copy"),
    **dict.fromkeys(("mm", "addmm"), "mm"),
    **dict.fromkeys(("new_zeros", "fill_"), "fill"),
    **dict.fromkeys(("_cudnn_attention_forward", "scaled_dot_product_attention"), "attention"),
    **dict.fromkeys(("_cudnn_attention_backward", "scaled_dot_product_attention_backward"), "attention"),
    **dict.fromkeys(("_efficient_attention_forward", "_efficient_attention_backward"), "attention"),
    "add_": "add",
}
INSIDE = {
    "nll_loss_backward": ["fill"],
    "slice_backward": ["fill"],
    "embedding_dense_backward": ["fill"],
    "_softmax_backward_data": ["mul"],
}
"""The profiler lists these kernels apart from the operator that launched them."""
SMALL = 2**20
"""An operator on fewer elements costs only its launch."""


@cache
def steps():
    rows = (row for row in read_scenarios(MEASURED / "steps.csv") if row.carried["machine"] != "h200")
    return {row.carried["source"]: row for row in rows if "configs/" in row.scenario.model}


@cache
def operators():
    found = defaultdict(list)
    with gzip.open(MEASURED / "operators.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            if row["machine"] != "h200" and row["phase"] != "optimizer":
                found[row["run"]].append(row)
    return found


def is_written(row):
    """It is read from the config, so that no other model is captured for this."""
    return config.is_written(json.loads(Path(row.scenario.model).read_text()), bool(row.scenario.media))


def short(name):
    return NAMES.get(name := name.removeprefix("aten::"), name)


def really_run(run):
    """By (operator, elements of its largest operand, whether any is in fp32): calls, and microseconds a call."""
    calls, micros, strided = Counter(), Counter(), Counter()
    for row in operators()[run]:
        name = short(row["operator"])
        shapes, dtypes, strides = (json.loads(row[column]) for column in ("shapes", "dtypes", "strides"))
        if name == "cat":
            key = signature(name, [(sum(map(math.prod, shapes[0])), None)])
        else:
            floats = [
                (math.prod(s), DTYPES[d]) for s, d in zip(shapes, dtypes, strict=True) if d in DTYPES and s
            ]
            key = signature(name, floats)
        calls[key] += float(row["calls"])
        micros[key] += float(row["total_us"])
        dense = all(is_dense(*pair) for *pair, d in zip(shapes, strides, dtypes, strict=True) if d in DTYPES)
        sizes = {math.prod(s) for s, d in zip(shapes, dtypes, strict=True) if d in DTYPES and s}
        strided[key] += float(row["calls"]) * (not dense or len(sizes) > 1)
    return calls, micros, strided


def is_dense(shape, strides):
    return all(
        size == 1 or step == math.prod(shape[i + 1 :])
        for i, (size, step) in enumerate(zip(shape, strides, strict=True))
    )


def signature(name, operands):
    size = 0 if name in ("attention", "where") else max((elements for elements, _ in operands), default=0)
    typed = operands[:1] if name == "attention" else [] if name in ("cat", "where", "fill") else operands
    return name, float(f"{size:.3g}"), any(dtype == "fp32" for _, dtype in typed)


def written(run):
    scenario = steps()[run].scenario
    trace = resolve(scenario).job.workload.trace
    calls, strided = Counter(), Counter()

    def operands(tensors):
        own = (trace.tensors[tensor] for tensor in tensors)
        return [
            (t.elements * scenario.batch_per_gpu ** t.scale[0], t.dtype)
            for t in own
            if t.dtype in DTYPES.values() and t.shape
        ]

    for primitive in trace.primitives:
        name, copies = short(primitive.name), trace.copies_of(primitive.layer)
        reads, writes = operands(primitive.reads), operands(primitive.writes)
        if primitive.kind in ("view", "accumulate") or name == "embedding" or not primitive.launches:
            continue
        for hidden in INSIDE.get(name, ()):
            calls[signature(hidden, writes)] += copies
        if name == "slice_backward":
            moved = primitive.elements or sum(
                trace.tensors[t].elements for t in primitive.reads + primitive.writes
            )
            share = moved / trace.tensors[primitive.writes[0]].elements - 1
            name, reads, writes = "copy", [(round(writes[0][0] * share), writes[0][1])], []
        elif primitive.kind in ("elementwise", "copy") and writes:  # an operand may be a slice, or broadcast
            reads = [(writes[0][0], dtype) for _, dtype in reads]
        elif name == "sum" and primitive.elements:
            reads = [(primitive.elements * scenario.batch_per_gpu, reads[0][1])]
        key = signature(name, reads + writes if name in ("copy", "cat", "fill", "where") else reads)
        calls[key] += copies
        strided[key] += copies * primitive.strided
    return calls, strided


RUNS = [
    "llama1b.0",
    "llama1b.3",
    "llama1b.4",
    "llama1b-bf16.0",
    "llama1b-eager-attention.0",
    "llama8b-lora.0",
    "llama8b-lora.2",
    "qwen0.5b.1",
    "gpt2.0",
    "gpt2.1",
    "gemma3-1b.0",
    "qwen3-moe-6.0",
    "moonlight-6.0",
    "gpt-oss-4.0",
]


@pytest.mark.parametrize("run", RUNS)
def test_the_operators_are_those_that_cuda_ran(run):
    """Calls that are missing, or too many, are weighed by what such a call took."""
    (real, micros, real_strided), (ours, strided) = really_run(run), written(run)
    wrong = sum(abs(ours[key] - real[key]) * micros[key] / real[key] for key in real)
    assert wrong < 0.025 * micros.total()
    invented = sum(key[1] * calls for key, calls in ours.items() if key not in real and key[1] > SMALL)
    assert invented < 0.03 * sum(key[1] * calls for key, calls in ours.items())
    plain = [key for key in real if key[0] in ("mul", "add", "neg", "div", "silu", "silu_backward")]
    misflagged = sum(abs(strided[key] - real_strided[key]) * micros[key] / real[key] for key in plain)
    assert misflagged < 0.03 * micros.total()


def test_peak_memory_is_what_cuda_allocated():
    """Left out are a run whose blocks alone were compiled, and one without the fast kernels that we assume."""
    errors = [
        abs(peak_memory(resolve(row.scenario).job)[0].total / 2**20 / float(measured) - 1)
        for run, row in steps().items()
        if (measured := row.carried.get("measured_memory_mib")) and is_written(row)
        if not run.startswith(("llama1b-compiled", "qwen3-next"))
    ]
    assert len(errors) >= 39
    assert statistics.median(errors) < 0.005 and max(errors) < 0.03
