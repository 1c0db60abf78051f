"""A compact model, simulated until its period shows, against the same model with every block listed and played."""

import random
from collections import Counter
from itertools import product

import pytest

from emulator.sim.timeline import RESOURCES
from emulator.sim.world import World
from emulator.strategies.loop import Rank
from emulator.strategies.process import Host
from emulator.strategies.simulate import (
    as_run,
    peak_memory,
    rank_of,
    simulate,
    simulate_whole,
    timeline,
    unrolled_job,
)
from tests.strategies.jobs import job_of

EXPERTS = {"experts": 8, "top_k": 2, "ep": 4}
SHARDED = [
    {},
    {"framework": "torchtitan"},
    {"strategy": "zero2"},
    {"sync_each_batch": True, "accumulation": 4},
    {"sync_each_batch": False, "accumulation": 4},
    {"framework": "torchtitan", "sharding": "hybrid", "gpus": 16, "network": "ib-200g", "accumulation": 4},
    {"framework": "deepspeed", "strategy": "zero3", "accumulation": 4},
    {"framework": "deepspeed", "strategy": "zero2", "accumulation": 4},
    {"prefetch": "both"},
    {"prefetch": "none", "overlap": False},
    {"offload": "all"},
    {"tuning": "lora"},
    {"sharding": "hybrid", "gpus": 16, "network": "eth-100g"},
    {"framework": "torchtitan", "tp": 2},
    {"framework": "torchtitan", **EXPERTS},
]
OTHERS = [
    {"strategy": "ddp"},
    {"strategy": "ddp", "precision": "amp", "bucket_mb": 100},
    {"strategy": "zero1", "offload": "optimizer"},
    {"strategy": "dp", "batch_per_gpu": 2},
    {"gpus": 1},
    {"framework": "megatron", "tp": 2, "overlap": True, "strategy": "zero1"},
    {"framework": "megatron", "pp": 2, "virtual_stages": 2, "accumulation": 4, "sync": "step"},
    {"framework": "torchtitan", "pp": 2, "pp_schedule": "zero-bubble", "accumulation": 2, "sync": "step"},
]


def decoder(hidden=2048, **fields):
    shape = {"model": "llama", "layers": 24, "hidden": hidden, "heads": hidden // 128, "vocab": 32000}
    return job_of(**shape | {"gpu": "h100", "gpus": 8} | fields)


def every_allocation(job):
    peaks = []
    for index in range(job.pipeline.ranks):
        host = Host(World(), index, memory_only=True)
        stages = [job.pipeline.stages[place] for place in job.pipeline.places(index)]
        rank = Rank(as_run(job), host, workloads=stages) if job.pipeline.ranks > 1 else rank_of(job, host)
        host.world.run(rank.step(job.actions(index)))
        peaks += [ledger.peak for ledger in host.ledgers]
    return peaks


def figures(run):
    totals = {"step": run.step_seconds, "bubble": run.bubble_seconds, "host's work": run.host_seconds}
    for name, phase in run.phases.items():
        totals |= {(name, figure): seconds for figure, seconds in vars(phase).items()}
    path = {key: run.critical_path.get(key, 0.0) for key in product(run.phases, RESOURCES)}
    return totals | run.resources | path


def assert_as_whole(job, whole, step_error):
    run, oracle = simulate(job), simulate_whole(whole)
    assert run.step_seconds == pytest.approx(oracle.step_seconds, rel=step_error)
    assert figures(run) == pytest.approx(figures(oracle), abs=0.003 * oracle.step_seconds)
    for own, other in zip(peak_memory(job), every_allocation(whole), strict=False):
        assert own.parts == pytest.approx(other.parts, rel=1e-9, abs=1)
    return len(run.spans) / len(oracle.spans)


def assert_as_unrolled(job):
    whole = unrolled_job(job)
    assert job.workload.rows.blocks and not whole.workload.rows.blocks
    return assert_as_whole(job, whole, 1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("fields", SHARDED + OTHERS, ids=lambda fields: " ".join(map(str, fields.values())))
def test_seeded_scenarios(fields, seed):
    choose = random.Random(f"{fields} {seed}").choice
    habits = {"recompute": choose(["none", "full"]), "sync": choose(["step", "none", "phase"])}
    sizes = {
        "hidden": choose([512, 4096]),
        "seq_len": choose([256, 2048, 8192]),
        "accumulation": choose([1, 2, 3]),
    }
    job = decoder(**habits | sizes | {"link": choose(["nvlink", "pcie4"])} | fields)
    assert_as_unrolled(job.slowed(host=choose([0.5, 1, 3])))


@pytest.mark.parametrize("fields", [{}, {"framework": "torchtitan", "sync": "none"}])
def test_from_a_host_that_fills_the_launch_queue_to_one_that_starves_the_gpu(fields):
    """In between, the host uses up in one pass the lead that it gained in another."""
    job = decoder(layers=48, seq_len=4096, vocab=256000, **fields)
    played = [assert_as_unrolled(job.slowed(host=0.1 * 1.5**power)) for power in range(14)]
    assert max(played[0], played[-1]) < 0.25


def test_from_links_that_hide_behind_compute_to_links_that_set_the_pace():
    job = decoder(layers=48, seq_len=8192, framework="torchtitan")
    played = [assert_as_unrolled(job.slowed(links=0.5 * 1.5**power)) for power in range(12)]
    assert max(played[0], played[-1]) < 0.25


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "deepseek-v3", "layers": 16, "experts": 16, "ep": 4, "framework": "torchtitan"},
        {"model": "gemma-3-4b", "recompute": "full"},
        {"model": "gpt-oss-20b", "tuning": "lora", "accumulation": 4},
        {"model": "qwen3-4b", "framework": "torchtitan", "seq_len": 2048},
        {"model": "qwen3-4b", "precision": "amp", "recompute": "full", "strategy": "ddp"},
    ],
    ids=lambda fields: fields["model"],
)
def test_unlike_blocks(fields):
    assert_as_unrolled(job_of(**fields, gpu="h100", gpus=8))


