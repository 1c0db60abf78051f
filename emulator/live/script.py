"""Makes an unmodified script believe in the emulated GPUs, and puts PyTorch back afterwards."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from emulator.capture.subject import Call
from emulator.live import watch
from emulator.live.cuda_api import device_index, emulated_cuda
from emulator.live.emulation import Emulation
from emulator.live.jobs import autocast_type
from emulator.live.placement import PlacementMode
from emulator.live.ranks import Ranks
from emulator.live.summary import NotEmulatedError, refusal
from emulator.live.tensors import GpuTensor, on_gpu
from emulator.live.wrappers import SAVED_WEIGHTS, Emulated
from emulator.scenario.fields import Scenario

_WRAPPERS = (nn.DataParallel, DistributedDataParallel, Emulated)


@contextmanager
def emulating(emulation: Emulation) -> Iterator[None]:
    """Classes are patched, not instances, so a model that is saved or copied carries nothing of ours."""
    with ExitStack() as stack:
        stack.callback(emulation.close)
        # Any optimizer imports this, and it keeps tables of torch's functions, which must not list our patches.
        importlib.import_module("torch._dynamo")
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
        placement = PlacementMode(emulation)
        placement.install(stack)
        script = _Script(emulation, placement)
        for owner, name, around in script.patches():
            stack.enter_context(watch.patched(owner, name, around))
        Ranks(emulation).install(stack)
        stack.enter_context(emulated_cuda(emulation))
        yield


def _is_redirected(module: nn.Module) -> bool:
    """Lightning puts a closure around `training_step` in place of `forward`. That is the script's own code."""
    return isinstance(vars(module).get("forward"), FunctionType)


def _asks_accelerate_for_autocast() -> bool:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return getattr(state, "_shared_state", {}).get("_mixed_precision") in ("fp16", "bf16")


class _Script:
    def __init__(self, emulation: Emulation, placement: PlacementMode) -> None:
        self.emulation, self.placement = emulation, placement
        self._within: tuple[Scenario, bool] | None = None
        """The scenario of the DDP wrapper whose step is running, and whether it exchanges gradients."""

    def patches(self) -> list[tuple[object, str, Any]]:
        patches: list[tuple[object, str, Any]] = [
            (nn.DataParallel, "__init__", self._new_data_parallel),
            (nn.DataParallel, "forward", self._data_parallel),
            (nn.parallel, "data_parallel", refusal("nn.parallel.data_parallel", "Use nn.DataParallel.")),
            (DistributedDataParallel, "forward", self._ddp),
            (nn.Module, "__call__", self._call),
            (torch, "compile", self._compile),
            (torch, "save", self._save),
            (GradScaler, "_maybe_opt_step", self._scaled_step),
            (GradScaler, "_unscale_grads_", self._unscale),
            *((GradScaler, name, self._on_the_gpu) for name in ("scale", "step", "update")),
        ]
        # Accelerate calls the two halves of clip_grad_norm_, which PyTorch has offered since 2.6.
        clips = {"clip_grad_norm_": self._clip, "get_total_norm": self._clip}
        clips |= {"clip_grads_with_norm_": self._on_gradients, "clip_grad_value_": self._on_gradients}
        patches += [(nn.utils, name, around) for name, around in clips.items() if hasattr(nn.utils, name)]
        if self.placement.home.type == "cpu":
            patches += [
                (torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False),
                (GradScaler, "__init__", self._new_scaler),
            ]
        return patches

    def _new_data_parallel(
        self,
        _: Any,
        wrapper: Any,
        module: nn.Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        emulation = self.emulation
        if not emulation.strategy.one_process:
            raise NotEmulatedError(
                f"nn.DataParallel under --strategy {emulation.strategy.name}", "Use --strategy dp."
            )
        nn.Module.__init__(wrapper)
        wrapper.module, wrapper.dim, wrapper.src_device_obj = module, dim, self.placement.home
        wrapper.device_ids = [
            device_index(emulation, device) for device in device_ids or range(emulation.gpus)
        ]
        wrapper.output_device = wrapper.device_ids[0] if output_device is None else output_device

    def _data_parallel(self, _: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        devices = len(wrapper.device_ids) or 1
        if _asks_accelerate_for_autocast() and not autocast_type() and "forward" not in vars(wrapper.module):
            self.emulation.warn(
                "The script asks for mixed precision, but Trainer does not turn autocast on under DataParallel, "
                "here or on real GPUs. Add --strategy ddp, which stands for starting it with torchrun."
            )
        return self.emulation.forward(
            wrapper.module, Call(args, kwargs), self.emulation.scenario_on(devices), devices, wrapper.dim
        )

    def _ddp(self, _: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        module, sync = wrapper.module, wrapper.require_backward_grad_sync
        if not _is_redirected(module):
            return self.emulation.forward(module, Call(args, kwargs), wrapper.emulated_scenario, 1, sync=sync)
        with patch.object(self, "_within", (wrapper.emulated_scenario, sync)):
            return module.forward(*args, **kwargs)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A model that is on a GPU, and in no wrapper, runs on that one."""
        if self.emulation.in_model or isinstance(module, _WRAPPERS) or _is_redirected(module):
            return original(module, *args, **kwargs)
        call, weight = Call(args, kwargs), next(module.parameters(), None)
        # A copy of a model that was moved, such as a moving average, shows where it is by what it is given.
        placed = module in self.placement.moved or any(isinstance(t, GpuTensor) for t in (weight, call.main))
        if (
            weight is None
            or not placed
            or call.main is None
            or any(isinstance(m, _WRAPPERS) for m in module.modules())
        ):
            return original(module, *args, **kwargs)
        if self._within and any(parameter.requires_grad for parameter in module.parameters()):
            return self.emulation.forward(module, call, self._within[0], 1, sync=self._within[1])
        return self.emulation.forward(module, call, self.emulation.scenario_on(1), 1)

    def _compile(self, _: Any, model: Any = None, **options: Any) -> Any:
        return self.emulation.compiler.compile(model, **options)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.emulation.mode == "time" and self.emulation.playback.passes:
            self.emulation.warn(SAVED_WEIGHTS)
        self.emulation.synchronize()
        self.emulation.saved = True
        return original(*args, **kwargs)

    def _new_scaler(
        self, original: Any, scaler: GradScaler, device: str = "cuda", *args: Any, **kwargs: Any
    ) -> None:
        original(scaler, "cpu", *args, **kwargs)

    def _on_the_gpu(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """What the CPU takes over this says nothing about the emulated machine."""
        with self.emulation.clock:
            return original(*args, **kwargs)

    def _unscale(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.emulation.mode == "time":
            return {self.placement.home: torch.zeros(())}
        return self._on_the_gpu(original, *args, **kwargs)

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.emulation.clipped = True
        norm = (
            torch.zeros(()) if self.emulation.mode == "time" else self._on_the_gpu(original, *args, **kwargs)
        )
        return on_gpu(norm, self.emulation)

    def _on_gradients(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self.emulation.mode != "time":
            self._on_the_gpu(original, *args, **kwargs)

    def _scaled_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """GradScaler reads `found_inf` before it lets the optimizer step."""
        self.emulation.synchronize()
        return original(*args, **kwargs)
