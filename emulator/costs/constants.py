"""The model's physical constants. calibration/constants/ gives each one's meaning, range and source."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from msgspec import Struct

from emulator.common.documents import read_yaml
from emulator.common.files import data_folder, read_text


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    value: float
    """With a `range`, the prior: where the fit starts, and what it is pulled towards."""
    unit: str
    meaning: str
    source: str
    range: tuple[float, float] | None = None


class Group(dict[str, float]):
    """Constants that change together. Hashed by identity, so results can be cached per group; never mutated."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class Constants(Struct, frozen=True):
    device: Group
    """The roofline."""
    host: Group
    """Launching operators on one device."""
    parallel: Group
    """What only several devices pay."""
    spread: Group
    """Uncertainty: priors for a baseline, and the widths behind the intervals."""
    overhead: Group
    """Start-up and memory costs."""

    def replaced(self, values: Mapping[str, float]) -> Constants:
        """A copy with other values, named `group.constant`. Untouched groups keep their identity."""
        groups = {name: getattr(self, name) for name in self.__struct_fields__}
        for name, value in values.items():
            group, _, key = name.partition(".")
            if groups[group][key] != value:
                groups[group] = Group({**groups[group], key: float(value)})
        return Constants(**groups)


FOLDER = data_folder("calibration") / "constants"


def _priors(group: str) -> Path:
    return FOLDER / ("intervals.yaml" if group == "spread" else f"priors/{group}.yaml")


@cache
def constant_entries(group: str) -> dict[str, Entry]:
    """What was written by hand."""
    return read_yaml(_priors(group)).convert(dict[str, Entry])


def _values(path: Path) -> dict[str, float]:
    """Reads the figures alone, each of which starts its entry. Parsing the prose is a twentieth of a cold start."""
    figures = re.findall(r"(?m)^(\w+):\s+(?:\{?value: )?([^\s,}]+)", read_text(path))
    return {name: float(figure) for name, figure in figures}


def _group(name: str) -> Group:
    fitted = FOLDER / f"fitted/{name}.yaml"
    return Group(_values(_priors(name)) | (_values(fitted) if fitted.exists() else {}))


@cache
def default_constants() -> Constants:
    return Constants(*map(_group, Constants.__struct_fields__))
