"""Megatron's published formulas, and laws that every split and stage must obey."""

from collections import Counter
from itertools import product

import pytest
from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.costs.table import table_of
from emulator.models.decoders import counts
from emulator.models.decoders.build import check_split
from emulator.models.decoders.names import find_decoder
from emulator.models.decoders.spec import Implementation
from emulator.parallel.split import Split
from emulator.trace.blocks import repeated_blocks
from emulator.trace.file import check_trace
from emulator.transforms.recipe import Recipe, prepared
from tests.decoders.small import Part, collectives, config_of, decoder_of, flops, listed_trace, saved_bytes

S, H, A, K, F, V = 512, 1024, 8, 512, 2816, 4096
X = 2 * S * H
SHAPE = {"layers": 4, "hidden": H, "heads": A, "vocab": V}
GPT = find_decoder("gpt", SHAPE)
LLAMA = find_decoder("llama", SHAPE | {"kv_heads": 4, "ffn": F})
MOE = find_decoder("llama", SHAPE | {"kv_heads": 4, "ffn": F, "experts": 8, "top_k": 2})
FRAMEWORKS = ("transformers", "torchtitan", "megatron")
MEGATRON = Implementation(length=S, framework="megatron", kernels="fused")
MIDDLE = Part(1, False, False)


def saved_per_token(decoder, implementation, split, recompute="none"):
    """In one layer."""
    recipe = Recipe(framework=implementation.framework, recompute=recompute)
    one, two = (
        saved_bytes(prepared(listed_trace(decoder, implementation, split, Part(n)), recipe)) for n in (1, 2)
    )
    return (two - one) / S


@pytest.mark.parametrize(("t", "sequence_parallel"), [(1, False), (4, False), (4, True)])
def test_megatron_saves_what_its_paper_says(t, sequence_parallel):
    """Korthikanti et al. 2022, table 2, which leaves out the norms' statistics."""
    split, own = Split(tensor=t, sequence_parallel=sequence_parallel), t if sequence_parallel else 1
    unfused, dense = replace(MEGATRON, attention="unfused"), 10 * H / own + 24 * H / t
    assert saved_per_token(GPT, MEGATRON, split) == pytest.approx(dense, rel=0.002)
    assert saved_per_token(GPT, unfused, split) == pytest.approx(dense + 5 * A * S / t, rel=0.002)
    assert saved_per_token(GPT, unfused, split, "selective") == pytest.approx(dense, rel=0.002)
    assert saved_per_token(GPT, unfused, split, "full") == 2 * H / own
    gated = 8 * H / own + (4 * H + 4 * K + 6 * F) / t
    assert saved_per_token(LLAMA, MEGATRON, split) == pytest.approx(gated, rel=0.002)


@pytest.mark.parametrize(
    ("options", "forward", "backward"),
    [
        ({}, [("allreduce", 0)], [("allreduce", 1)]),
        (
            {"sequence_parallel": True},
            [("allgather", 0), ("reduce-scatter", 0)],
            [("allgather", 0), ("allgather", 1), ("reduce-scatter", 1)],
        ),
        (
            {"sequence_parallel": True, "tensor_overlap": True},
            [("allgather", 1), ("reduce-scatter", -1)],
            [("allgather", 1), ("allgather", 1), ("reduce-scatter", 1)],
        ),
    ],
)
def test_megatrons_collectives_in_each_half_of_a_layer(options, forward, backward):
    trace = listed_trace(GPT, MEGATRON, Split(tensor=4, **options), MIDDLE)
    for phase, expected in (("forward", forward), ("backward", backward)):
        assert [(each.op, each.beside) for each in collectives(trace, phase)] == 2 * expected
    assert {(each.bytes, each.ranks, each.axis) for each in collectives(trace)} == {(X, 4, "tensor")}


