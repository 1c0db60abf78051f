"""Answers about language models are in tokens, and say what was assumed."""

import csv
import io
import re

import pytest
from matplotlib.figure import Figure

import emulator
from emulator.common.units import format_bytes, format_seconds
from emulator.report import causes, titles
from emulator.report.plots.scaling import scaling_figure
from emulator.report.points import fastest

SMALL = {"model": "llama", "layers": 4, "hidden": 1024, "heads": 8, "vocab": 8192, "seq_len": 1024}


def flags(**fields):
    return [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | fields).items()]


def row(text, name):
    return next(line for line in text.splitlines() if line.startswith(f"{name} "))


def test_the_answer_is_in_tokens_and_days():
    p = emulator.predict(**SMALL, gpus=2, tokens="2T")
    text, rate = str(p), 2 * 1024 / p.step_seconds
    assert f"{p.epoch_seconds / 86400:.0f}"[:2] in row(text, "job") and "days" in row(text, "job")
    assert f"{rate:,.0f}" in row(text, "tokens/s") and f"{rate / 2:,.0f} per GPU" in text
    assert "2T tokens" in text and "1,024 tokens a sequence" in text and "MFU" in text
    assert "sample" not in text.partition("Bound by")[0] + text.partition("Compute is")[2]
    assert "fetch the weights" in text or "gradients are summed" in text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"strategy": "ddp"}, ["DDP", "bf16 compute, fp32 weights", "no recomputation", "transformers"]),
        ({"precision": "bf16"}, ["bf16 compute, bf16 weights ·"]),
        ({"framework": "megatron"}, ["distributed optimizer", "bf16 weights, fp32 master copy"]),
        ({"tuning": "lora", "lora_rank": 8}, ["bf16 weights, fp32 adapters", "LoRA, rank 8 on q v"]),
        ({"tuning": "qlora", "recompute": "full"}, ["nf4 weights", "QLoRA", "full recomputation"]),
        ({"tp": 2, "pp": 2, "gpus": 8}, ["tp 2 × pp 2 × 2 replicas, 1F1B", "per replica", "torchtitan"]),
    ],
)
def test_the_title_says_how_it_is_trained(fields, words):
    title = titles.title(emulator.predict(**SMALL, **{"gpus": 2} | fields))
    assert [each for each in words if each not in title] == []


def test_other_lengths_compare_by_the_token():
    both = emulator.predict(**SMALL).versus(seq_len=4096)
    ratio = (both.second.step_seconds / 4096) / (both.first.step_seconds / 1024)
    assert both.time_ratio == pytest.approx(ratio)
    assert f"the same tokens take {ratio:.2f}×" in str(both)
    assert ratio < 1 and fastest([both.first, both.second]) is both.second


def test_a_sweep_is_in_tokens_everywhere():
    points = emulator.sweep(**SMALL, gpus=[1, 2], tokens="1B")
    assert {"job", "tokens/s", "MFU"} <= set(row(str(points), "gpus").split())
    assert f"the job in {format_seconds(fastest(points).epoch_seconds)}" in points._repr_html_()
    assert scaling_figure(points).axes[0].get_ylabel().startswith("job time")
    for kind, values in (("throughput", "tokens_per_second"), ("mfu", "mfu")):
        drawn = points.plot(kind, ax=Figure().subplots()).lines[0].get_ydata()
        assert list(drawn) == pytest.approx(
            [getattr(p, values) * (100 if kind == "mfu" else 1) for p in points]
        )


def test_memory_is_that_of_the_fullest_stage_even_in_another_node(cli):
    fields = flags(pp=2, gpus=2, nodes=2, network="ib-200g", vocab=200_000, seq_len=8192, fused_loss="no")
    answer, text = cli("predict", *fields, "--json").json, cli("predict", *fields).out
    first, last = answer["stage_memory_bytes"]
    assert last > 1.2 * first == 1.2 * answer["memory_bytes"][0]
    assert f"{format_bytes(last)} on the fullest GPU (stage 1)" in text
    assert format_bytes(first) in row(text, "        stage 0")
    assert "gathered weights" in text and "buckets" not in text and "buckets" in answer["memory_parts"][0]
    (record,) = csv.DictReader(io.StringIO(cli("predict", *fields, "--csv", "-").out))
    assert (record["memory_bytes"], record["stage_memory_bytes"]) == (str(last), f"{first} {last}")


@pytest.mark.parametrize(
    ("fields", "copies"),
    [
        ({"offload": "optimizer"}, 1),
        ({"offload": "all", "gpus": 4}, 1),
        ({"offload": "optimizer", "gpus": 4, "strategy": "ddp"}, 4),
        ({"offload": "optimizer", "gpus": 4, "nodes": 2, "network": "ib-200g"}, 0.5),
        ({"offload": "optimizer", "gpus": 8, "tp": 2, "pp": 2, "framework": "megatron"}, 1),
    ],
)
def test_offloading_keeps_sixteen_bytes_a_weight_on_the_host(fields, copies):
    """fp32 weights, gradients and Adam's two moments."""
    p = emulator.predict(**SMALL, **fields)
    assert p.host_memory_bytes == pytest.approx(16 * p.parameters * copies, rel=0.01)
    assert f"{format_bytes(p.host_memory_bytes)} of host memory" in p._repr_html_()


def test_the_links_part_is_what_a_perfect_link_would_save():
    p = emulator.predict(**SMALL | {"hidden": 4096}, gpus=2, tp=2, link="pcie3", batch_per_gpu=8)
    saved = 1 - p.estimate.of(p.job.slowed(links=1e-6)).step_seconds / p.step_seconds
    waits, largest = causes.traffic_sentences(p)
    assert int(re.search(r"(\d+)%", waits)[1]) == pytest.approx(100 * saved, abs=5)
    assert "tensor-parallel" in largest
    tied = emulator.predict(**SMALL | {"vocab": 200_000}, pp=2, tied=True, link="pcie3")
    assert "the embedding that both hold" in str(tied)


def test_named_decoders_are_listed_and_offered(cli):
    listed = {each["name"]: each["params"] for each in cli("list", "models", "--json").json}
    assert listed["llama-3.1-8b"] == 8_030_261_248 and {"llama", "gpt"} <= listed.keys()
    assert "Did you mean 'mixtral-8x7b'?" in cli("predict", "--model", "mixtrl-8x7b").err
