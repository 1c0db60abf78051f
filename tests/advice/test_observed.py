import pytest
from hypothesis import given
from hypothesis import strategies as st

import emulator
from emulator.strategies.simulate import simulate
from emulator.studies.observed import parse_observed

DDP = {"model": "resnet50", "gpus": 4, "strategy": "ddp", "input_on": "device", "batch_per_gpu": 32}


def causes(observation):
    return {each.resource: each for each in observation.causes}


def test_a_time_in_the_interval_is_expected(cli):
    p = emulator.predict(gpus=4)
    for period, seconds in (("step", p.step_seconds), ("epoch", p.epoch_seconds)):
        seen = cli("predict", "--gpus", 4, "--observed", f"{seconds * 1.01}s", "--json").json["observed"]
        assert (seen["period"], seen["expected"], seen["causes"]) == (period, True, [])
    assert p.explain(p.step_seconds_high * 0.999).expected
    assert not p.explain(p.step_seconds_high * 1.001).expected
    assert "is as expected" in cli("predict", "--gpus", 4, "--observed", f"{p.epoch_seconds}s").out


@pytest.mark.parametrize("period", ["step", "epoch"])
def test_it_recovers_a_slow_link(cli, period):
    real = emulator.predict(link="250MB/s", **DDP)
    seen = emulator.predict(link="10GB/s", **DDP).explain(f"{getattr(real, f'{period}_seconds')}s/{period}")
    measured = cli(
        "collective", "allreduce", "--size", "64MiB", "--gpus", 4, "--link", "250MB/s", "--json"
    ).json
    assert (seen.period, seen.expected) == (period, False)
    assert causes(seen)["link"].slowdown == pytest.approx(40, rel=0.05)
    assert causes(seen)["link"].bus_bandwidth == pytest.approx(measured[0]["bus_bandwidth"], rel=0.05)


def test_it_recovers_a_slow_loader():
    real = emulator.predict(loader_ms_per_sample=40, workers=4, **DDP)
    unknown = causes(emulator.predict(**DDP).explain(f"{real.step_seconds}s/step"))["loader"]
    assert unknown.samples_per_second == pytest.approx(4 * 4 / 0.040, rel=0.01)
    known = causes(
        emulator.predict(loader_ms_per_sample=1, workers=4, **DDP).explain(f"{real.step_seconds}s/step")
    )["loader"]
    assert known.slowdown == pytest.approx(40, rel=0.01)


def test_it_recovers_a_slow_host():
    p = emulator.predict(model="densenet121", gpus=4, global_batch=8)
    seconds = simulate(p.job.slowed(host=3)).step_seconds
    assert causes(p.explain(f"{seconds}s/step"))["host"].slowdown == pytest.approx(3, rel=0.01)


def test_an_impossible_time_has_no_cause(cli):
    text = cli("predict", "--gpus", 4, "--observed", "0.1ms").out
    assert "No plausible link, host or loader speed" in text
    assert "the timer waits for the GPUs" in text


def test_the_period_can_be_named(cli):
    p = emulator.predict(gpus=4)
    assert p.explain(f"{p.epoch_seconds} s per STEP").period == "step"
    assert p.explain("10ms/epoch").period == "epoch"
    between = cli("predict", "--gpus", 4, "--observed", f"{2 * p.step_seconds}s").out
    assert "If you timed one epoch, say so" in between
    assert "If it is an epoch, add --samples" in cli("predict", "--model", "gpt2", "--observed", "82min").out


@pytest.mark.parametrize("value", ["82", "-3s", "nan", "0s", "fast", "", "82s/epoch"])
def test_a_bad_time_is_refused(cli, value):
    outcome = cli("predict", "--model", "gpt2", f"--observed={value}")
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.startswith("error: --observed: ")


@given(st.text() | st.text("0123456789.,e-/ smhinpertoc") | st.floats())
def test_any_value_gives_a_time_or_our_error(value):
    try:
        seconds, _ = parse_observed(value)
    except emulator.InputError as error:
        assert error.where == "--observed"
    else:
        assert 0 < seconds <= 1e10
