"""The least time that a pipeline's schedule takes, if passes and sends had fixed times and shared nothing."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from emulator.strategies.schedules import Action, Schedule, actions

_KINDS = ("forward", "backward", "weights")


class Shape(NamedTuple):
    schedule: Schedule
    ranks: int
    stages: int
    """Per rank."""
    micro_batches: int

    @property
    def passes(self) -> int:
        return self.ranks * self.stages * self.micro_batches * (2 + (self.schedule == "zero-bubble"))


@lru_cache(maxsize=32)
def _in_order(shape: Shape) -> list[tuple[int, int, int, int]]:
    """Every rank's actions, each after the one whose result it needs.

    For each: its rank, its index among the stages' times, that other action's place here, and the queue of its send.
    The last two are -1 where there is none.
    """
    schedule, ranks, stages, count = shape
    left = [deque(actions(schedule, rank, ranks, stages, count)) for rank in range(ranks)]
    order, places, every = (
        list[tuple[int, int, int, int]](),
        dict[tuple[int, int, int], int](),
        range(ranks * stages),
    )
    for rank in _until_done(left):
        while left[rank]:
            action = left[rank][0]
            kind, stage = _KINDS.index(action.kind), rank + action.stage * ranks
            step = (1, -1, len(every))[kind]
            source = places.get((kind, stage - step, action.micro_batch), -1)
            if source < 0 and stage - step in every:
                break
            places[kind, stage, left[rank].popleft().micro_batch] = len(order)
            order.append((rank, 3 * stage + kind, source, 2 * rank + kind if stage + step in every else -1))
    return order


def _until_done(left: list[deque[Action]]) -> Iterator[int]:
    """The ranks, up and down, for as long as any of them gets on."""
    before = math.inf
    while (count := sum(map(len, left))) < before:
        before = count
        yield from (*range(len(left)), *reversed(range(len(left))))


@lru_cache(maxsize=4096)
def rank_ends(
    shape: Shape, passes: tuple[float, ...], sends: tuple[float, ...], blocking: bool
) -> list[float]:
    """When each rank's last pass ends.

    `passes` has each stage's forward, backward and weight gradients, and `sends` each rank's send forward and back.
    """
    free, sent, arrivals = [0.0] * shape.ranks, [0.0] * len(sends), list[float]()
    for rank, own, source, queue in _in_order(shape):
        end = (free[rank] if source < 0 else max(free[rank], arrivals[source])) + passes[own]
        arrives = end
        if queue >= 0:
            arrives = sent[queue] = max(sent[queue], end) + sends[queue]
        free[rank] = arrives if blocking else end
        arrivals.append(arrives)
    return free
