"""The head and the cross-entropy, whose logits each framework holds in its own way."""

from __future__ import annotations

from emulator.models import operators as ops
from emulator.models.decoders.layers.parallel import (
    collective,
    exchange,
    megatron_column,
    replicate,
    with_tokens,
)
from emulator.models.decoders.rank import Rank
from emulator.models.graph import Value
from emulator.models.products import Linear
from emulator.trace.schema import FIXED, Dtype

_CHUNKS = 8
"""As in torchtitan's and torchtune's chunked losses."""
_TILE_WORDS = 32768


def returns_logits(rank: Rank) -> bool:
    """Transformers computes the loss inside the model, and returns the logits beside it."""
    return rank.code.hub_code and not rank.implementation.fused_loss


def head_and_loss(rank: Rank, finals: list[Value], embedding: Value | None) -> Value:
    """The loss over each stream in `finals`. `embedding` is the weight to share, if this stage has it."""
    g, d = rank.graph, rank.decoder
    labels = g.mark(g.new((1, rank.tokens), "int64"), "label")
    with rank.module("head", "Linear"):
        linear = Linear(g, embedding or g.parameter("weight", (rank.vocab, d.hidden)), rank.vocab)
        if rank.code.hub_code and rank.implementation.fused_loss:
            fused = _tiled if rank.code.tiled_loss and not rank.fused else _liger
            losses = [fused(rank, linear, replicate(rank, x), labels) for x in finals]
        else:
            logits = [_head(rank, linear, x) for x in finals]
    if returns_logits(rank):
        losses = [_own_loss(rank, _capped(rank, one), labels) for one in logits]
    elif not rank.code.hub_code:
        logits, g.phase = [_capped(rank, one) for one in logits], "loss"
        in_place = rank.implementation.fused_loss and (rank.fused or rank.code.parallel_functions)
        loss_of = (
            _in_place_kernel
            if in_place
            else _vocab_parallel
            if rank.code.parallel_functions
            else _cross_entropy
        )
        losses = [loss_of(rank, one, labels) for one in logits]
    g.phase = "loss"
    total = g.mark(g.new((), "fp32", FIXED), "output")
    return ops.kernel(g, "aten::mean", "reduction", losses, (total,), backward="aten::div")


def _head(rank: Rank, linear: Linear, x: Value) -> Value:
    if rank.code.parallel_functions:
        return megatron_column(rank, linear, x, overlap=False)
    logits = linear(replicate(rank, x), _CHUNKS if rank.implementation.fused_loss else 1)
    if rank.code.hub_code and rank.split.tensor > 1:
        whole = (1, rank.tokens, rank.vocab * rank.split.tensor)
        return ops.cat(rank.graph, exchange(rank, logits, "allgather", "slice", whole))
    return logits


def _capped(rank: Rank, logits: Value) -> Value:
    capped = rank.decoder.logit_cap and not rank.implementation.fused_loss
    return ops.soft_cap(rank.graph, logits) if capped else logits


def _own_loss(rank: Rank, logits: Value, labels: Value) -> Value:
    """The model holds its logits until it returns, and most loops then keep only the loss."""
    g = rank.graph
    if rank.implementation.release < (
        4,
        47,
    ):  # each model copied its logits to shift them, GPT-2 in its own type
        wide = logits if rank.decoder.positions else ops.cast(g, logits, "fp32")
        loss = _cross_entropy(rank, ops.clone(g, ops.narrow(g, wide, wide.shape[-1])), labels, wide.dtype)
    else:
        loss = _cross_entropy(rank, logits, labels)
    g.views(g.mark(logits, "output") if rank.implementation.keeps_logits else logits, "alias")
    return loss


