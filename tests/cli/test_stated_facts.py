"""What users know of their own runs and machines: rates in any unit, several GPUs, a card of their own."""

import pytest
from msgspec.structs import replace

import emulator
from emulator.hardware.calibration import Calibration, Card, MeasuredDevice
from emulator.scenario.kinds import MILLISECONDS

BERT = {"model": "bert-large", "input": "seq:128", "batch_per_gpu": 8, "gpu": "a100"}
MEASURED = {"model": "resnet50", "gpu": "a100", "strategy": "ddp", "link": "pcie4", "baseline_gpus": 4}


@pytest.mark.parametrize("field", ["baseline_ms", "baseline_throughput"])
@pytest.mark.parametrize("pace", ["0.25s/it", "4 it/s", "32 samples/s", "4096 tokens/s", "4.096k tok/sec"])
def test_every_unit_gives_the_same_baseline(field, pace):
    assert emulator.predict(**BERT, **{field: pace}).step_seconds == pytest.approx(0.25)


@pytest.mark.parametrize("pace", ["0.25 s/it", "4it/s", "64 samples/s", "8192 tokens/s"])
def test_an_observed_rate_counts_all_gpus(pace):
    seen = emulator.predict(**BERT, gpus=2, strategy="ddp").explain(pace)
    assert (seen.seconds, seen.period, seen.period_guessed) == (pytest.approx(0.25), "step", False)


def test_a_measured_step_may_be_a_rate():
    assert MILLISECONDS.parse("4 it/s") == MILLISECONDS.parse("0.25s/it") == 250


@pytest.mark.parametrize(("pace", "says"), [("9 tokens/s", "needs a sequence"), ("0 it/s", "out of range")])
def test_a_rate_that_cannot_be_is_refused(pace, says):
    with pytest.raises(emulator.InputError, match=says):
        emulator.predict(model="resnet18", baseline_ms=pace)


@pytest.mark.parametrize(
    "fields",
    [
        {"gpus": 4},
        {"gpus": 4, "strategy": "dp"},
        {"gpus": 4, "global_batch": 256},
        {"gpus": 4, "nodes": 2, "network": "eth-25g"},
    ],
)
def test_a_baseline_from_several_gpus_is_reproduced_on_them(fields):
    assert emulator.predict(**MEASURED | fields, baseline_ms=400).step_seconds == pytest.approx(0.4)


def test_a_baseline_from_several_gpus_keeps_its_link(cli):
    slow = MEASURED | {"model": "vgg16", "link": "3GB/s+5us", "gpus": 4, "baseline_ms": 500}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in slow.items()]
    answer = cli("predict", *flags, "--versus", "link=nvlink", "--json").json
    assert answer["step_seconds"] == pytest.approx(0.5)
    assert answer["versus"]["step_seconds"] < 0.45
    links = slow | {"link": ["3GB/s+5us", "nvlink"]}
    with pytest.raises(emulator.InputError, match="--baseline-setup link="):
        emulator.sweep(**links)
    swept = emulator.sweep(**links, baseline_setup="link=3GB/s+5us")
    assert [each.step_seconds for each in swept] == pytest.approx([0.5, answer["versus"]["step_seconds"]])


@pytest.mark.parametrize(("gpus", "nodes"), [(8, 1), (12, 2), (32, 4)])
def test_a_named_network_means_nodes_of_eight(gpus, nodes):
    implied = emulator.predict(gpus=gpus, network="eth-25g")
    assert implied.scenario["nodes"] == nodes
    assert (
        implied.step_seconds == emulator.predict(gpus=gpus, network="eth-25g", gpus_per_node=8).step_seconds
    )
    assert any("no effect" in each for each in implied.warnings) == (nodes == 1)


@pytest.mark.parametrize("card", [Card(generation="ampere", memory_bytes=2**34), None])
def test_an_unknown_cards_rates_stay_with_it(card):
    device = MeasuredDevice(matmul_flops={"fp32": 2e12}, memory_bandwidth=2e11, speed=0.9)
    calibration = Calibration(gpu="Acme Z1", card=card, device=device)
    own = emulator.predict(model="bert-large", calibration=calibration)
    assert own.scenario["gpu"] == "Acme Z1"
    assert (own.memory_capacity_bytes == 2**34) == bool(card)
    for gpu in ("a100", "h100"):
        other, unmeasured = (
            emulator.predict(model="bert-large", gpu=gpu, calibration=each).step_seconds
            for each in (calibration, replace(calibration, device=MeasuredDevice()))
        )
        assert other == pytest.approx(unmeasured, rel=1e-3) and other < own.step_seconds / 3
    based = emulator.predict(model="bert-large", calibration=calibration, baseline_ms=2000)
    assert based.step_seconds == pytest.approx(2)
