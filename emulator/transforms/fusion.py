"""Element-wise operators fused into the kernel that makes their input, as oneDNN's post-ops are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from msgspec.structs import replace

from emulator.trace.paths import lineage
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.editor import need_layers, need_tensors

_PRODUCERS = frozenset({"convolution", "matmul", "normalization", "softmax", "pooling", "elementwise"})


@lru_cache(maxsize=64)
def with_fusion(trace: Trace, choices: frozenset[tuple[str, bool]]) -> tuple[Trace, dict[int, list[str]]]:
    """Fuses two operators if the layer of either says yes and neither says no.

    Also returns, by the id of each fused kernel, the layers of its operators in order.
    """
    if not any(wanted for _, wanted in choices):
        return trace, {}
    need_tensors(trace)
    need_layers(trace, dict(choices))
    groups = _groups(trace, dict(choices))
    if len(groups) == len(trace.primitives):
        return trace, {}
    users: dict[int, set[int]] = defaultdict(set)
    for group in groups:
        for tensor in (tensor for member in group if member.kind != "view" for tensor in member.reads):
            users[tensor].add(group[0].id)
    kernel = {member.id: group[0].id for group in groups for member in group}
    # A result that only its own kernel reads never reaches memory.
    unwritten = {
        tensor
        for group in groups
        for member in group[:-1]
        for tensor in member.writes
        if users[tensor] == {group[0].id} and trace.tensors[tensor].role == "activation"
    }
    primitives = tuple(_merged(group, unwritten, kernel) for group in groups)
    layers = {group[0].id: [member.layer for member in group] for group in groups if len(group) > 1}
    return replace(trace, primitives=primitives), layers


def _groups(trace: Trace, choices: Mapping[str, bool]) -> list[list[Primitive]]:
    """An operator moves up to the last kernel that wrote one of its inputs, unless that would overwrite data."""
    said = {
        layer: next((choices[ancestor] for ancestor in lineage(layer) if ancestor in choices), None)
        for layer in {primitive.layer for primitive in trace.primitives}
    }
    groups: list[list[Primitive]] = []
    written: dict[int, int] = {}
    touched: dict[int, int] = {}
    for primitive in trace.primitives:
        index = max((written.get(tensor, -1) for tensor in primitive.reads), default=-1)
        answers = {said[primitive.layer], said[groups[index][0].layer]} if index >= 0 else set()
        free = all(touched.get(tensor, -1) <= index for tensor in primitive.writes)
        if free and answers - {None} == {True} and _fits(trace, groups[index][0], primitive):
            groups[index].append(primitive)
        else:
            index = len(groups)
            groups.append([primitive])
        written |= dict.fromkeys(primitive.writes, index)
        if primitive.kind != "view":
            for tensor in primitive.reads + primitive.writes:
                touched[tensor] = max(index, touched.get(tensor, 0))
    return groups


def _fits(trace: Trace, producer: Primitive, follower: Primitive) -> bool:
    """The follower must visit the producer's result element by element."""
    return (
        follower.kind == "elementwise"
        and producer.kind in _PRODUCERS
        and (follower.phase, follower.stream) == (producer.phase, producer.stream)
        and follower.phase in ("forward", "backward")
        and not follower.waits
        and all(row.elements is None and row.writes for row in (producer, follower))
        and trace.tensors[follower.writes[0]].elements == trace.tensors[producer.writes[0]].elements
    )


def _merged(group: list[Primitive], unwritten: set[int], kernel: Mapping[int, int]) -> Primitive:
    first = group[0]
    reads, writes = list(first.reads), list(first.writes)
    for member in group[1:]:
        reads += [tensor for tensor in member.reads if tensor not in reads + writes]
        writes += [tensor for tensor in member.writes if tensor not in writes]
    # The costs take a kernel's shape from its first result, so that is not one of a norm's statistics.
    writes.sort(key=lambda tensor: tensor in first.writes[1:])
    return replace(
        first,
        name=" + ".join(member.name for member in group),
        reads=tuple(tensor for tensor in reads if tensor not in unwritten),
        writes=tuple(tensor for tensor in writes if tensor not in unwritten),
        partner=None if first.partner is None else kernel.get(first.partner, first.partner),
        waits=tuple(kernel.get(wait, wait) for wait in first.waits),
    )