def test_megatrons_loss_sums_three_floats_a_token_over_a_padded_vocabulary():
    trace = listed_trace(replace(GPT, vocab=50257), MEGATRON, Split(tensor=8))
    assert [(each.op, each.bytes) for each in collectives(trace, "loss")] == [("allreduce", 4 * S)] * 3
    assert trace.tensors[trace.parameters[0].tensor].shape == (51200 // 8, H)


def peak_activations(trace):
    rows = {}
    for row, each in enumerate(trace.primitives):
        for i in each.reads + each.writes:
            rows[i] = (
                rows.get(i, (row,))[0],
                row if trace.tensors[i].role == "activation" else len(trace.primitives),
            )
    held = [(trace.tensors[i].bytes, *span) for i, span in rows.items() if trace.tensors[i].scale[0]]
    return max(
        sum(size for size, first, last in held if first <= row <= last)
        for row in range(len(trace.primitives))
    )


@pytest.mark.parametrize(
    ("framework", "fused_loss", "t", "expected"),
    [
        ("transformers", False, 1, 12),
        ("transformers", False, 2, 12),
        ("transformers", True, 1, 0),
        ("torchtitan", False, 2, 12 / 2),
        ("torchtitan", True, 1, 12 / 8),
        ("megatron", False, 2, 6 / 2),
        ("megatron", True, 2, 2 / 2),
    ],
)
def test_bytes_per_logit(framework, fused_loss, t, expected):
    implementation = Implementation(length=S, framework=framework, fused_loss=fused_loss)
    trace = listed_trace(replace(LLAMA, vocab=2**22), implementation, Split(tensor=t), Part(0, False, True))
    assert peak_activations(trace) / (S * 2**22) == pytest.approx(expected, rel=0.02, abs=0.01)
    assert flops(trace) == 6 * S * H * 2**22 / t


SPLITS = [
    Split(),
    Split(tensor=4),
    Split(tensor=2, sequence_parallel=True, tensor_overlap=True, context=4),
]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("decoder", [GPT, LLAMA], ids=["gpt", "llama"])
def test_ranks_together_do_the_work_of_the_closed_form(decoder, framework):
    weights = decoder.layers * (
        2 * H * H + 2 * H * 128 * decoder.kv_heads + (2 + decoder.gated) * H * decoder.ffn
    )
    for split, kernels in product(SPLITS, ("eager", "fused")):
        trace = listed_trace(decoder, Implementation(length=S, framework=framework, kernels=kernels), split)
        ranks = split.tensor * split.context
        assert flops(trace, "matmul") * ranks == 6 * S * (weights + V * H)
        assert flops(trace, "attention") * ranks == decoder.layers * 3.5 * 4 * H * S * S / 2
        assert len(repeated_blocks(trace)) == decoder.layers


def check_data_flow(trace, exempt=("view",)):
    """Nothing is read before it is written, and every trained parameter gets its gradient once."""
    check_trace(trace)
    ready = {
        i for i, each in enumerate(trace.tensors) if each.role in ("input", "label", "parameter", "buffer")
    }
    for each in trace.primitives:
        assert each.kind in exempt or ready.issuperset(each.reads), each
        ready.update(each.writes)
    done = [each.writes[0] for each in trace.primitives if each.kind == "accumulate"]
    assert sorted(done) == sorted(each.gradient for each in trace.parameters if each.gradient is not None)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["gpt3-175b", "gemma-2-9b", "phi-3-mini-4k", "qwen3-30b-a3b", "qwen2.5-7b"])
