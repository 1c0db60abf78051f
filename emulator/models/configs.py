"""Finds the Hugging Face config that a model's name stands for: a file, a folder, a dict, or a name on the Hub."""

from __future__ import annotations

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from emulator.common.errors import InputError
from emulator.common.files import read_text
from emulator.common.text import printable

_HUB_NAME = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<folder>\w+))?"


class Config(NamedTuple):
    name: str
    settings: dict[str, Any]
    where: str | None = None


def local_config(model: str) -> Config | None:
    """None if `model` is neither JSON nor a path. `transformers:TYPE` stands for that type's default config."""
    if model.startswith("{"):
        return _parsed(model, "", None)
    library, _, kind = (part.strip() for part in model.partition(":"))
    text = kind if library.lower() == "transformers" else model
    if os.path.isdir(text) or text.lower().endswith(".json"):
        path = Path(text, "config.json") if os.path.isdir(text) else Path(text)
        _check_is_model(path)
        return _parsed(read_text(path), _name(path), str(path))
    if text == model:
        return None
    return hub_config(text) or Config(text, {"model_type": text})


@cache
def hub_config(model: str) -> Config | None:
    """For OWNER/NAME or OWNER/NAME/FOLDER. Only config.json is downloaded, and only if the local cache lacks it."""
    named = re.fullmatch(_HUB_NAME, model)
    if not named or os.path.exists(model.partition("/")[0]):
        return None
    try:
        import huggingface_hub
    except ModuleNotFoundError:
        raise InputError(
            f"{model!r} is no local path, and a name on the Hugging Face Hub needs huggingface_hub. Install it with: "
            "pip install huggingface_hub"
        ) from None
    repository, file = named["repository"], "/".join(filter(None, (named["folder"], "config.json")))
    path = huggingface_hub.try_to_load_from_cache(repository, file)
    try:
        path = path if isinstance(path, str) else huggingface_hub.hf_hub_download(repository, file)
    except Exception as error:  # the Hub's errors and its HTTP client's have no common base
        raise InputError(
            f"{model!r} is no local path, and the Hugging Face Hub did not give its {file} "
            f"({type(error).__name__}). Check the name and the connection. A gated model needs `hf auth login`, "
            f"and a diffusion pipeline needs the part to train, as in {repository}/unet."
        ) from None
    return _parsed(read_text(path), repository.partition("/")[2], model)


def _parsed(text: str, name: str, where: str | None) -> Config:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON ({error}). Give the model's config.json.", where) from None
    kind = settings.get("model_type", settings.get("_class_name")) if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise InputError("has no model_type. Give the model's config.json; a trace goes in --trace.", where)
    return Config(printable(name or kind), settings, where)


def _check_is_model(path: Path) -> None:
    """Refuses the folders that look like a model's, and lack its config.json."""
    folder, missing = path.parent, path.name == "config.json" and not os.path.exists(path)
    if path.name == "adapter_config.json" or (missing and os.path.exists(folder / "adapter_config.json")):
        raise InputError(
            "describes a PEFT adapter, not a model. Give the base model's config.json, and predict with --tuning "
            "lora.",
            str(folder if missing else path),
        )
    if missing and os.path.isdir(folder / "snapshots"):
        raise InputError("holds the revisions of a model. Give one of the folders in snapshots.", str(folder))
    if path.name == "model_index.json" or (missing and os.path.exists(folder / "model_index.json")):
        raise InputError(
            "is a diffusion pipeline. Give the part to train: its folder unet or transformer.", str(folder)
        )


def _name(path: Path) -> str:
    """Hugging Face's cache keeps a config in models--OWNER--NAME/snapshots/COMMIT."""
    if path.stem != "config":
        return path.stem
    folder = path.absolute().parent
    cached = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parent.parent.name.rpartition("--")[2] if cached else folder.name
