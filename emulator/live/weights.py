"""Arithmetic that a script does on the weights itself, such as a moving average. It is the GPU's work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_OPERATORS = "abs add addcdiv addcmul clamp copy div lerp mul norm pow square sub sum truediv"
ARITHMETIC = frozenset(
    form.format(name)
    for name in _OPERATORS.split()
    for form in ("{}", "{}_", "_foreach_{}", "_foreach_{}_", "__{}__", "__r{}__", "__i{}__")
)


@dataclass(frozen=True)
class Upkeep:
    launches: int = 0
    moved_bytes: int = 0
    copy_bytes: int = 0
    """The size of the tensors that are kept up from the weights, and belong to no model that has run."""


class WeightWatch:
    """Weights are plain tensors, so they are known by their storage, which `.data` and `state_dict()` share."""

    def __init__(self) -> None:
        self._storages: set[StorageWeakRef] = set()
        self._copies: dict[StorageWeakRef, int] = {}
        self._launches = self._moved_bytes = 0

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        self._storages.update(map(_storage, tensors))

    def among(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(tensor.layout == torch.strided for tensor in tensors) and any(
            "_from_weights" in vars(tensor)
            or (key := _storage(tensor)) in self._storages
            or key in self._copies
            for tensor in tensors
        )

    def worked(self, given: Sequence[torch.Tensor], written: Sequence[torch.Tensor], in_place: bool) -> int:
        """Returns the bytes moved."""
        for tensor in written:
            if not in_place:
                vars(tensor)["_from_weights"] = True
            elif "_from_weights" not in vars(tensor):
                self._copies[_storage(tensor)] = tensor.nbytes
        moved = sum(tensor.nbytes for tensor in (*given, *written))
        self._launches, self._moved_bytes = self._launches + 1, self._moved_bytes + moved
        return moved

    def replaced(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Follows `old.data = new`."""
        if "_from_weights" in vars(new):
            if _storage(old) in self._storages:
                self._storages.remove(_storage(old))
                self.add([new])
            else:
                self._copies[_storage(new)] = new.nbytes

    def take_upkeep(self) -> Upkeep:
        """Returns the work since the last call."""
        self._copies = {k: v for k, v in self._copies.items() if not k.expired() and k not in self._storages}
        upkeep = Upkeep(self._launches, self._moved_bytes, sum(self._copies.values()))
        self._launches = self._moved_bytes = 0
        return upkeep


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
