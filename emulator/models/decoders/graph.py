"""A small autograd without arithmetic: operators write their forward primitives, and later their backward ones."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from emulator.trace.paths import lineage
from emulator.trace.schema import (
    FIXED,
    Dtype,
    Kind,
    Module,
    Parameter,
    Phase,
    Primitive,
    Role,
    Scale,
    Tensor,
)

Dims = tuple[int, ...]
PER_TOKEN: Scale = (1.0, 1.0)
PER_SCORE: Scale = (1.0, 2.0)
PER_POSITION: Scale = (0.0, 1.0)
_WHOLE_TENSORS = ("matmul", "attention", "view")


@dataclass(frozen=True, eq=False)
class Value:
    """What PyTorch calls a tensor: a view of one of the trace's. Activations are (1, tokens, width)."""

    tensor: int
    shape: Dims
    dtype: Dtype
    scale: Scale
    chunks: int = 1
    """It is worked through in so many pieces, of which memory holds one."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def viewed(self, shape: Dims) -> Value:
        return Value(self.tensor, shape, self.dtype, self.scale, self.chunks)


Derivative = Callable[..., Sequence[Value | None]]
"""Takes the gradient of each output, writes the backward primitives, and returns that of each input."""


@dataclass(frozen=True)
class _Node:
    primitive: Primitive
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    derivative: Derivative
    python: bool


class Graph:
    """Modules and parameters are known by their parts (`q`, `head`), which `paths` names and orders."""

    def __init__(self, paths: Mapping[str, str], dtype: Dtype) -> None:
        self.paths, self.dtype = paths, dtype
        self.phase: Phase = "forward"
        self.tensors: list[Tensor] = []
        self.primitives: list[Primitive] = []
        self.buffers: list[Parameter] = []
        self.gradients: dict[Value, Value] = {}
        self.python_calls = 1
        """Modules and autograd Functions entered since the last primitive."""
        self.partner: int | None = None
        self._layer = ""
        self._types = {"": "DecoderForCausalLM"}
        """Autocast's rewrite knows by the root's type that the loss upcasts the logits."""
        self._parameters: dict[Value, tuple[str, Parameter]] = {}
        self._tracked: set[Value] = set()
        self._tape: list[_Node] = []

    def new(
        self, shape: Dims, dtype: Dtype | None = None, scale: Scale = PER_TOKEN, chunks: int = 1
    ) -> Value:
        held = shape if chunks == 1 else (shape[0], -(-shape[1] // chunks), *shape[2:])
        self.tensors.append(Tensor(held, dtype or self.dtype, "activation", scale))
        return Value(len(self.tensors) - 1, shape, dtype or self.dtype, scale, chunks)

    def like(self, value: Value, shape: Dims | None = None, dtype: Dtype | None = None) -> Value:
        return self.new(shape or value.shape, dtype or value.dtype, value.scale, value.chunks)

    def mark(self, value: Value, role: Role) -> Value:
        self.tensors[value.tensor] = replace(self.tensors[value.tensor], role=role)
        return value

    def track(self, value: Value) -> Value:
        """As `requires_grad_()`."""
        self._tracked.add(value)
        return value

    def tracks(self, value: Value) -> bool:
        return value in self._tracked

    def parameter(self, part: str, shape: Dims, leaf: str = ".weight", expert: bool = False) -> Value:
        value = self.track(self.mark(self.new(shape, scale=FIXED), "parameter"))
        self._parameters[value] = part, Parameter(self.paths[part] + leaf, value.tensor, expert=expert)
        return value

    def buffer(self, name: str, shape: Dims) -> Value:
        value = self.mark(self.new(shape, "fp32", FIXED), "buffer")
        self.buffers.append(Parameter(name, value.tensor))
        return value

    @contextmanager
    def module(self, part: str, kind: str = "", calls: int = 1) -> Iterator[None]:
        """Does nothing if the framework has no module for this part."""
        outer = self._layer
        if part in self.paths:
            self._layer = self.paths[part]
            self._types[self._layer] = kind
            self.python_calls += calls
        yield
        self._layer = outer

    def run(
        self, name: str, kind: Kind, reads: Sequence[Value], writes: Sequence[Value] = (), **fields: Any
    ) -> None:
        """Appends a primitive. `fields` are those of `Primitive`."""
        touched = (*reads, *writes)
        if kind not in _WHOLE_TENSORS and any(v.elements != self.tensors[v.tensor].elements for v in touched):
            fields.setdefault("elements", float(sum(each.elements for each in touched)))
        fields.setdefault("scale", max(each.scale for each in touched))
        fields["launches"] = fields.get("launches", 1) * max(each.chunks for each in touched)
        self.primitives.append(
            Primitive(
                len(self.primitives),
                name,
                kind,
                self.phase,
                self._layer,
                tuple(dict.fromkeys(each.tensor for each in reads)),
                tuple(each.tensor for each in writes),
                self.partner,
                module_calls=self.python_calls,
                **fields,
            )
        )
        self.python_calls = 0

    def views(self, value: Value, *names: str) -> None:
        for name in names:
            self.run(f"aten::{name}", "view", (value,))

    def record(
        self, inputs: Sequence[Value], outputs: Sequence[Value], derivative: Derivative, python: bool = False
    ) -> Value:
        """Makes the last primitive differentiable, and returns its first output.

        With `python`, it is an autograd Function, which costs the host about a module's call each way.
        """
        last = self.primitives[-1] = replace(
            self.primitives[-1], module_calls=self.primitives[-1].module_calls + python
        )
        if any(map(self.tracks, inputs)):
            self._tape.append(_Node(last, inputs, outputs, derivative, python))
            self._tracked.update(outputs)
        return outputs[0]

    def backward(self, root: Value, received: bool) -> None:
        """Latest operator first, as autograd. The gradient of `root` is 1, unless it is `received` from elsewhere."""
        self.phase, self.gradients[root] = "backward", self.like(root)
        name, launches = ("aten::empty", 0) if received else ("aten::ones_like", 1)
        self.run(name, "copy", (), (self.gradients[root],), launches=launches)
        uses = Counter(each for node in self._tape for each in node.inputs)
        for node in reversed(self._tape):
            self._layer, self.partner = node.primitive.layer, node.primitive.id
            self.python_calls += node.python
            made = node.derivative(*(self.gradients[each] for each in node.outputs))
            for value, gradient in zip(node.inputs, made, strict=True):
                if gradient and self.tracks(value):
                    self._arrive(value, gradient)
            uses.subtract(node.inputs)
            for value in reversed(node.inputs):
                if value in self._parameters and not uses[value]:
                    self._accumulate(value)

    def _arrive(self, value: Value, gradient: Value) -> None:
        """As validate_outputs, which undoes broadcasts and promotions, and then InputBuffer::add."""
        if (gradient.elements, gradient.scale) != (value.elements, value.scale):
            whole, gradient = gradient, self.like(value, dtype=gradient.dtype)
            self.run("aten::sum", "reduction", (whole,), (gradient,))
        if gradient.dtype != value.dtype:
            promoted, gradient = gradient, self.like(value)
            self.run("aten::_to_copy", "copy", (promoted,), (gradient,))
        if earlier := self.gradients.get(value):
            later, gradient = gradient, self.like(value)
            self.run("aten::add", "elementwise", (earlier, later), (gradient,))
        self.gradients[value] = gradient

    def _accumulate(self, parameter: Value) -> None:
        gradient, (part, entry) = (
            self.mark(self.gradients[parameter], "gradient"),
            self._parameters[parameter],
        )
        self._parameters[parameter] = part, replace(entry, gradient=gradient.tensor)
        self._layer, self.partner = entry.name.rpartition(".")[0], None
        self.run("AccumulateGrad", "accumulate", (gradient,), (gradient,))

    def parameters(self) -> list[Parameter]:
        """In registration order."""
        order = list(self.paths)
        return [
            entry for _, entry in sorted(self._parameters.values(), key=lambda each: order.index(each[0]))
        ]

    def modules(self) -> list[Module]:
        """In registration order."""
        used = (path for path in self.paths.values() if path in self._types)
        paths = dict.fromkeys(outer for path in used for outer in reversed(list(lineage(path))))
        return [Module(path, self._types.get(path, "ModuleList")) for path in paths]
