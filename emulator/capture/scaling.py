"""Finds how each tensor and primitive grows, by comparing traces of one model at two sizes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from difflib import SequenceMatcher

from msgspec.structs import replace

from emulator.trace.schema import FIXED, WEIGHT_ROLES, Primitive, Scale, Trace

_SNAP = 0.03
"""An exponent this near a multiple of a half is that multiple: the rest is padding, or a small bias."""

Exponents = tuple[list[float], list[float]]
"""One per tensor, and one per primitive."""


def align(trace: Trace, other: Trace) -> dict[int, int]:
    """Positions of the same primitives in two traces. A few have no match, as when windows stop shifting."""
    layers: dict[tuple[str, str], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, source in enumerate((trace, other)):
        for place, row in enumerate(source.primitives):
            layers[row.phase, row.layer][side].append(place)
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

    found = {i: 0.0 for i, tensor in enumerate(trace.tensors) if tensor.role in WEIGHT_ROLES}
    for role in ("input", "label"):
        sides = ([i for i, own in enumerate(side.tensors) if own.role == role] for side in (trace, other))
        for i, j in zip(*sides, strict=False):
            found[i] = exponent(trace.tensors[i].elements, other.tensors[j].elements)
    pairs, primitives, calls = align(trace, other), [], (_calls(trace), _calls(other))
    for place, row in enumerate(trace.primitives):
        ours, theirs = (side.get(_signature(trace, row), []) for side in calls)
        if theirs and len(ours) != len(theirs):  # a loop over chunks runs more often, instead of growing
            primitives.append(exponent(sum(ours), sum(theirs)))
        elif place in pairs:
            twin = other.primitives[pairs[place]]
            for i, j in zip(row.writes, twin.writes, strict=False):
                found.setdefault(i, exponent(trace.tensors[i].elements, other.tensors[j].elements))
            primitives.append(exponent(_amount(trace, row), _amount(other, twin)))
        else:
            primitives.append(max((found.get(i, 0.0) for i in row.reads), default=0.0))
        for i in row.writes:
            found.setdefault(i, primitives[-1])
    return [found.get(i, 0.0) for i in range(len(trace.tensors))], primitives


def _signature(trace: Trace, row: Primitive) -> Hashable:
    """What the calls of one line in a loop have in common."""
    return row.phase, row.layer, row.name, *(trace.tensors[i].shape[1:] for i in row.writes[:1])


def _calls(trace: Trace) -> dict[Hashable, list[int]]:
    """By signature, the size of each call's result."""
    sizes = defaultdict(list)
    for row in trace.primitives:
        if row.writes and len(trace.tensors[row.writes[0]].shape) > 1:
            sizes[_signature(trace, row)].append(trace.tensors[row.writes[0]].elements)
    return sizes


def follow(trace: Trace, batch: Exponents, everything: bool) -> Exponents:
    """Input exponents for a model of one input size: all that grows with the batch, or the input alone."""
    if everything:
        labels = [tensor.role == "label" and len(tensor.shape) < 2 for tensor in trace.tensors]
        return [0.0 if label else own for own, label in zip(batch[0], labels, strict=True)], batch[1]
    tensors = [float(tensor.role == "input") for tensor in trace.tensors]
    return tensors, [max((tensors[i] for i in row.reads), default=0.0) for row in trace.primitives]


def with_scales(trace: Trace, batch: Exponents, size: Exponents) -> Trace:
    tensors = zip(trace.tensors, batch[0], size[0], strict=True)
    primitives = zip(trace.primitives, batch[1], size[1], strict=True)
    return replace(
        trace,
        tensors=tuple(replace(tensor, scale=(b, i)) for tensor, b, i in tensors),
        primitives=tuple(replace(row, scale=(b, i)) for row, b, i in primitives),
    )


def with_inferred_scales(trace: Trace) -> Trace:
    """Scales for a trace seen at one size: what comes from the batch grows with it, until it is summed."""
    tensors, batch = trace.tensors, trace.batch
    by_id = {row.id: row for row in trace.primitives}
    scales: dict[int, Scale] = {i: FIXED for i, tensor in enumerate(tensors) if tensor.role in WEIGHT_ROLES}
    latest: dict[int, Scale] = {}

    def by_shape(index: int) -> Scale:
        tensor = tensors[index]
        is_vector = len(tensor.shape) == 1 and tensor.elements != batch
        if not tensor.shape or tensor.elements % batch or is_vector:
            return FIXED
        per_sample = tensor.elements // batch
        one_row = per_sample == 1 or (tensor.shape[0] == batch and per_sample == max(tensor.shape[1:]))
        holds_tokens = tensor.dtype == "int64" and per_sample > 1
        return 1.0, float(not one_row or tensor.role == "input" or holds_tokens)

    def written(primitive: Primitive, index: int) -> Scale:
        # A gradient is as large as what it is the gradient of; most results are as large as an operand.
        partner = () if primitive.partner is None else by_id[primitive.partner].reads
        alike = [i for i in partner + primitive.reads if tensors[i].elements == tensors[index].elements]
        same_shape = [i for i in alike if i in partner and tensors[i].shape == tensors[index].shape]
        product = primitive.kind in ("matmul", "convolution") and not partner
        if alike and not product:
            return max(scales.get(i, FIXED) for i in same_shape or alike)
        if not primitive.reads:  # a dropout mask, say, which is as large as a tensor made just before it
            return latest.get(tensors[index].elements, FIXED)
        read = max((scales.get(i, FIXED) for i in primitive.reads), default=FIXED)
        shape = tensors[index].shape
        if primitive.name in ("aten::bmm", "aten::baddbmm") and read == (1, 1) and shape[-2:-1] == shape[-1:]:
            return 1.0, 2.0  # attention scores
        if read[0] and primitive.phase != "backward" and len(shape) > 1 and tensors[index].elements % batch:
            return read  # one image of a list, the regions found in them, or the tokens of one expert
        return by_shape(index) if read[0] else FIXED

    for index, tensor in enumerate(tensors):
        if tensor.role in ("input", "label"):
            scales[index] = by_shape(index)
    # A batch that is a list of images: more of them count as larger ones.
    images = [i for i, tensor in enumerate(tensors) if tensor.role == "input" and len(tensor.shape) == 3]
    if len(images) == batch:
        scales |= dict.fromkeys(images, (1.0, 1.0))
    for primitive in trace.primitives:
        is_backward = primitive.phase == "backward"
        for index in primitive.writes:
            if index not in scales:
                scales[index] = by_shape(index) if primitive.phase == "load" else written(primitive, index)
                latest[tensors[index].elements] = scales[index]
            elif scales[index] == FIXED and tensors[index].role == "activation" and not is_backward:
                # An empty tensor is filled from the batch, as when samples are padded into one.
                read = max((scales.get(i, FIXED) for i in primitive.reads), default=FIXED)
                scales[index] = read if read[0] and len(tensors[index].shape) > 1 else FIXED

    def of(primitive: Primitive) -> Scale:
        touched = (scales.get(i, FIXED) for i in primitive.reads + primitive.writes)
        return (1.0, 2.0) if primitive.kind == "attention" else max(touched, default=FIXED)

    return replace(
        trace,
        tensors=tuple(replace(tensor, scale=scales.get(i, FIXED)) for i, tensor in enumerate(tensors)),
        primitives=tuple(replace(row, scale=of(row)) for row in trace.primitives),
    )


def _amount(trace: Trace, primitive: Primitive) -> float:
    touched = primitive.reads + primitive.writes
    return primitive.flops or primitive.elements or sum(trace.tensors[i].elements for i in touched)
