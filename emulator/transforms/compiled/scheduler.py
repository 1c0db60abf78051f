"""Joins loops into kernels, after Inductor's lowering and its Scheduler.fuse_nodes."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from emulator.trace.schema import DTYPE_BYTES, FLOATS, Primitive
from emulator.transforms.compiled.lowering import Form, LoopNest, Lowering
from emulator.transforms.editor import prior, swapped

_MOST_READS = 4
"""realize_reads_threshold: a result that has several users, and reads more than this, goes to memory."""
_NAMES = {"point": "triton_poi_fused", "row": "triton_per_fused", "column": "triton_red_fused"}


class _Kernel(Struct, eq=False):
    first: LoopNest
    form: Form
    reads: dict[int, None]
    writes: list[int]
    draws: float = 0
    """Random numbers."""


def scheduled(graph: Lowering) -> list[tuple[Primitive, int]]:
    """The kernels in order, each with its stretch."""
    stored, users = _stored(graph), Counter(tensor for loop in graph.loops for tensor in loop.reads)
    kernels: list[_Kernel] = []
    inlined: dict[int, dict[int, None]] = {}
    written: dict[int, int] = {}
    touched: dict[int, int] = {}
    for loop in graph.loops:
        reads: dict[int, None] = {}
        for tensor in loop.reads:
            reads.update(inlined.get(tensor, {tensor: None}))
        writes = list(loop.writes)
        if loop.form == "point":
            costly = len(reads) > _MOST_READS
            writes = [tensor for tensor in writes if tensor in stored or (costly and users[tensor] > 1)]
            inlined.update((tensor, reads) for tensor in loop.writes if tensor not in writes)
            if not writes:
                continue
        index = -1 if loop.form == "opaque" else _host(graph, kernels, loop, reads, written, touched)
        if index < 0:
            index = len(kernels)
            kernels.append(_Kernel(loop, loop.form, dict(reads), writes))
        else:
            kernel = kernels[index]
            kernel.form = kernel.form if loop.form == "point" else loop.form
            kernel.reads.update((tensor, None) for tensor in reads if written.get(tensor) != index)
            kernel.writes += [tensor for tensor in writes if tensor not in kernel.writes]
        kernels[index].draws += loop.size * loop.random
        written.update((tensor, index) for tensor in writes)
        if loop.form != "opaque":
            touched.update((tensor, index) for tensor in reads)
    stored.update(tensor for kernel in kernels for tensor in kernel.reads)
    primitives = _in_place(graph, [_primitive(graph, kernel, stored) for kernel in kernels])
    return [(primitive, kernel.first.stretch) for primitive, kernel in zip(primitives, kernels, strict=True)]


def _in_place(graph: Lowering, primitives: list[Primitive]) -> list[Primitive]:
    """A generated kernel writes over an input of the same size that nothing needs later (decide_inplace_update)."""
    last = {tensor: row.id for row in primitives for tensor in row.reads}
    reused: dict[int, int] = {}

    def buffer(tensor: int) -> tuple[object, ...] | None:
        own = graph.tensors[tensor]
        return (graph.sizes[tensor], own.dtype, own.scale) if own.role == "activation" else None

    for row in primitives:
        if row.name.startswith((_NAMES["point"], _NAMES["row"])):
            free = {buffer(tensor): tensor for tensor in row.reads if last[tensor] == row.id}
            for tensor in row.writes:
                if (key := buffer(tensor)) and key in free:
                    given = free.pop(key)
                    reused[tensor] = reused.get(given, given)
    return [swapped(row, reused) for row in primitives]


def _stored(graph: Lowering) -> set[int]:
    """The tensors that must be in memory: those that anything but their own stretch's loops looks at."""
    made = {tensor: loop.stretch for loop in graph.loops for tensor in loop.writes}
    read = {tensor for loop in graph.loops for tensor in loop.reads} | graph.rematerialized
    stored = {tensor for tensor in made if graph.tensors[tensor].role != "activation"}
    for loop in graph.loops:
        stored.update(
            tensor for tensor in loop.reads if loop.form == "opaque" or made.get(tensor) != loop.stretch
        )
        # What nothing reads is the gradient that a pipeline's stage hands back, or a gap in a profile.
        if read.isdisjoint(loop.writes):
            stored.update(loop.writes)
    return stored


def _host(
    graph: Lowering,
    kernels: list[_Kernel],
    loop: LoopNest,
    reads: dict[int, None],
    written: dict[int, int],
    touched: dict[int, int],
) -> int:
    """The kernel that the loop joins, or -1. It must share data with the loop, and follow all its inputs."""
    ready = max((written.get(tensor, -1) for tensor in reads), default=-1)
    sharing = {touched.get(tensor, -1) for tensor in reads if 2 * graph.sizes[tensor] >= loop.size}
    for index in sorted({ready, *sharing}):
        if index < max(ready, 0):
            continue
        kernel = kernels[index]
        if kernel.form == "opaque" or kernel.first.stretch != loop.stretch:
            continue
        own = [graph.sizes[tensor] for tensor in reads if written.get(tensor) == index]
        if loop.form == "point" and kernel.form != "point" and loop.size in own:
            return index  # works on a reduction's result, or beside it
        # A sum across the batch is complete only when its kernel ends.
        unfinished = kernel.form == "column" and any(size < loop.size for size in own)
        alike = "point" in (loop.form, kernel.form) or loop.form == kernel.form
        if loop.size == kernel.first.size and alike and not unfinished:
            return index
    return -1


def _primitive(graph: Lowering, kernel: _Kernel, stored: set[int]) -> Primitive:
    source, size = kernel.first.primitive, kernel.first.size
    if kernel.form == "opaque":
        return source
    reads, writes = tuple(kernel.reads), tuple(tensor for tensor in kernel.writes if tensor in stored)
    elements = None
    # It may read only a slice, or some rows of a table.
    if kernel.first.chunks > 1 or any(graph.sizes[tensor] > 2 * size for tensor in reads):
        tensors = [graph.tensors[tensor] for tensor in reads + writes]
        counts = [
            size if graph.sizes[tensor] > 2 * size else graph.sizes[tensor] for tensor in reads + writes
        ]
        moved = sum(count * DTYPE_BYTES[tensor.dtype] for count, tensor in zip(counts, tensors, strict=True))
        width = next((DTYPE_BYTES[tensor.dtype] for tensor in tensors if tensor.dtype in FLOATS), 4)
        elements = kernel.first.chunks * moved / width
    return replace(
        source,
        id=next(graph.ids),
        name=f"{_NAMES[kernel.form]}_{source.name.rpartition(':')[2].strip('_')}",
        kind="elementwise",
        reads=reads,
        writes=writes,
        flops=kernel.draws * prior("random_number_flops"),
        elements=elements,
        launches=2 if kernel.form == "column" else 1,  # a long sum is split, and its parts are then added
        device_seconds=(),
        time_scale=source.time_scale / (1.0 if kernel.form == "point" else prior("fused_reduction_share")),
    )
