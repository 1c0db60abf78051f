"""Reads, checks and writes trace files."""

from __future__ import annotations

import gzip
import io
import zlib

import msgspec

from emulator.common.documents import check_version
from emulator.common.errors import InputError
from emulator.common.files import PathLike, decode_text, read_bytes, rereadable, unreadable, write_file
from emulator.common.units import LARGEST, MIB, format_bytes
from emulator.trace.inputs import parse_input
from emulator.trace.schema import FORMAT, VERSION, Trace

MAX_TRACE_BYTES = 256 * MIB
MAX_RECORDS, MAX_VALUES = 8_000_000, 24_000_000
"""Small ones take ten times the memory that they take of the file."""
_GZIP = b"\x1f\x8b"
_REMAKE = "Make it again with `trace record`, `trace capture` or `trace import`."


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


def is_our_trace(path: PathLike) -> bool:
    """Tells our format from a profiler's, without reading a large file whole."""
    source = rereadable(path)
    try:
        with open(source, "rb") as file:
            zipped = file.read(2) == _GZIP
            file.seek(0)
            start = file.read(MIB)
        if zipped:
            start = zlib.decompressobj(wbits=31).decompress(start, 8 * MIB)
    except zlib.error:
        return False
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    return f'"{FORMAT}"'.encode() in start.replace(b"\0", b"")


def read_trace(path: PathLike) -> Trace:
    content = read_bytes(path, MAX_TRACE_BYTES)
    try:
        if content.startswith(_GZIP):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_TRACE_BYTES + 1)
        if len(content) > MAX_TRACE_BYTES:
            raise InputError(f"unpacks to more than the limit of {format_bytes(MAX_TRACE_BYTES)}.")
        if content.count(b"{") + content.count(b"[") > MAX_RECORDS or content.count(b",") > MAX_VALUES:
            raise InputError(
                f"holds more than the limit of {MAX_RECORDS:,} objects or {MAX_VALUES:,} values."
            )
        if not content.startswith(b'{"'):
            content = decode_text(content, str(path)).encode()
        header = msgspec.json.decode(content, type=_Header)
        if header.format != FORMAT:
            raise InputError(f"is not a trace of ours. {_REMAKE}")
        check_version("trace", header.version, VERSION, str(path))
        trace = msgspec.json.decode(content, type=Trace)
        check_trace(trace)
    except InputError as error:
        raise error.at(str(path)) from None
    except (msgspec.DecodeError, OSError, EOFError, zlib.error, UnicodeError, RecursionError) as error:
        raise InputError(f"the trace is damaged ({error}). {_REMAKE}", str(path)) from None
    return trace


def write_trace(trace: Trace, path: PathLike, overwrite: bool = False) -> None:
    """JSON, compressed if the name ends in .gz. The same trace always gives the same bytes."""
    check_trace(trace)
    content = msgspec.json.encode(trace)
    content = gzip.compress(content, mtime=0) if str(path).endswith(".gz") else content
    # `trace record --add` is the one command that writes a trace over the one that it read.
    write_file(path, content, overwrite, extends=trace.origin == "recorded")


def check_trace(trace: Trace) -> None:
    """Refuses a trace whose parts do not fit together."""
    if fault := _fault(trace):
        raise InputError(f"the trace is damaged ({fault}). {_REMAKE}")


def _fault(trace: Trace) -> str | None:
    if not trace.primitives:
        return "it has no primitives"
    if trace.input is not None:
        parse_input(trace.input)
    batches = [measurement.batch for measurement in trace.measurements]
    if batches and (batches != sorted(set(batches)) or trace.batch not in batches):
        return "its measurements must rise in batch size and include the trace's own"
    tensors = len(trace.tensors)
    if any(len(tensor.shape) > 64 or tensor.elements > LARGEST for tensor in trace.tensors):
        return "a tensor is impossibly large"
    for parameter in trace.parameters + trace.buffers:
        if max(parameter.tensor, parameter.gradient or 0) >= tensors:
            return f"{parameter.name!r} refers to a missing tensor"
    seen: set[int] = set()
    timings = (0, len(batches))
    for row in trace.primitives:
        if row.id in seen:
            return f"two primitives have the id {row.id}"
        if max(row.reads + row.writes, default=-1) >= tensors:
            return f"primitive {row.id} refers to a missing tensor"
        if not seen.issuperset(row.waits) or (row.partner is not None and row.partner not in seen):
            return f"primitive {row.id} refers to one that does not come before it"
        if len(row.host_seconds) not in timings or len(row.device_seconds) not in timings:
            return f"primitive {row.id} needs one time per measurement"
        seen.add(row.id)
    return None
