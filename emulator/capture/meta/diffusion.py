"""Builds a model of diffusers from its config, and a batch of noisy latents with their conditions."""

from __future__ import annotations

import inspect
from typing import Any, cast

import torch

from emulator.capture.request import Request
from emulator.capture.subject import DTYPES, ModelCall, Subject, weightless_copy
from emulator.common.errors import InputError
from emulator.trace.inputs import InputShape, parse_input

_PROMPT_TOKENS = {
    "UNet": 77,
    "ControlNet": 77,
    "PixArt": 120,
    "Sana": 300,
    "SD3": 333,
    "CogVideoX": 226,
    "": 512,
}
"""What the pipelines of diffusers pad a prompt to, by the start of the class's name."""
_PROMPT_WIDTHS = (
    "caption_channels",
    "joint_attention_dim",
    "text_dim",
    "text_embed_dim",
    "cross_attention_dim",
)
_TIME_IDS = 6
"""SDXL is told the image's original size, its crop and its target size."""


def diffusers_subject(request: Request, settings: dict[str, Any]) -> Subject:
    import diffusers

    name, version = settings["_class_name"], f"diffusers {diffusers.__version__}"
    kind: Any = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise InputError(f"{version} has no model class {name!r:.60}. Upgrade it, or use a file.py:factory.")
    try:
        with torch.device("meta"):
            model = cast(Any, kind).from_config(settings)
    except Exception as error:
        raise InputError(f"{version} cannot build it ({error}). Correct its settings.") from None
    arguments = list(inspect.signature(model.forward).parameters)
    usual = next(tokens for start, tokens in _PROMPT_TOKENS.items() if name.startswith(start))
    prompt = parse_input(request.media or f"seq:{usual}")
    prompted = "encoder_hidden_states" in arguments
    if request.media and not (prompted and prompt.kind == "sequence"):
        like = f"Give the prompt's length, like seq:{usual}."
        fix = like if prompted else "It takes no prompt. Leave this out."
        raise InputError(f"{prompt} does not suit {request.name}. {fix}", "--media")

    def call(batch: int, shape: InputShape) -> ModelCall:
        given = _conditions(model.config, batch, shape, prompt.size)
        packed = "img_ids" in arguments or "img_shapes" in arguments  # a token for each place in the latent
        dims = (shape.size, shape.dims[0]) if packed else shape.dims
        frames_first = name.startswith("CogVideoX")
        latents = _floats(batch, *((dims[1], dims[0], *dims[2:]) if frames_first else dims))
        return ModelCall((latents,), {key: value for key, value in given.items() if key in arguments})

    side = model.config.get("sample_size") or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)
    video = any(part in name for part in ("3D", "Video"))
    sample = InputShape("image", (model.config.get("in_channels") or 3, *[16] * video, *sides))
    notes = [
        f"Only {request.name} is trained: the latents and the prompts' embeddings are taken to be ready."
    ]
    if not request.media:
        notes.append(f"A prompt is taken to have {usual} tokens. For another length, add --media seq:N.")
    dtype = DTYPES[request.dtype]
    return Subject(
        request.name, lambda _: weightless_copy(model, dtype), call, sample, 8, tuple(notes * prompted)
    )


def _floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _conditions(config: Any, batch: int, shape: InputShape, tokens: int) -> dict[str, Any]:
    """By the names that the models' `forward` methods use."""
    width = next(filter(None, map(config.get, _PROMPT_WIDTHS)), 1)
    axes = len(config.get("axes_dims_rope") or ())
    given: dict[str, Any] = {
        "timestep": torch.ones(batch, dtype=torch.int64),
        "encoder_hidden_states": _floats(batch, tokens, width if isinstance(width, int) else width[0]),
        "pooled_projections": _floats(batch, config.get("pooled_projection_dim") or 1),
        "img_ids": _floats(shape.size, axes),
        "txt_ids": _floats(tokens, axes),
        "img_shapes": [(1, *shape.dims[1:])] * batch,
        "controlnet_cond": _floats(batch, 3, *(8 * side for side in shape.dims[1:])),
    }
    if config.get("guidance_embeds"):
        given["guidance"] = _floats(batch)
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        given["class_labels"] = torch.ones(batch, dtype=torch.int64)
    if config.get("addition_embed_type") == "text_time":
        pooled = (
            config["projection_class_embeddings_input_dim"] - _TIME_IDS * config["addition_time_embed_dim"]
        )
        given["added_cond_kwargs"] = {
            "text_embeds": _floats(batch, pooled),
            "time_ids": _floats(batch, _TIME_IDS),
        }
    elif config.get("norm_type") == "ada_norm_single":
        given["added_cond_kwargs"] = {"resolution": _floats(batch, 2), "aspect_ratio": _floats(batch, 1)}
    return given
