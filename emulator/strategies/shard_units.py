"""The modules that FSDP wraps: which they are, how large, and when each runs."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import pairwise

from emulator.costs.rows import Gap, Rows
from emulator.costs.table import table_of
from emulator.costs.weights import StoredAs, Weight, Weights, total_bytes
from emulator.costs.workload import Workload
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import lineage


@dataclass(frozen=True, eq=False)
class Unit:
    """A wrapped module, with the first and last rows of its forward and of its backward."""

    path: str
    copy: int
    weights: tuple[Weight, ...]
    forward: tuple[int, int]
    backward: tuple[int, int] | None
    ranks: int

    @cached_property
    def bytes(self) -> float:
        """As they are gathered."""
        return self.padded("own")

    @cached_property
    def gradient_bytes(self) -> float:
        return total_bytes(each for each in self.weights if each.ready is not None)

    def padded(self, dtype: StoredAs, trained: bool = False) -> float:
        return _padded(self, dtype, trained)


@lru_cache(maxsize=16384)
def _padded(unit: Unit, dtype: StoredAs, trained: bool) -> float:
    """Dimension 0 of each is padded to a multiple of the ranks (_get_dim0_padded_size).

    A rank's few experts are cut along another dimension instead.
    """
    return sum(
        each.bytes_as(dtype)
        * (1 if each.expert else math.ceil(each.rows / unit.ranks) * unit.ranks / max(each.rows, 1))
        for each in unit.weights
        if each.ready is not None or not trained
    )


@dataclass(frozen=True, eq=False)
class Units:
    root: Unit
    """It holds the leftover parameters."""
    wrapped: tuple[Unit, ...]
    """Those that are played, in the order in which their forwards start."""
    every: tuple[Unit, ...]
    following: dict[Unit, Unit]
    """What each prefetches in forward, if asked to."""
    preceding: dict[Unit, Unit]
    """What each prefetches in backward: the one whose forward ended before its own (_backward_prefetch)."""
    final: tuple[Unit, ...]
    """Those whose inputs need no gradient, so that only _root_post_backward_final_callback reduces them."""

    def padded(self, dtype: StoredAs, trained: bool = False) -> float:
        return _all_padded(self, dtype, trained)


@lru_cache(maxsize=1024)
def _all_padded(units: Units, dtype: StoredAs, trained: bool) -> float:
    return sum(unit.padded(dtype, trained) for unit in units.every)


@lru_cache(maxsize=256)
def _modules(
    step: Rows, own: Weights, paths: tuple[str, ...] | None
) -> list[tuple[str, int, tuple[Weight, ...], tuple[int, int], tuple[int, int] | None]]:
    """Gives the fields of each unit but its ranks, with the root first."""
    trace = step.trace
    asked = {"", *(repeated_blocks(trace) if paths is None else paths)}
    layers = {each.layer for each in trace.primitives}
    around = {layer: [path for path in lineage(layer) if path in asked] for layer in layers}
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row, (each, phase) in enumerate(zip(trace.primitives, table_of(trace).phases, strict=True)):
        for path in around[each.layer] if each.kind != "accumulate" else ():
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
            owners[weight.name] = next(
                (path for path in lineage(weight.name) if rows.get((path, "forward"))), ""
            )
            for path in lineage(owners[weight.name]) if weight.ready is not None else ():
                rows[path, "backward"].append(step.order.item(weight.ready or 0))
        owner = owners[weight.name]
        held.setdefault((owner, weight.copy if copies_of(owner) > 1 else 0), []).append(weight)
    ends = {key: (min(listed), max(listed)) for key, listed in rows.items() if listed}

    def span(path: str, copy: int, phase: str) -> tuple[int, int] | None:
        if (path, phase) not in ends:
            return None
        first, last = ends[path, phase]
        if copies_of(path) == 1:
            return step.extent(first, last)
        return step.at(first, copy), step.at(last, copy)

    return [
        (*key, tuple(weights), span(*key, "forward") or (0, 0), span(*key, "backward"))
        for key, weights in held.items()
    ]


@lru_cache(maxsize=256)
def _every_unit(step: Rows, own: Weights, paths: tuple[str, ...] | None, ranks: int) -> list[Unit]:
    return [Unit(*module, ranks) for module in _modules(step, own, paths)]


@lru_cache(maxsize=256)
def shard_units(
    workload: Workload, own: Weights, paths: tuple[str, ...] | None, ranks: int, gaps: tuple[Gap, ...] = ()
) -> Units:
    root, *every = _every_unit(workload.rows, own, paths, ranks)
    wrapped = [unit for unit in every if not any(unit.forward[0] in gap.rows for gap in gaps)]
    wrapped.sort(key=lambda each: (each.forward[0], len(each.path)))
    ended = [*sorted(wrapped, key=lambda each: (each.forward[1], -len(each.path))), root]
    last_row = root.backward[1] if root.backward else -1
    return Units(
        root,
        tuple(wrapped),
        (root, *every),
        dict(pairwise(wrapped)),
        dict(pairwise(reversed(ended))),
        (root, *(each for each in wrapped if each.backward and each.backward[1] == last_row)),
    )
