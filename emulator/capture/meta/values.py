"""The values of meta tensors that hold integers. Models branch on their masks, labels and positions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

_MOST_ELEMENTS = 2**22
_MOST_IN_ROWS = 2**25
"""For one row a sample: the mask of a waveform has an element for each of 16,000 samples a second."""


def is_followed(tensor: torch.Tensor) -> bool:
    most = _MOST_IN_ROWS if tensor.dim() <= 2 else _MOST_ELEMENTS
    return not tensor.is_floating_point() and tensor.numel() <= most


class Values:
    def __init__(self) -> None:
        self._storages: dict[StorageWeakRef, torch.Tensor] = {}

    def knows(self, tensors: Iterable[torch.Tensor]) -> bool:
        return all(not t.is_meta or StorageWeakRef(t.untyped_storage()) in self._storages for t in tensors)

    def remember(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """That the meta `tensor` holds `value`."""
        if is_followed(tensor):
            self._storages = {key: values for key, values in self._storages.items() if not key.expired()}
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            key = StorageWeakRef(tensor.untyped_storage())
            self._storages[key] = torch.zeros(size, dtype=tensor.dtype, device="cpu")
            self.of(tensor).copy_(value)

    def forget(self, tensor: torch.Tensor) -> None:
        self._storages.pop(StorageWeakRef(tensor.untyped_storage()), None)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the CPU. Zeros stand for what is not known."""
        if not tensor.is_meta:
            return tensor
        if not self.knows([tensor]):
            return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        flat = self._storages[StorageWeakRef(tensor.untyped_storage())]
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def compute(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self.of, (args, kwargs))
        on_cpu = {"device": torch.device("cpu")} if "device" in kwargs else {}
        return operator(*args, **kwargs | on_cpu)
