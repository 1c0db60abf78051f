"""A trace's parameters and buffers, and PyTorch's rules for packing them into messages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from emulator.trace.schema import Dtype, Parameter, Primitive, Tensor, Trace

_ASSUMED_TENSORS = 100


@dataclass(frozen=True)
class Weight:
    """One parameter or buffer."""

    name: str
    bytes: float
    dtype: str
    rows: int
    """Its first dimension, along which FSDP shards it."""
    ready: int | None
    """The row of the primitive that completes its gradient; None if it gets none."""


@dataclass(frozen=True, eq=False)
class Weights:
    parameters: tuple[Weight, ...]
    buffers: tuple[Weight, ...]
    trained: tuple[Weight, ...]
    parameter_bytes: float
    buffer_bytes: float
    trained_bytes: float


def total_bytes(weights: Iterable[Weight]) -> float:
    return sum(each.bytes for each in weights)


@lru_cache(maxsize=512)
def weights_of(trace: Trace, parameter_ratio: float) -> Weights:
    """In registration order; `parameter_ratio` scales the parameters' bytes."""
    ready = {
        tensor: row
        for row, each in enumerate(trace.primitives)
        if each.kind == "accumulate"
        for tensor in each.writes
    }

    def weight(parameter: Parameter, ratio: float) -> Weight:
        tensor = trace.tensors[parameter.tensor]
        row = None if parameter.gradient is None else ready.get(parameter.gradient)
        return Weight(parameter.name, tensor.bytes * ratio, tensor.dtype, (*tensor.shape, 1)[0], row)

    parameters = tuple(weight(each, parameter_ratio) for each in trace.parameters)
    buffers = tuple(weight(each, 1.0) for each in trace.buffers)
    trained = tuple(each for each in parameters if each.ready is not None)
    return Weights(parameters, buffers, trained, *map(total_bytes, (parameters, buffers, trained)))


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


@lru_cache(maxsize=16)
def with_even_parameters(trace: Trace, count: int) -> Trace:
    """For a trace that lacks its parameters: `count` of them, whose gradients arrive evenly over backward."""
    backward = [row for row, each in enumerate(trace.primitives) if each.phase == "backward"]
    rows = set(backward[:: -max(1, len(backward) // _ASSUMED_TENSORS)])
    tensors, primitives, parameters = list(trace.tensors), [], []
    next_id = max(each.id for each in trace.primitives) + 1
    dtype: Dtype = trace.precision if trace.precision in ("fp16", "bf16", "fp64") else "fp32"
    for row, each in enumerate(trace.primitives):
        primitives.append(each)
        if row in rows:
            shape, gradient = (-(-count // len(rows)),), (len(tensors) + 1,)
            parameters.append(Parameter(f"parameter{row}", len(tensors), *gradient))
            tensors += [Tensor(shape, dtype, "parameter"), Tensor(shape, dtype, "gradient")]
            primitives.append(
                Primitive(
                    next_id + row,
                    "AccumulateGrad",
                    "accumulate",
                    "backward",
                    writes=gradient,
                    host_seconds=(0.0,),
                )
            )
    return replace(
        trace, tensors=tuple(tensors), primitives=tuple(primitives), parameters=tuple(parameters[::-1])
    )
