"""The host's and the device's probes and the self-check, with real DataParallel on stand-in devices."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from emulator.calibrate.findings import Hints
from emulator.calibrate.probe import compute as probe_compute
from emulator.calibrate.probe import inventory as probe_inventory
from emulator.calibrate.probe.assembly import assemble, self_checked
from emulator.calibrate.probe.compute import compute_probes, handoff_seconds
from emulator.calibrate.probe.devices import Devices
from emulator.calibrate.probe.ranks import placements
from emulator.calibrate.probe.readings import FULL, Figure, Inventory, Note, Order
from emulator.calibrate.probe.stages import measure_locally
from emulator.calibrate.probe.timing import largest_that_fits, sweep
from emulator.costs.constants import default_constants
from emulator.hardware.calibration import Card, write_calibration
from emulator.hardware.gpus import gpu_of
from emulator.sim.gil import gil_stretch
from tests.oracles.stand_in_gpus import stand_in_gpus
from tests.probes.planted import TINY


class StandIns(Devices):
    is_gpu, backend = True, "nccl"


def test_the_whole_stage_runs_on_two_devices_and_checks_itself(tmp_path):
    readings = []
    with stand_in_gpus(2) as gpus:
        measure_locally(Order("local", TINY, str(tmp_path), 60), StandIns(range(2)), readings.append)
    assert not [each for each in readings if isinstance(each, Note) and each.failed]
    assert gpus.transfers[-1].op == "reduce"  # the self-check's last backward pass
    inventory = Inventory(("Some New GPU",) * 2, 8, {}, ("X NV4", "NV4 X"), card=Card("ada", 2**34))
    calibration = self_checked(assemble(readings, inventory, 2, Hints()), readings, str(tmp_path))
    write_calibration(calibration, tmp_path / "box.yaml")
    assert (calibration.gpu, calibration.link, calibration.host.cpu_cores) == ("Some New GPU", "nvlink", 8)
    assert gpu_of(calibration).memory_bytes == 2**34
    assert calibration.host.plan_seconds is not None
    assert set(calibration.device.matmul_flops) == {"fp32", "fp64"}
    assert [(each.devices, each.strategy) for each in calibration.checks] == [
        *((1, "alone, recorded"), (2, "dp, recorded"), (1, "alone, shapes only"), (2, "dp, shapes only"))
    ]


def test_cloning_is_the_slope_per_module_and_replica(monkeypatch):
    clock, plain = [0.0], nn.Module._replicate_for_data_parallel

    def charged(module):
        clock[0] += 30e-6
        return plain(module)

    monkeypatch.setattr(nn.Module, "_replicate_for_data_parallel", charged)
    monkeypatch.setattr("emulator.calibrate.probe.devices.perf_counter", lambda: clock[0])
    readings = []
    dict(compute_probes(Devices(), TINY, readings.append))["replicate"]()
    assert readings == [Figure("clone_seconds", pytest.approx(30e-6))]


@pytest.mark.parametrize("kernel", [probe_compute._matmul, probe_compute._convolution])
def test_flops_are_counted_as_torch_counts_them(kernel):
    from torch.utils.flop_counter import FlopCounterMode

    call, flops = kernel(Devices(), "fp32", 2)
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() == flops


@pytest.mark.parametrize("threads", [2, 8])
def test_a_planted_gil_handoff_is_recovered(threads):
    held = 7e-6 * default_constants().host["binding_launches"]
    contended = 7e-6 * gil_stretch(threads, held, 7e-6 - held, 4e-6)
    assert handoff_seconds(threads, 7e-6, contended) == pytest.approx(4e-6)
    assert handoff_seconds(threads, 7e-6, 6e-6) == handoff_seconds(threads, 7e-6, -1e-4) == 0


def test_a_sweep_ignores_lazy_starts_and_ends_before_it_gets_slow():
    def timer_at(size):
        starts = [30.0]
        return lambda calls: 1e-3 + size / 25e6 + (starts.pop() if starts else 0)

    samples = list(sweep(timer_at, FULL, 2**28, parts=3))
    assert [each.seconds for each in samples] == pytest.approx([1e-3 + s.bytes / 25e6 for s in samples], 1e-5)
    assert FULL.longest_seconds / 2 < samples[-1].seconds <= FULL.longest_seconds
    assert all(each.bytes % 12 == 0 for each in samples)


def test_buffers_shrink_until_they_fit():
    def allocate(size):
        if size > 5e6:
            raise torch.cuda.OutOfMemoryError

    assert largest_that_fits(allocate, FULL) == 2**22


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ((6,), [(2, 1), (4, 1), (6, 1)]),
        ((1, 1, 1), [(2, 2), (3, 3)]),
        ((4, 4, 4, 4), [(2, 1), (4, 1), (8, 2), (16, 4)]),
    ],
)
def test_ranks_are_measured_inside_a_node_and_then_by_whole_nodes(nodes, expected):
    assert placements(nodes) == expected


def test_nvidia_smi_is_read_in_cudas_order(monkeypatch):
    class Properties:
        def __init__(self, index):
            self.name, self.uuid = "NVIDIA A40", ("cc-2", "aa-0")[index]
            self.major, self.minor, self.total_memory = 8, 6, 2**35

    slots = "0, 4, 16\n1, [N/A], [N/A]\n2, 3, 4\n"
    table = "0, GPU-aa-0, 97, 550.1\n1, GPU-bb-1, 0, 550.1\n2, GPU-cc-2, [N/A], 550.1\n"
    topology = "\tGPU0\tGPU1\tGPU2\nGPU0\t X \tNV4\tSYS\nGPU1\tNV4\t X \tPHB\nGPU2\tSYS\tPHB\t X \n"
    answers = {"is_available": lambda: True, "device_count": lambda: 2, "get_device_properties": Properties}
    for name, answer in {**answers, "can_device_access_peer": lambda a, b: False}.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(probe_inventory, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(
        probe_inventory,
        "nvidia_smi",
        lambda first, *_: topology if first == "topo" else slots if "pcie" in first else table,
    )
    found = probe_inventory.take_inventory()
    assert (found.paths, found.utilization, found.slots) == (("X SYS", "SYS X"), (0, 0.97), ((3, 4), (4, 16)))
    assert (found.peer_access, found.card) == (((True, False), (False, True)), Card("ampere", 2**35))
    assert found.versions["driver"] == "550.1"

    monkeypatch.setattr(probe_inventory, "nvidia_smi", lambda *_: "Failed to initialize NVML")
    found = probe_inventory.take_inventory()
    assert (found.names, found.paths, found.utilization) == (("NVIDIA A40",) * 2, (), ())


def test_gpus_that_torch_cannot_use_are_not_passed_over_silently(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(probe_inventory, "nvidia_smi", lambda *_: "GPU 0: NVIDIA A40 (UUID: GPU-aa-0)")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "cannot use them" in probe_inventory.take_inventory().text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert probe_inventory.take_inventory().names == ()


@given(
    st.text()
    | st.lists(st.sampled_from(["0, GPU-a, 5, 1", "7, GPU-b, ², x", "GPU0 X NV1", "GPU1 NV1 X"])).map(
        "\n".join
    )
)
def test_any_output_of_nvidia_smi_gives_what_it_can(text):
    with mock.patch.multiple(probe_inventory, nvidia_smi=lambda *_: text, _LOOK_SECONDS=0):
        rows = probe_inventory._rows(["a", "b"])
        assert len(probe_inventory._utilization(["a", "b"], rows)) in (0, 2)
        assert len(probe_inventory._paths([int(row[0]) for row in rows])) in (0, 2)
