"""The rows of a step in the order in which they run, over a trace that lists a repeated block's only once."""

from __future__ import annotations

from functools import cached_property, lru_cache

import numpy as np
from msgspec import Struct

from emulator.trace.repeats import regrouped, spans_of, unrolled
from emulator.trace.schema import Primitive, Trace, repeats_of


class Block(Struct, frozen=True):
    """The like blocks between the first and the last of a run."""

    copies: int
    passes: list[range]
    """Its listed rows in forward, and those in backward if it has any."""


class Gap(Struct, frozen=True):
    """Blocks that one pass leaves out."""

    rows: range
    blocks: int
    ends: tuple[int, ...]
    """The last rows of the blocks around them that are played, but for the run's last."""


class Rows:
    """Costs are worked out for the *listed* rows of `trace`, and `order` spreads them over the whole step.

    The first and the last block of each run are listed alone, since they meet what lies outside it.
    """

    def __init__(self, given: Trace) -> None:
        repeats = repeats_of(given)
        nested = any(given.copies_of(path) != times for path, times in repeats.items())
        if nested or (repeats and any(primitive.waits for primitive in given.primitives)):
            self.trace = unrolled(given)
        else:
            groups = {path: (1, count - 2, 1) if count > 2 else (1, 1) for path, count in repeats.items()}
            self.trace = regrouped(given, groups)
        repeats = repeats_of(self.trace)
        self.blocks = [Block(repeats[path], spans) for path, spans in spans_of(self.trace, repeats).items()]
        listed = np.arange(len(self.trace.primitives))
        self.copies, self.runs = np.ones_like(listed), np.zeros_like(listed)
        """For each listed row: how often it runs, and the number from 1 of the run of blocks that it is in."""
        self._start, self._stride = listed.copy(), np.zeros_like(listed)
        pieces, done = [], 0
        spans = [(span, number) for number, block in enumerate(self.blocks) for span in block.passes]
        for span, number in sorted(spans, key=lambda pair: pair[0].start):
            own, copies, size = slice(span.start, span.stop), self.blocks[number].copies, len(span)
            pieces += [listed[done : span.start], np.tile(listed[own], copies)]
            backward, done = self.trace.primitives[span.start].phase == "backward", span.stop
            self.copies[own], self._stride[own] = copies, -size if backward else size
            self.runs[span.start - size : span.stop + size] = number + 1
            self._start[span.start if backward else span.stop :] += (copies - 1) * size
        self.order = np.concatenate([*pieces, listed[done:]]).astype(np.min_scalar_type(-len(listed) - 1))

    def at(self, listed: int, copy: int = 0) -> int:
        """Gives the row of the step at which a listed row runs in one copy of its block."""
        return int(self._start.item(listed) + copy * self._stride.item(listed))

    def extent(self, first: int, last: int) -> tuple[int, int]:
        """Gives the rows of the step from where one listed row first runs to where another last does."""
        ends = [self.at(row, copy) for row in (first, last) for copy in (0, self.copies.item(row) - 1)]
        return min(ends), max(ends)

    @cached_property
    def modules(self) -> int:
        return sum(self.trace.copies_of(module.path) for module in self.trace.modules)

    @cached_property
    def primitives(self) -> list[Primitive]:
        """Lists one for each row of the step. The copies of a block all bear its name."""
        return list(map(self.trace.primitives.__getitem__, self.order.tolist()))


@lru_cache(maxsize=1024)
def gaps_of(rows: Rows, depth: float) -> tuple[Gap, ...]:
    """Tells what is left out of the step if only `depth` blocks of each run are played. It is at least 4."""
    gaps = []
    for block in (block for block in rows.blocks if block.copies + 2 > depth):
        before, skipped = int(depth - 2) // 2, int(block.copies + 2 - depth)
        for span in block.passes:
            edges = sorted(rows.at(span.start, copy) for copy in (before, before + skipped - 1))
            gap = range(edges[0], edges[1] + len(span))
            first, last = rows.extent(span.start, span.stop - 1)
            size = len(span)
            ends = (*range(first - 1, gap.start, size), *range(gap.stop - 1 + size, last + 1, size))
            gaps.append(Gap(gap, skipped, ends))
    return tuple(gaps)


rows_of = lru_cache(maxsize=512)(Rows)
