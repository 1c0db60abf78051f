"""Blocks that stand for several like ones (`Module.repeats`), and how they are written out.

A compact trace is the whole and valid step of a shallower model, which has each listed block once. Every
module with `repeats` above 1 must meet this contract:

- Its path ends in a number, such as `layers.3` or `encoder_layer_3`, and its copies take the numbers that
  follow. Later siblings move up if they are in the way.
- It runs once in forward and at most once in backward. All rows from its first to its last in a pass are
  repeated, so a recomputed forward lies among its rows of backward.
- Its parameters, buffers and submodules are those whose names lie under its path.
- It hands on what it was handed: a *stream* is a tensor that it reads and one of the same size that it makes
  for the rows after it. Gradients stream the other way. Whatever else it reads, such as a mask or an encoder's
  output, is shared by all copies, and the gradients that they give it are summed.
- Every copy does what it does. A block that differs must be listed alone, such as one that also computes a
  position bias, one whose stream enters in another type than it leaves in, or the first trained one, which
  computes no gradient for its input. `regrouped` splits one off.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count, groupby, pairwise
from typing import TypeVar

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.trace.paths import outermost
from emulator.trace.schema import WEIGHT_ROLES, Module, Parameter, Primitive, Tensor, Trace, repeats_of

T = TypeVar("T")
_NUMBERED = r"(.*?)(\d+)"


@lru_cache(maxsize=256)
def unrolled(trace: Trace) -> Trace:
    """The same step with every block listed. A trace without repeats is returned as it is."""
    return regrouped(trace, {path: (1,) * repeats for path, repeats in repeats_of(trace).items()})


def with_repeats(trace: Trace, repeats: Mapping[str, int]) -> Trace:
    """Each of these blocks stands for so many. One that stands for none is left out."""
    return regrouped(trace, {path: (times,) if times else () for path, times in repeats.items()})


def regrouped(trace: Trace, groups: Mapping[str, Sequence[int]]) -> Trace:
    """Each of these blocks is listed once for each of its counts: (1, 31) splits the first of 32 off."""
    for module in reversed(trace.modules):  # inner and later blocks go first, so that no pending path moves
        if module.path in groups:
            trace = _regrouped(trace, module.path, groups[module.path])
    return trace


def _regrouped(trace: Trace, block: str, counts: Sequence[int]) -> Trace:
    paths, moved = _numbering(trace, block, counts)
    spans = spans_of(trace, {block})[block]
    wiring = _Wiring(trace, block, spans, len(counts))

    def listed(
        items: Iterable[T], name: Callable[[T], str], copy: Callable[[T, str, int], T]
    ) -> tuple[T, ...]:
        made: list[T] = []
        for own, run in groupby(items, lambda item: _under(name(item), block)):
            members = [(item, name(item)) for item in run]
            if own:
                made += [
                    copy(item, path + old[len(block) :], index)
                    for index, path in enumerate(paths)
                    for item, old in members
                ]
            else:
                made += [item if moved(old) == old else copy(item, moved(old), -1) for item, old in members]
        return tuple(made)

    def module(old: Module, path: str, index: int) -> Module:
        return replace(old, path=path, repeats=counts[index] if old.path == block else old.repeats)

    def weight(old: Parameter, name: str, index: int) -> Parameter:
        ids = wiring.copies[index] if index >= 0 else {}
        gradient = None if old.gradient is None else ids.get(old.gradient, old.gradient)
        return replace(old, name=name, tensor=ids.get(old.tensor, old.tensor), gradient=gradient)

    return replace(
        trace,
        modules=listed(trace.modules, lambda item: item.path, module),
        parameters=listed(trace.parameters, lambda item: item.name, weight),
        buffers=listed(trace.buffers, lambda item: item.name, weight),
        tensors=tuple(wiring.tensors),
        primitives=tuple(_primitives(trace, block, spans, wiring, paths, moved)),
    )


def _under(path: str, block: str) -> bool:
    return path == block or path.startswith(f"{block}.")


def _numbering(trace: Trace, block: str, counts: Sequence[int]) -> tuple[list[str], Callable[[str], str]]:
    """The path of each copy, and what becomes of any path outside the block."""
    if not (numbered := re.fullmatch(_NUMBERED, block)):
        raise InputError(f"{trace.name} repeats {block!r}, whose name ends in no number. Capture it again.")
    stem, first = numbered[1], int(numbered[2])
    paths = [f"{stem}{first + sum(counts[:index])}" for index in range(len(counts))]
    free, renamed = first + sum(counts), {}
    for module in trace.modules:
        sibling = re.fullmatch(_NUMBERED, module.path)
        if sibling and sibling[1] == stem and int(sibling[2]) > first:
            if int(sibling[2]) < free:
                renamed[module.path] = f"{stem}{free}"
            free = max(free, int(sibling[2])) + module.repeats

    def moved(path: str) -> str:
        head = ".".join(path.split(".")[: block.count(".") + 1]) if renamed else ""
        return renamed[head] + path[len(head) :] if head in renamed else path

    return paths, moved


def spans_of(trace: Trace, blocks: Collection[str]) -> dict[str, list[range]]:
    """Each block's rows in forward, and those in backward if it has any."""
    owners = {layer: outermost(layer, blocks) for layer in {row.layer for row in trace.primitives}}
    rows: dict[str, dict[bool, list[int]]] = {block: {} for block in blocks}
    for row, primitive in enumerate(trace.primitives):
        if (block := owners[primitive.layer]) and primitive.phase != "optimizer":
            rows[block].setdefault(primitive.phase == "backward", []).append(row)
    return {block: [range(run[0], run[-1] + 1) for run in own.values()] for block, own in rows.items()}


