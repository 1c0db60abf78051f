"""What each framework does by default, what it refuses, and the ways of training that it brings."""

import re
from pathlib import Path

import pytest

import emulator
from emulator.common.errors import InputError
from emulator.frameworks import FRAMEWORKS
from emulator.strategies.simulate import simulate_whole, unrolled_job

SMALL = {"model": "llama-3.1-8b", "layers": 4, "gpu": "h100", "gpus": 1}
EXPERTS, GIB = {"experts": 8, "top_k": 2}, 2**30


def predict(**fields):
    return emulator.predict(**SMALL | fields)


def sent(op, **fields):
    spans = simulate_whole(unrolled_job(predict(**fields).job)).spans
    return sum(span.bytes for span in spans if span.name == op and span.bytes)


def flops(prediction, kind):
    trace = prediction.job.workload.trace
    return sum(row.flops * trace.copies_of(row.layer) for row in trace.primitives if row.kind == kind)


def test_no_code_outside_the_records_compares_a_frameworks_name():
    test = re.compile(rf"framework\W* (==|!=|(not )?in) \(?\"({'|'.join(FRAMEWORKS)})\"")
    files = Path(emulator.__file__).parent.rglob("*.py")
    assert [path.name for path in files if test.search(path.read_text(encoding="utf-8"))] == []


def test_trainers_fused_optimizer_lets_an_8b_model_fit_an_h200():
    job = {"model": "qwen3-8b", "gpu": "h200", "seq_len": 1024, "recompute": "full"}
    assert emulator.predict(**job).fits_memory
    assert not emulator.predict(**job, torch_version="2.6").fits_memory


def test_trainer_keeps_whole_gradients_under_accumulation_and_reduces_once():
    job = {"gpus": 8, "accumulation": 4, "layers": 16, "seq_len": 8192, "fused_loss": True}
    kept, synced = predict(**job), predict(**job, sync_each_batch=True)
    whole = 2 * kept.parameters
    assert kept.memory_parts[0]["gradients"] >= whole > 2 * synced.memory_parts[0]["gradients"]
    assert sent("reduce-scatter", **job) == pytest.approx(whole, rel=1e-3)
    assert sent("reduce-scatter", **job, sync_each_batch=True) == pytest.approx(4 * whole, rel=1e-3)


@pytest.mark.parametrize(("version", "times"), [("2.14", 1), ("2.10", 4)])
def test_hybrid_sharding_sums_across_nodes_once_a_step_in_todays_torchtitan(version, times):
    job = {
        "framework": "torchtitan",
        "gpus": 16,
        "network": "ib-200g",
        "sharding": "hybrid",
        "accumulation": 4,
    }
    shard = 4 * predict().parameters / 8
    assert sent("allreduce", **job, torch_version=version) == pytest.approx(times * shard, rel=1e-3)


def test_transformers_4_pays_for_every_expert():
    def seconds(experts, version):
        shape = {"model": "qwen3-30b-a3b", "experts": experts, "seq_len": 256, "torch_version": version}
        return predict(**shape, tuning="lora", lora_targets="all", hidden=1024).step_seconds

    assert seconds(128, "2.6") > 4 * seconds(16, "2.6")
    assert seconds(128, "2.6") > 4 * seconds(128, "2.14")


def test_compiling_changes_nothing_under_megatron():
    compiled = predict(framework="megatron", compile="yes")
    assert compiled.step_seconds == predict(framework="megatron").step_seconds
    assert any("--compile has no effect" in warning for warning in compiled.warnings)


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"framework": "torchtitan", "pp": 2, "tied": True}, {"framework": "megatron"}),
        ({"framework": "torchtitan", "tp": 16}, {"tp": 8}),
        ({"framework": "torchtitan", "tp": 4, "ep": 2, **EXPERTS}, {"ep": 4}),
        (
            {"framework": "megatron", "tp": 2, **EXPERTS, "sequence_parallel": "no"},
            {"sequence_parallel": "yes"},
        ),
        ({"framework": "megatron", "pp": 2, "virtual_stages": 2, "accumulation": 3}, {"accumulation": 4}),
        ({"framework": "deepspeed", "pp": 2}, {"framework": "torchtitan"}),
    ],
)
def test_a_layout_that_the_framework_refuses_is_refused_with_a_fix_that_works(fields, fix):
    ((name, value),) = fix.items()
    with pytest.raises(InputError, match=f"does not run .* Use --{name.replace('_', '-')} {value}"):
        predict(gpus=16, **fields)
    assert predict(gpus=16, **fields | fix).step_seconds > 0


