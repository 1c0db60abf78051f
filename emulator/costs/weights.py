"""A trace's parameters and buffers, and PyTorch's rules for packing them into messages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

from emulator.costs.rows import Rows
from emulator.trace.schema import DTYPE_BYTES, Dtype, Parameter

StoredAs = Dtype | Literal["own"]
"""A type for every tensor, or each one's own."""


class Weight(NamedTuple):
    """One parameter or buffer."""

    name: str
    bytes: float
    dtype: str
    rows: int
    """Its first dimension, along which FSDP shards it."""
    ready: int | None
    """The row of the primitive that completes its gradient; None if it gets none."""
    expert: bool = False
    unused: bool = False
    needed: int = 0
    """The first row that reads it."""
    copy: int = 0
    """Which of the blocks that bear its name it belongs to."""

    def bytes_as(self, dtype: StoredAs) -> float:
        return self.bytes if dtype == "own" else self.bytes * DTYPE_BYTES[dtype] / DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, eq=False)
class Weights:
    parameters: tuple[Weight, ...]
    buffers: tuple[Weight, ...]
    trained: tuple[Weight, ...]
    parameter_bytes: float
    buffer_bytes: float
    trained_bytes: float
    expert: bool = False

    @classmethod
    def of(
        cls, parameters: tuple[Weight, ...], buffers: tuple[Weight, ...] = (), expert: bool = False
    ) -> Weights:
        trained = tuple(each for each in parameters if each.ready is not None)
        sizes = total_bytes(parameters), total_bytes(buffers), total_bytes(trained)
        return cls(parameters, buffers, trained, *sizes, expert)

    @cached_property
    def by_group(self) -> tuple[Weights, ...]:
        """Those that all replicas share, and if there are any, the experts that only some do."""
        if not (experts := tuple(each for each in self.parameters if each.expert)):
            return (self,)
        shared = tuple(each for each in self.parameters if not each.expert)
        return Weights.of(shared, self.buffers), Weights.of(experts, expert=True)

    @cached_property
    def arriving(self) -> list[Weight]:
        """Gives the trained ones in the order in which backward completes their gradients."""
        return sorted(self.trained, key=lambda weight: weight.ready or 0)

    def trained_bytes_as(self, dtype: StoredAs) -> float:
        return _trained_bytes(self, dtype)


@lru_cache(maxsize=512)
def _trained_bytes(weights: Weights, dtype: StoredAs) -> float:
    return sum(each.bytes_as(dtype) for each in weights.trained)


def total_bytes(weights: Iterable[Weight]) -> float:
    return sum(each.bytes for each in weights)


@lru_cache(maxsize=512)
def weights_of(rows: Rows, parameter_ratio: float) -> Weights:
    """In registration order, with those of every copy of a block. `parameter_ratio` scales the parameters' bytes."""
    trace, listed = rows.trace, list(enumerate(rows.trace.primitives))
    ready = {
        tensor: row
        for row, primitive in listed
        if primitive.kind == "accumulate"
        for tensor in primitive.writes
    }
    needed = {tensor: row for row, primitive in reversed(listed) for tensor in primitive.reads}

    def weight(parameter: Parameter, ratio: float, copy: int) -> Weight:
        tensor = trace.tensors[parameter.tensor]
        row = None if parameter.gradient is None else ready.get(parameter.gradient)
        return Weight(
            parameter.name,
            tensor.bytes * ratio,
            tensor.dtype,
            (*tensor.shape, 1)[0],
            None if row is None else rows.at(row, copy),
            parameter.expert,
            parameter.unused,
            rows.at(needed.get(parameter.tensor, -1), copy),
            copy,
        )

    def weights(parameters: tuple[Parameter, ...], ratio: float) -> tuple[Weight, ...]:
        runs = [
            (n, list(run))
            for n, run in groupby(parameters, lambda parameter: trace.copies_of(parameter.name))
        ]
        return tuple(
            weight(parameter, ratio, copy) for n, run in runs for copy in range(n) for parameter in run
        )

    return Weights.of(weights(trace.parameters, parameter_ratio), weights(trace.buffers, 1.0))


def pack_overshooting(
    weights: Iterable[Weight], limit: float, first_limit: float | None = None
) -> list[list[Weight]]:
    """Per type: add a tensor, then close the group if it has reached the limit.

    The rule of `take_tensors` (tensor_flatten.cpp) and `compute_bucket_assignment_by_size` (reducer.cpp).
    """
    groups: list[list[Weight]] = []
    filling: dict[str, list[Weight]] = {}
    room: dict[str, float] = {}
    for each in weights:
        filling.setdefault(each.dtype, []).append(each)
        room[each.dtype] = room.get(each.dtype, first_limit or limit) - each.bytes
        if room[each.dtype] <= 0:
            groups.append(filling.pop(each.dtype))
            room[each.dtype] = limit
    return groups + list(filling.values())


def pack_within(weights: Iterable[Weight], limit: float) -> list[list[Weight]]:
    """Per type: close the group first if the next tensor would overfill it (torch._utils._take_tensors)."""
    groups: list[list[Weight]] = []
    filling: dict[str, list[Weight]] = {}
    used: dict[str, float] = {}
    for each in weights:
        if used.get(each.dtype) and used[each.dtype] + each.bytes > limit:
            groups.append(filling[each.dtype])
            filling[each.dtype], used[each.dtype] = [], 0.0
        filling.setdefault(each.dtype, []).append(each)
        used[each.dtype] = used.get(each.dtype, 0.0) + each.bytes
    return groups + list(filling.values())
