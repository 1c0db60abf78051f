"""Puts collectives on the borders of a stretch of the forward pass, and their counterparts into backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from emulator.costs.routines import launches_of
from emulator.parallel.split import Split
from emulator.trace.schema import FLOATS, Collective, Kind, Primitive, Trace
from emulator.transforms.splice import Splicer

Axis = Literal["tensor", "context", "expert"]
Span = Sequence[Primitive]
"""Rows of the forward pass that take one activation and give one."""
_OPERATORS: dict[str, tuple[str, Kind]] = {
    "allreduce": ("c10d::allreduce_", "collective"),
    "allgather": ("c10d::_allgather_base_", "collective"),
    "reduce-scatter": ("c10d::_reduce_scatter_base_", "collective"),
    "all-to-all": ("c10d::alltoall_base_", "collective"),
    "send": ("c10d::send", "collective"),
    "slice": ("aten::clone", "copy"),
    "join": ("aten::cat", "copy"),
    "mask": ("aten::masked_fill", "elementwise"),
    "regroup": ("fused::sort_chunks", "embedding"),
    "nothing": ("aten::view", "view"),
}
_SUMS = ("aten::add", "aten::add_")


class Share(NamedTuple):
    """How much of a tensor one rank holds, by the names of its dimensions."""

    tokens: float = 1.0
    """The share of them."""
    parts: int = 1
    """Its features, heads or vocabulary are divided into so many."""


class Crossing(NamedTuple):
    """What happens to an activation on a border, and to its gradient: a key of `_OPERATORS` each way."""

    forward: str
    backward: str
    gives: Share | None = None
    """What a rank then holds, if that changes."""
    axis: Axis = "tensor"
    beside: tuple[int, int] = (0, 0)
    """As `Collective.beside`, for forward and for backward."""
    calls: int = 1
    """An autograd Function costs the host about a module's call each way."""


def replication(split: Split) -> Crossing:
    """From the residual stream to what every tensor rank multiplies."""
    if split.divides_stream:
        return Crossing("allgather", "reduce-scatter", Share())
    return Crossing("nothing", "allreduce")


def reduction(split: Split, overlaps: bool = False) -> Crossing:
    """From each tensor rank's partial sum back to the residual stream."""
    if split.divides_stream:
        return Crossing("reduce-scatter", "allgather", Share(1 / split.tensor), beside=(-overlaps, +overlaps))
    return Crossing("allreduce", "nothing")


def message(op: str, split: Split, axis: Axis, size: int = 0, beside: int = 0) -> dict[str, Any]:
    """The fields of a primitive that sends `size` bytes."""
    sent = Collective(op, size, getattr(split, axis), axis=axis, beside=beside)
    return {"name": _OPERATORS[op][0], "kind": "collective", "collective": sent}


