"""The traces that ship with the product."""

import gzip
from functools import cache
from typing import get_args

from msgspec import field, json

from emulator.common.errors import unknown_name
from emulator.common.files import data_folder
from emulator.common.text import fold
from emulator.trace.schema import Family, Record, Trace


class Traits(Record, frozen=True):
    """What a model's config says, and its trace does not."""

    shape: dict[str, int | bool] = field(default_factory=dict)
    """A language model's, by the names of the scenario's fields. Any other model's is empty."""
    plan: dict[str, str] = field(default_factory=dict)
    """For tensor parallelism, as transformers spells it."""
    media: str | None = None
    masked_share: float = 1.0
    """Of the scores, the share that an explicit mask leaves, as a causal one or a window does."""


class Builtin(Record, frozen=True):
    name: str
    family: Family
    parameter_count: int
    input: str
    batch: int
    traits: Traits | None = None


@cache
def builtin_index() -> tuple[Builtin, ...]:
    """What each built-in is, without opening its trace. `make traces` writes the index."""
    return json.decode((data_folder("traces") / "index.json").read_bytes(), type=tuple[Builtin, ...])


@cache
def _by_spelling() -> dict[str, Builtin]:
    return {fold(model.name): model for model in builtin_index()}


def builtin_names() -> list[str]:
    return sorted(model.name for model in builtin_index())


def is_builtin(name: str) -> bool:
    return fold(name) in _by_spelling()


def builtin_traits(name: str) -> Traits:
    return _by_spelling()[fold(name)].traits or Traits()


def load_builtin(name: str) -> Trace:
    """The same object on every call, however the name is cased or hyphenated."""
    if not is_builtin(name):
        raise unknown_name("model", name, [*builtin_names(), *get_args(Family)])
    return _load(_by_spelling()[fold(name)].name)


@cache
def _load(name: str) -> Trace:
    return json.decode(gzip.decompress((data_folder("traces") / f"{name}.json.gz").read_bytes()), type=Trace)
