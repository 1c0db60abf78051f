"""The collectives inside a split model's layers. They are folded into its segments, as time on the stream."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from msgspec import Struct

from emulator.costs.table import ARITHMETIC, Floats
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import outermost
from emulator.trace.schema import Scale, Trace

Loads = tuple[tuple[str, float], ...]
"""The links that a transfer crosses, each with the share of it that the transfer takes when it runs alone."""
Beside = Literal["", "shared", "pair"]
"""What hides the exchange of tokens with experts: the shared expert, or the other micro-batch of a pair."""


class Message(Struct, frozen=True):
    """One kind and size of collective, at the trace's own batch and input."""

    op: str
    axis: str
    bytes: int
    scale: Scale
    blocks: bool


class Price(Struct, frozen=True):
    seconds: float
    host_seconds: float
    slowdown: float
    phase: str
    resource: str
    loads: Loads
    beside: Beside = ""


class Messages(Struct, frozen=True):
    distinct: tuple[Message, ...]
    sent: list[tuple[int, int, tuple[int, ...]]]
    """For each collective: its row, its index in `distinct`, and the rows of the kernels that it runs beside."""


@lru_cache(maxsize=1024)
def messages_of(trace: Trace) -> Messages:
    distinct: dict[Message, int] = {}
    found: list[tuple[int, int, list[int]]] = []
    kernels: list[int] = []
    for row, primitive in enumerate(trace.primitives):
        if primitive.kind in ARITHMETIC:
            kernels.append(row)
        elif (sent := primitive.collective) and sent.axis:
            message = Message(sent.op, sent.axis, sent.bytes, primitive.scale, not sent.beside)
            ends = sorted((len(kernels), max(0, len(kernels) + sent.beside)))
            found.append((row, distinct.setdefault(message, len(distinct)), ends))
    return Messages(tuple(distinct), [(row, kind, tuple(kernels[a:b])) for row, kind, (a, b) in found])


@lru_cache(maxsize=256)
def _hiding_rows(trace: Trace, beside: Beside) -> dict[int, tuple[int, ...]]:
    """Gives the kernels that each exchange of tokens runs beside, by its row.

    In Megatron's model_chunk_schedule_plan.py, a dispatch has the other pass's experts, and a combine has the
    rest of that pass's block. A shared expert gives one half of its matmuls to each.
    """
    blocks, passes = frozenset(repeated_blocks(trace)), defaultdict(list)
    for row, primitive in enumerate(trace.primitives):
        passes[outermost(primitive.layer, blocks), primitive.phase == "backward"].append((row, primitive))
    hiding = {}
    for (block, backward), own in passes.items():
        sizes = {
            row: sent.bytes
            for row, primitive in own
            if (sent := primitive.collective) and (sent.op, sent.axis) == ("all-to-all", "expert")
        }
        # The smaller ones carry the counts and the weights.
        sends = [(row, trace.primitives[row].layer) for row in sizes if sizes[row] == max(sizes.values())]
        shared = [
            row for row, primitive in own if primitive.kind == "matmul" and "shared_expert" in primitive.layer
        ]
        other = [pair for pair in passes.get((block, not backward), ()) if pair[1].kind != "collective"]
        for turn, (row, experts) in enumerate(sends):
            dispatches = turn % 2 == backward
            paired = [at for at, primitive in other if (primitive.layer == experts) == dispatches]
            hiding[row] = tuple(shared[turn % 2 :: 2] if beside == "shared" else paired)
    return hiding


def copies_share(experts: int, places: int, groups: tuple[int, int] = (1, 1)) -> float:
    """Gives the places that hold any of a token's experts, over its experts, if each is in any open place alike.

    The router first chooses so many of so many `groups`, and a place is open if it holds a part of one.
    """
    chosen, count = groups
    closed = math.comb(count - max(count // places, 1), chosen) / math.comb(count, chosen)
    reached = max(places * (1 - closed), 1.0)
    return reached * (1 - (1 - 1 / reached) ** experts) / experts


def folded(
    trace: Trace, host: Floats, device: Floats, prices: Sequence[Price]
) -> tuple[Floats, Floats, Floats]:
    """Gives host and device time per row with the collectives, and the fields of `Folded` by price and row.

    One that runs beside kernels costs what outlasts them, or else what it slows them by. Those that run beside
    the same kernels take turns on the links that they share.
    """
    host, device, traffic = host.copy(), device.copy(), np.zeros((len(prices), 3, len(host)))
    taken: dict[tuple[tuple[int, ...], str], float] = defaultdict(float)
    for row, kind, kernels in messages_of(trace).sent:
        if (price := prices[kind]).beside:
            kernels = _hiding_rows(trace, price.beside).get(row, ())
        cover = beside = sum(map(device.item, kernels))
        for link, load in price.loads if kernels else ():
            if before := taken[kernels, link]:
                cover = min(cover, max(0.0, beside - before) + price.seconds * (1 - load))
            taken[kernels, link] += price.seconds * load
        lost = max(price.seconds - cover, price.seconds * price.slowdown)
        host[row], device[row] = price.host_seconds, lost
        traffic[kind, :, row] = lost, price.seconds, max(0.0, cover - price.seconds)
    return host, device, traffic
