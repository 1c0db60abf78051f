"""Models whose blocks differ: against transformers, and through every split and rewrite."""

import json
import re
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

import emulator
from emulator.capture.meta.capture import capture
from emulator.common.errors import InputError
from emulator.costs.table import table_of
from emulator.models.decoders import counts
from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.config import is_written
from emulator.models.decoders.names import find_decoder
from emulator.models.decoders.shapes import reshaped
from emulator.models.decoders.spec import Implementation
from emulator.parallel.split import Split
from emulator.strategies.simulate import peak_memory
from emulator.trace.repeats import unrolled
from emulator.transforms.recipe import Recipe, prepared
from tests.decoders.small import (
    MIXED,
    RECURRENT,
    Part,
    config_of,
    decoder_of,
    flops,
    listed_trace,
    real_model,
)
from tests.decoders.test_against_transformers import BATCH, LENGTH, our_peak, real_peak
from tests.decoders.test_splits import FRAMEWORKS, check_data_flow
from tests.strategies.jobs import job_of

NEWER = [*MIXED, *RECURRENT]
IDS = torch.ones(BATCH, LENGTH, dtype=torch.int64)
TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "num_attention_heads": 2}
TOWERS = {
    "gemma3": ("gemma3_text", "Gemma3", TOWER | {"num_hidden_layers": 2, "image_size": 64}),
    "llama4": ("llama4_text", "Llama4", TOWER | {"num_hidden_layers": 2, "image_size": 16}),
    "qwen3_5": ("qwen3_5_text", "Qwen3_5", TOWER | {"depth": 2, "out_hidden_size": 64}),
}


def unnumbered(name):
    """Like blocks are listed together, so their numbers differ."""
    return re.sub(r"\.\d+\.", ".", name)


@pytest.mark.parametrize("name", NEWER)
def test_parameters_have_the_real_names_and_shapes(name):
    model = real_model(config_of(name))
    decoder = decoder_of(json.loads(model.config.to_json_string(use_diff=False)) | {"id2label": None})
    assert replace(decoder, warnings=()) == decoder_of(config_of(name))
    trace = listed_trace(decoder, Implementation(length=LENGTH))
    ours = Counter(
        (unnumbered(weight.name), trace.tensors[weight.tensor].shape) for weight in trace.parameters
    )
    assert ours == Counter((unnumbered(path), weight.shape) for path, weight in model.named_parameters())


@pytest.mark.parametrize("kind", sorted({name.split()[0] for name in NEWER} - {"deepseek_v2"}))
def test_missing_keys_take_the_real_defaults(kind):
    config = {"model_type": kind, "num_hidden_layers": 4}
    assert counts.parameters(decoder_of(config)) == real_model(config).num_parameters()


@pytest.mark.parametrize("name", MIXED)
def test_the_work_is_that_of_a_capture(name):
    attention = "unfused" if name == "gpt_oss" else "flash"
    real = capture(real_model(config_of(name)), {"input_ids": IDS, "labels": IDS})
    ours = listed_trace(
        decoder_of(config_of(name)), Implementation(length=LENGTH, dtype="fp32", attention=attention)
    )
    (work, moved, _), (real_work, real_moved, _) = table_of(ours).sizes(BATCH, 1), table_of(real).sizes(1, 1)
    assert work.sum() == pytest.approx(real_work.sum(), rel=1e-3)
    assert moved.sum() == pytest.approx(real_moved.sum(), rel=0.06)
    assert table_of(ours).launches.sum() == pytest.approx(table_of(real).launches.sum(), rel=0.15)


@pytest.mark.parametrize("name", ["qwen3_next", "nemotron_h"])
def test_around_the_fast_kernels_the_work_is_that_of_a_capture(name):
    """Transformers' slow recurrence is batched matmuls and a convolution, and nothing else is."""
    real = capture(real_model(config_of(name)), {"input_ids": IDS, "labels": IDS})
    ours = listed_trace(decoder_of(config_of(name)), Implementation(length=LENGTH, dtype="fp32"))
    own = sum(
        step.flops
        for step in real.primitives
        if step.kind == "attention" or re.search(r"(:|_|add)mm", step.name)
    )
    assert flops(ours) * BATCH == own
    assert "assumed to run the fast kernels" in " ".join(ours.warnings)


@pytest.mark.parametrize("name", MIXED)
def test_peak_memory_is_the_real_one(name):
    """With unfused attention, since a CPU's fused kernel keeps its mask in another form."""
    model = real_model(config_of(name), "cpu", attn_implementation="eager", dtype=torch.bfloat16)
    trace = listed_trace(decoder_of(config_of(name)), Implementation(length=LENGTH, attention="unfused"))
    assert our_peak(trace) == pytest.approx(real_peak(model), rel=0.04)


@pytest.mark.parametrize("kind", TOWERS)
def test_an_idle_tower_counts_and_an_image_needs_a_capture(kind):
    import transformers

    text, head, vision = TOWERS[kind]
    config = {"model_type": kind, "text_config": config_of(text), "vision_config": vision}
    with torch.device("meta"):
        model = getattr(transformers, f"{head}ForConditionalGeneration")(
            transformers.AutoConfig.for_model(**config)
        )
    decoder, alone = decoder_of(config), decoder_of(config_of(text))
    assert counts.parameters(decoder) == model.num_parameters() > counts.parameters(alone)
    assert counts.model_flops_per_token(decoder, 64, False) == counts.model_flops_per_token(alone, 64, False)
    assert is_written(config) and not is_written(config, media=True)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", NEWER)
