"""Language models as users ask about them: defaults, units, bytes per parameter, and layouts that cannot exist."""

import json
import re

import pytest

import emulator
from emulator.strategies.simulate import simulate

SMALL = {
    "model": "llama",
    "layers": 8,
    "hidden": 1024,
    "heads": 8,
    "vocab": 4096,
    "seq_len": 512,
    "gpu": "h100",
}


def predict(**fields):
    return emulator.predict(**SMALL | fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"precision": "bf16-mixed", "strategy": "fsdp", "optimizer": "fused-adam", "batch_per_gpu": 1}),
        ({"gpus": 16, "network": "ib-200g"}, {"strategy": "fsdp", "framework": "transformers", "nodes": 2}),
        ({"tp": 2, "pp": 2}, {"gpus": 4, "framework": "torchtitan", "pp_schedule": "1f1b"}),
        ({"tp": 2, "strategy": "zero1"}, {"framework": "megatron", "overlap": False, "kernels": "fused"}),
        ({"pp": 2, "virtual_stages": 2}, {"pp_schedule": "interleaved"}),
        ({"gpus": 8, "tp": 2, "global_batch": 64}, {"batch_per_gpu": 1, "accumulation": 16}),
        ({"gpus": 8, "cp": 2, "global_batch": 64, "batch_per_gpu": 4}, {"accumulation": 4}),
        ({"gpus": 8, "global_batch": 100}, {"global_batch": 104, "accumulation": 13}),
        ({"tuning": "lora", "lora_targets": "v_proj, q_proj,o"}, {"lora_rank": 16, "lora_targets": "q v o"}),
    ],
    ids=str,
)
def test_defaults(fields, expected):
    scenario = predict(**fields).scenario
    assert {name: scenario[name] for name in expected} == expected


def test_any_model_takes_both_batch_sizes():
    assert (
        emulator.predict(gpus=4, strategy="ddp", batch_per_gpu=32, global_batch=512).scenario["accumulation"]
        == 4
    )


def test_tokens_a_second_and_mfu_follow_the_step():
    p = predict(gpus=4, tp=2, batch_per_gpu=3, tokens="10M")
    assert p.tokens_per_second == pytest.approx(2 * 3 * 512 / p.step_seconds)
    assert p.epoch_seconds == pytest.approx(1e7 / p.tokens_per_second, rel=0.01)
    flops = 6 * (p.parameters - (p.scenario["vocab"] + 17) * 1024) + 6 * 8 * 1024 * 512
    assert p.mfu == pytest.approx(p.tokens_per_second * flops / (4 * 989e12))
    assert emulator.predict().tokens_per_second is emulator.predict().mfu is None


@pytest.mark.parametrize(
    ("fields", "per_parameter"),
    [
        ({"framework": "megatron", "strategy": "ddp"}, 18),
        ({"framework": "megatron", "strategy": "zero1"}, 6 + 12 / 8),
        ({"framework": "megatron", "strategy": "ddp", "precision": "amp"}, 20),
        ({"framework": "megatron", "strategy": "zero1", "precision": "amp"}, 4 + 16 / 8),
        ({"framework": "megatron", "strategy": "ddp", "offload": "optimizer"}, 6),
        ({"gpus": 1, "optimizer": "fused-adam"}, 16),
        ({"gpus": 1, "optimizer": "fused-adam", "precision": "bf16"}, 8),
        ({"gpus": 1, "optimizer": "adam-8bit", "precision": "bf16"}, 6),
    ],
    ids=str,
)
def test_bytes_per_parameter_are_those_that_the_frameworks_document(fields, per_parameter):
    p = predict(**{"gpus": 8, "seq_len": 8, "layers": 32, "hidden": 4096, "ffn": 11008} | fields)
    assert p.peak_memory_bytes / p.parameters == pytest.approx(per_parameter, rel=0.02)


def sent(p, name):
    return sum(each.bytes for each in simulate(p.job).spans if each.name == name)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_distributed_optimizer_reduces_four_bytes_and_gathers_two_once_a_step(overlap):
    p = predict(gpus=8, framework="megatron", strategy="zero1", accumulation=3, overlap=overlap)
    assert (sent(p, "reduce-scatter"), sent(p, "allgather")) == pytest.approx(
        (4 * p.parameters, 2 * p.parameters)
    )
    spans = simulate(p.job.slowed(links=100)).spans
    step = next(each for each in spans if each.phase == "optimizer" and each.track.startswith("GPU"))
    assert step.start >= max(each.end for each in spans if each.name == "reduce-scatter")
    if overlap:
        gathered = min(each.end for each in spans if each.name == "allgather")
        assert (
            next(each for each in spans if (each.phase, each.track[:3]) == ("loss", "GPU")).start >= gathered
        )


