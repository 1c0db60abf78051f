"""Freezing: autograd runs only the nodes that lead to a parameter that still wants a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.costs.lifetimes import SAVED_INPUT
from emulator.costs.table import ARITHMETIC, HOST_ONLY
from emulator.trace.schema import FLOATS, Primitive, Trace
from emulator.transforms.editor import lacking

_WEIGHT_GRADIENT = "aten::convolution_backward_weight"
_LEAST_CONNECTED = 0.9
"""The share of backward's arithmetic that must lead to a gradient, for a trace's data flow to be trusted."""


@lru_cache(maxsize=256)
def with_frozen(trace: Trace, names: frozenset[str], to_embeddings: bool = False) -> Trace:
    """As `requires_grad_(False)` on the parameters of these names.

    With `to_embeddings`, their output still gets its gradient, as after `enable_input_require_grads`.
    """
    if any(weight.unused and weight.name in names for weight in trace.parameters):
        weights = (replace(own, unused=False) if own.name in names else own for own in trace.parameters)
        trace = replace(trace, parameters=tuple(weights))
    gradients = {weight.gradient for weight in trace.parameters if weight.gradient is not None}
    frozen = gradients & {weight.gradient for weight in trace.parameters if weight.name in names}
    if not frozen:
        return trace
    if frozen == gradients:
        raise InputError("this freezes every parameter, so nothing is left to train. Leave a layer out.")
    backward = [row for row in trace.primitives if row.phase == "backward"]
    before = _needed(backward, gradients)
    heavy = [bool(before.intersection(row.writes)) for row in backward if row.kind in ARITHMETIC]
    if heavy and sum(heavy) >= _LEAST_CONNECTED * len(heavy):
        written = {tensor for row in backward for tensor in row.writes}
        wanted = (gradients - frozen) | _input_gradients(trace, written - before)
        if to_embeddings:
            lookups = (row for row in backward if row.kind == "embedding" and "embedding" in row.name)
            wanted.update(tensor for row in lookups for tensor in row.reads)
        unread = before - _needed(backward, wanted)
        unwanted = unread & written
        gone = _leading_only_to(backward, unwanted, unread)
    else:
        unwanted, gone = frozen, _tail(backward, gradients, frozen)
    shares = _trained_shares(trace, gradients, frozen)
    holders = _input_holders(backward, gone)
    gone = (gone | {row.id for row in backward if row.name == SAVED_INPUT}) - holders.keys()
    changed = holders | _with_less_cover(trace, gone | holders.keys())
    primitives = []
    for row in (changed.get(row.id, row) for row in trace.primitives if row.id not in gone):
        if row.phase == "optimizer":
            row = _shrunk(trace, row, frozen, *shares)
        elif row.phase == "backward" and not unwanted.isdisjoint(row.writes):
            row = replace(row, writes=tuple(tensor for tensor in row.writes if tensor not in unwanted))
            if row.collective:
                row = replace(row, reads=tuple(tensor for tensor in row.reads if tensor not in unwanted))
        primitives.append(
            replace(row, waits=tuple(i for i in row.waits if i not in gone)) if row.waits else row
        )
    weights = (replace(own, gradient=None) if own.gradient in frozen else own for own in trace.parameters)
    return replace(trace, primitives=tuple(primitives), parameters=tuple(weights))


def _input_gradients(trace: Trace, results: set[int]) -> set[int]:
    """A pipeline's stage hands the gradient of its input back, whatever is frozen."""
    inputs = {own.elements for own in trace.tensors if own.role == "input" and own.dtype in FLOATS}
    return {tensor for tensor in results if trace.tensors[tensor].elements in inputs}


def _leading_only_to(backward: list[Primitive], unwanted: set[int], unread: set[int]) -> set[int]:
    gone = {row.id for row in backward if row.writes and unwanted.issuperset(row.writes)}
    working = {row.layer for row in backward if row.kind not in HOST_ONLY and row.id not in gone}
    views = (row for row in backward if row.kind == "view")
    return gone | {row.id for row in views if row.layer not in working or not unread.isdisjoint(row.reads)}


def _with_less_cover(trace: Trace, gone: set[int]) -> dict[int, Primitive]:
    """By id: a collective that ran beside a weight's gradient blocks without it, as in LinearWithFrozenWeight."""
    stays = [row.id not in gone for row in trace.primitives if row.kind in ARITHMETIC]
    changed, passed = {}, 0
    for row in trace.primitives:
        passed += row.kind in ARITHMETIC
        if (sent := row.collective) and sent.beside:
            after = sum(stays[passed : max(passed, passed + sent.beside)])
            before = sum(stays[max(0, passed + sent.beside) : passed])
            changed[row.id] = replace(row, collective=replace(sent, beside=after - before))
    return changed


def _input_holders(backward: list[Primitive], gone: set[int]) -> dict[int, Primitive]:
    """By the id that each takes over: a frozen convolution keeps its input for as long as its node runs."""
    running = {row.partner for row in backward if row.kind not in HOST_ONLY and row.id not in gone}
    return {
        row.id: Primitive(
            row.id, SAVED_INPUT, "view", "backward", row.layer, row.reads[:1], partner=row.partner
        )
        for row in backward
        if row.partner is not None
        and row.partner in running
        and (row.name == SAVED_INPUT or (row.name == _WEIGHT_GRADIENT and row.id in gone))
    }


def _tail(backward: list[Primitive], gradients: set[int], frozen: set[int]) -> set[int]:
    """Without the data flow, only a model's first layers can be frozen: backward then simply stops early."""
    rows = {
        i: row
        for row, primitive in enumerate(backward)
        if primitive.kind == "accumulate"
        for i in primitive.writes
    }
    last = max(rows.get(tensor, 0) for tensor in gradients - frozen)
    first = min(rows.get(tensor, 0) for tensor in frozen)
    early = {row.id for row in backward[first:last] if row.kind == "accumulate" and frozen & {*row.writes}}
    # Gradients arrive in nearly the reverse of registration order, but not exactly.
    if len(early) > (1 - _LEAST_CONNECTED) * len(frozen):
        raise lacking("how gradients flow from layer to layer")
    return early | {row.id for row in backward[last + 1 :] if row.kind != "sync"}


def _needed(backward: list[Primitive], gradients: Iterable[int]) -> set[int]:
    """The tensors that these gradients are computed from."""
    needed = set(gradients)
    for row in reversed(backward):
        if not needed.isdisjoint(row.writes):
            needed.update(row.reads)
    return needed


def _trained_shares(trace: Trace, gradients: set[int], frozen: set[int]) -> tuple[float, float]:
    """Of the tensors, and of their bytes."""
    left, whole = (sum(trace.tensors[i].bytes for i in ids) for ids in (gradients - frozen, gradients))
    return 1 - len(frozen) / len(gradients), left / max(whole, 1)


def _shrunk(trace: Trace, step: Primitive, frozen: set[int], tensors: float, size: float) -> Primitive:
    """An operator of a recorded optimizer, which now has fewer parameters to update."""
    moved = sum(trace.tensors[tensor].elements for tensor in step.reads + step.writes)
    return replace(
        step,
        reads=tuple(tensor for tensor in step.reads if tensor not in frozen),
        writes=tuple(tensor for tensor in step.writes if tensor not in frozen),
        elements=moved if step.elements is None else step.elements,
        time_scale=step.time_scale * size,
        host_seconds=tuple(seconds * tensors for seconds in step.host_seconds),
    )