def test_where_none_is_named_a_framework_is_assumed_that_runs_the_layout():
    answer = predict(gpus=2, pp=2, tied=True)
    assert answer.scenario["framework"] == "megatron" and "so this assumes megatron" in answer.warnings[0]
    assert "step" in str(answer)


@pytest.mark.parametrize(
    "fields", [{"objective": "dpo"}, {"document_len": 256, "seq_len": 16384}, {"gpu": "t4"}]
)
def test_a_baseline_is_taken_to_train_in_the_same_way(fields):
    measured = 1.2 * predict(**fields).step_seconds
    answer = predict(**fields, baseline_ms=1e3 * measured, baseline_gpu=fields.get("gpu"))
    assert answer.step_seconds == pytest.approx(measured, rel=1e-3)


def test_a_card_without_bf16_defaults_to_fp16():
    assert [predict(gpu=gpu).scenario["precision"] for gpu in ("t4", "a100")] == ["amp", "bf16-mixed"]


@pytest.mark.parametrize(
    ("strategy", "whole", "shared"), [("ddp", 16, 0), ("zero1", 4, 12), ("zero2", 2, 14), ("zero3", 0, 16)]
)
def test_deepspeed_holds_what_the_zero_paper_says(strategy, whole, shared):
    job = {"framework": "deepspeed", "strategy": strategy, "gpus": 8, "accumulation": 2, "seq_len": 32768}
    answer = predict(**job)
    held = sum(answer.memory_parts[0][part] for part in ("weights", "gradients", "optimizer"))
    assert held == pytest.approx((whole + shared / 8) * answer.parameters, rel=0.01)


@pytest.mark.parametrize(("strategy", "times"), [("zero1", 1), ("zero2", 3)])
def test_deepspeeds_second_stage_all_reduces_every_micro_batch(strategy, times):
    job, size = (
        {"framework": "deepspeed", "strategy": strategy, "gpus": 8, "accumulation": 3},
        2 * predict().parameters,
    )
    assert (sent("allreduce", **job), sent("allgather", **job)) == pytest.approx((times * size, size))


def test_deepspeeds_third_stage_pays_for_hooks_as_the_real_one_does():
    """benchmarks/zero_hooks.py timed them: LoRA on every projection makes them 2.2 times as long."""

    def hooks(**fields):
        job = predict(**fields, layers=4, framework="deepspeed", strategy="zero3", gpus=2).job
        spans = simulate_whole(job).spans
        return sum(
            span.end - span.start for span in spans if (span.resource, span.name) == ("host", "copy in")
        )

    assert hooks(tuning="lora", lora_targets="all") / hooks() == pytest.approx(2.2, rel=0.1)
    assert 1.2 < hooks(recompute="full") / hooks() < 1.5


def test_deepspeeds_third_stage_pays_for_the_hooks_of_every_expert_in_transformers_4():
    def hooks(experts):
        job = {"model": "qwen3-30b-a3b", "experts": experts, "hidden": 256, "torch_version": "2.6", "gpus": 2}
        spans = simulate_whole(predict(**job, framework="deepspeed", strategy="zero3").job).spans
        return sum(
            span.end - span.start for span in spans if (span.resource, span.name) == ("host", "copy in")
        )

    assert hooks(128) > 4 * hooks(16)


