"""The rewrites against transformers, peft, bitsandbytes and Inductor themselves."""

import pytest

pytest.importorskip("peft", reason="peft is not installed")

import torch

from emulator.capture.meta.capture import capture
from emulator.trace.file import check_trace
from emulator.transforms.recipe import Recipe, prepared
from tests.rewrites.decoders import small
from tests.rewrites.measures import flops, peak, trained
from tests.rewrites.real import (
    BATCH,
    LENGTH,
    RANK,
    SHAPE,
    batch,
    captured,
    in_four_bits,
    language_model,
    real_peak,
    with_peft,
)


def lora(*targets, **fields):
    return Recipe(**{"tuning": "lora", "lora_rank": RANK, "lora_targets": targets, **fields})


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("llama", "q v", None),
        ("llama", "k o gate down", ["k_proj", "o_proj", "gate_proj", "down_proj"]),
        ("llama", "all", "all-linear"),
        ("gpt2", "q v", None),
        ("gpt2", "o up", ["attn.c_proj", "c_fc"]),
        ("qwen3_moe", "all", "all-linear"),
        ("qwen3_moe", "q down", ["q_proj", "down_proj"]),
    ],
)
def test_peft_trains_as_many_parameters(kind, ours, theirs):
    with torch.device("meta"):
        expected, everything = with_peft(language_model(kind, "bf16"), theirs).get_nb_trainable_parameters()
    trace = prepared(captured(kind, "bf16"), lora(*ours.split()))
    assert (trained(trace), trace.parameter_count) == (expected, everything)


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [("llama", "q v", None), ("llama", "down", ["down_proj"]), ("qwen3_moe", "all", "all-linear")],
)
def test_a_capture_of_the_peft_model_has_the_same_flops_and_weights(kind, ours, theirs):
    with torch.device("meta"):
        real = capture(with_peft(language_model(kind, "bf16"), theirs), batch())
    trace = prepared(captured(kind, "bf16"), lora(*ours.split()))
    for phase in ("forward", "backward"):
        assert flops(trace, phase) == pytest.approx(flops(real, phase), rel=0.01)
    sizes = [sorted(each.tensors[p.tensor].bytes for p in each.parameters) for each in (trace, real)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_captured_mixture_multiplies_each_token_by_its_chosen_experts(kind):
    trace = captured(kind, "fp32")
    check_trace(trace)
    per_expert = 3 * SHAPE["hidden_size"] * SHAPE["intermediate_size"]
    weights = SHAPE["num_hidden_layers"] * SHAPE["num_experts_per_tok"] * per_expert
    assert (
        sum(p.flops for p in trace.primitives if p.layer.endswith("experts")) == 6 * BATCH * LENGTH * weights
    )


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("autocast", [None, "bf16"])
@pytest.mark.parametrize(("tuning", "dtype"), [("full", "fp32"), ("lora", "bf16")])
@pytest.mark.parametrize(("theirs", "ours"), [("sdpa", "flash"), ("eager", "unfused")])
def test_peak_memory_is_that_of_a_real_step(theirs, ours, tuning, dtype, autocast, recompute):
    model = language_model("llama", dtype, theirs)
    real = real_peak(with_peft(model) if tuning == "lora" else model, bool(autocast), recompute == "full")
    recipe = lora("all", tuning=tuning, autocast=autocast, recompute=recompute)
    for trace in (captured("llama", dtype, theirs), small(dtype=dtype, attention=ours, keeps_logits=True)):
        assert peak(prepared(trace, recipe)) == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("autocast", [None, "bf16"])
def test_dropout_on_the_adapters_adds_the_operators_and_the_memory_that_it_does_in_peft(autocast):
    def measures(trace):
        names = ("aten::native_dropout", "aten::native_dropout_backward")
        return [sum(row.name == name for row in trace.primitives) for name in names], peak(trace)

    with torch.device("meta"):
        models = [with_peft(language_model("llama", "bf16"), lora_dropout=share) for share in (0.0, 0.1)]
    real = [measures(prepared(capture(model, batch()), Recipe(autocast=autocast))) for model in models]
    recipes = (lora("all", autocast=autocast, lora_dropout=drops) for drops in (False, True))
    ours = [measures(prepared(captured("llama", "bf16"), recipe)) for recipe in recipes]
    assert [counts for counts, _ in ours] == [counts for counts, _ in real]
    assert ours[1][1] - ours[0][1] == pytest.approx(real[1][1] - real[0][1], rel=0.05)
    assert ours[1][1] > 1.03 * ours[0][1]


@pytest.mark.parametrize("autocast", [None, "bf16"])
def test_qloras_peak_memory_is_that_of_a_real_step(autocast):
    pytest.importorskip("bitsandbytes", reason="bitsandbytes is not installed")
    real = real_peak(with_peft(in_four_bits(language_model(dtype="bf16"))), bool(autocast))
    assert peak(prepared(small(), lora("all", tuning="qlora", autocast=autocast))) == pytest.approx(
        real, rel=0.05
    )


def test_four_bit_weights_take_the_bytes_that_bitsandbytes_gives_them():
    functional = pytest.importorskip("bitsandbytes.functional", reason="bitsandbytes is not installed")
    packed, state = functional.quantize_4bit(torch.ones(176, 64), quant_type="nf4", compress_statistics=True)
    trace = prepared(small(), lora("q", tuning="qlora"))
    weight = next(each for each in trace.parameters if each.name.endswith("up_proj.weight"))
    real = packed.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes
    assert (weight.count, trace.tensors[weight.tensor].bytes) == (176 * 64, pytest.approx(real, abs=4))


@pytest.mark.filterwarnings("ignore")
def test_fused_kernels_move_the_bytes_that_inductors_do():
    pytest.importorskip("triton", reason="triton is not installed")
    from tests.rewrites.inductor import inductor_bytes, our_bytes

    layer = language_model(dtype="bf16").model.layers[0]
    model, x = torch.nn.Sequential(layer.input_layernorm, layer.mlp), torch.ones(2, 256, 64).bfloat16()
    trace = capture(model, x, loss=torch.sum)
    theirs = sum(inductor_bytes(model, lambda compiled: compiled(x).sum()))
    assert sum(our_bytes(prepared(trace, Recipe(compile="yes")))) == pytest.approx(theirs, rel=0.25)
    assert sum(our_bytes(trace)) > 1.5 * theirs
