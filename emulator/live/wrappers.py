"""Stand-ins for nn.DataParallel and DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from torch import nn

from emulator.capture.record.loop import has_sync_batchnorm
from emulator.capture.subject import ModelCall
from emulator.common.errors import InputError
from emulator.live.emulation import Emulation
from emulator.live.summary import Mode, OutOfMemory, Report
from emulator.scenario.fields import Scenario
from emulator.scenario.parsing import make_scenario

Self = TypeVar("Self", bound="Emulated")

SAVED_WEIGHTS = "The weights being saved were never trained: time mode computes nothing."


class Emulated(nn.Module):
    module: nn.Module

    def _open(self, scenario: Scenario, mode: str, out_of_memory: str) -> None:
        self._settings = (scenario, mode, out_of_memory)
        self._machine = Emulation(*self._settings)

    @cached_property
    def _machine(self) -> Emulation:
        """A copy gets a machine and a clock of its own."""
        return Emulation(*self._settings)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_machine", None)
        return state

    def _save_to_state_dict(self, *arguments: Any) -> None:
        if self._machine.mode == "time" and self._machine.playback.passes:
            self._machine.warn(SAVED_WEIGHTS)

    def report(self) -> Report:
        """The run so far: emulated time, where it went, loader stalls and memory."""
        return self._machine.report()

    def synchronize(self) -> None:
        """Waits for the emulated GPUs, as torch.cuda.synchronize would."""
        self._machine.clock.synchronize()

    def close(self) -> None:
        """Removes the hooks on optimizers and loaders. From then on this is the bare module."""
        self._machine.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DataParallel(Emulated, nn.DataParallel):  # type: ignore[type-arg]
    """nn.DataParallel on GPUs that you do not have: `DataParallel(model, gpus=4, link="nvlink")`.

    With `mode="time"` nothing is computed, and the loop takes as long as it would on that machine. With
    `mode="actual"` the numbers are DataParallel's own, and only `report()` tells the time. `fields` are the
    scenario's, as for `predict`.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        *,
        mode: Mode = "time",
        out_of_memory: OutOfMemory = "warn",
        **fields: object,
    ) -> None:
        nn.Module.__init__(self)
        scenario = make_scenario(fields)
        if scenario.strategy not in (None, "dp"):
            raise InputError(
                f"{scenario.strategy} needs emulator.live.DistributedDataParallel.", "--strategy"
            )
        if device_ids and scenario.gpus not in (None, len(device_ids)):
            raise InputError(f"disagrees with the {len(device_ids)} device_ids. Leave one out.", "--gpus")
        gpus = len(device_ids or ()) or scenario.gpus
        self._open(scenario.but(strategy="dp", gpus=gpus), mode, out_of_memory)
        self.module, self.dim = module, dim
        self.device_ids = list(device_ids or range(self._machine.gpus))
        self.output_device = self.device_ids[0] if output_device is None else output_device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        machine = self._machine
        return machine.forward(self.module, ModelCall(args, kwargs), machine.scenario, machine.gpus, self.dim)


def ddp_fields(module: nn.Module, options: dict[str, Any]) -> dict[str, object]:
    """Takes DistributedDataParallel's own keywords out of `options`, and returns them as scenario fields."""
    names = {"bucket_cap_mb": "bucket_mb", "find_unused_parameters": "find_unused"}
    names["gradient_as_bucket_view"] = "bucket_view"
    for untimed in ("output_device", "dim", "broadcast_buffers", "process_group", "static_graph"):
        options.pop(untimed, None)
    given = {field: value for name, field in names.items() if (value := options.pop(name, None))}
    return {"sync_batchnorm": has_sync_batchnorm(module), **given}


class DistributedDataParallel(Emulated):
    """One rank of `gpus`, in `time` mode. It needs no process group; give it one rank's batches."""

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        *,
        mode: Mode = "time",
        out_of_memory: OutOfMemory = "warn",
        **fields: object,
    ) -> None:
        super().__init__()
        own = ddp_fields(module, fields)
        scenario = make_scenario({"strategy": "ddp", **own, **fields})
        if scenario.strategy == "dp":
            raise InputError("dp needs emulator.live.DataParallel.", "--strategy")
        self._open(scenario, mode, out_of_memory)
        self.module, self.device_ids, self.output_device = module, device_ids, output_device
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        machine, sync = self._machine, self.require_backward_grad_sync
        return machine.forward(self.module, ModelCall(args, kwargs), machine.scenario, 1, sync=sync)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Passes that begin inside it exchange no gradients."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before
