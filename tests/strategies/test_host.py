"""Laws of the host's time, one field at a time. Measured figures are those of calibration/gpu/replicas.csv."""

import pytest

import emulator
from emulator.hardware.calibration import Calibration, MeasuredHost

TINY = {"model": "resnet50", "gpu": "h100", "batch_per_gpu": 2, "input_on": "device"}


def answer(**fields):
    return emulator.predict(**TINY | fields)


def forward(**fields):
    return answer(**fields).phases["forward"].seconds


@pytest.mark.parametrize(
    "change", [{"precision": "amp"}, {"clip": True}, {"optimizer": "adam"}, {"torch_version": "1.10"}]
)
def test_more_calls_lengthen_a_launch_bound_step(change):
    plain, changed = answer(), answer(**change)
    assert plain.bottleneck == changed.bottleneck == "host"
    assert changed.phases["optimizer"].seconds > 1.2 * plain.phases["optimizer"].seconds


def test_replicas_plan_side_by_side_and_search_in_turn():
    assert forward(gpus=4) == pytest.approx(forward(gpus=2), rel=0.1)
    assert forward(gpus=4, precision="amp") > 1.15 * forward(gpus=4)
    searching = [forward(gpus=gpus, cudnn_benchmark=True) - forward(gpus=gpus) for gpus in (2, 4)]
    assert searching[1] == pytest.approx(2 * searching[0], rel=0.02)
    assert answer(gpus=4, cudnn_benchmark=True).step_seconds == pytest.approx(2.96, rel=0.2)


@pytest.mark.parametrize(
    "fields", [{"gpus": 1}, {"strategy": "ddp"}, {"torch_version": "2.0"}, {"cudnn_v8": False}]
)
def test_a_search_that_is_remembered_is_paid_once(fields):
    def with_search(samples, searches):
        return answer(**{"gpus": 4, "samples": samples, "cudnn_benchmark": searches} | fields)

    short, long = (
        with_search(n, True).epoch_seconds - with_search(n, False).epoch_seconds for n in (80, 8000)
    )
    assert short == pytest.approx(long) and 0.5 < short < 5
    assert with_search(80, True).step_seconds == with_search(80, False).step_seconds
    assert not any("cudnn" in warning for warning in with_search(80, True).warnings)


def test_only_a_search_in_every_step_is_warned_of():
    assert not any("cudnn" in warning for warning in answer(gpus=4).warnings)
    assert any("cudnn.benchmark" in warning for warning in answer(gpus=4, cudnn_benchmark=True).warnings)
    with pytest.raises(emulator.InputError, match="no bf16 convolutions"):
        answer(cudnn_v8=False, precision="bf16-mixed")


@pytest.mark.parametrize("searches", [False, True])
def test_planning_follows_the_host_of_a_baseline_or_a_calibration(searches):
    def slower(make):
        fast, slow = (forward(gpus=2, cudnn_benchmark=searches, **make(times)) for times in (1, 2))
        return slow / fast

    assert slower(lambda times: {"baseline_ms": 20 * times}) == pytest.approx(2, rel=0.05)
    assert slower(
        lambda times: {"calibration": Calibration(host=MeasuredHost(launch_seconds=1e-5 * times))}
    ) == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_a_measured_plan_replaces_the_usual_one(gpu):
    free, dear = (
        forward(
            gpu=gpu,
            gpus=2,
            calibration=Calibration(host=MeasuredHost(launch_seconds=1e-5, plan_seconds=seconds)),
        )
        for seconds in (0.004, 0.005)
    )
    assert dear - free == pytest.approx(23 * 0.001, rel=0.02)  # ResNet-50 has 23 distinct convolutions


def test_a_baseline_keeps_the_clipping_that_it_was_measured_with():
    assert answer(clip=True, baseline_ms=25).step_seconds == pytest.approx(0.025)
    assert answer(clip=True, baseline_ms=25, baseline_clip=False).step_seconds > 0.026
