"""The modules that FSDP wraps: which they are, how large, and when each runs."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cache, lru_cache
from itertools import pairwise

from msgspec import Struct, structs

from emulator.costs.rows import Gap, Rows
from emulator.costs.table import table_of
from emulator.costs.weights import Size, StoredAs, Weight, Weights, size_of, total_bytes
from emulator.costs.workload import Workload
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import lineage

_Extent = tuple[int, int]


class Padded(Struct, frozen=True, eq=False):
    """Weights as they are sharded."""

    every: Size
    trained: Size

    @property
    def bytes(self) -> float:
        return self.every.bytes

    def padded(self, dtype: StoredAs, trained: bool = False) -> float:
        return (self.trained if trained else self.every).stored_as(dtype)


class Unit(Padded, frozen=True, eq=False):
    """A wrapped module, with the first and last rows of its forward and of its backward."""

    gradient_bytes: float
    path: str
    weights: list[Weight]
    forward: _Extent
    backward: _Extent | None


class Units(Padded, frozen=True, eq=False):
    root: Unit
    """It holds the leftover parameters."""
    wrapped: tuple[Unit, ...]
    """Those that are played, in the order in which their forwards start."""
    following: dict[Unit, Unit]
    """What each prefetches in forward, if asked to."""
    preceding: dict[Unit, Unit]
    """What each prefetches in backward: the one whose forward ended before its own (_backward_prefetch)."""
    final: tuple[Unit, ...]
    """Those whose inputs need no gradient, so that only _root_post_backward_final_callback reduces them."""


def _padded(weight: Weight, ranks: int) -> Weight:
    """Dimension 0 is padded to a multiple of the ranks (_get_dim0_padded_size). Experts are cut along another."""
    factor = 1 if weight.expert else math.ceil(weight.rows / ranks) * ranks / max(weight.rows, 1)
    return structs.replace(weight, bytes=weight.bytes * factor)


def _sizes(weights: list[Weight], ranks: int) -> tuple[Size, Size, float]:
    trained = [weight for weight in weights if weight.ready is not None]
    every, own = (size_of([_padded(weight, ranks) for weight in some]) for some in (weights, trained))
    return every, own, total_bytes(trained)


@lru_cache(maxsize=256)
def _modules(
    step: Rows, own: Weights, paths: tuple[str, ...] | None
) -> list[tuple[str, list[Weight], _Extent, _Extent | None]]:
    """Gives the fields of each unit but its sizes, with the root first."""
    trace = step.trace
    asked = {"", *(repeated_blocks(trace) if paths is None else paths)}
    layers = {primitive.layer for primitive in trace.primitives}
    around = {layer: [path for path in lineage(layer) if path in asked] for layer in layers}
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row, (primitive, phase) in enumerate(zip(trace.primitives, table_of(trace).phases, strict=True)):
        for path in around[primitive.layer] if primitive.kind != "accumulate" else ():
            rows[path, phase].append(row)
    # The root's backward starts once the loss's is over, though autograd seeds the gradient before that.
    loss_ends = max(rows["", "loss"], default=-1)
    rows["", "backward"] = [row for row in rows["", "backward"] if row > loss_ends]
    held: dict[tuple[str, int], list[Weight]] = {("", 0): []}
    owners: dict[str, str] = {}
    copies_of = cache(trace.copies_of)
    for weight in own.parameters:
        if weight.name not in owners:
            # A module that the trace never shows running cannot be gathered in time, so it stays with the root.
            running = (path for path in lineage(weight.name) if rows.get((path, "forward")))
            owners[weight.name] = next(running, "")
            for path in lineage(owners[weight.name]) if weight.ready is not None else ():
                rows[path, "backward"].append(step.order.item(weight.ready or 0))
        owner = owners[weight.name]
        held.setdefault((owner, weight.copy if copies_of(owner) > 1 else 0), []).append(weight)
    ends = {key: (min(listed), max(listed)) for key, listed in rows.items() if listed}

    def span(path: str, copy: int, phase: str) -> _Extent | None:
        if (path, phase) not in ends:
            return None
        first, last = ends[path, phase]
        if copies_of(path) == 1:
            return step.extent(first, last)
        return step.at(first, copy), step.at(last, copy)

    return [
        (key[0], weights, span(*key, "forward") or (0, 0), span(*key, "backward"))
        for key, weights in held.items()
    ]


@lru_cache(maxsize=256)
def shard_units(
    workload: Workload, own: Weights, paths: tuple[str, ...] | None, ranks: int, gaps: tuple[Gap, ...] = ()
) -> Units:
    modules = _modules(workload.rows, own, paths)
    alike = {path: weights for path, weights, _, _ in modules}
    sizes = {path: _sizes(weights, ranks) for path, weights in alike.items()}
    root, *every = (Unit(*sizes[path], path, held, ahead, back) for path, held, ahead, back in modules)
    wrapped = [unit for unit in every if not any(unit.forward[0] in gap.rows for gap in gaps)]
    wrapped.sort(key=lambda unit: (unit.forward[0], len(unit.path)))
    ended = [*sorted(wrapped, key=lambda unit: (unit.forward[1], -len(unit.path))), root]
    last_row = root.backward[1] if root.backward else -1
    return Units(
        sum((unit.every for unit in every), root.every),
        sum((unit.trained for unit in every), root.trained),
        root,
        tuple(wrapped),
        dict(pairwise(wrapped)),
        dict(pairwise(reversed(ended))),
        (root, *(unit for unit in wrapped if unit.backward and unit.backward[1] == last_row)),
    )
