"""The multi-GPU probes, run through PyTorch's scatter and gather on a machine whose costs are known."""

import pytest

from emulator.calibrate.findings import Hints
from emulator.calibrate.probe.assembly import assemble
from emulator.calibrate.probe.links import link_probes
from emulator.calibrate.probe.readings import Effort, Inventory, Note, Point
from emulator.calibrate.probe.timing import run_probes
from emulator.hardware.calibration import read_calibration, write_calibration
from emulator.hardware.gpus import find_gpu
from emulator.hardware.interconnect import build_interconnect
from tests.probes.planted import COLLECTIVE, PAGEABLE, PINNED, TINY, peer, planted_gpus, seconds

EFFORT = Effort(tuple(4**power for power in range(5, 12)), 0.01, (7, 9), 1.0, 3)


def measured(count, effort, **machine):
    readings = []
    with planted_gpus(count, **machine) as devices:
        run_probes(link_probes(devices, effort, readings.append), readings.append)
    inventory = Inventory(("NVIDIA A40",) * count, 16, {}, peer_access=((True,) * count,) * count)
    return readings, assemble(readings, inventory, count, Hints())


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("planted") / "box.yaml"
    write_calibration(measured(4, EFFORT)[1], path)
    return read_calibration(path)


@pytest.mark.parametrize("gpus", [2, 4])
@pytest.mark.parametrize("size", [1024, 100_000, 3_000_000, 50_000_000])
def test_planted_costs_come_back_out_of_the_simulator(calibration, gpus, size):
    machine = build_interconnect(find_gpu("a40"), None, (gpus,), None, calibration=calibration)
    serial = sum(seconds(peer(0, other), size / gpus) for other in range(1, gpus))
    expected = {"broadcast": seconds(COLLECTIVE, size), "reduce": seconds(COLLECTIVE, size)}
    expected |= {"scatter": serial, "gather": serial}
    assert {op: machine.collective_seconds(op, size) for op in expected} == pytest.approx(expected, rel=0.06)
    assert machine.host_copy(0, size, True).seconds == pytest.approx(seconds(PINNED, size), rel=0.06)
    assert machine.host_copy(0, size, False).seconds == pytest.approx(seconds(PAGEABLE, size), rel=0.06)
    assert machine.peer_copy(0, 1, size).seconds == pytest.approx(seconds(peer(0, 1), size), rel=0.06)


def test_every_pair_has_its_own_latency_and_bandwidth(calibration):
    topology = calibration.topology
    for source in range(4):
        for target in range(4):
            found = topology.peer_latency[source][target], topology.peer_bandwidth[source][target]
            assert found == pytest.approx(peer(source, target) if source != target else (0, 0), rel=0.06)


def test_transfers_that_run_together_are_timed_to_the_last(calibration):
    last = {(each.op, each.gpus): (each.bytes[-1], each.seconds[-1]) for each in calibration.curves}
    size, together = last["copy-peer", 4]
    assert together == pytest.approx(seconds(peer(0, 2), size), rel=0.08)
    size, pinned = last["scatter-pinned", 4]
    assert pinned == pytest.approx(seconds(PINNED, size / 4), rel=0.12)  # the launches are staggered
    size, pageable = last["scatter-pageable", 4]
    assert pageable == pytest.approx(4 * seconds(PAGEABLE, size / 4), rel=0.06)


def test_one_gpu_has_copies_from_the_host_and_a_preset_link():
    _, calibration = measured(1, TINY)
    assert {each.op for each in calibration.curves} == {"copy-pinned", "copy-pageable"}
    assert build_interconnect(find_gpu("a40"), None, (4,), None, calibration=calibration).basis == "preset"


def test_three_gpus_are_measured_as_two_and_as_three():
    readings, calibration = measured(3, TINY)
    assert not [each for each in readings if isinstance(each, Note)]
    assert [each.gpus for each in calibration.curves if each.op == "gather"] == [2, 3]


def test_running_out_of_memory_keeps_the_smaller_sizes_and_the_other_probes():
    readings, calibration = measured(2, TINY, memory=2**15)
    sizes = [each.sample.bytes for each in readings if isinstance(each, Point) and each.op == "reduce"]
    assert sizes == [2**10, 2**14]
    assert any("reduce on 2 GPUs: out of memory" in each for each in calibration.notes)
    assert any("ends at 16 KiB" in each for each in calibration.notes)


@pytest.mark.parametrize(("nccl", "counts"), [(True, [2, 4]), (False, [2, 3, 4])])
def test_without_nccl_no_count_is_left_to_a_ring(monkeypatch, nccl, counts):
    monkeypatch.setattr("emulator.calibrate.probe.links.has_nccl", lambda: nccl)
    assert [each.gpus for each in measured(4, TINY)[1].curves if each.op == "reduce"] == counts
