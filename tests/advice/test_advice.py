import shlex

import pytest

import emulator
from emulator.studies import advice as advising

QUESTIONS = {
    "input copy": "--gpus 4 --link nvlink",
    "link": "--model vgg16 --gpu rtx-3090 --gpus 2 --batch-per-gpu 8",
    "host": "--model densenet121 --gpus 4 --global-batch 32",
    "baseline": "--gpu v100 --gpus 4 --link pcie3 --baseline-ms 120",
    "baseline epoch": "--gpus 4 --global-batch 32 --baseline-epoch 9s",
    "loader": "--gpus 2 --strategy ddp --loader-ms-per-sample 2 --workers 1",
    "loader and baseline": "--gpus 2 --loader-ms-per-sample 0.5 --workers 2 --cpu-cores 8 --baseline-ms 60",
    "network": "--model bert-base --gpus 4 --nodes 2 --network eth-1g",
    "node size": "--model bert-base --gpus-per-node 2 --nodes 4 --network eth-1g",
    "uneven nodes": "--model vgg16 --gpus-per-node 4+2 --network eth-1g",
    "method": "--gpus 4 --method checkpointing --baseline-ms 60",
    "memory": "--model gpt2 --gpus 4 --batch-per-gpu 16",
    "memory and baseline": "--model resnet50 --gpu t4 --batch-per-gpu 512 --baseline-ms 4000",
    "weights": "--model llama-1b --input seq:128 --gpu t4 --gpus 8",
}


def pairs(flags):
    words = shlex.split(flags)
    return dict(zip(words[::2], words[1::2], strict=True))


def ask(cli, flags):
    outcome = cli("predict", "--json", *(word for pair in flags.items() for word in pair))
    assert outcome.status == 0, outcome.err
    return outcome.json


def time_of(answer):
    return answer["epoch_seconds"] or 1 / answer["samples_per_second"]


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_each_suggestion_gives_what_predict_gives_with_its_flags(cli, question):
    first = ask(cli, pairs(question))
    suggestions = first["advice"]["suggestions"]
    assert 1 <= len(suggestions) <= 3
    text = cli("predict", *question.split()).out
    for each in suggestions:
        changed = ask(cli, pairs(question) | pairs(each["flags"]))
        assert changed["fits_memory"]
        assert changed["step_seconds"] == pytest.approx(each["step_seconds"], rel=1e-9)
        assert 1 - time_of(changed) / time_of(first) == pytest.approx(each["time_saved"], abs=1e-9)
        assert each["time_saved"] >= 0.03 or not first["fits_memory"]
        line = next(line for line in text.splitlines() if line.startswith(f"  {each['flags']}  "))
        saved = each["time_saved"]
        assert (f"{abs(saved):.0%} " if saved > -1 else f"{1 - saved:.1f}× ") in line
    assert [each["time_saved"] for each in suggestions] == sorted(
        (e["time_saved"] for e in suggestions), reverse=True
    )


@pytest.mark.parametrize(
    ("question", "flag"),
    [
        ("input copy", "--input-on pinned"),
        ("link", "--link nvlink"),
        ("host", "--strategy ddp"),
        ("loader", "--workers"),
        ("network", "--network eth-100g"),
        ("baseline epoch", "--baseline-batch 32"),
        ("memory", "--loss-in-model yes"),
        ("weights", "--strategy fsdp"),
    ],
)
def test_the_remedy_suits_the_cause(cli, question, flag):
    assert flag in cli("predict", *QUESTIONS[question].split()).out


