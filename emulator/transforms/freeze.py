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
    if any(each.unused and each.name in names for each in trace.parameters):
        parameters = tuple(replace(p, unused=False) if p.name in names else p for p in trace.parameters)
        trace = replace(trace, parameters=parameters)
    gradients = {each.gradient for each in trace.parameters if each.gradient is not None}
    frozen = gradients & {each.gradient for each in trace.parameters if each.name in names}
    if not frozen:
        return trace
    if frozen == gradients:
        raise InputError("this freezes every parameter, so nothing is left to train. Leave a layer out.")
    backward = [each for each in trace.primitives if each.phase == "backward"]
    before = _needed(backward, gradients)
    heavy = [bool(before.intersection(each.writes)) for each in backward if each.kind in ARITHMETIC]
    if heavy and sum(heavy) >= _LEAST_CONNECTED * len(heavy):
        written = {tensor for each in backward for tensor in each.writes}
        wanted = (gradients - frozen) | _input_gradients(trace, written - before)
        if to_embeddings:
            lookups = (each for each in backward if each.kind == "embedding" and "embedding" in each.name)
            wanted.update(tensor for each in lookups for tensor in each.reads)
        unread = before - _needed(backward, wanted)
        unwanted = unread & written
        gone = _leading_only_to(backward, unwanted, unread)
    else:
        unwanted, gone = frozen, _tail(backward, gradients, frozen)
    shares = _trained_shares(trace, gradients, frozen)
    holders = _input_holders(backward, gone)
    gone = (gone | {each.id for each in backward if each.name == SAVED_INPUT}) - holders.keys()
    changed = holders | _with_less_cover(trace, gone | holders.keys())
    primitives = []
    for each in (changed.get(each.id, each) for each in trace.primitives if each.id not in gone):
        if each.phase == "optimizer":
            each = _shrunk(trace, each, frozen, *shares)
        elif each.phase == "backward" and not unwanted.isdisjoint(each.writes):
            each = replace(each, writes=tuple(tensor for tensor in each.writes if tensor not in unwanted))
            if each.collective:
                each = replace(each, reads=tuple(tensor for tensor in each.reads if tensor not in unwanted))
        primitives.append(
            replace(each, waits=tuple(i for i in each.waits if i not in gone)) if each.waits else each
        )
    parameters = tuple(replace(p, gradient=None) if p.gradient in frozen else p for p in trace.parameters)
    return replace(trace, primitives=tuple(primitives), parameters=parameters)


def _input_gradients(trace: Trace, results: set[int]) -> set[int]:
    """A pipeline's stage hands the gradient of its input back, whatever is frozen."""
    inputs = {each.elements for each in trace.tensors if each.role == "input" and each.dtype in FLOATS}
    return {each for each in results if trace.tensors[each].elements in inputs}


def _leading_only_to(backward: list[Primitive], unwanted: set[int], unread: set[int]) -> set[int]:
    gone = {each.id for each in backward if each.writes and unwanted.issuperset(each.writes)}
    working = {each.layer for each in backward if each.kind not in HOST_ONLY and each.id not in gone}
    views = (each for each in backward if each.kind == "view")
    return gone | {
        each.id for each in views if each.layer not in working or not unread.isdisjoint(each.reads)
    }


def _with_less_cover(trace: Trace, gone: set[int]) -> dict[int, Primitive]:
    """By id: a collective that ran beside a weight's gradient blocks without it, as in LinearWithFrozenWeight."""
    stays = [each.id not in gone for each in trace.primitives if each.kind in ARITHMETIC]
    changed, passed = {}, 0
    for each in trace.primitives:
        passed += each.kind in ARITHMETIC
        if (sent := each.collective) and sent.beside:
            after = sum(stays[passed : max(passed, passed + sent.beside)])
            before = sum(stays[max(0, passed + sent.beside) : passed])
            changed[each.id] = replace(each, collective=replace(sent, beside=after - before))
    return changed


def _input_holders(backward: list[Primitive], gone: set[int]) -> dict[int, Primitive]:
    """By the id that each takes over: a frozen convolution keeps its input for as long as its node runs."""
    running = {each.partner for each in backward if each.kind not in HOST_ONLY and each.id not in gone}
    return {
        each.id: Primitive(
            each.id, SAVED_INPUT, "view", "backward", each.layer, each.reads[:1], partner=each.partner
        )
        for each in backward
        if each.partner is not None
        and each.partner in running
        and (each.name == SAVED_INPUT or (each.name == _WEIGHT_GRADIENT and each.id in gone))
    }


def _tail(backward: list[Primitive], gradients: set[int], frozen: set[int]) -> set[int]:
    """Without the data flow, only a model's first layers can be frozen: backward then simply stops early."""
    rows = {i: row for row, each in enumerate(backward) if each.kind == "accumulate" for i in each.writes}
    last = max(rows.get(each, 0) for each in gradients - frozen)
    first = min(rows.get(each, 0) for each in frozen)
    early = {
        each.id for each in backward[first:last] if each.kind == "accumulate" and frozen & {*each.writes}
    }
    # Gradients arrive in nearly the reverse of registration order, but not exactly.
    if len(early) > (1 - _LEAST_CONNECTED) * len(frozen):
        raise lacking("how gradients flow from layer to layer")
    return early | {each.id for each in backward[last + 1 :] if each.kind != "sync"}


def _needed(backward: list[Primitive], gradients: Iterable[int]) -> set[int]:
    """The tensors that these gradients are computed from."""
    needed = set(gradients)
    for each in reversed(backward):
        if not needed.isdisjoint(each.writes):
            needed.update(each.reads)
    return needed


def _trained_shares(trace: Trace, gradients: set[int], frozen: set[int]) -> tuple[float, float]:
    """Of the tensors, and of their bytes."""
    left, whole = (sum(trace.tensors[i].bytes for i in ids) for ids in (gradients - frozen, gradients))
    return 1 - len(frozen) / len(gradients), left / max(whole, 1)


def _shrunk(trace: Trace, step: Primitive, frozen: set[int], tensors: float, size: float) -> Primitive:
    """An operator of a recorded optimizer, which now has fewer parameters to update."""
    moved = sum(trace.tensors[each].elements for each in step.reads + step.writes)
    return replace(
        step,
        reads=tuple(each for each in step.reads if each not in frozen),
        writes=tuple(each for each in step.writes if each not in frozen),
        elements=moved if step.elements is None else step.elements,
        time_scale=step.time_scale * size,
        host_seconds=tuple(each * tensors for each in step.host_seconds),
    )
