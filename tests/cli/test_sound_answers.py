"""No figure that is known to be wrong is given, and an answer leads with what matters."""

import random
import re

import pytest

import emulator
from emulator.common.errors import InputError
from emulator.models.decoders.names import named_models

SMALL = ("--model", "llama-3.2-1b", "--gpu", "h100")
CHOICES = {
    "seq_len": (512, 4096, "64k", "256k"),
    "gpu": ("a100", "h100", "rtx-4090", "b200", "mi300x", "l4"),
    "document_len": (None, None, 16, 1024),
    "tuning": (None, None, "lora", "qlora"),
    "precision": (None, None, "bf16", "fp8"),
    "framework": (None, "torchtitan", "megatron", "trl", "deepspeed"),
    "compile": (None, None, "yes"),
    "objective": (None, None, None, "dpo"),
    "recompute": (None, "none", "full"),
    "batch_per_gpu": (1, 8),
    "padding": (None, None, True),
    "strategy": (None, "ddp", "fsdp"),
    "mixed_precision": (None, None, None, True),
    "offload": (None, None, None, "optimizer"),
}


def seeded_answer(model, seed):
    """Draws fields until they go together."""
    draw = random.Random(f"{model} {seed}")
    for _ in range(50):
        fields = {"model": model, **{name: draw.choice(values) for name, values in CHOICES.items()}}
        try:
            return fields, emulator.predict(**fields)
        except InputError:
            continue
    raise AssertionError(f"no fields suit {model}")


@pytest.mark.parametrize("model", [model.name for model in named_models()])
def test_mfu_is_at_most_one_and_a_baseline_is_reproduced(model):
    fields, plain = seeded_answer(model, 0)
    assert 0 < plain.mfu <= 1
    step = plain.step_seconds * random.Random(model).choice((0.05, 0.7, 1.5, 3))
    try:
        answer = emulator.predict(**fields, baseline_ms=1e3 * step)
    except InputError:
        assert step < plain.step_seconds
        return
    assert answer.step_seconds == pytest.approx(step, rel=1e-4)
    assert answer.mfu is None or answer.mfu <= 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((*SMALL, "--baseline-throughput", 32000), "32000tokens/s"),
        ((*SMALL, "--baseline-ms", 1), "peak rate"),
        (("--model", "resnet50", "--baseline-ms", 2), "--baseline-input-on device"),
        (
            ("--model", "vgg16", "--gpus", 4, "--link", "1GB/s", "--baseline-gpus", 4, "--baseline-ms", 300),
            "Check --link",
        ),
    ],
)
def test_a_baseline_that_cannot_be_is_refused_with_its_fix(cli, flags, words):
    outcome = cli("predict", *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err


def test_the_fixes_that_those_refusals_name_work(cli):
    rate = cli("predict", *SMALL, "--baseline-throughput", "32000tokens/s", "--json").json[
        "tokens_per_second"
    ]
    assert rate == pytest.approx(32000)
    assert emulator.predict(model="resnet50", baseline_ms=2, baseline_input_on="device").step_seconds > 0.002


@pytest.mark.parametrize("workers", [0, 1])
def test_a_baseline_that_is_faster_than_the_loader_ran_without_it(workers):
    loader = {"loader_ms_per_sample": 4, "baseline_workers": workers, "workers": 64}
    assert emulator.predict(model="resnet50", baseline_ms=200, **loader).step_seconds == pytest.approx(
        0.2, rel=1e-3
    )


def test_an_unknown_gpu_has_no_memory_or_peak_rate_of_another(cli, tmp_path):
    flags = ("--model", "llama-3.2-1b", "--gpu", "acme-9", "--baseline-ms", 20)
    answer = cli("predict", *flags, "--json").json
    unknown = ("fits_memory", "memory_capacity_bytes", "max_batch_per_gpu", "mfu")
    assert [answer[key] for key in unknown] == [None] * 4
    assert answer["peak_memory_bytes"] > 0
    text = cli("predict", *flags, "--html", tmp_path / "page.html").out
    assert "1 × acme-9" in text
    assert "A100" not in text
    assert "needs the memory of 'acme-9'" in cli("plan", *flags, "--gpus", 2).err


@pytest.mark.parametrize("fields", [{"seq_len": "128k"}, {"seq_len": "128K"}, {"input": "seq:128k"}])
def test_a_length_in_k_is_a_power_of_two(fields):
    assert emulator.predict(model="llama-3.2-1b", **fields).scenario["input"] == "seq:131072"


def test_a_job_that_does_not_fit_says_so_before_any_time(cli):
    text = cli("predict", "--model", "llama-3.1-8b", "--gpu", "rtx-4090").out
    assert text.split("\n\n")[1].startswith("Does not fit")
    assert "oes not fit" not in cli("predict", *SMALL).out


def test_titles_name_uneven_nodes_and_no_strategy_on_one_gpu(cli):
    for flags in (SMALL, ("--model", "resnet50")):
        assert not re.search("FSDP|DataParallel", cli("predict", *flags).out.partition("\n")[0])
    assert "in 2 nodes (1 of 8 and 1 of 4)" in cli("predict", "--gpus", 12, "--network", "ib-200g").out


def test_a_speedup_above_the_gpu_count_names_its_cause(cli):
    flags = (*SMALL, "--gpus", 4, "--seq-len", 4096)
    assert cli("predict", *flags, "--json").json["speedup"] > 4.05
    assert "passes the GPU count because each GPU updates only its share" in cli("predict", *flags).out


def test_bf16_does_not_use_tensor_cores_that_take_only_fp16():
    step = {
        (gpu, precision): emulator.predict(model="bert-large", gpu=gpu, precision=precision).step_seconds
        for gpu in ("v100", "a100")
        for precision in ("fp16", "bf16")
    }
    assert step["v100", "bf16"] > 2.5 * step["v100", "fp16"]
    assert step["a100", "bf16"] == pytest.approx(step["a100", "fp16"], rel=0.05)


def test_bf16_convolutions_without_cudnn_are_refused():
    with pytest.raises(InputError, match="--precision amp"):
        emulator.predict(model="resnet18", precision="bf16-mixed", cudnn_v8=False)
