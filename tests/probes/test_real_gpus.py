"""What only real GPUs can show. `make test-gpu` runs these, on an idle machine."""

import pytest
import torch

from emulator.calibrate.findings import Hints
from emulator.calibrate.probe.devices import CudaDevices
from emulator.calibrate.probe.measure import measure
from emulator.calibrate.probe.readings import QUICK
from emulator.hardware.gpus import find_gpu
from emulator.hardware.names import OPERATIONS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
several = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def calibration():
    measured = measure(QUICK, Hints(), 300, False, print, lambda done, total: None)
    assert measured.complete, measured.calibration.notes
    return measured.calibration


def test_events_and_the_wall_clock_agree_on_long_work_on_the_last_gpu():
    devices = CudaDevices(range(torch.cuda.device_count()))
    matrix = torch.randn(4096, 4096, device=devices.place(-1))
    timers = devices.total_seconds, devices.queued_seconds
    wall, events = (min(timer(lambda: matrix @ matrix, 10) for _ in range(5)) for timer in timers)
    assert events == pytest.approx(wall, rel=0.15)


def test_held_streams_keep_launches_out_of_the_timing():
    devices = CudaDevices([0])
    small = devices.floats(64)
    timers = devices.host_seconds, devices.queued_seconds
    host, queued = (min(timer(lambda: small + small, 10) for _ in range(20)) for timer in timers)
    assert 0 < queued < host


def test_rates_lie_within_the_datasheets(calibration):
    gpu, device = find_gpu(calibration.gpu), calibration.device
    assert 0.4 < device.matmul_flops["fp32"] / gpu.fp32_flops < 1.25
    assert 0.4 < device.memory_bandwidth / gpu.memory_bandwidth < 1.05
    last = {each.op: each.seconds[-1] for each in calibration.curves}
    assert last["copy-pinned"] < 1.1 * last["copy-pageable"]


@several
def test_every_operation_and_pair_is_measured(calibration):
    count = torch.cuda.device_count()
    measured = {each.op for each in calibration.curves if each.gpus == count}
    assert measured >= {*OPERATIONS, "scatter-pinned", "scatter-pageable"}
    assert sum(rate > 0 for row in calibration.topology.peer_bandwidth for rate in row) == count * (count - 1)
    assert calibration.device.overlap_slowdown is not None


def test_the_self_check_holds(calibration):
    recorded = [each for each in calibration.checks if each.strategy.endswith("recorded")]
    assert len(recorded) == (3 if torch.cuda.device_count() > 1 else 1)
    for each in recorded:
        assert each.predicted_seconds == pytest.approx(each.measured_seconds, rel=0.25), each
