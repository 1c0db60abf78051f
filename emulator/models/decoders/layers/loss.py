"""The head and the cross-entropy, whose logits each framework holds in its own way."""

from __future__ import annotations

from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.graph.products import Linear, chunked_loss
from emulator.models.decoders.layers.linear import widened
from emulator.models.decoders.writer import Writer
from emulator.trace.schema import FIXED, Dtype

_CHUNKS = 8
"""As in torchtitan's and torchtune's chunked losses."""
_TILE_WORDS = 32768


def returns_logits(g: Writer) -> bool:
    """Transformers computes the loss inside the model, and returns the logits beside it."""
    return g.code.hub_code and not g.implementation.fused_loss


def head_and_loss(g: Writer, finals: list[Value], embedding: Value | None) -> Value:
    """The loss over each stream in `finals`. `embedding` is the weight to share, if this stage has it."""
    decoder = g.decoder
    labels = g.mark(g.new((1, g.tokens), "int64"), "label")
    with g.part("head", "Linear"):
        linear = Linear(g, embedding or g.parameter("weight", (g.vocab, decoder.hidden)), g.vocab)
        if g.code.hub_code and g.implementation.fused_loss:
            fused = _tiled if g.code.tiled_loss and not g.fused else chunked_loss
            losses = [fused(g, x, linear.weight, labels, g.implementation.vocab_parts) for x in finals]
        else:
            logits = [_head(g, linear, x) for x in finals]
    if returns_logits(g):
        losses = [_own_loss(g, _capped(g, own), labels) for own in logits]
    elif not g.code.hub_code:
        logits, g.phase = [_capped(g, own) for own in logits], "loss"
        in_place = g.implementation.fused_loss and (g.fused or g.code.parallel_functions)
        unfused = _upcast_in_place if g.code.parallel_functions else _cross_entropy
        loss_of = _in_place_kernel if in_place else unfused
        losses = [loss_of(g, own, labels) for own in logits]
    g.phase = "loss"
    total = g.mark(g.new((), "fp32", FIXED), "output")
    return ops.kernel(g, "aten::mean", "reduction", losses, (total,), backward="aten::div")


def _head(g: Writer, linear: Linear, x: Value) -> Value:
    if g.code.parallel_functions:
        return widened(g, linear, x)
    return linear(x, _CHUNKS if g.implementation.fused_loss else 1)


def _capped(g: Writer, logits: Value) -> Value:
    capped = g.decoder.logit_cap and not g.implementation.fused_loss
    return ops.soft_cap(g, logits) if capped else logits


def _own_loss(g: Writer, logits: Value, labels: Value) -> Value:
    """The model holds its logits until it returns, and most loops then keep only the loss."""
    # Before 4.47, each model copied its logits to shift them, GPT-2 in its own type.
    if g.implementation.release < (4, 47):
        wide = logits if g.decoder.positions else ops.cast(g, logits, "fp32")
        loss = _cross_entropy(g, ops.clone(g, ops.narrow(g, wide, wide.width)), labels, wide.dtype)
    else:
        loss = _cross_entropy(g, logits, labels)
    g.views(g.mark(logits, "output") if g.implementation.keeps_logits else logits, "alias")
    return loss


def _tiled(g: Writer, x: Value, weight: Value, labels: Value, vocab_parts: int) -> Value:
    """TRL's ChunkedLogProbFunction holds one tile of the logits at a time, and computes it again in backward."""
    tiles = -(-g.vocab // vocab_parts // _TILE_WORDS)
    tile, loss = g.like(x, (*x.shape[:-1], -(-g.vocab // tiles))), g.new(labels.shape, "fp32")
    flops = 2.0 * x.elements * g.vocab / tiles
    for _ in range(tiles):
        g.run("aten::mm", "matmul", (x, weight), (tile,), flops=flops)
        g.run("fused::online_softmax", "reduction", (tile, labels), (loss,))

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


def _cross_entropy(g: Writer, logits: Value, labels: Value, dtype: Dtype = "fp32") -> Value:
    """`F.cross_entropy` on fp32 logits."""
    wide = ops.view(g, ops.cast(g, logits, dtype), logits.shape, "view")
    if returns_logits(g):
        labels = ops.plain(g, "constant_pad_nd", labels, kind="copy")
    return ops.cross_entropy(g, wide, labels)


def _upcast_in_place(g: Writer, logits: Value, labels: Value) -> Value:
    """Megatron's _VocabParallelCrossEntropy turns one fp32 copy into the softmax, and then into its gradient."""
    wide, largest = ops.cast(g, logits, "fp32"), g.new(labels.shape, "fp32")
    g.run("aten::max", "reduction", (wide,), (largest,))
    g.run("aten::sub_", "elementwise", (wide, largest), (wide,))
    for name in ("lt", "ge", "bitwise_or", "sub", "masked_fill"):  # the labels that this rank holds
        labels = ops.plain(g, name, labels)
    target = g.like(largest)
    g.run("aten::index", "embedding", (wide, labels), (target,), elements=2.0 * labels.elements)
    g.run("aten::exp_", "elementwise", (wide,), (wide,))
    total = g.put("aten::sum", "reduction", (wide,), g.like(largest))
    loss = ops.plain(g, "sub", ops.plain(g, "log", total), target)
    g.run("aten::div_", "elementwise", (wide, total), (wide,))
    return _scaled_in_backward(g, wide, loss)


def _in_place_kernel(g: Writer, logits: Value, labels: Value) -> Value:
    """Transformer Engine's kernel overwrites the 16-bit logits with their gradient."""
    g.run("fused::online_softmax", "reduction", (logits, labels), (sums := g.new(labels.shape, "fp32"),))
    g.run("fused::cross_entropy", "softmax", (logits, labels, sums), (logits, loss := g.like(sums)))
    return _scaled_in_backward(g, logits, loss)


def _scaled_in_backward(g: Writer, held: Value, loss: Value) -> Value:
    """Forward has left the gradient of the logits in `held`, but for the factor that backward brings."""
    return g.record(
        (held,),
        (loss,),
        lambda factor: [g.put("aten::mul_", "elementwise", (held, factor), held)],
        python=True,
    )
