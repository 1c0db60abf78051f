"""What decides the trace of a model that is captured behind `--model`. Nothing here imports torch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from emulator.models.configs import Config
from emulator.trace.schema import Dtype

Library = Literal["torchvision", "transformers", "diffusers", "file"]
_DTYPES: dict[str, Dtype] = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


class Request(Struct, frozen=True, kw_only=True):
    library: Library
    source: str
    """A name in torchvision, a config as JSON, or `file.py:factory`."""
    name: str
    input: str | None = None
    """None is the model's usual one."""
    media: str | None = None
    padding: bool = False
    fused_attention: bool = True
    fused_kernels: bool = False
    fused_loss: bool = False
    strided_bias: bool = False
    """As in transformers 5.17, whose position bias kept T5 off the fused attention kernels."""
    batch: int | None = None
    dtype: Dtype = "fp32"
    """Of the weights of a model that is built from a config."""
    autocast: Dtype | None = None
    scales: bool = True
    """Whether to find how the step grows with its batch and input, which takes two more passes."""
    repeats: bool = False
    """Whether to list one block of each kind."""

    @property
    def has_config(self) -> bool:
        return self.library in ("transformers", "diffusers")


def request_for(config: Config, changes: Mapping[str, Any] | None = None) -> Request:
    """In the type that the config keeps at its top, or else in the config of a part, the text model's first."""
    settings = config.settings | dict(changes or {})
    parts = (
        part for part in (settings, settings.get("text_config"), *settings.values()) if isinstance(part, dict)
    )
    named = (str(part.get("dtype") or part.get("torch_dtype")) for part in parts)
    return Request(
        library="transformers" if "model_type" in settings else "diffusers",
        source=json.dumps(settings),
        name=config.name,
        dtype=next((_DTYPES[name] for name in named if name in _DTYPES), "fp32"),
    )
