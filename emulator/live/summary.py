"""What a live emulation tells its user."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from emulator.prediction.predict import Prediction

Mode = Literal["time", "actual"]
OutOfMemory = Literal["warn", "raise"]

NOTHING_COMPUTED = "In time mode nothing is computed: losses, accuracies and saved weights mean nothing."


class EmulationWarning(UserWarning):
    """The emulation differs from the real thing in a way that its user should know."""


class NotEmulatedError(RuntimeError):
    """The script asked for a part of CUDA that has no stand-in."""

    def __init__(self, name: str, fix: str = "Leave it out of emulated runs.") -> None:
        super().__init__(f"{name} is not emulated. {fix}")


def refusal(name: str, fix: str) -> Callable[..., None]:
    def refuse(*_: object, **__: object) -> None:
        raise NotEmulatedError(name, fix)

    return refuse


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The run so far, on the emulated machine's clock."""

    mode: Mode
    seconds: float
    steps: int
    samples: int
    step_seconds: float | None
    phases: Mapping[str, float]
    batches: int
    stall_seconds: float
    behind_seconds: float
    setup_seconds: float
    memory_bytes: tuple[int, ...] | None
    memory_capacity_bytes: int
    warnings: tuple[str, ...]
    prediction: Prediction | None

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `run --json` prints."""
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        return plain | {"prediction": self.prediction and self.prediction.to_dict()}

    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self)[:-1])
        return f"Report({', '.join(shown)})"
