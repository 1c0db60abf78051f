"""Measuring a machine that is just as its preset says changes no answer."""

import pytest

from emulator.common.files import data_folder
from emulator.hardware.calibration import Calibration, Curve
from emulator.hardware.names import RINGS
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario
from emulator.strategies.simulate import simulate

WORK = {"model": "vgg16", "batch_per_gpu": 8}
STRATEGIES = ("dp", "ddp", "fsdp")


def assert_unchanged(calibration, strategies, **fields):
    for strategy in strategies:
        preset, calibrated = (
            simulate(
                resolve(Scenario(**WORK, **fields, strategy=strategy, calibration=each)).job
            ).step_seconds
            for each in (None, calibration)
        )
        assert calibrated == pytest.approx(preset, rel=0.01), strategy


@pytest.mark.parametrize(
    ("preset", "gpu", "link"),
    [
        ("pcie", "a100-pcie", "pcie4"),
        ("pcie-nop2p", "rtx-4090", "pcie4-nop2p-server"),
        ("nvlink2", "v100", "nvlink"),
        ("nvlink3", "a100", "nvswitch"),
        ("nvlink4", "h100", "nvswitch"),
        ("nvlink5", "b200", "nvswitch"),
        ("xgmi", "mi300x", "xgmi"),
    ],
)
@pytest.mark.parametrize("gpus", [2, 8])
def test_a_presets_own_file(preset, gpu, link, gpus):
    path = data_folder("calibration") / "presets" / f"{preset}.yaml"
    assert_unchanged(str(path), STRATEGIES, gpu=gpu, link=link, gpus=gpus)


@pytest.mark.parametrize(
    "machine",
    [
        {"gpu": "rtx-2080-ti", "link": "pcie3-nop2p", "gpus": 2},
        {"gpu": "rtx-4090", "link": "pcie4-nop2p", "gpus": 4},
        {"gpu": "h100-pcie", "link": "pcie5", "gpus": 4},
        {"gpu": "a100", "link": "nvswitch", "gpus": 8},
        {"gpu": "rtx-4090", "link": "pcie4-nop2p", "gpus": 8, "nodes": 2, "network": "ib-200g"},
        {"gpu": "a100", "link": "nvswitch", "gpus": 32, "nodes": 4, "network": "eth-100g"},
    ],
)
def test_the_curves_that_collective_prints(machine, cli):
    flags = [f"--{name}={value}" for name, value in machine.items()]
    flags += [f"--size={2**power}" for power in range(10, 31)]
    curves = []
    for op in RINGS:
        rows = cli("collective", op, *flags, "--json").json
        sizes, seconds = (tuple(row[key] for row in rows) for key in ("bytes", "seconds"))
        curves.append(Curve(op, machine["gpus"], sizes, seconds, machine.get("nodes", 1)))
    names = {name: machine.get(name) for name in ("gpu", "link", "network")}
    assert_unchanged(Calibration(**names, curves=tuple(curves)), STRATEGIES["nodes" in machine :], **machine)


def test_a_server_of_geforce_cards_is_near_its_published_sweep(cli):
    """Eight RTX 4090s reach 15.0 GB/s of bus bandwidth (charlie0129/blog). No training run may slow the preset."""
    (row,) = cli("collective", "allreduce", "--size=128MiB", "--gpus=8", "--gpu=rtx-4090", "--json").json
    assert row["bus_bandwidth"] == pytest.approx(15e9, rel=0.3)


def test_more_than_two_gpus_lose_more_through_host_memory():
    def efficiency(link, gpus):
        return resolve(Scenario(**WORK, gpu="l40s", link=link, gpus=gpus)).job.machine.link.efficiency

    assert efficiency("pcie4-nop2p", 4) < efficiency("pcie4-nop2p", 2) == efficiency("pcie4", 4) <= 1
