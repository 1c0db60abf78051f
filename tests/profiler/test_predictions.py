"""A profile predicts its own run, and every other prediction starts from there.

The right values come from the made-up loop's own clocks, run under the other conditions.
"""

import json
from dataclasses import replace as changed

import pytest
from msgspec import structs
from msgspec.structs import replace

from emulator.capture.profiler.importer import import_profile
from emulator.common.errors import InputError
from emulator.common.units import GIB, MIB
from emulator.hardware.calibration import Adjust, Calibration
from emulator.prediction.predict import predict_scenario
from emulator.scenario.fields import Scenario
from emulator.strategies.simulate import simulate
from tests.profiler.synthetic import Loop

DDP = Loop(world_size=4, width=1024)
SLOW_LINK = changed(DDP, allreduce=9000)
ZERO = changed(DDP, sharding="optimizer", optimizer=2000, allgather=8000)
FSDP = changed(DDP, sharding="weights", optimizer=500)
HYBRID = changed(FSDP, world_size=8, shard_ranks=2, optimizer=2000)
SPLIT = changed(DDP, sharding="layers", allgather=4000)
LOOPS = {
    "gpu-bound": Loop(),
    "host-bound": Loop(host=1500),
    "stall": Loop(stall=30_000),
    "slow link": SLOW_LINK,
    "costly reducer": changed(DDP, kernel=50, reducer=3000),
    "no parameters": changed(DDP, shapes=False, sharding="weights"),
    "zero": ZERO,
    "fsdp": FSDP,
    "hybrid": HYBRID,
    "split": SPLIT,
    "all-to-all": changed(DDP, all_to_all=5000),
    "no optimizer": Loop(optimizer=0),
}


@pytest.fixture
def imported(tmp_path):
    def run(*loops):
        return import_profile([each.write(tmp_path / f"{i}.json") for i, each in enumerate(loops)])

    return run


def predict(trace, **fields):
    return predict_scenario(Scenario(trace=trace, **{"gpus": trace.world_size, **fields}))


def true_step(loop):
    marks = [each for each in loop.document()["traceEvents"] if each["name"].startswith("ProfilerStep")]
    return marks[-1]["dur"] * 1e-6


def says(result, text):
    return any(text in each for each in result.warnings)


@pytest.mark.parametrize("name", LOOPS)
def test_the_recorded_set_up_takes_the_recorded_step_and_changes_smoothly(imported, name):
    p = predict(imported(LOOPS[name]))
    assert p.step_seconds == pytest.approx(true_step(LOOPS[name]), rel=1e-3)
    for part in ("links", "host", "device"):
        assert 0.9899 <= simulate(p.job.slowed(**{part: 0.99})).step_seconds / p.step_seconds <= 1 + 1e-9
    # Naming what was resolved changes nothing.
    named = {name: p.scenario[name] for name in ("link", "gpu", "strategy", "precision", "optimizer")}
    assert predict(p.asked.trace, **named).step_seconds == pytest.approx(p.step_seconds, rel=1e-9)
    assert not says(p, "replaces")


def test_a_wait_without_a_cause_keeps_its_name_and_length_and_widens_other_answers(imported):
    trace = imported(LOOPS["stall"])
    own, other, plain = predict(trace), predict(trace, gpu="h100"), predict(imported(Loop()), gpu="h100")
    for p in (own, other, predict(trace, batch_per_gpu=4)):
        assert p.phases["unexplained"].seconds == pytest.approx(0.03, rel=0.02)
        assert says(p, "no cause")
    assert own.step_seconds_high < 1.15 * own.step_seconds
    assert other.step_seconds_low < plain.step_seconds + 0.02


@pytest.mark.parametrize(("factor", "name"), [(3.0, "unexplained"), (0.7, None)])
def test_a_stored_trace_whose_operators_do_not_add_up_is_held_to_its_step(imported, factor, name):
    trace = imported(Loop(item=False, steps=3, host=1500))
    step = trace.measurements[0].step_seconds * factor
    timed = replace(trace.measurements[0], step_seconds=step)
    p = predict(replace(trace, origin="recorded", measurements=(timed,)))
    assert p.step_seconds == pytest.approx(step, rel=1e-3)
    assert says(p, "no cause" if name else "shortened by 30%")
    assert not name or p.phases[name].seconds == pytest.approx(step * 2 / 3, rel=0.02)


def test_a_baseline_overrules_the_recorded_step(imported):
    assert predict(imported(LOOPS["stall"]), baseline_ms=60).step_seconds == pytest.approx(0.06, rel=1e-3)


