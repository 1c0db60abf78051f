"""Gives operators their tensors and FLOPs, where shapes were recorded.

A profiler file has the shapes of an operator's inputs, but not their identity. An input is taken to be the
latest result of that size, and what backward reads follows PyTorch's derivatives.yaml.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from emulator.capture.profiler.events import MAX_ELEMENTS, Shape
from emulator.capture.profiler.operators import Operator
from emulator.capture.profiler.weights import ProfiledWeight
from emulator.costs.table import ARITHMETIC
from emulator.trace.schema import FIXED, Convolution, Dtype, Parameter, Role, Scale, Tensor

_SAVES_OUTPUT = re.compile(
    r"aten::(relu|sigmoid|tanh|exp|r?sqrt|_?(safe_|log_)?softmax|cross_entropy_loss)_?$"
)
_SAVES_INPUTS = re.compile(
    r"aten::(mul|div|pow|log|\w*elu6?|silu|mish|(hard|max_pool)\w+|clamp\w*|\w+_loss)_?$"
)
_HAS_WEIGHTS = ARITHMETIC | {"normalization"}
_MOST_FLOPS = 1e22
_Operand = tuple[Shape, Dtype | None, bool]
"""A tensor argument's shape and type, and whether it is a weight."""


class Description(NamedTuple):
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    flops: float = 0.0
    elements: float | None = None
    scale: Scale = (1.0, 1.0)
    convolution: Convolution | None = None


