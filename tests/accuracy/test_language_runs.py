"""Fails when accuracy on a sample of the language-model runs gets worse. They are in the fit."""

import json
import random

import pytest
from click.testing import CliRunner

from emulator.cli.validate import command
from emulator.studies.memory_validation import judge_memory, score_memory
from emulator.studies.validation import judge, score
from tools.fitting import thinned
from tools.published import published, published_memory


def shallow(runs):
    return [run for run in runs if run.scenario.layers <= 48]


@pytest.mark.parametrize(("name", "median", "p90"), [("pretrain", 0.06, 0.35), ("finetune", 0.12, 0.23)])
def test_errors_stay_down(name, median, p90):
    overall = score([judge(run) for run in thinned(shallow(published(name)), 9)])
    assert overall.median_error < median and overall.p90_error < p90
    assert overall.coverage > 0.75 and overall.interval_width < 0.27


def test_frontier_runs_stay_right():
    assert len(published("frontier")) == 192
    quick = [run for run in published("frontier") if (run.scenario.pp or 1) <= 4]
    overall = score([judge(run) for run in random.Random(0).sample(quick, 20)])
    assert overall.median_error < 0.15 and overall.coverage >= 0.75 and overall.interval_width < 0.45
    allocated = [run for run in published_memory("frontier") if run.allocated][:4]
    assert score_memory([judge_memory(run) for run in allocated]).median_error < 0.03


def test_deepep_gains_what_it_did_on_one_published_layout():
    plain, deepep = (
        run for run in published("frontier") if run.machine == "xtuner-h800" and run.scenario.ep == 32
    )
    assert deepep.scenario == plain.scenario.but(dispatcher="deepep")
    assert abs(deepep.log_error() - plain.log_error()) < 0.1


def test_peaks_and_verdicts_stay_right():
    allocated = [run for name in ("pretrain", "finetune") for run in published_memory(name) if run.allocated]
    runs = shallow(allocated)[::4] + shallow(published_memory("pretrain-memory"))[::5]
    s = score_memory([judge_memory(run) for run in runs])
    assert s.median_error < 0.05
    assert s.ran_right >= 0.95 * s.ran and s.ran_out_right >= 0.8 * s.ran_out > 0


def test_validate_scores_rows_without_a_time_on_memory(tmp_path):
    # Adam keeps 16 bytes for each of 8.03 billion weights, which is 122,500 MiB before any activation.
    (path := tmp_path / "runs.csv").write_text(
        "model,gpu,gpus,seq_len,measured_memory_mib,measured_memory_kind,measured_oom\n"
        "llama-3.1-8b,h100,1,128,,,yes\n"
        "llama-3.1-8b,rtx-4090,1,128,20000,reserved,\n"
        "llama-3.1-8b,b300,1,128,122500,,no\n"
        "llama-3.1-8b,b300,1,128,-5,,no\n"
    )
    result = CliRunner().invoke(command, [str(path), "--json"], standalone_mode=False)
    record = json.loads(result.stdout)
    overall = record["memory"]["overall"]
    assert [overall[key] for key in ("ran", "ran_right", "ran_out", "ran_out_right")] == [2, 1, 1, 1]
    assert overall["allocated_rows"] == 1 and 0 < overall["bias"] < 0.3
    assert result.return_value == 2 and record["overall"] is None and "line 5" in record["errors"][0]
