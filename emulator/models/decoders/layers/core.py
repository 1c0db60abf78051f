"""Core attention, from queries, keys and values to the heads' results: one kernel, or with the scores stored."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.models import operators as ops
from emulator.models.decoders.layers.flash import flash_attention
from emulator.models.decoders.rank import Rank
from emulator.models.graph import PER_SCORE, Graph, Value
from emulator.models.products import bmm
from emulator.trace.schema import Scale

_PYTORCH = "aten::scaled_dot_product_attention"
_FLASH = "aten::_scaled_dot_product_flash_attention"
_CUDNN = "aten::_scaled_dot_product_cudnn_attention"


@dataclass(frozen=True)
class Core:
    window: int = 0
    """The keys that a query sees, if not all before it."""
    chunked: bool = False
    """Whether the window moves a whole window at a time."""
    cap: bool = False
    """Whether the scores go through a tanh."""
    sinks: bool = False
    """Whether each head has one more score, a learned one, whose weight is dropped."""
    dropout: bool = False
    wide: bool = True
    """Whether an unfused softmax is in fp32."""

    def kernel(self, rank: Rank) -> str:
        """Transformer Engine calls cuDNN. Transformers needs FlashAttention for what PyTorch's function lacks, and
        recipes chose it anyway until 2024."""
        release = rank.implementation.release
        lacking = self.sinks or (self.cap and release >= (5, 27)) or release < (4, 47)
        halves = rank.implementation.autocast or rank.graph.dtype in ("fp16", "bf16")
        return (
            _CUDNN
            if rank.code.transformer_engine
            else _FLASH
            if (_packed(rank) or (rank.code.hub_code and lacking)) and halves
            else _PYTORCH
        )

    def masked(self, rank: Rank) -> bool:
        """Whether it reads a mask. Only transformers gives one to a fused kernel (_ignore_causal_mask_sdpa)."""
        if rank.implementation.attention == "unfused":
            return not rank.fused or self.sinks
        needed = rank.implementation.padding or 0 < self.window <= rank.implementation.length
        return needed and rank.code.hub_code and self.kernel(rank) == _PYTORCH and rank.split.context == 1

    def prepare(self, rank: Rank) -> None:
        g, flash = rank.graph, rank.implementation.attention == "flash"
        if self.masked(rank) and (Core, self.window) not in rank.shared:
            mask = g.new((1, 1, rank.tokens, rank.tokens), "bool" if flash else g.dtype, PER_SCORE)
            g.run("aten::bitwise_and" if flash else "aten::where", "elementwise", (), (mask,))
            rank.shared[Core, self.window] = (mask,)

    def __call__(self, rank: Rank, q: Value, k: Value, v: Value) -> Value:
        """Operands are (1, heads, tokens, width). The result is (1, tokens, heads x width)."""
        g, mask = rank.graph, rank.shared[Core, self.window] if self.masked(rank) else ()
        sinks = g.parameter("sinks", (rank.heads,)) if self.sinks else None
        with rank.module("core", "SinkAttention" if sinks else "CoreAttention", calls=not rank.code.hub_code):
            if rank.implementation.attention == "flash":
                heads = self._fused(rank, q, k, v, mask)
                if sinks:  # the kernel takes them, and their gradient is a sum over its result
                    g.views(heads, "view")
                    heads = g.record((heads, sinks), (heads.viewed(heads.shape),), lambda one: [one, one])
            else:
                heads = self._unfused(rank, q, k, v, sinks, *mask)
        return ops.reshape(g, ops.transpose(g, heads), (1, rank.tokens, rank.heads * v.shape[-1]))

    def _fused(self, rank: Rank, q: Value, k: Value, v: Value, mask: tuple[Value, ...]) -> Value:
        g, length = rank.graph, rank.implementation.length
        scores = self._visible(length)
        if _packed(rank):
            document = rank.implementation.document
            scores = self._visible(document)[0] * length / document, (1.0, 1.0)
        if mask:  # PyTorch turns the mask into numbers in every call, and backward reads those
            k, v, scores = _repeated(g, k, q), _repeated(g, v, q), (length * length, PER_SCORE)
            numbers = g.like(mask[0], dtype=rank.implementation.autocast or q.dtype)
            g.run("aten::where", "elementwise", mask, mask := (numbers,), strided=True)
        return flash_attention(
            rank, self.kernel(rank), (q, k, v), scores, self.dropout and rank.code.dropout, *mask
        )

    def _visible(self, length: int) -> tuple[float, Scale]:
        """The scores that causality and the window leave to a head, and how they grow."""
        if not 0 < self.window < length:
            return length * length / 2, PER_SCORE
        if self.chunked:
            return (length // self.window * self.window**2 + (length % self.window) ** 2) / 2, (1.0, 1.0)
        scores = self.window * (length - self.window / 2)
        return scores, (1.0, self.window * length / scores)

    def _unfused(
        self, rank: Rank, q: Value, k: Value, v: Value, sinks: Value | None, mask: Value | None = None
    ) -> Value:
        """Every score is computed and stored, whatever the mask or window hides."""
        g, pairs = rank.graph, rank.heads * rank.tokens**2
        q, k, v = (_repeated(g, value, q) for value in (q, k, v))
        if (
            not rank.code.parallel_functions
        ):  # matmul copies its operands, unless heads follow the batch in memory
            q, k, v = (
                ops.clone(g, value) if value.permuted or value.sliced else value for value in (q, k, v)
            )
        shape = (1, rank.heads, rank.tokens, rank.tokens)
        scores = bmm(g, q, k, g.new(shape, scale=PER_SCORE), 2.0 * pairs * q.shape[-1])
        if mask and not rank.code.parallel_functions:  # Megatron's baddbmm scales as it multiplies
            scores = ops.scaled(g, scores)
        if self.cap:
            scores = ops.soft_cap(g, scores)
        if mask is None:
            weights = ops.softmax(g, scores, "fused::scaled_masked_softmax", python=True)
        elif sinks:
            weights = _with_sinks(g, ops.add(g, scores, mask), sinks)
        else:
            scores = ops.cast(g, ops.add(g, scores, mask), "fp32" if self.wide else g.dtype)
            weights = ops.cast(g, ops.softmax(g, scores), g.dtype)
        if self.dropout and rank.code.dropout:
            weights = ops.dropout(g, weights)
        result = g.new((*q.shape[:-1], v.shape[-1]))
        return bmm(g, weights, v, result, 2.0 * pairs * v.shape[-1])


def _packed(rank: Rank) -> bool:
    """Documents need FlashAttention's kernel for sequences of varied lengths."""
    return 0 < rank.implementation.document < rank.implementation.length


def _repeated(g: Graph, x: Value, q: Value) -> Value:
    """repeat_kv gives each query head its own keys or values. One head needs no copy for that."""
    shape = (*q.shape[:2], *x.shape[2:])
    return x if x.shape == shape else ops.expand(g, x, shape) if x.shape[1] == 1 else ops.clone(g, x, shape)


def _with_sinks(g: Graph, scores: Value, sinks: Value) -> Value:
    joined = ops.cat(g, scores, ops.expand(g, sinks, (*scores.shape[:-1], 1)))
    largest = g.new((*scores.shape[:-1], 1)), g.new((*scores.shape[:-1], 1), "int64")
    g.run("aten::max", "reduction", (joined,), largest)

    def derivative(gradient: Value) -> list[Value]:
        g.run("aten::new_zeros", "copy", (), (whole := g.like(joined),))
        moved = 2.0 * gradient.elements
        g.run("aten::scatter_", "embedding", (gradient, largest[1], whole), (whole,), elements=moved)
        return [whole]

    shifted = ops.sub(g, joined, g.record((joined,), largest[:1], derivative))
    return ops.narrow(g, ops.softmax(g, shifted), scores.shape[-1])
