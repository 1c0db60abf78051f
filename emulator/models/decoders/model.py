"""Writes a decoder's forward pass: its embedding, one block of each kind, its head and its loss."""

from __future__ import annotations

from emulator.graph import operators as ops
from emulator.graph.autograd import PER_POSITION, Value
from emulator.models.decoders.layers.linear import projection
from emulator.models.decoders.layers.loss import head_and_loss
from emulator.models.decoders.layers.norms import norm
from emulator.models.decoders.spec import Block
from emulator.models.decoders.writer import Writer


def write_model(g: Writer) -> Value:
    """Returns the loss."""
    decoder, number = g.decoder, 0
    if decoder.tower:
        with g.module("vision_tower", "VisionTower", calls=0):
            g.parameter("weights", (decoder.tower,), unused=True)
    with g.part("body", "Model"):
        x, table = _embedding(g, None)
        for block, _ in decoder.runs:
            for layer in block:
                layer.prepare(g)
        for block, layers in decoder.runs:
            with g.part("blocks", "DecoderLayer", number=number, repeats=len(layers)):
                x = _block(g, block, x)
            number += len(layers)
        finals = [norm(g, "final_norm", x)]
        for depth in range(decoder.mtp):
            following, _ = _embedding(g, table)
            with g.part("blocks", "DecoderLayer", number=number + depth):
                finals.append(_next_token(g, decoder.blocks[decoder.pattern[-1]], following, finals[-1]))
    return head_and_loss(g, finals, table if decoder.tied else None)


def _embedding(g: Writer, table: Value | None) -> tuple[Value, Value]:
    """The residual stream, and the table of tokens."""
    decoder = g.decoder
    first = table is None
    ids = g.mark(g.new((1, g.tokens), "int64"), "input" if first else "label")
    with g.part("embedding", "LanguageModelEmbedding"):
        with g.part("embed", "Embedding"):
            table = table or g.parameter("weight", (g.vocab, decoder.hidden))
            x = ops.embedding(g, table, ids)
            if decoder.scaled_embedding:
                x = ops.scaled(g, x)
        if decoder.positions and first:
            g.run("aten::arange", "copy", (), (places := g.new((1, g.tokens), "int64", PER_POSITION),))
            with g.part("positions", "Embedding"):
                rows = max(decoder.positions, g.tokens)
                learned = ops.embedding(g, g.parameter("weight", (rows, decoder.hidden)), places)
            x = ops.add(g, x, learned)
        if decoder.embedding_dropout and g.code.dropout:
            with g.part("embed_drop", "Dropout"):
                x = ops.dropout(g, x)
    return x, table


def _next_token(g: Writer, block: Block, following: Value, x: Value) -> Value:
    """One depth of multi-token prediction joins the stream with the embeddings of the tokens that follow."""
    joined = ops.cat(g, norm(g, "enorm", following), norm(g, "hnorm", x))
    x = projection(g, "eh_proj", joined, g.decoder.hidden)
    return norm(g, "head_norm", _block(g, block, x))


def _block(g: Writer, block: Block, x: Value) -> Value:
    for layer in block:
        x = _residual(g, layer.half, x, *layer(g, norm(g, f"{layer.half}_norm", x)))
    return x


def _residual(g: Writer, half: str, x: Value, result: Value, bias: Value | None) -> Value:
    decoder = g.decoder
    drops = decoder.residual_dropout and g.code.dropout
    if g.code.parallel_functions and g.fused and (bias or drops) and not decoder.extra_norms:
        return _bias_dropout_add(g, x, result, bias, drops)
    if bias:
        result = ops.add(g, result, bias)
    if decoder.extra_norms:
        result = norm(g, f"after_{half}", result, projected=True)
    if drops:
        with g.part(f"{half}_drop", "Dropout"):
            result = ops.dropout(g, result)
    return ops.add(g, x, result)


def _bias_dropout_add(g: Writer, x: Value, result: Value, bias: Value | None, drops: bool) -> Value:
    inputs = (x, result, bias) if bias else (x, result)
    total, masks = g.like(x), [g.like(x, dtype="bool")] if drops else []
    g.run("fused::bias_dropout_add", "elementwise", inputs, (total, *masks))

    def derivative(gradient: Value) -> list[Value]:
        kept = ops.plain(g, "native_dropout_backward", gradient, *masks) if drops else gradient
        return [gradient, kept, kept][: len(inputs)]

    return g.record(inputs, (total,), derivative, python=True)
