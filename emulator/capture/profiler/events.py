"""A profiler file as one compact table of events per rank, whichever generation of Kineto wrote it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from emulator.capture.profiler.stream import Arguments, EventStream
from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.trace.schema import DTYPE_BYTES, Dtype

MAX_EVENTS = 50_000_000
MAX_ELEMENTS = 2**44

OPERATOR, NODE, ANNOTATION, MODULE, CALL, KERNEL, COPY, FILL, MEMORY = range(9)
"""A NODE is one of autograd's; a CALL goes to CUDA or HIP; the GPU ran a KERNEL, COPY or FILL."""

_CATEGORIES = {
    **{"cpu_op": OPERATOR, "operator": OPERATOR, "user_annotation": ANNOTATION, "python_function": MODULE},
    **{"runtime": CALL, "cuda_runtime": CALL, "cuda_driver": CALL, "kernel": KERNEL},
    **{"memcpy": COPY, "gpu_memcpy": COPY, "memset": FILL, "gpu_memset": FILL},
}
EVALUATE = "autograd::engine::evaluate_function: "
_NODE = re.compile(rf"{EVALUATE}|torch::autograd::\w+$|\w+Backward\d*$")
_ANNOTATION = re.compile(
    r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|nccl:|gloo:|\w*DataParallel\.|FSDP::"
    r"|.*\(dynamo_timed\)"
)
_DTYPES: dict[str, Dtype] = {
    **{"float": "fp32", "double": "fp64", "half": "fp16", "bfloat16": "bf16", "bool": "bool"},
    **{"long": "int64", "long int": "int64", "__int64": "int64", "long long": "int64", "int": "int32"},
    **{"short": "int16", "short int": "int16"},
    **dict.fromkeys(("byte", "char", "signed char", "unsigned char"), "int8"),
}

# Times are in microseconds, as in the file. `lane` is a thread or a stream; `link` is an operator's sequence
# number, or the correlation id of a call and its GPU work; `detail` indexes `Recording.details`.
_COLUMNS = ("start", "length", "link", "name", "lane", "detail", "what")
_ROW = np.dtype({"names": _COLUMNS, "formats": ("f8", "f8", "i8", "i4", "i4", "i4", "i1")})
Table = NDArray[Any]
Shape = tuple[int, ...]


class NcclMessage(NamedTuple):
    """What NCCL was asked to send."""

    op: str
    bytes: int
    ranks: int


@dataclass(frozen=True)
class Inputs:
    """An operator's arguments. The shape of anything but a tensor is empty."""

    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[Dtype | None, ...] = ()
    strides: tuple[Shape, ...] = ()
    values: tuple[str, ...] = ()
    listed: tuple[Shape, ...] = ()
    """The tensors of the first argument, if that is a list."""

    def shape(self, index: int) -> Shape:
        return self.shapes[index] if index < len(self.shapes) else ()

    def dtype(self, index: int) -> Dtype | None:
        return self.dtypes[index] if index < len(self.dtypes) else None


_Detail = tuple[bytes, bytes, bytes, bytes] | NcclMessage | int | None


@dataclass(frozen=True)
class Recording:
    """The events of one process."""

    rank: int
    world_size: int
    host: Table
    """Sorted by start time, with an enclosing span before those inside it."""
    gpu: Table
    memory: Table
    """Allocations and frees: `link` is the change in bytes, and `length` the total after it, or -1."""
    names: list[str]
    lanes: list[tuple[int | str, int | str]]
    """(process, thread) for the host; (device, stream) for the GPU; (device type, device) for memory."""
    details: list[_Detail]
    """Each is an operator's undecoded inputs, a message, or the bytes of a copy."""
    devices: dict[int, str]
    cut_off: bool
    """The file ends before the last of the work."""
    warnings: tuple[str, ...]

    def named(self, pattern: str, events: Table) -> NDArray[np.bool_]:
        """Which events have a name that starts with `pattern`."""
        match = re.compile(pattern).match
        wanted = np.array([bool(match(name)) for name in self.names], dtype=bool)
        found: NDArray[np.bool_] = wanted[events["name"]]
        return found

    def inputs(self, detail: int) -> Inputs:
        raw = self.details[detail]
        if not isinstance(raw, tuple) or isinstance(raw, NcclMessage):
            return Inputs()
        dims, types, strides, values = map(_list, raw)
        return Inputs(
            tuple(map(_shape, dims)),
            tuple(_dtype(str(name)) for name in types),
            tuple(map(_shape, strides)),
            tuple(map(str, values)),
            tuple(filter(None, map(_shape, dims[0]))) if dims and isinstance(dims[0], list) else (),
        )


def _list(raw: bytes) -> list[object]:
    try:
        return msgspec.json.decode(raw, type=list[object]) if raw else []
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return []


def _shape(dims: object) -> Shape:
    try:
        shape = msgspec.convert(dims, Shape, strict=False)
    except msgspec.ValidationError:
        return ()
    sound = len(shape) <= 16 and min(shape, default=0) >= 0
    return shape if sound and math.prod(max(1, side) for side in shape) <= MAX_ELEMENTS else ()


def _count(raw: msgspec.Raw) -> int:
    digits = bytes(raw).strip(b'"')
    return int(digits) if digits.isdigit() and len(digits) < 14 else 0


