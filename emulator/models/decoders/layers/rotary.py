"""Rotary positions: the tables that all layers share, and the rotation of queries and keys."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from emulator.graph import operators as ops
from emulator.graph.autograd import PER_POSITION, Value
from emulator.models.decoders.writer import Writer


class Rotary(Struct, frozen=True):
    form: Literal["whole", "halves", "pairs", "complex"] = "whole"
    """How transformers spells it: on whole heads as Llama, on two halves or on alternate elements, or as complex
    numbers."""
    share: float | None = None
    """Of each head that is turned, if the code slices that off and joins the rest to it again."""

    def width(self, head: int) -> int:
        return max(int(head * (self.share or 1)) // 2 * 2, 2)

    def prepare(self, g: Writer, head: int) -> None:
        """Makes cosines and sines, or one table of complex numbers."""
        if Rotary in g.shared:
            return
        width = self.width(head)
        if g.code.complex_rotary:
            g.shared[Rotary] = (g.buffer("freqs_cis", (g.tokens, width)),)
            return
        with g.part("rotary", "RotaryEmbedding"):
            reads = [g.new((1, g.tokens), "int64", PER_POSITION)]
            g.run("aten::arange", "copy", (), reads)
            if not g.code.parallel_functions:
                reads += [g.buffer(name, (width // 2,)) for name in ("inv_freq", "original_inv_freq")]
            half = g.new((1, g.tokens, width // 2), "fp32", PER_POSITION)
            g.run("aten::mul", "elementwise", reads[:2], (half,))
            angles = ops.cat(g, half, half)
            dtype = "fp32" if self.form == "complex" else g.dtype
            tables = (ops.scaled(g, ops.plain(g, name, angles)) for name in ("cos", "sin"))
            g.shared[Rotary] = tuple(ops.cast(g, table, dtype) for table in tables)

    def __call__(self, g: Writer, x: Value) -> Value:
        tables, width = g.shared[Rotary], self.width(x.width)
        if g.fused:
            return ops.fused(g, "rope", (x, *tables), tables)
        if self.share is None or (g.code.complex_rotary and width == x.width):
            return self._turned(g, x, tables)
        if width == x.width:
            return ops.cat(g, self._turned(g, x, tables))
        part, rest = ops.narrow(g, x, width), ops.narrow(g, x, x.width - width)
        return ops.cat(g, self._turned(g, part, tables), rest)

    def _turned(self, g: Writer, x: Value, tables: tuple[Value, ...]) -> Value:
        half = x.width // 2
        if self.form == "complex" or g.code.complex_rotary:
            pairs = ops.view(g, ops.cast(g, x, "fp32"), x.shape, "view", "view_as_complex")
            turned = ops.view(g, ops.mul(g, pairs, tables[0]), x.shape, "view_as_real", "view")
            return ops.cast(g, turned, x.dtype)
        g.views(tables[0], "unsqueeze")
        if self.form == "whole":
            straight = ops.mul(g, x, tables[0])
            first, second = ops.narrow(g, x, half), ops.narrow(g, x, half)
            swapped = ops.cat(g, ops.scaled(g, second, "neg"), first)
            return ops.add(g, straight, ops.mul(g, swapped, tables[1]))
        in_halves = self.form == "halves"
        pieces = ops.split(g, x, half, half) if in_halves else [ops.narrow(g, x, half) for _ in "12"]
        return _by_halves(g, *pieces, *(table.viewed(table.widened(half)) for table in tables))


def _by_halves(g: Writer, *operands: Value) -> Value:
    first, second, cos, sin = operands
    left = ops.sub(g, ops.mul(g, first, cos), ops.mul(g, second, sin))
    return ops.cat(g, left, ops.add(g, ops.mul(g, second, cos), ops.mul(g, first, sin)))
