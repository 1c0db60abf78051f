"""Writes the step of a pipeline stage: its embedding, one block of each kind, and its head."""

from __future__ import annotations

from emulator.models import operators as ops
from emulator.models.decoders.layers.loss import head_and_loss
from emulator.models.decoders.layers.norms import norm
from emulator.models.decoders.layers.parallel import reduce, replicated
from emulator.models.decoders.rank import Rank
from emulator.models.decoders.spec import Block, Runs
from emulator.models.graph import PER_POSITION, Graph, Value


def write_stage(rank: Rank, runs: Runs, embedding: bool, head: bool) -> None:
    g, d = rank.graph, rank.decoder
    predicts = d.mtp if head else 0
    last, table, number = d.blocks[d.pattern[-1]], None, 0
    if embedding and d.tower:
        with g.module("vision_tower", "VisionTower", calls=0):
            g.parameter("weights", (d.tower,), unused=True)
    with rank.module("body", "Model"):
        if embedding:
            x, table = _embedding(rank, None)
        else:
            x = g.track(g.mark(g.new((1, rank.own_tokens, d.hidden)), "input"))
            g.views(x, "view")
        for block in (*(block for block, _ in runs), *[last] * predicts):
            for layer in block:
                layer.prepare(rank)
        for block, repeats in runs:
            with rank.module("blocks", "DecoderLayer", number=number, repeats=repeats):
                x = _block(rank, block, x)
            number += repeats
        finals = [norm(rank, "final_norm", x)] if head else []
        for depth in range(predicts):  # a stage without the embedding holds a copy of it for these
            following, table = _embedding(rank, table)
            with rank.module("blocks", "DecoderLayer", number=number + depth):
                finals.append(_next_token(rank, last, following, finals[-1]))
    if head:
        g.backward(head_and_loss(rank, finals, table if d.tied else None))
    else:
        g.backward(g.mark(x, "output"), received=True)


def _embedding(rank: Rank, table: Value | None) -> tuple[Value, Value]:
    """The residual stream, and the table of tokens."""
    g, d = rank.graph, rank.decoder
    ids, first = (
        g.mark(g.new((1, rank.tokens), "int64"), "input" if table is None else "label"),
        table is None,
    )
    with rank.module("embedding", "LanguageModelEmbedding"):
        with rank.module("embed", "Embedding"):
            table = table or g.parameter("weight", (rank.vocab, d.hidden))
            x = ops.embedding(g, table, ids)
            if rank.split.tensor > 1:  # tokens of other ranks' vocabularies become zeros
                x = reduce(rank, ops.scaled(g, x, "masked_fill"))
            if d.scaled_embedding:
                x = ops.scaled(g, x)
        if d.positions and first:
            g.run("aten::arange", "copy", (), (places := g.new((1, rank.own_tokens), "int64", PER_POSITION),))
            with rank.module("positions", "Embedding"):
                rows = max(d.positions, rank.implementation.length)
                learned = ops.embedding(g, g.parameter("weight", (rows, d.hidden)), places)
            x = ops.add(g, x, learned)
        if d.embedding_dropout and rank.code.dropout:
            with rank.module("embed_drop", "Dropout"):
                x = ops.dropout(g, x)
    return x, table


def _next_token(rank: Rank, block: Block, following: Value, x: Value) -> Value:
    """One depth of multi-token prediction joins the stream with the embeddings of the tokens that follow."""
    joined = ops.cat(rank.graph, norm(rank, "enorm", following), norm(rank, "hnorm", x))
    x = replicated(rank, "eh_proj", joined, rank.decoder.hidden)
    return norm(rank, "head_norm", _block(rank, block, x))


def _block(rank: Rank, block: Block, x: Value) -> Value:
    for layer in block:
        x = _residual(rank, layer.half, x, *layer(rank, norm(rank, f"{layer.half}_norm", x)))
    return x


def _residual(rank: Rank, half: str, x: Value, result: Value, bias: Value | None) -> Value:
    g, d = rank.graph, rank.decoder
    drops = d.residual_dropout and rank.code.dropout
    if rank.code.parallel_functions and rank.fused and (bias or drops) and not d.extra_norms:
        return _bias_dropout_add(g, x, result, bias, drops)
    if bias:
        result = ops.add(g, result, bias)
    if d.extra_norms:
        result = norm(rank, f"after_{half}", result)
    if drops:
        with rank.module(f"{half}_drop", "Dropout"):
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
