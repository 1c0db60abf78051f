"""Laws that every recipe obeys, on traces that need no torch."""

from collections import Counter
from itertools import groupby

import pytest
from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.graph import operators as ops
from emulator.graph.autograd import Graph
from emulator.graph.products import Linear
from emulator.models.builtin import load_builtin
from emulator.models.decoders.names import named_trace
from emulator.parallel.split import Split
from emulator.trace.schema import DTYPE_BYTES
from emulator.transforms.compiled.regions import REGION
from emulator.transforms.precision import with_precision
from emulator.transforms.recipe import Recipe, prepared
from tests.decoders.small import Part
from tests.rewrites.decoders import LLAMA, MIXTURE, small
from tests.rewrites.measures import flops, peak, saved, trained, unwritten

SPLIT = Split(tensor=2, sequence_parallel=True)
TRACES = {
    "transformers": lambda: small(dtype="fp32", attention="unfused"),
    "torchtitan": lambda: small(framework="torchtitan", split=SPLIT, fused_loss=True),
    "megatron": lambda: small(MIXTURE, replace(SPLIT, expert=2), Part(1, False, False), framework="megatron"),
}
RECIPES = [
    Recipe(autocast="bf16", recompute="selective"),
    Recipe(autocast="bf16", fp8=True, recompute="full"),
    Recipe(fp8=True, tuning="lora", compile="yes"),
    Recipe(autocast="fp16", tuning="lora", lora_targets=("all",), lora_dropout=True),
    Recipe(autocast="bf16", tuning="qlora", lora_targets=("all",), recompute="full"),
    Recipe(tuning="qlora", recompute="selective", compile="cuda-graphs", compile_cut_bytes=MIB),
]


def products(trace, phase=None):
    return [p for p in trace.primitives if p.kind == "matmul" and phase in (None, p.phase)]


def collectives(trace, phase):
    return [p.collective.op for p in trace.primitives if p.collective and p.phase == phase]


def recomputed(trace):
    """The matmuls that backward runs again, besides working out their two gradients."""
    behind = Counter(p.partner for p in products(trace, "backward"))
    return [p for p in products(trace, "forward") if behind[p.id] == 3]


def chain(layers, width, wait_after=None):
    """Linear layers with a ReLU after each."""
    g = Graph()
    x = g.mark(g.new((8, width)), "input")
    for layer in map(str, range(layers)):
        with g.module(layer, calls=0):
            x = ops.function(g, "relu", Linear(g, g.parameter("weight", (width, width)), width)(x))
            if layer == wait_after:
                g.run("aten::item", "sync", ())
    g.backward(x)
    return g.trace(name="chain", family="mlp", batch=8)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("framework", TRACES)
def test_every_tensor_is_written_before_it_is_read_and_needed_collectives_stay(framework, recipe):
    plain = TRACES[framework]()
    trace = prepared(plain, replace(recipe, framework=framework))
    assert not unwritten(trace)
    assert len({p.id for p in trace.primitives}) == len(trace.primitives)
    ready = Counter(p.writes[0] for p in trace.primitives if p.kind == "accumulate")
    assert ready == Counter(p.gradient for p in trace.parameters if p.gradient is not None)
    assert collectives(trace, "forward") == collectives(plain, "forward")
    assert all(p.reads and p.writes for p in trace.primitives if p.collective)
    if recipe.tuning == "full":
        assert Counter(collectives(trace, "backward")) >= Counter(collectives(plain, "backward"))


def test_megatron_neither_gathers_for_a_frozen_weights_gradient_nor_hides_traffic_behind_it():
    """LinearWithFrozenWeight saves no input, and its input's gradient is needed by whatever runs next."""
    plain = small(part=Part(1, False, False), framework="megatron", split=SPLIT)
    trace = prepared(plain, Recipe(framework="megatron", tuning="lora"))
    sent = [p.collective for p in trace.primitives if p.collective and p.phase == "backward"]
    assert [(each.op, each.beside) for each in sent] == [("allgather", 0), ("reduce-scatter", 0)] * 2


def test_bf16_mixed_is_amp_with_another_16_bit_type():
    plain = load_builtin("resnet18")
    amp, mixed = (with_precision(plain, each) for each in ("amp", "bf16-mixed"))
    assert [t.dtype.replace("fp16", "bf16") for t in amp.tensors] == [t.dtype for t in mixed.tensors]
    assert with_precision(amp, "bf16-mixed").tensors == mixed.tensors


def test_leaving_a_precision_removes_its_casts():
    assert peak(with_precision(small(dtype="bf16"), "fp32")) == peak(small(dtype="fp32"))
    assert peak(with_precision(with_precision(chain(3, 64), "amp"), "fp32")) == peak(chain(3, 64))


