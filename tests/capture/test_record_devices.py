"""Recording under DDP and DataParallel, and the CUDA path with stand-ins for the driver."""

import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import emulator
from emulator.capture.record import engines
from emulator.capture.record.recorder import record
from emulator.common.errors import InputError
from emulator.sim.replay import replay
from emulator.trace.file import check_trace
from tests.capture.models import small_cnn, train


def recorded(model, batch=4, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = (
        (torch.randn(batch, 3, 16, 16).to(device), torch.zeros(batch).long().to(device)) for _ in range(12)
    )
    with record(model, optimizer, steps=3) as recorder:
        train(model, optimizer, batches)
    check_trace(recorder.trace)
    return recorder.trace


def model_work(trace):
    """The kernels and ready gradients of the model itself, in order."""
    names = {each.gradient: each.name for each in trace.parameters}
    return [
        (
            each.name,
            each.phase,
            each.layer,
            each.flops,
            names[each.writes[0]] if each.kind == "accumulate" else "",
        )
        for each in trace.primitives
        if each.kind != "view"
    ]


def test_ddps_own_work_is_left_out():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def done(state, bucket):
        torch.distributed.all_reduce(bucket.buffer())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        model = nn.parallel.DistributedDataParallel(small_cnn())
        model.register_comm_hook(None, done)
        trace = recorded(model)
    finally:
        torch.distributed.destroy_process_group()
    assert trace.world_size == 4
    assert model_work(trace) == model_work(recorded(small_cnn()))


def test_data_parallel_on_one_device_is_the_bare_model():
    assert model_work(recorded(nn.DataParallel(small_cnn()))) == model_work(recorded(small_cnn()))


class Copies(torch.autograd.Function):
    """As Broadcast: one node for all parameters, whose first replica shares their storage."""

    @staticmethod
    def forward(ctx, *tensors):
        return (*(each.view_as(each) for each in tensors), *(each.clone() for each in tensors))

    @staticmethod
    def backward(ctx, *gradients):
        half = len(gradients) // 2
        return tuple(a + b for a, b in zip(gradients[:half], gradients[half:], strict=True))


def test_data_parallel_on_two_devices_gives_one_replica_at_its_own_batch(monkeypatch):
    def broadcast(tensors, devices, detach=False):
        copies = [*tensors, *(each.clone() for each in tensors)] if detach else Copies.apply(*tensors)
        return [copies[: len(tensors)], copies[len(tensors) :]]

    monkeypatch.setattr(sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(
        sys.modules["torch.nn.parallel.data_parallel"],
        "parallel_apply",
        lambda replicas, inputs, *_: [each(*args) for each, args in zip(replicas, inputs, strict=True)],
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = nn.DataParallel(small_cnn())
    model.device_ids, model.src_device_obj, model.output_device = [0, 1], torch.device("cpu"), 0
    model.scatter = lambda inputs, *_: ([(each.clone(),) for each in inputs[0].chunk(2)], [{}, {}])
    model.gather = lambda outputs, _: torch.cat(outputs)
    trace = recorded(model, batch=8)
    assert (trace.batch, trace.world_size, trace.loop.strategy) == (4, 2, "dp")
    assert any("DataParallel" in each for each in trace.warnings)
    assert sorted(model_work(trace)) == sorted(model_work(recorded(small_cnn())))
    assert [each[2] for each in model_work(trace) if each[4]] == ["8", "8", "4", "1", "1", "0", "0"]


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins for the driver. Each convolution gets `kernels`, in microseconds."""
    given = SimpleNamespace(kernels=[100.0, 400.0], profiles=[], profiled_stamps=[], step_seconds=None)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = nullcontext

        def record(self, stream):
            self.time = time.perf_counter()
            self.attached = bool(given.profiles) or torch._C._autograd._profiler_enabled()

        def elapsed_time(self, end):
            given.profiled_stamps.append(end.attached)
            return 1e3 * (given.step_seconds or end.time - self.time)

    def with_kernels(events, plain=engines.kernels_by_span):
        given.profiles.append(events)
        for each in events:
            for microseconds in given.kernels if each.name == "aten::_convolution" else ():
                each.append_kernel("winograd", 0, microseconds)
        return plain(events)

    stream = SimpleNamespace(synchronize=nullcontext)
    for name, value in {
        **dict.fromkeys(("current_stream", "default_stream"), lambda _: stream),
        **{"get_device_name": lambda _: "Tesla T4", "max_memory_allocated": lambda _: 1234, "Event": Event},
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(engines, "kernels_by_span", with_kernels)
    monkeypatch.setattr("emulator.capture.record.recorder.engine_for", engines.CudaEngine)
    return given


def test_a_recording_without_kernels_is_refused(cuda):
    cuda.kernels, cuda.step_seconds = [], 0.2
    with pytest.raises(InputError, match=r"steps took 200 ms.* no GPU kernel.*CUPTI"):
        recorded(small_cnn())


@pytest.mark.parametrize(("kernel", "said"), [(100.0, "unexplained time"), (4e5, "scaled down")])
def test_a_recording_takes_as_long_as_its_timed_steps(cuda, kernel, said):
    cuda.kernels, cuda.step_seconds = [kernel], 0.5
    trace = recorded(small_cnn())
    assert replay(trace).step_seconds == pytest.approx(0.5, rel=0.02)
    assert emulator.predict(trace=trace, gpus=1).step_seconds == pytest.approx(0.5, rel=0.05)
    assert any(said in each for each in trace.warnings)


def test_steps_are_timed_before_the_profiler_attaches(cuda):
    assert not any("CPU" in each for each in recorded(small_cnn()).warnings)
    assert set(cuda.profiled_stamps) == {False}


def test_kernels_reach_their_primitives_through_the_real_profiler(cuda):
    cuda.step_seconds = 0.5
    trace = recorded(small_cnn())
    busy = [(p.name, p.layer, p.launches, p.device_seconds) for p in trace.primitives if p.device_seconds[0]]
    assert len(cuda.profiles) == 1  # restarting the profiler inside Optimizer.step corrupts memory
    assert busy == [("aten::convolution", layer, 2, (0.0005,)) for layer in "04"]
    assert (trace.gpu, trace.precision, trace.measurements[0].peak_memory_bytes) == ("Tesla T4", None, 1234)
    assert trace.measurements[0].device_busy_seconds == pytest.approx(0.001)


@pytest.mark.gpu
def test_a_cuda_loop_has_a_time_for_every_convolution():
    trace = recorded(small_cnn().cuda(), device="cuda")
    assert all(each.device_seconds[0] > 0 for each in trace.primitives if each.convolution)
    assert (trace.gpu, trace.loop.input_on, trace.loop.sync) == (torch.cuda.get_device_name(), "host", "step")
    assert trace.measurements[0].device_busy_seconds < trace.measurements[0].step_seconds
