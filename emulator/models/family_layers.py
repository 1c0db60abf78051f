"""The layers that the generic families are made of, each saving what PyTorch saves on CUDA."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

from emulator.costs.routines import ATTENTION_BACKWARD_FLOPS
from emulator.graph import operators as ops
from emulator.graph.autograd import PER_SAMPLE, PER_SCORE, Dims, Graph, Value
from emulator.graph.products import Linear
from emulator.trace.paths import lineage
from emulator.trace.schema import FIXED, Convolution, Scale

_HEAD_WIDTH = 64


class FamilyGraph(Graph):
    """Each method takes a module's path and its input, and returns its output."""

    def inside(self, path: str, kind: str = "") -> AbstractContextManager[None]:
        """A module of a `kind` is called. The containers around it are called when they are first entered."""
        new = sum(outer not in self.modules for outer in lineage(path.rpartition(".")[0] if kind else path))
        return self.module(path, kind, calls=new + bool(kind))

    def linear(self, path: str, x: Value, width: int, tied: Value | None = None, total: int = 0) -> Value:
        """With `total`, the bias takes whatever is missing from that many parameters."""
        with self.inside(path, "Linear"):
            weight = tied or self.parameter("weight", (width, x.shape[-1]))
            rest = total - self.parameter_count if total else width
            return Linear(self, weight, width, self.parameter("bias", (rest,)) if rest > 0 else None)(x)

    def head(self, x: Value, width: int, total: int, tied: Value | None = None) -> Value:
        return self.mark(self.linear("head", x, width, tied, total), "output")

    def convolution(self, path: str, x: Value, channels: int, kernel: int, stride: int = 1) -> Value:
        batch, inner, *sides = x.shape
        y = self.like(x, (batch, channels, *(math.ceil(side / stride) for side in sides)))
        work: dict[str, Any] = {
            "flops": 2.0 * y.elements * inner * kernel ** len(sides),
            "convolution": Convolution(inner, channels, (kernel,) * len(sides), stride),
        }

        def backward(part: str, reads: tuple[Value, Value], of: Value) -> Value:
            return self.put(f"aten::convolution_backward_{part}", "convolution", reads, self.like(of), **work)

        def derivative(gradient: Value) -> list[Value | None]:
            own = backward("data", (gradient, weight), x) if self.tracks(x) else None
            return [own, backward("weight", (x, gradient), weight)]

        with self.inside(path, "Conv2d"):
            weight = self.parameter("weight", (channels, inner, *[kernel] * len(sides)))
            self.run("aten::convolution", "convolution", (x, weight), (y,), **work)
            return self.record((x, weight), (y,), derivative)

    def batch_norm(self, path: str, x: Value) -> Value:
        with self.inside(path, "BatchNorm2d"):
            running = [self.buffer(f"running_{name}", x.shape[1:2]) for name in ("mean", "var")]
            count = (self.buffer("num_batches_tracked", (), "int64"),)
            self.run("aten::add_", "elementwise", count, count)
            return self._norm("aten::native_batch_norm", x, x.shape[1], x.shape[1:2], FIXED, *running)

    def layer_norm(self, path: str, x: Value) -> Value:
        with self.inside(path, "LayerNorm"):
            return self._norm("aten::native_layer_norm", x, x.shape[-1], x.shape[:-1], x.scale)

    def _norm(
        self, name: str, x: Value, width: int, statistics: Dims, scale: Scale, *running: Value
    ) -> Value:
        weights = [self.parameter(leaf, (width,)) for leaf in ("weight", "bias")]
        kept = [self.new(statistics, scale=scale) for _ in weights]
        inputs, saves = (x, *running, *weights), (x, *kept, *weights)
        return ops.kernel(self, name, "normalization", inputs, (self.like(x), *kept), saves)

    def relu(self, path: str, x: Value) -> Value:
        with self.inside(path, "ReLU"):
            y, backward = (x.viewed(x.shape),), "aten::threshold_backward"
            return ops.kernel(self, "aten::relu_", "elementwise", (x,), y, y, backward=backward)

    def gelu(self, path: str, x: Value) -> Value:
        with self.inside(path, "GELU"):
            return ops.function(self, "gelu", x)

    def dropout(self, path: str, x: Value) -> Value:
        with self.inside(path, "Dropout"):
            return ops.dropout(self, x)

    def add(self, path: str, x: Value, other: Value, in_place: bool = False) -> Value:
        with self.inside(path):
            if in_place:
                return ops.passing(self, "add_", "elementwise", (x, other), x.viewed(x.shape))
            return ops.add(self, x, other)

    def max_pool(self, path: str, x: Value) -> Value:
        shape = (*x.shape[:2], *(math.ceil(side / 2) for side in x.shape[2:]))
        name, y, places = "aten::max_pool2d_with_indices", self.like(x, shape), self.like(x, shape, "int64")
        with self.inside(path, "MaxPool2d"):
            return ops.kernel(self, name, "pooling", (x,), (y, places), (x, places))

    def mean(self, path: str, x: Value, width: int) -> Value:
        with self.inside(path, "AdaptiveAvgPool"):
            y = self.new((x.shape[0], width), scale=PER_SAMPLE)
            return ops.kernel(self, "aten::mean", "reduction", (x,), (y,))

    def embedding(self, path: str, tokens: Value, vocabulary: int, width: int) -> tuple[Value, Value]:
        """The output, and the table."""
        with self.inside(path, "Embedding"):
            table = self.parameter("weight", (vocabulary, width))
            return ops.embedding(self, table, tokens), table

    def attention(self, path: str, packed: Value, causal: bool) -> Value:
        """`packed` holds the queries, keys and values side by side."""
        batch, tokens, width = *packed.shape[:2], packed.shape[2] // 3
        results = self.new((batch, tokens, width)), self.new((batch, tokens, -(-width // _HEAD_WIDTH)))
        name = "aten::_scaled_dot_product_efficient_attention"
        flops = 4.0 * batch * tokens**2 * width / (1 + causal)
        work: dict[str, Any] = {
            "flops": flops,
            "scale": PER_SCORE,
            "backward_flops": ATTENTION_BACKWARD_FLOPS,
        }
        with self.inside(path):
            heads = ops.view(self, packed, packed.shape, "split", "view", "view", "view", "transpose", "view")
            return ops.kernel(self, name, "attention", (heads,), results, (heads, *results), **work)

    def lstm(self, path: str, x: Value) -> Value:
        batch, tokens, width = x.shape
        with self.inside(path, "LSTM"):
            weights = [self.parameter(f"weight_{side}_l0", (4 * width, width)) for side in ("ih", "hh")]
            weights += [self.parameter(f"bias_{side}_l0", (4 * width,)) for side in ("ih", "hh")]
            results = self.like(x), self.new((batch, tokens, 5, width))  # cuDNN keeps the gates and the cell
            work: dict[str, Any] = {"flops": 16.0 * batch * tokens * width**2, "launches": 2 * tokens}
            saves = x, *results, *weights
            return ops.kernel(self, "aten::_cudnn_rnn", "recurrent", (x, *weights), results, saves, **work)

    def cross_entropy(self, scores: Value) -> Value:
        self.phase = "loss"
        labels = self.mark(self.like(scores, scores.shape[:-1], "int64"), "label")
        return ops.cross_entropy(self, scores, labels)
