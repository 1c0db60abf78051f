"""Breaks operators into the loops that Inductor schedules, as its decompositions do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from emulator.costs.table import kernel_of
from emulator.trace.schema import Primitive, Tensor, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Editor, Ids, swapped

Form = Literal["point", "row", "column", "opaque"]
"""Element by element; a reduction within each sample; one across the batch; or a kernel that is left alone."""

_TRACED = ("aten::", "torchao::")
"""Other libraries bring kernels of their own."""
_FUSIBLE = frozenset({"elementwise", "copy", "reorder", "reduction", "softmax", "normalization"})
_LEFT_ALONE = frozenset({"aten::topk", "aten::sort", "aten::cumsum", "aten::copy_"})
_GATHERS = frozenset({"aten::embedding", "aten::nll_loss_forward", "aten::nll_loss_backward"})
_SHARED = frozenset({CAST, "torchao::amax", "torchao::to_fp8"})
"""Operators without hidden arguments, so that two calls on one tensor are known to be the same."""


class LoopNest(Struct, eq=False):
    primitive: Primitive
    form: Form
    reads: Ids
    writes: Ids
    stretch: int
    """Loops fuse only within one stretch of a region, between collectives."""
    size: float = 0
    """The elements that it visits."""
    chunks: float = 1
    """How often it runs, where its tensors stand for one piece of a chunked loss."""

    @property
    def random(self) -> bool:
        name = self.primitive.name
        return "rand" in name or "bernoulli" in name or name.endswith("dropout")


class Lowering(Editor):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.sizes = [tensor.elements for tensor in trace.tensors]
        self.loops: list[LoopNest] = []
        self.rematerialized: set[int] = set()
        """What backward used to read, and now works out again."""
        self._latest: dict[int, int] = {}
        self._first: dict[int, int] = {}
        self._results: dict[tuple[object, ...], Ids] = {}

    def new(self, like: Tensor) -> int:
        self.sizes.append(like.elements)
        return self.tensor(like)

    def lower(self, primitive: Primitive, stretch: int, compiled: bool) -> None:
        primitive = swapped(primitive, self._latest)
        if compiled and primitive.name == "aten::max_pool2d_with_indices":
            for places in primitive.writes[1:]:  # _low_memory_max_pool_with_offsets
                self.tensors[places] = replace(self.tensors[places], dtype="int8")
        fusible = primitive.kind in _FUSIBLE and primitive.name not in _LEFT_ALONE
        known = primitive.writes and primitive.name.startswith(_TRACED) and not primitive.waits
        if not (compiled and known and (fusible or primitive.name in _GATHERS)):
            self.loops.append(LoopNest(primitive, "opaque", primitive.reads, primitive.writes, stretch))
        elif not self._repeats(primitive, stretch):
            chunks = 1.0
            if primitive.elements and primitive.name.startswith("aten::"):
                whole = sum(self.sizes[tensor] for tensor in primitive.reads + primitive.writes)
                chunks = max(chunks, primitive.elements / max(whole, 1))
            for form, reads, writes, size in self._decomposed(primitive, self._functional(primitive)):
                self.loops.append(LoopNest(primitive, form, reads, writes, stretch, size, chunks))

    def _repeats(self, primitive: Primitive, stretch: int) -> bool:
        """Common subexpressions: autocast casts one input for each of the query, key and value, and every call of
        attention turns the same mask into numbers."""
        made = self.tensors[primitive.writes[0]]
        reads = tuple(tensor for tensor in primitive.reads if self.tensors[tensor].shape)
        of_mask = primitive.name == "aten::where" and len(reads) == 1
        if not (primitive.name in _SHARED or of_mask) or made.role != "activation":
            return False
        if primitive.name == CAST and primitive.elements is not None:  # of a slice
            return False
        key = (
            stretch,
            primitive.name,
            reads if of_mask else primitive.reads,
            made.dtype,
            len(primitive.writes),
        )
        first = self._results.setdefault(key, primitive.writes)
        if first is primitive.writes:
            return False
        self._latest.update(zip(primitive.writes, first, strict=True))
        return True

    def _functional(self, primitive: Primitive) -> Ids:
        """What an operator changes in place becomes a new tensor."""
        writes = []
        for tensor in primitive.writes:
            if tensor in primitive.reads and self.tensors[tensor].role == "activation":
                first = self._first.get(tensor, tensor)
                tensor = self._latest[first] = self.new(self.tensors[tensor])
                self._first[tensor] = first
            writes.append(tensor)
        return tuple(writes)

    def _decomposed(self, primitive: Primitive, writes: Ids) -> Iterator[tuple[Form, Ids, Ids, float]]:
        reads, size = primitive.reads, max(self.sizes[tensor] for tensor in writes)
        read = max((self.sizes[tensor] for tensor in reads), default=size)
        if primitive.name == "aten::nll_loss_forward":  # picks one score for each label
            yield "column", reads, writes, (primitive.elements or read) / 2
        elif primitive.name == "aten::nll_loss_backward":  # takes only the scores' shape
            yield "point", tuple(tensor for tensor in reads if self.sizes[tensor] < size), writes, size
        elif primitive.kind == "reduction" or primitive.name == "torchao::amax":
            form: Form = "row" if self.tensors[writes[0]].scale[0] else "column"
            yield form, reads, writes, min(read, primitive.elements or read)
        elif primitive.kind in ("softmax", "normalization"):
            yield from self._normalized(primitive, writes, read)
        else:
            yield "point", reads, writes, size

    def _normalized(
        self, primitive: Primitive, writes: Ids, size: int
    ) -> Iterator[tuple[Form, Ids, Ids, float]]:
        """Statistics first, then every element. Backward also sums its weights' gradients over the batch."""
        reads, across = primitive.reads, kernel_of(primitive) == "batch_norm"
        whole = tuple(tensor for tensor in writes if 4 * self.sizes[tensor] > size)
        small = tuple(tensor for tensor in writes if tensor not in whole)
        sums = tuple(tensor for tensor in small if not across and not self.tensors[tensor].scale[0])
        if whole or across:
            statistics = tuple(tensor for tensor in small if tensor not in sums) or (self.new(Tensor(())),)
            yield "column" if across else "row", reads, statistics, size
            if whole:
                yield "point", reads + statistics, whole, max(self.sizes[tensor] for tensor in whole)
        if sums:
            yield "column", reads, sums, size