class Tensors:
    """Follows one step's operators in order, and collects the tensors that they touch."""

    def __init__(self, batch: int, channels_last: bool) -> None:
        self.all: list[Tensor] = []
        self._batch, self._channels_last = batch, channels_last
        self._weights: dict[Shape, list[int]] = defaultdict(list)
        self._gradients: dict[Operator, list[int]] = defaultdict(list)
        self._latest: dict[tuple[bool, int], list[int]] = defaultdict(list)
        """The results by their number of elements, backward's apart from forward's."""
        self._forward: dict[Operator | None, tuple[Description, list[int]]] = {}
        """Each forward operator, and what it saves."""
        self._differentiated: set[Operator] = set()
        self._output_found = False

    def register(self, weight: ProfiledWeight) -> Parameter:
        index, gradient = self._add(weight.tensor), None
        self._weights[weight.tensor.shape].append(index)
        if weight.ready:
            gradient = self._add(replace(weight.tensor, role="gradient"))
            self._gradients[weight.ready].append(gradient)
        return Parameter(weight.name, index, gradient)

    def given(self, shape: Shape, dtype: Dtype, role: Role) -> int:
        """Adds a tensor that the step starts with."""
        index = self._new(shape, dtype, backward=False, fixed=False)
        scale = (1.0, 0.0) if role == "label" else self.all[index].scale if len(shape) > 2 else (1.0, 1.0)
        self.all[index] = replace(self.all[index], role=role, scale=scale)
        return index

    def describe(self, operator: Operator) -> Description:
        if operator.kind == "accumulate":
            return Description(writes=tuple(self._gradients[operator]), scale=FIXED)
        if operator.phase == "optimizer" or operator.owner == "strategy":
            return Description(scale=FIXED)
        known = operator.name.startswith("aten::") and operator.inputs.shapes
        if operator.phase == "load" or operator.exchanges or not known:
            return Description()
        if not any(operator.inputs.shapes) and not operator.inputs.listed:
            return Description(scale=FIXED if operator.kind == "elementwise" else (1.0, 1.0))
        return self._backward(operator) if operator.phase == "backward" else self._forward_of(operator)

    def mark_output(self) -> None:
        """Without a loss that we know, the model's output is forward's last result with a batch in it."""
        written = [index for work, _ in self._forward.values() for index in work.writes]
        batched = [index for index in written if self.all[index].shape[:1] == (self._batch,)]
        if not self._output_found and batched:
            self._as_output(batched[-1])

    def _as_output(self, index: int) -> None:
        if self.all[index].role == "activation":
            self.all[index] = replace(self.all[index], role="output")
            self._output_found = True

    def _add(self, tensor: Tensor) -> int:
        self.all.append(tensor)
        return len(self.all) - 1

    def _growth(self, touched: list[int]) -> Scale:
        return max(self.all[index].scale for index in touched)

    def _is_weight(self, shape: Shape) -> bool:
        latest = self._latest[False, math.prod(shape)]
        if shape[:1] == (self._batch,) and latest and self.all[latest[-1]].scale != FIXED:
            return False
        return shape in self._weights or (len(shape) == 2 and shape[::-1] in self._weights)

    def _new(self, shape: Shape, dtype: Dtype, backward: bool, fixed: bool, flat: bool = False) -> int:
        # Pixels and tokens have a dimension of their own; features per sample do not grow with the input.
        grows = len(shape) > 2 and not (len(shape) == 4 and shape[2:] == (1, 1))
        tokens = len(shape) == 2 and shape[0] > self._batch > 1
        scale = FIXED if fixed or not shape else (1.0, float(grows or tokens))
        last = self._channels_last and len(shape) == 4
        index = self._add(Tensor(shape, dtype, scale=scale, layout="channels-last" if last else "contiguous"))
        if not flat:
            self._latest[backward, math.prod(shape)].append(index)
        return index

    def _find(self, shape: Shape, dtype: Dtype | None, backward: bool, fixed: bool, taken: list[int]) -> int:
        stored = self._weights.get(shape)
        if fixed and stored and dtype in (None, self.all[stored[0]].dtype):
            stored.append(stored.pop(0))
            return stored[-1]
        for index in reversed(self._latest[backward, math.prod(shape)][-8:]):
            tensor = self.all[index]
            if index not in taken and dtype in (None, tensor.dtype) and fixed == (tensor.scale == FIXED):
                return index
        return self._new(shape, dtype or "fp32", backward, fixed)

    def _operands(self, operator: Operator) -> list[_Operand]:
        inputs, name = operator.inputs, operator.name
        found: list[_Operand] = [(shape, None, self._is_weight(shape)) for shape in inputs.listed]
        layer = operator.kind in ("convolution", "normalization") or name == "aten::linear"
        for index, shape in enumerate(inputs.shapes):
            if operator.phase != "backward" and (layer or name == "aten::embedding"):
                fixed = (index > 0) == layer
            else:
                fixed = self._is_weight(shape)
            found += [(shape, inputs.dtype(index), fixed)] if shape else []
        return found

    def _forward_of(self, operator: Operator) -> Description:
        operands, name = self._operands(operator), operator.name
        reads: list[int] = []
        for shape, dtype, fixed in operands:
            reads.append(self._find(shape, dtype, False, fixed, reads))
        if operator.phase == "loss" and not self._output_found:
            self._as_output(reads[0])
        shape, fixed = _result_shape(operator), all(weight for *_, weight in operands)
        told = operator.result.dtype(0) if operator.result else None
        dtype = told or self.all[reads[0]].dtype
        result = reads[0] if name.endswith("_") else self._new(shape, dtype, False, fixed)
        writes, saved = [result], []
        if _SAVES_OUTPUT.match(name):
            if name == "aten::cross_entropy_loss":
                writes = [self._new(operands[0][0], "fp32", False, False)]
            saved = writes[:]
        elif operator.kind in _HAS_WEIGHTS or _SAVES_INPUTS.match(name):
            # A product with a number needs nothing kept.
            saved = [] if name.startswith(("aten::mul", "aten::div")) and len(reads) < 2 else reads[:]
            saved += [result] if operator.kind in ("attention", "recurrent") else []
        if "max_pool" in name or "dropout" in name:
            saved.append(self._new(shape, "int64" if "pool" in name else "bool", False, False, flat=True))
            writes.append(saved[-1])
        scale = (1.0, 2.0) if operator.kind == "attention" else self._growth(reads + writes)
        elements = 2.0 * math.prod(shape) if operator.kind == "embedding" else None
        flops, convolution = _flops(operator, shape), _convolution(operator, shape)
        description = Description(tuple(reads), tuple(writes), flops, elements, scale, convolution)
        self._forward[operator] = (description, saved)
        return description

    def _backward(self, operator: Operator) -> Description:
        partner = operator.partner
        forward, saved = self._forward.get(partner, (Description(), []))
        operands, unread = self._operands(operator), list(saved)
        reads: list[int] = []
        for position, (shape, dtype, fixed) in enumerate(operands):
            kept = next((i for i in unread if self.all[i].elements == math.prod(shape)), None)
            is_gradient = not position and operator.name.endswith("_backward")
            if kept is not None and not is_gradient and len(operands) > 1:
                unread.remove(kept)
                reads.append(kept)
            else:
                reads.append(self._find(shape, dtype, True, fixed, reads))
        dtype, flops, convolution = self.all[reads[0]].dtype, 0.0, None
        if operator.name.endswith("_"):
            writes = [reads[0]]
        elif "backward" in operator.name and forward.reads and "nll_loss" not in operator.name:
            many = operator.kind in ("attention", "convolution")
            sources = [self.all[index] for index in forward.reads[: 3 if many else 1]]
            sources = [source for source in sources if source.role != "input"]
            writes = [self._new(like.shape, like.dtype, True, like.scale == FIXED) for like in sources]
        else:
            shape = _result_shape(operator)
            fixed = self._is_weight(shape) or all(weight for *_, weight in operands)
            writes = [self._new(shape, dtype, True, fixed)]
        if operator.kind == "matmul":
            flops = _flops(operator, _result_shape(operator))
        elif partner and operator.kind == partner.kind and partner not in self._differentiated:
            self._differentiated.add(partner)
            from_data = bool(forward.reads) and self.all[forward.reads[0]].role == "input"
            # One product for the weight's gradient and one for the input's; attention also redoes its scores.
            flops = forward.flops * (2.5 if operator.kind == "attention" else 1 if from_data else 2)
            convolution = forward.convolution
        scale = forward.scale if operator.kind == "attention" else self._growth(reads + writes)
        return Description(tuple(reads + unread), tuple(writes), flops, None, scale, convolution)


