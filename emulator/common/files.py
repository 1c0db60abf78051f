"""Reads files however they were saved, and writes them whole or not at all, and never over an input."""

from __future__ import annotations

import atexit
import codecs
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TextIO

from emulator.common.errors import InputError
from emulator.common.streams import Identity, descriptor, identity, is_stream
from emulator.common.text import strip_ansi
from emulator.common.units import MIB, format_bytes

PathLike = str | os.PathLike[str]
Content = Literal["trace", "profiler trace", "calibration", "report"]
MAX_TEXT_BYTES = 32 * MIB
MAX_PIPED_BYTES = 256 * MIB
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_MARKS: dict[Content, bytes] = {
    "trace": rb'(?s)\A[^\w<]*\{.*"format"\s*:\s*"gpu-emulator-trace"',
    "profiler trace": rb'(?s)\A[^\w<]*\{.*"(schemaVersion|deviceProperties|distributedInfo)"\s*:',
    "calibration": rb"(?im)(^|[{,]) *['\"]?format['\"]? *:\s*['\"]?gpu.?emulator.?calibration",
}
_IS_INPUT = "is also an input, which would be lost. Choose another name."


@dataclass
class _Command:
    """The files of one command line. A Python session has none: it may save over what it once read."""

    stdout: TextIO
    cleanup: ExitStack
    inputs: set[Identity] = field(default_factory=set)
    reports: dict[Identity | str, str] = field(default_factory=dict)


_command: ContextVar[_Command | None] = ContextVar("command", default=None)
_copies: dict[tuple[int, int, int], str] = {}


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """While this lasts, no file that has been read can be written."""
    with ExitStack() as cleanup:
        cleanup.callback(_command.reset, _command.set(_Command(sys.stdout, cleanup)))
        cleanup.callback(_drop_copies)
        yield


def files_of(path: PathLike) -> list[PathLike]:
    """The file itself, or the JSON files of a folder."""
    with suppress(OSError, ValueError):
        return [each for each in sorted(Path(path).iterdir()) if each.name.endswith((".json", ".json.gz"))]
    return [path]


def note_input(path: PathLike) -> None:
    """For a file or folder that is read without `read_bytes`, is served from a cache, or will be read later."""
    if command := _command.get():
        found = set(filter(None, map(identity, [0] if path == "-" else files_of(path))))
        command.inputs |= found
        for each in found & command.reports.keys():
            raise InputError(_IS_INPUT, command.reports[each])


@atexit.register
def _drop_copies() -> None:
    for copy in set(_copies.values()):
        Path(copy).unlink(missing_ok=True)
    _copies.clear()


def rereadable(path: PathLike, limit: int = MAX_PIPED_BYTES) -> str:
    """The path itself, or for a pipe or `-`, that of a copy of what it held."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a file's name cannot be of type {type(path).__name__}. Give a path.")
    note_input(path)
    if not is_stream(path):
        return os.fspath(path)
    import tempfile

    source = 0 if path == "-" else path

    def key() -> tuple[int, int, int]:
        status = os.stat(source)
        return status.st_dev, status.st_ino, status.st_mtime_ns

    try:
        if key() not in _copies:
            with open(source, "rb", closefd=source != 0) as file:
                content = _within(file.read(limit + 1), limit, path)
            with tempfile.NamedTemporaryFile(prefix="piped-", delete=False) as copy:
                _copies[key()] = copy.name
                copy.write(content)
        return _copies[key()]
    except OSError as error:
        raise unreadable(path, error) from None


def data_folder(name: str) -> Path:
    """`calibration` or `traces`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name


def unreadable(path: PathLike, error: OSError | ValueError) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"cannot be read ({cause}). Check the path.", str(path))


def _within(content: bytes, limit: int, path: PathLike) -> bytes:
    if len(content) > limit:
        raise InputError(
            f"is larger than the limit of {format_bytes(limit)}. Is it the right file?", str(path)
        )
    return content


def read_bytes(path: PathLike, limit: int) -> bytes:
    source = rereadable(path, limit)
    try:
        with open(source, "rb") as file:
            content = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    return _within(content, limit, path)


