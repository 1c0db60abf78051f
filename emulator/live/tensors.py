"""Tensors that count as being on an emulated GPU. Reading one waits; working on one costs the host nothing."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C import DisableTorchFunctionSubclass

from emulator.capture.operators import tensors_in
from emulator.capture.subject import map_tensors
from emulator.live.clock import Clock
from emulator.live.hollow import is_large, shape_only, zeros_like

T = TypeVar("T")

_READS = {
    "item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "__array__", "__bool__",
    "__complex__", "__contains__", "__float__", "__format__", "__index__", "__int__", "__repr__",
}  # fmt: skip
_SIZED_BY_VALUES = frozenset({"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select"})
"""The host must learn the result's size, so these wait too."""
_QUERIES = {
    "__hash__", "__len__", "size", "dim", "numel", "stride", "data_ptr", "element_size", "is_floating_point",
    "is_complex", "is_contiguous", "untyped_storage",
}  # fmt: skip
_VIEWS = {"data", "T", "mT", "real"}
"""The properties that give the same values again."""
_BOOKKEEPING = {
    "__get__", "__set__", "__delete__", "backward", "grad", "register_hook", "retain_grad", "requires_grad_",
    "detach", "detach_",
}  # fmt: skip
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class GpuTensor(torch.Tensor):
    """Each holds its emulation's clock, as `_clock`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with DisableTorchFunctionSubclass():
            attribute = name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS
            if name in _QUERIES or attribute:
                return func(*args, **kwargs)
            given = list(tensors_in([args, kwargs]))
            clock = next((vars(tensor)["_clock"] for tensor in given if "_clock" in vars(tensor)), None)
            if clock is None or clock.in_model:
                return _read(func, args, kwargs) if name in _READS else func(*args, **kwargs)
            with clock:
                if name in _READS or name in _SIZED_BY_VALUES:
                    clock.synchronize()
                if name in _READS:
                    return _read(func, args, kwargs)
                skips = clock.paced and name not in _BOOKKEEPING
                result = skipped_if_large(func, args, kwargs, given) if skips else func(*args, **kwargs)
                on_gpu([made for made in tensors_in(result) if id(made) not in map(id, given)], clock)
                return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A checkpoint holds plain tensors, and loads without this package."""
        return _stored(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_stored(self), memo)


def on_gpu(value: T, clock: Clock) -> T:
    """Marks the tensors in `value`, in place, which leaves autograd's graph as it is."""
    for tensor in tensors_in(value):
        if type(tensor) is torch.Tensor:
            tensor.__class__ = GpuTensor
            vars(tensor)["_clock"] = clock
    return value


def plain(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, GpuTensor):
        return tensor
    with DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def _stored(tensor: GpuTensor) -> torch.Tensor:
    bare = plain(tensor).detach()
    kind = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor.requires_grad_
    return kind(bare, tensor.requires_grad)


def _read(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(plain, (args, kwargs))
    return func(*args, **kwargs)


def in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def skipped_if_large(func: Any, args: Any, kwargs: Any, given: Sequence[torch.Tensor]) -> Any:
    """A loss over a large output would take the CPU longer than the whole emulated step."""
    if not any(map(is_large, given)):
        return func(*args, **kwargs)
    if in_place(getattr(func, "__name__", "")):
        return args[0] if args and isinstance(args[0], torch.Tensor) else None
    with suppress(Exception):  # an operator that needs values runs for real, as does one that was misused
        meta_args, meta_kwargs = map_tensors(shape_only, (args, kwargs))
        template = func(*meta_args, **meta_kwargs)
        if any(tensor.is_meta for tensor in tensors_in(template)):
            return zeros_like(template, given, given[0].device)
    return func(*args, **kwargs)
