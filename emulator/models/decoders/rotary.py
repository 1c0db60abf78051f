"""Rotary positions: the tables that all layers share, and the rotation of queries and keys."""

from __future__ import annotations

from emulator.models.decoders import operators as ops
from emulator.models.decoders.graph import PER_POSITION, Value
from emulator.models.decoders.rank import Rank


def rotary_tables(rank: Rank) -> tuple[Value, ...]:
    """Cosines and sines, or torchtitan's one table of complex numbers."""
    g, width = rank.graph, rank.decoder.head_dim
    if rank.framework == "torchtitan":
        return (g.buffer("freqs_cis", (rank.tokens, width)),)
    with g.module("rotary", "RotaryEmbedding"):
        reads = [g.new((1, rank.tokens), "int64", PER_POSITION)]
        g.run("aten::arange", "copy", (), reads)
        if not rank.megatron:
            reads += [
                g.buffer(f"{g.paths['rotary']}.{name}", (width // 2,))
                for name in ("inv_freq", "original_inv_freq")
            ]
        half = g.new((1, rank.tokens, width // 2), "fp32", PER_POSITION)
        g.run("aten::mul", "elementwise", reads[:2], (half,))
        angles = ops.cat(g, half, half)
        return tuple(
            ops.cast(g, ops.scaled(g, ops.plain(g, name, angles)), g.dtype) for name in ("cos", "sin")
        )


def rotate(rank: Rank, x: Value, tables: tuple[Value, ...]) -> Value:
    g = rank.graph
    if rank.fused:
        return ops.kernel(g, "fused::rope", "elementwise", (x, *tables), (g.like(x),), tables, python=True)
    if rank.framework == "torchtitan":
        pairs = ops.view(g, ops.cast(g, x, "fp32"), x.shape, "view", "view_as_complex")
        return ops.cast(
            g, ops.view(g, ops.mul(g, pairs, tables[0]), x.shape, "view_as_real", "view"), x.dtype
        )
    # The sum of these gradients has the layout of attention's heads, and the projection's backward copies it.
    g.views(tables[0], "unsqueeze")
    source = x
    x = g.record(
        (source,),
        (source.viewed(source.shape),),
        lambda gradient: [ops.plain(g, "clone", gradient, kind="copy")],
    )
    straight = ops.mul(g, x, tables[0])
    first, second = (ops.narrow(g, x, x.shape[-1] // 2) for _ in range(2))
    result = ops.add(g, straight, ops.mul(g, ops.cat(g, ops.scaled(g, second, "neg"), first), tables[1]))
    return ops.cat(g, result) if rank.decoder.model_type == "phi3" else result