@pytest.mark.parametrize(("model", "warns"), [("llama-3.1-8b", False), ("mixtral-8x7b", True)])
def test_qlora_warns_only_of_experts_that_are_there(model, warns):
    answer = predict(model=model, tuning="qlora", fused_loss=True)
    assert any("experts are not quantised" in warning for warning in answer.warnings) == warns


@pytest.mark.parametrize("fields", [{"framework": "deepspeed", "strategy": "dp"}, {"offload": "activations"}])
def test_what_would_change_nothing_is_refused(fields):
    with pytest.raises(InputError, match=r"process for each GPU|no repeated blocks"):
        emulator.predict(model="vgg16", **fields)


def test_fsdp_and_zero3_are_one_anothers_names():
    assert predict(strategy="zero3").scenario["strategy"] == "fsdp"
    assert predict(strategy="fsdp", framework="deepspeed").scenario["strategy"] == "zero3"


@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_a_dpo_sample_is_two_sequences_and_a_reference_forward(tuning):
    job = {"precision": "bf16", "tuning": tuning}
    pair, plain = predict(**job, objective="dpo"), predict(**job)
    assert flops(pair, "attention") == pytest.approx(2 * flops(plain, "attention") * 4.5 / 3.5)
    weights = [answer.job.workload.weights.parameter_bytes for answer in (pair, plain)]
    assert weights[0] == weights[1] * (2 if tuning == "full" else 1)
    assert pair.tokens_per_second * pair.step_seconds == pytest.approx(2 * 2048)


def test_packed_documents_attend_as_if_they_were_samples():
    packed, apart = predict(seq_len=16384, document_len=2048), predict(batch_per_gpu=8)
    assert flops(packed, "attention") == 8 * flops(apart, "attention")
    assert packed.step_seconds == pytest.approx(apart.step_seconds, rel=0.06)
    assert packed.mfu == pytest.approx(apart.mfu, rel=0.06)


@pytest.mark.parametrize("gpus", [1, 8])
def test_offloaded_activations_move_to_the_host(gpus):
    job = {"layers": 16, "seq_len": 16384, "fused_loss": True, "tuning": "lora", "gpus": gpus}
    kept, moved = predict(**job), predict(**job, offload="activations")
    saved = kept.peak_memory_bytes - moved.peak_memory_bytes
    assert moved.host_memory_bytes / gpus * 13 / 16 < saved < moved.host_memory_bytes / gpus
    assert saved > 30 * GIB
    assert moved.step_seconds > 2 * saved / 64e9 > kept.step_seconds  # PCIe 5, down and up


def test_kinds_of_offload_combine_in_any_order():
    both = predict(offload="activations+optimizer")
    assert both.scenario["offload"] == "optimizer+activations"
    alone = (predict(offload=kind).host_memory_bytes for kind in ("optimizer", "activations"))
    assert both.host_memory_bytes == pytest.approx(sum(alone))


def test_muon_keeps_one_moment_for_the_blocks_and_pays_for_its_matmuls():
    muon, adam = (predict(optimizer=name) for name in ("muon", "fused-adam"))
    in_blocks = muon.parameters - 2 * 128256 * 4096
    saved = adam.memory_parts[0]["optimizer"] - muon.memory_parts[0]["optimizer"]
    assert saved == pytest.approx(4 * in_blocks, rel=1e-3)
    sides = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(4096, 14336)] * 3
    at_peak = 4 * 5 * sum(4 * short**2 * long + 2 * short**3 for short, long in sides) / 989e12
    assert at_peak < muon.phases["optimizer"].seconds - adam.phases["optimizer"].seconds < 2.5 * at_peak


def test_megatrons_fp8_keeps_two_more_bytes_unless_it_gathers_in_fp8():
    job = {"framework": "megatron", "precision": "fp8", "gpus": 8}
    usual, lean = predict(**job), predict(**job, fp8_param_gather=True)
    linear = usual.parameters - 2 * 128256 * 4096
    assert usual.peak_memory_bytes - lean.peak_memory_bytes == pytest.approx(2 * linear, rel=1e-3)
    assert sent("allgather", **job) - sent("allgather", **job, fp8_param_gather=True) == pytest.approx(
        linear, rel=1e-3
    )


