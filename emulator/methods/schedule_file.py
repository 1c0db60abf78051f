"""Schedule files: YAML that maps layers to directives. A stored format; see docs/reference/what-ifs.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from emulator.common import units
from emulator.common.documents import Document, Key, parse_yaml
from emulator.common.errors import InputError, nearest, unknown_name
from emulator.common.files import read_text
from emulator.common.text import choose, fold

VERSION = 1
MAX_ENTRIES = 5_000
MAX_PATTERN_DEPTH = 16

Path = tuple[Key, ...]
_SECTIONS = ("version", "patterns", "bucket_mb")
_SYNONYMS = {
    **{"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float64": "fp64"},
    **{"nchw": "contiguous", "nhwc": "channels-last"},
}
_WHOLE_MODEL = {
    "tf32": "PyTorch has one switch for the whole process",
    "fp8": "its layers are swapped in before the model is compiled or recomputed, and a schedule applies afterwards",
}


def _choice(noun: str, *names: str) -> Callable[[object], str]:
    return lambda value: choose(noun, _SYNONYMS.get(fold(value), value), names)


def _number(low: float, high: float) -> Callable[[object], float]:
    return lambda value: units.within(units.parse_number(value), low, high)


def _precision(value: object) -> str:
    if cause := _WHOLE_MODEL.get(name := fold(value)):
        raise InputError(f"{name} cannot be set for one layer: {cause}. Use --precision {name}.")
    return _choice("precision", "fp32", "amp", "bf16-mixed", "fp16", "bf16", "fp64")(value)


DIRECTIVES: dict[str, Callable[[object], Any]] = {
    "precision": _precision,
    "layout": _choice("layout", "contiguous", "channels-last"),
    **dict.fromkeys(("freeze", "recompute", "fuse", "bucket_boundary", "shard_unit"), units.parse_yes_no),
    "time_scale": _number(0, 1e6),
}


class LayerEntry(NamedTuple):
    layers: str
    """A name or a glob."""
    directives: tuple[tuple[str, Any], ...]
    where: str


class Schedule(NamedTuple):
    entries: tuple[LayerEntry, ...] = ()
    bucket_mb: float | None = None


def read_schedule(path: str) -> Schedule:
    return _parsed(read_text(path), path)


@lru_cache(maxsize=16)
def _parsed(text: str, name: str) -> Schedule:
    return parse_schedule(parse_yaml(text, name))


def parse_schedule(document: Document) -> Schedule:
    document.check_format("schedule", VERSION)
    data = {} if document.data is None else document.data
    if not isinstance(data, dict) or len(data) > MAX_ENTRIES:
        example = "`fc: {freeze: true}`"
        raise InputError(
            f"must map up to {MAX_ENTRIES:,} layers to directives, like {example}.", document.name
        )
    reader, entries, bucket_mb = _Reader(document), [], None
    for key, value in data.items():
        if fold(key) == "patterns" or (fold(key) == "version" and not isinstance(value, dict)):
            continue
        if fold(key) == "bucketmb":
            bucket_mb = reader.value(_number(1e-6, 1e9), value, (key,))
        elif _misspelt_section(key, value):
            raise unknown_name("key", key, _SECTIONS, document.where(key))
        else:
            entries.append(
                LayerEntry(key, tuple(reader.directives(value, (key,)).items()), document.where(key))
            )
    return Schedule(tuple(entries), bucket_mb)


def _misspelt_section(key: str, value: object) -> bool:
    """Tells whether a key is nearly one of the top level's own, and holds no directives as a layer would."""
    known = {fold(name) for name in (*DIRECTIVES, "pattern")}
    layer = value in (None, {}) or (isinstance(value, dict) and not known.isdisjoint(map(fold, value)))
    return not layer and bool(nearest(key, _SECTIONS))


class _Given(NamedTuple):
    """A value as written. In a pattern, a word that its directive does not take names a parameter."""

    value: object
    path: Path