def test_ranks_and_stages_together_do_the_whole_work(name, framework):
    decoder = decoder_of(config_of(name, vocab_size=512))
    own = Implementation(
        length=64, framework=framework, kernels="fused" if framework == "megatron" else "eager"
    )
    split = Split(
        tensor=2, sequence_parallel=True, expert=2 if decoder.experts and name != "llama4_text" else 1
    )
    parts = Part(1, True, False), Part(decoder.layers - 1, False, True, 1)
    stages = [listed_trace(decoder, own, split, part) for part in parts]
    for stage in stages:
        check_data_flow(stage)
    assert 2 * sum(map(flops, stages)) == pytest.approx(flops(listed_trace(decoder, own)), rel=0.005)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(autocast="bf16", recompute="full"),
        Recipe(autocast="bf16", tuning="lora"),
        Recipe(autocast="bf16", tuning="qlora", lora_targets=("all",), recompute="full"),
        Recipe("torchtitan", fp8=True, recompute="selective", compile="yes"),
    ],
    ids=["recomputed", "lora", "qlora", "compiled"],
)
@pytest.mark.parametrize("name", ["gpt_oss", "nemotron_h"])
def test_a_rewrite_of_repeated_blocks_is_that_of_all_the_blocks(name, recipe):
    own = Implementation(length=64, framework=recipe.framework, autocast=recipe.autocast)
    compact = decoder_trace(reshaped(decoder_of(config_of(name)), {"layers": 8}), own)
    traces = unrolled(prepared(compact, recipe)), prepared(unrolled(compact), recipe)
    check_data_flow(traces[0])
    ours, listed = (
        (
            *(column.sum() for column in table_of(trace).sizes(1, 1)[:2]),
            peak_memory(job_of(trace=trace, gpus=1))[0].total,
        )
        for trace in traces
    )
    assert ours == pytest.approx(listed, rel=0.01)


def test_a_recurrent_model_refuses_context_parallelism():
    with pytest.raises(InputError, match=r"not modelled for nemotron-3-nano's recurrent layers.*cp=1"):
        emulator.predict(model="nemotron-3-nano", gpus=2, cp=2)


def test_each_further_token_costs_a_block_a_projection_and_the_head():
    own, decoder = Implementation(length=64, framework="megatron"), decoder_of(config_of("deepseek_v3"))
    plain, deeper, twice = (
        listed_trace(reshaped(decoder, shape), own) for shape in ({}, {"layers": 4}, {"mtp": 2})
    )
    check_data_flow(twice)
    assert flops(twice) - flops(plain) == 2 * (flops(deeper) - flops(plain) + 6 * 64 * 64 * (2 * 64 + 384))
    extra = deeper.parameter_count - plain.parameter_count + 2 * 64 * 64 + 3 * 64
    assert twice.parameter_count == plain.parameter_count + 2 * extra


def test_a_model_whose_default_attention_is_unfused_is_advised_to_fuse_it(cli):
    answer = cli("predict", "--model", "gpt-oss-20b", "--layers", 2, "--gpu", "h100", "--seq-len", 4096).out
    assert "unfused attention" in answer and "--attention flash" in answer


def test_another_depth_keeps_the_leading_layers_and_repeats_the_rest():
    def pattern(model, layers):
        return list(find_decoder(model, {"layers": layers}).pattern)

    assert pattern("deepseek-v3", 70) == [0] * 3 + [1] * 67
    assert pattern("gpt-oss-20b", 30) == [0, 1] * 15
    assert find_decoder("deepseek-v3", {"layers": 2}).experts == 0


def test_qlora_quantises_stacked_experts_unless_transformers_5_loads_them():
    def bytes_per_weight(**fields):
        p = emulator.predict(
            model="mixtral-8x7b", layers=2, vocab=128, tuning="qlora", precision="bf16", **fields
        )
        return round(p.job.workload.weights.parameter_bytes / p.parameters, 1)

    assert [
        bytes_per_weight(),
        bytes_per_weight(torch_version="2.6"),
        bytes_per_weight(framework="torchtitan"),
    ] == [2.0, 0.5, 0.5]


@pytest.fixture
def quantised(tmp_path):
    def predict(stored, **fields):
        config = {
            "model_type": "llama",
            "num_hidden_layers": 2,
            "vocab_size": 128,
            "quantization_config": stored,
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        return emulator.predict(model=str(tmp_path), precision="bf16", seq_len=8, **fields)

    return predict


@pytest.mark.parametrize(
    ("stored", "tuning", "size"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "lora", 0.5625),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "lora", 0.52),
        ({"quant_method": "fp8"}, "lora", 1),
        ({"quant_method": "fp8"}, "full", 2),
        ({"quant_method": "mxfp4"}, "lora", 2),
    ],
)
def test_the_stored_format_decides_the_weights_bytes(quantised, stored, tuning, size):
    p = quantised(stored, tuning=tuning)
    assert p.job.workload.weights.parameter_bytes / p.parameters == pytest.approx(size, rel=0.03)
    assert stored["quant_method"] in " ".join(p.warnings)


@pytest.mark.parametrize(
    ("stored", "fix"),
    [
        ({"quant_method": "gptq", "bits": 4}, "Use --tuning lora"),
        ({"quant_method": "aqlm"}, "unquantised model"),
    ],
)
def test_weights_that_cannot_be_trained_are_refused(quantised, stored, fix):
    with pytest.raises(InputError, match=fix):
        quantised(stored)
