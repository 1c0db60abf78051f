"""The little that recording asks of a device. Everything that touches CUDA is here."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from emulator.common.errors import InputError
from emulator.trace.schema import Precision

Kernels = dict[int, list[float]]
"""The seconds that each kernel took, by the number of the operator call that launched it."""

_SPAN = "emulator#"


class Engine:
    """The CPU: an operator has done its work when its call returns."""

    asynchronous = False
    name = "cpu"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kernels: Kernels = {}
        self.call_numbers = itertools.count()

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def wait(self) -> None:
        """Until the device is idle."""

    def stamp(self) -> Any:
        """The moment at which the device finishes the work launched so far."""
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def profiling(self) -> AbstractContextManager[object]:
        """Fills in `kernels` on leaving."""
        return nullcontext()

    def span(self, number: int) -> AbstractContextManager[object]:
        return nullcontext()

    def on_side_stream(self) -> bool:
        return False

    def peak_bytes(self) -> int | None:
        return None

    def fp32_precision(self) -> Precision | None:
        """None if fp32 arithmetic is as PyTorch has it by default."""
        return None


class CudaEngine(Engine):
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.name = torch.cuda.get_device_name(device)

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def stamp(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    @contextmanager
    def profiling(self) -> Iterator[None]:
        if torch._C._autograd._profiler_enabled():
            raise InputError(
                "torch.profiler is already running. Turn it off, or give its file to `trace import`."
            )
        with torch.profiler.profile() as profile:
            yield
        self.kernels.update(kernels_by_span(profile.events()))

    def span(self, number: int) -> AbstractContextManager[object]:
        return torch.profiler.record_function(f"{_SPAN}{number}")

    def on_side_stream(self) -> bool:
        return bool(torch.cuda.current_stream(self.device) != torch.cuda.default_stream(self.device))

    def peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.device)

    def fp32_precision(self) -> Precision | None:
        return cuda_fp32_precision()


def cuda_fp32_precision() -> Precision | None:
    """What PyTorch's TF32 switches ask of a GPU; None if they are as by default. It needs no device."""
    try:
        products, convolutions = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    except RuntimeError:  # once the newer setting has been used, the older one cannot be read
        return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None
    return "tf32" if products else None if convolutions else "fp32"


def cudnn_switches() -> dict[str, Any]:
    """The fields `cudnn_benchmark` and `cudnn_v8`, each None if it is as by default. It needs no device."""
    return {
        "cudnn_benchmark": torch.backends.cudnn.benchmark or None,
        "cudnn_v8": False if os.environ.get("TORCH_CUDNN_V8_API_DISABLED") == "1" else None,
    }


def kernels_by_span(events: Any) -> Kernels:
    """From torch.profiler's tree of host events, each of which lists the kernels that it launched itself."""

    def below(event: Any) -> Iterator[float]:
        yield from (kernel.duration / 1e6 for kernel in event.kernels if not kernel.name.startswith(_SPAN))
        for child in event.cpu_children:
            yield from below(child)

    spans = (e for e in events if e.name.startswith(_SPAN) and e.device_type.name == "CPU")
    return {int(span.name.removeprefix(_SPAN)): list(below(span)) for span in spans}


def engine_for(device: torch.device) -> Engine:
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"a model on {device.type} cannot be timed. Move it to the CPU or to CUDA.")
    return CudaEngine(device) if device.type == "cuda" else Engine(device)