def test_every_trace_flows_and_each_layer_differentiates_itself(name, framework):
    decoder = find_decoder(name, {"layers": 3})
    for split, (attention, kernels) in zip(
        SPLITS, [("unfused", "eager"), ("unfused", "fused"), ("flash", "fused")], strict=True
    ):
        split = replace(split, expert=split.tensor if decoder.experts else 1)
        implementation = Implementation(
            length=8192,
            framework=framework,
            attention=attention,
            kernels=kernels,
            fused_loss=split.context > 1,
        )
        trace = listed_trace(decoder, implementation, split)
        check_data_flow(trace)
        paths, steps = {each.path for each in trace.modules}, {each.id: each for each in trace.primitives}
        assert all(each.layer in paths for each in steps.values())
        assert all(
            steps[each.partner].layer == each.layer for each in steps.values() if each.partner is not None
        )
        assert all(each.gradient is not None for each in trace.parameters)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    "options",
    [
        {"tuning": "qlora", "lora_targets": ("all",), "recompute": "full", "autocast": "bf16"},
        {"tuning": "lora", "compile": "yes"},
        {"fp8": True, "recompute": "selective", "compile": "yes"},
    ],
    ids=["qlora", "lora", "fp8"],
)
def test_rewrites_take_every_split_and_stage(framework, options):
    for decoder, split, part in zip(
        (MOE, GPT, LLAMA), SPLITS, (Part(2), Part(2, False, True), Part(2, False, False)), strict=True
    ):
        implementation = Implementation(length=S, framework=framework, fused_loss=decoder is MOE)
        trace = listed_trace(decoder, implementation, split, part)
        # Freezing keeps every collective, even that of a frozen norm's gradient.
        check_data_flow(prepared(trace, Recipe(framework=framework, **options)), ("view", "collective"))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_stages_add_up_to_the_model(framework):
    implementation, split = (
        Implementation(length=S, framework=framework),
        Split(tensor=2, sequence_parallel=True),
    )
    parts = [Part(0, True, False), Part(3, False, False), Part(1, False, True)]
    whole, stages = (
        listed_trace(GPT, implementation, split),
        [listed_trace(GPT, implementation, split, p) for p in parts],
    )
    assert sum(map(flops, stages)) == flops(whole)
    assert sum(map(Counter, map(collectives, stages)), Counter()) == Counter(collectives(whole))
    assert sum(each.parameter_count for each in stages) == whole.parameter_count + V * H / 2
    for stage, part in zip(stages, parts, strict=True):
        check_data_flow(stage)
        for role in ["input"] * (not part.embedding) + ["output"] * (not part.head):
            assert [each.bytes for each in stage.tensors if each.role == role] == [X / 2]
    assert listed_trace(GPT, implementation, split, part=Part(3, False, False)) is stages[1]


def test_a_window_keeps_only_the_scores_that_it_shows():
    def attention_flops(kind, window, implementation=MEGATRON):
        decoder = decoder_of(config_of(kind, sliding_window=window))
        return flops(listed_trace(decoder, implementation), "attention")

    causal, shown = (
        attention_flops("mistral", None),
        sum(min(q, 64) + min(q + 1, 64) for q in range(S)) / S**2,
    )
    assert attention_flops("mistral", 64) == pytest.approx(causal * shown)
    assert attention_flops("gemma2", 64) == pytest.approx(causal * (1 + shown) / 2)
    assert attention_flops("mistral", S) == causal
    # Transformers gives PyTorch a mask instead, unless the window is longer than the sequence.
    own = Implementation(length=S)
    assert [attention_flops("mistral", window, own) / causal for window in (64, S, S + 1)] == [2, 2, 1]
    assert attention_flops("mistral", 64, replace(own, release=(4, 45))) == pytest.approx(causal * shown)


def test_context_ranks_exchange_keys_and_values():
    keys, split = 4 * S * K, Split(context=4)
    ring = listed_trace(LLAMA, MEGATRON, split, MIDDLE)
    assert [(each.op, each.bytes, each.beside) for each in collectives(ring, "forward")] == [
        ("send", keys / 4, 1)
    ] * 3
    assert sum(each.bytes for each in collectives(ring, "backward")) == keys / 4 * (3 + 4)
    gather = listed_trace(LLAMA, replace(MEGATRON, framework="torchtitan"), split, MIDDLE)
    assert [(each.op, each.bytes) for each in collectives(gather)] == [
        (op, keys / 2) for op in ("allgather", "allgather", "reduce-scatter", "reduce-scatter")
    ]
    assert {(each.axis, each.ranks) for each in collectives(ring) + collectives(gather)} == {("context", 4)}
    with pytest.raises(InputError, match="needs fused attention"):
        listed_trace(LLAMA, replace(MEGATRON, attention="unfused"), split)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("t", "imbalance"), [(1, 1.0), (1, 1.5), (2, 1.0)])
