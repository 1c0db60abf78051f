"""Builds a model from its description: `torchvision:NAME`, `transformers:CONFIG` or `file.py:factory`."""

from __future__ import annotations

import json
import os
import runpy
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from emulator.capture.meta.diffusion import diffusers_subject
from emulator.capture.meta.huggingface import labelled, transformers_subject
from emulator.capture.request import Request, request_for
from emulator.capture.subject import Subject, module_subject, plain_call, unwrapped, weightless_copy
from emulator.common.errors import InputError, blaming, unknown_name
from emulator.common.files import read_text
from emulator.common.text import choose
from emulator.models.configs import hub_config, local_config
from emulator.trace.inputs import InputShape

_FORMS = "Give a config.json, transformers:TYPE, torchvision:NAME or file.py:factory."
_BEYOND_ITS_CONFIG = (
    "If that is the right size, the model needs a batch that its config does not describe. Write a file.py:factory "
    "that returns (model, batch), and give that as the model."
)
_MAX_LAYERS = 2000
_IMAGE = InputShape("image", (3, 224, 224))


def load_subject(spec: str, options: Mapping[str, Any] | None = None) -> Subject:
    """`options` go to the model's constructor, or into its configuration."""
    source, _, rest = spec.partition(":")
    if source.strip().lower() == "torchvision":
        return _torchvision(rest.strip(), dict(options or {}))
    if not spec.rpartition(":")[0].endswith(".py") and (config := local_config(spec) or hub_config(spec)):
        if os.path.basename(config.where or "") == "config.json":
            config = config._replace(name=config.settings.get("model_type", config.name))
        with blaming(config.where or config.name):
            return requested_subject(request_for(config, options))
    path, _, factory = spec.rpartition(":")
    if not path.endswith(".py") or not factory:
        raise InputError(f"{spec[:80]!r} does not name a model. {_FORMS}")
    return _file(path, factory, dict(options or {}))


def requested_subject(request: Request) -> Subject:
    if request.library == "torchvision":
        return _torchvision(request.source, {})
    if request.library == "file":
        return load_subject(request.source)
    make = transformers_subject if request.library == "transformers" else diffusers_subject
    subject = make(request, json.loads(request.source, object_hook=_checked))
    return replace(subject, repeats=request.repeats, fix=_BEYOND_ITS_CONFIG)


def _torchvision(name: str, options: dict[str, Any]) -> Subject:
    import torchvision

    models = torchvision.models
    segmenters, videos = models.list_models(models.segmentation), models.list_models(models.video)
    if name in (*models.list_models(models.detection), *models.list_models(models.optical_flow)):
        raise InputError(
            f"{name} is not trained on one tensor of a fixed shape. Record its script with `trace record`."
        )
    name = choose("torchvision model", name, [*models.list_models(models), *segmenters, *videos])
    if name in segmenters:  # whose backbone would be downloaded
        options = {"weights_backbone": None, **options}

    def build(shape: InputShape) -> nn.Module:
        sized = {"image_size": shape.dims[-1]} if name.startswith("vit_") else {}
        make = partial(torchvision.models.get_model, name, **sized, **options)
        if name.startswith("regnet"):  # works out its widths with tensors, which must hold values
            return weightless_copy(make())
        with torch.device("meta"):
            return weightless_copy(
                make(init_weights=False) if name in ("googlenet", "inception_v3") else make()
            )

    if name in segmenters:
        return Subject(name, build, plain_call, InputShape("image", (3, 512, 512)), 8, segments=True)
    if name in videos:
        side = 112 if name.endswith("_18") else 224
        return Subject(name, build, plain_call, InputShape("image", (3, 16, side, side)), 8)
    return Subject(
        name, build, plain_call, InputShape("image", (3, 299, 299)) if "inception" in name else _IMAGE
    )


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        if key.endswith(("layer", "layers")) and isinstance(value, int | float) and value > _MAX_LAYERS:
            raise InputError(f"{key} is past the limit of {_MAX_LAYERS:,}. Correct it.")
    # An implementation may name a kernel on the Hub, which transformers would fetch and run.
    return {key: value for key, value in settings.items() if "_implementation" not in key}


def subject_of(model: nn.Module, example: object = None, name: str | None = None) -> Subject:
    """Without an example, a model of transformers is called as it would be from its config, also inside PEFT."""
    subject = module_subject(model, example, name)
    inner: Any = unwrapped(model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    ours = type(inner).__module__.startswith("transformers.") and hasattr(inner, "main_input_name")
    return labelled(subject, inner) if ours and example is None else subject


def _file(path: str, factory: str, options: dict[str, Any]) -> Subject:
    read_text(path)
    folder = str(Path(path).resolve().parent)
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(path, run_name=Path(path).stem)
        if factory not in names:
            raise unknown_name("factory", factory, (k for k, v in names.items() if callable(v)), path)
        made = _make(names[factory], options)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{type(error).__name__}: {error}. The file must import cleanly, and {factory}() must need no "
            "arguments.",
            path,
        ) from error
    finally:
        sys.path.remove(folder)
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{factory}() returned {type(model).__name__}. Return an nn.Module, or (module, example inputs).",
            path,
        )
    return subject_of(model, example, factory)


def _make(factory: Any, options: dict[str, Any]) -> Any:
    if isinstance(factory, nn.Module):
        return factory
    try:
        with torch.device("meta"):
            return factory(**options)
    except (RuntimeError, NotImplementedError):
        # Some constructors read the values of tensors that they make.
        return factory(**options)
