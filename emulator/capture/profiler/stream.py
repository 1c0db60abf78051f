"""Streams the events out of a torch.profiler file, mending what Kineto is known to write wrongly.

The file is cut between events, and each piece is decoded whole. That is several times faster than a
streaming parser, and a fault costs one event instead of the rest of the file.
"""

from __future__ import annotations

import codecs
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Raw, Struct, field

from emulator.common.errors import InputError
from emulator.common.files import PathLike, note_input, unreadable
from emulator.common.text import plural
from emulator.common.units import GIB, KIB, MIB, format_bytes

MAX_UNPACKED_BYTES = 32 * GIB
MAX_EVENT_BYTES = 32 * MIB
"""It also limits what stands before and after the events."""
MAX_DAMAGED_EVENTS = 100_000
_CHUNK = MIB
_OVERLAP = 16 * KIB
EXPORT = "Give a file written by torch.profiler's export_chrome_trace or tensorboard_trace_handler."

_Id = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_Size = Annotated[int, Meta(ge=-1, le=2**48)]
_Change = Annotated[int, Meta(ge=-(2**48), le=2**48)]
_NOTHING = Raw(b"")


class Arguments(Struct, frozen=True, gc=False):
    correlation: _Id = -1
    sequence: _Id = field(name="Sequence number", default=-1)
    device: int | str = -1
    stream: int | str = -1
    rank: Annotated[int, Meta(ge=-1, le=2**24)] = -1
    bytes: _Size = 0
    allocated: _Change = field(name="Bytes", default=0)
    total: _Change = field(name="Total Allocated", default=-1)
    device_type: _Change = field(name="Device Type", default=0)
    device_id: _Change = field(name="Device Id", default=0)
    size: Raw = _NOTHING
    """HIP gives a copy's bytes here, on its call."""
    dims: Raw = field(name="Input Dims", default=_NOTHING)
    old_dims: Raw = field(name="Input dims", default=_NOTHING)
    types: Raw = field(name="Input type", default=_NOTHING)
    strides: Raw = field(name="Input Strides", default=_NOTHING)
    values: Raw = field(name="Concrete Inputs", default=_NOTHING)
    collective: str = field(name="Collective name", default="")
    elements_in: _Size = field(name="In msg nelems", default=0)
    elements_out: _Size = field(name="Out msg nelems", default=0)
    group: _Size = field(name="Group size", default=0)
    dtype: str = ""


