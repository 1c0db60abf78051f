"""What each framework calls the parts of a decoder, in the order in which it registers them."""

from __future__ import annotations

from functools import lru_cache

from emulator.frameworks.record import Layers

# Each entry is part=name, and names a child of the module around it. A part with an empty name is no module, and
# one that is not listed is its own name. Where `qkv` or `gate_up` has a name, those projections are one matrix.
# Only Megatron has a module for core attention; the others get its name too, for selective recomputation.
_COMMON = (
    "body= embedding= qkv= gate_up= act= rotary= embed_drop= attention_drop= mlp_drop= core=core_attention"
)


@lru_cache(maxsize=64)
def names_of(layers: Layers, fused: bool, own: str) -> dict[str, tuple[str, int]]:
    """By part, its name and its place. `own` holds an architecture's entries for transformers, which come last."""
    entries = f"{_COMMON} {layers.names} {layers.fused_names * fused} {own * layers.hub_code}".split()
    return {part: (name, place) for place, (part, name) in enumerate(entry.split("=") for entry in entries)}