def _dtype(name: str) -> Dtype | None:
    bare = name.lower().removeprefix("c10::")
    return "fp8" if bare.startswith("float8") else _DTYPES.get(bare)


def _what(category: str, name: str) -> int | None:
    what = _CATEGORIES.get(category.lower())
    if what == MODULE:
        return what if name.startswith("nn.Module: ") else None
    if what == OPERATOR:
        return ANNOTATION if _ANNOTATION.match(name) else NODE if _NODE.match(name) else what
    return what


def _detail(args: Arguments, what: int, name: str) -> _Detail:
    if args.collective:
        elements = max(0, args.elements_in, args.elements_out if "gather" in args.collective else 0)
        size = elements * DTYPE_BYTES[_dtype(args.dtype) or "fp32"]
        return NcclMessage(args.collective, size, max(0, args.group))
    if what >= CALL:
        return max(0, args.bytes) or (args.size and _count(args.size)) or None
    if not (dims := args.dims or args.old_dims):
        return None
    # Other operators' values change from step to step, and would fill memory.
    strides, values = (bytes(args.strides), bytes(args.values)) if "conv" in name else (b"", b"")
    return bytes(dims), bytes(args.types), strides, values


def read_recordings(path: PathLike, progress: Callable[[int], None] | None = None) -> list[Recording]:
    """Returns a recording for each rank in the file. `progress` is told how many bytes have been read."""
    stream, what_of = EventStream(path, progress), cache(_what)
    names: dict[str, int] = {}
    lanes: dict[tuple[int | str, int | str], int] = {}
    details: dict[_Detail, int] = {None: 0}
    tables: dict[int, bytearray] = defaultdict(bytearray)
    no_arguments, count, finished = Arguments(), 0, False
    for batch in stream:
        rows: dict[int, list[tuple[float, ...]]] = defaultdict(list)
        for event in batch:
            if event.ph != "X":
                if event.name == "[memory]" and (args := event.args):
                    place = lanes.setdefault((args.device_type, args.device_id), len(lanes))
                    rows[args.rank].append((event.ts, args.total, args.allocated, 0, place, 0, MEMORY))
                continue
            what = what_of(event.cat, event.name)
            # Kineto writes the span of the whole recording after all the work.
            finished = event.cat == "Trace" or (finished and what is None)
            if what is None:
                continue
            args = event.args or no_arguments
            link = args.correlation if what >= CALL else args.sequence
            name = names.setdefault(event.name, len(names))
            on_gpu = what >= KERNEL and args.stream != -1
            where = (args.device, args.stream) if on_gpu else (event.pid, event.tid)
            lane = lanes.setdefault(where, len(lanes))
            detail = details.setdefault(_detail(args, what, event.name), len(details))
            rows[args.rank].append((event.ts, event.dur, link, name, lane, detail, what))
        for rank, part in rows.items():
            tables[rank] += np.array(part, dtype=_ROW).tobytes()
            count += len(part)
        if count > MAX_EVENTS:
            raise InputError(f"has more than the limit of {MAX_EVENTS:,} events. Profile fewer steps.")

    own_rank, world_size = (_distributed(stream.header, key) for key in ("rank", "world_size"))
    if not any((np.frombuffer(tables[rank], _ROW)["what"] == NODE).any() for rank in tables if rank >= 0):
        # Not a merged file: at most its collectives name a rank.
        whole = tables.pop(-1, bytearray())
        whole += b"".join(tables.values())
        tables = {own_rank: whole}
    tables.pop(-1, None)
    world_size = max(world_size, max(tables, default=0) + 1)
    shared = (list(names), list(lanes), list(details), _devices(stream.header))
    cut_off, warnings = stream.cut_off and not finished, tuple(stream.warnings)
    parts = {rank: _sorted(tables.pop(rank)) for rank in sorted(tables)}
    return [
        Recording(rank, world_size, host, gpu, memory, *shared, cut_off, warnings)
        for rank, (host, gpu, memory) in parts.items()
    ]


def _sorted(packed: bytearray) -> tuple[Table, Table, Table]:
    """The host's events, the GPU's and memory's. Sorted in place, by column, to need no second table."""
    events = np.frombuffer(packed, _ROW)
    group = (events["what"] >= KERNEL).astype(np.int8) + (events["what"] == MEMORY)
    order = np.lexsort((events["what"] >= CALL, -events["length"], events["start"], group))
    for column in _COLUMNS:
        events[column] = events[column][order]
    host, gpu, memory = np.split(events, np.bincount(group, minlength=3).cumsum()[:2])
    return host, gpu, memory


# The header is searched, not parsed: log text has broken its JSON in several releases.
def _distributed(header: bytes, key: str) -> int:
    pattern = rb'"distributedInfo".{0,20000}?"%b"\s*:\s*"?(\d{1,7})' % key.encode()
    match = re.search(pattern, header, re.DOTALL)
    return int(match[1]) if match else 0


def _devices(header: bytes) -> dict[int, str]:
    listed = re.search(rb'"deviceProperties"\s*:\s*\[([^\]]*)', header)
    devices = {}
    for index, entry in enumerate(listed[1].split(b"}") if listed else ()):
        number = re.search(rb'"id"\s*:\s*(\d{1,4})', entry)
        if name := re.search(rb'"name"\s*:\s*"([\w ().+-]{1,80})"', entry):
            devices[int(number[1]) if number else index] = name[1].decode()
    return devices
