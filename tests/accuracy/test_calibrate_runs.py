"""`calibrate --runs` on planted machines, whose runs are simulated with faults that we choose."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

import emulator
from emulator.calibrate import machine_fit
from emulator.calibrate.factors import Factors, Presets
from emulator.calibrate.runs import calibrate_from_runs, fit_machine
from emulator.costs.constants import default_constants
from emulator.hardware.calibration import Adjust, Calibration, MeasuredDevice, MeasuredHost, write_calibration
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario
from emulator.strategies.simulate import simulate
from emulator.studies.runs import MeasuredRun

MACHINE = {"gpu": "rtx-a6000", "link": "pcie4", "strategy": "ddp", "batch_per_gpu": 16}
SEEN = ("resnet18", "resnet50", "vgg16", "mobilenet_v2", "alexnet", "bert-base")
UNSEEN = ("resnet101", "vgg11", "densenet121", "vit_b_16")
ONE_NODE = ({"gpus": 2}, {"gpus": 4, "batch_per_gpu": 64})


def planted(**parts):
    return Calibration(gpu="rtx-a6000", link="pcie4", **parts)


def step_seconds(**fields):
    return simulate(resolve(Scenario(**fields)).job).step_seconds


def runs_on(truth, fields, models, setups, baselines=True):
    """`truth` is what the machine's runs have and their rows do not say."""
    runs = []
    for model in models:
        for setup in setups:
            said = MACHINE | fields | setup | {"model": model}
            alone = {name: said[name] for name in ("model", *MACHINE)} | {
                "calibration": truth.get("calibration")
            }
            baseline = {"baseline_ms": step_seconds(**alone) * 1e3} if baselines else {}
            runs.append(MeasuredRun("box", Scenario(**said, **baseline), step_seconds(**said, **truth)))
    return runs


