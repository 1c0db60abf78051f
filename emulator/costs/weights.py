"""A trace's parameters and buffers, and PyTorch's rules for packing them into messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Literal

from msgspec import Struct

from emulator.costs.rows import Rows
from emulator.trace.schema import DTYPE_BYTES, Dtype, Parameter

StoredAs = Dtype | Literal["own"]
"""A type for every tensor, or each one's own."""


class Size(Struct, frozen=True):
    """The size of some tensors, which may be kept or sent in another type than their own."""

    bytes: float
    elements: float

    def __add__(self, other: Size) -> Size:
        return Size(self.bytes + other.bytes, self.elements + other.elements)

    def stored_as(self, dtype: StoredAs) -> float:
        return self.bytes if dtype == "own" else self.elements * DTYPE_BYTES[dtype]


class Weight(Struct, frozen=True):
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


def total_bytes(weights: Iterable[Weight]) -> float:
    return sum([weight.bytes for weight in weights])


def size_of(weights: Sequence[Weight]) -> Size:
    return Size(total_bytes(weights), sum([weight.bytes / DTYPE_BYTES[weight.dtype] for weight in weights]))


class Weights:
    def __init__(
        self, parameters: Sequence[Weight], buffers: Sequence[Weight] = (), expert: bool = False
    ) -> None:
        self.parameters, self.buffers, self.expert = parameters, buffers, expert
        self.trained = [weight for weight in parameters if weight.ready is not None]
        self.parameter_bytes, self.buffer_bytes = total_bytes(parameters), total_bytes(buffers)
        self.trained_bytes_as = size_of(self.trained).stored_as
        self.trained_bytes = self.trained_bytes_as("own")

    @cached_property
    def by_group(self) -> tuple[Weights, ...]:
        """Gives those that all replicas share, and if there are any, the experts that only some do."""
        experts = [weight for weight in self.parameters if weight.expert]
        shared = [weight for weight in self.parameters if not weight.expert]
        return (Weights(shared, self.buffers), Weights(experts, expert=True)) if experts else (self,)

    @cached_property
    def arriving(self) -> list[Weight]:
        """Gives the trained ones in the order in which backward completes their gradients."""
        return sorted(self.trained, key=lambda weight: weight.ready or 0)


@lru_cache(maxsize=512)
def weights_of(rows: Rows, parameter_ratio: float) -> Weights:
    """Lists them in registration order, for every copy of a block. `parameter_ratio` scales the parameters' bytes."""
    trace, listed = rows.trace, list(enumerate(rows.trace.primitives))
    sums = [(row, primitive) for row, primitive in listed if primitive.kind == "accumulate"]
    ready = {tensor: row for row, primitive in sums for tensor in primitive.writes}
    needed = {tensor: row for row, primitive in reversed(listed) for tensor in primitive.reads}

    def copies(parameter: Parameter, ratio: float, count: int) -> Iterator[Weight]:
        tensor, read = trace.tensors[parameter.tensor], needed.get(parameter.tensor, -1)
        row = None if parameter.gradient is None else ready.get(parameter.gradient)
        common = parameter.name, tensor.bytes * ratio, tensor.dtype, (*tensor.shape, 1)[0]
        for copy in range(count):
            complete = None if row is None else rows.at(row, copy)
            yield Weight(*common, complete, parameter.expert, parameter.unused, rows.at(read, copy), copy)

    def weights(parameters: Sequence[Parameter], ratio: float) -> Iterator[Weight]:
        for count, run in groupby(parameters, lambda parameter: trace.copies_of(parameter.name)):
            for block in zip(*(copies(parameter, ratio, count) for parameter in run), strict=True):
                yield from block

    return Weights(list(weights(trace.parameters, parameter_ratio)), list(weights(trace.buffers, 1.0)))


def pack_overshooting(
    weights: Iterable[Weight], limit: float, first_limit: float | None = None
) -> list[list[Weight]]:
    """Fills a group for each type, and closes it once it has reached the limit.

    This is the rule of `take_tensors` (tensor_flatten.cpp) and `compute_bucket_assignment_by_size` (reducer.cpp).
    """
    groups: list[list[Weight]] = []
    filling: dict[str, list[Weight]] = {}
    room: dict[str, float] = {}
    for weight in weights:
        filling.setdefault(weight.dtype, []).append(weight)
        room[weight.dtype] = room.get(weight.dtype, first_limit or limit) - weight.bytes
        if room[weight.dtype] <= 0:
            groups.append(filling.pop(weight.dtype))
            room[weight.dtype] = limit
    return groups + list(filling.values())


def pack_within(weights: Iterable[Weight], limit: float) -> list[list[Weight]]:
    """Fills a group for each type, and closes it before a tensor would overfill it (torch._utils._take_tensors)."""
    groups: list[list[Weight]] = []
    filling: dict[str, list[Weight]] = {}
    used: dict[str, float] = {}
    for weight in weights:
        if used.get(weight.dtype) and used[weight.dtype] + weight.bytes > limit:
            groups.append(filling[weight.dtype])
            filling[weight.dtype], used[weight.dtype] = [], 0.0
        filling.setdefault(weight.dtype, []).append(weight)
        used[weight.dtype] = used.get(weight.dtype, 0.0) + weight.bytes
    return groups + list(filling.values())
