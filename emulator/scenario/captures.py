"""Which models are captured behind `--model`, and what a scenario asks of the capture."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

from emulator.capture.request import Request
from emulator.common.files import note_input, read_text
from emulator.models.decoders.config import check_is_model, is_written
from emulator.scenario.fields import Scenario


def request_of(s: Scenario) -> Request | None:
    """None for a model that is built in or written."""
    request = None if s.model is None else _source(s.model, bool(s.media))
    if request is None:
        return None
    request = replace(request, input=s.input, media=s.media, padding=bool(s.padding))
    if request.library not in ("transformers", "diffusers"):
        return request
    whole = s.precision if s.precision in ("fp16", "bf16", "fp64") else "fp32"
    return replace(request, dtype=whole, fused_attention=s.attention != "unfused")


def _source(model: str, media: bool) -> Request | None:
    library, _, rest = model.partition(":")
    if library.strip().lower() == "torchvision":
        return Request(library="torchvision", source=rest.strip(), name=rest.strip())
    file, _, factory = model.rpartition(":")
    if file.endswith(".py"):
        note_input(file)
        return Request(library="file", source=f"{os.path.abspath(file)}:{factory}", name=factory)
    path = Path(model, "config.json") if os.path.isdir(model) else Path(model)
    if not model.lower().endswith(".json") and not (os.path.isdir(model) and "/" in model):
        return None
    check_is_model(path)
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return None
    name = path.absolute().parent.name if path.stem == "config" else path.stem
    if not isinstance(config, dict):
        return None
    if isinstance(config.get("_class_name"), str):
        return Request(library="diffusers", source=json.dumps(config), name=name)
    if isinstance(config.get("model_type"), str) and not is_written(config, media):
        return Request(library="transformers", source=json.dumps(config), name=name)
    return None
