"""The layers that the generic families are made of, each saving what PyTorch saves on CUDA."""

from __future__ import annotations

import math

from emulator.trace.builder import PER_ELEMENT, PER_SAMPLE, Builder, Ids
from emulator.trace.schema import FIXED, Convolution, Scale

_HEAD_WIDTH = 64


class Layers(Builder):
    """Each method takes a module's path and its input, and returns its output."""

    def shape(self, tensor: int) -> Ids:
        return self.tensors[tensor].shape

    def linear(self, path: str, x: int, width: int, tied: int | None = None, total: int | None = None) -> int:
        """With `total`, the bias takes whatever is missing from that many parameters."""
        self.module(path, "Linear")
        *rows, inner = self.shape(x)
        parameters: Ids = (self.parameter(f"{path}.weight", width, inner) if tied is None else tied,)
        if (bias := width if total is None else total - self.parameter_count) > 0:
            parameters += (self.parameter(f"{path}.bias", bias),)
        flat, flops = len(rows) == 1, 2.0 * math.prod(rows) * inner * width
        y = self.tensor((*rows, width), PER_SAMPLE if flat else PER_ELEMENT)
        return self.forward(
            "aten::addmm", "matmul", path, (x,), (y,), parameters, (), 1 if flat else 3, flops=flops
        )

    def head(self, x: int, width: int, total: int, tied: int | None = None) -> int:
        scores = self.linear("head", x, width, tied, total)
        self.mark(scores, "output")
        return scores

    def convolution(self, path: str, x: int, channels: int, kernel: int, stride: int = 1) -> int:
        self.module(path, "Conv2d")
        batch, inner, *sides = self.shape(x)
        weight = self.parameter(f"{path}.weight", channels, inner, *[kernel] * len(sides))
        y = self.like(x, shape=(batch, channels, *(math.ceil(each / stride) for each in sides)))
        work = {
            "flops": 2.0 * self.tensors[y].elements * inner * kernel ** len(sides),
            "convolution": Convolution(inner, channels, (kernel,) * len(sides), stride),
        }
        return self.forward("aten::convolution", "convolution", path, (x,), (y,), (weight,), (), 0, **work)

    def batch_norm(self, path: str, x: int) -> int:
        self.module(path, "BatchNorm2d")
        channels = self.shape(x)[1]
        running = tuple(self.buffer(f"{path}.running_{each}", channels) for each in ("mean", "var"))
        count = (self.buffer(f"{path}.num_batches_tracked", dtype="int64"),)
        self.primitive("aten::add_", "elementwise", path, reads=count, writes=count, scale=FIXED)
        return self._norm("aten::native_batch_norm", path, (x, *running), channels, (channels,), FIXED)

    def layer_norm(self, path: str, x: int) -> int:
        self.module(path, "LayerNorm")
        *rows, width = self.shape(x)
        return self._norm("aten::native_layer_norm", path, (x,), width, tuple(rows), self.tensors[x].scale)

    def _norm(self, name: str, path: str, inputs: Ids, width: int, statistics: Ids, scale: Scale) -> int:
        parameters = tuple(self.parameter(f"{path}.{each}", width) for each in ("weight", "bias"))
        kept = (self.tensor(statistics, scale), self.tensor(statistics, scale))
        outputs = (self.like(inputs[0]), *kept)
        return self.forward(name, "normalization", path, inputs, outputs, parameters, (inputs[0], *kept))

    def relu(self, path: str, x: int) -> int:
        self.module(path, "ReLU")
        return self.forward("aten::relu_", "elementwise", path, (x,), (x,), saves=(x,))

    def gelu(self, path: str, x: int) -> int:
        self.module(path, "GELU")
        return self.forward("aten::gelu", "elementwise", path, (x,), (self.like(x),), saves=(x,))

    def dropout(self, path: str, x: int) -> int:
        self.module(path, "Dropout")
        y, mask = self.like(x), self.like(x, dtype="bool")
        return self.forward("aten::native_dropout", "elementwise", path, (x,), (y, mask), saves=(mask,))

    def add(self, path: str, x: int, other: int) -> int:
        return self.forward("aten::add", "elementwise", path, (x, other), (self.like(x),))

    def max_pool(self, path: str, x: int) -> int:
        self.module(path, "MaxPool2d")
        shape = (*self.shape(x)[:2], *(math.ceil(each / 2) for each in self.shape(x)[2:]))
        y, places = self.like(x, shape=shape), self.like(x, shape=shape, dtype="int64")
        return self.forward(
            "aten::max_pool2d_with_indices", "pooling", path, (x,), (y, places), saves=(x, places)
        )

    def mean(self, path: str, x: int, width: int) -> int:
        self.module(path, "AdaptiveAvgPool")
        y = self.tensor((self.shape(x)[0], width), PER_SAMPLE)
        return self.forward("aten::mean", "reduction", path, (x,), (y,))

    def embedding(self, path: str, tokens: int, vocabulary: int, width: int) -> tuple[int, int]:
        """The output, and the table."""
        self.module(path, "Embedding")
        table, y = (
            self.parameter(f"{path}.weight", vocabulary, width),
            self.tensor((*self.shape(tokens), width)),
        )
        moved = 2.0 * self.tensors[y].elements
        self.forward(
            "aten::embedding", "embedding", path, (tokens,), (y,), (table,), (tokens,), elements=moved
        )
        return y, table

    def attention(self, path: str, packed: int, causal: bool) -> int:
        """`packed` holds the queries, keys and values side by side."""
        batch, tokens, width = *self.shape(packed)[:2], self.shape(packed)[2] // 3
        y, logsumexp = (
            self.tensor((batch, tokens, width)),
            self.tensor((batch, tokens, -(-width // _HEAD_WIDTH))),
        )
        name, flops = (
            "aten::_scaled_dot_product_efficient_attention",
            4.0 * batch * tokens**2 * width / (1 + causal),
        )
        saves = (packed, y, logsumexp)
        return self.forward(
            name, "attention", path, (packed,), saves[1:], (), saves, 6, flops=flops, scale=(1.0, 2.0)
        )

    def lstm(self, path: str, x: int) -> int:
        self.module(path, "LSTM")
        batch, tokens, width = self.shape(x)
        weights = [self.parameter(f"{path}.weight_{each}_l0", 4 * width, width) for each in ("ih", "hh")]
        biases = [self.parameter(f"{path}.bias_{each}_l0", 4 * width) for each in ("ih", "hh")]
        outputs = (self.like(x), self.tensor((batch, tokens, 5, width)))  # cuDNN keeps the gates and the cell
        work = {"flops": 16.0 * batch * tokens * width**2, "launches": 2 * tokens}
        parameters = (*weights, *biases)
        return self.forward(
            "aten::_cudnn_rnn", "recurrent", path, (x,), outputs, parameters, (x, *outputs), 0, **work
        )

    def cross_entropy(self, scores: int) -> int:
        self.phase = "loss"
        labels = self.like(scores, shape=self.shape(scores)[:-1], dtype="int64", role="label")
        logs, loss = self.like(scores), self.tensor((), FIXED)
        self.forward("aten::_log_softmax", "softmax", "", (scores,), (logs,), saves=(logs,))
        moved = 2.0 * self.tensors[labels].elements
        return self.forward(
            "aten::nll_loss", "embedding", "", (logs, labels), (loss,), (), (labels,), elements=moved
        )
