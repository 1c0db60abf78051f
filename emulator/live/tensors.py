"""Tensors that count as being on an emulated GPU. Reading one waits; working on one costs the host nothing."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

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
_IN_PLACE_OPERATORS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
)


class Owner(Protocol):
    clock: Clock
    mode: Any

    @property
    def in_model(self) -> bool: ...
    def synchronize(self) -> None: ...


class GpuTensor(torch.Tensor):
    """Each holds a weak reference to its emulation, as `_owner`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with DisableTorchFunctionSubclass():
            if name in _QUERIES or (
                name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS
            ):
                return func(*args, **kwargs)
            given = list(tensors_in([args, kwargs]))
            owner = next((vars(each)["_owner"]() for each in given if "_owner" in vars(each)), None)
            if owner is None or owner.in_model:
                return (_read if name in _READS else _run)(func, args, kwargs)
            with owner.clock:
                if name in _READS or name in _SIZED_BY_VALUES:
                    owner.synchronize()
                if name in _READS:
                    return _read(func, args, kwargs)
                skips = owner.mode == "time" and name not in _BOOKKEEPING and any(map(is_large, given))
                result = skipped(func, args, kwargs, given) if skips else func(*args, **kwargs)
                on_gpu([each for each in tensors_in(result) if all(each is not one for one in given)], owner)
                return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A checkpoint holds plain tensors, and loads without this package."""
        return _stored(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_stored(self), memo)


def on_gpu(value: T, owner: Owner) -> T:
    """Marks the tensors in `value`, in place, which leaves autograd's graph as it is."""
    for each in tensors_in(value):
        if type(each) is torch.Tensor:
            each.__class__ = GpuTensor
            vars(each)["_owner"] = weakref.ref(owner)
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


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _read(func: Any, args: Any, kwargs: Any) -> Any:
    return _run(func, *map_tensors(plain, (args, kwargs)))


def in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def skipped(func: Any, args: Any, kwargs: Any, given: Sequence[torch.Tensor]) -> Any:
    """A loss over a large output would take the CPU longer than the whole emulated step."""
    if in_place(getattr(func, "__name__", "")):
        return args[0] if args and isinstance(args[0], torch.Tensor) else None
    with suppress(Exception):  # an operator that needs values runs for real, as does one that was misused
        meta_args, meta_kwargs = map_tensors(shape_only, (args, kwargs))
        template = func(*meta_args, **meta_kwargs)
        if any(each.is_meta for each in tensors_in(template)):
            return zeros_like(template, given, given[0].device)
    return func(*args, **kwargs)
