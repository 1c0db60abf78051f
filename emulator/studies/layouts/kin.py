"""What the layouts that were simulated say of similar ones: by how much those will miss their floors."""

from __future__ import annotations

from collections.abc import Hashable

from emulator.prediction.estimate import Estimate
from emulator.studies.layouts.layout import Layout

_USUAL_HOST = 0.1
"""A step that waits for the host for more than this share says little of layouts with other kernels."""


def _kin(layout: Layout) -> dict[Hashable, float]:
    """Gives ever smaller groups of a layout's kin, each with the part of their gap that it is expected to share."""
    kind = layout.framework, layout.pp_schedule
    joining = layout.strategy, layout.sharding, layout.overlap
    shape = kind, layout.pp, layout.offload, layout.virtual_stages if layout.pp > 1 else joining
    return {
        None: 0.5,
        kind: 0.6,
        shape: 0.85,
        (shape, layout.sharding, layout.tp, layout.ep, layout.accumulation): 1.0,
    }


def _twins(layout: Layout) -> Hashable:
    """Twins launch the same kernels in the same order, so they also wait alike for the host."""
    return [*_kin(layout)][-1], layout.batch_per_gpu, layout.recompute


def _holding(layout: Layout) -> Hashable:
    """The floors on memory see nearly all that the other fields change."""
    return layout._replace(overlap=None, tp_overlap=None, offload=None, recompute=None, fused_loss=None)


class Gaps:
    """Keeps, for each group of kin, the least by which a simulation was above its floor."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}
        self._bytes: dict[Hashable, float] = {}

    def note_step(self, layout: Layout, estimate: Estimate, floor: float) -> None:
        offload = estimate.phases["offload"].seconds if "offload" in estimate.phases else 0.0
        waits = estimate.resources["host"] - offload > _USUAL_HOST * estimate.step_seconds
        gap = max(0.0, estimate.step_seconds - floor)
        for group in (_twins(layout), *(() if waits else _kin(layout))):
            self._seconds[group] = min(gap, self._seconds.get(group, gap))

    def note_memory(self, layout: Layout, gap: float) -> None:
        for group in (_holding(layout), (layout.framework, layout.pp_schedule)):
            self._bytes[group] = min(gap, self._bytes.get(group, gap))

    def seconds(self, layout: Layout | None) -> float:
        """Gives the gap to expect of a whole layout, or without one, of any branch."""
        groups = _kin(layout) | {_twins(layout): 1.0} if layout else {None: 0.5}
        return max(trust * self._seconds.get(group, 0.0) for group, trust in groups.items())

    def bytes(self, layout: Layout, roughly: bool) -> float:
        """Only the nearest kin count, unless a rough guess will do."""
        rough = self._bytes.get((layout.framework, layout.pp_schedule), 0.0) * roughly
        return max(rough, 0.8 * self._bytes.get(_holding(layout), 0.0))
