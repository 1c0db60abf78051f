"""A model's repeated blocks."""

from __future__ import annotations

from functools import lru_cache

from emulator.trace.paths import lineage, outermost
from emulator.trace.schema import Trace


@lru_cache(maxsize=256)
def repeated_blocks(trace: Trace) -> tuple[str, ...]:
    """What people wrap: the outermost numbered modules that have layers with parameters inside them."""
    blocks: dict[str, None] = {}
    for parameter in trace.parameters:
        parts = parameter.name.split(".")[:-2]
        if (depth := next((i for i in range(len(parts)) if _is_block(parts[i], parts[i + 1 :])), -1)) >= 0:
            blocks[".".join(parts[: depth + 1])] = None
    stages = {outer for path in blocks for outer in lineage(path) if outer != path}
    return tuple(path for path in blocks if path not in stages)


@lru_cache(maxsize=256)
def owning_blocks(trace: Trace) -> dict[str, str | None]:
    """By the layer of each primitive, the repeated block that it lies in."""
    blocks = frozenset(repeated_blocks(trace))
    return {layer: outermost(layer, blocks) for layer in {row.layer for row in trace.primitives}}


def _is_block(name: str, inner: list[str]) -> bool:
    """`h.3` and `encoder_layer_3` are blocks; `layer1` and `features.1` are stages if `.0` lies inside them."""
    if name.isdigit():
        return not (inner and inner[0].isdigit())
    return name[-1:].isdigit() and not any(part[-1:].isdigit() for part in inner)