SOCKETS = planted(network="eth-50g", adjust=Adjust(network_bandwidth=0.15, network_latency=10))
PLANTED = {
    "slow host": (
        {"calibration": planted(host=MeasuredHost(launch_seconds=3e-5))},
        {"strategy": "dp"},
        ONE_NODE,
        True,
    ),
    "slow link": ({"calibration": planted(adjust=Adjust(link_bandwidth=0.25))}, {}, ONE_NODE, True),
    "no overlap": ({"overlap": False}, {}, ONE_NODE, True),
    "slow sockets": (
        {"calibration": SOCKETS},
        {"network": "eth-50g"},
        ({"gpus": 4, "nodes": 2}, {"gpus": 16, "nodes": 4, "batch_per_gpu": 64}),
        True,
    ),
    "a network that slows as nodes join": (
        {"calibration": planted(network="eth-25g", adjust=Adjust(node_crowding=0.75))},
        {"network": "eth-25g"},
        ({"gpus": 4, "nodes": 2}, {"gpus": 32, "nodes": 16}),
        True,
    ),
    "slow cards, no baselines": (
        {"calibration": planted(device=MeasuredDevice(speed=0.6))},
        {},
        ONE_NODE,
        False,
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_twelve_noisy_runs_teach_a_machine_well_enough_for_other_models(name):
    truth, fields, setups, baselines = PLANTED[name]
    noise = np.exp(np.random.default_rng(0).normal(0, 0.03, 12))
    seen = runs_on(truth, fields, SEEN, setups, baselines)
    noisy = [replace(run, seconds=run.seconds * each) for run, each in zip(seen, noise, strict=True)]
    calibration = fit_machine(noisy, default_constants())[0]
    unseen = runs_on(truth, fields, UNSEEN, setups, baselines)
    assert max(abs(run.log_error()) for run in unseen) > 0.2
    assert max(abs(run.log_error(calibration=calibration)) for run in unseen) < 0.05


@pytest.mark.parametrize(
    "fields",
    [
        {"strategy": "dp", "gpus": 4, "baseline_ms": 45},
        {"strategy": "dp", "gpus": 4},
        {"gpus": 16, "nodes": 4, "network": "eth-100g", "baseline_ms": 70},
    ],
)
def test_the_fits_shortcuts_agree_with_predicting_from_the_calibration(fields):
    run = MeasuredRun("box", Scenario(**MACHINE | {"model": "resnet50"} | fields), 0.1)
    usual = resolve(run.scenario.but(baseline_ms=None))
    presets = Presets(usual, usual)
    trial = machine_fit.Trial(
        run, resolve(run.scenario.but(calibration=presets.tried(presets.prior))), presets
    )
    factors = Factors(0.3, -0.2, 0.1, -0.5, 1.0, -0.2, -1.2, 1.0, -0.1, -0.2, 0.6, 0.3, 0.03)

    def error(factors):
        return run.log_error(calibration=presets.calibration(factors))

    assert trial.log_error(factors) == pytest.approx(error(factors), abs=0.01)
    for name, slope in trial.slopes(factors)._asdict().items():
        moved = factors._replace(**{name: getattr(factors, name) + 0.05})
        assert slope == pytest.approx((error(moved) - error(factors)) / 0.05, abs=0.08, rel=0.15), name


def test_a_fit_simulates_each_run_only_a_few_dozen_times(monkeypatch):
    runs, jobs = runs_on(PLANTED["slow link"][0], {}, SEEN[:2], ONE_NODE), []
    monkeypatch.setattr(machine_fit, "simulate", lambda job: jobs.append(job) or simulate(job))
    fit_machine(runs, default_constants())
    assert 0 < len(jobs) <= 36 * len(runs)


def test_a_baseline_does_not_rescale_python_costs_that_a_calibration_gives():
    def cloning(baseline_ms, calibration):
        fields = MACHINE | {"model": "resnet50", "strategy": "dp", "gpus": 4, "batch_per_gpu": 2}
        spans = simulate(
            resolve(Scenario(**fields, baseline_ms=baseline_ms, calibration=calibration)).job
        ).spans
        return next(each.end - each.start for each in spans if each.name == "clone modules")

    measured = planted(host=MeasuredHost(launch_seconds=8e-6, clone_seconds=2e-5))
    assert cloning(50, measured) == pytest.approx(cloning(25, measured))
    assert cloning(50, None) > 1.5 * cloning(25, None)


@pytest.mark.parametrize(
    ("fields", "link", "wider"),
    [
        ({"model": "resnet50", "gpus": 4}, "pcie4", True),
        ({"model": "resnet50", "gpus": 1}, None, True),
        ({"model": "llama-3.2-1b", "gpus": 1, "batch_per_gpu": 1}, "pcie4", True),
        ({"model": "resnet50", "gpus": 1}, "pcie4", False),
        ({"model": "resnet50", "gpus": 1, "baseline_ms": 70}, None, False),
    ],
)
def test_runs_that_the_fit_missed_widen_the_answers_that_rest_on_them(fields, link, wider):
    def reach(run_error):
        calibration = Calibration(gpu="rtx-a6000", link=link, runs=12, run_error=run_error)
        p = emulator.predict(**MACHINE | fields, calibration=calibration)
        return math.log(p.step_seconds_high / p.step_seconds)

    if wider:  # 90% of a normal distribution lies within 1.645 deviations
        assert reach(0.01) < 1.645 * 0.5 < reach(0.5)
    else:
        assert reach(0.5) == reach(0.01)


def test_what_past_runs_left_does_not_cancel_in_a_decoders_speedup():
    fields = MACHINE | {"model": "llama-3.2-1b", "gpus": 4, "batch_per_gpu": 1}
    p = emulator.predict(**fields, calibration=planted(runs=12, run_error=0.2))
    assert math.log(p.speedup / p.speedup_low) > 1.645 * 0.2


def test_crowding_slows_each_doubling_of_gpus_up_to_eight():
    def seconds(gpus, adjust):
        job = resolve(Scenario(**MACHINE, gpus=gpus, calibration=planted(adjust=adjust))).job
        return job.machine.interconnect.collective_seconds("allreduce", 2**32)

    ratios = [seconds(gpus, Adjust(link_crowding=0.5)) / seconds(gpus, Adjust()) for gpus in (2, 4, 8, 16)]
    assert ratios == pytest.approx([1, 2, 4, 4], rel=1e-3)


def runs_file(tmp_path, bandwidth, models, factor=1.0):
    truth = {"calibration": planted(adjust=Adjust(link_bandwidth=bandwidth))}
    lines = ["model,gpus,gpu,link,strategy,batch_per_gpu,baseline_ms,measured_ms"]
    for run in runs_on(truth, {}, models, ONE_NODE):
        cells = [getattr(run.scenario, name) for name in lines[0].split(",")[:-1]]
        lines.append(",".join(map(str, [*cells, run.seconds * 1e3 * factor])))
    (path := tmp_path / "runs.csv").write_text("\n".join(lines))
    return path


def test_a_slow_link_is_named_and_survives_the_file(tmp_path):
    calibration, warnings = calibrate_from_runs(runs_file(tmp_path, 0.2, ["vgg16", "alexnet"]))
    assert calibration.adjust.link_bandwidth == pytest.approx(0.2, rel=0.1)
    assert "x4 or x8 slots" in warnings[0]
    write_calibration(calibration, path := tmp_path / "box.yaml")
    fitted, true = (
        step_seconds(model="vit_b_16", gpus=4, calibration=each, **MACHINE)
        for each in (str(path), planted(adjust=Adjust(link_bandwidth=0.2)))
    )
    assert math.isclose(fitted, true, rel_tol=0.05)


def test_two_runs_reveal_a_link_that_the_preset_hides():
    truth = {"calibration": planted(adjust=Adjust(link_bandwidth=0.02))}
    runs = runs_on(truth, {"batch_per_gpu": 128}, ["resnet50", "resnet101"], [{"gpus": 2}])
    calibration = fit_machine(runs, default_constants())[0]
    assert all(run.log_error() < -0.2 for run in runs)
    assert all(abs(run.log_error(calibration=calibration)) < 0.04 for run in runs)


def test_runs_that_hide_the_link_do_not_move_it(tmp_path):
    calibration, warnings = calibrate_from_runs(runs_file(tmp_path, 1.0, ["squeezenet1_0"], factor=1.02))
    assert 0.7 < calibration.adjust.link_bandwidth < 1.3 and not warnings


def test_runs_of_several_machines_are_refused(tmp_path):
    (path := tmp_path / "runs.csv").write_text("machine,gpus,measured_ms\na,2,70\nb,2,80\n")
    with pytest.raises(emulator.InputError, match="2 machines"):
        calibrate_from_runs(path)


def test_a_fit_to_an_earlier_releases_costs_is_trusted_less(tmp_path):
    fresh = calibrate_from_runs(runs_file(tmp_path, 1.0, ["squeezenet1_0"]))[0]
    write_calibration(fresh, path := tmp_path / "box.yaml")
    (older := tmp_path / "older.yaml").write_text(re.sub(r", costs: '\d+'", "", path.read_text()))
    new, old = (emulator.predict(**MACHINE, gpus=4, calibration=str(file)) for file in (path, older))
    assert old.step_seconds == new.step_seconds and old.step_seconds_high > 1.02 * new.step_seconds_high
    assert ["earlier release" in " ".join(answer.warnings) for answer in (new, old)] == [False, True]
