"""YAML as plain data with line numbers. Nothing in a file can run code or grow without bound."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import yaml

from emulator.common.errors import InputError, unknown_name
from emulator.common.files import PathLike, read_text
from emulator.common.text import fold

T = TypeVar("T")
Key = str | int

MAX_DEPTH = 32
MAX_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 64
"""Long text counts as many values, since an alias can repeat it."""

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_FLOAT = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?0*\d{1,2})?", re.ASCII)
_WORDS = {"": None, "~": None, "null": None, "true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True)
class Document:
    """Dicts with string keys, lists, strings, finite numbers, booleans and None."""

    data: Any
    name: str
    lines: dict[tuple[Key, ...], int]

    def where(self, *path: Key) -> str:
        """`file, line N` for the entry at `path`, or for the nearest entry that holds it."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}, line {self.lines[path]}" if path else self.name

    def convert(self, schema: type[T]) -> T:
        """The data as a msgspec type. Give Structs `forbid_unknown_fields=True` to catch misspelt keys."""
        try:
            return msgspec.convert(self.data, schema, strict=False)
        except msgspec.ValidationError:
            return self._convert_loosely(schema)

    def _convert_loosely(self, schema: type[T]) -> T:
        import msgspec.inspect

        lines = dict(self.lines)

        def respell(value: Any, info: Any, old: tuple[Key, ...], new: tuple[Key, ...]) -> Any:
            """Matches keys and fixed values whatever their case, and names the line of an unknown key."""
            lines[new] = self.lines.get(old, 1)
            for option in getattr(info, "types", [info]):
                if isinstance(value, dict) and hasattr(option, "fields"):
                    fields = {fold(field.encode_name): field for field in option.fields}
                    result = {}
                    for key, item in value.items():
                        if (field := fields.get(fold(key))) is None:
                            names = [each.encode_name for each in option.fields]
                            raise unknown_name("key", key, names, self.where(*old, key))
                        name = field.encode_name
                        if name in result:
                            raise InputError(f"{name!r} is given twice. Keep one.", self.where(*old, key))
                        result[name] = respell(item, field.type, (*old, key), (*new, name))
                    return result
                if isinstance(value, dict) and hasattr(option, "value_type"):
                    return {k: respell(v, option.value_type, (*old, k), (*new, k)) for k, v in value.items()}
                if isinstance(value, list) and hasattr(option, "item_type"):
                    return [respell(v, option.item_type, (*old, i), (*new, i)) for i, v in enumerate(value)]
                if isinstance(value, str) and isinstance(option, msgspec.inspect.LiteralType):
                    choices = {fold(each): str(each) for each in option.values}
                    if fold(value) not in choices:
                        raise unknown_name("value", value, choices.values(), self.where(*old))
                    return choices[fold(value)]
                if type(value) in (int, float) and isinstance(option, msgspec.inspect.StrType):
                    return str(value)
            return value

        try:
            data = respell(self.data, msgspec.inspect.type_info(schema), (), ())
            return msgspec.convert(data, schema, strict=False)
        except msgspec.ValidationError as error:
            steps = re.findall(r"\.(\w+)|\[(\d+)\]", str(error).partition(" - at ")[2].partition("[...]")[0])
            where = Document(None, self.name, lines).where(*(key or int(index) for key, index in steps))
            raise InputError(f"{error}. Correct that entry.", where) from None

    def check_format(self, kind: str, newest: int) -> None:
        """Refuses a file whose `version` is newer than this release reads."""
        entries = self.data.items() if isinstance(self.data, dict) else ()
        check_version(kind, next((v for k, v in entries if fold(k) == "version"), 1), newest, self.name)


def check_version(kind: str, version: object, newest: int, where: str) -> None:
    if spelled := re.fullmatch(r"\s*(\d{1,9})(\.0)?\s*", str(version), re.ASCII):
        version = int(spelled[1])
    if type(version) is not int or version < 1:
        raise InputError(f"its version must be a whole number from 1 up, not {version!r}.", where)
    if version > newest:
        raise InputError(
            f"this {kind} has format {version}, and this release reads formats up to {newest}. "
            "Upgrade gpu-emulator to open it.",
            where,
        )


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _scalar(event: Any) -> Any:
    text: str = event.value
    if event.style:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


