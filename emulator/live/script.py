"""Makes an unmodified script believe in the emulated GPUs, and puts PyTorch back afterwards."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from emulator.capture.record.loop import Patch, install
from emulator.capture.subject import ModelCall
from emulator.live.cuda_api import emulate_cuda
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
    with ExitStack() as stack:
        stack.callback(emulation.close)
        # Any optimizer imports this, and it keeps tables of torch's functions, which must not list our patches.
        importlib.import_module("torch._dynamo")
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
        placement = PlacementMode(emulation)
        install(stack, placement.patches() + _Script(emulation, placement).patches())
        stack.enter_context(placement)
        Ranks(emulation).install(stack)
        emulate_cuda(stack, emulation)
        yield


def _is_redirected(module: nn.Module) -> bool:
    """Lightning puts a closure around `training_step` in place of `forward`. That is the script's own code."""
    return isinstance(vars(module).get("forward"), FunctionType)


def _asks_accelerate_for_autocast() -> bool:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return getattr(state, "_shared_state", {}).get("_mixed_precision") in ("fp16", "bf16")


def _new_scaler(original: Any, scaler: GradScaler, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
    original(scaler, "cpu", *args, **kwargs)


class _Script:
    def __init__(self, emulation: Emulation, placement: PlacementMode) -> None:
        self.emulation, self.clock, self.placement = emulation, emulation.clock, placement
        self._within: tuple[Scenario, bool] | None = None
        """The scenario of the DDP wrapper whose step is running, and whether it exchanges gradients."""

    def patches(self) -> list[Patch]:
        patches: list[Patch] = [
            (nn.DataParallel, "__init__", self._new_data_parallel),
            (nn.DataParallel, "forward", self._data_parallel),
            (nn.parallel, "data_parallel", refusal("nn.parallel.data_parallel", "Use nn.DataParallel.")),
            (DistributedDataParallel, "forward", self._ddp),
            (nn.Module, "__call__", self._call),
            (torch, "compile", self.emulation.compiler.compile),
            (torch, "save", self._save),
            (GradScaler, "_maybe_opt_step", self._scaled_step),
            (GradScaler, "_unscale_grads_", self._unscale),
            *((GradScaler, name, self._on_the_gpu) for name in ("scale", "step", "update")),
            # Accelerate calls the two halves of clip_grad_norm_, which PyTorch has offered since 2.6.
            *((nn.utils, name, self._clip) for name in ("clip_grad_norm_", "get_total_norm")),
            *((nn.utils, name, self._on_gradients) for name in ("clip_grads_with_norm_", "clip_grad_value_")),
        ]
        if self.placement.home.type == "cpu":
            patches += [
                (torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False),
                (GradScaler, "__init__", _new_scaler),
            ]
        return patches

    def _new_data_parallel(
        self,
        _: Any,
        wrapper: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        emulation, strategy = self.emulation, self.emulation.strategy
        if not strategy.one_process:
            raise NotEmulatedError(f"nn.DataParallel under --strategy {strategy.name}", "Use --strategy dp.")
        nn.Module.__init__(wrapper)
        wrapper.module, wrapper.dim, wrapper.src_device_obj = module, dim, self.placement.home
        wrapper.device_ids = list(map(emulation.device_index, device_ids or range(emulation.gpus)))
        wrapper.output_device = wrapper.device_ids[0] if output_device is None else output_device

    def _data_parallel(self, _: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        devices = len(wrapper.device_ids) or 1
        if _asks_accelerate_for_autocast() and not autocast_type() and "forward" not in vars(wrapper.module):
            self.emulation.warn(
                "The script asks for mixed precision, but Trainer does not turn autocast on under DataParallel, "
                "here or on real GPUs. Add --strategy ddp, which stands for starting it with torchrun."
            )
        scenario = self.emulation.scenario_on(devices)
        return self.emulation.forward(wrapper.module, ModelCall(args, kwargs), scenario, devices, wrapper.dim)

    def _ddp(self, _: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        module, sync = wrapper.module, wrapper.require_backward_grad_sync
        if not _is_redirected(module):
            return self.emulation.forward(
                module, ModelCall(args, kwargs), wrapper.emulated_scenario, 1, sync=sync
            )
        with patch.object(self, "_within", (wrapper.emulated_scenario, sync)):
            return module.forward(*args, **kwargs)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A model that is on a GPU, and in no wrapper, runs on that one."""
        if self.clock.in_model or isinstance(module, _WRAPPERS) or _is_redirected(module):
            return original(module, *args, **kwargs)
        call, weight = ModelCall(args, kwargs), next(module.parameters(), None)
        # A copy of a model that was moved, such as a moving average, shows where it is by what it is given.
        placed = module in self.placement.moved or any(isinstance(t, GpuTensor) for t in (weight, call.main))
        bare = placed and not any(isinstance(part, _WRAPPERS) for part in module.modules())
        if weight is None or call.main is None or not bare:
            return original(module, *args, **kwargs)
        if self._within and any(parameter.requires_grad for parameter in module.parameters()):
            return self.emulation.forward(module, call, self._within[0], 1, sync=self._within[1])
        return self.emulation.forward(module, call, self.emulation.scenario_on(1), 1)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.clock.paced and self.clock.playback.passes:
            self.emulation.warn(SAVED_WEIGHTS)
        self.clock.synchronize()
        self.emulation.iterations.saved = True
        return original(*args, **kwargs)

    def _on_the_gpu(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """What the CPU takes over this says nothing about the emulated machine."""
        with self.clock:
            return original(*args, **kwargs)

    def _unscale(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.clock.paced:
            return {self.placement.home: torch.zeros(())}
        return self._on_the_gpu(original, *args, **kwargs)

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.emulation.clipped = True
        norm = torch.zeros(()) if self.clock.paced else self._on_the_gpu(original, *args, **kwargs)
        return on_gpu(norm, self.clock)

    def _on_gradients(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self.clock.paced:
            self._on_the_gpu(original, *args, **kwargs)

    def _scaled_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """GradScaler reads `found_inf` before it lets the optimizer step."""
        self.clock.synchronize()
        return original(*args, **kwargs)
