"""Makes an unmodified script believe in the emulated GPUs, and puts PyTorch back afterwards."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import distributed, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from emulator.capture.subject import Call
from emulator.live import watch
from emulator.live.cuda_api import device_index, emulated_cuda
from emulator.live.emulation import Emulation
from emulator.live.placement import Placement
from emulator.live.summary import NotEmulatedError
from emulator.live.tensors import GpuTensor, on_gpu
from emulator.live.wrappers import SAVED_WEIGHTS, Emulated, ddp_fields, has_sync_batchnorm
from emulator.scenario.fields import Scenario, parse_fields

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
        placement = Placement(emulation)
        placement.install(stack)
        script = _Script(emulation, placement)
        for owner, name, around in script.patches():
            stack.enter_context(watch.patched(owner, name, around))
        if not emulation.strategy.one_process:
            stack.enter_context(_as_rank_zero(emulation))
        stack.enter_context(emulated_cuda(emulation))
        yield


@contextmanager
def _as_rank_zero(emulation: Emulation) -> Iterator[None]:
    """What torchrun would have set."""
    ranks = {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": emulation.gpus,
        "LOCAL_WORLD_SIZE": emulation.local_gpus,
    }
    with patch.dict(os.environ, {name: str(value) for name, value in ranks.items()}):
        try:
            yield
        finally:
            if distributed.is_initialized():
                distributed.destroy_process_group()


class _Script:
    def __init__(self, emulation: Emulation, placement: Placement) -> None:
        self.emulation, self.placement = emulation, placement
        self.one_gpu = self._on(1)

    def patches(self) -> list[tuple[object, str, Any]]:
        patches: list[tuple[object, str, Any]] = [
            (nn.DataParallel, "__init__", self._new_data_parallel),
            (nn.DataParallel, "forward", self._data_parallel),
            (nn.parallel, "data_parallel", _refuse("nn.parallel.data_parallel", "Use nn.DataParallel.")),
            (DistributedDataParallel, "__init__", self._new_ddp),
            (DistributedDataParallel, "forward", self._ddp),
            (distributed, "init_process_group", self._process_group),
            (
                torch.multiprocessing,
                "spawn",
                _refuse("torch.multiprocessing.spawn", "Start it as torchrun would."),
            ),
            (nn.Module, "__call__", self._call),
            (torch, "compile", self._compile),
            (torch, "save", self._save),
            (GradScaler, "_maybe_opt_step", self._scaled_step),
            (GradScaler, "_unscale_grads_", self._unscale),
            *((GradScaler, name, self._on_the_gpu) for name in ("scale", "step", "update")),
            (nn.utils, "clip_grad_norm_", self._clip),
        ]
        if self.placement.home.type == "cpu":
            patches += [
                (torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False),
                (GradScaler, "__init__", self._new_scaler),
            ]
        return patches

    def _on(self, gpus: int) -> Scenario:
        scenario = self.emulation.scenario
        if gpus == self.emulation.gpus:
            return scenario
        return scenario.but(gpus=gpus, nodes=None, gpus_per_node=None, network=None)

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
        wrapper.device_ids = [device_index(emulation, each) for each in device_ids or range(emulation.gpus)]
        wrapper.output_device = wrapper.device_ids[0] if output_device is None else output_device

    def _data_parallel(self, _: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        devices = len(wrapper.device_ids) or 1
        return self.emulation.forward(
            wrapper.module, Call(args, kwargs), self._on(devices), devices, wrapper.dim
        )

    def _need_ranks(self, name: str) -> None:
        if self.emulation.strategy.one_process:
            raise NotEmulatedError(f"{name} under --strategy dp", "Add --strategy ddp.")

    def _process_group(self, original: Any, *_: object, **__: object) -> None:
        """PyTorch's `fake` back end, whose collectives return at once and open no connection."""
        from torch.testing._internal.distributed.fake_pg import FakeStore

        self._need_ranks("torch.distributed.init_process_group")
        original("fake", store=FakeStore(), rank=0, world_size=self.emulation.gpus)

    def _new_ddp(
        self, _: Any, wrapper: Any, module: nn.Module, device_ids: Any = None, *__: Any, **options: Any
    ) -> None:
        self._need_ranks("DistributedDataParallel")
        nn.Module.__init__(wrapper)
        wrapper.module, wrapper.device_ids, wrapper.require_backward_grad_sync = module, device_ids, True
        own = parse_fields({"sync_batchnorm": has_sync_batchnorm(module), **ddp_fields(options)})
        wrapper._scenario = Scenario(**{**own, **self.emulation.scenario.given()})

    def _ddp(self, _: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        sync = wrapper.require_backward_grad_sync
        return self.emulation.forward(wrapper.module, Call(args, kwargs), wrapper._scenario, 1, sync=sync)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A model that is on a GPU, and in no wrapper, runs on that one."""
        if not self.emulation.in_model and not isinstance(module, _WRAPPERS):
            call, weight = Call(args, kwargs), next(module.parameters(), None)
            placed = weight is not None and (module in self.placement.moved or isinstance(weight, GpuTensor))
            if (
                placed
                and call.main is not None
                and not any(isinstance(m, _WRAPPERS) for m in module.modules())
            ):
                return self.emulation.forward(module, call, self.one_gpu, 1)
        return original(module, *args, **kwargs)

    def _compile(self, _: Any, model: Any = None, **__: object) -> Any:
        self.emulation.warn("torch.compile is skipped: the times are those of the eager model.")
        return model if model is not None else lambda function: function

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.emulation.mode == "time" and self.emulation.playback.passes:
            self.emulation.warn(SAVED_WEIGHTS)
        self.emulation.synchronize()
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
        norm = (
            torch.zeros(()) if self.emulation.mode == "time" else self._on_the_gpu(original, *args, **kwargs)
        )
        return on_gpu(norm, self.emulation)

    def _scaled_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """GradScaler reads `found_inf` before it lets the optimizer step."""
        self.emulation.synchronize()
        return original(*args, **kwargs)


def _refuse(name: str, fix: str) -> Any:
    def refuse(*_: object, **__: object) -> None:
        raise NotEmulatedError(name, fix)

    return refuse