BUCKETED = [
    {"strategy": "ddp"},
    {"strategy": "ddp", "find_unused": False, "bucket_view": True, "gpus": 16, "network": "eth-100g"},
    {
        "strategy": "ddp",
        "find_unused": False,
        "bucket_mb": 10,
        "precision": "amp",
    },
    {"strategy": "ddp", "overlap": False},
    {"strategy": "ddp", "backend": "gloo"},
    {"strategy": "zero1", "find_unused": False},
    {"framework": "megatron", "strategy": "ddp", "overlap": True},
    {"framework": "megatron", "strategy": "zero1", "overlap": True, "gpus": 32, "network": "ib-8x200g"},
]


@pytest.mark.parametrize("fields", BUCKETED, ids=lambda fields: " ".join(map(str, fields.values())))
def test_merged_buckets_whether_the_gpu_the_links_or_the_host_sets_the_pace(fields):
    rng = random.Random(str(fields))
    job = decoder(layers=rng.choice([20, 27]), seq_len=rng.choice([1024, 4096]), **fields)
    speeds = ({"host": 10 ** rng.uniform(-1, 1), "links": 10 ** rng.uniform(-1, 1.5)} for _ in range(6))
    assert min([assert_as_unrolled(job.slowed(**factors)) for factors in speeds]) < 0.5


@pytest.mark.parametrize(
    "fields", [{}, BUCKETED[0], BUCKETED[5], BUCKETED[6] | {"strategy": "zero1"}], ids=str
)
def test_a_deeper_model_takes_no_more_events(fields):
    shallow, deep = (simulate(decoder(4096, layers=layers, **fields)) for layers in (16, 160))
    assert len(shallow.spans) == len(deep.spans)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe-v"])
def test_a_pipeline_on_a_slow_network_plays_on_until_its_pace_has_settled(schedule, seed):
    choose = random.Random(f"{schedule} {seed}").choice
    sizes = {"hidden": choose([512, 2048]), "seq_len": choose([256, 2048, 8192]), "link": "pcie4"}
    split = {"pp": 4, "pp_schedule": schedule, "framework": "torchtitan", "gpus": 32, "network": "eth-100g"}
    job = decoder(**sizes | split, accumulation=64).slowed(host=choose([0.5, 1, 3]))
    assert_as_whole(job, job, 0.002)


