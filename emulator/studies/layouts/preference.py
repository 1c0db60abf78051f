"""Which of several layouts to recommend: a simple and safe one, if it is nearly as fast."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

FOR_ROOM, FOR_SIMPLICITY = 1.10, 1.05
"""The most that a step may grow, as a factor, to get away from the edge of memory, and then to be simpler."""
PER_POINT = 1.02
"""Each point of complexity has to earn this factor. FSDP has two points more than DDP."""
T = TypeVar("T")


class Merits(NamedTuple):
    seconds: float
    complexity: int
    close_call: bool
    """Near the end of memory a run may fail, or crawl while the allocator frees its cache and tries again."""


def preferred(candidates: Iterable[T], merits_of: Callable[[T], Merits]) -> T:
    def near(pairs: list[tuple[Merits, T]], factor: float) -> list[tuple[Merits, T]]:
        limit = factor * min(merits.seconds for merits, _ in pairs)
        return [pair for pair in pairs if pair[0].seconds <= limit]

    pairs = near([(merits_of(candidate), candidate) for candidate in candidates], FOR_ROOM)
    pairs = near([pair for pair in pairs if not pair[0].close_call] or pairs, FOR_SIMPLICITY)
    return min(pairs, key=lambda pair: pair[0].seconds * PER_POINT ** pair[0].complexity)[1]
