"""Conversions between floating-point types."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from emulator.trace.schema import DTYPE_BYTES, FLOATS, Primitive, Tensor, Trace
from emulator.transforms.editor import BULK_BYTES, swapped

CAST = "aten::_to_copy"
HALVES = frozenset({"fp16", "bf16"})
NARROW: dict[str | None, float] = {"fp8": 1.0, "nvfp4": 0.5625}
"""Bytes per element. Two of nvfp4's share a byte, and every 16 have a scale in fp8."""
_WHOLE_BYTES: dict[str | None, int] = {None: 4, "fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp64": 8}
"""The precisions in which every float has one width."""


def is_cast(primitive: Primitive, tensors: Sequence[Tensor]) -> bool:
    """From one floating-point type to another, and not a copy to another device."""
    if primitive.name != CAST or len(primitive.reads) != 1 or len(primitive.writes) != 1:
        return False
    source, target = tensors[primitive.reads[0]].dtype, tensors[primitive.writes[0]].dtype
    return source != target and source in FLOATS and target in FLOATS and primitive.phase != "load"


def settled(trace: Trace, before: Trace) -> Trace:
    """`trace` is `before` with other types. Casts and collectives follow those types."""
    return with_resized_collectives(_without_idle_casts(trace, before), before)


def with_resized_collectives(trace: Trace, before: Trace) -> Trace:
    """Each sends the type that its tensor now has, and a recorded one takes as much more or less time."""
    if not any(primitive.collective for primitive in before.primitives):
        return trace
    sent = _sent_tensors(before)
    widths = [_WHOLE_BYTES.get(version.precision) for version in (before, trace)]

    def resized(row: Primitive) -> Primitive:
        if row.collective is None:
            return row
        if (tensor := sent.get(row.id)) is not None:
            now = row.reads[-1] if row.reads else tensor
            old, new = DTYPE_BYTES[before.tensors[tensor].dtype], DTYPE_BYTES[trace.tensors[now].dtype]
        elif widths[0] and widths[1]:
            old, new = widths[0], widths[1]
        else:  # under autocast it could be of either type
            return row
        size = row.collective.bytes * new // old
        factor = new / old if max(size, row.collective.bytes) >= BULK_BYTES else 1.0
        times = tuple(factor * seconds for seconds in row.device_seconds)
        return replace(row, collective=replace(row.collective, bytes=size), device_seconds=times)

    return replace(trace, primitives=tuple(map(resized, trace.primitives)))


def _sent_tensors(trace: Trace) -> dict[int, int]:
    """By the collective's id. A profile does not name the tensor, so it is the latest result of that size."""
    sent, latest = {}, dict[int, int]()
    for primitive in trace.primitives:
        if (message := primitive.collective) is None:
            latest |= {trace.tensors[tensor].bytes: tensor for tensor in primitive.writes}
        elif primitive.reads:  # c10d's operators take their outputs first
            sent[primitive.id] = primitive.reads[-1]
        else:
            parts = max(1, message.ranks) if message.op == "allgather" else 1
            if message.bytes // parts in latest:
                sent[primitive.id] = latest[message.bytes // parts]
    return sent


def _without_idle_casts(trace: Trace, before: Trace) -> Trace:
    """A cast of `before` whose two tensors now have one type returns its input, and costs only its call."""
    old = {row.id for row in before.primitives if row.name == CAST and is_cast(row, before.tensors)}
    # A profile without shapes does not say what a cast converts. Under autocast nearly all are autocast's.
    blind = before.precision in ("amp", "bf16-mixed", "fp8", "nvfp4") and trace.precision != before.precision
    idle, same = set(), dict[int, int]()
    for primitive in trace.primitives if old or blind else ():
        if primitive.id in old:
            source, target = same.get(primitive.reads[0], primitive.reads[0]), primitive.writes[0]
            given, made = trace.tensors[source], trace.tensors[target]
            if given.dtype == made.dtype and "activation" in (given.role, made.role):
                idle.add(primitive.id)
                same |= {target: source} if made.role == "activation" else {source: target}
        elif blind and primitive.name == CAST and primitive.phase != "load":
            idle |= set() if primitive.reads and primitive.writes else {primitive.id}
    if not idle:
        return trace
    same = {tensor: same.get(other, other) for tensor, other in same.items()}
    rows = trace.primitives
    primitives = tuple(
        replace(row, kind="view", reads=(), writes=()) if row.id in idle else swapped(row, same)
        for row in rows
    )
    return replace(trace, primitives=primitives)
