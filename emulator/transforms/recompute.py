"""Activation checkpointing, as torch.utils.checkpoint.checkpoint does it with use_reentrant=False."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby

from msgspec import Struct, field
from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import outermost
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Editor, need_layers, need_tensors, prior, swapped

_CHEAP = r"experts fused::(glu|bias_gelu)|(input|pre_mlp)_layernorm |_b_proj |fused::mla_rope"


class Region(Struct, eq=False):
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
    return _plan(trace, layer_regions(trace, layers), frozenset())


def layer_regions(trace: Trace, layers: frozenset[str]) -> dict[int, str]:
    """By the id of each forward primitive that lies in one of `layers`, the outermost such layer."""
    owners = {layer: outermost(layer, layers) for layer in {row.layer for row in trace.primitives}}
    forward = (row for row in trace.primitives if row.phase == "forward")
    return {row.id: owner for row in forward if (owner := owners[row.layer])}


def _plan(
    trace: Trace, owners: Mapping[int, str], kept: frozenset[int], discards: bool = False
) -> tuple[list[Region], dict[int, dict[int, Region]]]:
    forward = [primitive for primitive in trace.primitives if primitive.phase in ("load", "forward", "loss")]
    regions: list[Region] = []
    home: dict[int, Region | None] = {}
    place: dict[int | None, tuple[Region, int]] = {}
    shared: set[int] = set()
    for layer, run in groupby(forward, lambda row: owners.get(row.id)):
        primitives = list(run)
        region = Region(layer, primitives) if layer else None
        regions += [region] if region else []
        for index, row in enumerate(primitives):
            if row.kind != "view" and not discards:
                shared.update(tensor for tensor in row.reads if home.setdefault(tensor, None) is not region)
            for tensor in row.writes:
                own = home.setdefault(tensor, None if row.id in kept else region) is region
                if region and own and trace.tensors[tensor].role in ("activation", "output"):
                    region.made[tensor] = index + 1
            if region:
                place[row.id] = region, index

    unpacked: dict[int, dict[int, Region]] = defaultdict(dict)
    for primitive in (primitive for primitive in trace.primitives if primitive.phase == "backward"):
        region, index = place.get(primitive.partner, (None, 0))
        if region and not set(primitive.reads).isdisjoint(region.primitives[index].reads):
            region.repeated = max(region.repeated, index)  # inputs are saved before their operator runs
        for tensor in primitive.reads:
            maker = home.get(tensor)
            if maker and tensor in maker.made and (maker is region or tensor not in shared):
                unpacked[primitive.id][tensor] = maker
                maker.repeated = max(maker.repeated, maker.made[tensor])
                maker.freed |= {tensor} - shared
    return regions, unpacked


@lru_cache(maxsize=128)
def with_recomputation(trace: Trace, layers: frozenset[str]) -> Trace:
    """Each layer's forward runs again when backward first wants something that it would have saved."""
    if not layers:
        return trace
    need_layers(trace, layers)
    need_tensors(trace)
    return recomputed(trace, layer_regions(trace, layers))


@lru_cache(maxsize=128)
def with_checkpointing(trace: Trace, selective: bool, by_operator: bool, early_stop: bool) -> Trace:
    """What `recompute` means in a framework. `selective` is either core attention or a policy `by_operator`."""
    need_tensors(trace)
    reentrant = not (early_stop or by_operator)
    if selective and not by_operator and (cheap := _cheap_modules(trace)):
        return recomputed(trace, cheap, early_stop, discards=True, reentrant=reentrant)
    if selective and not by_operator:
        cores = frozenset(row.layer for row in trace.primitives if row.layer.endswith(".core_attention"))
        regions = layer_regions(trace, cores) if cores else _attention(trace)
        return recomputed(trace, regions, early_stop, reentrant=reentrant)
    if not (blocks := frozenset(repeated_blocks(trace))):
        raise InputError(
            f"{trace.name} has no repeated blocks to recompute. Use --method checkpointing:layers=GLOB."
        )
    need_layers(trace, blocks)
    regions = layer_regions(trace, blocks)
    kept = _kept(trace, regions) if selective else frozenset()
    return recomputed(trace, regions, early_stop, kept, reentrant=reentrant)


def _cheap_modules(trace: Trace) -> dict[int, str]:
    """Megatron's recipes for experts recompute moe_act, layernorm and mla_up_proj, and not fused attention."""
    forward = [row for row in trace.primitives if row.phase == "forward"]
    names = {row.name for row in forward}
    if "fused::unpermute" not in names or "aten::bmm" in names:
        return {}
    regions, cheap = dict[int, str](), False
    for row in forward:
        cheap = bool(re.search(_CHEAP, f"{row.layer} {row.name}")) or (cheap and row.kind == "view")
        regions |= {row.id: "cheap"} if cheap else {}
    return regions


def _attention(trace: Trace) -> dict[int, str]:
    """A fused kernel, or everything from the product before a softmax to the product after it."""
    forward = [primitive for primitive in trace.primitives if primitive.phase == "forward"]
    regions, start, weighted = {}, None, False
    for row, primitive in enumerate(forward):
        if primitive.kind == "attention":
            regions[primitive.id] = primitive.layer or primitive.name
        elif primitive.kind == "softmax":
            weighted = True
        elif primitive.kind == "matmul":
            batched = "bmm" in primitive.name
            if batched and weighted and start is not None:
                regions |= {own.id: primitive.layer or primitive.name for own in forward[start : row + 1]}
            start, weighted = row if batched and primitive.id not in regions else None, False
    if not regions:
        raise InputError(f"`selective` recomputes attention, and {trace.name} has none. Use `full`.")
    return regions


