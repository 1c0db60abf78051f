"""Activation checkpointing, as torch.utils.checkpoint.checkpoint does it with use_reentrant=False."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

from msgspec.structs import replace

from emulator.trace.paths import outermost
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.editor import Editor, need_layers, need_tensors, swapped


@dataclass(eq=False)
class Region:
    """One call of a checkpointed layer."""

    layer: str
    primitives: list[Primitive]
    repeated: int = 0
    """How many of them run again: recomputation stops once the last saved tensor is back."""
    made: dict[int, int] = field(default_factory=dict)
    """The tensors that it makes, each with how many primitives it takes to finish them."""
    freed: set[int] = field(default_factory=set)
    """Those of them that forward no longer has to keep."""


def plan_regions(trace: Trace, layers: frozenset[str]) -> tuple[list[Region], dict[int, dict[int, Region]]]:
    """The regions, and by backward primitive, the tensors that it now gets from one of them."""
    need_tensors(trace)
    owners = {layer: outermost(layer, layers) for layer in {each.layer for each in trace.primitives}}
    forward = [each for each in trace.primitives if each.phase in ("load", "forward", "loss")]
    regions: list[Region] = []
    home: dict[int, Region | None] = {}
    place: dict[int | None, tuple[Region, int]] = {}
    shared: set[int] = set()
    for layer, run in groupby(forward, lambda each: owners[each.layer] if each.phase == "forward" else None):
        primitives = list(run)
        region = Region(layer, primitives) if layer else None
        regions += [region] if region else []
        for index, each in enumerate(primitives):
            if each.kind != "view":
                shared.update(tensor for tensor in each.reads if home.setdefault(tensor, None) is not region)
            for tensor in each.writes:
                own = home.setdefault(tensor, region) is region
                if region and own and trace.tensors[tensor].role in ("activation", "output"):
                    region.made[tensor] = index + 1
            if region:
                place[each.id] = region, index

    unpacked: dict[int, dict[int, Region]] = defaultdict(dict)
    for each in (each for each in trace.primitives if each.phase == "backward"):
        region, index = place.get(each.partner, (None, 0))
        if region and not set(each.reads).isdisjoint(region.primitives[index].reads):
            region.repeated = max(region.repeated, index)  # inputs are saved before their operator runs
        for tensor in each.reads:
            maker = home.get(tensor)
            if maker and tensor in maker.made and (maker is region or tensor not in shared):
                unpacked[each.id][tensor] = maker
                maker.repeated = max(maker.repeated, maker.made[tensor])
                maker.freed |= {tensor} - shared
    return regions, unpacked


@lru_cache(maxsize=128)
def with_recomputation(trace: Trace, layers: frozenset[str]) -> Trace:
    """Each layer's forward runs again when backward first wants something that it would have saved."""
    if not layers:
        return trace
    need_layers(trace, layers)
    regions, unpacked = plan_regions(trace, layers)
    saving = {each.partner for each in trace.primitives if each.id in unpacked}
    hooked = saving & {each.id for region in regions for each in region.primitives}
    editor, copies = Editor(trace), dict[Region, dict[int, int]]()
    for each in trace.primitives:
        wanted = unpacked.get(each.id, {})
        for region in wanted.values():
            if region not in copies:
                copies[region] = _repeat(editor, region, hooked)
        if wanted:
            each = swapped(each, {tensor: copies[region][tensor] for tensor, region in wanted.items()})
        # The pack and unpack hooks are Python, and are taken to cost as much as a module's call.
        python = bool(wanted) or each.id in hooked
        editor.primitives.append(replace(each, module_calls=each.module_calls + 1) if python else each)
    return editor.finish()


def _repeat(editor: Editor, region: Region, hooked: set[int | None]) -> dict[int, int]:
    copies = {tensor: editor.tensor(editor.tensors[tensor]) for tensor in region.made}
    for each in region.primitives[: region.repeated]:
        again = swapped(each, copies, id=next(editor.ids), phase="backward", partner=each.id, waits=())
        editor.primitives.append(replace(again, module_calls=each.module_calls + (each.id in hooked)))
    return copies
