"""Keeps a model's like blocks as repeats wherever a schedule treats them alike, so that trying it is quick."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import cache
from itertools import groupby, islice

from emulator.strategies.simulate import DEPTHS
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import lineage, outermost
from emulator.trace.repeats import regrouped, unrolled
from emulator.trace.schema import Trace, repeats_of

Entries = Iterable[tuple[str, Hashable]]
"""Layers of the unrolled model, each with what is said of it."""


class Runs:
    def __init__(self, model: Trace) -> None:
        repeats, listed = repeats_of(model), iter(repeated_blocks(unrolled(model)))
        runs = {block: list(islice(listed, repeats.get(block, 1))) for block in repeated_blocks(model)}
        self._copies = {block: runs[block] for block in repeats} if repeats.keys() <= runs.keys() else {}
        self._origin = {copy: block for block, copies in self._copies.items() for copy in copies}
        self._around = {outer for copy in self._origin for outer in lineage(copy) if outer != copy}
        self._regrouped = cache(lambda counts: regrouped(model, dict(counts)))

    def kind(self, layer: str) -> tuple[str, str]:
        """Gives what the copies of a layer have in common: the repeated block, and the path within it."""
        copy = outermost(layer, self._origin)
        return (self._origin[copy], layer[len(copy) :]) if copy else ("", layer)

    def allow(self, entries: Entries) -> bool:
        """An entry for a module that holds repeated blocks needs them all listed."""
        return bool(self._copies) and self._around.isdisjoint(layer for layer, _ in entries)

    def _groups(self, entries: Entries) -> list[tuple[str, Hashable, list[str]]]:
        """Gives each stretch of copies that are treated alike: its block, what is said of it, and the copies."""
        said: dict[str, frozenset[Hashable]] = defaultdict(frozenset)
        for layer, value in entries:
            said[outermost(layer, self._origin) or ""] |= {(self.kind(layer), value)}
        return [("", said[""], [])] + [
            (block, treatment, list(alike))
            for block, copies in self._copies.items()
            for treatment, alike in groupby(copies, said.__getitem__)
        ]

    def fold(self, entries: Entries) -> tuple[Trace, dict[str, str]]:
        """Gives a trace in which the first of each stretch stands for it all, and for each other copy, its first."""
        groups = self._groups(entries)
        counts = tuple(
            (block, tuple(len(alike) for own, _, alike in groups if own == block)) for block in self._copies
        )
        return self._regrouped(counts), {copy: alike[0] for _, _, alike in groups for copy in alike[1:]}

    def pattern(self, entries: Entries) -> Hashable:
        """Schedules of one pattern take equally long: they only move blocks between long, like stretches."""
        groups = self._groups(entries)
        totals = Counter((block, treatment) for block, treatment, alike in groups for _ in alike)
        order = tuple((block, treatment, min(len(alike), DEPTHS[0])) for block, treatment, alike in groups)
        return order, frozenset(totals.items())