def test_collectives_send_the_type_that_autocast_gives_their_tensors():
    trace = prepared(small(dtype="fp32", split=Split(tensor=2)), Recipe(autocast="bf16"))
    sent = [p for p in trace.primitives if p.collective and p.layer.endswith("down_proj")]
    assert [p.collective.bytes for p in sent] == [192 * LLAMA.hidden * 2] * LLAMA.layers


@pytest.mark.parametrize(
    ("framework", "compile", "saves_fp8"),
    [("torchtitan", "no", False), ("torchtitan", "yes", True), ("megatron", "no", True)],
)
def test_fp8_takes_every_linear_but_the_head(framework, compile, saves_fp8):
    plain = small(framework=framework)
    trace = prepared(plain, Recipe(framework, fp8=True, compile=compile))
    for each in products(trace):  # Transformer Engine's weights are cast once a step, outside the trace
        made = [
            trace.tensors[i]
            for i in each.reads
            if trace.tensors[i].role != "parameter" or framework != "megatron"
        ]
        assert {tensor.dtype for tensor in made} == {"fp8" if "layers" in each.layer else "bf16"}
    assert flops(trace) == flops(plain)
    assert any(each.dtype == "fp8" for each in saved(trace)) == saves_fp8


def test_backward_stops_at_the_first_adapter_unless_something_wants_more():
    def reaches_first_attention(trace, **fields):
        trace = prepared(trace, Recipe(tuning="lora", lora_targets=("down",), **fields))
        return any(
            "backward" in p.name and p.kind == "attention" and ".0." in p.layer for p in trace.primitives
        )

    assert not reaches_first_attention(small())
    assert reaches_first_attention(small(), recompute="full")  # enable_input_require_grads
    assert reaches_first_attention(small(part=Part(2, embedding=False)))


@pytest.mark.parametrize(("framework", "dtype"), [("transformers", "fp32"), ("torchtitan", "bf16")])
def test_adapters_are_fp32_only_in_peft(framework, dtype):
    trace = prepared(small(framework=framework), Recipe(framework, tuning="lora", lora_rank=4))
    assert trained(trace) == LLAMA.layers * 4 * ((64 + 64) + (64 + 32))
    assert {trace.tensors[p.tensor].dtype for p in trace.parameters if p.gradient is not None} == {dtype}


def test_lora_after_autocast_is_lora_under_autocast():
    plain, recipe = small(dtype="fp32"), Recipe(tuning="lora")
    after, under = (
        prepared(with_precision(plain, "bf16-mixed"), recipe),
        prepared(plain, replace(recipe, autocast="bf16")),
    )
    assert after.precision == under.precision == "bf16-mixed"
    assert peak(after) == peak(under)


@pytest.mark.parametrize(("recompute", "passes"), [("none", 2), ("full", 3)])
def test_qlora_dequantises_in_every_pass_and_upcasts_the_rest(recompute, passes):
    plain = small()
    trace = prepared(plain, Recipe(autocast="bf16", tuning="qlora", recompute=recompute))
    assert (
        sum("dequantize" in p.name and p.layer.endswith("1.mlp.up_proj") for p in trace.primitives) == passes
    )
    assert not [each for each in saved(trace) if each.shape == (176, 64)]
    assert trace.parameter_count == plain.parameter_count + trained(trace)
    assert {(p.count is None, trace.tensors[p.tensor].dtype) for p in trace.parameters} == {
        (True, "fp32"),
        (False, "int8"),
    }


def test_torchtitan_recomputes_every_second_matmul_and_no_attention():
    trace = prepared(small(framework="torchtitan"), Recipe("torchtitan", recompute="selective"))
    assert [p.layer.rpartition(".")[2] for p in recomputed(trace)] == ["wk", "wo", "w3"] * 2
    assert sum(p.kind == "attention" for p in trace.primitives) == 2 * LLAMA.layers


@pytest.mark.parametrize("named", [True, False])
def test_selective_recomputation_saves_no_scores(named):
    plain = small(attention="unfused")
    if not named:  # as in a captured model
        primitives = [replace(p, layer=p.layer.removesuffix(".core_attention")) for p in plain.primitives]
        plain = replace(plain, modules=(), primitives=tuple(primitives))
    trace = prepared(plain, Recipe(recompute="selective"))
    scores = [sum(each.elements == 4 * 192 * 192 for each in saved(one)) for one in (plain, trace)]
    assert scores[0] and not scores[1]
    assert [p.name for p in recomputed(trace)] == ["aten::bmm"] * LLAMA.layers


def test_megatron_repeats_all_of_a_block_with_its_collectives():
    plain = small(framework="megatron", split=Split(tensor=2))
    trace = prepared(plain, Recipe("megatron", recompute="full"))
    assert flops(trace) - flops(plain) == sum(
        p.flops for p in plain.primitives if p.phase == "forward" and "layers" in p.layer
    )
    assert len(collectives(trace, "backward")) - len(collectives(plain, "backward")) == 2 * LLAMA.layers


