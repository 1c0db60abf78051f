"""Makes traces: by capturing, recording or importing.

The package can be called, since `emulator.capture` is also the function that captures a model. A function of that
name in `emulator` would be replaced by this package as soon as any module in it was imported.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emulator.trace.schema import Trace


class CallablePackage(ModuleType):
    def __call__(
        self,
        model: Any,
        example: object = None,
        *,
        input: str | int | tuple[int, ...] | None = None,
        batch: int | None = None,
        loss: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> Trace:
        """The trace of a module's training step, for `predict(trace=...)`. Give an `example` batch or an `input`."""
        from emulator.capture.meta.capture import capture
        from emulator.common.errors import InputError

        if not isinstance(model, str) and not hasattr(model, "named_parameters"):
            raise InputError(f"cannot capture a {type(model).__name__}. Give an nn.Module.")
        shape = "x".join(map(str, input)) if isinstance(input, tuple | list) else input
        return capture(model, example, input=shape, batch=batch, loss=loss, name=name)


sys.modules[__name__].__class__ = CallablePackage
