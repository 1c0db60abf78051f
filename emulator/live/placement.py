"""`.cuda()`, `.to("cuda")` and `device="cuda"`: every emulated GPU is the one device at hand."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from emulator.capture.operators import tensors_in
from emulator.capture.record.loop import Patch
from emulator.live import watch
from emulator.live.emulation import Emulation
from emulator.live.hollow import is_large
from emulator.live.summary import NotEmulatedError
from emulator.live.tensors import GpuTensor, in_place, on_gpu, skipped_if_large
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


class _Moving(threading.local):
    depth = 0
    """How many calls of Module._apply this thread is in."""
    to_gpu = False


class PlacementMode(TorchFunctionMode):
    """The mode sees `device=` in any function, on the script's thread. The patched methods work on every thread."""

    def __init__(self, emulation: Emulation) -> None:
        super().__init__()
        self.emulation, self.clock = emulation, emulation.clock
        real = emulation.mode == "actual" and torch.cuda.is_available()
        self.home = torch.device("cuda:0" if real else "cpu")
        self.moved: WeakSet[nn.Module] = WeakSet()
        """The modules that the script has put on a GPU."""
        self._moving = _Moving()

    def patches(self) -> list[Patch]:
        return [
            (torch.Tensor, "to", self._to),
            (torch.Tensor, "cuda", _cuda),
            (torch.Tensor, "type", _without_cuda_types),
            (torch, "set_default_tensor_type", _without_cuda_types),
            (torch, "set_default_device", _without_cuda_default),
            (torch.Tensor, "pin_memory", lambda _, tensor, *__: _pinned(tensor)),
            (torch.Tensor, "is_pinned", lambda _, tensor, *__: tensor in watch.pinned),
            (torch.Tensor, "record_stream", lambda *_: None),
            (nn.Module, "_apply", self._apply),
            (nn.Module, "to", self._module_to),
            (nn.Module, "cpu", lambda _, module: module.to("cpu")),
            (torch, "load", self._load),
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ARITHMETIC and self.clock.in_script:
            with torch._C.DisableTorchFunctionSubclass():
                if self.emulation.weights.among(given := list(tensors_in([args, kwargs]))):
                    return self._on_weights(func, args, kwargs or {}, given)
        if func == _SET_DATA:
            self.emulation.weights.replaced(*args)
        if not kwargs or func is torch._C._nn._parse_to:
            return func(*args, **(kwargs or {}))
        if kwargs.get("pin_memory"):
            return _pinned(func(*args, **{**kwargs, "pin_memory": False}))
        if not names_cuda(kwargs.get("device")) or func is torch.device:
            return func(*args, **kwargs)
        self.emulation.device_index(kwargs["device"])
        with self.clock:
            result = func(*args, **{**kwargs, "device": self.home})
            if args and result is args[0]:  # as_tensor
                return self._upload(result, result)
            return result if self.clock.in_model else on_gpu(result, self.clock)

    def _on_weights(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        skips, changes = self.clock.paced, in_place(func.__name__)
        with self.clock:
            result = skipped_if_large(func, args, kwargs, given) if skips else func(*args, **kwargs)
            written = list(tensors_in(args[:1] if changes else result))
            self.clock.playback.launch(self.emulation.weights.worked(given, written, changes))
            return result if changes else on_gpu(result, self.clock)

    def _to(self, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if _leaves_gpu(device) and isinstance(tensor, GpuTensor):
            tensor = tensor.cpu()
        if not names_cuda(device):
            return original(tensor, *args, **kwargs)
        if self.emulation.device_index(device) and self._moving.depth:
            self.emulation.warn(
                "The script puts layers on another GPU than the first. All are timed and counted on one."
            )
        home = tensor.device if tensor.is_meta else self.home
        kwargs.pop("device", None)
        with self.clock:
            if self.clock.paced and not self._moving.depth and is_large(tensor):
                kwargs.pop("memory_format", None)  # the model's weights tell the layout
            return self._upload(tensor, original(tensor, home, *args[1:], **kwargs))

    def _upload(self, source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        if self._moving.depth:  # weights stay plain tensors
            self._moving.to_gpu = True
            return result
        if self.clock.in_model or isinstance(source, GpuTensor):
            return result
        self.emulation.uploaded(source.numel() * source.element_size(), source in watch.pinned)
        if result is source:  # the script may change its copy in place; time mode never changes a large one
            result = source.view_as(source) if self.clock.paced and is_large(source) else source.clone()
        return on_gpu(result, self.clock)

    def _apply(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self._moving.depth:
            self._moving.to_gpu = False
        self._moving.depth += 1
        try:
            with self.clock:
                return original(module, *args, **kwargs)
        finally:
            self._moving.depth -= 1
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


def _cuda(_: Any, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return tensor.to("cuda" if device is None else device, **kwargs)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.clone()
    watch.pinned[copy] = True
    return copy


def _without_cuda_types(original: Any, *args: Any, **kwargs: Any) -> Any:
    for kind in args:
        name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else kind
        if isinstance(name, str) and name.startswith("torch.cuda."):
            raise NotEmulatedError(name, "Use .to('cuda', dtype).")
    return original(*args, **kwargs)


def _without_cuda_default(original: Any, device: Any) -> None:
    if names_cuda(device):
        fix = "Move the model and the batches with .to('cuda')."
        raise NotEmulatedError("torch.set_default_device('cuda')", fix)
    original(device)
