"""A best-first search of the tree of layouts, which simulates only the few that promise to win."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from emulator.common.errors import InputError
from emulator.common.units import GIB
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario
from emulator.studies.layouts.bounds import Bound, Bounds
from emulator.studies.layouts.kin import Gaps
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.preference import FOR_ROOM, FOR_SIMPLICITY, PER_POINT, Merits
from emulator.studies.layouts.space import OFFLOAD, Space

HOST_BYTES_PER_GPU = 256 * GIB
"""The most that a search offloads. A DGX H100 has 2 TB for its eight GPUs."""
THOROUGH, QUICK = 4_000, 1_000
"""The effort that a gain of 1% is worth, in the units of `Search.effort_of`."""
_EXACT, _MOST = 0.25, 8
"""In multiples of that effort: a search guesses nothing until it has spent the first, and gives up at the second."""
_ROOMY, _NARROWLY = 0.9, 1.06
"""Of the usable memory: a floor below the first nearly always fits, and a need below the second nearly does."""
_NO_LAYOUT = (
    "no layout has these settings and divides the global batch. Leave one out, or change --global-batch."
)
Filter = Callable[[Layout], bool]
Points = Callable[[Layout], int]


class Found(NamedTuple):
    layout: Layout
    estimate: Estimate
    space: Space

    @property
    def asked(self) -> Scenario:
        """This is the question with the fewest changes that give the layout."""
        return self.space.asked.updated(**self.space.changes(self.layout))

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
        self.spent, self.left_out, self._gaps = 0, Counter[str](), Gaps()
        self.promised = math.inf
        """The shortest step expected of any layout that the search gave up on."""
        self.floors = dict.fromkeys(space.roots(), 0.0)
        self.bounded: dict[Layout, Bound] = {}
        self.simulated: dict[Layout, Estimate] = {}
        self._whole, self._timed, self._fitting = set[Layout](), set[Layout](), set[Layout]()
        self._errors: list[InputError] = []

    def effort_of(self, layout: Layout) -> int:
        """Counts about how many passes a simulation plays, and its tracing. Unlike its time, that repeats exactly."""
        stages = layout.pp * (layout.virtual_stages or 1)
        return stages * min(layout.accumulation, 4 * layout.pp) + (400 if layout.pp > 1 else 200)

    def check_possible(self) -> None:
        """Refuses a question for which nothing was found, unless that was for want of memory."""
        if not self.left_out["memory"]:
            if not self._errors:
                resolve(self.space.asked)  # which names the nearest that can exist
            raise self._errors[0] if self._errors else InputError(_NO_LAYOUT)

    def choice(
        self, fastest: Found, among: Filter | None = None, points: Points = attrgetter("complexity")
    ) -> Found:
        """Gives the layout to recommend, which may be a little slower in order to be safer or simpler."""
        most = FOR_ROOM * fastest.seconds
        safe = self.fastest(most, among, roomy=True) if fastest.estimate.close_call else fastest
        limit = min(most, FOR_SIMPLICITY * (safe or fastest).seconds)
        return self.fastest(limit, among, bool(safe), points) or fastest

    def fastest(
        self,
        limit: float = math.inf,
        among: Filter | None = None,
        roomy: bool = False,
        points: Points | None = None,
    ) -> Found | None:
        """Finds the fastest layout that fits and takes under `limit` seconds a step.

        What `among` refuses, it must refuse however it is completed, and with more recomputation or offload too.
        With `roomy`, a close call counts as too large. Each of a layout's `points` of complexity counts as time.
        """
        started, order, heap = self.spent, count(), list[tuple[float, int, Layout]]()
        room = self.bounds.usable * (1 - roomy * self.space.setup.constants.overhead["close_call_share"])

        def push(layouts: Iterable[Layout]) -> None:
            for layout in layouts:
                # A branch has no micro-batch until it has a kind of recomputation, so it cannot be judged before.
                wanted = self.floors[layout] < limit and (not among or not layout.recompute or among(layout))
                # Half of what the earlier questions cost counts against this one.
                if wanted and (seconds := self._ranked(layout, self.spent - started // 2)) < limit:
                    handicap = PER_POINT ** points(layout) if points else 1.0
                    heapq.heappush(heap, (seconds * handicap, next(order), layout))

        push(self.floors)
        while heap:
            layout, spent = heapq.heappop(heap)[2], self.spent
            tired = spent - started > _MOST * self.effort
            if self._is_cramped(layout, room, tired):
                push(self._opened(self.space.heavier(layout), self.floors[layout]))
            elif layout in self._timed and layout in self._fitting:
                return Found(layout, self.simulated[layout], self.space)
            elif tired and layout not in self._timed and (limit < math.inf or self._timed & self._fitting):
                self.promised = min(self.promised, self._ranked(layout, 0))
            else:
                push(self._refined(layout))
            if self.spent > spent:  # which changes what is expected of the others
                waiting, heap = heap, []
                push(entry[2] for entry in waiting)
        return None

    def _ranked(self, layout: Layout, spent: int) -> float:
        """Gives the step to expect. The more that a question has cost, the more a layout must promise."""
        if layout in self._timed or self.spent < _EXACT * self.effort:
            return self.floors[layout]
        whole = layout in self._whole
        cost = (spent + whole * self.effort_of(layout)) / self.effort
        gap = self._gaps.seconds(layout if whole else None, haste=min(1.0, cost / 3))
        return (self.floors[layout] + gap) * (1 + cost / 100)

    def _is_cramped(self, layout: Layout, room: float, roughly: bool) -> bool:
        """Tells whether a whole layout is known to need more than `room`, or expected to."""
        if layout in self._fitting:
            return room < self.bounds.usable and self.simulated[layout].close_call
        gap = self._gaps.bytes(layout, roughly) * (self.spent >= _EXACT * self.effort)
        return layout in self._whole and self.bounded[layout].bytes + gap > room

    def _refined(self, layout: Layout) -> list[Layout]:
        """Takes the next closer look at a node, and gives the open nodes that then stand in its place."""
        try:
            if layout not in self.bounded:
                return self._bound(layout)
            if layout not in self._whole:
                return self._opened(self.space.children(layout), self.floors.pop(layout))
            if layout not in self.simulated:
                self.simulated[layout] = Estimate(resolve(self.space.scenario(layout)))
        except InputError as error:  # such as recomputation in a model without repeated blocks
            self._errors.append(error)
            self.bounded.setdefault(layout, Bound(math.inf))
            return self._ruled_out(layout, "invalid")
        # Memory is the quicker to simulate, so it goes first where it is in doubt.
        in_doubt = self.bounded[layout].bytes + self._gaps.bytes(layout, True) > _ROOMY * self.bounds.usable
        in_doubt |= self.spent > _MOST * self.effort  # it can give up only once something is known to fit
        if layout not in self._fitting and (in_doubt or layout in self._timed):
            return self._weigh(layout)
        self._gaps.note_step(layout, self.simulated[layout], self.floors[layout])
        self.floors[layout] = self.simulated[layout].step_seconds
        self._timed.add(layout)
        self._spend(self.effort_of(layout))
        return [layout]

    def _bound(self, layout: Layout) -> list[Layout]:
        bound = self.bounded[layout] = self.bounds.of(layout)
        self.floors[layout] = max(self.floors[layout], bound.seconds)
        chosen = len(self.space.choices.get("offload", OFFLOAD)) > 1
        if bound.bytes > self.bounds.usable or (chosen and bound.host_bytes > HOST_BYTES_PER_GPU):
            return self._ruled_out(layout, "memory")
        self._whole.update([layout] * self.space.is_whole(layout))
        return [layout]

    def _weigh(self, layout: Layout) -> list[Layout]:
        estimate = self.simulated[layout]
        if estimate.memory:
            self._gaps.note_memory(layout, estimate.memory.needed - self.bounded[layout].bytes)
        self._spend(self.effort_of(layout) // 4)
        if not estimate.fits:
            narrowly = estimate.memory and estimate.memory.needed < _NARROWLY * self.bounds.usable
            spread = self._opened(self.space.spread(layout) if narrowly else (), self.floors[layout])
            return self._ruled_out(layout, "memory") + spread
        self._fitting.add(layout)
        return [layout]

    def _ruled_out(self, layout: Layout, cause: str) -> list[Layout]:
        self.left_out[cause] += 1
        return self._opened(self.space.heavier(layout), self.floors.pop(layout))

    def _opened(self, layouts: Iterable[Layout], floor: float) -> list[Layout]:
        new = [layout for layout in layouts if layout not in self.floors and layout not in self.bounded]
        self.floors |= {layout: max(floor, self.bounds.untraced(layout)) for layout in new}
        return new

    def _spend(self, effort: int) -> None:
        self.spent += effort
        if self.on_effort:
            self.on_effort(self.spent)