@pytest.mark.parametrize("model", ["resnet50", "gpt2"])
def test_compiling_keeps_the_arithmetic_and_moves_fewer_bytes(model):
    def moved(trace):
        light = (p for p in trace.primitives if p.kind not in ("matmul", "convolution", "attention", "view"))
        return sum(trace.tensors[i].bytes for p in light for i in p.reads + p.writes)

    plain = with_precision(named_trace(model) or load_builtin(model), "amp")
    trace = prepared(plain, Recipe(compile="yes"))
    assert flops(trace) == flops(plain) and not unwritten(trace)
    assert moved(trace) < 0.9 * moved(plain) and peak(trace) < 1.01 * peak(plain)


def test_compiled_code_saves_the_gates_and_works_their_activation_out_again():
    wide = [
        sum(t.elements == 192 * LLAMA.ffn for t in saved(prepared(small(), Recipe(compile=c))))
        for c in ("no", "yes")
    ]
    assert wide == [4 * LLAMA.layers, 3 * LLAMA.layers]


@pytest.mark.parametrize("framework", ["transformers", "torchtitan", "megatron"])
def test_compiling_takes_no_more_memory_for_the_logits(framework):
    plain = small(replace(LLAMA, vocab=8192), SPLIT, framework=framework)
    assert peak(prepared(plain, Recipe(framework, compile="yes"))) <= peak(plain)


def test_a_compiled_chunked_loss_still_visits_every_logit():
    trace = prepared(small(framework="torchtitan", fused_loss=True), Recipe("torchtitan", compile="yes"))
    first = next(p for p in trace.primitives if p.phase == "loss" and p.kind != "view")
    assert first.elements * DTYPE_BYTES["bf16"] >= 192 * LLAMA.vocab * 2


def gradient_bursts(trace):
    kinds = (p.kind for p in trace.primitives if p.kind in ("accumulate", "matmul"))
    return [len(list(run)) for kind, run in groupby(kinds) if kind == "accumulate"]


@pytest.mark.parametrize(("cut", "expected"), [(None, [16]), (25 * MIB, [1, 7, 7, 1])])
def test_gradients_are_ready_at_the_end_of_regions_cut_as_dynamo_cuts_them(cut, expected):
    assert (
        gradient_bursts(prepared(chain(16, 1024), Recipe(compile="yes", compile_cut_bytes=cut))) == expected
    )


def test_each_block_is_a_region_under_torchtitan():
    trace = prepared(small(framework="torchtitan"), Recipe("torchtitan", compile="yes"))
    assert gradient_bursts(trace) == [2, 9, 9 + 1]  # the embedding's backward is no matmul


def test_a_cuda_graph_launches_nothing_and_ends_where_the_host_waits():
    trace = prepared(chain(4, 16, wait_after="1"), Recipe(compile="cuda-graphs"))
    paid = [p.name for p in trace.primitives if p.phase == "forward" and p.host_seconds != (0.0,)]
    assert paid == [REGION, "aten::item", REGION]


def test_measured_times_carry_over():
    plain = chain(3, 16)
    primitives = [replace(p, time_scale=2.0, host_seconds=(1e-4,)) for p in plain.primitives]
    trace = prepared(replace(plain, primitives=tuple(primitives)), Recipe(compile="yes"))
    assert {(p.time_scale, p.host_seconds) for p in trace.primitives if p.name != REGION} == {(2.0, (1e-4,))}


@pytest.mark.parametrize(
    ("recipe", "flag", "message"),
    [
        (Recipe(tuning="lora"), "--lora-targets", "Give `all`"),
        (Recipe(tuning="lora", lora_targets=("gaet",)), "--lora-targets", "'gate'"),
        (Recipe(tuning="lora", lora_rank=0), "--lora-rank", "out of range"),
        (Recipe(tuning="qlora", fp8=True), "--precision", "16 bits"),
        (Recipe(fp8=True), "--precision", "multiples of 16"),
        (Recipe(recompute="full"), "--recompute", "no repeated blocks"),
        (Recipe(recompute="selective"), "--recompute", "has none"),
    ],
)
def test_what_cannot_apply_is_refused_at_its_flag(recipe, flag, message):
    with pytest.raises(InputError, match=message) as raised:
        prepared(chain(3, 10), recipe)
    assert raised.value.where == flag


@pytest.mark.parametrize("recipe", [Recipe(tuning="lora"), Recipe(compile="yes"), Recipe(recompute="full")])
def test_a_trace_without_tensors_is_refused(recipe):
    plain = small()
    bare = tuple(replace(p, reads=(), writes=()) for p in plain.primitives)
    with pytest.raises(InputError, match=r"^--\w+: needs to know which tensors"):
        prepared(replace(plain, primitives=bare), recipe)
