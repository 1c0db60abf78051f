"""Predict PyTorch training time on GPUs and interconnects that you do not have.

The names in `__all__` are the public API; see docs/reference/python.md. They load on first use, so that importing the
package is instant and never needs torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emulator.api import Plan, Prediction, Sweep, Versus, plan, predict, sweep, versus
    from emulator.capture import CallablePackage
    from emulator.capture.record.recorder import record
    from emulator.common.errors import InputError

    capture: CallablePackage

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Plan",
    "Prediction",
    "Sweep",
    "Versus",
    "capture",
    "plan",
    "predict",
    "record",
    "sweep",
    "versus",
]

_HOMES = {"InputError": "emulator.common.errors", "record": "emulator.capture.record.recorder"}


def __getattr__(name: str) -> Any:
    if name in ("capture", "live"):  # the package `capture` can be called
        return importlib.import_module(f"emulator.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'emulator' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "emulator.api")), name)


def __dir__() -> list[str]:
    """For completion in a notebook, before anything has loaded."""
    return sorted({*__all__, *globals()})
