"""YAML as plain data with line numbers. Nothing in a file can run code or grow without bound."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import msgspec
import yaml

from emulator.common import units
from emulator.common.errors import InputError
from emulator.common.files import PathLike, read_text
from emulator.common.text import choose, fold

T = TypeVar("T")
Key = str | int
MAX_DEPTH, MAX_VALUES = 32, 1_000_000
_PROSE = r"note|comment|remark|description|name|label|source|machine$|version|torch"
_PLAIN = {"scalar": "str", "sequence": "seq", "mapping": "map"}
_TOO_LARGE = f"is past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels."
# YAML 1.1 reads `010` as 8, `1:30` as 90 and `1e9` as text. `2.10` and `7.000` stay text, to keep their zeros.
_FLOAT = r"(?![1-9]\d*\.\d+0$|[+-]?\d+$)[+-]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?0*[0-9]{1,2})?$"
_SCALARS: dict[str, tuple[str, Any, Any]] = {  # by tag: the form, its first characters, and the constructor
    "null": (r"(?i)(|~|null)$", ["", *"~nN"], lambda _, node: None),
    "bool": (r"(?i)(true|yes|false|no)$", "tTyYfFnN", lambda _, node: units.parse_yes_no(node.value)),
    "int": (r"[+-]?(0|[1-9][0-9]{0,17})$", "+-0123456789", lambda _, node: int(node.value)),
    "float": (_FLOAT, "+-.0123456789", lambda _, node: float(node.value)),
    "tag:yaml.org,2002:merge": ("<<$", "<", lambda _, node: node.value),
}


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: Any = {}  # noqa: RUF012
    depth = values = 0

    def descend_resolver(self, parent: Any, index: Any) -> None:
        """The C loader calls this on entering a node. Left alone, it would recurse until the stack overflows."""
        self.depth, self.values = self.depth + 1, self.values + 1
        if self.depth > MAX_DEPTH + 1 or self.values > MAX_VALUES:
            raise InputError(_TOO_LARGE, _line(parent))

    def ascend_resolver(self) -> None:
        self.depth -= 1

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Keys are text as written, and none is given twice."""
        first: dict[str, object] = {}
        for key, value in node.value:
            if node.flow_style and value.value == "" and str(key.value)[:1].isdigit():
                raise InputError(f"the comma before {key.value} ends a value. Quote the figure.", _line(key))
            if key.id != "scalar" or first.setdefault(key.value, key) is not key:
                cause = f"{key.value!r} is given twice. Keep one." if key.id == "scalar" else ""
                raise InputError(cause or "a key must be plain text. Put quotes around it.", _line(key))
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value) for key, value in node.value}


class _Dumper(yaml.SafeDumper):
    """Quotes whatever we or YAML 1.1 would read back as something other than text."""


for _tag, (_form, _first, _constructor) in _SCALARS.items():
    yaml.add_implicit_resolver(_tag, re.compile(_form), _first, _Loader, _Dumper)
    _Loader.add_constructor(_tag, _constructor)


def _line(node: Any) -> str:
    return f"line {node.start_mark.line + 1}"


def _figures(value: Any) -> Iterator[tuple[str, bool]]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not re.search(_PROSE, fold(key))]
    if isinstance(value, list):
        yield from chain.from_iterable(map(_figures, value))
    else:
        yield str(value).removesuffix(".0"), False  # it may have been written as 1e9


