"""A pipeline's stages, against modules that were cut by hand and against the whole model."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import emulator
from emulator.capture.meta.capture import capture
from emulator.parallel.stages import cut_into_stages
from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario
from emulator.trace.file import check_trace
from emulator.trace.repeats import unrolled
from tests.parallel.small import BATCH, PATCHES, WIDTH, Block, config, vit, work


def role_bytes(trace, role):
    return [tensor.bytes for tensor in trace.tensors if tensor.role == role]


def job_of(model, **fields):
    return resolve(make_scenario({"model": model, **fields})).job


def stages_of(model, **fields):
    return [stage.trace for stage in job_of(model, **fields).pipeline.stages]


def test_a_middle_stage_is_the_step_of_its_blocks_alone():
    def steps(trace):
        rows = [row for row in trace.primitives if row.layer.startswith("blocks.") and row.kind != "view"]
        return [
            (row.name, row.phase, row.flops, [trace.tensors[i].bytes for i in row.writes]) for row in rows
        ]

    class Middle(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.blocks = nn.Linear(WIDTH, WIDTH), nn.Sequential(Block(), Block())

        def forward(self, x):
            return self.blocks(self.before(x))

    middle = cut_into_stages(vit(6), 3, "megatron")[1]
    assert steps(middle) == steps(capture(Middle(), torch.zeros(BATCH, PATCHES, WIDTH)))
    assert role_bytes(middle, "input") == role_bytes(middle, "output") == [BATCH * PATCHES * WIDTH * 4]
    assert {weight.name.split(".")[1] for weight in middle.parameters} == {"2", "3"}


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("resnet50", {}),
        ("vit_b_16", {"tp": 2, "recompute": "full"}),
        (config("granite"), {"seq_len": 16, "tuning": "lora"}),
        (
            config("cohere2", sliding_window=8, num_hidden_layers=16, tie_word_embeddings=False),
            {"seq_len": 16},
        ),
    ],
)
def test_the_stages_share_out_every_weight_and_every_product(model, fields):
    pytest.importorskip("transformers", reason="transformers is not installed")
    fields |= {"framework": "torchtitan", "strategy": "fsdp", "gpus": 8}
    whole, stages = job_of(model, **fields).workload.trace, stages_of(model, pp=4, **fields)
    for stage in stages:
        check_trace(stage)
        check_trace(unrolled(stage))
        accumulated = {row.writes[0] for row in stage.primitives if row.kind == "accumulate"}
        assert accumulated == {weight.gradient for weight in stage.parameters} - {None}
    assert sum(stage.parameter_count for stage in stages) == whole.parameter_count
    for phase in ("forward", "backward"):
        assert sum(work(stage, phase) for stage in stages) == pytest.approx(work(whole, phase))
    assert max(map(work, stages)) < 0.4 * work(whole)


def test_a_decoder_receives_the_encoders_output_and_a_tied_head_has_its_own_copy():
    pytest.importorskip("transformers", reason="transformers is not installed")
    settings = {
        "model_type": "bart",
        "d_model": 32,
        "encoder_layers": 2,
        "decoder_layers": 6,
        "vocab_size": 100,
    }
    settings |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    first, *_, passing, last = stages_of(settings, pp=4, seq_len=16, precision="fp32")
    assert role_bytes(passing, "output") == [passing.batch * 16 * 32 * 4] * 2
    for stage in (first, last):
        table = next(weight for weight in stage.parameters if weight.name == "model.shared.weight")
        assert any(table.gradient in row.writes for row in stage.primitives if row.kind != "accumulate")


def test_each_cut_sends_what_crosses_it():
    """ResNet's feature maps shrink, so a later cut sends less."""
    job = job_of("resnet50", pp=4, link="1GB/s+5us", accumulation=1)
    sizes = [sum(role_bytes(stage.trace, "output")) for stage in job.pipeline.stages[:-1]]
    answer = emulator.predict(model="resnet50", pp=4, link="1GB/s+5us", accumulation=1)
    assert sizes[0] > 1.5 * sizes[-1]
    assert answer.step_seconds == pytest.approx(2 * sum(sizes) / 1e9, rel=0.25)


def test_a_captured_vit_is_split_both_ways():
    pytest.importorskip("transformers", reason="transformers is not installed")
    fields = {"model": {"model_type": "vit"}, "gpu": "h100", "batch_per_gpu": 256, "accumulation": 8}
    alone, split = emulator.predict(**fields), emulator.predict(**fields, tp=2, pp=2)
    assert (split.scenario["gpus"], split.parameters) == (4, alone.parameters)
    assert 2.5 < alone.step_seconds / split.step_seconds < 4 * 8 / 9
    assert split.peak_memory_bytes < 0.75 * alone.peak_memory_bytes


def test_a_recording_is_not_split():
    from emulator.trace.schema import Measurement

    recorded = replace(vit(), origin="recorded", measurements=(Measurement(BATCH),))
    with pytest.raises(emulator.InputError, match="a recording's times are those of the whole model"):
        emulator.predict(trace=recorded, pp=2)


def test_every_stage_makes_its_own_rotary_tables_and_holds_its_own_sinks():
    for stage in stages_of("gpt-oss-20b", pp=4, framework="megatron"):
        assert sum(row.name == "aten::cos" for row in stage.primitives) == 1
        assert sum(stage.copies_of(weight.name) for weight in stage.parameters if "sinks" in weight.name) == 6
        assert len(role_bytes(stage, "input")) == 1


def test_a_tied_weights_two_gradients_are_not_added_inside_a_stage():
    first, last = stages_of("llama-3.2-1b", pp=2, mtp=1, framework="megatron")
    for stage in (first, last):
        table = next(weight for weight in stage.parameters if "word_embeddings" in weight.name)
        makers = [row.name for row in stage.primitives if table.gradient in row.writes]
        assert makers == ["aten::embedding_dense_backward", "AccumulateGrad"]
