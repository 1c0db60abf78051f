"""Compiled steps against what an H200 ran and held."""

import csv
import gzip
import json
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from emulator.prediction.resolve import resolve
from emulator.scenario.file import read_scenarios
from emulator.strategies.simulate import peak_memory
from emulator.transforms.recipe import Recipe, prepared
from tests.rewrites.decoders import LLAMA, small
from tests.rewrites.measures import flops, trained, unwritten

MEASURED = Path(__file__).parents[2] / "calibration" / "gpu"
DECODERS = ["llama1b-compiled-whole.0", "qwen0.6b-compiled.0", "gpt2-compiled.0"]


@cache
def steps():
    return {row.carried["source"]: row for row in read_scenarios(MEASURED / "steps.csv")}


@cache
def compiled_operators():
    with gzip.open(MEASURED / "operators.csv.gz", "rt") as file:
        return [row for row in csv.DictReader(file) if row["run"] in DECODERS]


def really_run(run, name):
    return [row for row in compiled_operators() if row["run"] == run and name in row["operator"]]


def trace_of(run):
    return resolve(steps()[run].scenario).job.workload.trace


@pytest.mark.parametrize("run", [*DECODERS, "resnet50-compiled.0", "bert-base-compiled.0", "qwen0.6b.1"])
def test_peak_memory_is_what_cuda_allocated(run):
    """The last run is eager. Its norms of queries and keys get 16 bits from autocast."""
    if "bert" in run:
        pytest.importorskip("transformers", reason="transformers is not installed")
    row = steps()[run]
    ours = peak_memory(resolve(row.scenario).job)[0].total / 2**20
    assert ours == pytest.approx(float(row.carried["measured_memory_mib"]), rel=0.015)


@pytest.mark.parametrize("run", DECODERS)
def test_every_attention_reads_one_mask_though_nothing_is_padded(run):
    (real,), trace = really_run(run, "attention_forward"), trace_of(run)
    calls = [row for row in trace.primitives if row.kind == "attention" and row.phase == "forward"]
    (mask,) = {row.reads[-1] for row in calls}
    assert len(calls) == float(real["calls"]) and all(row.masked for row in calls)
    assert list(trace.tensors[mask].shape[1:]) in [shape[1:] for shape in json.loads(real["shapes"])]


def widths(trace):
    products = (row for row in trace.primitives if row.kind == "matmul")
    return {trace.tensors[tensor].shape[-1] for row in products for tensor in row.reads + row.writes}


def test_an_unaligned_vocabulary_is_padded():
    products = really_run("gpt2-compiled.0", "aten::mm")
    real = max(side for row in products for shape in json.loads(row["shapes"]) for side in shape)
    assert max(widths(trace_of("gpt2-compiled.0"))) == real


def test_unaligned_weights_are_copied_and_keep_their_size():
    plain = small(replace(LLAMA, hidden=1024, ffn=2730))
    trace = prepared(plain, Recipe(compile="yes"))
    assert 2736 in widths(trace) and 2730 not in widths(trace) and not unwritten(trace)
    assert (flops(trace), trained(trace)) == (flops(plain), trained(plain))
    assert 2730 in widths(prepared(plain, Recipe(torch=(2, 1), compile="yes")))


@pytest.mark.parametrize(("framework", "fused"), [(None, False), ("torchtitan", True)])
def test_only_torchtitan_compiles_a_loss_outside_the_model(framework, fused):
    """An eager loss gets logits of their own size, so they are copied from and to the padded ones."""
    plain = small(replace(LLAMA, hidden=256, vocab=1001), framework="torchtitan")
    trace = prepared(plain, Recipe(framework, compile="yes"))
    names = [row.name for row in trace.primitives]
    assert ("aten::_log_softmax" not in names) == fused and 1001 not in widths(trace) and not unwritten(trace)
    assert sum("constant_pad" in name for name in names) == (0 if fused else 3)
