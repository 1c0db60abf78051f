"""A best-first search of the tree of layouts, which simulates only the few that promise to win."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from emulator.common.errors import InputError
from emulator.common.units import GIB
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.studies.layouts.bounds import Bound, Bounds
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.preference import FOR_ROOM, FOR_SIMPLICITY, PER_POINT, Merits
from emulator.studies.layouts.space import OFFLOAD, Space

HOST_BYTES_PER_GPU = 256 * GIB
"""The most that a search offloads. A DGX H100 has 2 TB for its eight GPUs."""
THOROUGH, QUICK = 4_000, 1_000
"""The effort that a gain of 1% is worth, in the units of `effort_of`."""
_MOST_EFFORT = 8
"""One question takes at most this many times that effort, whatever is left to gain."""
_TRUST = (0.5, 0.6, 0.85, 1.0, 0.85)
"""For each of `_kin`: how much of what one layout lost beyond its floor another is expected to lose too."""
_USUAL_HOST = 0.05
_ROOMY = 0.9
"""A floor on memory below this share of what is usable nearly always means a fit."""
Filter = Callable[[Layout], bool]
_NO_LAYOUT = (
    "no layout has these settings and divides the global batch. Leave one out, or change --global-batch."
)


def effort_of(layout: Layout, layers: int) -> int:
    """Counts about how many passes and hooks one simulation plays. Unlike its time, that repeats exactly."""
    stages = layout.pp * (layout.virtual_stages or 1)
    return stages * min(layout.accumulation, 4 * layout.pp) + 5 * layers // layout.pp + 150


def _kin(layout: Layout) -> tuple[Hashable, ...]:
    """Gives ever smaller groups that a layout belongs to. The smaller, the more alike are their floors' gaps."""
    kind = layout.framework, layout.pp_schedule
    joining = layout.strategy, layout.sharding, layout.overlap
    shape = kind, layout.pp, layout.offload, layout.virtual_stages if layout.pp > 1 else joining
    twins = shape, joining, layout.tp, layout.sequence_parallel, layout.ep, layout.accumulation
    return (), kind, shape, twins, (layout.framework, layout.degrees, layout.batch_per_gpu, layout.recompute)


class Found(NamedTuple):
    layout: Layout
    estimate: Estimate

    @property
    def seconds(self) -> float:
        return self.estimate.step_seconds

    @property
    def merits(self) -> Merits:
        return Merits(self.seconds, self.layout.complexity, self.estimate.close_call)


