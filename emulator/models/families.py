"""Generic models, for when only a parameter count is known."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple, get_args

from emulator.common.errors import InputError
from emulator.common.text import choose
from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.models.family_layers import FamilyGraph
from emulator.trace.inputs import InputShape
from emulator.trace.schema import Family, Trace

FAMILIES: tuple[Family, ...] = get_args(Family)
MAX_PARAMS = 10**14
MAX_MODULES = 20_000
_PATCH = 16


class _Request(NamedTuple):
    params: int
    embedding_params: int | None
    modules: int | None
    input: InputShape
    batch: int

    def depth(self, usual: float, modules_outside: int, modules_per_block: float, least: int = 1) -> int:
        if self.modules is None:
            return max(least, round(usual))
        return max(least, int((self.modules - modules_outside) / modules_per_block))


@lru_cache(maxsize=64)
def family_trace(
    family: str,
    params: int,
    embedding_params: int | None = None,
    modules: int | None = None,
    input: InputShape | None = None,
) -> Trace:
    """A typical model with exactly `params` parameters. `modules` sets its depth, and the width follows."""
    kind = FAMILIES[FAMILIES.index(choose("family", family, FAMILIES))]
    make, usual, batch, accepted = _RECIPES[kind]
    if input is None and kind == "mlp":
        usual = InputShape("features", (max(1, min(usual.size, math.isqrt(params // 4))),))
    shape = input or usual
    if shape.kind not in accepted:
        raise InputError(f"the {kind} family cannot take inputs of {shape}. Write the input like {usual}.")
    if not 1 <= params <= MAX_PARAMS or not 1 <= (modules or 1) <= MAX_MODULES:
        raise InputError(f"a family has 1 to {MAX_PARAMS:,} params, and up to {MAX_MODULES:,} modules.")
    if embedding_params and shape.kind != "sequence":
        raise InputError(f"a model with inputs of {shape} has no embedding. Leave out embedding_params.")
    if embedding_params and embedding_params >= params:
        raise InputError("embedding_params is part of params, so it must be smaller. Correct one of them.")
    net = FamilyGraph()
    scores = make(net, _Request(params, embedding_params, modules, shape, batch))
    if net.parameter_count > params:
        fix = "Raise params, or give fewer modules." if modules else "Raise params (25M is 25 million)."
        raise InputError(f"{params:,} parameters are too few for this {kind}. {fix}")
    for index in range(len(net.modules), modules or 0):
        with net.inside(f"head.{index}", "Identity"):
            pass
    net.backward(net.cross_entropy(scores))
    return net.trace(name=kind, family=kind, batch=batch, input=str(shape))


def _widest(count: Callable[[int], float], budget: float, multiple: int = 8) -> int:
    """The largest width whose parameter count is within the budget; a round one, as tensor cores like."""
    width = max(1, bisect.bisect_right(range(1, 2**40), budget, key=count))
    while multiple > 1 and width < 8 * multiple:
        multiple //= 2
    return width - width % multiple


def _cnn(net: FamilyGraph, request: _Request) -> Value:
    """Bottleneck blocks in four stages. At 25.6M parameters it has the shape of ResNet-50."""
    blocks = request.depth(min(50, 16 * (request.params / 25.6e6) ** 0.6), 23, 8, least=4)
    outer = max(1, min(3, blocks // 5))
    second = max(1, min(8, (blocks - 2 * outer) * 2 // 5, 4 + blocks // 40 * 4))
    depths = (outer, second, blocks - 2 * outer - second, outer)
    channels, *sides = request.input.dims
    large, area = min(sides) > 64, 3 ** len(sides)
    stem, classes = (7 if large else 3), (1000 if large and request.params > 1e6 else 10)

    def count(width: int, last: int) -> int:
        total, inner = width * (channels * stem ** len(sides) + 2), width
        for stage, depth in enumerate(depths):
            middle, out = (last if stage == 3 else width << stage), width << stage + 2
            total += (inner + 2) * out + (inner - out) * middle
            total += depth * (2 * out * middle + area * middle**2 + 4 * middle + 2 * out)
            inner = out
        return int(total) + inner * classes

    width = _widest(lambda side: count(side, 7 * side), request.params, 4)
    last = _widest(partial(count, width), request.params)
    x = net.mark(net.new((request.batch, *request.input.dims)), "input")
    x = net.relu("relu", net.batch_norm("bn1", net.convolution("conv1", x, width, stem, 1 + large)))
    if large:
        x = net.max_pool("maxpool", x)
    for stage, depth in enumerate(depths):
        middle, out = (last if stage == 3 else width << stage), width << stage + 2
        for index in range(depth):
            path, stride, y = f"layer{stage + 1}.{index}", 2 if stage and not index else 1, x
            for number, layer in enumerate(((middle, 1, 1), (middle, 3, stride), (out, 1, 1)), 1):
                y = net.batch_norm(f"{path}.bn{number}", net.convolution(f"{path}.conv{number}", y, *layer))
                if number < 3:
                    y = net.relu(f"{path}.relu", y)
            if not index:
                x = net.convolution(f"{path}.downsample.0", x, out, 1, stride)
                x = net.batch_norm(f"{path}.downsample.1", x)
            x = net.relu(f"{path}.relu", net.add(path, y, x, in_place=True))
    return net.head(net.mean("avgpool", x, x.shape[1]), classes, request.params)


def _vocabulary(request: _Request, width: int, usual: int, share: float) -> int:
    """Unless it is given, the usual vocabulary, or a smaller one where that would swamp the model."""
    return max(1, int((request.embedding_params or min(usual * width, share * request.params)) // width))


def _transformer(net: FamilyGraph, request: _Request) -> Value:
    """A GPT whose head is its embedding; for images, a vision transformer."""
    dims, text = request.input.dims, request.input.kind == "sequence"
    body = request.params - (request.embedding_params or 0)
    depth = request.depth(12 * (body / 1e8) ** 0.26, 6, 12)  # 12 blocks at 100M, and about 80 at 175B
    classes = 1000 if request.params > 1e6 else 10

    def count(width: int, hidden: int) -> int:
        patch = dims[0] * _PATCH ** len(dims[1:])
        rows = _vocabulary(request, width, 50_304, 1 / 3) if text else classes + patch
        return (rows + 2) * width + depth * (4 * width**2 + 9 * width + (2 * width + 1) * hidden)

    width = _widest(lambda side: count(side, 7 * side // 2), request.params, 64)
    hidden = _widest(partial(count, width), request.params)
    x, table = net.mark(net.new((request.batch, *dims), "int64" if text else "fp32"), "input"), None
    if text:
        classes = _vocabulary(request, width, 50_304, 1 / 3)
        x, table = net.embedding("embedding", x, classes, width)
    else:
        x = net.convolution("embedding", x, width, _PATCH, _PATCH)
        with net.inside("embedding"):
            patches = net.new((request.batch, math.prod(x.shape[2:]), width))
            x = ops.kernel(net, "aten::clone", "copy", (x,), (patches,))
    x = net.dropout("dropout", x)
    for index in range(depth):
        path = f"blocks.{index}"
        y = net.linear(f"{path}.attention.qkv", net.layer_norm(f"{path}.norm1", x), 3 * width)
        y = net.linear(f"{path}.attention.out", net.attention(f"{path}.attention", y, causal=text), width)
        x = net.add(path, x, net.dropout(f"{path}.attention.dropout", y))
        y = net.linear(f"{path}.mlp.up", net.layer_norm(f"{path}.norm2", x), hidden)
        y = net.gelu(f"{path}.mlp.gelu", y)
        x = net.add(path, x, net.dropout(f"{path}.mlp.dropout", net.linear(f"{path}.mlp.down", y, width)))
    x = net.layer_norm("norm", x)
    return net.head(x if text else net.mean("pool", x, width), classes, request.params, table)


def _rnn(net: FamilyGraph, request: _Request) -> Value:
    """Residual LSTM layers between an embedding and a projection onto the vocabulary, as in GNMT."""
    depth = request.depth(min(12, 10 * (request.params / 160e6) ** 0.4), 4, 3)
    tied = 2.5 * (request.embedding_params or 0) > request.params

    def count(width: int) -> int:
        tables = (2 - tied) * width * _vocabulary(request, width, 32_320, 0.21)
        return tables + depth * 8 * width * (width + 1)

    width = _widest(count, request.params)
    vocabulary = _vocabulary(request, width, 32_320, 0.21)
    if not request.embedding_params:
        vocabulary += max(0, request.params - count(width)) // (2 * width)
    x = net.mark(net.new((request.batch, request.input.size), "int64"), "input")
    x, table = net.embedding("embedding", x, vocabulary, width)
    for index in range(depth):
        path = f"layers.{index}"
        y = net.lstm(f"{path}.lstm", net.dropout(f"{path}.dropout", x))
        x = net.add(path, y, x) if index > 1 else y
    return net.head(x, vocabulary, request.params, table if tied else None)


def _mlp(net: FamilyGraph, request: _Request) -> Value:
    depth, features = request.depth(4 if request.params > 1e4 else 1, 3, 2), math.prod(request.input.dims)
    classes = 10 if request.params > 1e3 else 1

    def count(width: int, last: int) -> int:
        widths = [features, *[width] * (depth - 1), last]
        return sum((a + 1) * b for a, b in pairwise(widths)) + last * classes

    width = _widest(lambda side: count(side, side), request.params)
    last = _widest(partial(count, width), request.params)
    x = net.mark(net.new((request.batch, features)), "input")
    for index in range(depth):
        x = net.linear(f"layers.{2 * index}", x, last if index == depth - 1 else width)
        x = net.relu(f"layers.{2 * index + 1}", x)
    return net.head(x, classes, request.params)


_RECIPES: dict[Family, tuple[Callable[[FamilyGraph, _Request], Value], InputShape, int, tuple[str, ...]]] = {
    # How to make it, its usual input and batch, and the kinds of input that it takes.
    "cnn": (_cnn, InputShape("image", (3, 224, 224)), 64, ("image",)),
    "transformer": (_transformer, InputShape("sequence", (512,)), 8, ("sequence", "image")),
    "rnn": (_rnn, InputShape("sequence", (50,)), 128, ("sequence",)),
    "mlp": (_mlp, InputShape("features", (1024,)), 256, ("features", "image")),
}