def test_a_larger_batch_is_suggested_only_while_it_fits(monkeypatch):
    monkeypatch.setattr(advising, "WORTHWHILE", -1.0)
    most = emulator.predict(gpu="t4").max_batch_per_gpu

    def doubled(batch):
        suggestions = emulator.predict(gpu="t4", batch_per_gpu=batch).advice.suggestions
        return any("batch_per_gpu" in each.changes for each in suggestions)

    assert doubled(most // 2)
    assert not doubled(most // 2 + 1)


def test_it_says_when_more_gpus_are_slower(cli):
    fields = {"model": "densenet121", "global_batch": 32}
    four = emulator.predict(gpus=4, **fields)
    assert emulator.predict(gpus=four.advice.fastest_gpus, **fields).epoch_seconds < four.epoch_seconds
    assert "More GPUs make this slower" in str(four)
    assert "More GPUs" not in cli("predict", "--gpus", 4, "--strategy", "ddp").out


def test_it_says_when_a_faster_link_buys_nothing():
    fields = {"model": "resnet50", "gpus": 2, "strategy": "ddp", "input_on": "device"}
    fast, slow = (emulator.predict(link=link, **fields) for link in ("nvlink", "200MB/s"))
    assert "would buy next to nothing" in str(fast)
    assert "would buy next to nothing" not in str(slow)
    instant = emulator.predict(link="1000TB/s", **fields)
    assert slow.advice.most_saved_by_link == pytest.approx(
        1 - instant.epoch_seconds / slow.epoch_seconds, abs=0.02
    )


def test_a_link_that_the_gpu_is_not_sold_with_is_not_suggested():
    p = emulator.predict(model="vgg16", gpu="rtx-4090", gpus=2, batch_per_gpu=8)
    assert p.advice.most_saved_by_link > 0.1
    assert not any("link" in each.changes for each in p.advice.suggestions)


def test_a_job_that_nothing_makes_fit_says_so():
    fields = {"model": "llama-3.1-70b", "gpu": "a100-80gb", "seq_len": 512}
    p = emulator.predict(**fields)
    assert p.advice.suggestions == ()
    assert "No single change" in str(p)
    assert [each.changes["tuning"] for each in p.advice.changing_result] == ["qlora"]
    assert f"{p.advice.more_gpus.changes['gpus']} GPUs would hold it" in str(p)
    assert emulator.predict(**fields, **p.advice.more_gpus.changes).fits_memory
    # Sixteen bytes a parameter: 13.3 GPUs' worth, before any activation.
    assert p.advice.more_gpus.changes["gpus"] in (16, 32)


LLAMA = "--model llama --layers 4 --hidden 4096 --heads 32 --kv-heads 8 --ffn 14336 --vocab 128256"


def test_remedies_are_combined_and_keep_what_is_learned(cli):
    question = pairs(
        f"{LLAMA} --tuning lora --gpu t4 --gpus 2 --seq-len 16384 --batch-per-gpu 2 --fused-loss yes"
    )
    first = ask(cli, question)
    advice = first["advice"]
    assert {"recompute", "batch_per_gpu"} <= advice["suggestions"][0]["changes"].keys()
    for each in advice["suggestions"] + advice["changing_result"]:
        changed = ask(cli, question | pairs(each["flags"]))
        assert (changed["fits_memory"], changed["peak_memory_bytes"]) == (True, each["peak_memory_bytes"])
        assert changed["scenario"]["global_batch"] == 4
        assert "fused_loss" not in each["changes"]
        same = all(
            changed["scenario"][name] == first["scenario"][name] for name in ("input", "tuning", "precision")
        )
        assert same == (each in advice["suggestions"])
        assert 1 - first["tokens_per_second"] / changed["tokens_per_second"] == pytest.approx(
            each["time_saved"]
        )
    assert "With the first, the link between the GPUs takes" in cli("predict", *sum(question.items(), ())).out


@pytest.mark.parametrize(
    ("question", "change"),
    [
        ("--tuning lora --gpus 2 --link pcie3", {"strategy": "ddp"}),
        ("--recompute full", {"recompute": "none"}),
        ("--seq-len 256 --global-batch 8", {"batch_per_gpu": 8}),
        ("--tp 2 --link pcie4 --framework megatron --batch-per-gpu 8", {"tp_overlap": True}),
        ("--framework megatron --gpus 2 --link pcie5 --batch-per-gpu 8", {"overlap": True}),
        ("--pp 2 --global-batch 8 --batch-per-gpu 4 --framework megatron --vocab 1024", {"batch_per_gpu": 2}),
        ("--pp 2 --global-batch 2 --framework megatron --vocab 1024", {"virtual_stages": 3}),
    ],
)
def test_a_language_model_that_fits_is_told_what_would_help(question, change):
    fields = {name[2:]: value for name, value in (pairs(f"{LLAMA} --gpu h100") | pairs(question)).items()}
    suggested = [each.changes for each in emulator.predict(**fields).advice.suggestions]
    assert any(each.keys() == change.keys() for each in suggested), suggested
    assert change in suggested or "batch_per_gpu" in change


def test_fewer_gpus_still_hold_whole_copies():
    fields = {name[2:]: value for name, value in pairs(LLAMA).items()}
    p = emulator.predict(**fields, tp=2, pp=2, gpus=12, gpus_per_node=4, network="eth-1g", global_batch=12)
    assert p.advice.fastest_gpus == 4


def test_advice_costs_nothing_until_it_is_read(cli, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(advising, "_tried", lambda *arguments: calls.append(arguments) or [])
    (tmp_path / "rows.csv").write_text("gpus\n2\n4\n")
    p = emulator.predict(gpus=4)
    emulator.sweep(gpus=[2, 4])
    assert "advice" not in cli("predict", "--scenarios", tmp_path / "rows.csv", "--json").json[0]
    assert "advice" not in cli("sweep", "--gpus", "2,4", "--json").json[0]
    assert not calls
    assert p.advice is p.advice
    assert calls


@pytest.mark.parametrize(
    ("question", "remedy", "offered"),
    [
        ("--model vit_b_16 --gpu a100", "--precision tf32", True),
        (
            "--model vit_b_16 --gpu a100 --baseline-ms 700",
            "--precision tf32 --baseline-precision default",
            True,
        ),
        ("--model vit_b_16 --gpu v100", "--precision", False),
        ("--model vgg16 --gpu a100 --precision amp", "--precision", False),
        ("--model resnet50 --gpus 2 --batch-per-gpu 16 --cudnn-benchmark yes", "--cudnn-v8 no", True),
        ("--gpus 2 --precision bf16-mixed --cudnn-benchmark yes", "--cudnn-benchmark no", True),
        ("--model resnet50 --gpus 2 --batch-per-gpu 16 --precision bf16-mixed", "--cudnn-v8", False),
    ],
)
def test_switches_of_pytorch_are_advised_where_they_help(cli, question, remedy, offered):
    suggestions = ask(cli, pairs(question))["advice"]["suggestions"]
    found = [suggestion for suggestion in suggestions if suggestion["flags"].startswith(remedy)]
    assert bool(found) == offered
    for suggestion in found:
        followed = ask(cli, pairs(question) | pairs(suggestion["flags"]))
        assert followed["step_seconds"] == pytest.approx(suggestion["step_seconds"])
