"""What a live emulation tells its user."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from traceback import walk_stack
from typing import Any, Literal

from emulator.prediction.predict import Prediction

Mode = Literal["time", "actual"]
OutOfMemory = Literal["warn", "raise"]

NOTHING_COMPUTED = "In time mode nothing is computed: losses, accuracies and saved weights mean nothing."


class EmulationWarning(UserWarning):
    """The emulation differs from the real thing in a way that its user should know."""


def python_warning(message: str) -> None:
    """Warns at the user's own line."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe()))
    users = (at for at, name in enumerate(modules, 1) if name.partition(".")[0] not in ("emulator", "torch"))
    warnings.warn(message, EmulationWarning, stacklevel=next(users, 1))


class WarnOnce:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell, self.said = tell, list[str]()

    def __call__(self, message: str) -> None:
        if message not in self.said:
            self.said.append(message)
            self._tell(message)


class NotEmulatedError(RuntimeError):
    """The script asked for a part of CUDA that has no stand-in."""

    def __init__(self, name: str, fix: str = "Leave it out of emulated runs.") -> None:
        super().__init__(f"{name} is not emulated. {fix}")


def refusal(name: str, *fix: str) -> Callable[..., None]:
    def refuse(*_: object, **__: object) -> None:
        raise NotEmulatedError(name, *fix)

    return refuse


@dataclass(frozen=True, kw_only=True)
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
    prediction: Prediction | None = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `run --json` prints."""
        plain = {part.name: getattr(self, part.name) for part in fields(self)}
        return plain | {"prediction": self.prediction and self.prediction.to_dict()}
