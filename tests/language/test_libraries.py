"""What `torch_version` changes for a decoder, one field at a time, and what only decoders read."""

import numpy as np
import pytest

import emulator
from emulator.costs.split import copies_share
from emulator.strategies.simulate import simulate
from emulator.trace.repeats import unrolled

SMALL = {"model": "llama-3.1-8b", "layers": 4, "gpu": "a100-80gb", "gpus": 1}


def predict(**fields):
    return emulator.predict(**{**SMALL, **fields})


def test_the_first_flash_attention_matters_on_long_sequences_only():
    def slowdown(length):
        old, new = (predict(seq_len=length, framework="torchtitan", torch_version=v) for v in ("2.0", "2.2"))
        return old.step_seconds / new.step_seconds

    assert slowdown(256) < 1.03 and slowdown(65536) > 1.25


def test_a_reentrant_checkpoint_also_repeats_each_layers_last_matmul():
    old, new = (predict(recompute="full", precision="bf16", torch_version=v).job for v in ("2.6", "2.12"))
    flops = [
        sum(p.flops for p in unrolled(job.workload.trace).primitives if p.kind == "matmul")
        for job in (old, new)
    ]
    assert flops[0] - flops[1] == pytest.approx(4 * 2 * 2048 * 14336 * 4096)


def test_trainers_first_fsdp_hides_no_gather_unless_it_is_told_to_prefetch():
    def exposed(**fields):
        gathers = predict(gpus=4, batch_per_gpu=8, precision="bf16", **fields).phases["allgather"]
        return gathers.seconds / gathers.busy_seconds

    assert exposed(torch_version="2.4") > 0.9
    assert max(exposed(torch_version="2.4", prefetch="both"), exposed(torch_version="2.12")) < 0.8


def test_early_megatron_sends_each_tensor_ranks_slice():
    def sent(version):
        job = predict(
            gpus=8, tp=4, pp=2, framework="megatron", sequence_parallel=False, torch_version=version
        ).job
        return {each.bytes for each in simulate(job).spans if each.name == "send"}

    assert (sent("1.13"), sent("2.4")) == ({2048 * 4096 * 2 / 4}, {2048 * 4096 * 2})


@pytest.mark.parametrize(("experts", "places"), [(1, 8), (2, 8), (8, 2), (8, 32)])
def test_a_token_goes_once_to_each_place_that_holds_one_of_its_experts(experts, places):
    chosen = np.random.default_rng(0).integers(places, size=(4000, experts))
    drawn = np.mean([len(set(each)) for each in chosen.tolist()]) / experts
    assert copies_share(experts, places) == pytest.approx(drawn, rel=0.02)


def test_held_gathers_change_the_verdict_and_not_the_peak():
    old, new = (
        predict(gpus=8, tp=8, batch_per_gpu=150, framework="megatron", torch_version=v)
        for v in ("2.4", "2.8")
    )
    assert old.peak_memory_bytes == new.peak_memory_bytes
    assert (old.fits_memory, new.fits_memory) == (False, True)


def test_held_gathers_are_those_of_one_pass_and_not_of_all_in_a_pipeline():
    """Korthikanti et al. 2022, table 5, ran this."""
    shape = {"model": "gpt", "layers": 96, "hidden": 12288, "heads": 96, "vocab": 51200, "seq_len": 2048}
    layout = {"gpus": 64, "network": "ib-8x200g", "tp": 8, "pp": 8, "virtual_stages": 3, "accumulation": 64}
    code = {"strategy": "ddp", "precision": "amp", "sequence_parallel": True, "torch_version": "1.11"}
    assert predict(**shape, **layout, **code, attention="unfused", recompute="selective").fits_memory


def test_a_verdict_near_the_limit_is_a_close_call_on_both_sides():
    most = predict(tuning="lora").max_batch_per_gpu
    answers = [predict(tuning="lora", batch_per_gpu=each) for each in (most // 2, most, most + 1, 2 * most)]
    verdicts = [(p.fits_memory, p.to_dict()["memory_close_call"], "close call" in str(p)) for p in answers]
    assert verdicts == [(True, False, False), (True, True, True), (False, True, True), (False, False, False)]
    assert ["would not run" in " ".join(p.warnings) for p in answers] == [False, False, False, True]


def test_qlora_in_16_bits_keeps_attention_there():
    lora, qlora = (predict(tuning=each, precision="bf16", batch_per_gpu=8) for each in ("lora", "qlora"))
    assert 0.9 < qlora.step_seconds / lora.step_seconds < 1.1


def test_a_step_grows_a_little_with_the_cluster():
    fields = {"model": "llama-3.1-8b", "framework": "torchtitan", "seq_len": 8192, "recompute": "selective"}
    few, many = (
        emulator.predict(**fields, gpu="h100", gpus=8 * nodes, nodes=nodes, network="ib-8x400g").step_seconds
        for nodes in (2, 32)
    )
    assert 1.003 < many / few < 1.06


@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_a_baseline_may_offload(offload):
    assert predict(offload=offload, baseline_ms=3000).step_seconds == pytest.approx(3, rel=0.02)
