"""Puts collectives on the borders of a stretch of the forward pass, and their counterparts into backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from emulator.graph.autograd import Graph, Value
from emulator.parallel.split import Split
from emulator.trace.schema import DTYPE_BYTES, FLOATS, Collective, Kind, Primitive, Trace
from emulator.transforms.splice import Graft, Splicer

Axis = Literal["tensor", "context", "expert"]
Span = Sequence[Primitive]
"""Rows of the forward pass that take one activation and give one."""
COLLECTIVES = {
    "allreduce": "c10d::allreduce_",
    "allgather": "c10d::_allgather_base_",
    "reduce-scatter": "c10d::_reduce_scatter_base_",
    "all-to-all": "c10d::alltoall_base_",
    "send": "c10d::send",
}
_LOCAL: dict[str, tuple[str, Kind]] = {
    "slice": ("aten::clone", "copy"),
    "join": ("aten::cat", "copy"),
    "mask": ("aten::masked_fill", "elementwise"),
    "regroup": ("fused::sort_chunks", "embedding"),
}


class Share(NamedTuple):
    """How much of a tensor one rank holds."""

    tokens: float = 1.0
    """The share of its tokens."""
    parts: int = 1
    """Its features, heads or vocabulary are divided into so many."""


class Crossing(NamedTuple):
    """What happens to an activation on a border, and to its gradient: a collective, a local kernel, or `nothing`."""

    forward: str
    backward: str
    gives: Share | None = None
    """What a rank then holds, if that changes."""
    axis: Axis = "tensor"
    beside: tuple[int, int] = (0, 0)
    """As `Collective.beside`, for forward and for backward."""
    python: bool = True
    """Whether it is an autograd Function of its own."""


def send(
    g: Graph, split: Split, op: str, x: Value, axis: Axis, beside: int = 0, to: Value | None = None
) -> Value:
    """A collective that autograd does not follow. Its result is like `x`, unless it goes `to` another tensor."""
    to = to or g.like(x)
    size = max(x.elements, to.elements) * DTYPE_BYTES[x.dtype]
    message = Collective(op, size, getattr(split, axis), axis=axis, beside=beside)
    return g.put(COLLECTIVES[op], "collective", (x,), to, collective=message)


class Borders(Splicer):
    """Tensors and messages keep their whole sizes here. shares.py then works out a rank's."""

    def __init__(self, trace: Trace, split: Split) -> None:
        super().__init__(trace)
        self.split = split
        self.gives: dict[int, Share] = {}
        """By primitive: the share of its results, where that does not follow from its operands'."""
        self.within: dict[int | None, int] = {}
        """By a crossing that is no autograd Function of its own: the product whose Function holds it."""
        self.places = {row.id: place for place, row in enumerate(trace.primitives)}
        self._makers = {tensor: row for row in reversed(trace.primitives) for tensor in row.writes}
        self._derivatives: dict[int | None, list[Primitive]] = defaultdict(list)
        for row in trace.primitives:
            self._derivatives[row.partner].append(row)

    def replication(self) -> Crossing:
        """From the residual stream to what every tensor rank multiplies."""
        if self.split.divides_stream:
            return Crossing("allgather", "reduce-scatter", Share())
        return Crossing("nothing", "allreduce")

    def reduction(self, overlaps: bool = False) -> Crossing:
        """From each tensor rank's partial sum back to the residual stream."""
        if self.split.divides_stream:
            beside = (-1, 1) if overlaps else (0, 0)
            return Crossing("reduce-scatter", "allgather", Share(1 / self.split.tensor), beside=beside)
        return Crossing("allreduce", "nothing")

    def backward_of(self, span: Span) -> list[Primitive]:
        rows = (derivative for row in span for derivative in self._derivatives.get(row.id, ()))
        return sorted(rows, key=lambda row: self.places[row.id])

    def input_of(self, span: Span) -> int:
        """Its first activation that comes from the batch, or else what it multiplies, such as learned queries."""
        operands = ((tensor, self.tensors[tensor]) for row in span for tensor in row.reads)
        multiplied = next(row.reads[0] for row in span if row.kind == "matmul")
        return next((tensor for tensor, own in operands if own.scale[0] and own.dtype in FLOATS), multiplied)

    def enter(self, span: Span, *crossings: Crossing) -> None:
        """The span's input goes through `crossings` first, and its gradient comes back through them."""
        g, backward = Graft(self, span[0]), self.backward_of(span)
        outer = inner = g.given(self.input_of(span))
        for crossing in crossings:
            inner = self._cross(g, inner, crossing)
        if not crossings[0].python:
            self.within[g.primitives[-1].id] = next(row.id for row in span if row.kind == "matmul")
        self.before(span[0], *g.rows())
        self.swap_all([*span, *backward], {outer.tensor: inner.tensor})
        size = self.size(outer.tensor)
        makers = [row for row in backward if row.writes and self.size(row.writes[0]) == size]
        if not makers:  # nothing before the span is trained
            return
        # Autograd adds the span's gradients to one that the input has from elsewhere. That sum has to wait.
        result, partial = makers[-1].writes[0], g.given(self.like(makers[-1].writes[0]))
        sums = [row for row in makers if row.name in ("aten::add", "aten::add_")]
        joining, other = self._arrival(sums, backward)
        # The span's own gradients are summed in `partial` instead. A sum in place has `other` as its result.
        own = {*joining.reads, *joining.writes, result} - ({other} - {result}) if joining else {result}
        self.swap_all(backward, dict.fromkeys(own, partial.tensor))
        g.backward(inner, partial)
        if crossings[0].beside[1]:
            self.after([row for row in makers if row is not joining][-1])
        else:  # once the weights' gradients are ready
            following = self.trace.primitives[self.places[backward[-1].id] + 1 :]
            self.after([backward[-1], *takewhile(lambda row: row.kind == "accumulate", following)][-1])
        total = g.gradients[outer]
        if joining:
            self.drop(joining)
            total = g.put(joining.name, joining.kind, (g.given(other), total), g.like(total))
        self.primitives += g.rows({total: result})

    def leave(self, span: Span, *crossings: Crossing) -> None:
        """The span's result goes through `crossings` afterwards, and its gradient comes back through them."""
        g, backward = Graft(self, span[-1]), self.backward_of(span)
        result = next(row.writes[0] for row in reversed(span) if row.writes)
        inner = outer = g.given(self.like(result))
        for crossing in crossings:
            outer = self._cross(g, outer, crossing)
        self.swap_all(span, {result: inner.tensor})
        self.after(span[-1], *g.rows({outer: result}))
        reader, gradient = self._arrival(backward, backward)
        if reader:
            g.backward(outer, g.given(gradient))
            self.before(backward[0], *g.rows())
            self.swap_all(backward, {gradient: g.gradients[inner].tensor})

    def _arrival(self, rows: Span, backward: Span) -> tuple[Primitive | None, int]:
        """The first of `rows` to take a gradient that was not made in `backward`, and that gradient."""
        inside = {row.id for row in backward}
        for row in rows:
            for tensor in row.reads:
                maker = self._makers.get(tensor)
                if maker and maker.phase == "backward" and maker.id not in inside:
                    return row, tensor
        return None, -1

    def _cross(self, g: Graft, x: Value, crossing: Crossing) -> Value:
        def step(op: str, value: Value, beside: int) -> Value:
            if op == "nothing":
                return g.views(value, "view").viewed(value.shape)
            if op in COLLECTIVES:
                return send(g, self.split, op, value, crossing.axis, beside)
            return g.put(*_LOCAL[op], (value,), g.like(value), strided=op == "slice")

        result = step(crossing.forward, x, crossing.beside[0])
        if crossing.gives:
            self.gives[g.primitives[-1].id] = crossing.gives
        return g.record(
            (x,),
            (result,),
            lambda gradient: [step(crossing.backward, gradient, crossing.beside[1])],
            crossing.python,
        )