class _Reader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.patterns: dict[str, tuple[object, Path]] = {}
        for key, section in (document.data or {}).items():
            if fold(key) == "patterns":
                bodies = self.mapping(section, (key,), "faster: {time_scale: factor}")
                self.patterns |= {name: (body, (key, name)) for name, body in bodies.items()}
        self.folded = {fold(name): name for name in self.patterns}
        self.expanded: dict[str, dict[str, _Given]] = {}
        for name in self.patterns:  # so that a mistake in one that no layer uses is found too
            self.pattern(name, ())

    def fault(self, message: str, path: Path) -> InputError:
        return InputError(message, self.document.where(*path))

    def mapping(self, value: object, path: Path, example: str) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            raise self.fault(f"{str(path[-1])[:80]!r} must hold entries, like `{example}`.", path)
        if len(value or ()) > MAX_ENTRIES:
            raise self.fault(f"is past the limit of {MAX_ENTRIES:,} entries. Use fewer.", path)
        return value or {}

    def value(self, parse: Callable[[object], Any], value: object, path: Path) -> Any:
        if value is None:
            raise self.fault(f"{str(path[-1])[:80]!r} has no value. Give one, or remove the line.", path)
        try:
            return parse(units.plain_figure(str(value), False, self.document.marks))
        except InputError as error:
            raise error.at(self.document.where(*path)) from None

    def name(self, kind: str, name: object, valid: Mapping[str, object], path: Path) -> str:
        if isinstance(name, str) and name in valid:
            return name
        if not valid:
            raise self.fault(f"unknown {kind} {str(name)[:80]!r}: there are none to choose from.", path)
        if valid is self.patterns and fold(name) in self.folded:
            return self.folded[fold(name)]
        found: str = self.value(lambda value: choose(kind, value, valid), name, path)
        return found

    def directives(self, body: object, path: Path) -> dict[str, Any]:
        given = self.group(body, path, ())
        return {name: self.value(DIRECTIVES[name], value.value, value.path) for name, value in given.items()}

    def group(self, body: object, path: Path, chain: tuple[str, ...]) -> dict[str, _Given]:
        """Gives a group's own directives, over those of its pattern with the parameters filled in."""
        own: dict[str, _Given] = {}
        for key, value in self.mapping(body, path, "time_scale: 0.5").items():
            name = self.name("directive", key, {**DIRECTIVES, "pattern": None, "params": None}, (*path, key))
            if name in own:
                raise self.fault(f"{name!r} is given twice. Keep one.", (*path, key))
            own[name] = _Given(value, (*path, key))
        pattern, params = own.pop("pattern", None), own.pop("params", None)
        if pattern is None:
            if params:
                raise self.fault("params are for a pattern. Add `pattern: NAME`.", params.path)
            return own
        name = self.name("pattern", pattern.value, self.patterns, pattern.path)
        if name in chain or len(chain) >= MAX_PATTERN_DEPTH:
            cause = "refer to each other" if name in chain else f"nest more than {MAX_PATTERN_DEPTH} deep"
            route = " -> ".join((*chain, name))
            raise self.fault(f"patterns {cause}: {route}. Remove one of these references.", pattern.path)
        return self.filled(name, self.pattern(name, chain), params or _Given(None, pattern.path)) | own

    def pattern(self, name: str, chain: tuple[str, ...]) -> dict[str, _Given]:
        if name not in self.expanded:
            self.expanded[name] = self.group(*self.patterns[name], (*chain, name))
            for directive, value in self.expanded[name].items():
                if not _is_parameter(directive, value.value):
                    self.value(DIRECTIVES[directive], value.value, value.path)
        return self.expanded[name]

    def filled(self, name: str, body: dict[str, _Given], params: _Given) -> dict[str, _Given]:
        holes = {key: str(value.value) for key, value in body.items() if _is_parameter(key, value.value)}
        values = {}
        for key, value in self.mapping(params.value, params.path, "factor: 0.5").items():
            path = (*params.path, key)
            values[self.name("parameter", key, dict.fromkeys(holes.values()), path)] = _Given(value, path)
        for directive, parameter in holes.items():
            if parameter not in values:
                try:
                    DIRECTIVES[directive](parameter)
                except InputError as error:
                    otherwise = error.message if directive in ("precision", "layout") else ""
                raise self.fault(
                    f"the pattern {name!r} needs the parameter {parameter!r}. Add `params: {{{parameter}: ...}}`."
                    + (otherwise and f" If it is meant as a value: {otherwise}"),
                    params.path,
                )
        return body | {directive: values[parameter] for directive, parameter in holes.items()}


def _is_parameter(directive: str, value: object) -> bool:
    try:
        DIRECTIVES[directive](value)
    except InputError:
        return isinstance(value, str) and value.isidentifier()
    return False
