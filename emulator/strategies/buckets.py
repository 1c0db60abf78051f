"""Gradients that travel together, and how the buckets of a deep model are played as a few.

A bucket starts when it is ready and the one before it has ended, so a later end is the largest of (a ready time plus
the buckets from there on). Over buckets that repeat, that sum changes alike from one period to the next, and so is
largest in the first period or in the last. The same holds for what waits for them. The buckets in between therefore
need neither wait nor be waited for, and can run as one piece of work right after the first period.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from msgspec import Struct

from emulator.costs.weights import Size, Weight, size_of


class Bucket(Struct, frozen=True, eq=False):
    names: tuple[str, ...]
    size: Size
    ready: int
    """It goes after this row."""
    needed: int
    """This is the first row that reads one of its weights."""
    parts: tuple[tuple[Bucket, int], ...] = ()
    """If it is merged, these are the kinds of bucket that it stands for, each with its count."""

    @classmethod
    def of(cls, weights: Sequence[Weight], earliest: int = 0) -> Bucket:
        ready = max(earliest, *[weight.ready or 0 for weight in weights])
        names = tuple([weight.name for weight in weights])
        return cls(names, size_of(weights), ready, min([weight.needed for weight in weights]))

    @property
    def bytes(self) -> float:
        return self.size.bytes

    @property
    def tensors(self) -> int:
        return len(self.names)


@lru_cache(maxsize=512)
def merged(buckets: tuple[Bucket, ...]) -> tuple[Bucket, ...]:
    """Merges the buckets that have a whole period of the same ones before them and after them."""
    names, seen, inner = [bucket.names for bucket in buckets], dict[object, int](), []
    for index, own in enumerate(names):
        period, seen[own] = index - seen.get(own, index), index
        # One more stays at the end, since the host's time for the merged ones is booked with the next.
        inner.append(period and names[index - period : index + 2] == names[index : index + period + 2])
    played: list[Bucket] = []
    for merges, group in groupby(zip(inner, buckets, strict=True), lambda pair: pair[0]):
        alike = [bucket for _, bucket in group]
        played += [_as_one(alike, played[-1])] if merges else alike
    return tuple(played)


def _as_one(buckets: list[Bucket], before: Bucket) -> Bucket:
    kinds, counts = {bucket.names: bucket for bucket in buckets}, Counter(bucket.names for bucket in buckets)
    size = sum((bucket.size for bucket in buckets), Size(0.0, 0.0))
    parts = tuple((kinds[names], count) for names, count in counts.items())
    every = tuple(name for bucket in buckets for name in bucket.names)
    return Bucket(every, size, before.ready, before.needed, parts)
