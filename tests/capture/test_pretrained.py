"""Models of transformers as `from_pretrained` gives them, against real runs under torch's FLOP counter."""

import json

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import emulator
from emulator.capture.meta.capture import capture
from emulator.common.errors import InputError
from tests.capture.models import flops, scaled

transformers = pytest.importorskip("transformers", reason="transformers is not installed")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32},
    "roberta": {**SIZES, "max_position_embeddings": 34, "pad_token_id": 1},
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "wav2vec2": {
        **SIZES,
        **{"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (5, 2), "mask_time_prob": 0.3},
        **{"num_conv_pos_embeddings": 3, "num_conv_pos_embedding_groups": 1, "layerdrop": 0.9},
    },
}
HEADS = {"gpt2": "CausalLM", "roberta": "MaskedLM", "t5": "Seq2SeqLM", "wav2vec2": "CTC"}


@pytest.fixture
def pretrained(tmp_path):
    def load(kind):
        torch.manual_seed(0)
        np.random.seed(0)
        auto = getattr(transformers, f"AutoModelFor{HEADS[kind]}")
        config = transformers.AutoConfig.for_model(kind, vocab_size=40, **CONFIGS[kind])
        auto.from_config(config).save_pretrained(tmp_path)
        return auto.from_pretrained(tmp_path)

    return load


def tokens(*shape):
    return torch.full(shape, 5)


def real_flops(model, batch):
    """Of forward, with every layer."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model.eval()(**batch)
    return counter.get_total_flops()


@pytest.mark.parametrize("kind", ["gpt2", "roberta", "t5"])
def test_a_loaded_model_and_its_config_give_the_same_trace(pretrained, tmp_path, kind):
    model = pretrained(kind)
    kernels = getattr(model, "use_kernels", None)
    loaded, described = (
        capture(each, input="seq:16", batch=2) for each in (model, f"transformers:{tmp_path}")
    )
    assert loaded.parameter_count == described.parameter_count == model.num_parameters()
    assert flops(loaded) == flops(described) and not flops(loaded, "loss")
    assert any("as many tokens as the decoder" in each for each in loaded.warnings) == (kind == "t5")
    assert (model.training, getattr(model, "use_kernels", None)) == (False, kernels)


def test_a_peft_model_is_given_its_base_models_labels(pretrained):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    model = peft.get_peft_model(pretrained("t5"), peft.LoraConfig(r=2, task_type="SEQ_2_SEQ_LM"))
    prediction = emulator.predict(model=model, seq_len=16)
    assert (prediction.trained_parameters, prediction.parameters) == model.get_nb_trainable_parameters()


def test_robertas_default_input_is_one_that_it_can_take(pretrained, tmp_path):
    model, trace = pretrained("roberta"), capture(f"transformers:{tmp_path}", batch=2)
    assert (trace.input, trace.warnings) == ("seq:32", ())
    assert flops(trace, "forward") == real_flops(model, {"input_ids": tokens(2, 32)})


def test_a_sequence_past_the_position_table_gets_a_warning(pretrained):
    model = pretrained("gpt2")
    assert not capture(model, input="seq:32").warnings
    assert "past the 32 rows of transformer.wpe" in capture(model, input="seq:33").warnings[0]


def test_labels_that_come_first_are_not_taken_for_the_input(pretrained):
    trace = capture(pretrained("t5"), {"labels": tokens(2, 4), "input_ids": tokens(2, 24)})
    assert trace.input == "seq:24"


@pytest.mark.parametrize("padded", [False, True])
def test_speech_with_ctc_and_masking_keeps_every_layer_and_grows_with_its_waveform(pretrained, padded):
    def batch(length):
        mask = {"attention_mask": (torch.arange(length) < torch.tensor([[length], [300]])).long()}
        return {"input_values": torch.ones(2, length), "labels": tokens(2, 3), **(mask if padded else {})}

    model = pretrained("wav2vec2")
    drawn = np.random.get_state()[2]
    trace = capture(model, batch(400))
    assert (np.random.get_state()[2], model.config.layerdrop) == (drawn, 0.9)
    assert not any(each.unused for each in trace.parameters)
    assert any("skips 90% of its layers" in each for each in trace.warnings)
    assert flops(trace, "forward") == real_flops(model, batch(400))
    assert scaled(trace, 1, 3) == pytest.approx(scaled(capture(model, batch(1200)), 1, 1), rel=0.02)


def test_a_recording_says_what_layerdrop_and_a_cpus_dropout_do_to_it(pretrained):
    model = pretrained("wav2vec2").train()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with emulator.record(model, optimizer, steps=1, warmup=1) as recorder:
        while not recorder.done:
            model(torch.ones(2, 400), labels=tokens(2, 3)).loss.backward()
            optimizer.step()
    for words in ("Record with layerdrop=0", "memory is too high for a GPU"):
        assert any(words in each for each in recorder.trace.warnings)


def test_a_missing_package_is_not_blamed_on_the_config(tmp_path, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("\nTimmBackbone requires the timm library. Restart your runtime.")

    monkeypatch.setattr(transformers.AutoConfig, "for_model", lacking)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "detr"}))
    with pytest.raises(InputError, match=r"lacks a package .*timm library\)\. Install"):
        capture(f"transformers:{tmp_path}")
