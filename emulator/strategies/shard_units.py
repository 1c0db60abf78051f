"""The modules that FSDP wraps: which they are, how large, and when each runs."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from emulator.costs.weights import Weight, total_bytes
from emulator.costs.workload import Workload
from emulator.trace.paths import lineage
from emulator.trace.schema import Trace


@dataclass(frozen=True, eq=False)
class Unit:
    """A wrapped module, with the first and last rows of its forward and of its backward."""

    path: str
    bytes: float
    gradient_bytes: float
    """Both are padded, as they are sent."""
    unpadded_gradient_bytes: float
    tensors: int
    forward: tuple[int, int]
    backward: tuple[int, int] | None


@dataclass(frozen=True, eq=False)
class Units:
    root: Unit
    """It holds the leftover parameters."""
    wrapped: tuple[Unit, ...]
    """In the order in which their forwards start."""
    following: dict[Unit, Unit]
    """What each prefetches in forward, if asked to."""
    preceding: dict[Unit, Unit]
    """What each prefetches in backward: the one whose forward ended before its own (_backward_prefetch)."""
    final: tuple[Unit, ...]
    """Those whose inputs need no gradient, so that only _root_post_backward_final_callback reduces them."""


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


def _is_block(name: str, inner: list[str]) -> bool:
    """`h.3` and `encoder_layer_3` are blocks; `layer1` and `features.1` are stages if `.0` lies inside them."""
    if name.isdigit():
        return not (inner and inner[0].isdigit())
    return name[-1:].isdigit() and not any(part[-1:].isdigit() for part in inner)


def _padded(weights: list[Weight], ranks: int) -> float:
    """Dimension 0 of each is padded to a multiple of the ranks (_get_dim0_padded_size)."""
    return sum(each.bytes * math.ceil(each.rows / ranks) * ranks / max(each.rows, 1) for each in weights)


@lru_cache(maxsize=256)
def shard_units(workload: Workload, paths: tuple[str, ...] | None, ranks: int) -> Units:
    trace = workload.trace
    asked = {"", *(repeated_blocks(trace) if paths is None else paths)}
    layers = {each.layer for each in trace.primitives}
    around = {layer: [path for path in lineage(layer) if path in asked] for layer in layers}
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row, (each, phase) in enumerate(zip(trace.primitives, workload.table.phases, strict=True)):
        for path in around[each.layer] if each.kind != "accumulate" else ():
            rows[path, phase].append(row)
    # The root's backward starts once the loss's is over, though autograd seeds the gradient before that.
    loss_ends = max(rows["", "loss"], default=-1)
    rows["", "backward"] = [row for row in rows["", "backward"] if row > loss_ends]
    held: dict[str, list[Weight]] = {"": []}
    for weight in workload.weights.parameters:
        # A module that the trace never shows running cannot be gathered in time, so it stays with the root.
        owner = next((path for path in lineage(weight.name) if rows.get((path, "forward"))), "")
        held.setdefault(owner, []).append(weight)
        for path in lineage(owner) if weight.ready is not None else ():
            rows[path, "backward"].append(weight.ready or 0)

    def unit(path: str, weights: list[Weight]) -> Unit:
        trained = [each for each in weights if each.ready is not None]
        forward, backward = rows[path, "forward"] or [0], rows[path, "backward"]
        sizes = _padded(weights, ranks), _padded(trained, ranks), total_bytes(trained)
        span = (min(backward), max(backward)) if backward else None
        return Unit(path, *sizes, len(weights), (forward[0], forward[-1]), span)

    root, *wrapped = (unit(path, weights) for path, weights in held.items())
    wrapped.sort(key=lambda each: (each.forward[0], len(each.path)))
    ended = [*sorted(wrapped, key=lambda each: (each.forward[1], -len(each.path))), root]
    last_row = root.backward[1] if root.backward else -1
    return Units(
        root,
        tuple(wrapped),
        dict(pairwise(wrapped)),
        dict(pairwise(reversed(ended))),
        (root, *(each for each in wrapped if each.backward and each.backward[1] == last_row)),
    )
