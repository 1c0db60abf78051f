"""What every rewrite of a trace needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from itertools import count
from typing import Any

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.costs.constants import constant_entries
from emulator.costs.table import HOST_ONLY
from emulator.trace.paths import inside
from emulator.trace.schema import Kind, Primitive, Scale, Tensor, Trace

Ids = tuple[int, ...]
_ROUNDING = 0.003
"""The share of its elements by which a grown tensor may be off."""
HELD = "held"
BULK_BYTES = MIB
"""From this size on, a recorded collective's time follows its bytes. Anything smaller is latency."""
_LEAST_NAMED = 0.9


class Editor:
    """A new trace in the making: it starts with all the old one's tensors and none of its primitives."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tensors = list(trace.tensors)
        self.primitives: list[Primitive] = []
        self.ids = count(max(primitive.id for primitive in trace.primitives) + 1)

    def tensor(self, like: Tensor, **changes: Any) -> int:
        self.tensors.append(replace(like, **{"role": "activation", **changes}))
        return len(self.tensors) - 1

    def size(self, tensor: int) -> tuple[int, Scale]:
        """A gradient has the size of the tensor that it belongs to, whatever its shape and type."""
        return self.tensors[tensor].elements, self.tensors[tensor].scale

    def add(self, beside: Primitive, name: str, kind: Kind, reads: Ids, writes: Ids, **fields: Any) -> None:
        """Appends a new primitive in the phase, layer and stream of `beside`."""
        own = {"layer": beside.layer, "partner": beside.partner, "stream": beside.stream, **fields}
        self.primitives.append(
            Primitive(next(self.ids), name, kind, beside.phase, reads=reads, writes=writes, **own)
        )

    def hold(self, beside: Primitive, tensors: Ids, **fields: Any) -> None:
        """Keeps tensors in memory up to here."""
        no_time = (0.0,) * len(self.trace.measurements)
        self.add(beside, HELD, "view", tensors, (), host_seconds=no_time, **fields)

    def finish(self, **changes: Any) -> Trace:
        return replace(self.trace, tensors=tuple(self.tensors), primitives=tuple(self.primitives), **changes)


def swapped(primitive: Primitive, swaps: Mapping[int, int], **changes: Any) -> Primitive:
    """The same operator on other tensors."""
    reads, writes = primitive.reads, primitive.writes
    if not changes and swaps.keys().isdisjoint(reads + writes):
        return primitive
    reads, writes = tuple(map(swaps.get, reads, reads)), tuple(map(swaps.get, writes, writes))
    return replace(primitive, reads=reads, writes=writes, **changes)


def prior(name: str) -> float:
    return constant_entries("rewrites")[name].value


def grown_tensor(tensor: Tensor, factor: float) -> Tensor:
    """With `factor` times the elements. Kernels' times depend on the last sides, so the first one grows.

    It takes in as many of the next sides as it needs to grow by that factor and stay whole.
    """
    shape = tensor.shape
    if factor == 1 or not shape:
        return tensor
    for merged in range(1, len(shape) + 1):
        first = math.prod(shape[:merged]) * factor
        if abs(round(first) - first) <= _ROUNDING * first:
            break
    return replace(tensor, shape=(max(1, round(first)), *[1] * (merged - 1), *shape[merged:]))


def grown_work(primitive: Primitive, factor: float) -> Primitive:
    elements = primitive.elements and primitive.elements * factor
    return replace(primitive, flops=primitive.flops * factor, elements=elements)


def with_size(trace: Trace, growth: Callable[[Scale], float]) -> Trace:
    """Each tensor, primitive and message grows by the factor that its scale gives."""

    def grown(row: Primitive) -> Primitive:
        if (sent := row.collective) is None:
            return grown_work(row, growth(row.scale))
        return replace(row, collective=replace(sent, bytes=round(sent.bytes * growth(row.scale))))

    tensors = (grown_tensor(tensor, growth(tensor.scale)) for tensor in trace.tensors)
    return replace(trace, tensors=tuple(tensors), primitives=tuple(map(grown, trace.primitives)))


def lacking(what: str) -> InputError:
    return InputError(
        f"needs to know {what}, which this trace does not say. "
        "Make the trace with `trace record` or `trace capture`, or use --model instead of it."
    )


def need_tensors(trace: Trace) -> None:
    """Backward must read some activation that forward made, or else the input of a stage that it recomputes."""
    seen: set[int] = set()
    for primitive in trace.primitives:
        if primitive.phase != "backward":
            seen.update(primitive.reads + primitive.writes)
        elif any(
            trace.tensors[i].role in ("activation", "input")
            for i in seen.intersection(primitive.reads + primitive.writes)
        ):
            return
    raise lacking("which tensors each operator reads and writes")


def need_layers(trace: Trace, layers: Collection[str]) -> None:
    """A profile that was given a model has its names, but may place only the operators that have weights."""
    forward = [row for row in trace.primitives if row.phase == "forward"]
    named = [bool(row.layer) for row in forward if row.kind not in HOST_ONLY]
    if any(layers) and sum(named) <= (_LEAST_NAMED * len(named) if trace.origin == "imported" else 0):
        raise lacking("which layer each operator belongs to")
    running = [row.layer for row in forward if row.layer]
    if any(layers) and not any(inside(layer, layers) for layer in set(running)):
        raise InputError(
            f"finds no operator in {min(layers)!r}. Name layers that run in this trace, "
            f"such as {running[len(running) // 2]!r} or one around it."
        )


@lru_cache(maxsize=64)
def with_time_scale(trace: Trace, layers: frozenset[str], factor: float) -> Trace:
    need_layers(trace, layers)
    if not 0 <= factor <= 1e6:
        raise InputError(f"a time scale of {factor} is out of range. Give a factor from 0 to 1e6.")
    primitives = tuple(
        replace(primitive, time_scale=primitive.time_scale * factor)
        if primitive.phase not in ("load", "optimizer") and inside(primitive.layer, layers)
        else primitive
        for primitive in trace.primitives
    )
    return replace(trace, primitives=primitives)
