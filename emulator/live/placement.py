"""`.cuda()`, `.to("cuda")` and `device="cuda"`: every emulated GPU is the one device at hand."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from emulator.capture.operators import tensors_in
from emulator.live import watch
from emulator.live.cuda_api import device_index
from emulator.live.emulation import Emulation
from emulator.live.hollow import is_large
from emulator.live.summary import NotEmulatedError
from emulator.live.tensors import GpuTensor, in_place, on_gpu, skipped
from emulator.live.weights import ARITHMETIC

_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


def names_cuda(device: object) -> bool:
    """A bare index is a GPU's."""
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def _leaves_gpu(device: object) -> bool:
    """Only the name says so: a torch.device may have come from a tensor that is on an emulated GPU."""
    return isinstance(device, str) and device == "cpu"


class PlacementMode(TorchFunctionMode):
    """The mode sees `device=` in any function, on the script's thread. The patched methods work on every thread."""

    def __init__(self, emulation: Emulation) -> None:
        super().__init__()
        self.emulation = emulation
        real = emulation.mode == "actual" and torch.cuda.is_available()
        self.home = torch.device("cuda:0" if real else "cpu")
        self.moved: WeakSet[nn.Module] = WeakSet()
        """The modules that the script has put on a GPU."""
        self._moving = threading.local()

    def install(self, stack: ExitStack) -> None:
        patches: list[tuple[object, str, Any]] = [
            (torch.Tensor, "to", self._to),
            (torch.Tensor, "cuda", self._cuda),
            (torch.Tensor, "type", _without_cuda_types),
            (torch, "set_default_tensor_type", _without_cuda_types),
            (torch, "set_default_device", _without_cuda_default),
            (torch.Tensor, "pin_memory", self._pin),
            (torch.Tensor, "is_pinned", lambda _, tensor, *__: tensor in watch.pinned),
            (torch.Tensor, "record_stream", lambda *_: None),
            (nn.Module, "_apply", self._apply),
            (nn.Module, "to", self._module_to),
            (nn.Module, "cpu", lambda _, module: module.to("cpu")),
            (torch, "load", self._load),
        ]
        for owner, name, around in patches:
            stack.enter_context(watch.patched(owner, name, around))
        stack.enter_context(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ARITHMETIC and self.emulation.in_script:
            with torch._C.DisableTorchFunctionSubclass():
                if self.emulation.weights.among(given := list(tensors_in([args, kwargs]))):
                    return self._on_weights(func, args, kwargs or {}, given)
        if func == _SET_DATA:
            self.emulation.weights.replaced(*args)
        if not kwargs or func is torch._C._nn._parse_to:
            return func(*args, **(kwargs or {}))
        if kwargs.get("pin_memory"):
            return self._pin(None, func(*args, **{**kwargs, "pin_memory": False}))
        if not names_cuda(kwargs.get("device")) or func is torch.device:
            return func(*args, **kwargs)
        device_index(self.emulation, kwargs["device"])
        with self.emulation.clock:
            result = func(*args, **{**kwargs, "device": self.home})
            if args and result is args[0]:  # as_tensor
                return self._upload(result, result)
            return result if self.emulation.in_model else on_gpu(result, self.emulation)

    def _on_weights(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        emulation, changes = self.emulation, in_place(func.__name__)
        with emulation.clock:
            skips = emulation.mode == "time" and any(map(is_large, given))
            result = skipped(func, args, kwargs, given) if skips else func(*args, **kwargs)
            written = list(tensors_in(args[:1] if changes else result))
            emulation.playback.launch(emulation.weights.worked(given, written, changes))
            return result if changes else on_gpu(result, emulation)

    def _cuda(
        self, _: Any, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
    ) -> Any:
        return tensor.to("cuda" if device is None else device, **kwargs)

    def _to(self, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if _leaves_gpu(device) and isinstance(tensor, GpuTensor):
            tensor = tensor.cpu()
        if not names_cuda(device):
            return original(tensor, *args, **kwargs)
        if device_index(self.emulation, device) and self._in_module():
            self.emulation.warn(
                "The script puts layers on another GPU than the first. All are timed and counted on one."
            )
        home = tensor.device if tensor.is_meta else self.home
        kwargs.pop("device", None)
        with self.emulation.clock:
            if self.emulation.mode == "time" and not self._in_module() and is_large(tensor):
                kwargs.pop("memory_format", None)  # the model's weights tell the layout
            return self._upload(tensor, original(tensor, home, *args[1:], **kwargs))

    def _in_module(self) -> bool:
        return getattr(self._moving, "depth", 0) > 0

    def _upload(self, source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        if self._in_module():  # weights stay plain tensors
            self._moving.to_gpu = True
            return result
        if self.emulation.in_model or isinstance(source, GpuTensor):
            return result
        self.emulation.uploaded(source.numel() * source.element_size(), source in watch.pinned)
        if result is source:  # the script may change its copy in place; time mode never changes a large one
            result = (
                source.view_as(source)
                if self.emulation.mode == "time" and is_large(source)
                else source.clone()
            )
        return on_gpu(result, self.emulation)

    def _pin(self, _: Any, tensor: torch.Tensor, *__: object) -> torch.Tensor:
        copy = tensor.clone()
        watch.pinned[copy] = True
        return copy

    def _apply(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        depth = getattr(self._moving, "depth", 0)
        if not depth:
            self._moving.to_gpu = False
        self._moving.depth = depth + 1
        try:
            with self.emulation.clock:
                return original(module, *args, **kwargs)
        finally:
            self._moving.depth = depth
            if self._moving.to_gpu:
                self.moved.add(module)

    def _module_to(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _leaves_gpu(args[0] if args else kwargs.get("device")):
            self.moved.difference_update(module.modules())
        return original(module, *args, **kwargs)

    def _load(self, original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint from a real GPU loads too."""
        places = map_location.values() if isinstance(map_location, dict) else [map_location]
        if callable(map_location) or any(map(names_cuda, places)):
            map_location = self.home
        elif map_location is None:
            map_location = {f"cuda:{index}": str(self.home) for index in range(64)}
        return original(file, map_location, *args, **kwargs)


def _without_cuda_types(original: Any, *args: Any, **kwargs: Any) -> Any:
    for each in args:
        name = f"{each.__module__}.{each.__name__}" if isinstance(each, type) else each
        if isinstance(name, str) and name.startswith("torch.cuda."):
            raise NotEmulatedError(name, "Use .to('cuda', dtype).")
    return original(*args, **kwargs)


def _without_cuda_default(original: Any, device: Any) -> None:
    if names_cuda(device):
        raise NotEmulatedError(
            "torch.set_default_device('cuda')", "Move the model and the batches with .to('cuda')."
        )
    original(device)