def test_the_allocator_reserves_more_than_it_allocates_and_no_more_than_there_is():
    answers = [predict(gpus=8, layers=32, batch_per_gpu=size) for size in (1, 2, 4)]
    assert all(p.fits_memory and p.peak_memory_bytes < p.reserved_memory_bytes for p in answers)
    assert answers[-1].reserved_memory_bytes < answers[-1].memory_capacity_bytes
    assert "the allocator reserves" in str(answers[0])


@pytest.mark.parametrize(("flags", "status"), [(("--layers", "2", "--check"), 0), (("--check",), 3), ((), 0)])
def test_check_exits_with_3_if_the_job_does_not_fit(cli, flags, status):
    assert cli("predict", "--model", "llama-3.1-8b", "--gpu", "a100", *flags).status == status


def test_a_dpo_answer_counts_pairs_and_its_advice_counts_both_sequences():
    answer = predict(objective="dpo", recompute="full")
    assert "1 pair per GPU · 2,048 tokens a sequence" in str(answer)
    faster = predict(objective="dpo", recompute="none")
    assert re.search(rf"--recompute none +{faster.tokens_per_second:,.0f} tokens/s", str(answer))


def test_muon_is_never_moved_to_the_host_where_its_matmuls_would_be_free():
    with pytest.raises(InputError, match="Muon's matmuls on a CPU"):
        predict(optimizer="muon", strategy="fsdp", offload="all")
    crowded = predict(optimizer="muon", gpu="rtx-3060")
    assert not crowded.fits_memory and "Muon" in str(crowded)
    assert not any("offload" in way.changes for way in crowded.advice.suggestions)


def test_lora_finds_the_projections_of_diffusers():
    """peft's usual adapter for Stable Diffusion 1.5, of rank 4 on attention, has 797,184 weights."""
    answer = emulator.predict(model="sd15-unet", tuning="lora", lora_rank=4, lora_targets="q k v o")
    assert answer.trained_parameters == 797_184


def test_an_unknown_model_is_told_how_to_bring_its_own():
    with pytest.raises(InputError, match=r"config\.json or file\.py:factory"):
        emulator.predict(model="yolov8")


def test_a_plan_for_dpo_stays_with_a_framework_that_has_it():
    plan = emulator.plan(**SMALL | {"gpus": 2}, objective="dpo")
    assert {option.prediction.scenario["framework"] for option in plan.frontier} == {"transformers"}


def test_a_plan_for_one_gpu_names_no_traffic_between_replicas():
    text = str(emulator.plan(**SMALL, strategy="fsdp", offload="all"))
    assert "offloading" in text and "between replicas" not in text


def test_a_plan_spells_out_the_default_precision():
    assert "fp32 with TF32 convolutions" in str(emulator.plan(model="resnet18", gpu="a100", gpus=2))


def test_a_sweeps_warning_names_its_point_once(cli):
    assert "warning: 16 GPUs are taken" in cli("sweep", "--gpu", "h100", "--gpus", "8,16").err


def test_a_compiled_model_is_offloaded_block_by_block_on_one_gpu_too():
    job = {"model": "llama-3.1-8b", "offload": "all", "recompute": "full", "fused_loss": True}
    eager, compiled = (emulator.predict(**job, compile=mode).peak_memory_bytes for mode in ("no", "yes"))
    assert compiled == pytest.approx(eager, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, True),
        ({"seq_len": 1024}, False),
        ({"compile": "no"}, False),
        ({"document_len": 512}, False),
        ({"framework": "torchtitan"}, False),
    ],
)
def test_the_answer_says_where_compiling_masks_a_long_sequence(changes, warns):
    job = {"model": "llama-3.2-1b", "layers": 2, "seq_len": 8192, "compile": "yes"} | changes
    assert any("gives attention a mask" in warning for warning in emulator.predict(**job).warnings) == warns
