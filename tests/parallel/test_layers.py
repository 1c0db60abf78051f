"""Tensor and expert parallelism for any trace, against DTensor as rank 0 of a fake process group."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import parallel as styles
from torch.nn import functional

import emulator
from emulator.capture.meta.capture import capture
from emulator.common.errors import InputError
from emulator.frameworks import framework_of
from emulator.parallel.layers import with_shares
from emulator.parallel.plan import found_plan
from emulator.parallel.split import Split
from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario
from emulator.trace.file import check_trace
from emulator.trace.repeats import unrolled
from tests.decoders.test_against_dtensor import Log
from tests.oracles.fake_ranks import fake_ranks
from tests.parallel.small import BATCH, IMAGE, WIDTH, Block, Vit, config, vit, work

COLUMNS, ROWS = ("attention.q", "attention.k", "attention.v", "up"), ("attention.o", "down")


def sent(trace):
    passes = [], []
    for row in unrolled(trace).primitives:
        if message := row.collective:
            passes[row.phase == "backward"].append((message.op, message.bytes, message.ranks))
    return passes


def really_sent(loss_of):
    with Log() as log:
        loss = loss_of()
        forward = len(log.sent)
        loss.backward()
    return log.sent[:forward], log.sent[forward:]


def local_shapes(model):
    weights = model.named_parameters()
    return {name: (w.to_local() if isinstance(w, DTensor) else w).shape for name, w in weights}


def shapes(trace):
    trace = unrolled(trace)
    return {weight.name: trace.tensors[weight.tensor].shape for weight in trace.parameters}


def halved(trace, framework):
    return with_shares(trace, found_plan(trace), Split(tensor=2), framework_of(framework).layers)


def stage_of(model, **fields):
    return resolve(make_scenario({"model": model, "seq_len": 16, **fields})).job.workload.trace


@pytest.mark.parametrize("shared_input", [False, True])
def test_a_vit_sends_and_holds_what_it_does_under_dtensor(shared_input):
    model = Vit()
    plan = {name: styles.ColwiseParallel() for name in COLUMNS} | {
        name: styles.RowwiseParallel() for name in ROWS
    }
    if shared_input:
        whole = (Replicate(),)
        plan["attention"] = styles.PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole)
    with fake_ranks(2):
        for block in model.blocks:
            styles.parallelize_module(block, init_device_mesh("cpu", (2,)), plan)
        labels = torch.zeros(BATCH, dtype=torch.int64)
        real = really_sent(lambda: functional.cross_entropy(model(torch.zeros(BATCH, *IMAGE)), labels))
    ours = halved(vit(), "torchtitan" if shared_input else "transformers")
    check_trace(ours)
    assert sent(ours) == real
    assert shapes(ours) == local_shapes(model)


def test_a_rank_runs_the_step_of_a_model_with_its_share_of_heads_and_width():
    narrow = Vit()
    for block in narrow.blocks:
        attention = block.attention
        attention.q, attention.k, attention.v = (nn.Linear(WIDTH, WIDTH // 2) for _ in range(3))
        attention.o = nn.Linear(WIDTH // 2, WIDTH)
        block.up, block.down = nn.Linear(WIDTH, 3 * WIDTH // 2), nn.Linear(3 * WIDTH // 2, WIDTH)

    def sizes(trace):
        rows = [row for row in trace.primitives if not row.collective and row.kind != "view"]
        return [
            (row.name, row.flops, [trace.tensors[i].bytes for i in row.reads + row.writes]) for row in rows
        ]

    assert sizes(halved(vit(), "torchtitan")) == sizes(capture(narrow, torch.zeros(BATCH, *IMAGE)))


@pytest.mark.parametrize("model_type", ["granite", "olmo2"])
def test_a_configs_own_plan_sends_what_transformers_does(model_type):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    settings = config(model_type, num_hidden_layers=4)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    ours = stage_of(settings, tp=2, framework="transformers", precision="fp32")
    with fake_ranks(2):
        mesh, ids = init_device_mesh("cpu", (2,)), torch.ones(ours.batch, 16, dtype=torch.int64)
        for path, module in model.named_modules():
            pattern = ".".join("*" if part.isdigit() else part for part in path.split("."))
            if style := ALL_PARALLEL_STYLES.get(model.tp_plan.get(pattern)):
                style.shard_param(module, "weight", mesh, config=model.config)
                style.install_forward(module, mesh, config=model.config)
        real = really_sent(lambda: model(input_ids=ids, labels=ids).loss)
    assert sent(ours) == real
    assert shapes(ours) == local_shapes(model)


def test_the_dataflow_leaves_latent_attentions_narrow_projections_and_the_router_whole():
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    latent = {
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    }
    experts = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    settings = config("deepseek_v3", num_hidden_layers=1, num_key_value_heads=4, first_k_dense_replace=0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**settings, **latent, **experts, moe_intermediate_size=32)
        )
    plan = found_plan(capture(model, input="seq:16")).styles
    assert {name.removeprefix("model.layers.0."): style for name, style in plan.items()} == {
        **dict.fromkeys(("self_attn.q_b_proj", "self_attn.kv_b_proj", "mlp.experts.gate_up_proj"), "column"),
        **dict.fromkeys(("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"), "column"),
        **dict.fromkeys(("self_attn.o_proj", "mlp.experts.down_proj", "mlp.shared_experts.down_proj"), "row"),
    }


def test_other_frameworks_divide_the_vocabulary_through_the_loss():
    pytest.importorskip("transformers", reason="transformers is not installed")
    whole, half = (stage_of(config("granite"), tp=tp, gpus=2, framework="torchtitan") for tp in (1, 2))
    assert work(half) == pytest.approx(work(whole) / 2, rel=1e-3)
    assert not any(200 in tensor.shape for tensor in half.tensors)
    assert shapes(half)["model.embed_tokens.weight"] == (200 // 2, 64)


def test_expert_ranks_hold_their_own_experts_and_exchange_each_tokens_copies():
    pytest.importorskip("transformers", reason="transformers is not installed")
    settings = config("olmoe", num_experts=8, num_experts_per_tok=2, num_key_value_heads=4)
    whole, part = (
        stage_of(settings, gpus=4, ep=ep, expert_imbalance=1, framework="torchtitan") for ep in (1, 4)
    )
    held = {name for name, shape in shapes(part).items() if shape != shapes(whole)[name]}
    assert held == {weight.name for weight in unrolled(part).parameters if weight.expert}
    assert len(held) == 8 * 2 and {shapes(part)[name][0] for name in held} == {2}
    copies = ("all-to-all", part.batch * 16 * 2 * 64 * 2, 4)
    counts = ("all-to-all", 8 * 4, 4)
    assert sent(part) == ([counts, copies, copies] * 8, [copies] * 2 * 8)
    assert work(part) == work(whole)
    assert work(stage_of(settings, gpus=4, ep=4, expert_imbalance=2)) > work(whole)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "resnet50", "tp": 2}, "no block in which one linear layer feeds another"),
        ({"model": "vit_b_16", "tp": 8}, "does not divide the 12 heads.*--tp 6"),
        ({"model": "vit_b_16", "ep": 2}, "no stacked experts"),
        ({"model": "vit_b_16", "cp": 2}, "divides a sequence of tokens, and vit_b_16 takes none"),
        ({"model": "vit_b_16", "tp": 2, "sequence_parallel": True}, "only a language model"),
        ({"model": "alexnet", "pp": 2}, "cut between blocks, and alexnet runs 0"),
        ({"model": "vit_b_16", "pp": 16}, "at most 12 stages"),
    ],
)
def test_a_split_that_cannot_exist_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InputError, match=cause):
        emulator.predict(**fields)


@pytest.mark.parametrize("framework", ["transformers", "torchtitan"])
@pytest.mark.parametrize(
    "split", [{"tp": 2, "sequence_parallel": True}, {"cp": 2}, {"tp": 2, "cp": 2}], ids=str
)
def test_a_capture_sends_and_computes_what_the_written_model_of_its_shape_does(framework, split):
    """Granite is Llama with a few more multiplications by a number, and is not written."""
    pytest.importorskip("transformers", reason="transformers is not installed")
    fields = {"framework": framework, "kernels": "eager", "fused_loss": False, "sequence_parallel": False}
    captured, written = (stage_of(config(kind), **fields | split) for kind in ("granite", "llama"))

    def per_sample(trace):
        messages = ((row.collective, trace.batch ** row.scale[0]) for row in unrolled(trace).primitives)
        return Counter((sent.op, sent.axis, sent.bytes / samples) for sent, samples in messages if sent)

    assert captured.origin == "captured" and per_sample(captured) == per_sample(written)
    assert work(captured) / captured.batch == pytest.approx(work(written), rel=0.01)
    assert captured.parameter_count == written.parameter_count


class Mixing(nn.Module):
    """A language model in whose residual stream a convolution runs along the tokens."""

    def __init__(self):
        super().__init__()
        self.table, self.along = nn.Embedding(50, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.blocks, self.head = nn.Sequential(Block()), nn.Linear(WIDTH, 50)

    def forward(self, ids):
        return self.head(self.blocks(self.along(self.table(ids).mT).mT))


@pytest.mark.parametrize("split", [Split(context=2), Split(tensor=2, sequence_parallel=True)])
def test_tokens_are_not_divided_where_a_layer_needs_them_all(split):
    trace, code = capture(Mixing(), input="seq:16"), framework_of("torchtitan").layers
    with_shares(trace, found_plan(trace, vocab=50), Split(tensor=2), code)
    with pytest.raises(InputError, match=r"along (mixes tokens|needs all of a sample's tokens)"):
        with_shares(trace, found_plan(trace, vocab=50), split, code)


def test_a_block_that_runs_on_learned_queries_is_divided_too():
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries = nn.Parameter(torch.zeros(1, 4, WIDTH))
            self.blocks = nn.Sequential(Block(), Block())

        def forward(self, x):
            return self.blocks[1](self.blocks[0](self.queries) + x).mean(1)

    whole = capture(Queries(), torch.zeros(BATCH, 4, WIDTH))
    half = halved(whole, "torchtitan")
    check_trace(half)
    assert shapes(half)["blocks.0.up.weight"] == (3 * WIDTH // 2, WIDTH)
    assert len(sent(half)[0]) == 4 and work(half) < 0.7 * work(whole)
