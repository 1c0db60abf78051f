"""Reads launch files of any format as flat keys. Nothing in them is run."""

from __future__ import annotations

import ast
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from emulator.common.documents import Document, parse_yaml
from emulator.common.errors import InputError
from emulator.common.files import PathLike, read_text
from emulator.launch.reader import LaunchFiles, Setting, Source, beside, launch_of, normal
from emulator.launch.shell import Script, split
from emulator.launch.tables import COMMENT, TOOLS, text_of, tool_named
from emulator.scenario.parsing import field_name, parse_field

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FIRST_LINES = {
    "toml": r"\[[\w.]+\]\s*(#.*)?$",
    "yaml": r"""\{\s*("|$)|["']?\w[\w.-]*["']?\s*:(\s|$)""",
    "py": r"config(\.\w+)+ = ",
}
_STRING_OR_COMMENT = r"""("(?:\\.|[^"\\])*")|(?<![^\s,{])(?://.*|#.*|/\*(?s:.*?)\*/)"""
_PROGRAMS = r"(\S*/)?(python[\d.]*|torchrun|accelerate|deepspeed|trl|axolotl|llamafactory-cli)"
_SUFFIXES = {"toml": "toml", "yaml": "yaml", "yml": "yaml", "json": "yaml", "py": "py", "sh": "flags"}


def read_launch(paths: PathLike | Iterable[PathLike], flags: Mapping[str, object]) -> LaunchFiles:
    """`flags` are the fields as the user gave them. Those with several values count as varied."""
    names = list(map(os.path.expanduser, [paths] if isinstance(paths, str | os.PathLike) else paths))
    given = [_source(read_text(name), str(name)) for name in names]
    seen, overrides = set(map(os.path.realpath, names)), _overrides(flags)
    sources = [named for source in given for named in _with_named_files(source, seen)]
    # TRL's files and Trainer's can look alike, so --framework decides.
    meant = {"trl": "trl", "transformers": "trainer"}.get(overrides.get("framework", ""))
    for source in sources:
        if meant and source.tools[:1] in (("trl",), ("trainer",)):
            source.tools = (meant, *source.tools[1:])
    launch = launch_of(sources, overrides)
    for sentence in launch.sentences("refuses"):
        raise InputError(sentence, launch.sources[-1].name)
    if not (launch.fields().keys() | overrides.keys()) & {"model", "trace"}:
        raise InputError(
            "names no model. Add --model, with a name or a config.json.", launch.sources[-1].name
        )
    return launch