class _Wiring:
    """Which tensor stands for each of the block's in each copy."""

    def __init__(self, trace: Trace, block: str, spans: list[range], copies: int) -> None:
        self.tensors = list(trace.tensors)
        self.copies: list[dict[int, int]] = [{} for _ in range(copies)]
        self.outside: dict[int, tuple[int, ...]] = {}
        """What the other rows touch in place of a tensor of the block."""
        self.summed: list[int] = []
        """The gradients of shared tensors."""
        rows = reversed(list(enumerate(trace.primitives)))
        first_touch = {tensor: place for place, row in rows for tensor in row.reads + row.writes}
        weights = [weight for weight in trace.parameters + trace.buffers if _under(weight.name, block)]
        own = {i for weight in weights for i in (weight.tensor, weight.gradient) if i is not None}
        for span in spans:
            backward = trace.primitives[span.start].phase == "backward"
            made, streams, others = _flow(trace, span, first_touch)
            own |= made - streams.keys()
            self.summed += others if backward else []
            order = self.copies[::-1] if backward else self.copies
            for leaving, entering in streams.items():
                for before, after in pairwise(order):
                    between = replace(trace.tensors[leaving], role="activation")
                    before[leaving] = after[entering] = self._new(between)
                if not copies:
                    self.outside[leaving] = (entering,)
        for tensor in sorted(own):
            # The last copy keeps the ids, since it is the first to run in backward.
            for ids in self.copies[:-1]:
                ids[tensor] = self._new(trace.tensors[tensor])
            if tensor not in self.summed:
                self.outside[tensor] = tuple(ids.get(tensor, tensor) for ids in self.copies)
            if not copies:
                self.tensors[tensor] = Tensor((0,))

    def _new(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def _flow(
    trace: Trace, span: range, first_touch: Mapping[int, int]
) -> tuple[set[int], dict[int, int], list[int]]:
    """For one pass: what the block makes, what enters for each stream that leaves, and what else leaves."""
    rows, tensors = trace.primitives, trace.tensors
    backward = rows[span.start].phase == "backward"

    def flows(tensor: int) -> bool:
        in_backward = rows[first_touch[tensor]].phase == "backward"
        return tensors[tensor].role not in WEIGHT_ROLES and in_backward == backward

    written = dict.fromkeys(tensor for row in reversed(span) for tensor in rows[row].writes)
    made = [
        tensor
        for tensor in written
        if first_touch[tensor] in span and tensor in rows[first_touch[tensor]].writes and flows(tensor)
        if tensors[tensor].role not in ("input", "label")
    ]
    read = dict.fromkeys(tensor for row in span for tensor in rows[row].reads)
    following = (row for row in rows[span.stop :] if (row.phase == "backward") == backward)
    later = {tensor for row in following for tensor in row.reads}
    # Of two that fit, the stream is the one that nothing else needs afterwards, or else the first to be read.
    given = (tensor for tensor in read if tensor not in made and flows(tensor))
    entering = sorted(given, key=later.__contains__)
    leaving = [tensor for tensor in made if tensor in later]
    streams: dict[int, int] = {}
    # At the end of a pipeline stage nothing reads the stream, which is then the last result that fits.
    for tensor in leaving + sorted(made, key=lambda result: tensors[result].role != "output"):
        size = tensors[tensor].elements, tensors[tensor].scale
        fitting = [other for other in entering if (tensors[other].elements, tensors[other].scale) == size]
        if fitting and (tensor in later or not streams) and tensor not in streams:
            streams[tensor] = fitting[0]
            entering.remove(fitting[0])
    return set(made), streams, [tensor for tensor in leaving if tensor not in streams]


def _primitives(
    trace: Trace,
    block: str,
    spans: list[range],
    wiring: _Wiring,
    paths: list[str],
    moved: Callable[[str], str],
) -> list[Primitive]:
    rows = trace.primitives
    fresh = count(max(primitive.id for primitive in rows) + 1)
    numbers = [{rows[row].id: next(fresh) for span in spans for row in span} for _ in paths[1:]]
    numbers.insert(0, {})

    def outer(touched: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new for old in touched for new in wiring.outside.get(old, (old,)))

    def outside(start: int, stop: int) -> Iterable[Primitive]:
        for row in rows[start:stop]:
            if not wiring.outside.keys().isdisjoint(row.reads + row.writes):
                row = replace(row, reads=outer(row.reads), writes=outer(row.writes))
            yield row if (layer := moved(row.layer)) == row.layer else replace(row, layer=layer)

    def inside(span: range, index: int) -> Iterable[Primitive]:
        ids, number, own = wiring.copies[index], numbers[index], rows[span.start : span.stop]
        layers = {
            layer: paths[index] + layer[len(block) :] if _under(layer, block) else moved(layer)
            for layer in {primitive.layer for primitive in own}
        }
        last_writes = {tensor: primitive for primitive in own for tensor in primitive.writes}
        sums = {last_writes[i].id: i for i in wiring.summed if i in ids and i in last_writes}
        for primitive in own:
            partner = primitive.partner
            copy = replace(
                primitive,
                id=number.get(primitive.id, primitive.id),
                layer=layers[primitive.layer],
                reads=tuple(map(ids.get, primitive.reads, primitive.reads)),
                writes=tuple(map(ids.get, primitive.writes, primitive.writes)),
                partner=None if partner is None else number.get(partner, partner),
                waits=tuple(map(number.get, primitive.waits, primitive.waits)),
            )
            yield copy
            if (total := sums.get(primitive.id)) is not None:
                yield Primitive(
                    *(next(fresh), "aten::add_", "elementwise", "backward", copy.layer),
                    reads=(total, ids[total]),
                    writes=(total,),
                    partner=copy.partner,
                    scale=trace.tensors[total].scale,
                )

    listed: list[Primitive] = []
    done = 0
    for span in spans:
        listed += outside(done, span.start)
        order = range(len(paths))
        for index in reversed(order) if rows[span.start].phase == "backward" else order:
            listed += inside(span, index)
        done = span.stop
    return [*listed, *outside(done, len(rows))]
