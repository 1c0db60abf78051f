"""Rewrites that put new primitives around a few old ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from emulator.graph.autograd import Graph, Value
from emulator.trace.schema import Dtype, Kind, Parameter, Primitive, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Editor, Ids, swapped


class Splicer(Editor):
    """`before` and `after` add rows at a place, where `put` then adds more."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._before: dict[int, list[Primitive]] = defaultdict(list)
        self._after: dict[int, list[Primitive]] = defaultdict(list)
        self._swaps: dict[int | None, dict[int, int]] = defaultdict(dict)
        self._dropped: set[int] = set()
        self.beside = trace.primitives[0]

    def before(self, primitive: Primitive, *rows: Primitive) -> None:
        self.beside, self.primitives = primitive, self._before[primitive.id]
        self.primitives += rows

    def after(self, primitive: Primitive, *rows: Primitive) -> None:
        self.beside, self.primitives = primitive, self._after[primitive.id]
        self.primitives += rows

    def instead(self, primitive: Primitive, *rows: Primitive) -> None:
        self.drop(primitive)
        self.after(primitive, *rows)

    def put(self, name: str, kind: Kind, reads: Ids, result: int, **fields: Any) -> int:
        fields.setdefault("scale", self.tensors[result].scale)
        self.add(self.beside, name, kind, reads, (result,), **fields)
        return result

    def like(self, tensor: int, dtype: Dtype | None = None) -> int:
        return self.tensor(self.tensors[tensor], dtype=dtype or self.tensors[tensor].dtype)

    def cast(self, tensor: int, dtype: Dtype) -> int:
        if self.tensors[tensor].dtype == dtype:
            return tensor
        return self.put(CAST, "elementwise", (tensor,), self.like(tensor, dtype))

    def swap(self, primitive: Primitive, swaps: Mapping[int, int]) -> None:
        self._swaps[primitive.id].update(swaps)

    def swap_all(self, rows: Iterable[Primitive], swaps: Mapping[int, int]) -> None:
        for row in rows:
            self.swap(row, swaps)

    def drop(self, primitive: Primitive | None) -> None:
        if primitive:
            self._dropped.add(primitive.id)

    def finish(self, **changes: Any) -> Trace:
        """A view of a tensor that its partner no longer reads would keep that tensor alive, so it follows."""
        self.primitives = []
        for row in self.trace.primitives:
            self.primitives += self._before.get(row.id, ())
            if row.id in self._dropped:
                pass
            elif row.id in self._swaps:
                self.primitives.append(swapped(row, self._swaps[row.id]))
            elif row.kind == "view" and not self._swaps.get(row.partner, {}).keys().isdisjoint(row.reads):
                self.primitives.append(replace(row, reads=()))
            else:
                self.primitives.append(row)
            self.primitives += self._after.get(row.id, ())
        return super().finish(**changes)


class Graft(Graph):
    """Operators on the tensors of a trace, whose backward autograd writes. A `Splicer` places their `rows`."""

    def __init__(self, editor: Splicer, beside: Primitive) -> None:
        super().__init__()
        self.tensors, self.ids, self.python_calls = editor.tensors, editor.ids, 0
        self.phase, self.layer, self._stream = beside.phase, beside.layer, beside.stream
        self._renamed: dict[int, int] = {}
        self._trained: dict[Value, tuple[int, bool]] = {}

    def given(self, tensor: int, tracked: bool = True) -> Value:
        own = self.tensors[tensor]
        value = Value(tensor, own.shape, own.dtype, own.scale)
        return self.track(value) if tracked else value

    def trained(self, weight: Parameter, accumulates: bool) -> Value:
        """Of several calls with one weight, only the one that backward reaches last `accumulates`."""
        assert weight.gradient is not None
        self._trained[value := self.given(weight.tensor)] = weight.gradient, accumulates
        return value

    def _finish_gradient(self, value: Value) -> None:
        if value in self._trained:
            gradient = self.gradients[value]
            self._renamed[gradient.tensor], accumulates = self._trained[value]
            if accumulates:
                self.run("AccumulateGrad", "accumulate", (gradient,), (gradient,))

    def rows(self, becoming: Mapping[Value, int] | None = None) -> list[Primitive]:
        """Hands over the rows since the last call. The values in `becoming` are those tensors of the trace."""
        self._renamed |= {value.tensor: tensor for value, tensor in (becoming or {}).items()}
        stream = {"stream": self._stream} if self._stream else {}
        rows, self.primitives = self.primitives, []
        return [swapped(row, self._renamed, **stream) for row in rows]