def _liger(rank: Rank, linear: Linear, x: Value, labels: Value) -> Value:
    """Liger takes a power of two of the tokens at a time, so that their logits are about as large as `x`.

    It also computes both gradients in forward. They are listed in backward here, where freezing can remove one.
    """
    g, weight = rank.graph, linear.weight
    chunks = min(1 << (-(-rank.vocab // x.shape[-1])).bit_length() - 1, rank.tokens)
    piece = g.like(x, with_tokens(x, -(-rank.tokens // chunks)))
    logits, loss = g.like(piece, (*piece.shape[:-1], rank.vocab)), g.new(labels.shape, "fp32")
    flops = 2.0 * x.elements * rank.vocab / chunks
    g.run("aten::clone", "copy", (x.viewed(piece.shape),), (piece,), launches=0)
    for _ in range(chunks):
        g.run("aten::mm", "matmul", (piece, weight), (logits,), flops=flops)
        g.run("fused::cross_entropy", "softmax", (logits, labels), (logits, loss))
    _across_vocabulary(rank, loss, 3)

    def derivative(gradient: Value) -> list[Value]:
        g.run("aten::zeros_like", "copy", (), (own := g.like(weight),))
        part, whole = g.like(piece), g.like(x)
        for _ in range(chunks):
            g.run("aten::mm", "matmul", (logits, weight), (part,), flops=flops)
            g.run("aten::copy_", "copy", (part,), (whole.viewed(part.shape),), strided=False)
            g.run("aten::addmm", "matmul", (logits, piece, own), (own,), flops=flops)
        return [whole, own]

    return g.record((x, weight), (loss,), derivative, python=True)


def _tiled(rank: Rank, linear: Linear, x: Value, labels: Value) -> Value:
    """TRL's ChunkedLogProbFunction holds one tile of the logits at a time, and computes it again in backward."""
    g, weight = rank.graph, linear.weight
    tiles = -(-rank.vocab // _TILE_WORDS)
    tile, loss = g.like(x, (*x.shape[:-1], -(-rank.vocab // tiles))), g.new(labels.shape, "fp32")
    flops = 2.0 * x.elements * rank.vocab / tiles
    for _ in range(tiles):
        g.run("aten::mm", "matmul", (x, weight), (tile,), flops=flops)
        g.run("fused::online_softmax", "reduction", (tile, labels), (loss,))
    _across_vocabulary(rank, loss, 3)

    def derivative(gradient: Value) -> list[Value]:
        g.run("aten::zeros_like", "copy", (), (own := g.like(weight),))
        again, whole = g.like(tile), g.like(x)
        for _ in range(tiles):
            g.run("aten::mm", "matmul", (x, weight), (again,), flops=flops)
            g.run("fused::cross_entropy", "elementwise", (again, labels, gradient), (again,))
            g.run("aten::mm", "matmul", (again, weight), (whole,), flops=flops)
            g.run("aten::addmm", "matmul", (again, x, own), (own,), flops=flops)
        return [whole, own]

    return g.record((x, weight), (loss,), derivative, python=True)


def _across_vocabulary(rank: Rank, per_token: Value, times: int) -> Value:
    """A divided vocabulary needs three sums per token: the largest logit, the target's, and the exponentials."""
    for _ in range(times if rank.split.tensor > 1 else 0):
        per_token = collective(rank, "allreduce", per_token)
    return per_token


def _cross_entropy(rank: Rank, logits: Value, labels: Value, dtype: Dtype = "fp32") -> Value:
    """`F.cross_entropy` on fp32 logits."""
    g = rank.graph
    wide = ops.view(g, ops.cast(g, logits, dtype), logits.shape, "view")
    if returns_logits(rank):
        labels = ops.plain(g, "constant_pad_nd", labels, kind="copy")
    elif rank.split.tensor > 1:  # loss_parallel
        g.run("aten::amax", "reduction", (wide,), (largest := g.new(labels.shape, "fp32"),))
        _across_vocabulary(rank, largest, 3)
    return ops.cross_entropy(g, wide, labels)


def _vocab_parallel(rank: Rank, logits: Value, labels: Value) -> Value:
    """Megatron's _VocabParallelCrossEntropy turns one fp32 copy into the softmax, and then into its gradient."""
    g = rank.graph
    wide, largest = ops.cast(g, logits, "fp32"), g.new(labels.shape, "fp32")
    g.run("aten::max", "reduction", (wide,), (largest,))
    g.run("aten::sub_", "elementwise", (wide, _across_vocabulary(rank, largest, 1)), (wide,))
    for name in ("lt", "ge", "bitwise_or", "sub", "masked_fill"):  # the labels that this rank holds
        labels = ops.plain(g, name, labels)
    g.run(
        "aten::index",
        "embedding",
        (wide, labels),
        (target := g.like(largest),),
        elements=2.0 * labels.elements,
    )
    g.run("aten::exp_", "elementwise", (wide,), (wide,))
    total = ops.plain(g, "sum", wide, like=largest, kind="reduction")
    target, total = _across_vocabulary(rank, target, 1), _across_vocabulary(rank, total, 1)
    loss = ops.plain(g, "sub", ops.plain(g, "log", total), target)
    g.run("aten::div_", "elementwise", (wide, total), (wide,))
    return _scaled_in_backward(rank, wide, loss)


def _in_place_kernel(rank: Rank, logits: Value, labels: Value) -> Value:
    """Transformer Engine's kernel overwrites the 16-bit logits with their gradient."""
    g = rank.graph
    g.run("fused::online_softmax", "reduction", (logits, labels), (sums := g.new(labels.shape, "fp32"),))
    sums = _across_vocabulary(rank, sums, 3)
    g.run("fused::cross_entropy", "softmax", (logits, labels, sums), (logits, loss := g.like(sums)))
    return _scaled_in_backward(rank, logits, loss)


def _scaled_in_backward(rank: Rank, held: Value, loss: Value) -> Value:
    """Forward has left the gradient of the logits in `held`, but for the factor that backward brings."""

    def derivative(gradient: Value) -> list[Value]:
        rank.graph.run("aten::mul_", "elementwise", (held, gradient), (held,))
        return [held]

    return rank.graph.record((held,), (loss,), derivative, python=True)