def test_recorded_collectives_set_the_links_speed_until_another_link_is_named(imported):
    trace = imported(SLOW_LINK)
    p = predict(trace)
    assert (p.bottleneck, p.basis["link"]) == ("link", "measured")
    assert says(p, "where the preset")
    assert p.phases["allreduce"].busy_seconds >= 0.036 * 0.95
    assert predict(trace, gpus=8).step_seconds > 0.9 * p.step_seconds
    assert predict(trace, gpus=1).step_seconds == pytest.approx(true_step(Loop()), rel=0.05)
    other = predict(trace, link="200GB/s")
    assert other.step_seconds == pytest.approx(true_step(changed(DDP, allreduce=35)), rel=0.06)
    assert says(other, "replaces its collectives (36.0 ms)")
    assert says(other, "free of that")


def test_the_measured_link_can_be_named_by_its_rate_or_adjusted(imported):
    trace = imported(SLOW_LINK)
    p = predict(trace)
    assert says(p, f"{1.5 * 4 * MIB / 0.009 / 1e9:.3g} GB/s")
    assert predict(trace, link="0.699GB/s").step_seconds == pytest.approx(p.step_seconds, rel=0.02)
    faster = Calibration(adjust=Adjust(link_bandwidth=1.01))
    assert 0.99 < predict(trace, calibration=faster).step_seconds / p.step_seconds < 0.999


def test_a_recording_under_data_parallel_is_predicted_under_it(imported):
    note = ("It was recorded under DataParallel, so the loss is that of the whole batch.",)
    p = predict(replace(imported(Loop(host=1500)), origin="recorded", world_size=2, warnings=note))
    assert (p.scenario["strategy"], p.step_seconds) == (
        "dp",
        pytest.approx(true_step(Loop(host=1500)), rel=1e-3),
    )


def test_a_run_too_large_for_a_node_measured_the_network(imported):
    loop = changed(SLOW_LINK, world_size=16)
    trace = imported(loop)
    p = predict(trace)
    assert p.step_seconds == pytest.approx(true_step(loop), rel=1e-3)
    assert not says(p, "hypothetical")
    assert predict(trace, nodes=2, network="ib-8x200g").step_seconds < 0.4 * p.step_seconds
    split = changed(SPLIT, world_size=16)
    kept = predict(imported(split), nodes=2, network="eth-25g")
    assert kept.step_seconds == pytest.approx(true_step(split), rel=0.01)
    assert says(kept, "keep their recorded times")
    assert predict(trace, gpus=8).step_seconds < 0.4 * p.step_seconds


def test_ddps_recorded_host_time_is_its_cost_on_any_number_of_gpus_but_one(imported):
    loop = LOOPS["costly reducer"]
    trace = imported(loop)
    assert predict(trace, gpus=8).step_seconds == pytest.approx(true_step(loop), rel=0.03)
    assert predict(trace, gpus=1).step_seconds == pytest.approx(true_step(Loop(kernel=50)), rel=0.1)
    assert not says(predict(trace), "no cause")
    usual = predict(imported(changed(loop, reducer=0)), strategy="fsdp")
    assert predict(trace, strategy="fsdp").step_seconds > 2 * usual.step_seconds


def test_waiting_for_slower_ranks_is_named_and_no_link_shortens_it(imported):
    early = changed(DDP, world_size=2, peer_wait=5000)
    trace = imported(early, changed(DDP, world_size=2, rank=1))
    p = predict(trace)
    assert p.step_seconds == pytest.approx(true_step(early), rel=1e-3)
    assert p.phases["slower ranks"].seconds == pytest.approx(true_step(early) - true_step(DDP), rel=0.1)
    assert predict(trace, link="900GB/s").phases["slower ranks"] == pytest.approx(p.phases["slower ranks"])
    assert "slower ranks" not in predict(trace, gpus=1).phases


def test_a_gpu_that_falls_behind_sets_the_step(imported):
    loop = Loop(item=False, steps=3)
    assert true_step(loop) < 0.001
    assert predict(imported(loop)).step_seconds == pytest.approx(0.01203, rel=0.01)


@pytest.mark.parametrize(("loop", "strategy"), [(ZERO, "zero1"), (FSDP, "fsdp")])
def test_one_gpu_gathers_nothing_and_steps_the_whole_of_a_sharded_optimizer(imported, loop, strategy):
    trace = imported(loop)
    p = predict(trace)
    assert p.scenario["strategy"] == strategy
    assert p.efficiency < 1.2
    assert predict(trace, strategy="zero2").phases["allgather"].busy_seconds > 0.5e-6 * loop.allgather
    assert not says(p, "shortened")
    alone = true_step(Loop(optimizer=4 * loop.optimizer))
    assert predict(trace, gpus=1).step_seconds == pytest.approx(alone, rel=0.05)
    assert predict(trace, gpus=8).phases["optimizer"].seconds < 0.6 * p.phases["optimizer"].seconds + 1e-4


