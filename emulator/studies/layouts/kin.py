"""What the layouts that were simulated say of similar ones: by how much those will miss their floors."""

from __future__ import annotations

from collections.abc import Hashable

from emulator.prediction.estimate import Estimate
from emulator.studies.layouts.layout import Layout

_USUAL_HOST = 0.1
"""A step that waits for the host for more than this share says little of layouts with other kernels."""


def _kin(layout: Layout) -> tuple[Hashable, ...]:
    """Gives ever smaller groups of a layout's kin. The last are twins, which launch the same kernels."""
    kind = layout.framework, layout.pp_schedule
    # What a floor misses depends most on a pipeline's stages, and without one, on how the replicas are joined.
    joining = layout.strategy, layout.sharding, layout.overlap, layout.tp, layout.ep
    shape = kind, layout.pp, layout.offload, layout.virtual_stages if layout.pp > 1 else joining
    siblings = shape, layout.sharding, layout.tp, layout.ep, layout.accumulation
    return None, kind, shape, siblings, (siblings, layout.batch_per_gpu, layout.recompute)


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
        gap, groups = max(0.0, estimate.step_seconds - floor), _kin(layout)
        for group in groups:
            if group in self._seconds or group == groups[-1] or not waits:
                self._seconds[group] = min(gap, self._seconds.get(group, gap))

    def note_memory(self, layout: Layout, gap: float) -> None:
        for group in (_holding(layout), (layout.framework, layout.pp_schedule)):
            self._bytes[group] = min(gap, self._bytes.get(group, gap))

    def seconds(self, layout: Layout | None, haste: float) -> float:
        """Gives the gap to expect of a whole layout, or of any branch. Distant kin count only in `haste`, up to 1."""
        shares = 0.5 * haste, 0.6 * haste, 0.85 * min(1.0, 2 * haste), 1.0, 1.0
        groups = _kin(layout) if layout else [None]
        gaps = (self._seconds.get(group, 0.0) for group in groups)
        return max(share * gap for share, gap in zip(shares, gaps, strict=False))

    def bytes(self, layout: Layout, roughly: bool) -> float:
        """Only the nearest kin count, unless a rough guess will do."""
        rough = self._bytes.get((layout.framework, layout.pp_schedule), 0.0) * roughly
        return max(rough, 0.8 * self._bytes.get(_holding(layout), 0.0))