def test_fsdp_in_a_pipeline_gathers_and_reduces_once_a_step():
    p = predict(gpus=8, pp=2, accumulation=6)
    assert (sent(p, "reduce-scatter"), sent(p, "allgather")) == pytest.approx(
        (4 * p.parameters, 2 * p.parameters)
    )


def test_the_fullest_stage_decides_what_fits():
    p = predict(
        gpus=16, network="ib-200g", tp=8, pp=2, strategy="ddp", vocab=10**6, seq_len=4096, batch_per_gpu=2
    )
    assert p.stage_memory_bytes[1] == p.peak_memory_bytes > 1.5 * max(p.memory_bytes)


def test_a_group_that_leaves_its_node_pays_for_the_network():
    inside, across = (
        predict(gpus=8, gpus_per_node=size, network="eth-25g", tp=8, strategy="ddp") for size in (8, 4)
    )
    assert across.phases["tensor-parallel"].seconds > 20 * inside.phases["tensor-parallel"].seconds
    assert (inside.resources["network"], across.bottleneck) == (0, "network")


def test_a_baseline_stays_with_the_way_that_it_was_measured(cli):
    flags = [
        "--model",
        "llama-3.2-1b",
        "--seq-len",
        "512",
        "--tuning",
        "lora",
        "--baseline-throughput",
        "20000tokens/s",
    ]
    answer = cli("predict", *flags, "--versus", "recompute=full", "--json").json
    assert answer["tokens_per_second"] == pytest.approx(20_000)
    assert answer["versus"]["tokens_per_second"] < 18_000


@pytest.mark.parametrize(
    "fields",
    [
        {"gpus": 12, "tp": 8},
        {"gpus": 8, "pp": 3},
        {"pp": 16},
        {"pp": 4, "virtual_stages": 4},
        {"gpus": 6, "ep": 4, "experts": 4},
    ],
    ids=str,
)
def test_a_layout_that_cannot_exist_is_refused_with_one_that_can(fields):
    with pytest.raises(emulator.InputError) as refusal:
        predict(**fields)
    fixes = re.findall(r"--([\w-]+) (\d+)", refusal.value.message)
    assert fixes
    for name, value in fixes:
        assert predict(**fields | {name.replace("-", "_"): value}).step_seconds > 0


