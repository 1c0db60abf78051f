"""Finds how each tensor and primitive grows, by comparing traces of one model at two sizes."""

from __future__ import annotations

import math
from collections import defaultdict
from difflib import SequenceMatcher

from msgspec.structs import replace

from emulator.workload.trace import Primitive, Trace

_SNAP = 0.03
"""An exponent this near a multiple of a half is that multiple: the rest is padding, or a small bias."""
_CONSTANT = ("parameter", "gradient", "buffer")

Exponents = tuple[list[float], list[float]]
"""One per tensor, and one per primitive."""


def align(trace: Trace, other: Trace) -> dict[int, int]:
    """Positions of the same primitives in two traces. A few may have no match, as when a window stops shifting."""
    layers: dict[tuple[str, str], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, source in enumerate((trace, other)):
        for place, each in enumerate(source.primitives):
            layers[each.phase, each.layer][side].append(place)
    pairs: dict[int, int] = {}
    for ours, theirs in layers.values():
        names = [trace.primitives[i].name for i in ours], [other.primitives[i].name for i in theirs]
        blocks = [(0, 0, len(ours))] if names[0] == names[1] else _matches(*names)
        for start, other_start, size in blocks:
            pairs.update(zip(ours[start : start + size], theirs[other_start:], strict=False))
    return pairs


def _matches(ours: list[str], theirs: list[str]) -> list[tuple[int, int, int]]:
    return list(SequenceMatcher(None, ours, theirs, autojunk=len(ours) > 2000).get_matching_blocks())


def fit(trace: Trace, other: Trace, ratio: float) -> Exponents:
    """The exponents that turn `trace` into `other`, whose batch or input is `ratio` times as large."""

    def exponent(ours: float, theirs: float) -> float:
        value = math.log(theirs / ours) / math.log(ratio) if ours and theirs else 0.0
        simple = round(2 * value) / 2
        return max(-4.0, min(4.0, simple if abs(value - simple) < _SNAP else round(value, 2)))

    found: dict[int, float] = {}
    for role in ("input", "label"):
        sides = ([i for i, t in enumerate(each.tensors) if t.role == role] for each in (trace, other))
        for i, j in zip(*sides, strict=False):
            found[i] = exponent(trace.tensors[i].elements, other.tensors[j].elements)
    found.update({i: 0.0 for i, each in enumerate(trace.tensors) if each.role in _CONSTANT})
    pairs, primitives = align(trace, other), []
    for place, each in enumerate(trace.primitives):
        if place in pairs:
            twin = other.primitives[pairs[place]]
            for i, j in zip(each.writes, twin.writes, strict=False):
                found.setdefault(i, exponent(trace.tensors[i].elements, other.tensors[j].elements))
            primitives.append(exponent(_amount(trace, each), _amount(other, twin)))
        else:
            primitives.append(max((found.get(i, 0.0) for i in each.reads), default=0.0))
        for i in each.writes:
            found.setdefault(i, primitives[-1])
    return [found.get(i, 0.0) for i in range(len(trace.tensors))], primitives


def follow(trace: Trace, batch: Exponents, everything: bool) -> Exponents:
    """Input exponents for a model seen at one input size: all that grows with the batch, or the input alone."""
    if everything:
        labels = [each.role == "label" and len(each.shape) < 2 for each in trace.tensors]
        return [0.0 if label else each for each, label in zip(batch[0], labels, strict=True)], batch[1]
    tensors = [float(each.role == "input") for each in trace.tensors]
    return tensors, [max((tensors[i] for i in each.reads), default=0.0) for each in trace.primitives]


def with_scales(trace: Trace, batch: Exponents, size: Exponents) -> Trace:
    tensors = zip(trace.tensors, batch[0], size[0], strict=True)
    primitives = zip(trace.primitives, batch[1], size[1], strict=True)
    return replace(
        trace,
        tensors=tuple(replace(each, scale=(b, i)) for each, b, i in tensors),
        primitives=tuple(replace(each, scale=(b, i)) for each, b, i in primitives),
    )


def _amount(trace: Trace, primitive: Primitive) -> float:
    touched = primitive.reads + primitive.writes
    return primitive.flops or primitive.elements or sum(trace.tensors[i].elements for i in touched)
