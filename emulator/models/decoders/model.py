"""Writes the step of a pipeline stage that has at most one block, which `tiling` then repeats."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.models.decoders import operators as ops
from emulator.models.decoders.attention import Positions, attention, positions
from emulator.models.decoders.experts import mixture
from emulator.models.decoders.graph import PER_POSITION, Graph, Value
from emulator.models.decoders.loss import head_and_loss
from emulator.models.decoders.mlp import mlp
from emulator.models.decoders.norms import norm
from emulator.models.decoders.parallel import reduce
from emulator.models.decoders.rank import Rank
from emulator.models.decoders.spec import Part


@dataclass(frozen=True)
class Stage:
    graph: Graph
    entering: Value
    """The residual stream before the block."""
    leaving: Value


def write_stage(rank: Rank, part: Part, window: int) -> Stage:
    g, d = rank.graph, rank.decoder
    with g.module("body", "Model"):
        if part.embedding:
            entering, table = _embedding(rank)
        else:
            entering, table = g.track(g.mark(g.new((1, rank.own_tokens, d.hidden)), "input")), None
            g.views(entering, "view")
        leaving = _block(rank, entering, positions(rank), window) if part.layers else entering
        final = norm(rank, "final_norm", leaving) if part.head else None
    if final:
        g.backward(head_and_loss(rank, final, table if d.tied else None), received=False)
    else:
        g.backward(g.mark(leaving, "output"), received=True)
    return Stage(g, entering, leaving)


def _embedding(rank: Rank) -> tuple[Value, Value]:
    """The residual stream, and the table of tokens."""
    g, d = rank.graph, rank.decoder
    ids = g.mark(g.new((1, rank.tokens), "int64"), "input")
    with g.module("embedding", "LanguageModelEmbedding"):
        with g.module("embed", "Embedding"):
            table = g.parameter("embed", (rank.vocab, d.hidden))
            x = _rows(g, table, ids)
            if rank.split.tensor > 1:  # tokens of other ranks' vocabularies become zeros
                x = reduce(rank, ops.scaled(g, x, "masked_fill"))
            if d.model_type.startswith("gemma"):
                x = ops.scaled(g, x)
        if d.block == "gpt":
            g.run("aten::arange", "copy", (), (places := g.new((1, rank.own_tokens), "int64", PER_POSITION),))
            with g.module("positions", "Embedding"):
                rows = max(d.positions, rank.implementation.length)
                learned = _rows(g, g.parameter("positions", (rows, d.hidden)), places)
            x = ops.add(g, x, learned)
        if d.embedding_dropout and rank.drops:
            with g.module("embed_drop", "Dropout"):
                x = ops.dropout(g, x)
    return x, table


def _rows(g: Graph, table: Value, ids: Value) -> Value:
    result = g.new((*ids.shape, table.shape[1]), scale=ids.scale)
    return ops.sorted_lookup(g, "aten::embedding", "aten::embedding_dense_backward", table, ids, result)


def _block(rank: Rank, x: Value, shared: Positions, window: int) -> Value:
    with rank.graph.module("block", "DecoderLayer"):
        x = _residual(rank, "attention", x, *attention(rank, norm(rank, "attention_norm", x), shared, window))
        normal = norm(rank, "mlp_norm", x)
        result, bias = (mixture(rank, normal), None) if rank.decoder.experts else mlp(rank, normal)
        return _residual(rank, "mlp", x, result, bias)


def _residual(rank: Rank, half: str, x: Value, result: Value, bias: Value | None) -> Value:
    g, d = rank.graph, rank.decoder
    drops = d.residual_dropout and rank.drops
    if rank.megatron and rank.fused and (bias or drops) and not d.extra_norms:
        return _bias_dropout_add(g, x, result, bias, drops)
    if bias:
        result = ops.add(g, result, bias)
    if d.extra_norms:
        result = norm(rank, f"after_{half}", result)
    if drops:
        with g.module(f"{half}_drop", "Dropout"):
            result = ops.dropout(g, result)
    return ops.add(g, x, result)


def _bias_dropout_add(g: Graph, x: Value, result: Value, bias: Value | None, drops: bool) -> Value:
    inputs = (x, result, bias) if bias else (x, result)
    total, masks = g.like(x), [g.like(x, dtype="bool")] if drops else []
    g.run("fused::bias_dropout_add", "elementwise", inputs, (total, *masks))

    def derivative(gradient: Value) -> list[Value]:
        kept = ops.plain(g, "native_dropout_backward", gradient, *masks) if drops else gradient
        return [gradient, kept, kept][: len(inputs)]

    return g.record(inputs, (total,), derivative, python=True)
