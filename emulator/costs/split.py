"""The collectives inside a split model's layers. They are folded into its segments, as time on the stream."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from emulator.costs.table import ARITHMETIC, Floats
from emulator.trace.schema import Scale, Trace

Loads = tuple[tuple[str, float], ...]
"""The links that a transfer crosses, each with the share of it that the transfer takes when it runs alone."""


class Message(NamedTuple):
    """One kind and size of collective, at the trace's own batch and input."""

    op: str
    axis: str
    bytes: int
    scale: Scale
    blocks: bool


class Price(NamedTuple):
    seconds: float
    host_seconds: float
    slowdown: float
    phase: str
    resource: str
    loads: Loads


class Messages(NamedTuple):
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


def copies_share(experts: int, places: int) -> float:
    """The places that hold any of a token's experts, over its experts, if each is in any place alike."""
    return places * (1 - (1 - 1 / places) ** experts) / experts


def folded(
    trace: Trace, host: Floats, device: Floats, prices: Sequence[Price]
) -> tuple[Floats, Floats, Floats]:
    """Host and device time per row, with the collectives. Last, by price and row: the fields of `Folded`.

    One that runs beside kernels costs what outlasts them, or else what it slows them by. Those that run beside
    the same kernels take turns on the links that they share.
    """
    host, device, traffic = host.copy(), device.copy(), np.zeros((len(prices), 3, len(host)))
    taken: dict[tuple[tuple[int, ...], str], float] = defaultdict(float)
    for row, kind, kernels in messages_of(trace).sent:
        price, cover = prices[kind], sum(map(device.item, kernels))
        for link, load in price.loads if kernels else ():
            if before := taken[kernels, link]:
                cover = min(
                    cover, max(0.0, sum(map(device.item, kernels)) - before) + price.seconds * (1 - load)
                )
            taken[kernels, link] += price.seconds * load
        lost = max(price.seconds - cover, price.seconds * price.slowdown)
        host[row], device[row] = price.host_seconds, lost
        traffic[kind, :, row] = lost, price.seconds, max(0.0, cover - price.seconds)
    return host, device, traffic
