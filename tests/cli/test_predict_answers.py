"""Answers that users have reported from real machines, and requests that must be refused."""

import gzip
from itertools import pairwise

import pytest

from emulator.common.files import data_folder

BY_PHASE = "--gpu k80 --gpus 2 --link pcie3 --input-on pinned --sync phase --baseline-ms 758.7"
"""A published ResNet-18 step (mengwanguc/gpufs): scatter took 6.6 to 7.0 ms, and replicate 6.2."""


@pytest.fixture
def predict(cli):
    return lambda line, *more: cli("predict", *line.split(), *more)


@pytest.mark.parametrize("phase", ["scatter", "replicate"])
def test_a_published_steps_phases(predict, phase):
    assert 4e-3 <= predict(BY_PHASE, "--json").json["phases"][phase]["seconds"] <= 9e-3


def test_a_published_steps_overhead(predict):
    answer = predict(BY_PHASE, "--versus", "gpus=1", "--json").json
    assert answer["versus"]["step_seconds"] == pytest.approx(0.7587)
    assert 10e-3 <= answer["step_seconds"] - 0.7587 <= 25e-3


def test_versus_sets_the_phases_side_by_side(predict):
    lines = predict(BY_PHASE, "--versus", "gpus=1").out.splitlines()
    rows = {line.split()[0]: line for line in lines if line.strip()}
    assert any("2 GPUs" in line and "1 GPU" in line for line in lines)
    for name in (
        "scatter",
        "replicate",
        "forward",
        "gather",
        "loss",
        "backward",
        "reduce",
        "optimizer",
        "step",
    ):
        assert rows[name].count(" ms") >= 2
    assert "759 ms" in rows["step"]


@pytest.mark.parametrize("link", ["pcie3", "pcie4", "nvlink"])
def test_densenet_gets_slower_with_more_gpus_whatever_the_link(cli, link):
    line = f"sweep --model densenet121 --global-batch 32 --gpus 1,2,4,8 --link {link} --json"
    epochs = [each["epoch_seconds"] for each in cli(*line.split()).json]
    assert len(epochs) == 4 and all(fewer < more for fewer, more in pairwise(epochs))


def test_vgg_gains_much_from_nvlink_and_densenet_next_to_nothing(predict):
    def gain(model):
        answer = predict(
            f"--model {model} --global-batch 32 --gpus 4 --link pcie3 --versus link=nvlink --json"
        ).json
        return answer["step_seconds"] / answer["versus"]["step_seconds"]

    assert gain("vgg16") > 1.5
    assert 1 <= gain("densenet121") < 1.1


def test_sixteen_thousand_gpus_get_an_answer_that_says_it_is_extrapolating(predict):
    outcome = predict(
        "--model llama-8b --strategy fsdp --gpu h100 --gpus 16384 --nodes 2048 --network ib-8x400g"
    )
    assert outcome.status == 0
    assert "16,384" in outcome.out and "reduce-scatter" in outcome.out
    assert "extrapolating" in outcome.err.lower()


def test_a_model_that_does_not_fit_is_an_answer_and_sharding_makes_it_fit(predict):
    line = "--model llama-8b --gpu h100 --gpus 8 --input seq:1024 --json --strategy"
    whole, split = predict(line, "ddp"), predict(line, "fsdp")
    assert (whole.status, whole.json["fits_memory"], whole.json["max_batch_per_gpu"]) == (0, False, 0)
    assert any("does not fit" in each for each in whole.json["warnings"])
    assert split.json["fits_memory"] and len(split.json["memory_bytes"]) == 8


def test_data_parallel_has_one_loader_and_ddp_one_per_rank(predict):
    line = "--gpus 4 --batch-per-gpu 100 --loader-ms-per-sample 50 --workers 5 --json --strategy"
    shared, own = predict(line, "dp").json, predict(line, "ddp").json
    assert shared["bottleneck"] == own["bottleneck"] == "loader"
    assert (shared["samples_per_second"], own["samples_per_second"]) == pytest.approx((100, 400))


def assert_refused(outcome, *words):
    assert (outcome.status, outcome.out) == (2, "")
    assert len(outcome.err.splitlines()) == 1 and "Traceback" not in outcome.err
    assert [each for each in words if each not in outcome.err] == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--gpu a1000", ["--gpu", "'a1000'", "Did you mean 'a100'"]),
        ("--link nvlnk", ["--link", "'nvlnk'", "Did you mean 'nvlink'"]),
        ("--model resnet5", ["--model", "Did you mean 'resnet50'"]),
        ("--gpus 0", ["--gpus", "from 1"]),
        ("--baseline-ms nan", ["--baseline-ms"]),
        ("--batch-size 32", ["--batch-per-gpu", "--global-batch"]),
        ("--strategy dp --gpus 4 --nodes 2 --network eth-25g", ["cannot span nodes", "--strategy ddp"]),
        ("--gpus 2 --nodes 4 --network eth-25g", ["--nodes", "more than 2 GPUs"]),
        ("--gpus 4 --nodes 2", ["need a network", "--network eth-25g"]),
        ("--strategy ddp --gpus 8 --global-batch 4", ["--global-batch", "at least 8"]),
        ("--strategy fsdp --gpus 8 --global-batch 4", ["--global-batch", "at least 8"]),
        ("--samples 10 --drop-last yes", ["--drop-last", "smaller batch"]),
    ],
)
def test_bad_and_impossible_requests_are_refused_with_cause_and_fix(predict, line, words):
    assert_refused(predict(line), *words)


@pytest.mark.parametrize(
    "damage",
    [
        lambda packed: packed[: len(packed) // 2],
        lambda packed: gzip.decompress(packed)[:5000],
        lambda packed: gzip.decompress(packed).replace(b'"backward"', b'"sideways"', 1),
        lambda packed: b"",
    ],
    ids=["cut archive", "cut text", "unknown value", "empty"],
)
def test_a_damaged_trace_is_named(predict, tmp_path, damage):
    path = tmp_path / "damaged.json"
    path.write_bytes(damage((data_folder("traces") / "alexnet.json.gz").read_bytes()))
    assert_refused(predict("--trace", path), str(path))
