"""What decides the trace of a model that is captured behind `--model`. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from emulator.trace.schema import Dtype

Library = Literal["torchvision", "transformers", "diffusers", "file"]


@dataclass(frozen=True, kw_only=True)
class Request:
    library: Library
    source: str
    """A name in torchvision, a config as JSON, or `file.py:factory`."""
    name: str
    input: str | None = None
    """None is the model's usual one."""
    media: str | None = None
    padding: bool = False
    fused_attention: bool = True
    dtype: Dtype | None = None
    """Of the weights of a model that is built from a config. None is the config's."""
