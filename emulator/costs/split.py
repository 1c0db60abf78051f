"""The collectives inside a split model's layers. They are folded into its segments, as time on the stream."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from emulator.costs.table import ARITHMETIC, Floats, Indices
from emulator.trace.schema import Scale, Trace


class Exchange(NamedTuple):
    """One kind and size of collective, at the trace's own batch and input."""

    op: str
    axis: str
    bytes: int
    scale: Scale


class Price(NamedTuple):
    seconds: float
    host_seconds: float
    slowdown: float
    phase: str
    resource: str


class Exchanges(NamedTuple):
    distinct: tuple[Exchange, ...]
    rows: Indices
    kinds: Indices
    """For each of the rows: its index in `distinct`."""
    arithmetic: Indices
    beside: Indices
    """For each of the rows: the range of `arithmetic` that it runs beside."""


@lru_cache(maxsize=1024)
def exchanges_of(trace: Trace) -> Exchanges:
    distinct: dict[Exchange, int] = {}
    rows, kinds, beside = [], [], []
    arithmetic: list[int] = []
    for row, each in enumerate(trace.primitives):
        if each.kind in ARITHMETIC:
            arithmetic.append(row)
        elif (sent := each.collective) and sent.axis:
            rows.append(row)
            kinds.append(
                distinct.setdefault(Exchange(sent.op, sent.axis, sent.bytes, each.scale), len(distinct))
            )
            beside.append(sorted((len(arithmetic), len(arithmetic) + sent.beside)))
    ranges = np.array(beside, np.intp).reshape(-1, 2).clip(0, len(arithmetic))
    at, of, among = (np.array(each, np.intp) for each in (rows, kinds, arithmetic))
    return Exchanges(tuple(distinct), at, of, among, ranges)


def copies_share(experts: int, places: int) -> float:
    """The places that hold any of a token's experts, over its experts, if each is in any place alike."""
    return places * (1 - (1 - 1 / places) ** experts) / experts


class Folded(NamedTuple):
    host: Floats
    device: Floats
    traffic: dict[tuple[str, str], tuple[Floats, Floats]]
    """By phase and resource, per row: the time that the stream loses to it, and how long it runs."""


def folded(trace: Trace, host: Floats, device: Floats, prices: Sequence[Price]) -> Folded:
    """A collective that runs beside kernels costs what outlasts them, and what it slows them by."""
    exchanges = exchanges_of(trace)
    rows, kinds = exchanges.rows, exchanges.kinds
    seconds, launching, slowdown = np.array([each[:3] for each in prices]).T[:, kinds]
    done = np.append(0.0, device[exchanges.arithmetic].cumsum())
    cover = done[exchanges.beside[:, 1]] - done[exchanges.beside[:, 0]]
    lost = np.maximum(seconds - cover, seconds * slowdown)
    host, device = host.copy(), device.copy()
    host[rows], device[rows] = launching, lost
    traffic: dict[tuple[str, str], tuple[Floats, Floats]] = {}
    for index, price in enumerate(prices):
        exposed, running = traffic.setdefault((price.phase, price.resource), (0 * device, 0 * device))
        own = kinds == index
        exposed[rows[own]], running[rows[own]] = lost[own], seconds[own]
    return Folded(host, device, traffic)
