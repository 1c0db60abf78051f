"""Reads files however they were saved, and writes them whole or not at all, and never over other work."""

import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TextIO

from emulator.common.errors import InputError
from emulator.common.text import plain_lines
from emulator.common.units import MIB, format_bytes

PathLike = str | os.PathLike[str]
MAX_TEXT_BYTES, MAX_PIPED_BYTES = 32 * MIB, 256 * MIB
_MEASUREMENTS = {
    "trace": rb'(?s)\A[^\w<]*\{.*"format"\s*:\s*"gpu-emulator-trace"',
    "profiler trace": rb'(?s)\A[^\w<]*\{.*"(schemaVersion|deviceProperties|distributedInfo)"\s*:',
    "calibration": rb"(?im)(^|[{,]) *['\"]?format['\"]? *:\s*['\"]?gpu.?emulator.?calibration",
}
_REPORTS = {
    "table of answers": rb'\A(.*,step_seconds,step_seconds_low,|error(,.*)?\n"[^"\n]*, line \d)',
    "timeline": rb'(?s)\A\{"traceEvents":.*"note":"Simulated, not measured',
    "page": rb"(?s)\A<!doctype html>.*Simulated, not measured, by gpu-emulator",
    "plot": rb"(?s)\A(\x89PNG|%PDF|<\?xml).*Drawn by gpu-emulator",
}
# A command has its inputs, its stdout and its clean-up. A Python session may save over what it once read.
_command: ContextVar[tuple[list[os.stat_result], TextIO, ExitStack]] = ContextVar("command")
_copies: dict[tuple[int, int], IO[bytes]] = {}


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """While this lasts, no file that has been read can be written."""
    with ExitStack() as cleanup:
        cleanup.callback(_command.reset, _command.set(([], sys.stdout, cleanup)))
        yield


def data_folder(name: str) -> Path:
    """Finds `calibration` or `traces`: inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / f"_{name}" if (package / f"_{name}").is_dir() else package.parent / name


def files_of(path: PathLike) -> Sequence[PathLike]:
    """Lists the file itself, or the JSON files of a folder."""
    folder = Path(path)
    return sorted([*folder.glob("*.json"), *folder.glob("*.json.gz")]) if os.path.isdir(path) else [path]


def is_stream(path: PathLike) -> bool:
    """Tells whether this is `-`, a pipe or a device, which can be neither replaced nor read twice."""
    special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return special or bool(re.fullmatch(r"-|/dev/(std\w+|fd/\d+)", str(path)))


def note_input(path: PathLike) -> None:
    """Keeps the command's outputs off a file or folder that is read without `read_bytes`."""
    with suppress(LookupError, OSError, ValueError):
        _command.get()[0].extend(os.stat(0 if file == "-" else file) for file in files_of(path))


def unreadable(path: PathLike, error: OSError | ValueError) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"cannot be read ({cause}). Check the path.", str(path))


def _within(content: bytes, limit: int, path: PathLike) -> bytes:
    if len(content) > limit:
        raise InputError(f"is past the limit of {format_bytes(limit)}. Is it the right file?", str(path))
    return content


