"""Applies a schedule to a workload. The directive nearest to a layer holds; among equals, the last."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from emulator.common.errors import InputError, blaming
from emulator.methods.base import Event, Method, State
from emulator.methods.schedule_file import DIRECTIVES, Schedule
from emulator.trace.layers import leaf_layers, matching_layers
from emulator.trace.paths import inside, lineage, outermost
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.convert import with_forms
from emulator.transforms.editor import need_layers
from emulator.transforms.freeze import with_frozen
from emulator.transforms.fusion import with_fusion

Pairs = frozenset[tuple[str, Any]]
_WRAPPERS = ("recompute", "bucket_boundary", "shard_unit")
"""These wrap a layer as a whole. The other directives pass down to what is inside it."""


def assignments(trace: Trace, schedule: Schedule) -> dict[str, dict[str, Any]]:
    """Gives, for each directive, the layers that the schedule names, and what it says of each."""
    assigned: dict[str, dict[str, Any]] = {name: {} for name in DIRECTIVES}
    for entry in schedule.entries:
        with blaming(entry.where):
            parts = matching_layers(trace, entry.layers, root=entry.layers == "*")
            for name, value in entry.directives:
                wraps = name in _WRAPPERS and parts == [""]
                assigned[name] |= dict.fromkeys(matching_layers(trace, "*") if wraps else parts, value)
    return assigned


def _nearest(values: Mapping[str, Any], layer: str) -> Any:
    return next((values[outer] for outer in lineage(layer) if outer in values), None)


class Scheduled(Method):
    """A schedule as a method. It runs once the other methods have changed the model."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def match(self, event: Event, state: State) -> bool:
        return event is Event.FIT_START

    def apply(self, event: Event, state: State) -> None:
        assigned = assignments(state.trace, self.schedule)
        pairs = {name: frozenset(values.items()) for name, values in assigned.items()}
        leaves, wrapping = leaf_layers(state.trace), state.wrapping
        try:
            for step in ("precision", "layout", "time_scale", "shard_unit"):
                need_layers(state.trace, assigned[step])
            step = "fuse"
            trace, sets = with_fusion(state.trace, pairs["fuse"])
            step = "precision" if pairs["precision"] else "layout"
            trace = _per_kernel(
                state.trace, pairs["fuse"], pairs["precision"], pairs["layout"], pairs["time_scale"]
            )
            # What is said of any layer of a fused set goes to its first.
            for key in (row.id for row in trace.primitives if row.id in sets and row.phase == "forward"):
                members = [layer for layer in sets[key] if layer in leaves]
                for values in (assigned[name] for name in ("freeze", *_WRAPPERS)):
                    if said := [values[layer] for layer in members if layer in values]:
                        values[members[0]] = said[-1]
            step = "freeze"
            names = frozenset(own.name for own in trace.parameters if _nearest(assigned["freeze"], own.name))
            state.trace = with_frozen(trace, names)
            step = "recompute"
            wrapping.recomputed = _recomputed(wrapping.recomputed, assigned["recompute"])
        except InputError as error:
            where = next(entry.where for entry in self.schedule.entries if step in dict(entry.directives))
            raise InputError(f"{step}: {error.message}", where) from None
        if any(assigned["freeze"].values()) and not names:
            state.warnings.append("The layers that the schedule freezes have no parameters of their own.")
        wrapping.bucket_mb = self.schedule.bucket_mb
        wrapping.bucket_boundaries = frozenset(_chosen(assigned["bucket_boundary"]))
        if units := assigned["shard_unit"]:
            left_out = (block for block in wrapping.blocks if not inside(block, units))
            wrapping.shard_units = (*left_out, *_chosen(units))


def _chosen(said: Mapping[str, bool]) -> list[str]:
    return [layer for layer, value in said.items() if value]


def _recomputed(already: frozenset[str], said: Mapping[str, bool]) -> frozenset[str]:
    kept = said.keys() - _chosen(said)
    layers = frozenset(layer for layer in already if not inside(layer, kept)).union(_chosen(said))
    for layer in sorted(kept):
        if outer := outermost(layer, layers):
            cause = (
                f"{layer!r} cannot be left out, as it lies inside {outer!r}, which is recomputed as a whole."
            )
            raise InputError(f"{cause} Name the parts to recompute instead.")
    return layers


@lru_cache(maxsize=64)
def _per_kernel(trace: Trace, fuse: Pairs, precision: Pairs, layout: Pairs, time_scale: Pairs) -> Trace:
    """What is said of a layer in a fused set holds for the whole kernel, and the top (last) layer decides."""
    leaves = leaf_layers(trace)
    trace, sets = with_fusion(trace, fuse)
    precisions, layouts, scales = dict(precision), dict(layout), dict(time_scale)

    def said(values: Mapping[str, Any], primitive: Primitive) -> Any:
        members = sets.get(primitive.id if primitive.partner is None else primitive.partner, ())
        named = [values[layer] for layer in members if layer in values and layer in leaves]
        return named[-1] if named else _nearest(values, primitive.layer)

    def scaled(row: Primitive) -> Primitive:
        factor = None if row.phase in ("load", "optimizer") else said(scales, row)
        return row if factor is None else replace(row, time_scale=row.time_scale * factor)

    if precisions or layouts:
        trace = with_forms(trace, partial(said, precisions), partial(said, layouts))
    return replace(trace, primitives=tuple(map(scaled, trace.primitives))) if scales else trace
