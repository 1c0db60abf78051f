import math
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.optimize import minimize

from emulator.calibrate.least_error import Problem
from emulator.costs import constants
from emulator.costs.constants import Constants, constant_entries, default_constants
from emulator.scenario.fields import Scenario
from emulator.studies.runs import MeasuredRun
from tools import constant_files
from tools.fitting import start_fit


def test_the_solver_agrees_with_a_general_one_and_ignores_outliers():
    random = np.random.default_rng(1)
    slopes, truth = random.normal(size=(40, 3)) * 0.3, np.array([0.3, -0.2, 0.9])
    errors = -slopes @ truth + np.where(np.arange(40) < 5, 1.0, 0.0)
    bounds = np.array([1.0, 1.0, 0.85])
    problem = Problem(np.full(40, 20.0), np.zeros(3), np.ones(3), -bounds, bounds, outlying=0.12)
    ours = problem.linear_best(np.zeros(3), errors, slopes)
    general = minimize(
        lambda x: problem.cost(x, errors + slopes @ x), truth * 0.9, bounds=np.c_[-bounds, bounds]
    )
    assert ours == pytest.approx(general.x, abs=2e-3)
    assert ours == pytest.approx([0.3, -0.2, 0.85], abs=0.03)


def test_a_machine_that_is_left_out_no_longer_moves_the_constants():
    def machine(name, link, constants):
        scenarios = [
            Scenario(model="alexnet", strategy="ddp", link=link, gpus=4, batch_per_gpu=b)
            for b in range(8, 13)
        ]
        runs = [MeasuredRun(name, each, 1.0) for each in scenarios]
        return [replace(run, seconds=math.exp(run.log_error(constants))) for run in runs]

    name, usual = "crowded_host_efficiency", default_constants()
    runs = machine("slow", "pcie3-nop2p", usual.replaced({f"parallel.{name}": 0.5})) + machine(
        "other", "nvlink", usual
    )
    fit = start_fit(runs, usual).improved().improved().improved()
    assert fit.constants.parallel[name] == pytest.approx(0.5, rel=0.1)
    without = fit.without(lambda run: run.machine == "slow")
    assert without.parallel[name] == pytest.approx(constant_entries("parallel")[name].value, rel=1e-3)


def test_every_constant_has_a_source_and_lies_in_its_range():
    for group in Constants.__struct_fields__:
        for name, entry in constant_entries(group).items():
            low, high = entry.range or (0, math.inf)
            assert entry.source and entry.unit and entry.meaning and low <= entry.value <= high, name
            assert low <= getattr(default_constants(), group)[name] <= high, name


def test_no_share_exceeds_one_and_no_fitted_value_hides_a_bound_or_a_prior():
    for group in ("host", "parallel"):
        lines = (constant_files.FOLDER / "fitted" / f"{group}.yaml").read_text().splitlines()
        written = {line.partition(":")[0]: line for line in lines if not line.startswith("#")}
        for name, entry in constant_entries(group).items():
            value = getattr(default_constants(), group)[name]
            assert entry.unit != "share" or max(value, *entry.range or ()) <= 1, name
            if name in written:
                assert value != entry.value, name
                assert value not in entry.range or "on a bound" in written[name], name


def test_remarks_name_a_bound_a_lone_machine_and_a_constant_that_no_run_moves():
    slopes = np.array([[1.0, 1, 1, 0], [1, 1, 0, 0]])
    problem = Problem(np.full(2, 50.0), np.zeros(4), np.ones(4), -np.ones(4), np.ones(4), outlying=0.12)
    assert constant_files.remarks_on(
        problem, np.array([0.5, 1, 0.5, 0]), np.zeros(2), slopes, ["a", "b"]
    ) == [
        "",
        "ended on a bound",
        "rests on a alone",
        "the data say less than the prior",
    ]


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_written_group_reads_back_even_if_every_value_is_its_prior(factor, tmp_path, monkeypatch):
    value = factor * constant_entries("spread")["multiplier"].value
    (tmp_path / "fitted").mkdir()
    (tmp_path / "fitted" / "spread.yaml").write_text("{}")
    monkeypatch.setattr(constant_files, "FOLDER", tmp_path)
    monkeypatch.setattr(constant_files, "default_constants", cache(dict))
    constant_files.write_group("spread", {"multiplier": value}, {"multiplier": ""})
    shutil.copy(constants.FOLDER / "intervals.yaml", tmp_path)
    monkeypatch.setattr(constants, "FOLDER", tmp_path)
    assert constants._group("spread")["multiplier"] == value
