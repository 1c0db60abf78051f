"""Builds a model from its description: `torchvision:NAME`, `transformers:CONFIG` or `file.py:factory`."""

from __future__ import annotations

import json
import os
import runpy
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from emulator.capture.subject import Call, Subject, module_subject, plain_call, unwrapped, weightless_copy
from emulator.common.errors import InputError, unknown_name
from emulator.common.files import read_text
from emulator.common.text import choose
from emulator.models.decoders.config import check_is_model
from emulator.trace.inputs import InputShape

_FORMS = "Write torchvision:NAME, transformers:CONFIG (a config.json, or a model type) or file.py:factory."
_TARGET_LENGTH = (
    "The decoder's target is taken to be as long as the input. For another length, capture the model with an "
    "example batch that has labels."
)
_MAX_LAYERS = 2000
_IMAGE = InputShape("image", (3, 224, 224))


def load_subject(spec: str, options: Mapping[str, Any] | None = None) -> Subject:
    """`options` go to the model's constructor, or into its configuration."""
    source, _, rest = spec.partition(":")
    if source.strip().lower() == "torchvision":
        return _torchvision(rest.strip(), dict(options or {}))
    if source.strip().lower() == "transformers":
        return _transformers(rest.strip(), dict(options or {}))
    path, _, factory = spec.rpartition(":")
    if not path.endswith(".py") or not factory:
        raise InputError(f"{spec[:80]!r} does not name a model. {_FORMS}")
    return _file(path, factory, dict(options or {}))


def _torchvision(name: str, options: dict[str, Any]) -> Subject:
    import torchvision

    name = choose("torchvision model", name, torchvision.models.list_models(torchvision.models))

    def build(shape: InputShape) -> nn.Module:
        sized = {"image_size": shape.dims[-1]} if name.startswith("vit_") else {}
        make = partial(torchvision.models.get_model, name, **sized, **options)
        if name.startswith("regnet"):  # works out its widths with tensors, which must hold values
            return weightless_copy(make())
        with torch.device("meta"):
            return weightless_copy(
                make(init_weights=False) if name in ("googlenet", "inception_v3") else make()
            )

    return Subject(
        name, build, plain_call, InputShape("image", (3, 299, 299)) if "inception" in name else _IMAGE
    )


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        if key.endswith(("layer", "layers")) and isinstance(value, int | float) and value > _MAX_LAYERS:
            raise InputError(f"{key} is past the limit of {_MAX_LAYERS:,}. Correct it.")
    # An implementation may name a kernel on the Hub, which transformers would fetch and run.
    return {key: value for key, value in settings.items() if "_implementation" not in key}


def read_config(text: str) -> tuple[str, dict[str, Any]]:
    """A name for the trace, and the settings. Nothing is downloaded, and no code named in the file runs."""
    path = Path(text, "config.json") if os.path.isdir(text) else Path(text)
    if not os.path.exists(path) and not text.endswith(".json"):
        if "/" in text:
            raise InputError(
                f"{text!r} is not a local file, and nothing is downloaded. Give its config.json, which "
                "`hf download OWNER/NAME config.json` fetches."
            )
        return text, {"model_type": text}
    check_is_model(path)
    content = read_text(path)
    try:
        settings = json.loads(content, object_hook=_checked)
    except InputError as error:
        raise error.at(str(path)) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON ({error}). Give the model's config.json.", str(path)) from None
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise InputError("has no model_type. Give the model's config.json.", str(path))
    return settings["model_type"] if path.stem == "config" else path.stem, settings


def _transformers(text: str, options: dict[str, Any]) -> Subject:
    name, settings = read_config(text)
    import transformers

    settings |= options
    kind = choose("model type", settings.pop("model_type"), transformers.CONFIG_MAPPING.keys())

    @cache
    def build(**sized: int) -> Any:
        try:
            # Some configurations look their backbone up on the Hub.
            with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), torch.device("meta"):
                config = transformers.AutoConfig.for_model(kind, **{**settings, **sized, "use_cache": False})
                return _transformers_class(transformers, config)._from_config(config)
        except InputError:
            raise
        except ImportError as error:
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise InputError(f"transformers lacks a package for it ({cause}). Install that.", text) from None
        except Exception as error:
            raise InputError(f"transformers cannot build it ({error}). Correct its settings.", text) from None

    model = build()
    if model.main_input_name == "input_ids":
        tokens = InputShape("sequence", (min(_longest_sequence(model), 1024),))
        return _labelled(Subject(name, lambda _: weightless_copy(model, None), plain_call, tokens, 8), model)
    if model.main_input_name != "pixel_values":
        raise InputError(
            f"{type(model).__name__} takes neither text nor images, so its config does not say how large a sample "
            f"is. Write a file.py:factory that returns (model, {{{model.main_input_name!r}: ..., 'labels': ...}}), "
            "or keep your script's trace with `run -o`."
        )
    side = getattr(model.config, "image_size", 224)
    image = InputShape("image", (3, side, side)) if isinstance(side, int) else _IMAGE
    return _labelled(
        Subject(
            name, lambda shape: weightless_copy(build(image_size=shape.dims[-1]), None), plain_call, image
        ),
        model,
    )


def _longest_sequence(model: Any) -> int:
    """RoBERTa's positions start after its padding token."""
    tables = (each for path, each in model.named_modules() if path.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return int(
        getattr(model.config, "max_position_embeddings", 512) - (0 if padding is None else padding + 1)
    )


def subject_of(model: nn.Module, example: object = None, name: str | None = None) -> Subject:
    """Without an example, a model of transformers is called as it would be from its config, also inside PEFT."""
    subject = module_subject(model, example, name)
    inner: Any = unwrapped(model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    ours = type(inner).__module__.startswith("transformers.") and hasattr(inner, "main_input_name")
    return _labelled(subject, inner) if ours and example is None else subject


def _labelled(subject: Subject, model: Any) -> Subject:
    """With the labels that the head of this transformers model takes, so that it computes its own loss."""
    head, config = type(model).__name__, model.config
    token = 2 if getattr(config, "pad_token_id", None) == 1 else 1  # not all padding

    def call(batch: int, shape: InputShape) -> Call:
        def filled(value: int, *dims: int) -> torch.Tensor:
            return torch.full((), value, dtype=torch.int64).expand(batch, *dims)

        text = shape.kind == "sequence"
        given = {
            model.main_input_name: filled(token, *shape.dims) if text else plain_call(batch, shape).args[0]
        }
        if head.endswith("QuestionAnswering"):
            given |= {"start_positions": filled(1), "end_positions": filled(1)}
        elif text and head.endswith(("LM", "LMHeadModel", "Generation", "TokenClassification")):
            given["labels"] = filled(token, *shape.dims)
        elif head.endswith("Classification"):
            given["labels"] = filled(1)
        return Call((), given)

    translates = getattr(config, "is_encoder_decoder", False) and head.endswith("Generation")
    return replace(subject, call=call, warnings=(_TARGET_LENGTH,) if translates else ())


def _transformers_class(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise InputError(
                f"transformers has no model class {name!r}. Build it in a file.py:factory instead."
            )
        return found
    for mapping in (
        "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
        "FOR_MASKED_LM_",
        "FOR_CAUSAL_LM_",
        "FOR_IMAGE_CLASSIFICATION_",
    ):
        if type(config) in (classes := getattr(transformers, f"MODEL_{mapping}MAPPING")):
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple) else found
    return transformers.MODEL_MAPPING[type(config)]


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
