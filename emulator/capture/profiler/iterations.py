"""Finds where the iterations of a training loop begin and end. Times are in microseconds."""

from __future__ import annotations

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from emulator.capture.profiler.events import ANNOTATION, CALL, OPERATOR, Recording, Table

_FORWARD = r"aten::(\w*mm|linear|matmul|\w*conv\w+|\w*attention\w*|lstm|gru)$|CompiledFunction$"
_ALIKE = 1.1
"""Iterations of one loop differ by less than this in their number of autograd nodes."""


class Iteration(NamedTuple):
    name: str
    start: float
    end: float


def during(events: Table, start: float, end: float) -> Table:
    # Bisecting a column in place: np.searchsorted would copy it for every step.
    starts = events["start"]
    return events[bisect_left(starts, start) : bisect_left(starts, end)]


def ends_of(events: Table) -> Table:
    ends: Table = events["start"] + events["length"]
    return ends


def covered(events: Table) -> float:
    """The time during which at least one of them ran."""
    if not len(events):
        return 0.0
    order = np.argsort(events["start"])
    starts = events["start"][order] - events["start"].min()
    ends = starts + events["length"][order]
    before = np.concatenate(([0.0], np.maximum.accumulate(ends)[:-1]))
    return float(np.maximum(0, ends - np.maximum(starts, before)).sum())


def find_iterations(
    recording: Recording, nodes: Table, optimizers: Table, launched: Table
) -> list[Iteration]:
    """Goes by the profiler's marks, else by the optimizer's steps, else by the backward passes."""
    host = recording.host
    marks = host[recording.named("ProfilerStep#", host) & (host["what"] == ANNOTATION)]
    marked = [Iteration(recording.names[row[3]], row[0], row[0] + row[1]) for row in marks.tolist()]
    marked = [mark for mark in marked if len(during(nodes, mark.start, mark.end))]
    if len(marked) > 1:
        return marked
    first = marked[0].start if marked else float(host["start"][host["what"] < CALL][0])
    last = max(float(ends_of(events).max()) for events in (host, launched) if len(events))
    edges = _after_optimizers(nodes, optimizers, first)
    if marked:  # a loop that never calls the profiler's step() has one mark around all its iterations
        return _between(edges) if len(edges) > 3 and _alike(nodes, edges) else marked
    if not len(optimizers):
        edges = [*_before_forwards(recording, nodes), last]
        edges = edges if _alike(nodes, edges) else []
    return _between(edges if len(edges) > 2 else [first, last])


def _between(edges: list[float]) -> list[Iteration]:
    return [Iteration(f"step {index}", *pair) for index, pair in enumerate(pairwise(edges))]


def _alike(nodes: Table, edges: list[float]) -> bool:
    """Whether they all run the same backward pass."""
    counts = np.diff(np.searchsorted(nodes["start"], edges))
    return bool(len(counts) and counts.max() <= _ALIKE * counts.min())


def _after_optimizers(nodes: Table, optimizers: Table, first: float) -> list[float]:
    """An iteration ends with the last optimizer that runs before the next backward pass."""
    passed = np.searchsorted(nodes["start"], optimizers["start"]).tolist()
    ends = dict(zip(passed, ends_of(optimizers).tolist(), strict=True))
    ends.pop(0, None)
    return [first, *(end for end in ends.values() if end > first)]


def _before_forwards(recording: Recording, nodes: Table) -> list[float]:
    """Finds where each trained forward pass begins: as far ahead of its arithmetic as the first one did."""
    operators = recording.host[recording.host["what"] == OPERATOR]
    gaps: NDArray[np.intp] = np.searchsorted(nodes["start"], operators["start"], "right")
    busy_until = np.append(0.0, np.maximum.accumulate(ends_of(nodes)))
    outside = (operators["start"] >= busy_until[gaps]) & (gaps < len(nodes))
    operators, gaps = operators[outside], gaps[outside]
    arithmetic = np.flatnonzero(recording.named(_FORWARD, operators))
    firsts = arithmetic[np.unique(gaps[arithmetic], return_index=True)[1]]
    edges = []
    for index in firsts.tolist():
        lead = index - firsts[0]
        same = gaps[lead] == gaps[index] and operators["name"][lead] == operators["name"][0]
        edges.append(float(operators["start"][lead if same else index]))
    return edges
