"""An editor for rewrites that put new primitives around a few old ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from emulator.trace.schema import Dtype, Kind, Primitive, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Editor, Ids, swapped


class Splicer(Editor):
    """`before` and `after` choose a place, and `put` then adds primitives there."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._before: dict[int, list[Primitive]] = defaultdict(list)
        self._after: dict[int, list[Primitive]] = defaultdict(list)
        self._swaps: dict[int | None, dict[int, int]] = defaultdict(dict)
        self._dropped: set[int] = set()
        self.beside = trace.primitives[0]

    def before(self, primitive: Primitive, partner: int | None = None) -> None:
        self.beside = primitive if partner is None else replace(primitive, partner=partner)
        self.primitives = self._before[primitive.id]

    def after(self, primitive: Primitive) -> None:
        self.beside, self.primitives = primitive, self._after[primitive.id]

    def instead(self, primitive: Primitive, *others: Primitive) -> None:
        self.drop(primitive)
        self.after(primitive)
        self.primitives += others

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
