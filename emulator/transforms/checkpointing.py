"""What `recompute` means in each framework."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache

from emulator.common.errors import InputError
from emulator.trace.blocks import repeated_blocks
from emulator.trace.layers import layer_names
from emulator.trace.schema import Trace
from emulator.transforms.editor import need_layers, need_tensors
from emulator.transforms.recompute import layer_regions, recomputed

_CHEAP = re.compile(r"experts fused::(glu|bias_gelu)|(input|pre_mlp)_layernorm |_b_proj |fused::mla_rope")


@lru_cache(maxsize=128)
def with_checkpointing(trace: Trace, selective: bool, by_operator: bool, early_stop: bool) -> Trace:
    need_tensors(trace)
    if selective and not by_operator and (cheap := _cheap_modules(trace)):
        return recomputed(trace, cheap, early_stop, discards=True)
    if selective and not by_operator:
        cores = frozenset(layer for layer in layer_names(trace) if layer.endswith(".core_attention"))
        return recomputed(trace, layer_regions(trace, cores) if cores else _attention(trace), early_stop)
    if not (blocks := frozenset(repeated_blocks(trace))):
        raise InputError(
            f"{trace.name} has no repeated blocks to recompute. Use --method checkpointing:layers=GLOB."
        )
    need_layers(trace, blocks)
    regions = layer_regions(trace, blocks)
    return recomputed(trace, regions, early_stop, _kept(trace, regions) if selective else frozenset())


def _cheap_modules(trace: Trace) -> dict[int, str]:
    """Megatron's recipes for experts recompute moe_act, layernorm and mla_up_proj, and not fused attention."""
    forward = [row for row in trace.primitives if row.phase == "forward"]
    if not any(row.name == "fused::unpermute" for row in forward) or any(
        row.name == "aten::bmm" for row in forward
    ):
        return {}
    regions, cheap = dict[int, str](), False
    for row in forward:
        cheap = bool(_CHEAP.search(f"{row.layer} {row.name}")) or (cheap and row.kind == "view")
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
                regions |= dict.fromkeys(
                    (p.id for p in forward[start : row + 1]), primitive.layer or primitive.name
                )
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
