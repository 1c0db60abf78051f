"""Keeps captures on disk, so that a model that was asked about before needs neither torch nor the wait."""

from __future__ import annotations

import gzip
import hashlib
import os
import sys
import zlib
from contextlib import redirect_stdout, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec

from emulator.capture.request import Request
from emulator.common.errors import InputError
from emulator.common.files import write_file
from emulator.trace.schema import Trace

_LIBRARIES = ("torch", "torchvision", "transformers", "diffusers")
_CODE = ("capture/*.py", "capture/meta/*.py", "trace/schema.py")


class _Entry(msgspec.Struct):
    trace: Trace
    files: dict[str, str]
    """The digest of each of the user's files that the model was made from."""

    def is_fresh(self) -> bool:
        return all(_digest(path) == digest for path, digest in self.files.items())


_entries: dict[Request, _Entry] = {}


def captured(request: Request) -> Trace:
    """The same object on every call, until one of the model's files changes."""
    entry = _entries.get(request) or _read(request)
    if entry is None or not entry.is_fresh():
        entry = _capture(request)
    _entries[request] = entry
    return entry.trace


def _digest(path: str | Path) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return ""


@cache
def _software() -> tuple[str, ...]:
    """The libraries' versions, and the digests of our own code that captures."""
    package = Path(__file__).parents[1]
    versions = (found.version for name in _LIBRARIES for found in metadata.distributions(name=name))
    return (*versions, *(_digest(path) for pattern in _CODE for path in sorted(package.glob(pattern))))


def _path(request: Request) -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    key = hashlib.sha256(repr((request, _software())).encode()).hexdigest()
    return Path(folder, "gpu-emulator", f"{key[:32]}.json.gz")


def _read(request: Request) -> _Entry | None:
    try:
        return msgspec.json.decode(gzip.decompress(_path(request).read_bytes()), type=_Entry)
    except (OSError, EOFError, zlib.error, msgspec.DecodeError):
        return None


def _capture(request: Request) -> _Entry:
    try:
        from emulator.capture.meta.capture import capture_request

        with redirect_stdout(sys.stderr):
            trace, files = capture_request(request)
    except ModuleNotFoundError as error:
        if error.name not in _LIBRARIES:
            raise
        extra = "torch" if (request.library, error.name) == ("file", "torch") else "models"
        raise InputError(
            f"{request.name} is captured from its code, which needs {error.name}. "
            f"Install it with: pip install 'gpu-emulator[{extra}]'"
        ) from None
    entry, path = _Entry(trace, {file: _digest(file) for file in files}), _path(request)
    with suppress(OSError, InputError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, gzip.compress(msgspec.json.encode(entry), 1))
    return entry
