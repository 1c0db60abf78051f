"""Rebuilds built-in traces from traces/recipes.yaml: python -m tools.build_traces [NAME...]"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import msgspec
from torch import nn

from emulator.capture.meta.capture import capture_subject
from emulator.capture.meta.specs import load_subject
from emulator.capture.subject import Subject, module_subject
from emulator.common.documents import read_yaml
from emulator.common.errors import InputError
from emulator.common.files import data_folder, write_file
from emulator.common.text import choose
from emulator.models.builtin import Builtin, Traits
from emulator.trace.file import read_trace, write_trace
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    batch: int
    model: str | None = None
    input: str = "3x224x224"
    options: dict[str, Any] = {}
    small_stem: bool = False
    segments: bool = False
    repeats: bool = False
    language: bool = False


def read_recipes() -> dict[str, Recipe]:
    return read_yaml(data_folder("traces") / "recipes.yaml").convert(dict[str, Recipe])


def _subject(name: str, recipe: Recipe) -> Subject:
    subject = load_subject(recipe.model or f"torchvision:{name}", recipe.options)
    return replace(subject, segments=recipe.segments, repeats=recipe.repeats, warnings=())


def _traits(name: str, recipe: Recipe) -> Traits | None:
    return _subject(name, recipe).traits(parse_input(recipe.input)) if recipe.language else None


def build(name: str, recipe: Recipe) -> Trace:
    subject, shape = _subject(name, recipe), parse_input(recipe.input)
    if recipe.small_stem:
        model = subject.build(shape)
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False, device="meta"), nn.Identity()
        subject = module_subject(model)
    return capture_subject(subject, shape, recipe.batch, name=name)


def main(names: list[str]) -> None:
    folder, recipes = data_folder("traces"), read_recipes()
    for name in [choose("model", given, recipes) for given in names] or recipes:
        write_trace(build(name, recipes[name]), folder / f"{name}.json.gz", overwrite=True)
        print(name, flush=True)
    traces = (read_trace(path) for name in recipes if (path := folder / f"{name}.json.gz").exists())
    index = [
        Builtin(t.name, t.family, t.parameter_count, str(t.input), t.batch, _traits(t.name, recipes[t.name]))
        for t in traces
    ]
    write_file(folder / "index.json", msgspec.json.format(msgspec.json.encode(index)) + b"\n", force=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InputError as error:
        sys.exit(f"error: {error}")
