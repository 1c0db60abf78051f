"""Keeps captures on disk, so that a model that was asked about before needs neither torch nor the wait."""

from __future__ import annotations

import gzip
import hashlib
import os
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from emulator.capture.request import Request
from emulator.common.errors import InputError
from emulator.common.files import write_file
from emulator.common.units import MIB
from emulator.models.builtin import Traits
from emulator.trace.schema import Trace

_LIBRARIES = ("torch", "torchvision", "transformers", "diffusers")
_PACKAGE = Path(__file__).parents[1]
_CODE = ("capture/*.py", "capture/meta/*.py", "costs/routines.py", "graph/*.py", "trace/schema.py")


class _Cached(msgspec.Struct):
    trace: Trace
    traits: Traits
    files: dict[str, str]
    """The digest of each of the user's files that the model was made from."""

    def is_fresh(self) -> bool:
        return all(_digest(path) == digest for path, digest in self.files.items())


_entries: dict[Request, _Cached] = {}


def captured(request: Request) -> tuple[Trace, Traits]:
    """The same object on every call, until one of the model's files changes."""
    entry = _entries.get(request) or _read(request)
    if entry is None or not entry.is_fresh():
        entry = _capture(request)
    # A completed scenario spells out the input that was left to the model.
    _entries[request] = _entries[replace(request, input=entry.trace.input)] = entry
    return entry.trace, entry.traits


def _digest(path: str | Path) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return ""


@cache
def _software() -> tuple[str, ...]:
    """The libraries' versions, and the digests of our own code that captures."""
    versions = (found.version for name in _LIBRARIES for found in metadata.distributions(name=name))
    return (*versions, *(_digest(path) for pattern in _CODE for path in sorted(_PACKAGE.glob(pattern))))


def _path(request: Request) -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    key = hashlib.sha256(repr((request, _software())).encode()).hexdigest()
    return Path(folder, "gpu-emulator", f"{key[:32]}.json.gz")


def _read(request: Request) -> _Cached | None:
    try:
        return msgspec.json.decode(gzip.decompress(_path(request).read_bytes()), type=_Cached)
    except (OSError, EOFError, zlib.error, msgspec.DecodeError):
        return None


@cache
def _listeners() -> list[set[str]]:
    """The last of these sets is told of each file that is opened. Audit hooks stay for good, so one serves all."""
    listeners: list[set[str]] = []

    def note(event: str, details: tuple[Any, ...]) -> None:
        if listeners and event == "open" and isinstance(details[0], str) and not details[0].endswith(".pyc"):
            listeners[-1].add(os.path.abspath(details[0]))

    sys.addaudithook(note)
    return listeners


@contextmanager
def _files_read(request: Request) -> Iterator[set[str]]:
    """What a factory opens and imports, outside the installed packages.

    The modules beside it are forgotten afterwards, so that the next capture sees an edit to them.
    """
    files, known = set[str](), set(sys.modules)
    if request.library != "file":
        yield files
        return
    _listeners().append(files)
    try:
        yield files
    finally:
        _listeners().pop()
        factory = request.source.rpartition(":")[0]
        for name, module in list(sys.modules.items()):
            if _is_users(file := getattr(module, "__dict__", {}).get("__file__") or ""):
                beside = file.startswith(os.path.dirname(factory))
                files.update([file] * (beside or name not in known))
                if beside and name not in known:
                    del sys.modules[name]
        files -= {file for file in files if not _is_users(file)}
        files.add(factory)


def _is_users(path: str) -> bool:
    """A large file is left out: a checkpoint decides no shape, and would take long to digest."""
    others = (sysconfig.get_path("stdlib"), str(_PACKAGE), "/proc", "/sys")
    installed = path.startswith(others) or "site-packages" in path or "dist-packages" in path
    return not installed and os.path.isfile(path) and os.path.getsize(path) < MIB


def _capture(request: Request) -> _Cached:
    try:
        from emulator.capture.meta.capture import capture_request

        with redirect_stdout(sys.stderr), _files_read(request) as files:
            trace, traits = capture_request(request)
    except ModuleNotFoundError as error:
        if error.name not in _LIBRARIES:
            raise
        extra = "torch" if (request.library, error.name) == ("file", "torch") else "models"
        raise InputError(
            f"{request.name} is captured from its code, which needs {error.name}. "
            f"Install it with: pip install 'gpu-emulator[{extra}]'"
        ) from None
    entry, path = _Cached(trace, traits, {file: _digest(file) for file in files}), _path(request)
    with suppress(OSError, InputError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, gzip.compress(msgspec.json.encode(entry), 1), force=True)
    return entry