@pytest.mark.parametrize("messages", [True, False])
def test_hybrid_sharding_steps_a_groups_share_and_stays_the_default(imported, messages):
    trace = imported(changed(HYBRID, messages=messages))
    gathered = {p.collective.bytes for p in trace.primitives if p.name == "allgather"}
    assert gathered == {4 * HYBRID.width**2}
    alone = predict(trace, gpus=1)
    assert alone.step_seconds == pytest.approx(true_step(Loop(optimizer=2 * HYBRID.optimizer)), rel=0.05)
    own, whole = predict(trace), predict(trace, sharding="full")
    assert (own.job.mesh.shard, own.job.mesh.replica, whole.job.mesh.shard) == (2, 4, 8)
    assert own.step_seconds == pytest.approx(trace.measurements[0].step_seconds, rel=1e-3)
    assert own.memory_parts[0]["optimizer"] == pytest.approx(4 * whole.memory_parts[0]["optimizer"], rel=0.01)
    assert own.phases["allreduce"].busy_seconds > 0
    nodes = {"gpus_per_node": 2, "network": "ib-200g"}
    p = predict(trace, **nodes)
    assert p.scenario["sharding"] == "hybrid"
    for each in (p, predict(trace)):
        assert each.phases["optimizer"].busy_seconds == pytest.approx(HYBRID.optimizer * 1e-6, rel=0.1)
    assert predict(trace, sharding="full", **nodes).scenario["sharding"] == "full"
    assert not says(predict(trace, strategy="ddp"), "no effect")


def test_hybrid_sharding_over_an_unknown_group_answers_only_for_its_own_gpus(imported):
    hybrid = changed(HYBRID, messages=False, shapes=False)
    trace = imported(hybrid)
    p = predict_scenario(Scenario(trace=trace))
    assert (p.scenario["gpus"], p.speedup) == (8, None)
    with pytest.raises(InputError, match=r"hybrid sharding.*--gpus 8.*record_shapes"):
        predict(trace, gpus=1)
    assert predict(imported(changed(hybrid, shard_ranks=8)), gpus=1).step_seconds


def test_a_split_model_answers_for_its_own_gpus_and_gains_from_a_faster_link(imported):
    trace = imported(SPLIT)
    p = predict_scenario(Scenario(trace=trace))
    assert (p.scenario["gpus"], p.speedup, p.bottleneck) == (4, None, "link")
    twice = true_step(changed(SPLIT, allgather=2000))
    assert simulate(p.job.slowed(links=0.5)).step_seconds == pytest.approx(twice, rel=0.02)
    assert (
        predict(trace, link="900GB/s").step_seconds
        < p.step_seconds
        < predict(trace, link="pcie3").step_seconds
    )
    for fields in ({"gpus": 8}, {"gpus": 1}, {"strategy": "fsdp"}):
        with pytest.raises(InputError, match="4 recorded ranks share one model"):
            predict(trace, **fields)


def test_one_gpu_runs_no_all_to_all(imported):
    assert predict(imported(LOOPS["all-to-all"]), gpus=1).step_seconds == pytest.approx(
        true_step(Loop()), rel=0.05
    )


def test_memory_events_give_the_peak_and_what_grows_with_the_batch(imported):
    trace = imported(Loop(scratch=512 * MIB))
    assert predict(trace).peak_memory_bytes == pytest.approx(3 * GIB, rel=1e-3)
    assert predict(trace, batch_per_gpu=32).peak_memory_bytes == pytest.approx(5 * GIB, rel=1e-3)
    assert not says(predict(trace), "lower bound")
    untotalled = imported(Loop(scratch=512 * MIB, resident=None))
    assert predict(untotalled).peak_memory_bytes == pytest.approx(2 * GIB, rel=1e-3)
    shapeless = imported(Loop(scratch=512 * MIB, shapes=False))
    assert predict(shapeless).peak_memory_bytes == pytest.approx(3 * GIB, rel=1e-3)


def test_a_peak_below_the_tensors_sum_is_believed_too(imported):
    trace = imported(Loop(width=2048, scratch=MIB, resident=70 * MIB))
    assert predict(trace).peak_memory_bytes == pytest.approx(74 * MIB, rel=1e-3)


def test_the_loaders_waits_give_its_rate_and_workers(imported):
    loop = Loop(workers=4, loader=200_000, steps=10)
    trace = imported(loop)
    p = predict(trace)
    assert (p.scenario["workers"], p.bottleneck) == (4, "loader")
    assert p.step_seconds == pytest.approx(0.05, rel=0.01)
    assert predict(trace, workers=8).step_seconds == pytest.approx(0.025, rel=0.01)
    assert predict(trace, workers=32).step_seconds == pytest.approx(true_step(Loop()), rel=0.02)


