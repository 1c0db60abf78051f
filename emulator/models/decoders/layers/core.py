"""Core attention, from queries, keys and values to the heads' results: one kernel, or with the scores stored."""

from __future__ import annotations

from msgspec import Struct

from emulator.costs.routines import ATTENTION_BACKWARD_FLOPS
from emulator.graph import operators as ops
from emulator.graph.autograd import PER_SCORE, Value
from emulator.graph.products import bmm
from emulator.models.decoders.writer import Writer
from emulator.trace.schema import Scale

_PYTORCH = "aten::scaled_dot_product_attention"
_FLASH = "aten::_scaled_dot_product_flash_attention"
_CUDNN = "aten::_scaled_dot_product_cudnn_attention"


class Core(Struct, frozen=True):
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

    def kernel(self, g: Writer) -> str:
        """Transformer Engine calls cuDNN. Transformers needs FlashAttention for what PyTorch's function lacks, and
        recipes chose it anyway until 2024."""
        release = g.implementation.release
        lacking = self.sinks or (self.cap and release >= (5, 27)) or release < (4, 47)
        halves = g.implementation.autocast or g.dtype in ("fp16", "bf16")
        if g.code.transformer_engine:
            return _CUDNN
        return _FLASH if (_packed(g) or (g.code.hub_code and lacking)) and halves else _PYTORCH

    def masked(self, g: Writer) -> bool:
        """Whether it reads a mask. Only transformers gives one to a fused kernel (_ignore_causal_mask_sdpa)."""
        if g.implementation.attention == "unfused":
            return not g.fused or self.sinks
        needed = g.implementation.padding or 0 < self.window <= g.tokens
        return needed and g.code.hub_code and self.kernel(g) == _PYTORCH and g.implementation.masks

    def prepare(self, g: Writer) -> None:
        flash = g.implementation.attention == "flash"
        if self.masked(g) and (Core, self.window) not in g.shared:
            mask = g.new((1, 1, g.tokens, g.tokens), "bool" if flash else g.dtype, PER_SCORE)
            g.run("aten::bitwise_and" if flash else "aten::where", "elementwise", (), (mask,))
            g.shared[Core, self.window] = (mask,)

    def __call__(self, g: Writer, q: Value, k: Value, v: Value) -> Value:
        """Operands are (1, heads, tokens, width). The result is (1, tokens, heads x width)."""
        mask = g.shared[Core, self.window] if self.masked(g) else ()
        sinks = g.bare_parameter("sinks", (g.decoder.heads,)) if self.sinks else None
        with g.part("core", "SinkAttention" if sinks else "CoreAttention", calls=not g.code.hub_code):
            if g.implementation.attention == "flash":
                heads = self._fused(g, q, k, v, mask)
                if sinks:  # the kernel takes them, and their gradient is a sum over its result
                    g.run("aten::view", "view", (heads, sinks))
                    heads = g.record((heads, sinks), (heads.viewed(heads.shape),), lambda one: [one, one])
            else:
                heads = self._unfused(g, q, k, v, sinks, *mask)
        return ops.reshape(g, ops.transpose(g, heads), (1, g.tokens, g.decoder.heads * v.width))

    def _fused(self, g: Writer, q: Value, k: Value, v: Value, mask: tuple[Value, ...]) -> Value:
        length = g.tokens
        scores = self._visible(length)
        if _packed(g):
            document = g.implementation.document
            scores = self._visible(document)[0] * length / document, (1.0, 1.0)
        if mask:  # PyTorch turns the mask into numbers in every call, and backward reads those
            k, v, scores = _repeated(g, k, q), _repeated(g, v, q), (length * length, PER_SCORE)
            numbers = g.like(mask[0], dtype=g.implementation.autocast or q.dtype)
            g.run("aten::where", "elementwise", mask, mask := (numbers,), strided=True)
        # The result lies in memory as the queries do. Backward also needs the logsumexp of each query's scores.
        results = g.new(q.widened(v.width), q.dtype, permuted=q.permuted), g.like(q, q.shape[:-1], "fp32")
        return ops.kernel(
            g,
            self.kernel(g),
            "attention",
            (q, k, v, *mask),
            results,
            (q, k, v, *results, *mask),
            backward_flops=ATTENTION_BACKWARD_FLOPS,
            flops=2 * g.decoder.heads * (q.width + v.width) * scores[0],
            scale=scores[1],
            masked=bool(mask),
            dropout=self.dropout and g.code.dropout,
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
        self, g: Writer, q: Value, k: Value, v: Value, sinks: Value | None, mask: Value | None = None
    ) -> Value:
        """Every score is computed and stored, whatever the mask or window hides."""
        pairs = g.decoder.heads * g.tokens**2
        q, k, v = (_repeated(g, value, q) for value in (q, k, v))
        # matmul copies its operands, unless heads follow the batch in memory, as they do in Megatron.
        if not g.code.parallel_functions:
            q, k, v = (ops.clone(g, x) if x.permuted or x.sliced else x for x in (q, k, v))
        shape = (1, g.decoder.heads, g.tokens, g.tokens)
        scores = bmm(g, q, k, g.new(shape, scale=PER_SCORE), 2.0 * pairs * q.width)
        if mask and not g.code.parallel_functions:  # Megatron's baddbmm scales as it multiplies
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
        if self.dropout and g.code.dropout:
            weights = ops.dropout(g, weights)
        result = g.new((*q.shape[:-1], v.width))
        return bmm(g, weights, v, result, 2.0 * pairs * v.width)


def _packed(g: Writer) -> bool:
    """Documents need FlashAttention's kernel for sequences of varied lengths."""
    return 0 < g.implementation.document < g.tokens


def _repeated(g: Writer, x: Value, q: Value) -> Value:
    """repeat_kv gives each query head its own keys or values. One head needs no copy for that."""
    shape = (*q.shape[:2], *x.shape[2:])
    return x if x.shape == shape else ops.expand(g, x, shape) if x.shape[1] == 1 else ops.clone(g, x, shape)


def _with_sinks(g: Writer, scores: Value, sinks: Value) -> Value:
    joined = ops.cat(g, scores, ops.expand(g, sinks, scores.widened(1)))
    largest, places = g.new(scores.widened(1)), g.new(scores.widened(1), "int64")
    g.run("aten::max", "reduction", (joined,), (largest, places))

    def derivative(gradient: Value) -> Value:
        return ops.scattered(g, "aten::scatter_", gradient, places, joined, 2.0 * gradient.elements)

    shifted = ops.sub(g, joined, ops.differentiable(g, joined, largest, derivative))
    return ops.narrow(g, ops.softmax(g, shifted), scores.width)