class ChromeEvent(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Annotated[float, Meta(ge=0, le=1e17)] = 0.0
    dur: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    args: Arguments | None = None


_MANY = msgspec.json.Decoder(list[ChromeEvent], strict=False)
_ONE = msgspec.json.Decoder(ChromeEvent, strict=False)
_FAULTS = (msgspec.DecodeError, UnicodeError, RecursionError)
_START = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[(?=\s*[{\]])|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(rb'\}\s*(,)\s*\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"\s*:')
_STRING = r'"(?:[^"\\]|\\.)*"?'
_BARE = re.compile(
    rf"({_STRING})|(?<=[:,\[])\s*(?:-?(?i:inf(?:inity)?|nan)|N/A|0x[0-9a-fA-F]+)|,\s*(?=[}}\]])"
)
_BACKSLASH = re.compile(r'(\\u[0-9a-fA-F]{4}|\\\\|\\"(?!\s*[,}]\s*["}\n]))|\\')
_NAME = re.compile(r'("name"\s*:\s*")(.{0,4000}?)("\s*,\s*"(?:pid|tid|ts|cat|ph)"\s*:)', re.DOTALL)


def _mend(piece: bytes) -> str:
    text = piece.decode(errors="replace")
    text = _NAME.sub(lambda match: match[1] + re.sub(r'["\\]', "_", match[2]) + match[3], text, count=1)
    text = _BACKSLASH.sub(lambda match: match[1] or "/", text)
    text = re.sub(r"[\x00-\x1f]", " ", text)
    return _BARE.sub(lambda match: match[1] or ("" if match[0].startswith(",") else "0"), text)


class EventStream:
    """Iterates over batches of events. Afterwards `header` is whatever stood around them."""

    def __init__(self, path: PathLike, progress: Callable[[int], None] | None = None) -> None:
        self._path, self._progress = path, progress
        self._mended = self._dropped = 0
        self.cut_off = True
        """Until the end of the events has been seen, the file counts as cut off."""
        self.header = b""

    @property
    def warnings(self) -> Iterator[str]:
        if self.cut_off:
            yield "The profiler file is cut off; only the steps that it holds whole were used."
        if self._mended:
            yield f"The profiler file is not valid JSON: {plural(self._mended, 'event')} had to be repaired."
        if self._dropped:
            yield f"Left out {plural(self._dropped, 'damaged event')} of the profiler file."

    def __iter__(self) -> Iterator[list[ChromeEvent]]:
        pending, started = b"", False
        for chunk in self._text():
            unseen = max(0, len(pending) - _OVERLAP)
            pending += chunk
            if not self.cut_off:
                pending, self.header = b"", self.header + pending
            elif not started and (match := _START.search(pending, unseen)):
                self.header, pending, started = pending[: match.start()], pending[match.end() :], True
                unseen = 0
            if started and (cut := _last_boundary(pending, unseen)):
                piece, pending = pending[:cut], pending[cut + 1 :]
                yield self._decode(piece)
            if len(pending) + len(self.header) > MAX_EVENT_BYTES:
                raise InputError(f"has no profiler event in {format_bytes(MAX_EVENT_BYTES)}. {EXPORT}")
        if not started:
            raise InputError(f"{'holds no `traceEvents`' if pending.strip() else 'is empty'}. {EXPORT}")
        yield self._one_by_one(pending, last=True)

    def _decode(self, piece: bytes) -> list[ChromeEvent]:
        if self.cut_off:
            with suppress(*_FAULTS):
                return _MANY.decode(b"[" + piece + b"]")
        return self._one_by_one(piece, last=False)

    def _one_by_one(self, piece: bytes, last: bool) -> list[ChromeEvent]:
        cuts = [-1, *(match.start(1) for match in _BETWEEN.finditer(piece)), len(piece)]
        events = []
        for start, end in pairwise(cuts):
            one = piece[start + 1 : end]
            if not self.cut_off:
                self.header += b"," + one
                continue
            try:
                events.append(_ONE.decode(one))
            except _FAULTS:
                events += self._salvage(one, last and end == len(piece))
        if self._dropped > MAX_DAMAGED_EVENTS:
            raise InputError(f"has more than {MAX_DAMAGED_EVENTS:,} damaged events. Export it again.")
        return events

    def _salvage(self, piece: bytes, last: bool) -> list[ChromeEvent]:
        """The events of a piece that is malformed, or in which the array ends."""
        events, rest = _leading_events(piece.decode(errors="surrogateescape"))
        if not rest.startswith("]") and len(piece) < MIB and (mended := _leading_events(_mend(piece)))[0]:
            self._mended += bool(rest)
            events, rest = mended
        if rest.startswith("]"):
            self.cut_off = False
            self.header += rest.encode(errors="replace")
        elif rest and not last:
            self._dropped += 1
        self._dropped += events.count(None)
        return [event for event in events if event]

    def _text(self) -> Iterator[bytes]:
        """Yields UTF-8, also where PowerShell's redirection has turned the file into UTF-16."""
        decoder, total = None, 0
        note_input(self._path)
        try:
            with open(self._path, "rb") as file:
                for chunk in _unpacked(file):
                    if not total and chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                        decoder = codecs.getincrementaldecoder("utf-16")("replace")
                    total += len(chunk)
                    if total > MAX_UNPACKED_BYTES:
                        limit = format_bytes(MAX_UNPACKED_BYTES)
                        raise InputError(f"is larger than the limit of {limit}. Profile fewer steps.")
                    if self._progress and file.seekable():
                        self._progress(file.tell())
                    yield decoder.decode(chunk).encode() if decoder else chunk
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise unreadable(self._path, error) from None


def _unpacked(file: BinaryIO) -> Iterator[bytes]:
    """The content, gzipped or not, up to the first fault; gzip.open would lose what it had buffered."""
    data = file.read(_CHUNK)
    if not data.startswith(b"\x1f\x8b"):
        while data:
            yield data
            data = file.read(_CHUNK)
        return
    inflater = zlib.decompressobj(wbits=31)
    while True:
        try:
            chunk = inflater.decompress(data, _CHUNK)
        except zlib.error:
            raise InputError("its compression is damaged. Copy or export it again.") from None
        yield chunk
        if inflater.eof:
            data = inflater.unused_data + file.read(2)
            if not data.startswith(b"\x1f\x8b"):
                return
            inflater = zlib.decompressobj(wbits=31)
        elif not (data := inflater.unconsumed_tail or file.read(_CHUNK // 16)) and not chunk:
            return


def _last_boundary(text: bytes, unseen: int) -> int:
    """Where the comma before the last event stands, or 0."""
    for start in (max(unseen, len(text) - _OVERLAP), unseen):
        if commas := [match.start(1) for match in _BETWEEN.finditer(text, start)]:
            return commas[-1]
    return 0


def _leading_events(text: str) -> tuple[list[ChromeEvent | None], str]:
    """The JSON values that `text` starts with (None for one that is no event), and the text after them."""
    events: list[ChromeEvent | None] = []
    decoder, separators, at = json.JSONDecoder(), re.compile(r"[\s,]*"), 0
    while True:
        at = match.end() if (match := separators.match(text, at)) else at
        try:
            _, end = decoder.raw_decode(text, at)
            content = text[at:end].encode()
            msgspec.json.decode(content, type=Raw)
        except (ValueError, *_FAULTS):
            return events, text[at:]
        try:
            events.append(_ONE.decode(content))
        except _FAULTS:
            events.append(None)
        at = end