def _numbers(operator: Operator, index: int, default: int, count: int) -> list[int]:
    """Reads a list argument of a convolution, from the generations that record values."""
    values = operator.inputs.values[index : index + 1] if operator.name.startswith("aten::conv") else ()
    found = [int(digits) for digits in re.findall(r"\b\d{1,6}\b", "".join(values))] or [default]
    return (found * count)[:count]


def _result_shape(operator: Operator) -> Shape:
    shape = _guess_shape(operator)
    return shape if math.prod(max(1, side) for side in shape) <= MAX_ELEMENTS else ()


def _guess_shape(operator: Operator) -> Shape:
    inputs, name = operator.inputs, operator.name
    first, second = inputs.shape(0), inputs.shape(1)
    if name == "aten::linear" and second:
        return (*first[:-1], second[0])
    if operator.result and operator.result.shapes and operator.kind != "attention":
        return operator.result.shape(0)
    if name in ("aten::addmm", "aten::baddbmm"):
        return (*second[:-1], *inputs.shape(2)[-1:])
    if operator.kind == "matmul":
        return (*first[:-1], *second[-1:])
    if name == "aten::embedding":
        return (*second, *first[-1:])
    if operator.kind == "convolution" and len(first) == len(second) > 2 and operator.phase != "backward":
        strides = _numbers(operator, 3, 1, len(first) - 2)
        return (first[0], second[0], *(-(-d // max(1, s)) for d, s in zip(first[2:], strides, strict=True)))
    if operator.kind == "reduction":
        return first[-1:] if operator.phase == "backward" else ()
    if inputs.listed:
        return (sum(map(math.prod, inputs.listed)),)
    return first if operator.kind == "attention" else max(inputs.shapes, key=math.prod, default=())


def _flops(operator: Operator, result: Shape) -> float:
    inputs, flops = operator.inputs, 0
    first, second = inputs.shape(0), inputs.shape(1)
    if operator.kind == "convolution" and second:
        flops = 2 * math.prod(first if "transpose" in operator.name else result) * math.prod(second[1:])
    elif operator.kind == "matmul":
        left = second if operator.name in ("aten::addmm", "aten::baddbmm") else first
        flops = 2 * math.prod(result) * left[-1] if left else 0
    elif operator.kind == "attention" and len(first) == len(second) > 2:
        flops = 4 * math.prod(first) * second[-2]
    return min(float(flops), _MOST_FLOPS)


def _convolution(operator: Operator, result: Shape) -> Convolution | None:
    source, weight = operator.inputs.shape(0), operator.inputs.shape(1)
    if operator.kind != "convolution" or not len(source) == len(weight) == len(result) > 2:
        return None
    if not all(0 < side < 2**31 for side in source + weight + result):
        return None
    stride = max(_numbers(operator, 3, round(source[-1] / result[-1]), 1)[0], 1)
    groups = 1 if "transpose" in operator.name else max(1, source[1] // weight[1])
    return Convolution(source[1], result[1], weight[2:], stride, groups)