class Borders(Splicer):
    """Tensors keep their whole sizes here, and collectives have none. `shares.py` then works those out."""

    def __init__(self, trace: Trace, split: Split) -> None:
        super().__init__(trace)
        self.split = split
        self.gives: dict[int, Share] = {}
        """By primitive: the share of its results, where that does not follow from its operands'."""
        self.slices: set[int] = set()
        """The primitives that read only this rank's share of their operand."""
        self.places = {row.id: place for place, row in enumerate(trace.primitives)}
        self._makers = {tensor: row for row in reversed(trace.primitives) for tensor in row.writes}
        self._derivatives: dict[int | None, list[Primitive]] = defaultdict(list)
        for row in trace.primitives:
            self._derivatives[row.partner].append(row)

    def backward_of(self, span: Span) -> list[Primitive]:
        rows = (derivative for row in span for derivative in self._derivatives.get(row.id, ()))
        return sorted(rows, key=lambda row: self.places[row.id])

    def input_of(self, span: Span) -> int:
        operands = (tensor for row in span for tensor in row.reads)
        return next(i for i in operands if self.tensors[i].scale[0] and self.tensors[i].dtype in FLOATS)

    def operate(
        self, op: str, source: int, result: int, axis: Axis = "tensor", beside: int = 0, **fields: Any
    ) -> int:
        """Adds one of `_OPERATORS` at the chosen place, and returns its id."""
        name, kind = _OPERATORS[op]
        fields |= message(op, self.split, axis, 0, beside) if kind == "collective" else {}
        fields |= {"name": name, "kind": kind, "scale": self.tensors[source].scale}
        writes = () if kind == "view" else (result,)
        self.add(self.beside, reads=(source,), writes=writes, launches=launches_of(name), **fields)
        if op == "slice":
            self.slices.add(self.primitives[-1].id)
        return self.primitives[-1].id

    def enter(self, span: Span, *crossings: Crossing) -> None:
        """The span's input goes through `crossings` first, and its gradient comes back through them."""
        given, backward = self.input_of(span), self.backward_of(span)
        self.before(span[0])
        partners = self._forward(crossings, given, [*span, *backward], inward=True)
        size = self.size(given)
        makers = [row for row in backward if row.writes and self.size(row.writes[0]) == size]
        if not makers:  # nothing before the span is trained
            return
        # Autograd adds the span's gradients to one that the input has from elsewhere. That sum has to wait.
        result, inside = makers[-1].writes[0], {row.id for row in backward}
        sums = ((row, self._foreign(row, inside)) for row in makers if row.name in _SUMS)
        joining, outer = next((pair for pair in sums if pair[1] is not None), (None, None))
        own = next(tensor for tensor in joining.reads if tensor != outer) if joining else result
        makers = [row for row in makers if row is not joining]
        self.after(makers[-1] if crossings[0].beside[1] else self._with_accumulation(backward[-1]))
        inner = self._backward(crossings, partners, own, backward, inward=False)
        if joining and outer is not None:
            self.drop(joining)
            for row in backward:  # the span's other gradients are summed into its first
                self.swap(row, {joining.writes[0]: inner, result: inner})
            self.put(
                joining.name,
                joining.kind,
                (outer, own),
                result,
                partner=partners[0].id,
                layer=partners[0].layer,
            )

    def _with_accumulation(self, row: Primitive) -> Primitive:
        """The last row of a node in backward, after which its weights' gradients are ready."""
        following = self.trace.primitives[self.places[row.id] + 1 :]
        return [row, *takewhile(lambda later: later.kind == "accumulate", following)][-1]

    def leave(self, span: Span, *crossings: Crossing) -> None:
        """The span's result goes through `crossings` afterwards, and its gradient comes back through them."""
        last, backward = next(row for row in reversed(span) if row.writes), self.backward_of(span)
        self.after(span[-1])
        partners = self._forward(crossings, last.writes[0], span, inward=False)
        inside = {row.id for row in backward}
        arriving = (tensor for row in backward if (tensor := self._foreign(row, inside)) is not None)
        if (gradient := next(arriving, None)) is not None:
            self.before(backward[0])
            self._backward(crossings, partners, gradient, backward, inward=True)

    def _foreign(self, row: Primitive, inside: set[int]) -> int | None:
        """The gradient that `row` takes from a primitive outside."""
        makers = ((tensor, self._makers.get(tensor)) for tensor in row.reads)
        return next((i for i, by in makers if by and by.phase == "backward" and by.id not in inside), None)

    def _forward(
        self, crossings: Sequence[Crossing], outer: int, rows: Span, inward: bool
    ) -> list[Primitive]:
        """Returns the primitive of each crossing. One that does nothing in forward is stood in for by the span's."""
        made = []
        steps = self._steps([crossing.forward for crossing in crossings], outer, rows, inward)
        for crossing, step in zip(crossings, steps, strict=True):
            if crossing.forward:
                added = self.operate(*step, crossing.axis, crossing.beside[0], module_calls=crossing.calls)
                self.gives |= {added: crossing.gives} if crossing.gives else {}
            reader = (row for row in rows if outer in row.reads)
            made.append(self.primitives[-1] if crossing.forward else next(reader))
        return made

    def _backward(
        self, crossings: Sequence[Crossing], partners: Span, outer: int, rows: Span, inward: bool
    ) -> int:
        """Returns the gradient as the span's rows see it."""
        steps = self._steps([crossing.backward for crossing in reversed(crossings)], outer, rows, inward)
        for crossing, partner, step in zip(crossings[::-1], partners[::-1], steps, strict=True):
            own: dict[str, Any] = {
                "partner": partner.id,
                "layer": partner.layer,
                "module_calls": crossing.calls,
            }
            self.operate(*step, crossing.axis, crossing.beside[1], **own)
        return steps[-1][2] if inward else steps[0][1]

    def _steps(self, ops: list[str], outer: int, rows: Span, inward: bool) -> list[tuple[str, int, int]]:
        """Each operator with its source and result. They lead between `outer` and the twin that `rows` now use."""
        chain = [outer]
        for op in ops if inward else reversed(ops):
            chain.append(chain[-1] if op in ("", "nothing") else self.like(outer))
        for row in rows if chain[-1] != outer else ():
            self.swap(row, {outer: chain[-1]})
        chain = chain if inward else chain[::-1]
        return list(zip(ops, chain, chain[1:], strict=False))
