from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins

import emulator
from emulator.common.errors import InputError
from emulator.hardware.calibration import (
    Calibration,
    Curve,
    MeasuredHost,
    read_calibration,
    write_calibration,
)
from emulator.hardware.gpus import find_gpu
from emulator.hardware.interconnect import build_interconnect

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1" / "calibration.yaml"


def test_format_1_opens_and_survives_a_round_trip(tmp_path):
    calibration = read_calibration(FIXTURE)
    assert calibration.device.matmul_flops["fp16"] == 1.1e14
    machine = build_interconnect(find_gpu("rtx-a6000"), None, (2,), None, calibration=calibration)
    assert machine.collective_seconds("allreduce", 2**20) == pytest.approx(2 * 1e-5 + 4e-5 / 0.8)
    write_calibration(calibration, tmp_path / "again.yaml")
    assert to_builtins(read_calibration(tmp_path / "again.yaml")) == to_builtins(calibration)
    with pytest.raises(InputError, match="--force"):
        write_calibration(calibration, tmp_path / "again.yaml")


def test_what_could_not_be_read_back_is_not_written(tmp_path):
    with pytest.raises(InputError, match="launch_seconds"):
        write_calibration(Calibration(host=MeasuredHost(launch_seconds=float("nan"))), tmp_path / "bad.yaml")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version: 1", "version: 2", "Upgrade"),
        ("format: gpu", "format: other", "not a calibration"),
        ("runs: 3", "run: 3", "line 10.*'runs'"),
        ("link: nvlink", "link: nvlnk", "line 6.*'nvlink'"),
        ("[1e-5, 5e-5, 0.007]", "[1e-5, 5e-6, 0.007]", "never fall"),
        ("[1e-5, 5e-5, 0.007]", "[1e-5, 5e-5]", "one entry"),
        ("speed: 0.95", "speed: -1", "line 18"),
        ("speed: 0.95", "speed: nan", "line 18"),
        ("[X NV4, NV4 X]", "[X NV4, NV4]", "row and a column"),
    ],
)
def test_damage_is_named(tmp_path, old, new, cause):
    path = tmp_path / "damaged.yaml"
    path.write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_calibration(path)


@given(st.data())
def test_any_edit_gives_finite_costs_or_our_error(tmp_path_factory, data):
    words = FIXTURE.read_text().split(" ")
    figures = [index for index, word in enumerate(words) if word[:1].isdigit()]
    for _ in range(2):
        index = data.draw(st.sampled_from(figures))
        value = data.draw(st.sampled_from(["0", "1", "2", "1e-12", "1e18", "-1", "inf", "x", "null", "[]"]))
        words[index] = value + words[index].lstrip("0123456789.e-")
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(" ".join(words))
    try:
        calibration = read_calibration(path)
    except InputError:
        return
    for sizes, backend in (((2,), "nccl"), ((8,), "nccl"), ((2, 2, 1), "gloo"), ((4, 4), "nccl")):
        machine = build_interconnect(find_gpu("a100"), None, sizes, None, backend, calibration)
        seconds = [machine.collective_seconds("allgather", 1e7), machine.peer_copy(0, 1, 1e7).seconds]
        assert all(0 < each < float("inf") for each in seconds)


def curve(op, backend, nodes=1):
    """Every size takes a second."""
    return Curve(op, 2, (1, 2**30), (1.0, 1.0), nodes, backend)


NO_GPUS = Calibration(gpu="cpu", link="loopback", curves=(curve("allreduce", "gloo"),))
NO_NCCL = Calibration(gpu="a100", link="pcie4", curves=(*NO_GPUS.curves, curve("broadcast", "nccl")))
TWO_HOSTS = Calibration(gpu="cpu", link="loopback", curves=(curve("allreduce", "gloo", 2),))


@pytest.mark.parametrize(
    ("calibration", "fields", "backend", "warning"),
    [
        (NO_GPUS, {}, "gloo", None),
        (NO_GPUS, {"gpu": "a100"}, "nccl", "link is a preset"),
        (NO_GPUS, {"gpu": "a100", "link": "calibrated"}, "gloo", None),
        (NO_GPUS, {"gpu": "a100", "link": "loopback", "backend": "nccl"}, "gloo", "the backend is gloo"),
        (TWO_HOSTS, {"gpu": "a100", "nodes": 2}, "nccl", "only on gloo"),
        (NO_NCCL, {}, "gloo", None),
        (NO_NCCL, {"backend": "nccl"}, "nccl", "only on gloo"),
        (NO_NCCL, {"strategy": "dp"}, "nccl", None),
    ],
)
def test_the_backend_is_the_one_whose_curves_are_used(calibration, fields, backend, warning):
    p = emulator.predict(**{"calibration": calibration, "gpus": 2, "strategy": "ddp", **fields})
    assert p.scenario["backend"] == backend
    if backend == "gloo":
        assert p.job.machine.interconnect.collective_seconds("allreduce", 2**20) == pytest.approx(1, rel=0.01)
    about_gloo = [each for each in p.warnings if "gloo" in each]
    assert [warning in each for each in about_gloo] == [True] * bool(warning)
