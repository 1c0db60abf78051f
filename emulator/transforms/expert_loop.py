"""Experts that are modules of their own, called one after another in Python, as in transformers 4."""

from __future__ import annotations

from functools import lru_cache

from msgspec.structs import replace

from emulator.trace.paths import inside
from emulator.trace.schema import Primitive, Trace


@lru_cache(maxsize=64)
def with_expert_loop(trace: Trace) -> Trace:
    """Every kernel of a stack runs once for each expert, and costs the host about a module's call each time."""
    stacks = {
        weight.name.rpartition(".")[0]: shape[0]
        for weight in trace.parameters
        if len(shape := trace.tensors[weight.tensor].shape) == 3 and ".experts." in weight.name
    }
    looped = {row.layer for row in trace.primitives if row.name == "aten::_grouped_mm"} & stacks.keys()

    def repeated(row: Primitive) -> Primitive:
        if row.kind == "view" or not inside(row.layer, looped):
            return row
        count = next(stacks[path] for path in looped if inside(row.layer, (path,)))
        return replace(row, launches=row.launches * count, module_calls=(row.module_calls + 1) * count - 1)

    return replace(trace, primitives=tuple(map(repeated, trace.primitives))) if looped else trace