class Search:
    """Each open node of the tree has a floor on its step, which rises as the search looks closer.

    A node starts with its parent's floor, and is then bounded. A branch is then replaced by its children, and a
    whole layout is simulated. The questions that are put to one search share all this.
    """

    def __init__(self, space: Space, effort: float, on_effort: Callable[[int], None] | None = None) -> None:
        self.space, self.bounds, self.effort, self.on_effort = space, Bounds(space), effort, on_effort
        self.spent, self.left_out = 0, Counter[str]()
        self.simulated: dict[Layout, Estimate] = {}
        self.promised = math.inf
        """The shortest step expected of any layout that the last question had no effort left for."""
        self._open = dict.fromkeys(space.roots(), 0.0)
        self._bounds: dict[Layout, Bound] = {}
        self._timed, self._fitting = set[Layout](), set[Layout]()
        self._gaps: dict[Hashable, float] = {}
        """For each group of kin, the least by which a simulated step was above its floor."""
        self._room = self.bounds.usable
        """The floor on memory from which on a layout is expected not to fit."""
        self._errors: list[InputError] = []

    @property
    def considered(self) -> int:
        """Counts the layouts, and whole branches of them, that were bounded."""
        return len(self._bounds)

    @property
    def least_seconds(self) -> float:
        """No layout of the space has a shorter step."""
        return min(self._open.values(), default=math.inf)

    def check_possible(self) -> None:
        """Refuses a question for which nothing was found, unless that was for want of memory."""
        if not self.left_out["memory"]:
            if not self._errors:
                resolve(self.space.asked)  # which names the nearest that can exist
            raise self._errors[0] if self._errors else InputError(_NO_LAYOUT)

    def fastest(
        self,
        limit: float = math.inf,
        among: Filter | None = None,
        roomy: bool = False,
        complexity: Callable[[Layout], int] | None = None,
    ) -> Found | None:
        """Finds the fastest layout that fits and takes under `limit` seconds a step.

        What `among` refuses, it must refuse however it is completed, and with more recomputation or offload too.
        With `roomy`, a close call counts as too large.
        """
        effort, started, order = self.effort, self.spent, count()
        self.promised = math.inf

        def rank(layout: Layout) -> float:
            """The more that the question has cost, the more a layout must promise in order to be simulated."""
            if layout in self._timed:
                return self._open[layout]
            if self.spent < self.effort / 4:  # a small search is exact
                return self._open[layout]
            cost = self.spent - started + effort_of(layout, self.bounds.layers) * self.space.is_whole(layout)
            return self._expected(layout) * (1 + cost / effort / 100)

        def entries(layouts: Iterable[Layout]) -> list[tuple[float, int, Layout]]:
            ranks = ((rank(layout), layout) for layout in layouts if self._open[layout] < limit)
            return [
                (seconds * PER_POINT ** (complexity(layout) if complexity else 0), next(order), layout)
                for seconds, layout in ranks
                if seconds < limit
            ]

        def wanted(layout: Layout) -> bool:
            # A branch has no micro-batch until it has a kind of recomputation.
            return not (among and layout.recompute) or among(layout)

        heapq.heapify(heap := entries(filter(wanted, self._open)))
        while heap:
            layout, spent = heapq.heappop(heap)[2], self.spent
            if layout in self._fitting and roomy and self.simulated[layout].close_call:
                continue
            if layout in self._fitting and layout in self._timed:
                return Found(layout, self.simulated[layout])
            tired = spent - started > _MOST_EFFORT * effort
            if tired and layout not in self._timed and (limit < math.inf or self._timed & self._fitting):
                self.promised = min(self.promised, self._expected(layout))
                continue
            for entry in entries(filter(wanted, self._refined(layout, tired))):
                heapq.heappush(heap, entry)
            if self.spent > spent:
                heapq.heapify(heap := entries(layout for _, _, layout in heap))
        return None

    def _expected(self, layout: Layout) -> float:
        """Adds to a node's floor some of what its nearest simulated kin lost beyond theirs."""
        groups = _kin(layout)[: None if self.space.is_whole(layout) else 1]
        gaps = (trust * self._gaps.get(group, 0.0) for trust, group in zip(_TRUST, groups, strict=False))
        return self._open[layout] + max(gaps)

    def _refined(self, layout: Layout, tired: bool) -> list[Layout]:
        """Takes the next closer look at a node, and gives the open nodes that then stand in its place."""
        try:
            if layout not in self._bounds:
                return self._bounded(layout)
            if not self.space.is_whole(layout):
                return self._opened(self.space.children(layout), self._open.pop(layout))
            if layout not in self.simulated:
                if tired and self._bounds[layout].bytes > self._room:
                    return self._too_large(layout, self.space.heavier(layout))
                self.simulated[layout] = Estimate(resolve(self.space.scenario(layout)))
        except InputError as error:  # such as recomputation in a model without repeated blocks
            self._errors.append(error)
            self.left_out["invalid"] += 1
            return self._opened(self.space.heavier(layout), self._open.pop(layout))
        # Memory is the quicker to simulate, so it goes first where it is in doubt.
        in_doubt = self._bounds[layout].bytes > _ROOMY * self._room
        if layout not in self._fitting and (in_doubt or layout in self._timed):
            return self._weighed(layout)
        return self._clocked(layout)

    def _opened(self, layouts: Iterable[Layout], floor: float) -> list[Layout]:
        self._open |= (opened := dict.fromkeys(layouts, floor))
        return list(opened)

    def _too_large(self, layout: Layout, heavier: Iterable[Layout]) -> list[Layout]:
        self.left_out["memory"] += 1
        return self._opened(heavier, self._open.pop(layout))

    def _bounded(self, layout: Layout) -> list[Layout]:
        bound = self._bounds[layout] = self.bounds.of(layout)
        self._open[layout] = max(self._open[layout], bound.seconds)
        if bound.host_bytes > HOST_BYTES_PER_GPU and len(self.space.choices.get("offload", OFFLOAD)) > 1:
            return self._too_large(layout, ())
        if bound.bytes > self.bounds.usable:
            return self._too_large(layout, self.space.heavier(layout))
        return [layout]

    def _weighed(self, layout: Layout) -> list[Layout]:
        estimate, heavier = self.simulated[layout], self.space.heavier(layout)
        self._spend(effort_of(layout, self.bounds.layers) // 4)
        if not (memory := estimate.memory) or estimate.fits:
            self._fitting.add(layout)
            return [layout, *self._opened(heavier if estimate.close_call else (), self._open[layout])]
        self._room = min(self._room, self._bounds[layout].bytes * memory.usable / memory.needed)
        if memory.most - memory.fullest.parts["activations"] > memory.usable:  # no recomputation can help
            heavier = [other for other in heavier if other.recompute == layout.recompute]
        return self._too_large(layout, heavier)

    def _clocked(self, layout: Layout) -> list[Layout]:
        estimate = self.simulated[layout]
        gap = max(0.0, estimate.step_seconds - self._open[layout])
        # A wait for the host says something only of layouts that launch the same kernels.
        offload = estimate.phases["offload"].seconds if "offload" in estimate.phases else 0.0
        waiting = min(
            gap, max(0.0, estimate.resources["host"] - offload - _USUAL_HOST * estimate.step_seconds)
        )
        *others, launching = _kin(layout)
        for group, lost in (dict.fromkeys(others, gap - waiting) | {launching: waiting}).items():
            self._gaps[group] = min(lost, self._gaps.get(group, lost))
        self._open[layout] = estimate.step_seconds
        self._timed.add(layout)
        self._spend(effort_of(layout, self.bounds.layers))
        return [layout]

    def _spend(self, effort: int) -> None:
        self.spent += effort
        if self.on_effort:
            self.on_effort(self.spent)

    def choice(
        self,
        fastest: Found,
        complexity: Callable[[Layout], int] = attrgetter("complexity"),
        among: Filter | None = None,
    ) -> Found:
        """Gives the layout to recommend, which may be a little slower in order to be safer or simpler."""
        safe = (
            self.fastest(FOR_ROOM * fastest.seconds, among, roomy=True)
            if fastest.estimate.close_call
            else fastest
        )
        limit = min(FOR_SIMPLICITY * (safe or fastest).seconds, FOR_ROOM * fastest.seconds)
        return self.fastest(limit, among, bool(safe), complexity) or fastest