class Document(msgspec.Struct, frozen=True, dict=True):
    data: Any  # dicts with string keys, lists, strings, finite numbers, booleans and None
    name: str
    root: Any = None

    def where(self, *path: Key) -> str:
        """Gives `file, line N` for the entry at `path`, or for the nearest entry that holds it."""
        start, node = None, self.root
        for step in path:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                start = node = node.value[step]
            elif isinstance(node, yaml.MappingNode):
                alike = [entry for entry in reversed(node.value) if fold(entry[0].value) == fold(step)]
                start, node = max(alike, key=lambda entry: entry[0].value == step, default=(start, None))
        return f"{self.name}, {_line(start)}" if start else self.name

    @cached_property
    def marks(self) -> set[str]:
        """These are the decimal marks that the file's figures prove. Notes, names and versions have no say."""
        return units.decimal_marks(_figures(self.data))

    def convert(self, schema: type[T]) -> T:
        """Gives the data as a msgspec type. Give Structs `forbid_unknown_fields=True` to catch misspelt keys."""
        try:
            return msgspec.convert(self.data, schema, strict=False)
        except msgspec.ValidationError:
            from msgspec.inspect import type_info
        try:
            return msgspec.convert(self._respelled(self.data, type_info(schema)), schema, strict=False)
        except msgspec.ValidationError as error:
            steps = re.findall(r"\.(\w+)|\[(\d+)\]", str(error).partition(" - at ")[2].partition("[...]")[0])
            where = self.where(*(key or int(index) for key, index in steps))
            raise InputError(f"{error}. Correct that entry.", where) from None

    def _respelled(self, value: Any, info: Any, *path: Key) -> Any:
        """Reads keys, names and figures as people write them, in the way that a scenario's fields do."""
        types = {type(option).__name__: option for option in getattr(info, "types", [info])}
        fields = {field.encode_name: field.type for field in getattr(types.get("StructType"), "fields", ())}
        if isinstance(value, list) and (holder := types.get("ListType") or types.get("VarTupleType")):
            return [self._respelled(item, holder.item_type, *path, index) for index, item in enumerate(value)]
        if isinstance(value, dict) and (holder := types.get("DictType")):
            return {key: self._respelled(item, holder.value_type, *path, key) for key, item in value.items()}
        try:
            if isinstance(value, dict) and fields:
                parent, result = path, {}
                for key, item in value.items():
                    path = (*parent, key)
                    if (name := choose("key", key, fields)) in result:
                        raise InputError(f"{name!r} is given twice. Keep one.")
                    result[name] = self._respelled(item, fields[name], *path)
                return result
            if type(value) not in (str, int, float):
                return value
            if "LiteralType" in types:
                return choose("value", value, map(str, types["LiteralType"].values))
            if "StrType" not in types and types.keys() & {"IntType", "FloatType"}:
                text = units.plain_figure(str(value), whole := "IntType" in types, self.marks)
                return units.parse_count(text) if whole else units.parse_number(text)
            return units.parse_yes_no(value) if "BoolType" in types else str(value)
        except InputError as error:
            named = f", {path[-1]}" if path and not isinstance(value, dict) else ""
            raise error.at(self.where(*path) + named) from None

    def check_format(self, kind: str, newest: int) -> None:
        entries = self.data.items() if isinstance(self.data, dict) else ()
        check_version(kind, next((v for k, v in entries if fold(k) == "version"), 1), newest, self.name)


def check_version(kind: str, version: object, newest: int, where: str) -> None:
    if not (number := re.fullmatch(r"\s*0*([1-9]\d{0,8})(\.0+)?\s*", str(version), re.ASCII)):
        raise InputError(f"its version must be a whole number from 1 up, not {version!r}.", where)
    if int(number[1]) > newest:
        cause = f"this {kind} has format {number[1]}, and this release reads formats up to {newest}."
        raise InputError(f"{cause} Upgrade gpu-emulator to open it.", where)


def _size(node: Any, room: int = MAX_VALUES, depth: int = 0) -> int:
    """Counts an alias as all that it repeats, and 64 characters as a value. It also refuses tags."""
    if node.tag not in (f"tag:yaml.org,2002:{_PLAIN[node.id]}", *(_SCALARS if node.id == "scalar" else ())):
        raise InputError("YAML tags are not allowed. Write plain values.", _line(node))
    size = 1 + len(node.value) // 64
    for child in () if node.id == "scalar" else chain(*node.value) if node.id == "mapping" else node.value:
        if depth >= MAX_DEPTH or (size := size + _size(child, room - size, depth + 1)) > room:
            raise InputError(_TOO_LARGE, _line(node))
    return size


def parse_yaml(text: str, name: str) -> Document:
    try:
        roots = [root for root in yaml.compose_all(text, _Loader) if root.value != "" and _size(root)]
        if roots[1:]:
            raise InputError("a second YAML document starts here. Keep one per file.", _line(roots[1]))
        return Document(_Loader("").construct_object(roots[0], deep=True) if roots else None, name, *roots)
    except InputError as error:
        raise InputError(error.message, f"{name}, {error.where}") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = "Indent with spaces, and put quotes around text with : * or #."
        where = f"{name}, line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else name
        raise InputError(f"is not valid YAML ({cause}). {fix}", where) from None


def read_yaml(path: PathLike) -> Document:
    return parse_yaml(read_text(path), str(path))


def dump_yaml(data: object) -> str:
    """Writes plain data or msgspec Structs, with keys in order and rows of figures on one line."""
    style: Any = {"sort_keys": False, "default_flow_style": None, "allow_unicode": True, "width": 110}
    return str(yaml.dump(msgspec.json.decode(msgspec.json.encode(data)), Dumper=_Dumper, **style))
