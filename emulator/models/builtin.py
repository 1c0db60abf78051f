"""The traces that ship with the product."""

from functools import cache
from typing import get_args

from msgspec import field

from emulator.common.documents import read_yaml
from emulator.common.errors import unknown_name
from emulator.common.files import data_folder
from emulator.common.text import fold
from emulator.trace.file import read_trace
from emulator.trace.schema import Family, Record, Trace

_SUFFIX = ".json.gz"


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
    """What each built-in is, without opening its trace."""
    return read_yaml(data_folder("traces") / "index.yaml").convert(tuple[Builtin, ...])


def builtin_names() -> list[str]:
    return sorted(_names().values())


@cache
def builtin_traits(name: str) -> Traits:
    return next(model.traits for model in builtin_index() if fold(model.name) == fold(name)) or Traits()


def load_builtin(name: str) -> Trace:
    """The same object on every call, however the name is cased or hyphenated."""
    if fold(name) not in _names():
        raise unknown_name("model", name, [*builtin_names(), *get_args(Family)])
    return _load(_names()[fold(name)])


@cache
def _names() -> dict[str, str]:
    names = (path.name.removesuffix(_SUFFIX) for path in data_folder("traces").glob(f"*{_SUFFIX}"))
    return {fold(name): name for name in names}


@cache
def _load(name: str) -> Trace:
    return read_trace(data_folder("traces") / f"{name}{_SUFFIX}")