def decode_text(content: bytes, where: str) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or Windows-1252, without a BOM or colour codes."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif content[:200].count(0) > len(content[:200]) // 3:
        encodings = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\x00" not in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
            return strip_ansi(text.lstrip("\ufeff").rstrip("\x1a"))
    raise InputError("is not a text file. Save it as UTF-8 text (from a spreadsheet: as CSV).", where)


def read_text(path: PathLike) -> str:
    """Without the Markdown fence that comes along when a block is copied. Lines keep their numbers."""
    text = decode_text(read_bytes(path, MAX_TEXT_BYTES), str(path))
    return _FENCE.sub("", text) if text.lstrip().startswith("```") else text


def _content(start: bytes) -> Content:
    if start.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, MIB)
    start = start[:MIB].replace(b"\0", b"").removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF16_LE)
    return next((kind for kind, mark in _MARKS.items() if re.search(mark, start)), "report")


def content_of(path: PathLike) -> Content:
    """Whether a file is one of those that take a measurement to make again."""
    with suppress(OSError), open(path, "rb") as file:
        return _content(file.read(MIB))
    return "report"


def check_writable(
    path: PathLike, overwrite: bool = True, content: Content | None = None, extends: bool = False
) -> None:
    """Refuses a bad output path. Call it before long work, so that the work is not lost.

    `content` is what will be written. With `extends`, it holds all that was read from the same file.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"{path!r} is not a file's name. Give a path.")
    command, name = _command.get(), str(path)
    if path == "-":
        if command and sys.stdout is command.stdout:  # what is printed would spoil the output
            command.cleanup.enter_context(redirect_stdout(sys.stderr))
        return
    if os.path.isdir(path) or name.endswith(os.sep):
        raise InputError("is a folder. Give a file name.", name)
    if command and identity(path) in command.inputs and not (extends and content_of(path) == content):
        raise InputError(_IS_INPUT, name)
    if is_stream(path) or descriptor(path) is not None:
        return
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise InputError(
            f"the folder {os.path.dirname(name) or folder!r} does not exist. Create it first.", name
        )
    if not os.access(folder, os.W_OK):
        raise InputError("its folder cannot be written to. Choose another.", name)
    if not os.path.exists(path):
        return
    held = content_of(path)
    if held == "profiler trace" or (content and held not in ("report", content)):
        raise InputError(f"holds a {held}, which this output would destroy. Choose another name.", name)
    if not overwrite:
        raise InputError("already exists. Choose another name, or add --force to replace it.", name)
    if not os.access(path, os.W_OK):
        raise InputError("is read-only. Choose another name.", name)


def reserve_report(path: str) -> None:
    """Checks the path of a table, page or picture, and has any later attempt to read it refused at once."""
    check_writable(path, content="report")
    if (command := _command.get()) and (path == "-" or not is_stream(path)):
        key = identity(path) or os.path.realpath(path)
        if key in command.reports:
            raise InputError("is named for two outputs. Give each its own file.", path)
        command.reports[key] = path


def write_file(path: PathLike, content: str | bytes, overwrite: bool = True, extends: bool = False) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    check_writable(path, overwrite, _content(data), extends)
    command = _command.get()
    stdout = command.stdout if command else sys.stdout
    try:
        if path == "-":
            stdout.flush()
            if hasattr(stdout, "buffer"):
                stdout.buffer.write(data)
            else:  # a notebook's takes only text
                stdout.write(data.decode(errors="replace"))
            stdout.flush()
        elif (number := descriptor(path)) is not None or is_stream(path):
            if stdout:
                stdout.flush()
            with open(path if number is None else os.dup(number), "ab") as file:
                file.write(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot be written ({error.strerror}). Choose another path.", str(path)) from None


def _replace(target: Path, data: bytes) -> None:
    """Writes beside the target and renames, so that a failure leaves any earlier file as it was."""
    partial = target.with_name(f".partial-{os.urandom(6).hex()}")
    earlier = target.stat() if target.exists() else None
    try:
        partial.touch(0o600 if earlier else 0o666, exist_ok=False)
        partial.write_bytes(data)
        if earlier:
            with suppress(OSError, AttributeError):  # not everyone may, and Windows cannot
                os.chown(partial, earlier.st_uid, earlier.st_gid)
            partial.chmod(stat.S_IMODE(earlier.st_mode))
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
