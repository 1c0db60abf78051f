"""Reads files however they were saved, and writes them whole or not at all."""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path

from emulator.common.errors import InputError
from emulator.common.text import strip_ansi
from emulator.common.units import MIB, format_bytes

PathLike = str | os.PathLike[str]
MAX_TEXT_BYTES = 32 * MIB
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)


def data_folder(name: str) -> Path:
    """`calibration` or `traces`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name


def unreadable(path: PathLike, error: OSError | ValueError) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"cannot be read ({cause}). Check the path.", str(path))


def read_bytes(path: PathLike, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if len(content) > limit:
        raise InputError(
            f"is larger than the limit of {format_bytes(limit)}. Is it the right file?", str(path)
        )
    return content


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


def check_writable(path: PathLike, overwrite: bool = True) -> None:
    """Refuses a bad output path. Call it before long work, so that the work is not lost."""
    target = Path(path)
    if os.path.isdir(target):
        raise InputError("is a folder. Give a file name.", str(path))
    if not os.path.isdir(target.parent):
        raise InputError(f"the folder {str(target.parent)!r} does not exist. Create it first.", str(path))
    if not _is_stream(target) and not os.access(target.parent, os.W_OK):
        raise InputError("its folder cannot be written to. Choose another.", str(path))
    if not overwrite and os.path.exists(target):
        raise InputError("already exists. Choose another name, or add --force to replace it.", str(path))


def _is_stream(path: Path) -> bool:
    """Pipes and devices, such as /dev/stdout, must be written in place."""
    return os.path.exists(path) and not os.path.isfile(path)


def write_file(path: PathLike, content: str | bytes, overwrite: bool = True) -> None:
    """Writes beside the target and renames, so that a failure leaves any earlier file as it was."""
    check_writable(path, overwrite)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if _is_stream(Path(path)):
            Path(path).write_bytes(data)
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".partial-{os.urandom(6).hex()}")
        try:
            partial.write_bytes(data)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot be written ({error.strerror}). Choose another path.", str(path)) from None