def _overrides(flags: Mapping[str, object]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for name, value in ((field_name(key), value) for key, value in flags.items() if value is not None):
        try:
            overrides[name] = parse_field(name, value) if name != "model" or isinstance(value, str) else None
        except InputError:  # a list, or a mistake that is reported when the flags are read
            overrides[name] = None
    if (overrides.get("input") or "").startswith("seq:"):
        overrides["seq_len"] = int(overrides["input"].removeprefix("seq:"))
    return overrides


def _with_named_files(source: Source, seen: set[str]) -> Iterator[Source]:
    """Gives the files that `source` names, and then itself, since it overrules them."""
    for key, setting in source.settings.items():
        last = normal(key).rpartition(".")[2]
        path = beside(setting.value, source.name) if last in _naming_keys() and setting.value else None
        if path and path.is_file() and os.path.realpath(path) not in seen:
            seen.add(os.path.realpath(path))
            section = last if last in ("fsdp_config", "accelerator_config") else ""
            shown_path = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
            named = _source(read_text(path), shown_path, section)
            yield from _with_named_files(named, seen)
            source.settings[key] = replace(setting, value="yes")
            if last == "config":  # the script's flags are then those of that file's tool
                source.tools = tuple(name for name in TOOLS if name in source.tools + named.tools)
    yield source


@cache
def _naming_keys() -> frozenset[str]:
    return frozenset(key for name in TOOLS for key in tool_named(name).names_files)


def _marked_tools(values: Mapping[str, str], name: str = "") -> tuple[str, ...]:
    pairs = [f"{normal(key)}={value}" for key, value in values.items()]
    pairs += [f"yaml:{pair}" for pair in pairs if name.endswith((".yaml", ".yml"))]
    return tuple(tool for tool in TOOLS if any(re.match(tool_named(tool).marks, pair) for pair in pairs))


def _source(text: str, name: str, section: str = "") -> Source:
    """`section` is the key under which another file named this one."""
    guesses = (
        style for style, start in _FIRST_LINES.items() if re.search(rf"^\s*({start})", text, re.MULTILINE)
    )
    style = _SUFFIXES.get(name.rpartition(".")[2].lower()) or (
        "flags" if re.search(r"^[^#\n]*(?<!\S)--\w", text, re.MULTILINE) else next(guesses, "flags")
    )
    source = Source(name, style)
    try:
        own = re.findall(rf"^\s*{COMMENT}(.*)", text, re.MULTILINE)
        source.own_flags = _flags(split(" ".join(own)))
        if style == "flags":
            data, source.left_out = _script(Script(text))
            document = Document(data, name)
        elif style == "yaml":
            document = parse_yaml(_as_yaml(text), name)
        else:
            document = Document(tomllib.loads(text) if style == "toml" else _assignments(text), name)
    except InputError as error:
        raise error.at(name) from None
    except (ValueError, SyntaxError, RecursionError) as error:
        raise InputError(f"cannot be read ({error}). Correct that.", name) from None
    for path, value in _flat(document.data if isinstance(document.data, dict) else {}):
        key = ".".join(filter(None, (section, *path)))
        source.settings[key] = Setting(text_of(value), key, name, document.where(*path))
    source.tools = _marked_tools({key: setting.value for key, setting in source.settings.items()}, name)
    return source


def _as_yaml(text: str) -> str:
    """JSON is YAML, but for its tabs and for the comments that DeepSpeed's reader allows."""
    bare = re.sub(_STRING_OR_COMMENT, lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return bare.replace("\t", " ") if bare.lstrip().startswith("{") else text


def _flat(data: Mapping[str, Any], *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in data.items():
        if isinstance(value, str) and re.fullmatch(r"""\{\s*["'].*\}""", value, re.DOTALL):  # JSON in a flag
            value = parse_yaml(value, key).data
        if not isinstance(value, dict) or key in _naming_keys():
            yield (*path, key), bool(value) if isinstance(value, dict) else value
        yield from _flat(value, *path, key) if isinstance(value, dict) else ()


def _flags(words: list[str]) -> dict[str, str]:
    """A flag takes the words up to the next one, or up to a program. The other words make up `command`."""
    values: dict[str, list[str]] = {"command": []}
    taking = values["command"]
    for word in words:
        named = re.fullmatch(r"(?:--([A-Za-z][\w.-]*)|([a-z][\w.]*)(?==))(?:=(.*))?", word, re.DOTALL)
        if named:
            taking = values[named[1] or named[2]] = [] if named[3] is None else [named[3]]
        elif re.fullmatch(rf"\S+\.(py|sh)|-[A-Za-z]|\d?[<>|&].*|{_PROGRAMS}", word):
            (taking := values["command"]).append(word)
        elif not taking or taking is values["command"] or not re.search(r"[$/.]", word) or word[0].isdigit():
            taking.append(word)
        else:
            (taking := values["command"]).append(word)
    files = [word for word in values["command"] if word.endswith((".yaml", ".yml", ".toml"))]
    values |= {"config": files[-1:]} if files and "config" not in values else {}
    return {key: " ".join(taken or ["yes"]) for key, taken in values.items() if taken or key != "command"}


def _command(words: list[str]) -> dict[str, str]:
    """The flags ahead of the launcher are those of srun, or of a container."""
    start = next((index for index, word in enumerate(words) if re.fullmatch(_PROGRAMS, word)), 0)
    if not start or words[0].startswith("-") or words[0].endswith((".py", ".sh")):
        return _flags(words)
    return {f"sbatch.{key}": value for key, value in _flags(words[:start]).items()} | _flags(words[start:])


def _script(script: Script) -> tuple[dict[str, str], tuple[str, ...]]:
    """The command with the most flags is the one that trains. A script with none may hold them in variables."""
    commands = [_command(words) for words in script.commands]
    best = max(
        commands, key=lambda flags: (bool(_marked_tools(flags)), "config" in flags, len(flags)), default={}
    )
    if not _marked_tools(best) and "config" not in best:
        best = _flags(split(" ".join(value for value in script.variables.values() if "--" in value)))
    batch = {f"sbatch.{key}": value for key, value in _flags(script.batch).items()}
    environment = {f"env.{name}": value for name, value in script.variables.items() if "{" not in value}
    return batch | environment | best, tuple(dict.fromkeys(script.left_out))


def _assignments(text: str) -> dict[str, Any]:
    """Reads `config.a.b = 1`, and the keywords of a recipe's `Trainer.Config(...)`. A call stands for its name."""
    found: dict[str, Any] = {}
    variables: dict[str, ast.expr] = {}

    def meant(node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) == "apply_transforms":
            node = node.args[0]  # the transforms themselves are collected below
        return variables.get(ast.unparse(node), node)

    def take(key: str, node: ast.expr) -> None:
        node = meant(node)
        if not isinstance(node, ast.Call):
            is_literal = re.fullmatch(r"-?[\d.e-]+|True|False|None|'[^']*'", ast.unparse(node))
            found[key] = ast.unparse(node).strip("'") if is_literal else f"${ast.unparse(node)}"
            return
        found[key or "command"] = ast.unparse(node.func)
        for keyword in node.keywords if key.count(".") < 4 else ():
            take(f"{key}.{keyword.arg}".lstrip("."), keyword.value)

    tree = ast.parse(textwrap.dedent(re.sub(r"(?m)^\s*#.*", "", text)))
    recipes = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    if len(recipes) > 1:
        raise InputError("holds several recipes. Give a file with only the one that you run.")
    for node in recipes[0].body if recipes else tree.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Attribute):
            take(ast.unparse(target).partition(".")[2], node.value)
        elif isinstance(node, ast.Assign):
            variables[ast.unparse(node.targets[0])] = meant(node.value)
        elif isinstance(node, ast.Return) and node.value:
            found, later = {}, found
            take("", node.value)
            found |= later
    calls = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return found | {name: True for name in calls if name.lower().endswith("transform")}