@pytest.mark.parametrize("tp", [1, 4])
def test_a_stage_whose_host_never_rests_has_no_bubble(tp):
    """Every host launches its passes without waiting for the stage before it."""
    split = {"pp": 2, "tp": tp, "pp_schedule": "gpipe", "framework": "torchtitan", "accumulation": 32}
    job = decoder(seq_len=256, **split).slowed(host=3)
    assert assert_as_whole(job, job, 1e-6) < 1
    assert simulate(job).phases["bubble"].seconds < 0.03 * simulate(job).step_seconds


def test_a_phase_is_busy_for_as_long_as_on_the_stage_that_runs_it_longest():
    job = decoder(4096, pp=4, seq_len=8192, framework="megatron", accumulation=32)
    tracks = Counter()
    for span in simulate_whole(job).spans:
        tracks[span.track] += (span.end - span.start) * (span.phase == "backward")
    assert simulate(job).busy["backward"] == pytest.approx(max(tracks.values()))


def test_a_slow_host_leaves_the_time_of_a_layer_s_collectives_as_it_is():
    job = decoder(512, tp=4, link="pcie4", framework="megatron", gpus=4)
    usual, slow = (simulate(job.slowed(host=factor)).busy["tensor-parallel"] for factor in (0.01, 10))
    assert slow == pytest.approx(usual)


@pytest.mark.parametrize("fields", [{"link": "pcie4"}, {"tp": 2, "gpus": 16, "network": "eth-100g"}], ids=str)
def test_an_optimizer_that_is_launched_beside_the_last_reduction_is_counted_once(fields):
    assert_as_unrolled(decoder(512, framework="torchtitan", accumulation=8, **fields).slowed(host=3))


def test_a_long_pipeline_takes_its_pace_from_the_rank_on_which_the_step_ends():
    """Later ranks are still catching up in the short step, since their sends are slower than their passes."""
    split = {
        "tp": 4,
        "pp": 32,
        "virtual_stages": 2,
        "tp_overlap": True,
        "strategy": "ddp",
        "batch_per_gpu": 2,
    }
    job = job_of(model="llama-3.1-70b", gpu="h100", gpus=128, network="eth-100g", accumulation=160, **split)
    assert_as_whole(job, job, 0.002)


def test_a_long_pipeline_plays_on_while_a_stage_has_more_work_than_the_pace_allows():
    split = {"pp": 16, "virtual_stages": 2, "framework": "torchtitan", "accumulation": 256, "link": "pcie4"}
    job = decoder(layers=32, seq_len=256, gpus=128, network="ib-8x400g", **split).slowed(host=0.5)
    assert_as_whole(job, job, 0.002)


@pytest.mark.parametrize("seed", range(12))
def test_a_short_1f1b_step_has_the_phases_of_the_whole_one(seed):
    choose = random.Random(seed).choice
    ranks, network = choose([4, 8, 12]), choose(["eth-25g", "ib-8x400g"])
    split = {"pp": ranks, "tp": choose([1, 4]), "framework": choose(["megatron", "torchtitan"])}
    sizes = {"gpus": 8 * ranks, "accumulation": 7 * ranks, "seq_len": choose([512, 8192])}
    job = decoder(4096, **split | sizes, pp_schedule="1f1b", network=network, overlap=choose([True, False]))
    assert_as_whole(job, job, 0.002)


def test_like_stages_under_1f1b_show_their_pace_within_a_few_micro_batches():
    job = decoder(4096, layers=30, pp=32, tp=8, gpus=256, network="ib-8x400g", accumulation=512)
    assert max(span.label[1] for span in simulate(job).spans if span.label) < 40


@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_the_last_micro_batch_of_offloaded_zero3_is_not_taken_for_the_others(offload):
    assert_as_unrolled(decoder(framework="deepspeed", strategy="zero3", offload=offload, accumulation=12))


def test_a_timeline_shows_every_block_under_its_own_name():
    layers = {layer for span in timeline(decoder()).spans for _, layer, _, _ in span.pieces()}
    assert {f"model.layers.{number}.mlp.up_proj" for number in range(24)} <= layers
