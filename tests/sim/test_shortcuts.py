"""Holds what saves simulations against the simulations that it saves."""

import itertools
import sys
import time

import pytest

import emulator
from emulator.cli import output
from emulator.common.documents import read_yaml
from emulator.costs.constants import FOLDER, Constants, constant_entries, default_constants
from emulator.prediction import intervals
from emulator.prediction.predict import predict_scenario
from emulator.scenario.parsing import make_scenario
from emulator.sim.world import World
from emulator.strategies.loop import Rank
from emulator.strategies.process import Host
from emulator.strategies.schedules import actions
from emulator.strategies.simulate import as_run, peak_memory, simulate
from emulator.studies.schedule.search import Choice, _Search

SMALL = {"model": "llama-3.2-1b", "gpu": "h100", "gpus": 8}


def test_intervals_from_the_critical_path_are_within_three_percent_of_replays(monkeypatch):
    spared = 0
    for seq_len, strategy, tuning in itertools.product((512, 2048, 8192), ("ddp", "fsdp"), ("full", "lora")):
        p = emulator.predict(**SMALL, seq_len=seq_len, strategy=strategy, tuning=tuning)
        quick = p.estimate.uncertainty.interval(1.0)
        with monkeypatch.context() as patch:
            patch.setattr(intervals, "_SLACK", 0.0)
            patch.setattr(intervals, "_HARDLY", 0.0)
            low, high = p.estimate.of(p.job).uncertainty.interval(1.0)
        assert quick == pytest.approx((low, high), abs=0.03 * (high - low))
        spared += simulate(p.job).host_seconds < intervals._SLACK / 2 * p.step_seconds
    assert 0 < spared < 12


def test_a_schedule_tried_on_repeats_has_the_step_and_memory_of_the_listed_model():
    search = _Search(predict_scenario(make_scenario(SMALL | {"strategy": "fsdp", "layers": 14})).estimate)
    blocks = [f"model.layers.{index}" for index in range(14)]
    for choice in (
        Choice(recompute=(*blocks[:6], *(f"{block}.mlp" for block in blocks[6:]))),
        Choice(shard_unit=(("lm_head", True),)),
        Choice(shard_unit=((blocks[5], False), (blocks[6], False))),
        Choice(shard_unit=((blocks[6], False), (blocks[7], False))),  # this has the pattern of the one before
    ):
        quick, listed = search.quick_job(choice), search.job(choice)
        assert len(quick.workload.trace.primitives) < len(listed.workload.trace.primitives)
        assert search.step(choice) == pytest.approx(simulate(listed).step_seconds, rel=1e-6)
        assert search.memory(choice) == pytest.approx(search.estimate.of(listed).memory.needed, rel=1e-9)


@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_a_pipeline_rank_holds_as_much_in_a_short_step_as_in_the_whole(framework):
    p = emulator.predict(
        **SMALL | {"model": "llama-3.1-8b"}, framework=framework, pp=4, pp_schedule="1f1b", accumulation=16
    )
    job = as_run(p.job).with_habits(input_on="device")
    for index, peak in enumerate(peak_memory(job)):
        host = Host(World(), index, memory_only=True)
        rank = Rank(job, host, workloads=[job.pipeline.stages[index]])
        host.world.run(rank.step(actions("1f1b", index, 4, 1, 16)))
        assert peak.total == pytest.approx(rank.ledger.peak.total)


@pytest.mark.parametrize(
    ("terminal", "quiet", "drawn"), [(True, 0, True), (True, 60, False), (False, 0, False)]
)
def test_only_slow_work_on_a_terminal_shows_progress(monkeypatch, capsys, terminal, quiet, drawn):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(output, "_QUIET_SECONDS", quiet)
    monkeypatch.setenv("TERM", "xterm")
    shown = ""
    with output.progress("Working") as update:
        update(1, 2)
        for _ in range(3000 if drawn else 5):
            time.sleep(0.01)
            printed = capsys.readouterr()
            assert not printed.out
            if "50%" in (shown := shown + printed.err):
                break
    assert ("Working" in shown and "50%" in shown) if drawn else not shown


def test_the_quick_reading_of_constants_gives_what_the_checked_one_does():
    for group in Constants.__struct_fields__:
        fitted = FOLDER / "fitted" / f"{group}.yaml"
        values = {name: entry.value for name, entry in constant_entries(group).items()}
        values |= read_yaml(fitted).convert(dict[str, float]) if fitted.exists() else {}
        assert getattr(default_constants(), group) == values