@pytest.mark.parametrize("lags", [(0, 0, 140, 270), (0, 90, 200), (0, 0, 110, 110, 110, 300)])
def test_workers_that_have_drifted_apart_are_counted_by_the_waits_period(imported, lags):
    workers = len(lags)
    loop = Loop(workers=workers, loader=100_000 * workers, lags=tuple(1000 * lag for lag in lags), steps=15)
    trace = imported(loop)
    assert trace.loop.workers == workers
    assert predict(trace, workers=workers).step_seconds == pytest.approx(0.1, rel=0.02)


def test_evenly_staggered_workers_are_not_counted_as_one(imported):
    trace = imported(Loop(workers=4, loader=400_000, lags=(0, 100_000, 200_000, 300_000), steps=15))
    assert predict(trace).step_seconds == pytest.approx(0.1, rel=0.02)
    with pytest.raises(InputError, match=r"how many workers.*--loader-ms-per-sample"):
        predict(trace, workers=4)
    told = predict(trace, workers=4, loader_ms_per_sample=400 / trace.batch)
    assert told.step_seconds == pytest.approx(0.1, rel=0.02)


def test_times_from_an_unknown_gpu_are_not_passed_off_as_those_of_another(imported):
    trace = structs.replace(imported(Loop()), gpu="Acme 9")
    own = predict_scenario(Scenario(trace=trace))
    assert (own.step_seconds, own.fits_memory) == (pytest.approx(true_step(Loop()), rel=0.01), None)
    with pytest.raises(InputError, match="cannot be rescaled"):
        predict_scenario(Scenario(trace=trace, gpu="h100"))


def test_one_wait_for_the_loader_is_reported_and_not_extrapolated(imported):
    p = predict(imported(Loop(workers=8, loader=200_000)))
    assert p.step_seconds == pytest.approx(true_step(Loop()), rel=0.01)
    assert says(p, "One step waited 200 ms")


@pytest.mark.parametrize(("span", "cause"), [("set up", "warm-up"), ("compile (dynamo_timed)", "compiled")])
def test_a_slow_first_step_is_left_out(imported, span, cause):
    p = predict(imported(Loop(steps=2, start_up=900_000, start_up_span=span)))
    assert p.step_seconds == pytest.approx(true_step(Loop()), rel=1e-3)
    assert says(p, cause)


def test_a_profile_that_is_all_compilation_is_refused(imported):
    with pytest.raises(InputError, match="no step without compilation"):
        imported(Loop(steps=1, start_up=900_000, start_up_span="compile (dynamo_timed)"))


def test_iterations_are_found_without_marks_or_an_optimizer(imported):
    loop = Loop(optimizer=0, steps=3)
    trace = imported(changed(loop, marks=False))
    assert (trace.measurements[0].steps, trace.loop.optimizer) == (3, "none")
    assert predict(trace).step_seconds == pytest.approx(true_step(loop), rel=0.01)


def test_later_forward_passes_are_not_the_optimizer(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text(
        Loop(micro_batches=3, optimizer=0, shapes=False).text().replace("Sequence number", "other")
    )
    phases = predict(import_profile([path])).phases
    assert (phases["forward"].seconds, phases["optimizer"].seconds) == pytest.approx((0.012, 0), abs=3e-4)


def test_fp8_and_compiled_regions_are_recognised_and_not_applied_twice(imported):
    loop = Loop(gemm="sm90_xmma_gemm_e4m3bf16_e4m3f32", region="Torch-Compiled Region: 0/0")
    trace = imported(loop)
    p = predict(trace, compile="yes", precision="fp8")
    assert (trace.precision, trace.loop.compile) == ("fp8", "yes")
    assert p.job.workload.table.rows == len(trace.primitives)
    with pytest.raises(InputError, match="recorded with --compile yes"):
        predict(trace, compile="no")


def test_the_profilers_overhead_is_mentioned_only_where_the_host_sets_the_pace(imported):
    assert [says(imported(LOOPS[name]), "overhead") for name in ("host-bound", "gpu-bound", "stall")] == [
        True,
        False,
        False,
    ]


def test_an_operator_that_outlasts_its_step_or_launches_beside_its_parts_is_read(tmp_path):
    document = Loop(steps=1).document()
    for event in document["traceEvents"]:
        event["dur"] += 1e6 * (event["name"] == "aten::item")
        event["name"] = event["name"].replace("linear", "_scaled_dot_product_attention_math")
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(document))
    p = predict(import_profile([path]))
    assert p.phases["backward"].seconds == pytest.approx(0.008, rel=0.02)