def rereadable(path: PathLike, limit: int = MAX_PIPED_BYTES) -> str:
    """Returns the path itself, or for a pipe or `-`, that of a copy of what it held."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a file's name cannot be of type {type(path).__name__}. Give a path.")
    note_input(path)
    if not (is_stream(path) and os.path.exists(source := 0 if path == "-" else path)):
        return os.fspath(path)
    if (os.stat(source).st_ino, os.stat(source).st_mtime_ns) not in _copies:
        copy = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
        with open(source, "rb", closefd=source != 0) as pipe:
            copy.write(_within(pipe.read(limit + 1), limit, path))
        _copies[os.stat(source).st_ino, os.stat(source).st_mtime_ns] = copy
    return _copies[os.stat(source).st_ino, os.stat(source).st_mtime_ns].name


def read_bytes(path: PathLike, limit: int) -> bytes:
    source = rereadable(path, limit)
    try:
        with open(source, "rb") as file:
            content = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    return _within(content, limit, path)


def decode_text(content: bytes, where: str) -> str:
    """UTF-8 is read as it is, since charset-normalizer takes short UTF-8 files with a `€` for Windows-1252."""
    text = content.decode(errors="replace")
    if "\ufffd" in text or "\0" in text:
        from charset_normalizer import from_bytes

        encodings = ["cp1252", "utf_16", "utf_16_le", "utf_16_be"]
        text = str(from_bytes(content, cp_isolation=encodings, threshold=5).best() or "\0")
    if "\0" in text:
        raise InputError("is not a text file. Save it as UTF-8 text (from a spreadsheet: as CSV).", where)
    return plain_lines(text)


def read_text(path: PathLike) -> str:
    """Leaves out the Markdown fence that comes along when a block is copied. Lines keep their numbers."""
    text = decode_text(read_bytes(path, MAX_TEXT_BYTES), str(path))
    return re.sub(r"(?m)^```\w* *$", "", text) if text.lstrip().startswith("```") else text


def _kind(content: bytes) -> str | None:
    """Names the measurement or the report of ours that a file's first and last MiB belong to."""
    with suppress(zlib.error):
        content = zlib.decompressobj(wbits=31).decompress(content, MIB)
    content = (content[:MIB] + content[MIB:][-MIB:]).replace(b"\0", b"")
    return next((kind for kind, mark in (_REPORTS | _MEASUREMENTS).items() if re.search(mark, content)), None)


def check_writable(path: PathLike, force: bool, kind: str | None = None, extends: bool = False) -> None:
    """Refuses a bad output path. Call it before long work, so that the work is not lost.

    Without `force`, only a report replaces a file, and only one of its own `kind`. With `extends`, the output
    holds all that was read from the same file.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"{path!r} is not a file's name. Give a path.")
    name, (inputs, _, cleanup) = str(path), _command.get(([], None, None))
    if path == "-" and cleanup:  # what is printed would spoil the output
        cleanup.enter_context(redirect_stdout(sys.stderr))
    if os.path.isdir(path) or name.endswith(os.sep):
        raise InputError("is a folder. Give a file name.", name)
    if not (is_stream(path) or os.access(os.path.dirname(os.path.realpath(path)), os.W_OK)):
        raise InputError("its folder does not exist or is read-only. Create it, or choose another.", name)
    if is_stream(path) or not os.path.exists(path):
        return
    if not os.access(path, os.R_OK | os.W_OK):
        raise InputError("is read-only. Choose another name.", name)
    with open(path, "rb") as file:
        start = file.read(MIB)
        file.seek(max(MIB, os.path.getsize(path) - MIB))
        held = _kind(start + file.read())
    if not extends and any(os.path.samestat(read, os.stat(path)) for read in inputs):
        raise InputError("is also an input, which would be lost. Choose another name.", name)
    if held in _MEASUREMENTS and held != kind:
        raise InputError(f"holds a {held}, which this output would destroy. Choose another name.", name)
    if start.strip() and not force and not (held == kind and kind in _REPORTS):
        other = f", and is no {kind} that gpu-emulator wrote" * (kind in _REPORTS)
        raise InputError(f"already exists{other}. Choose another name, or add --force to replace it.", name)


def write_file(path: PathLike, content: str | bytes, force: bool = False, extends: bool = False) -> None:
    """Writes beside the target and renames, so that a failure leaves any earlier file as it was."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    check_writable(path, force, _kind(data), extends)
    if path in ("-", "/dev/stdout", "/dev/fd/1"):
        _, stdout, _ = _command.get((None, sys.stdout, None))
        stdout.flush()
        stdout.buffer.write(data)
    elif is_stream(path):
        with open(path, "ab") as stream:
            stream.write(data)
    else:
        with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.realpath(path)), prefix=".") as folder:
            (partial := Path(folder, "partial")).write_bytes(data)
            if os.path.exists(path):
                shutil.copymode(path, partial)
            os.replace(partial, os.path.realpath(path))
