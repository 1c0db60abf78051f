"""What the layouts that were simulated say of similar ones: by how much those will miss their floors."""

from __future__ import annotations

from collections.abc import Hashable

from emulator.prediction.estimate import Estimate
from emulator.studies.layouts.layout import Layout

_USUAL_HOST = 0.05
"""The share of a step that waits for the host even where the host keeps ahead."""


def _groups(layout: Layout) -> dict[Hashable, float]:
    """Gives ever smaller groups of a layout's kin, each with the part of their gap that it is expected to share."""
    kind, joining = (layout.framework, layout.pp_schedule), (layout.strategy, layout.sharding, layout.overlap)
    shape = kind, layout.pp, layout.offload, layout.virtual_stages if layout.pp > 1 else joining
    twins = shape, joining, layout.tp, layout.sequence_parallel, layout.ep, layout.accumulation
    return {None: 0.5, kind: 0.6, shape: 0.85, twins: 1.0}


def _launching(layout: Layout) -> Hashable:
    """Layouts that agree in these launch the same kernels, and so wait alike for the host."""
    return layout.framework, layout.degrees, layout.batch_per_gpu, layout.recompute


def _holding(layout: Layout) -> Hashable:
    """The floors on memory see nearly all that the other fields change."""
    return layout._replace(overlap=None, tp_overlap=None, offload=None, recompute=None, fused_loss=None)


class Gaps:
    """Keeps, for each group of kin, the least by which a simulation was above its floor."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}
        self._bytes: dict[Hashable, float] = {}

    def note_step(self, layout: Layout, estimate: Estimate, floor: float) -> None:
        gap = max(0.0, estimate.step_seconds - floor)
        offload = estimate.phases["offload"].seconds if "offload" in estimate.phases else 0.0
        waiting = min(
            gap, max(0.0, estimate.resources["host"] - offload - _USUAL_HOST * estimate.step_seconds)
        )
        for group, seconds in (
            dict.fromkeys(_groups(layout), gap - waiting) | {_launching(layout): waiting}
        ).items():
            self._seconds[group] = min(seconds, self._seconds.get(group, seconds))

    def note_memory(self, layout: Layout, gap: float) -> None:
        for group in (_holding(layout), (layout.framework, layout.pp_schedule)):
            self._bytes[group] = min(gap, self._bytes.get(group, gap))

    def seconds(self, layout: Layout | None) -> float:
        """Gives the gap to expect of a whole layout, or without one, of any branch."""
        groups = _groups(layout) | {_launching(layout): 0.85} if layout else {None: 0.5}
        return max(trust * self._seconds.get(group, 0.0) for group, trust in groups.items())

    def bytes(self, layout: Layout, roughly: bool) -> float:
        """Only the nearest kin count, unless a rough guess will do."""
        rough = self._bytes.get((layout.framework, layout.pp_schedule), 0.0) * roughly
        return max(rough, 0.8 * self._bytes.get(_holding(layout), 0.0))
