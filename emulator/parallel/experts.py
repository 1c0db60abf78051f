"""The traffic of a mixture of experts: among tensor ranks around its routing, and to and from other ranks' experts."""

from __future__ import annotations

from itertools import takewhile

from emulator.graph import operators as ops
from emulator.parallel.borders import Borders, Crossing, Share, Span, send
from emulator.trace.schema import FLOATS, Primitive
from emulator.transforms.linears import LinearCall
from emulator.transforms.splice import Graft

_DISPATCHER_OPERATORS = ("sum", "clone") * 4 + ("copy_",) * 5
"""MoEAlltoAllTokenDispatcher.preprocess, and the copies of its results to the host."""
_FINISHING = {"aten::add", "aten::clone", "aten::_to_copy", "aten::masked_fill", "aten::masked_fill_"}
"""Operators that add an expert's bias to its result, or clear the rows that are not its own."""


def route(borders: Borders, stack: list[LinearCall], megatron: bool) -> None:
    """`stack` holds the products of one layer's experts."""
    split = borders.split
    if split.tensor > 1 and split.expert == 1:
        routed = _routed(borders, stack[0].forward.layer)
        borders.enter(routed, borders.replication())
        borders.leave(routed, borders.reduction())
    elif split.tensor > 1 and not split.sequence_parallel:
        routed = _routed(borders, stack[0].forward.layer)
        borders.enter(routed, Crossing("slice", "allgather", Share(1 / split.tensor)))
        borders.leave(routed, Crossing("allgather", "slice", Share()))
    if split.expert > 1:
        _dispatch(borders, stack, megatron)


def _routed(borders: Borders, experts: str) -> Span:
    """From the router to the experts' weighted sum. A shared expert is divided like any MLP."""
    mixture = f"{experts.rpartition('.')[0]}."
    forward = (row for row in borders.trace.primitives if row.phase == "forward")
    rows = [row for row in forward if f"{row.layer}.".startswith(mixture) and "shared" not in row.layer]
    inner = [place for place, row in enumerate(rows) if row.layer.startswith(mixture)]
    return rows[inner[0] : inner[-1] + 1]


def _dispatch(borders: Borders, stack: list[LinearCall], megatron: bool) -> None:
    split, first = borders.split, stack[0]
    forward = (row for row in borders.trace.primitives if row.phase == "forward")
    rows = [row for row in forward if row.layer == first.forward.layer]
    span = _products(borders, rows, stack)
    for row in (row for row in rows if "histc" in row.name):
        g = Graft(borders, row)
        counts = g.given(row.writes[0])
        send(g, split, "all-to-all", counts, "expert", to=counts)
        if not any(other.kind == "sync" for other in rows):  # the host needs them to size the all-to-all
            g.run("aten::item", "sync", (counts,))
        borders.after(row, *g.rows())
    if megatron and not split.deepep:
        _send_weights(borders, rows, span[0], first.tokens)
    # The fullest rank sets the pace, and it cannot get more than every rank sends.
    own = Share(1 / split.tensor)
    fullest = Share(own.tokens * min(split.imbalance, split.expert))
    together = Share(fullest.tokens * split.expert_tensor)
    there = [Crossing("all-to-all", "all-to-all", fullest, "expert")]
    back = [Crossing("all-to-all", "all-to-all", own, "expert")]
    if split.expert_tensor > 1:  # every part of an expert needs all of its tokens
        there.append(Crossing("allgather", "reduce-scatter", together, "expert"))
        back.append(Crossing("reduce-scatter", "allgather", fullest, "expert"))
    if first.experts > split.expert and not split.deepep:  # rows arrive by sender, and are needed by expert
        there.append(Crossing("regroup", "regroup"))
        back.append(Crossing("regroup", "regroup"))
    borders.enter(span, *there)
    borders.leave(span, *reversed(back))
    borders.gives |= {row.id: together for row in span}


def _products(borders: Borders, rows: list[Primitive], stack: list[LinearCall]) -> Span:
    """What the experts do with the rows that they are sent."""
    weights = {parameter.tensor for parameter in borders.trace.parameters}

    def finishes(row: Primitive) -> bool:
        return row.kind == "view" or row.name in _FINISHING or not weights.isdisjoint(row.reads)

    last = rows.index(stack[-1].forward) + 1
    return [*rows[rows.index(stack[0].forward) : last], *takewhile(finishes, rows[last:])]


def _send_weights(borders: Borders, rows: list[Primitive], first: Primitive, copies: int) -> None:
    """Megatron's all-to-all dispatcher works out the sizes in small operators, and sends the weights apart."""
    g = Graft(borders, first)
    operands = (g.given(tensor) for row in rows for tensor in row.reads)
    one_a_copy = (x for x in operands if x.dtype in FLOATS and x.elements == copies and x.scale[0])
    if weights := next(one_a_copy, None):
        for name in _DISPATCHER_OPERATORS:
            ops.plain(g, name, weights)
        send(g, borders.split, "all-to-all", weights, "expert")
        borders.before(first, *g.rows())
