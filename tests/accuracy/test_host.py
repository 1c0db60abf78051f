"""The host's fit against the measured host times, on the models that are built in, so that nothing is captured."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from emulator.costs.constants import constant_entries
from emulator.models.builtin import builtin_names
from emulator.scenario.fields import Scenario
from emulator.studies.runs import MeasuredRun
from tools import fit_host
from tools.constant_files import TABLES
from tools.fitting import start_fit

READ = fit_host.read_scenarios


def built_in_rows(path):
    for row in READ(path):
        name = row.scenario.model.rpartition(":")[2].rpartition("/")[2].removesuffix(".json")
        if name in builtin_names():
            yield replace(row, scenario=replace(row.scenario, model=name))


@pytest.fixture(scope="module", autouse=True)
def built_in_tables():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit_host, "read_scenarios", lambda path: list(built_in_rows(path)))
        for name, function in list(vars(fit_host).items()):
            if hasattr(function, "cache_clear") and function.__module__ == fit_host.__name__:
                patch.setattr(fit_host, name, functools.cache(function.__wrapped__))
        yield


def test_a_bare_step_gives_replicate_and_forward_of_a_model_left_out():
    errors = {(run.machine, run.row.carried["source"]): error for run, error in fit_host.replica_errors()}
    assert len(errors) == 21
    # One model's bare steps differ by 10 to 20% on one machine, and each is a baseline here.
    assert np.median(np.abs(list(errors.values()))) < 0.15
    assert max(map(abs, errors.values())) < 0.35


def test_launch_bound_steps_of_a_family_left_out_follow_from_names():
    errors = [
        MeasuredRun(run.machine, run.row.scenario, run.seconds("measured_ms")[0]).log_error(
            fit_host.host_constants_without(run.family)
        )
        for run in filter(fit_host.is_launch_bound, fit_host.measured_steps())
    ]
    assert len(errors) > 12
    assert np.median(np.abs(errors)) < 0.15


def test_what_only_one_family_shows_stays_at_its_prior_without_it():
    prior = constant_entries("host")["search_launches"].value
    assert fit_host.host_constants_without("resnet").host["search_launches"] == pytest.approx(prior, rel=0.01)
    assert fit_host.host_constants_without("vgg").host["search_launches"] < 0.8 * prior


def test_the_later_stage_leaves_the_measured_constants_alone():
    names = start_fit([MeasuredRun("any", Scenario(model="alexnet"), 0.1)], None).names
    assert "host.old_torch_factor" in names
    sources = [constant_entries(group)[key].source for group, key in (name.split(".") for name in names)]
    assert not any(TABLES in source for source in sources)
