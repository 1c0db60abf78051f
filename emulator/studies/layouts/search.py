"""Branch and bound: layouts are simulated in the order of their bounds, until none that is left could win."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from emulator.common.errors import InputError
from emulator.common.units import GIB
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.studies.layouts.bounds import Bounds
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.preference import FOR_ROOM, FOR_SIMPLICITY, Merits, preferred
from emulator.studies.layouts.space import OFFLOAD, Space

HOST_BYTES_PER_GPU = 256 * GIB
"""The most that a search offloads. A DGX H100 has 2 TB for its eight GPUs."""
_ROOMY = 0.9
"""A bound on memory below this share of what is usable nearly always means a fit."""
_LONG_SHOTS = 0.3
"""The share of the effort after which it leaves those layouts that their kin show to be unlikely to win."""
_PATIENCE = 4
"""While nothing has been found to fit, the effort may be this many times what was allowed."""
_NO_LAYOUT = (
    "no layout has these settings and divides the global batch. Leave one out, or change --global-batch."
)
_Node = tuple[float, int, float, Layout]
"""The step that it is expected to take, which is at first its bound; a tie-breaker; its bound; and the layout."""


def effort_of(layout: Layout, layers: int) -> int:
    """About how many passes and hooks one simulation plays. It stands for its cost, and repeats exactly."""
    stages = layout.pp * (layout.virtual_stages or 1)
    return stages * min(layout.accumulation, 4 * layout.pp) + 5 * layers // layout.pp + 50


def _without_activations(layout: Layout) -> Layout:
    return layout._replace(recompute=None)


def _kin(layout: Layout) -> Layout:
    """Layouts that differ only in these lose about as much to what their bounds leave out."""
    return layout._replace(
        sequence_parallel=None, tp_overlap=None, overlap=None, recompute=None, fused_loss=None
    )


@dataclass(frozen=True)
class Found:
    layout: Layout
    estimate: Estimate

    @property
    def seconds(self) -> float:
        return self.estimate.step_seconds

    @property
    def merits(self) -> Merits:
        return Merits(self.seconds, self.layout.complexity, self.estimate.close_call)


class Search:
    """Its questions share their bounds and simulations. It does not look for gains below `tolerance`."""

    def __init__(
        self, space: Space, tolerance: float = 0.0, on_effort: Callable[[int], None] | None = None
    ) -> None:
        self.space, self.bounds, self.tolerance, self.on_effort = space, Bounds(space), tolerance, on_effort
        self.spent = self._ruled_out = 0
        self.unexplored = self.promised = math.inf
        """Of the layouts that the last question had no effort left for: the least bound, and the best guess."""
        self._excess: dict[Layout, float] = {}
        """For each kin, the least by which a simulated step was above its bound."""
        self.left_out = Counter[str]()
        self.simulated: dict[Layout, Estimate] = {}
        self._timed, self._too_large = set[Layout](), set[Layout]()
        self._errors: list[InputError] = []
        self._order, self._children, self._weighed = count(), dict[Layout, list[_Node]](), set[Layout]()
        self._roots = self._bounded(space.roots(), 0.0)

    def check_possible(self) -> None:
        """Where nothing was found: refuses the question, unless that was for want of memory."""
        if not self.left_out["memory"]:
            if not self._errors:
                resolve(self.space.asked)  # which names the nearest that can exist
            raise self._errors[0] if self._errors else InputError(_NO_LAYOUT)

    @property
    def considered(self) -> int:
        """Layouts, and whole branches of them, that were bounded and not divided further."""
        nodes = len(self._roots) + sum(map(len, self._children.values())) - len(self._children)
        return nodes + self._ruled_out

    def _bounded(self, layouts: Iterable[Layout], least: float) -> list[_Node]:
        nodes, chosen = [], len(self.space.choices.get("offload", OFFLOAD)) > 1
        for layout in (pending := list(layouts)):
            try:
                bound = self.bounds.of(layout)
            except InputError as error:  # such as recomputation in a model without repeated blocks
                self._errors.append(error)
                cause = "invalid"
            else:
                if bound.bytes <= self.bounds.usable and not (
                    chosen and bound.host_bytes > HOST_BYTES_PER_GPU
                ):
                    seconds = max(least, bound.seconds)
                    nodes.append((seconds, next(self._order), seconds, layout))
                    continue
                cause = "memory"
            self.left_out[cause] += 1
            self._ruled_out += 1
            pending += self.space.heavier(layout)
        return nodes

    def fastest(
        self,
        effort: float = math.inf,
        limit: float = math.inf,
        among: Callable[[Layout], bool] | None = None,
        insist: bool = True,
        roomy: bool = False,
    ) -> Found | None:
        """Of those that fit and take under `limit` seconds a step. It simulates no more once `effort` is spent.

        To `insist` is to go on if only memory has stood in the way, with the layouts that leave more room.
        With `roomy`, a close call counts as too large.
        What `among` refuses while it is partly undecided, it must refuse however it is completed.
        """
        heap = [node for node in self._roots if node[0] < limit and (not among or among(node[3]))]
        heapq.heapify(heap)
        best, started, room = None, self.spent, 0.0
        self.unexplored = self.promised = math.inf

        def divide(layout: Layout, bound: float) -> None:
            if layout not in self._children:
                below = self.space.heavier(layout) if layout.recompute else self.space.children(layout)
                self._children[layout] = self._bounded(below, bound)
            for node in self._children[layout]:
                if node[0] < limit and (not among or among(node[3])):
                    heapq.heappush(heap, node)

        while heap:
            guess, order, bound, layout = heapq.heappop(heap)
            if bound >= limit * (1 - self.tolerance * bool(best)):
                continue
            if layout.recompute is None:
                divide(layout, bound)
                continue
            if self._outdone(layout, limit):
                continue
            if (later := bound + self._excess.get(_kin(layout), 0.0)) > guess and layout not in self._timed:
                heapq.heappush(heap, (later, order, bound, layout))
                continue
            least, spent = self.bounds.of(layout).bytes, self.spent - started
            if spent > effort * (1 if guess < limit else _LONG_SHOTS) and layout not in self.simulated:
                self.unexplored, self.promised = min(self.unexplored, bound), min(self.promised, guess)
                patience = _PATIENCE * max(effort, 2 * effort_of(layout, self.bounds.layers))
                if best or not (insist and room) or spent > patience:
                    self.unexplored = min([self.unexplored, *(node[2] for node in heap)])
                    break
                if least > room:
                    divide(layout, bound)
                    continue
            if not (estimate := self._estimate(layout)):
                divide(layout, bound)
                continue
            # Memory is the quicker to simulate, so it goes first where it is in doubt.
            if least < _ROOMY * self.bounds.usable and (best or not room) and self._seconds(layout) >= limit:
                continue
            if not self._fits(layout):
                room = least * self.bounds.usable / estimate.memory.most if estimate.memory else 0.0
                divide(layout, bound)
            elif roomy and estimate.close_call:
                divide(layout, bound)
            elif self._seconds(layout) < limit:
                best, limit = Found(layout, estimate), estimate.step_seconds
        return best

    def _outdone(self, layout: Layout, limit: float) -> bool:
        """Offloading only adds time to a layout that was already too slow.

        And saving activations does not help one that is too large without any.
        """
        lighter = layout._replace(offload="none")
        slow = lighter != layout and lighter in self._timed and self._seconds(lighter) >= limit
        return slow or _without_activations(layout) in self._too_large

    def _estimate(self, layout: Layout) -> Estimate | None:
        if layout not in self.simulated:
            try:
                self.simulated[layout] = Estimate(resolve(self.space.scenario(layout)))
            except InputError as error:
                self._errors.append(error)
        return self.simulated.get(layout)

    def _spend(self, layout: Layout, done: set[Layout], share: float) -> bool:
        """False if that was done before."""
        if layout in done:
            return False
        done.add(layout)
        self.spent += round(share * effort_of(layout, self.bounds.layers))
        if self.on_effort:
            self.on_effort(self.spent)
        return True

    def _seconds(self, layout: Layout) -> float:
        seconds = self.simulated[layout].step_seconds
        if self._spend(layout, self._timed, 1.0):
            excess, kin = seconds - self.bounds.of(layout).seconds, _kin(layout)
            self._excess[kin] = min(excess, self._excess.get(kin, excess))
        return seconds

    def _fits(self, layout: Layout) -> bool:
        estimate = self.simulated[layout]
        if self._spend(layout, self._weighed, 0.5) and (memory := estimate.memory) and not memory.fits:
            self.left_out["memory"] += 1
            if memory.most - memory.fullest.parts["activations"] > memory.usable:
                self._too_large.add(_without_activations(layout))
        return estimate.fits

    def choice(
        self, fastest: Found, effort: float, complexity: Callable[[Layout], int] = attrgetter("complexity")
    ) -> list[Found]:
        """Looks for safer and simpler layouts near the fastest, and gives them all with the preferred one first."""
        found, last = [fastest], self.spent + effort
        if fastest.estimate.close_call:
            found += filter(None, [self.fastest(effort / 2, FOR_ROOM * fastest.seconds, None, False, True)])
        limit = min(FOR_SIMPLICITY * found[-1].seconds, FOR_ROOM * fastest.seconds)
        roomy = not found[-1].estimate.close_call

        def is_simpler(layout: Layout) -> bool:
            return complexity(layout) < complexity(found[-1].layout)

        while simpler := self.fastest(min(effort / 3, last - self.spent), limit, is_simpler, False, roomy):
            found.append(simpler)
        first = preferred(found, lambda own: own.merits._replace(complexity=complexity(own.layout)))
        return sorted(found, key=lambda own: own is not first)
