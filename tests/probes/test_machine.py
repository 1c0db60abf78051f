"""What measuring makes of the machine around it: slots, NCCL's settings, quotas, old cards and fast links."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from emulator.calibrate.findings import Hints
from emulator.calibrate.probe.assembly import assemble
from emulator.calibrate.probe.devices import Devices, nothing
from emulator.calibrate.probe.inventory import first_kernel, usable_cores
from emulator.calibrate.probe.overlap import overlap_slowdown
from emulator.calibrate.probe.plans import plan_probes
from emulator.calibrate.probe.ranks import operations
from emulator.calibrate.probe.readings import Figure, Inventory, Point
from emulator.hardware.calibration import Sample
from emulator.hardware.gpus import find_gpu
from emulator.hardware.interconnect import build_interconnect
from tests.probes.planted import TINY, planted_gpus


def test_a_plan_is_what_a_new_thread_pays_once_for_each_shape(monkeypatch):
    clock, loaded, own = [0.0], set(), threading.local()

    def convolve(images, weight, *rest):
        plans, shape = vars(own).setdefault("plans", set()), (images.shape, weight.shape, rest)
        clock[0] += 20e-6 + 3e-3 * (not plans) + 600e-6 * (shape not in plans) + 0.1 * (shape not in loaded)
        plans.add(shape)
        loaded.add(shape)

    monkeypatch.setattr(torch, "conv2d", convolve)
    monkeypatch.setattr("emulator.calibrate.probe.devices.perf_counter", lambda: clock[0])
    readings = []
    ((_, probe),) = plan_probes(Devices(), TINY, readings.append)
    probe()
    assert readings == [Figure("plan_seconds", pytest.approx(600e-6))]


@pytest.mark.parametrize("sending", [20e-6, 2e-3])
def test_overlap_is_seen_even_if_an_allreduce_is_shorter_than_its_launch(sending):
    """The second stand-in plays NCCL's stream, which starts behind the first one's work."""
    with planted_gpus(2) as both:
        devices, machine = both.only([0]), both.floats(4).machine

        def allreduce(async_op=False):
            machine.free_at[1] = max(machine.free_at)
            machine.launch([1] if async_op else [0, 1], sending)
            return SimpleNamespace(wait=lambda: machine.synchronize(1))

        def layer():
            beside = machine.free_at[1] > max(machine.now, machine.free_at[0])
            machine.launch([0], 500e-6 / (0.7 if beside else 1))

        assert overlap_slowdown(devices, TINY, layer, allreduce, nothing, list) == pytest.approx(
            0.3, abs=0.04
        )


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "450000 100000"}, 4),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 64),
        (
            {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "600000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"},
            6,
        ),
        ({"proc/self/cgroup": "0::/jobs/mine", "sys/fs/cgroup/jobs/cpu.max": "800000 100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_a_card_without_kernels_is_named(monkeypatch):
    class SecondIsOld(Devices):
        def floats(self, size, index=0):
            if index:
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            return super().floats(size)

    old = SimpleNamespace(name="Tesla P40", major=6, minor=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: old}.get)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    assert first_kernel(SecondIsOld([0])) is None
    note = first_kernel(SecondIsOld([0, 1]))
    assert note.final and "Tesla P40 (sm_61), only for sm_75, sm_90" in note.text


def test_without_nccl_ranks_keep_to_what_gloo_can_do_on_gpus():
    assert operations("gloo", True, 1) == ["allreduce", "broadcast"]
    assert "--backend gloo" in calibrated({"nccl": "none"}).notes[0]


def calibrated(versions, slot=(4, 16), rate=25e9):
    access = ((True, True),) * 2
    inventory = Inventory(("NVIDIA L40S",) * 2, 8, versions, ("X NODE", "NODE X"), access, slots=(slot,) * 2)
    return assemble(
        [Point("copy-pinned", 1, 1, "nccl", "", Sample(2**26, 2**26 / rate))], inventory, 2, Hints()
    )


@pytest.mark.parametrize(
    ("slot", "rate", "link"),
    [
        ((4, 8), 13e9, "pcie4-x8"),
        ((4, 16), 13e9, "pcie4"),
        ((4, 1), 25e9, "pcie4"),
        ((2, 4), 1.5e9, "pcie3-x2"),
    ],
)
def test_the_slot_is_the_drivers_unless_a_copy_beats_it(slot, rate, link):
    assert calibrated({}, slot, rate).link == link


@pytest.mark.parametrize(
    ("versions", "transport"),
    [
        ({"cpu": "Intel Xeon"}, "host-memory"),
        ({"cpu": "AMD EPYC"}, "pcie"),
        ({"cpu": "AMD EPYC", "NCCL_P2P_DISABLE": "1"}, "host-memory"),
        ({"cpu": "AMD EPYC", "NCCL_P2P_DISABLE": "0"}, "pcie"),
        ({"NCCL_P2P_LEVEL": "sys"}, "pcie"),
        ({"NCCL_P2P_LEVEL": "3"}, "pcie"),
    ],
)
def test_the_host_and_nccls_settings_decide_its_transport(versions, transport):
    calibration = calibrated(versions)
    assert calibration.topology.p2p
    assert (
        build_interconnect(find_gpu("l40s"), None, (2,), None, calibration=calibration).transport == transport
    )
