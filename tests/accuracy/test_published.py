"""Fails when accuracy on the carried runs gets worse. These runs are in the fit; `make accuracy` leaves them out."""

import numpy as np
import pytest

import emulator
from emulator.studies.validation import judge, mean_over_machines, score, score_by_machine
from tools.fitting import thinned
from tools.published import published


@pytest.mark.parametrize(
    ("name", "pooled", "machine_mean", "machine_p90", "covered"),
    [
        ("dp", 0.053, 0.06, 0.16, 0.9),
        ("ddp", 0.021, 0.027, 0.079, 0.87),
        ("sharded", 0.047, 0.043, 0.2, 0.65),
        ("single-gpu", 0.087, 0.087, 0.3, 0.85),
    ],
)
def test_errors_stay_down(name, pooled, machine_mean, machine_p90, covered):
    """A small draw of DataParallel's runs is too noisy: their errors differ much from model to model."""
    outcomes = [judge(run) for run in (published(name) if name == "dp" else thinned(published(name), 24))]
    overall, mean = score(outcomes), mean_over_machines(score_by_machine(outcomes).values())
    assert overall.median_error < pooled
    assert mean.median_error < machine_mean and mean.p90_error < machine_p90
    assert overall.coverage > covered


def test_the_gpt2_runs_are_not_traded_for_the_many_cnn_runs():
    errors = [run.log_error() for run in published("dp") if run.scenario.model.startswith("gpt2")]
    assert np.median(np.abs(errors)) < 0.04 and max(np.abs(errors)) < 0.12


def test_the_gain_from_channels_last():
    rates = {}
    for run in published("single-gpu"):
        if run.machine == "timm-3090":
            measured = run.scenario.batch_per_gpu / run.seconds
            rates[run.scenario.model, run.scenario.layout] = np.array(
                [measured, measured / np.exp(run.log_error())]
            )
    gains = {model: rates[model, "channels-last"] / rates[model, "contiguous"] - 1 for model, _ in rates}
    assert np.median([abs(predicted - measured) for measured, predicted in gains.values()]) < 0.075
    assert all(
        abs(gain[1]) < 0.05 for model, gain in gains.items() if model.startswith(("vit", "swin", "convnext"))
    )


@pytest.mark.parametrize(
    ("fields", "busy_seconds"),
    [
        # Device time per step in the profiles of pytorch/kineto@be239c0 and sarchlab/triosim@3fb3c06.
        ({"model": "resnet50", "gpu": "Tesla V100-DGXS-32GB", "batch_per_gpu": 32}, 0.1006),
        ({"model": "vgg13", "gpu": "h100", "batch_per_gpu": 512, "input_on": "device"}, 0.3464),
    ],
)
def test_the_roofline_against_profiles_that_are_not_in_the_fit(fields, busy_seconds):
    assert emulator.predict(**fields).step_seconds == pytest.approx(busy_seconds, rel=0.15)


def test_no_interval_reaches_past_a_networks_line_rate():
    p = emulator.predict(model="bert-large", precision="amp", gpus=16, nodes=2, network="eth-10g")
    assert p.step_seconds_low > 0.98 * p.scenario["params"] * 4 / (10e9 / 8)
