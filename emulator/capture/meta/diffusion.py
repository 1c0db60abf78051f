"""Builds a model of diffusers from its config, and a batch of noisy latents with their conditions."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from emulator.capture.request import Request
from emulator.capture.subject import DTYPES, Call, Subject, weightless_copy
from emulator.common.errors import InputError
from emulator.trace.inputs import InputShape

_PROMPT_TOKENS = 77


def diffusers_subject(request: Request, settings: dict[str, Any]) -> Subject:
    import diffusers

    kind = getattr(diffusers, settings["_class_name"], None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise InputError(f"diffusers {diffusers.__version__} has no model class {settings['_class_name']!r}.")
    with torch.device("meta"):
        model = kind.from_config(settings)
    config, arguments = model.config, list(inspect.signature(model.forward).parameters)
    side = config.get("sample_size") or 64

    def call(batch: int, shape: InputShape) -> Call:
        given = {
            "timestep": torch.ones(batch, dtype=torch.int64),
            "encoder_hidden_states": torch.empty(
                (batch, _PROMPT_TOKENS, config.get("cross_attention_dim") or 1), device="meta"
            ),
        }
        latents = torch.empty((batch, *shape.dims), device="meta")
        return Call((latents,), {name: value for name, value in given.items() if name in arguments})

    usual = InputShape("image", (config["in_channels"], side, side))
    return Subject(
        request.name, lambda _: weightless_copy(model, DTYPES[request.dtype or "fp32"]), call, usual, 8
    )
