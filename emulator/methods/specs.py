"""From `colout:p_row=0.2` or `file.py:Class:key=value` to a method, and running methods over a state."""

from __future__ import annotations

import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any, cast

from emulator.common import units
from emulator.common.errors import InputError, unknown_name
from emulator.common.files import read_text
from emulator.common.text import choose, fold
from emulator.methods.base import Event, Method, State
from emulator.methods.builtin import METHODS
from emulator.trace.file import check_trace
from emulator.trace.schema import Trace

MAX_METHODS = 32
MAX_PASSES = 64

_READERS: dict[str, Callable[[str], object]] = {
    "bool": units.parse_yes_no,
    "int": units.parse_count,
    "float": units.parse_number,
    "str": str,
}
_SYNONYMS = {
    **dict.fromkeys(("activationcheckpointing", "gradientcheckpointing"), "checkpointing"),
    **dict.fromkeys(("gradientcompression", "compression"), "compress-gradients"),
    "freezing": "layer-freezing",
}


def make_methods(specs: Sequence[object]) -> list[Method]:
    if len(specs) > MAX_METHODS:
        raise InputError(f"at most {MAX_METHODS} methods go together. Give fewer.", "--method")
    try:
        return [_from_text(spec) if isinstance(spec, str) else _checked(spec) for spec in specs]
    except InputError as error:
        raise error.at("--method") from error.__cause__


def _checked(method: object) -> Method:
    if isinstance(method, type):
        raise InputError(f"{method.__name__} is a class. Give an instance: {method.__name__}().")
    if not all(callable(getattr(method, name, None)) for name in ("match", "apply")):
        fix = "Give it match(event, state) and apply(event, state)."
        raise InputError(f"{type(method).__name__} is not a method. {fix}")
    return cast(Method, method)


def _from_text(spec: str) -> Method:
    """Code runs only for a `.py` path, which scenario files refuse."""
    if own := re.fullmatch(r"(?s)(.+?\.py)(?::(\w*)(?::(.*))?)?", spec):
        path, name, arguments = own[1], own[2], own[3] or ""
        defined = vars(_module(path, read_text(path)))
        classes = [key for key, value in defined.items() if hasattr(value, "apply") and value is not Method]
        if not name:
            raise InputError(f"name the class too, as in {path}:{(*classes, 'MyMethod')[0]}.")
        if not isinstance(defined.get(name), type):
            raise unknown_name("class", name, classes, path)
        kind = defined[name]
    else:
        name, _, arguments = spec.partition(":")
        name = choose("method", _SYNONYMS.get(fold(name), name), METHODS)
        kind = METHODS[name]
    with _explained(name):
        return _checked(kind(**_keywords(kind, arguments)))


@lru_cache(maxsize=16)
def _module(path: str, source: str) -> ModuleType:
    module = ModuleType(f"_gpu_emulator_method_{abs(hash((path, source)))}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with _explained(path):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _keywords(kind: type, arguments: str) -> dict[str, Any]:
    """Each value is read as the type that its parameter is annotated with, or else as its default's."""
    parameters, keywords = inspect.signature(kind).parameters, {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = argument.partition("=")
        if not parameters:
            raise InputError(f"takes no parameters. Leave out {argument[:40]!r}.")
        if not equals:
            fix = "Write KEY=VALUE, with a point for decimals. For several methods, repeat --method."
            raise InputError(f"{argument[:40]!r} has no value. {fix}")
        parameter = parameters[choose("parameter", key, parameters)]
        if parameter.name in keywords:
            raise InputError(f"{parameter.name} is given twice. Keep one.")
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        read = _READERS.get(str(annotation)) or _READERS.get(type(parameter.default).__name__, _guess)
        keywords[parameter.name] = read(value)
    return keywords


def _guess(text: str) -> object:
    try:
        return int(text) if text.isdecimal() else units.parse_number(text)
    except ValueError:
        return text


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Says which method failed, and for an error in users' own code, on which line."""
    try:
        yield
    except InputError as error:
        if error.where:
            raise
        raise InputError(f"{name}: {error.message}", "--method") from None
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "--method" if frame.filename == __file__ else f"{frame.filename}, line {frame.lineno}"
        raise InputError(f"{name} raised {type(error).__name__}: {error}. Correct it.", where) from error


def run_methods(methods: Sequence[Method], state: State) -> None:
    """Goes through the events, and at each one through the methods in their order."""
    names = {kind: name for name, kind in METHODS.items()}
    for event in Event:
        for method in methods:
            with _explained(names.get(type(method), type(method).__name__)):
                before = state.trace
                if method.match(event, state):
                    method.apply(event, state)
                    _check(state, state.trace is not before and type(method) not in names)


def _check(state: State, new_trace: bool) -> None:
    if not (isinstance(state.trace, Trace) and state.trace.primitives):
        raise InputError("state.trace must be a trace with primitives. Assign a changed copy of it.")
    if new_trace:
        check_trace(state.trace)
        if not all(
            0 <= value < math.inf for row in state.trace.primitives for value in (row.flops, row.time_scale)
        ):
            raise InputError("flops and time_scale must be finite and not negative. Correct them.")
    if not (isinstance(state.passes, int) and 1 <= state.passes <= MAX_PASSES):
        raise InputError(f"state.passes is {state.passes}. Give a whole number from 1 to {MAX_PASSES}.")
    for name, low in (("input_ratio", 1e-12), ("loader_seconds", 0)):
        if not low <= getattr(state, name) <= 1e12:
            raise InputError(f"state.{name} is {getattr(state, name)}. Give a figure from {low:g} to 1e12.")