class _Builder:
    """Builds data from parser events, which, unlike yaml.load, keeps lines and cannot overflow the stack."""

    def __init__(self, text: str, name: str) -> None:
        self.events = yaml.parse(text, Loader=_LOADER)
        self.name = name
        self.lines: dict[tuple[Key, ...], int] = {}
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.values = 0

    def refuse(self, event: Any, message: str) -> InputError:
        return InputError(message, f"{self.name}, line {_line(event)}")

    def build(self, event: Any, path: tuple[Key, ...]) -> Any:
        before = self.values
        self.values += 1
        if self.values > MAX_VALUES or len(path) > MAX_DEPTH:
            raise self.refuse(event, f"is past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if type(event) is yaml.AliasEvent:
            if event.anchor not in self.anchors:
                raise self.refuse(event, f"*{event.anchor} refers to no anchor. Put quotes around a glob.")
            value, size = self.anchors[str(event.anchor)]
            self.values += size
            if self.values > MAX_VALUES:
                raise self.refuse(event, f"is past the limit of {MAX_VALUES:,} values.")
            return value
        if event.tag not in (None, "!"):
            raise self.refuse(event, "YAML tags are not allowed. Write plain values.")
        if type(event) is yaml.ScalarEvent:
            # As a number, PyTorch 1.10 would be 1.1.
            is_version = bool(path) and fold(path[-1]) in ("torchversion", "torch")
            value = event.value if is_version and _FLOAT.fullmatch(event.value) else _scalar(event)
            self.values += len(event.value) // _CHARACTERS_PER_VALUE
        elif type(event) is yaml.SequenceStartEvent:
            value = []
            while type(item := next(self.events)) is not yaml.SequenceEndEvent:
                self.lines[(*path, len(value))] = _line(item)
                value.append(self.build(item, (*path, len(value))))
        else:
            value = self.mapping(path)
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before
        return value

    def mapping(self, path: tuple[Key, ...]) -> dict[str, Any]:
        value: dict[str, Any] = {}
        while type(key := next(self.events)) is not yaml.MappingEndEvent:
            if type(key) is not yaml.ScalarEvent:
                raise self.refuse(key, "a key must be plain text. Put quotes around it.")
            if key.value in value:
                raise self.refuse(key, f"{key.value!r} is given twice. Keep one.")
            self.values += len(key.value) // _CHARACTERS_PER_VALUE
            self.lines[(*path, key.value)] = _line(key)
            value[key.value] = self.build(next(self.events), (*path, key.value))
        inherited = value.pop("<<") if isinstance(value.get("<<"), dict) else {}
        return {**inherited, **value}


def parse_yaml(text: str, name: str) -> Document:
    builder = _Builder(textwrap.dedent(text) if text.startswith(" ") else text, name)
    data = None
    try:
        for event in builder.events:
            if type(event) is yaml.DocumentStartEvent:
                document = builder.build(next(builder.events), ())
                if data is not None and document is not None:
                    raise builder.refuse(event, "a second YAML document starts here. Keep one per file.")
                data = document if data is None else data
    except (yaml.YAMLError, UnicodeError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(
            f"is not valid YAML ({cause}). Indent with spaces, and put quotes around text with : * or #.",
            f"{name}, line {mark.line + 1}" if mark else name,
        ) from None
    return Document(data, name, builder.lines)


def read_yaml(path: PathLike) -> Document:
    return parse_yaml(read_text(path), str(path))


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e9` and `nO`, which we would read back as a number or a boolean."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        mistakable = _FLOAT.fullmatch(text) or text.lower() in _WORDS
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if mistakable else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(data: object) -> str:
    """Plain data or msgspec Structs as YAML, with keys in order and rows of figures on one line."""
    plain = msgspec.json.decode(msgspec.json.encode(data))
    return yaml.dump(
        plain, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110
    )
