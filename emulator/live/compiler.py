"""Stands in for torch.compile: nothing is compiled, and the models that it was given are timed as if they were."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import nn

from emulator.capture.subject import unwrapped


class Compiler:
    def __init__(self) -> None:
        self._compiled: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._running: str | None = None
        """How the function that is running was compiled."""

    def compile(self, _original: Any, model: Any = None, **options: Any) -> Any:
        if model is None:
            return partial(self.compile, _original, **options)
        if options.get("disable") or options.get("backend") in ("eager", "aot_eager"):
            return model
        how = "cuda-graphs" if options.get("mode") in ("reduce-overhead", "max-autotune") else "yes"
        owner = getattr(model, "__self__", model)  # Module.compile() passes a method
        if isinstance(owner, nn.Module):
            self._compiled[unwrapped(owner)] = how
            return model

        @wraps(model)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            with patch.object(self, "_running", how):
                return model(*args, **kwargs)

        return compiled

    def setting(self, module: nn.Module) -> str | None:
        """The field `compile` for a call. A model whose blocks were compiled one by one counts as compiled."""
        if self._running or not self._compiled:
            return self._running
        parts = [part for part in module.modules() if part in self._compiled]
        inside = {id(weight): weight.numel() for part in parts for weight in part.parameters()}
        most = parts and 3 * sum(inside.values()) >= sum(map(torch.numel, module.parameters()))
        return self._compiled[parts[0]] if most else None