def test_expert_ranks_exchange_rows_after_the_host_has_their_counts(framework, t, imbalance):
    split = Split(tensor=t, sequence_parallel=True, expert=4, imbalance=imbalance)
    trace = listed_trace(MOE, replace(MEGATRON, framework=framework), split, MIDDLE)
    rows = 2 * S / t * imbalance
    waits = [
        each
        for each in trace.primitives
        if each.kind == "sync" or (each.collective and each.collective.axis == "expert")
    ]
    weights = [2 * 2 * S / t] * (framework == "megatron")  # it sends the router's weights apart
    sizes = [8 * 8, None, *weights, *[2 * H * rows] * 4]
    assert [each.collective and each.collective.bytes for each in waits] == sizes
    assert (
        sum(trace.tensors[each.tensor].elements for each in trace.parameters if each.expert) == 2 * 3 * H * F
    )
    grouped = [row for row, each in enumerate(trace.primitives) if "grouped" in each.name]
    assert sum(trace.primitives[row].flops for row in grouped) == 6 * rows * 3 * H * F
    assert table_of(trace).kernels(1.0, 1.0).side[grouped[0]] == pytest.approx(rows / 2)


def test_fewer_key_heads_than_ranks_are_copied_with_a_warning():
    trace = listed_trace(LLAMA, Implementation(length=S), Split(tensor=8), MIDDLE)
    assert [trace.tensors[each.tensor].shape for each in trace.parameters if "k_proj" in each.name] == [
        (128, H)
    ]
    assert "hold a copy" in trace.warnings[0]


@pytest.mark.parametrize(
    ("decoder", "length", "split", "message"),
    [
        (LLAMA, S, Split(tensor=7), "the 8 heads.*tp=8"),
        (LLAMA, S, Split(tensor=0), "tp=1"),
        (replace(LLAMA, heads=12, kv_heads=4, ffn=96), S, Split(tensor=6), "key and value heads.*tp=4"),
        (replace(LLAMA, ffn=100), S, Split(tensor=8), "width of 100.*tp=4"),
        (LLAMA, 514, Split(tensor=4, sequence_parallel=True), "514 tokens.*tp=2"),
        (LLAMA, S, Split(context=7), "cp=8"),
        (LLAMA, 2**20, Split(context=2**12), "limit.*cp=128"),
        (LLAMA, S, Split(expert=2), "no experts.*ep=1"),
        (MOE, S, Split(expert=16), "8 experts.*ep=8"),
        (MOE, S, Split(expert=2, imbalance=0.5), "1 or more"),
        (LLAMA, S, Split(tensor=2, tensor_overlap=True), "sequence_parallel"),
        (LLAMA, 10**8, Split(), "sequence length"),
    ],
)
def test_a_split_that_cannot_exist_names_the_nearest(decoder, length, split, message):
    with pytest.raises(InputError, match=message):
        check_split(decoder, length, split)


def test_mfu_counts_the_active_matrices_and_the_scores_that_causality_leaves():
    mixtral = find_decoder("mixtral-8x7b", {})
    matrices, attention = 12_879_925_248 - (32000 + 65) * 4096, 6 * 32 * 4096 * 1000
    assert counts.model_flops_per_token(mixtral, 1000, frozen=False) == 6 * matrices + attention
    assert counts.model_flops_per_token(mixtral, 1000, frozen=True) == 4 * matrices + attention


def test_megatron_gathers_once_for_all_the_projections_of_linear_attention():
    """Its GatedDeltaNet has one in_proj, where transformers has four matrices."""
    decoder = decoder_of(config_of("qwen3_5_text"))
    trace = listed_trace(decoder, MEGATRON, Split(tensor=2, sequence_parallel=True))
    sent = collectives(trace, "forward", inside="decoder.layers.0.mixer")
    assert [message.op for message in sent] == ["allgather", "reduce-scatter"]