def _kept(trace: Trace, regions: dict[int, str]) -> frozenset[int]:
    """torchtitan's policy saves the results of attention, of reduce-scatters and all-to-alls, and of a block's
    first, third, fifth... matmul."""
    kept, products = set(), Counter[str]()
    for primitive in trace.primitives:
        if primitive.id in regions:
            counted = primitive.kind == "matmul" and not primitive.name.endswith(("bmm", "grouped_mm"))
            products[regions[primitive.id]] += counted
            sent = primitive.collective and primitive.collective.op in ("reduce-scatter", "all-to-all")
            if primitive.kind == "attention" or sent or (counted and products[regions[primitive.id]] % 2):
                kept.add(primitive.id)
    return frozenset(kept)


def recomputed(
    trace: Trace,
    owners: Mapping[int, str],
    early_stop: bool = True,
    kept: frozenset[int] = frozenset(),
    discards: bool = False,
    reentrant: bool = False,
) -> Trace:
    """A region is a run of primitives with one owner. Those in `kept` save their results, and run only once.

    One that `discards` frees its outputs too, as Megatron's CheckpointWithoutOutput does. Unless it is
    `reentrant`, every saved tensor passes through hooks in Python: when it is saved, saved again, and used.
    """
    regions, unpacked = _plan(trace, owners, kept, discards)
    for region in () if early_stop else regions:
        region.repeated = len(region.primitives)
    saving = {primitive.partner for primitive in trace.primitives if primitive.id in unpacked}
    hooked = saving & {primitive.id for region in regions for primitive in region.primitives}
    hook_calls = 0 if reentrant else round(prior("saved_tensor_module_calls"))
    editor, copies = Editor(trace), dict[Region, dict[int, int]]()
    cached = _cached_casts(trace, owners)
    releases = _releases(trace, unpacked)
    for primitive in trace.primitives:
        if cached and primitive.phase == "backward":
            editor.hold(editor.primitives[-1], cached, layer="")
            cached = ()
        wanted = unpacked.get(primitive.id, {})
        for region in wanted.values():
            if region not in copies:
                copies[region] = _repeat(editor, region, dict.fromkeys(hooked, hook_calls), kept)
        if wanted:
            primitive = swapped(primitive, {tensor: copies[own][tensor] for tensor, own in wanted.items()})
        if wanted or primitive.id in hooked:
            primitive = replace(primitive, module_calls=primitive.module_calls + hook_calls)
        editor.primitives.append(primitive)
        if held := releases.get(primitive.id):
            tensors = (copies[region][tensor] if region else tensor for tensor, region in held.items())
            editor.hold(primitive, tuple(tensors))
    return editor.finish()


def _releases(trace: Trace, unpacked: dict[int, dict[int, Region]]) -> dict[int, dict[int, Region | None]]:
    """By backward primitive, the tensors that stay until after it, each with the region that makes it again.

    A node lets go of its tensors only when it is done, and a region keeps its inputs until its last node is.
    """
    nodes: dict[int | None, list[int]] = defaultdict(list)
    ends: dict[Region, int] = {}
    last_read: dict[int, int] = {}
    rows = trace.primitives
    for row, primitive in enumerate(rows):
        last_read |= dict.fromkeys(primitive.reads, row)
        if primitive.id in unpacked:
            nodes[primitive.partner].append(row)
            ends |= dict.fromkeys(unpacked[primitive.id].values(), row)
    releases: dict[int, dict[int, Region | None]] = defaultdict(dict)

    def keep(tensors: Iterable[int], until: int, makers: Mapping[int, Region]) -> None:
        for tensor in tensors:
            if last_read[tensor] < until and trace.tensors[tensor].role == "activation":
                releases[rows[until].id][tensor] = makers.get(tensor)

    for *earlier, last in (run for partner, run in nodes.items() if partner is not None):
        for row in earlier:
            keep(rows[row].reads, last, unpacked[rows[row].id])
    for region, end in ends.items():
        inputs = {tensor for primitive in region.primitives for tensor in primitive.reads}
        keep(inputs.difference(*(primitive.writes for primitive in region.primitives)), end, {})
    return releases


def _cached_casts(trace: Trace, owners: Mapping[int, str]) -> tuple[int, ...]:
    """Autocast keeps its copies of trained weights until forward ends, though no region saves them."""
    trained = {parameter.tensor for parameter in trace.parameters if parameter.gradient is not None}
    casts = (primitive for primitive in trace.primitives if primitive.name == CAST and primitive.id in owners)
    return tuple(tensor for cast in casts if not trained.isdisjoint(cast.reads) for tensor in cast.writes)


def _repeat(
    editor: Editor, region: Region, hook_calls: Mapping[int | None, int], kept: frozenset[int]
) -> dict[int, int]:
    copies = {tensor: editor.tensor(editor.tensors[tensor]) for tensor in region.made}
    for row in region.primitives[: region.repeated]:
        if row.id not in kept:
            again = swapped(row, copies, id=next(editor.ids), phase="backward", partner=row.id, waits=())
            editor.primitives.append(
                replace(again, module_calls=row.module_calls + hook_calls.get(row.id, 0))
            )
    return copies
