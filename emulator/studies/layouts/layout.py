"""A layout: the settings that decide a job's time and memory, but not what it learns."""

from __future__ import annotations

from typing import Any, NamedTuple

from emulator.frameworks import framework_of
from emulator.scenario.completed import Completed

_RULES: dict[str, dict[object, int]] = {
    "strategy": {"dp": 1, "zero1": 1, "zero2": 2, "zero3": 2, "fsdp": 2},
    "sharding": {"hybrid": 1},
    "offload": {"optimizer": 3, "all": 4},
    "pp_schedule": {"interleaved": 1, "zero-bubble": 2},
    "recompute": {"selective": 1, "full": 1},
    "tp_overlap": {True: 1},
    "fused_loss": {True: 1},
}
_DEGREES = {"tp": 2, "pp": 3, "cp": 3, "ep": 2}


class Layout(NamedTuple):
    """Each field is the scenario's field of the same name. None is still undecided, or does not apply."""

    framework: str
    strategy: str
    batch_per_gpu: int
    accumulation: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool | None = None
    tp_overlap: bool | None = None
    sharding: str | None = None
    overlap: bool | None = None
    offload: str | None = None
    pp_schedule: str | None = None
    virtual_stages: int | None = None
    recompute: str | None = None
    fused_loss: bool | None = None

    @classmethod
    def of(cls, full: Completed) -> Layout:
        given: dict[str, Any] = {name: getattr(full, name) for name in cls._fields}
        return cls(**given)._replace(offload=full.offloaded_state)

    def but(self, **changes: Any) -> Layout:
        return self._replace(**changes)

    def decided(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def root(self) -> Layout:
        """Keeps the framework, the strategy and how each layer is split."""
        later = ("sharding", "overlap", "offload", "pp_schedule", "virtual_stages", "recompute")
        return self.but(pp=1, batch_per_gpu=1, accumulation=1, **dict.fromkeys(later))

    @property
    def degrees(self) -> tuple[int, ...]:
        return self.tp, self.pp, self.cp, self.ep

    @property
    def family(self) -> tuple[object, ...]:
        """Layouts of one family differ only in details, so a list of alternatives shows one of each."""
        return self.framework, self.degrees, self.strategy if max(self.degrees) == 1 else None

    @property
    def complexity(self) -> int:
        """This counts roughly what must be set up and can go wrong. Deciding more never lowers it."""
        degrees = sum(points for name, points in _DEGREES.items() if getattr(self, name) > 1)
        spec = framework_of(self.framework)
        overlap = spec.engine != "torch" and bool(self.overlap)
        others = sum(points.get(getattr(self, name), 0) for name, points in _RULES.items())
        return degrees + others + (not spec.trainer) + overlap + (self.accumulation > 1)
