"""The little that measuring asks of a device. The probes reach CUDA's clocks and streams only through here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter

import torch

from emulator.costs.probed import kernel_probes
from emulator.hardware.calibration import Backend, RatedPrecision

Call = Callable[[], object]

_LAUNCH_SECONDS = 100e-6  # more than Python needs to launch one call on one device
_FASTEST_CLOCK = 3e9  # a hold is counted in cycles, so it lasts longer on a slower GPU


def nothing() -> None:
    pass


def has_nccl() -> bool:
    """Builds for Windows have none. torch.cuda.nccl.is_available asks the same."""
    return hasattr(torch._C, "_nccl_all_reduce")


class Devices:
    """The CPU: a call has done its work when it returns."""

    is_gpu = False
    backend: Backend = "gloo"
    """Of DataParallel's transfers. Predictions look for them under `nccl`, whatever carries them."""

    def __init__(self, ids: Sequence[int] = (0,)) -> None:
        self.ids = list(ids)

    def only(self, ids: Sequence[int]) -> Devices:
        return type(self)(ids)

    def place(self, index: int = 0) -> torch.device:
        """Where tensors of the `index`-th of these devices go."""
        return torch.device("cpu")

    def floats(self, size: int, index: int = 0) -> torch.Tensor:
        """`size` bytes of zeros, which stay finite however often they are summed."""
        return torch.zeros(size // 4, device=self.place(index))

    def host_floats(self, size: int, pinned: bool) -> torch.Tensor:
        return torch.ones(size // 4, pin_memory=pinned and self.place().type == "cuda")

    def precisions(self) -> list[RatedPrecision]:
        return ["fp32", "fp64"]

    def missing_kernels(self) -> set[str]:
        """The probes of costs/probed.py that cannot run here."""
        return set(kernel_probes())

    def wait(self) -> None:
        """Until every one of these devices is idle."""

    def host_seconds(self, call: Call, calls: int) -> float:
        """Per call, until it returns."""
        self.wait()
        start = perf_counter()
        for _ in range(calls):
            call()
        return (perf_counter() - start) / calls

    def total_seconds(self, call: Call, calls: int) -> float:
        """Per call, until every device has finished, less the cost of asking them."""
        launching = self.host_seconds(call, calls) * calls
        start = perf_counter()
        self.wait()
        finished = perf_counter()
        self.wait()
        return (launching + max(0.0, (finished - start) - (perf_counter() - finished))) / calls

    def queued_seconds(self, call: Call, calls: int, before: Call = nothing, launching: float = 0.0) -> float:
        """Per call, on the devices' current streams alone. The clock starts behind `before`.

        `launching` is the host's time for `before` and all the calls, where that is more than one launch each.
        """
        before()
        return self.host_seconds(call, calls)


class CudaDevices(Devices):
    is_gpu = True
    backend = "nccl"

    def place(self, index: int = 0) -> torch.device:
        return torch.device("cuda", self.ids[index])

    def precisions(self) -> list[RatedPrecision]:
        precisions: list[RatedPrecision] = ["fp32", "fp16", "fp64"]
        if torch.cuda.get_device_capability(self.ids[0])[0] >= 8:
            precisions += ["bf16"] if torch.version.hip else ["bf16", "tf32"]
        return precisions

    def missing_kernels(self) -> set[str]:
        major = 0 if torch.version.hip else torch.cuda.get_device_capability(self.ids[0])[0]
        has = {
            "convolution_tf32": "tf32" in self.precisions(),
            "grouped_matmul": major in (9, 10) and torch.__version__ >= "2.9",
            **dict.fromkeys(
                ("convolution_half", "transpose", "cudnn_depthwise", "unaligned_matmul"),
                major >= 7 or bool(torch.version.hip),
            ),
        }
        return {name for name, present in has.items() if not present}

    def wait(self) -> None:
        for index in self.ids:  # without an argument, only the current device is waited for
            torch.cuda.synchronize(index)

    def queued_seconds(self, call: Call, calls: int, before: Call = nothing, launching: float = 0.0) -> float:
        """The streams are held while the calls are launched, since the simulator charges for launches itself.

        Events of different devices cannot be subtracted, so the first stream starts the others and joins them.
        """
        first, *others = (torch.cuda.current_stream(index) for index in self.ids)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.wait()
        hold = max(_LAUNCH_SECONDS * (calls + 2) * len(self.ids), 2 * launching)
        with torch.cuda.device(self.ids[0]):
            torch.cuda._sleep(int(hold * _FASTEST_CLOCK))
        before()
        start.record(first)
        for stream in others:
            stream.wait_event(start)
        for _ in range(calls):
            call()
        for stream in others:
            first.wait_stream(stream)
        end.record(first)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls
