"""How tokens reach their experts, and narrow number formats: counts, and laws that vary one field at a time."""

import random

import pytest

from emulator import InputError
from emulator.costs.split import _hiding_rows, copies_share
from emulator.parallel.stages import stage_layers
from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario
from emulator.strategies.simulate import peak_memory, simulate, simulate_whole
from tools.published import published

MODEL = next(run.scenario.model for run in published("frontier") if "v3-4layers" in run.scenario.model)
USUAL = {"model": MODEL, "framework": "megatron", "gpu": "b200", "gpus": 32, "ep": 32, "seq_len": 4096}
USUAL |= {"batch_per_gpu": 2, "accumulation": 8, "expert_imbalance": 1, "dispatcher": "alltoall"}


def job(**changes):
    return resolve(make_scenario(USUAL | changes)).job


def exchange(**changes):
    return simulate(job(**changes)).phases["expert-parallel"]


def peak(**changes):
    return peak_memory(job(**changes))[0].total


@pytest.mark.parametrize("places", [2, 4, 8, 64])
@pytest.mark.parametrize("groups", [(1, 1), (4, 8)])
def test_copies_of_a_token_agree_with_drawn_routes(places, groups):
    draw, (chosen, count), reached = random.Random(0), groups, 0
    for _ in range(1000):
        opened = draw.sample(range(count), chosen)
        experts = draw.sample([expert for expert in range(256) if expert * count // 256 in opened], 8)
        reached += len({expert * places // 256 for expert in experts})
    assert copies_share(8, places, groups) == pytest.approx(reached / 8000, rel=0.05)


def test_deepep_sends_a_token_once_to_each_node():
    ratio = exchange(dispatcher="deepep").seconds / exchange().seconds
    assert ratio == pytest.approx(copies_share(8, 4, (4, 8)), rel=0.05)


def test_deepep_waits_for_nvlink_where_the_network_is_fast():
    slow = {
        "dispatcher": "deepep",
        "link": "20GB/s",
        "gpus": 16,
        "gpus_per_node": 8,
        "network": "ib-8x400g",
        "ep": 16,
    }
    one_node = exchange(**slow | {"gpus": 8, "ep": 8, "network": None}).seconds
    ratio = copies_share(8, 16, (4, 8)) / copies_share(8, 8, (4, 8))
    assert exchange(**slow).seconds / one_node == pytest.approx(ratio, rel=0.05)


def test_overlap_hides_traffic_without_shortening_it():
    plain, shared, paired = (
        exchange(**changes) for changes in ({}, {"shared_overlap": True}, {"ep_overlap": True})
    )
    assert paired.seconds < 0.9 * shared.seconds and shared.seconds < 0.995 * plain.seconds
    assert paired.busy_seconds == pytest.approx(plain.busy_seconds, rel=0.01)


def test_a_dispatch_runs_beside_the_other_passes_experts():
    trace = job().workload.trace
    hiding = sorted(_hiding_rows(trace, "pair").items())
    hiding = hiding[:2] + hiding[-2:]  # those of the first block with experts
    beside = [{(trace.primitives[at].phase, trace.primitives[at].kind) for at in rows} for _, rows in hiding]
    assert [{phase for phase, _ in own} for own in beside] == [{"backward"}] * 2 + [{"forward"}] * 2
    assert ["attention" in {kind for _, kind in own} for own in beside] == [False, True, True, False]


def test_one_micro_batch_has_no_other_to_hide_behind():
    assert exchange(accumulation=1, ep_overlap=True).seconds == exchange(accumulation=1).seconds


@pytest.mark.parametrize("changes", [{}, {"pp": 2, "ep": 16, "pp_schedule": "dualpipe-v"}])
def test_long_paired_steps_follow_from_short_ones(changes):
    paired = job(**changes, accumulation=21, ep_overlap=True)
    assert simulate(paired).step_seconds == pytest.approx(simulate_whole(paired).step_seconds, rel=0.01)


def test_dividing_experts_keeps_each_ranks_weights_and_arithmetic():
    whole, divided = job().workload, job(ep=16, etp=2).workload
    assert divided.weights.parameter_bytes == whole.weights.parameter_bytes
    assert divided.sizes(2)[0].sum() == pytest.approx(whole.sizes(2)[0].sum())
    assert peak_memory(job(ep=16, etp=2))[0].parts["optimizer"] == peak_memory(job())[0].parts["optimizer"]
    sent = {row.collective.op for row in divided.trace.primitives if row.collective}
    assert sent == {"all-to-all", "allgather", "reduce-scatter"}


def test_narrower_formats_are_faster_and_save_less():
    jobs = [job(precision=name, gpus=8, ep=8) for name in ("bf16-mixed", "fp8", "nvfp4")]
    seconds = [simulate(own).step_seconds for own in jobs]
    assert seconds == sorted(set(seconds), reverse=True)
    eight, four = (
        sum(tensor.bytes for tensor in own.workload.trace.tensors if tensor.dtype == "fp8")
        for own in jobs[1:]
    )
    assert four / eight == pytest.approx((4 + 8 / 16) / 8)


def test_selective_recomputation_drops_the_heads_and_leaves_attention_alone():
    selective = job(recompute="selective")
    assert peak(recompute="selective") < peak() - 3 * 8192 * 128 * (192 + 192 + 128) * 2
    runs = [
        sum(row.kind == "attention" for row in own.workload.trace.primitives) for own in (selective, job())
    ]
    assert runs[0] == runs[1]


def test_the_stage_that_predicts_further_tokens_gets_fewer_layers():
    # These are Megatron-Bridge's layouts of DeepSeek-V3.
    assert stage_layers(61, 16, "megatron", mtp=1) == [4] * 15 + [1]
    assert stage_layers(61, 8, "megatron", mtp=1) == [8] * 7 + [5]
    assert all(sum(stage_layers(61, stages, "megatron", 2)) == 61 for stages in range(1, 64))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"etp": 2}, "Use --etp 1"),
        ({"etp": 3, "ep": 8, "gpus": 24}, "expert's width"),
        ({"ep_overlap": True, "shared_overlap": True}, "Leave one out"),
        ({"pp": 2, "ep": 8, "pp_schedule": "dualpipe-v", "accumulation": 3}, "Use 4 or more"),
        ({"pp": 2, "ep": 8, "pp_schedule": "dualpipe-v", "virtual_stages": 3}, "two stages per rank"),
    ],
)
def test_what_cannot_run_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        job(**changes)
