"""A machine with planted costs and a clock of its own, behind the CUDA calls that the probes make.

As on a real one, a call returns once it is launched, and its work waits its turn on each device's stream.
"""

import contextlib
import random
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.parallel import comm

from emulator.calibrate.probe import devices as probe_devices
from emulator.calibrate.probe.readings import Effort
from tests.oracles.stand_in_gpus import stand_in_gpus

TINY = Effort((2**10, 2**14, 2**18), 0.001, (3, 3), 1.0, 3)
LAUNCH_SECONDS = 40e-6  # longer than any latency below, so a probe that timed launches would be found out
SYNCHRONIZE_SECONDS = 4e-6
# Latency and bytes a second.
COLLECTIVE, PINNED, PAGEABLE = (15e-6, 4e9), (50e-6, 2e9), (60e-6, 0.5e9)


def peer(source, target):
    return (8e-6, 6e9) if source // 2 == target // 2 else (12e-6, 1e9)


def seconds(link, size):
    return link[0] + size / link[1]


class Placed(torch.Tensor):
    """`home` is a GPU's number, or the kind of host memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def copy_(self, source, non_blocking=False):
        self.machine.copy(source.home, self.home, self.nbytes)
        return self


class Machine:
    def __init__(self, count, memory):
        self.now, self.free_at, self.current, self.memory = 0.0, [0.0] * count, 0, memory
        self.random = random.Random(5)

    def launch(self, ids, duration):
        """A few percent of noise, and now and then a stall."""
        duration *= self.random.gauss(1, 0.03) * (5 if self.random.random() < 0.01 else 1)
        end = max(self.now, *(self.free_at[each] for each in ids)) + duration
        self.now += LAUNCH_SECONDS
        for each in ids:
            self.free_at[each] = end

    def copy(self, source, target, size):
        if source in ("pinned", "pageable"):
            self.launch([target], seconds(PINNED if source == "pinned" else PAGEABLE, size))
            self.now = max(self.now, self.free_at[target] * (source == "pageable"))
        elif source != target:
            self.launch([source, target], seconds(peer(source, target), size))

    def tensor(self, size, home):
        if size > self.memory:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        tensor = torch.zeros(size // 4).as_subclass(Placed)
        tensor.home, tensor.machine = home, self
        return tensor

    def synchronize(self, device=0):
        self.now = max(self.now, self.free_at[device]) + SYNCHRONIZE_SECONDS

    def cuda(self):
        machine = self

        class Event:
            def __init__(self, enable_timing=False):
                self.timed = enable_timing

            def record(self, stream):
                self.device, self.at = stream.device, max(machine.now, machine.free_at[stream.device])
                return self

            def synchronize(self):
                machine.now = max(machine.now, self.at)

            def elapsed_time(self, end):
                assert self.timed and end.timed and self.device == end.device and end.at <= machine.now
                return (end.at - self.at) * 1e3

        class Stream:
            def __init__(self, device):
                self.device = device

            def wait_event(self, event):
                machine.free_at[self.device] = max(machine.free_at[self.device], event.at)

            def wait_stream(self, other):
                self.wait_event(Event().record(other))

        return SimpleNamespace(
            Event=Event,
            current_stream=Stream,
            synchronize=self.synchronize,
            device=lambda index: mock.patch.object(self, "current", index),
            _sleep=lambda cycles: self.launch([self.current], cycles / 2e9),
        )

    def transfers(self, gpus):
        def scatter(tensor, devices, *rest):
            pieces = gpus.scatter(tensor, devices, *rest)
            for device, piece in zip(devices, pieces, strict=True):
                self.copy(tensor.home, device, piece.nbytes)
            return pieces

        def gather(tensors, dim, destination):
            for each in tensors:
                self.copy(each.home, destination, each.nbytes)
            return gpus.gather(tensors, dim, destination)

        def broadcast(tensor, devices):
            assert tensor.home == devices[0]
            self.launch(devices, seconds(COLLECTIVE, tensor.nbytes))

        def reduce_add(inputs, destination):
            homes = [each.home for each in inputs]
            assert destination in homes and len(set(homes)) == len(homes)
            self.launch(homes, seconds(COLLECTIVE, inputs[0].nbytes))

        return {"scatter": scatter, "gather": gather, "broadcast": broadcast, "reduce_add": reduce_add}


@contextlib.contextmanager
def planted_gpus(count, memory=2**30):
    """Yields the product's own CudaDevices, but for where its tensors live."""
    machine = Machine(count, memory)

    class PlantedDevices(probe_devices.CudaDevices):
        def floats(self, size, index=0):
            return machine.tensor(size, self.ids[index])

        def host_floats(self, size, pinned):
            return machine.tensor(size, "pinned" if pinned else "pageable")

    with (
        stand_in_gpus(count) as gpus,
        mock.patch.multiple(comm, **machine.transfers(gpus)),
        mock.patch.object(probe_devices, "torch", SimpleNamespace(cuda=machine.cuda(), _C=torch._C)),
        mock.patch.object(probe_devices, "perf_counter", lambda: machine.now),
    ):
        yield PlantedDevices(range(count))
