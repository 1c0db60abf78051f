"""Conversions between floating-point types."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from emulator.trace.schema import DTYPE_BYTES, FLOATS, Primitive, Tensor, Trace
from emulator.transforms.editor import swapped

CAST = "aten::_to_copy"
HALVES = frozenset({"fp16", "bf16"})


def is_cast(primitive: Primitive, tensors: Sequence[Tensor]) -> bool:
    """From one floating-point type to another, and not a copy to another device."""
    if primitive.name != CAST or len(primitive.reads) != 1 or len(primitive.writes) != 1:
        return False
    source, target = tensors[primitive.reads[0]].dtype, tensors[primitive.writes[0]].dtype
    return source != target and source in FLOATS and target in FLOATS and primitive.phase != "load"


def settled(trace: Trace, before: Trace) -> Trace:
    """`trace` is `before` with other types. Casts and the collectives of a split model follow those types."""
    trace = _without_idle_casts(trace, before)
    sent = {p.id: p.reads[0] for p in before.primitives if p.collective and p.collective.axis and p.reads}

    def resized(primitive: Primitive) -> Primitive:
        if primitive.collective is None or primitive.id not in sent:
            return primitive
        old, new = before.tensors[sent[primitive.id]].dtype, trace.tensors[primitive.reads[0]].dtype
        size = primitive.collective.bytes * DTYPE_BYTES[new] // DTYPE_BYTES[old]
        return replace(primitive, collective=replace(primitive.collective, bytes=size))

    return replace(trace, primitives=tuple(map(resized, trace.primitives))) if sent else trace


def _without_idle_casts(trace: Trace, before: Trace) -> Trace:
    """A cast of `before` whose two tensors now have one type returns its input, and costs only its call."""
    old = {each.id for each in before.primitives if each.name == CAST and is_cast(each, before.tensors)}
    # A profile without shapes does not say what a cast converts. Under autocast nearly all are autocast's.
    blind = before.precision in ("amp", "bf16-mixed", "fp8") and trace.precision != before.precision
    idle, same = set(), dict[int, int]()
    for each in trace.primitives if old or blind else ():
        if each.id in old:
            source, target = same.get(each.reads[0], each.reads[0]), each.writes[0]
            given, made = trace.tensors[source], trace.tensors[target]
            if given.dtype == made.dtype and "activation" in (given.role, made.role):
                idle.add(each.id)
                same |= {target: source} if made.role == "activation" else {source: target}
        elif blind and each.name == CAST and each.phase != "load" and not (each.reads and each.writes):
            idle.add(each.id)
    if not idle:
        return trace
    same = {tensor: same.get(other, other) for tensor, other in same.items()}
    primitives = tuple(
        replace(each, kind="view", reads=(), writes=()) if each.id in idle else swapped(each, same)
        for each in trace.primitives
    )
    return replace(trace, primitives=primitives)
