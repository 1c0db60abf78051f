"""The little that recording asks of a device. Everything that touches CUDA is here."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from emulator.common.errors import InputError

_SPAN = "emulator#"


class Engine:
    """The CPU: an operator has done its work when its call returns."""

    asynchronous = False
    name = "cpu"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kernels: dict[int, list[float]] = {}
        """The seconds that each kernel took, by the number of the operator call that launched it."""
        self.call_numbers = itertools.count()

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def wait(self) -> None:
        """Returns once the device is idle."""

    def stamp(self) -> Any:
        """The moment at which the device finishes the work launched so far."""
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def profile(self, wanted: bool) -> None:
        """Starts or stops timing kernels. Stopping fills in `kernels`."""

    def span(self, number: int) -> AbstractContextManager[object]:
        return nullcontext()

    def on_side_stream(self) -> bool:
        return False

    def peak_bytes(self) -> int | None:
        return None


class CudaEngine(Engine):
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.name = torch.cuda.get_device_name(device)
        self._profiler: Any = None

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def stamp(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def profile(self, wanted: bool) -> None:
        # One profiler spans the traced steps. They end inside the range that Optimizer.step opens, and a
        # range that opens under one profiler and closes under the next writes to freed memory.
        if wanted and self._profiler is None:
            if torch._C._autograd._profiler_enabled():
                raise InputError(
                    "torch.profiler is already running. Turn it off, or give its file to `trace import`."
                )
            self._profiler = torch.profiler.profile().__enter__()
        elif not wanted and self._profiler is not None:
            profiler, self._profiler = self._profiler, None
            profiler.__exit__(None, None, None)
            self.kernels.update(kernels_by_span(profiler.events()))

    def span(self, number: int) -> AbstractContextManager[object]:
        return torch.profiler.record_function(f"{_SPAN}{number}")

    def on_side_stream(self) -> bool:
        return bool(torch.cuda.current_stream(self.device) != torch.cuda.default_stream(self.device))

    def peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.device)


def kernels_by_span(events: Any) -> dict[int, list[float]]:
    """Reads torch.profiler's tree of host events, each of which lists the kernels that it launched itself."""

    def below(event: Any) -> Iterator[float]:
        yield from (kernel.duration / 1e6 for kernel in event.kernels if not kernel.name.startswith(_SPAN))
        for child in event.cpu_children:
            yield from below(child)

    spans = (event for event in events if event.name.startswith(_SPAN) and event.device_type.name == "CPU")
    return {int(span.name.removeprefix(_SPAN)): list(below(span)) for span in spans}


def engine_for(device: torch.device) -> Engine:
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"a model on {device.type} cannot be timed. Move it to the CPU or to CUDA.")
    return CudaEngine(device) if device.type == "cuda" else Engine(device)
