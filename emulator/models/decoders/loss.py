"""The head and the cross-entropy, whose logits each framework holds in its own way."""

from __future__ import annotations

from emulator.models.decoders import operators as ops
from emulator.models.decoders.graph import Value
from emulator.models.decoders.parallel import collective, exchange, megatron_column, replicate
from emulator.models.decoders.products import Linear
from emulator.models.decoders.rank import Rank
from emulator.trace.schema import FIXED, Dtype

_CHUNKS = 8
"""As in torchtitan's and torchtune's chunked losses."""


def returns_logits(rank: Rank) -> bool:
    """Transformers returns them beside the loss, so they stay in memory through backward."""
    return rank.framework == "transformers" and not rank.implementation.fused_loss


def head_and_loss(rank: Rank, x: Value, embedding: Value | None) -> Value:
    """`embedding` is the weight to share, if this stage has it."""
    g, fused = rank.graph, rank.implementation.fused_loss
    logits = _head(rank, x, embedding)
    labels = g.mark(g.new((1, rank.tokens), "int64"), "label")
    if returns_logits(rank) and rank.implementation.shifts_logits:
        g.mark(logits, "output")
        logits = logits if rank.decoder.block == "gpt" else ops.cast(g, logits, "fp32")  # GPT-2 kept its type
        loss = _cross_entropy(
            rank, ops.clone(g, ops.narrow(g, logits, logits.shape[-1])), labels, logits.dtype
        )
    elif returns_logits(rank):  # the model computes the loss itself
        loss = _cross_entropy(rank, g.mark(logits, "output"), labels)
    else:
        g.phase = "loss"
        if fused and (rank.fused or rank.framework != "torchtitan"):
            loss = _in_place_kernel(rank, logits, labels)
        else:
            loss = (_vocab_parallel if rank.megatron else _cross_entropy)(rank, logits, labels)
    g.phase = "loss"
    total = g.mark(g.new((), "fp32", FIXED), "output")
    return ops.kernel(g, "aten::mean", "reduction", (loss,), (total,), backward="aten::div")


def _head(rank: Rank, x: Value, embedding: Value | None) -> Value:
    g, d, fused = rank.graph, rank.decoder, rank.implementation.fused_loss
    with g.module("head", "Linear"):
        linear = Linear(g, embedding or g.parameter("head", (rank.vocab, d.hidden)), rank.vocab)
        if rank.megatron:
            logits = megatron_column(rank, linear, x, overlap=False)
        else:
            logits = linear(replicate(rank, x), _CHUNKS if fused else 1)
        if returns_logits(rank) and rank.split.tensor > 1:
            whole = (1, rank.tokens, rank.vocab * rank.split.tensor)
            logits = ops.cat(g, exchange(rank, logits, "allgather", "slice", whole))
    return ops.soft_cap(g, logits) if d.logit_cap and not fused else logits


def _across_vocabulary(rank: Rank, per_token: Value, times: int) -> Value:
    """A divided vocabulary needs three sums per token: the largest logit, the target's, and the exponentials."""
    for _ in range(times if rank.split.tensor > 1 else 0):
        per_token = collective(rank, "allreduce", per_token)
    return per_token


def _cross_entropy(rank: Rank, logits: Value, labels: Value, dtype: Dtype = "fp32") -> Value:
    """`F.cross_entropy` on fp32 logits. Backward holds the log-probabilities and two gradients of their size."""
    g = rank.graph
    wide = ops.view(g, ops.cast(g, logits, dtype), logits.shape, "view")
    if returns_logits(rank):
        labels = ops.plain(g, "constant_pad_nd", labels, kind="copy")
    elif rank.split.tensor > 1:  # loss_parallel
        g.run("aten::amax", "reduction", (wide,), (largest := g.new(labels.shape, "fp32"),))
        _across_vocabulary(rank, largest, 3)
    logs, loss = ops.softmax(g, wide, "aten::_log_softmax"), g.new((), "fp32", FIXED)
    g.run("aten::nll_loss_forward", "embedding", (logs, labels), (loss,), elements=2.0 * labels.elements)

    def derivative(gradient: Value) -> list[Value]:
        result, moved = g.like(logs), float(logs.elements)
        g.run(
            "aten::nll_loss_backward",
            "embedding",
            (gradient, logs, labels),
            (result,),
            elements=moved,
            launches=2,
        )
        return [result]

    return g.record((logs,), (loss,), derivative)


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
    """Liger's and Transformer Engine's kernels overwrite the 16-bit logits with their gradient."""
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
