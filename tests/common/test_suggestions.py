"""A suggestion is close in meaning, and a wrong type is bad input."""

import warnings

import pytest

import emulator
from emulator.common.errors import nearest
from emulator.common.vocabulary import our_spelling
from emulator.report.plots.pictures import new_figure, plain, render
from emulator.scenario.fields import FIELDS

NAMES = ["fp64", "workers", "epochs", "baseline_ms", "rtx-4090", "dp", "ddp", "global_batch", "model", "a40"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(each, None) for each in ("nf4", "tokens", "tp", "model_parallel", "a30")],
        *[("wrokers", "workers"), ("num_epochs", "epochs"), ("globl_bach", "global_batch")],
        ("rtx-4900", "rtx-4090"),
    ],
)
def test_only_a_slip_is_corrected(typed, meant):
    assert nearest(typed, NAMES) == meant


@pytest.mark.parametrize(("typed", "meant"), [("rtx-4900", "rtx-4090"), ("rtx-4190", None), ("h101", None)])
def test_another_number_is_another_gpu(typed, meant):
    with pytest.raises(emulator.InputError) as refusal:
        emulator.predict(gpu=typed)
    assert f"Did you mean {meant!r}" in str(refusal.value) if meant else "Did you" not in str(refusal.value)


def test_a_spelling_is_offered_only_where_it_exists():
    assert our_spelling("NF4", lambda name, value: True) == ("tuning", "qlora")
    assert our_spelling("NF4", lambda name, value: name != "tuning") is None
    term = "gradient_checkpointing"
    assert our_spelling(term, lambda name, value: True) == ("recompute", "full")
    assert our_spelling(term, lambda name, value: name == "method") == ("method", "checkpointing")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("predict --gradient_accumulation_steps 4", "--accumulation N"),
        ("predict --set world_size=4", "--gpus N"),
        ("predict --precision 16-mixed", "--precision amp"),
        ("predict --bf16", "--precision bf16"),
        ("predict --tensor-model-parallel-size 2", "--tp N"),
        ("predict --per_device_train_batch_size 2", "--batch-per-gpu N"),
        ("predict --max_seq_length 2", "--input seq:"),
        ("predict --num_hidden_layers 2", "--layers N"),
        ("predict --method fsdp", "--strategy fsdp"),
        ("predict --precision int8", "not modelled"),
        ("predict --learning-rate 1", "not modelled"),
        ("predict --gpuss 4", "Did you mean --gpus?"),
        ("list gpus --world-size 4", "--help-all lists"),
    ],
)
def test_another_tools_term_gets_ours(cli, line, advice):
    outcome = cli(*line.split())
    assert outcome.status == 2 and advice in outcome.err


@pytest.mark.parametrize(
    "value",
    [object(), b"4", len, dict, {"a": 1}, 10**5000, [[object()]]],
    ids=lambda each: type(each).__name__,
)
def test_a_wrong_type_is_bad_input(value):
    for name in FIELDS:
        for function in (emulator.predict, emulator.sweep):
            with pytest.raises(emulator.InputError):
                function(**{name: value})
    with pytest.raises(emulator.InputError):
        emulator.plan(value)


def test_labels_in_any_script_are_drawn_and_differ():
    def picture(label):
        figure = new_figure(2, 1)
        figure.add_subplot().set_yticks([0], [plain(label)])
        return render(figure, "png")

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len({picture(each) for each in ("東京", "大阪", "の")}) == 3
