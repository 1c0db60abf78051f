"""Finds a trace's layers by name or glob. What is said of one holds for everything inside it."""

from __future__ import annotations

import re
from fnmatch import translate
from functools import lru_cache

from emulator.common.errors import InputError, unknown_name
from emulator.trace.paths import lineage, outermost
from emulator.trace.schema import Trace

MAX_GLOB_LENGTH = 500


@lru_cache(maxsize=64)
def layer_names(trace: Trace) -> dict[str, None]:
    """In registration order, without the root. A profile that lists no modules may still name layers."""
    paths = dict.fromkeys([module.path for module in trace.modules] + [row.layer for row in trace.primitives])
    return {layer: None for path in paths for layer in reversed(lineage(path)) if layer}


@lru_cache(maxsize=64)
def leaf_layers(trace: Trace) -> frozenset[str]:
    names = layer_names(trace)
    return frozenset(names) - {layer.rpartition(".")[0] for layer in names}


def matching_layers(trace: Trace, glob: str, root: bool = False) -> list[str]:
    """The outermost layers that match. With `root`, `*` is the whole model rather than each of its parts."""
    names = layer_names(trace)
    if glob in names:
        return [glob]
    if root and glob == "*":
        return [""]
    if len(glob) > MAX_GLOB_LENGTH:
        raise InputError(f"a layer's name or glob is limited to {MAX_GLOB_LENGTH} characters. Shorten it.")
    for flags in (0, re.IGNORECASE):
        try:
            match = re.compile(translate(glob.strip()), flags).match
        except re.error:
            break
        if found := dict.fromkeys(filter(match, names)):
            return [layer for layer in found if outermost(layer, found) == layer]
    if not names:
        raise InputError(
            f"{glob[:80]!r} matches no layer, as the trace names none. Make it with `trace record`, "
            "or profile with with_stack=True."
        )
    raise InputError(f"{trace.name} has no such layer: {unknown_name('layer', glob, names).message}")