def test_fsdps_own_collectives_under_tensor_parallelism_are_pytorchs(tmp_path):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, parallel

    from tests.decoders.test_against_dtensor import CONFIG, LENGTH, titan_like
    from tests.oracles.fake_ranks import CollectiveLog, fake_ranks

    class Log(CollectiveLog):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return (
                NotImplemented if DTensor in types else super().__torch_dispatch__(func, types, args, kwargs)
            )

    with fake_ranks(8):
        mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
        model, ids = titan_like(mesh["tp"], False), torch.zeros(1, LENGTH, dtype=torch.int64)
        for module in (model[0], *model[1], model[3], model):
            fully_shard(module, mesh=mesh["dp"])
        with Log() as log, parallel.loss_parallel():
            torch.nn.functional.cross_entropy(model(ids)[0], ids[0]).backward()
    (path := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    job = emulator.predict(
        model=path, seq_len=LENGTH, gpus=8, tp=2, sequence_parallel=False, precision="fp32"
    ).job
    ours = [(each.name, each.bytes) for each in simulate(job).spans if each.track == "link collectives"]
    assert ours == [(each.op, each.bytes) for each in log.sent]
    assert job.mesh.placement("shard").ranks == 4


def test_a_baseline_has_the_micro_batches_and_framework_of_its_own_gpus():
    job = {"global_batch": 64, "baseline_gpus": 8, "baseline_ms": 400, "network": "ib-8x400g"}
    same, more = (predict(gpus=gpus, **job) for gpus in (8, 64))
    assert (same.step_seconds, more.scenario["baseline_accumulation"]) == (pytest.approx(0.4), 8)
    split = predict(pp=4, strategy="ddp", baseline_ms=30).scenario
    assert (split["baseline_accumulation"], split["baseline_framework"]) == (1, "transformers")
    both = {"strategy": "ddp", "batch_per_gpu": 64, "global_batch": 512, "baseline_ms": 800}
    one, eight = emulator.sweep(gpus=[1, 8], **both)
    assert one.step_seconds / eight.step_seconds == pytest.approx(eight.speedup, rel=0.1)


@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_an_offloaded_baseline_is_reproduced(offload):
    assert predict(offload=offload, baseline_ms=200).step_seconds == pytest.approx(0.2, rel=1e-4)


def test_hybrid_sharding_keeps_every_rank_and_keeps_experts_gathers_in_the_node():
    hybrid = {"sharding": "hybrid", "network": "eth-10g"}
    mesh = predict(gpus=24, pp=2, **hybrid).job.mesh
    assert mesh.shard * mesh.replica * mesh.pipeline == 24
    spans = simulate(predict(gpus=16, experts=8, ep=4, **hybrid).job).spans
    assert {each.resource for each in spans if each.name == "allgather"} == {"link"}


def test_experts_are_not_padded_to_the_ranks():
    p = predict(gpus=16, experts=4, ep=4, network="ib-200g")
    assert p.memory_parts[0]["weights"] == pytest.approx(4 * p.parameters / 16, rel=0.02)


def test_gpipe_keeps_every_micro_batch_even_where_a_short_step_peaks_in_the_optimizer():
    fields = {"pp": 2, "pp_schedule": "gpipe", "recompute": "full", "seq_len": 64, "strategy": "fsdp"}
    many, more = (predict(accumulation=count, **fields).stage_memory_bytes[0] for count in (20_000, 30_000))
    assert more - many >= 10_000 * 4 * 64 * 1024 * 2  # each layer's input


def test_a_send_crosses_the_network_if_any_of_its_pairs_does():
    assert predict(gpus=12, pp=2, network="eth-1g").job.mesh.between_stages(0, 1).nodes == 2


def test_one_slow_gpu_slows_one_stage():
    fields = {"pp": 4, "accumulation": 1, "batch_per_gpu": 64, "optimizer": "none"}
    assert 1.1 < predict(slow_gpu=2, **fields).step_seconds / predict(**fields).step_seconds < 1.4


BARE_ENDS = {"layers": 6, "pp": 4, "virtual_stages": 2, "gpus": 8, "framework": "torchtitan"}


@pytest.mark.parametrize("fields", [{"recompute": "full"}, {"precision": "fp8"}])
def test_stages_may_hold_only_the_embedding_or_the_head(fields):
    plain, changed = predict(**BARE_ENDS), predict(**BARE_ENDS, **fields)
    assert changed.step_seconds != plain.step_seconds
    assert not any("repeated blocks" in each for each in changed.warnings)


def test_a_stage_with_nothing_to_train_is_refused():
    with pytest.raises(emulator.InputError, match="no adapter to train"):
        predict(**BARE_ENDS, tuning="lora")


@pytest.mark.parametrize("model", ["resnet18", "alexnet"])
@pytest.mark.parametrize("idle", [{"virtual_stages": 3}, {"pp_schedule": "gpipe"}, {"ep_overlap": True}])
def test_options_of_a_split_change_nothing_in_any_model_that_is_not_split(model, idle):
    plain, other = (emulator.predict(model=model, **fields) for fields in ({}, idle))
    assert (other.step_seconds, other.parameters) == (plain.step_seconds, plain.parameters)
    assert other.scenario == plain.scenario
    assert any("no effect without" in warning for warning in other.warnings)


@pytest.mark.parametrize(("gpus", "tp"), [(8, 3), (8, 5), (6, 4), (12, 8)])
def test_every_fix_for_a_degree_that_does_not_divide_the_gpus_works(gpus, tp):
    asked = SMALL | {"gpus": gpus, "tp": tp}
    with pytest.raises(emulator.InputError, match="do not divide") as refused:
        emulator.predict(**asked)
    fixes = dict(re.findall(r"--(\w+) (\d+)", refused.value.message))
    assert int(fixes["tp"]) > 1
    for name, value in fixes.items():
        assert emulator.predict(**asked | {name: value}).step_seconds > 0
