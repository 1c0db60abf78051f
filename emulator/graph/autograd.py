"""A small autograd without arithmetic: operators write their forward primitives, and later their backward ones."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from emulator.costs.routines import launches_of
from emulator.trace.paths import lineage
from emulator.trace.schema import (
    FIXED,
    FORMAT,
    VERSION,
    Dtype,
    Kind,
    Module,
    Parameter,
    Phase,
    Primitive,
    Role,
    Scale,
    Tensor,
    Trace,
)

Dims = tuple[int, ...]
PER_SAMPLE: Scale = (1.0, 0.0)
PER_TOKEN: Scale = (1.0, 1.0)
PER_SCORE: Scale = (1.0, 2.0)
PER_POSITION: Scale = (0.0, 1.0)
_WHOLE_TENSORS = ("matmul", "attention", "view")


class Value(Struct, frozen=True, eq=False, gc=False):
    """What PyTorch calls a tensor: a view of one of the trace's."""

    tensor: int
    shape: Dims
    dtype: Dtype
    scale: Scale
    chunks: int = 1
    """It is worked through in so many pieces, of which memory holds one."""
    permuted: bool = False
    """Its dimensions lie in memory in another order. The results of element-wise kernels keep that order."""
    sliced: bool = False
    """It skips or repeats elements of its tensor."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.shape[-1]

    def widened(self, width: int) -> Dims:
        """Its shape with another last dimension."""
        return (*self.shape[:-1], width)

    def viewed(self, shape: Dims, transposed: bool = False) -> Value:
        sliced = self.sliced or math.prod(shape) != self.elements
        permuted = self.permuted != transposed
        return Value(self.tensor, shape, self.dtype, self.scale, self.chunks, permuted, sliced)


Derivative = Callable[..., Sequence[Value | None]]
"""Takes the gradient of each output, writes the backward primitives, and returns that of each input."""


class _Node(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    derivative: Derivative
    python: bool


class Graph:
    """Call operators inside `module`s, then `backward`, then `trace`."""

    container = "Sequential"
    """The type of a module that only holds others."""

    def __init__(self, dtype: Dtype = "fp32", root: str = "") -> None:
        self.dtype = dtype
        self.phase: Phase = "forward"
        self.layer = ""
        self.tensors: list[Tensor] = []
        self.primitives: list[Primitive] = []
        self.ids = count()
        self.partner: int | None = None
        self.python_calls = 1
        """Modules and autograd Functions entered since the last primitive."""
        self.modules = {"": Module("", root)}
        self._places: dict[str, Dims] = {"": ()}
        """By module, what orders it among the others as registration does."""
        self._buffers: list[Parameter] = []
        self._parameters: dict[Value, tuple[str, Parameter]] = {}
        self.gradients: dict[Value, Value] = {}
        self._tracked: set[Value] = set()
        self._tape: list[_Node] = []

    @property
    def parameter_count(self) -> int:
        owners = ((value, lineage(owner)) for value, (owner, _) in self._parameters.items())
        return sum(
            value.elements * math.prod(self.modules[path].repeats for path in paths)
            for value, paths in owners
        )

    def new(
        self,
        shape: Dims,
        dtype: Dtype | None = None,
        scale: Scale = PER_TOKEN,
        chunks: int = 1,
        permuted: bool = False,
    ) -> Value:
        held = shape if chunks == 1 else (shape[0], -(-shape[1] // chunks), *shape[2:])
        self.tensors.append(Tensor(held, dtype or self.dtype, "activation", scale))
        return Value(len(self.tensors) - 1, shape, dtype or self.dtype, scale, chunks, permuted)

    def like(self, value: Value, shape: Dims | None = None, dtype: Dtype | None = None) -> Value:
        """As `empty_like`. With a `shape` the result is contiguous."""
        permuted = value.permuted and not shape
        return self.new(shape or value.shape, dtype or value.dtype, value.scale, value.chunks, permuted)

    def mark(self, value: Value, role: Role) -> Value:
        self.tensors[value.tensor] = replace(self.tensors[value.tensor], role=role)
        return value

    def track(self, value: Value) -> Value:
        """As `requires_grad_()`."""
        self._tracked.add(value)
        return value

    def tracks(self, value: Value) -> bool:
        return value in self._tracked

    def parameter(self, name: str, shape: Dims, **fields: Any) -> Value:
        """Registers one in the current module. `fields` are those of `Parameter`."""
        value = self.track(self.mark(self.new(shape, scale=FIXED), "parameter"))
        self._parameters[value] = self.layer, Parameter(self.path(name), value.tensor, **fields)
        return value

    def buffer(self, name: str, shape: Dims, dtype: Dtype = "fp32") -> Value:
        value = self.mark(self.new(shape, dtype, FIXED), "buffer")
        self._buffers.append(Parameter(self.path(name), value.tensor))
        return value

    def path(self, name: str) -> str:
        return f"{self.layer}.{name}" if self.layer else name

    @contextmanager
    def module(
        self, name: str, kind: str = "", calls: int = 1, place: int = 0, repeats: int = 1
    ) -> Iterator[None]:
        """Calls a child of the current module. Siblings are registered by `place`, and then as they are called."""
        outer, self.layer = self.layer, self.path(name)
        for path in reversed(lineage(self.layer)):
            if path not in self.modules:
                own = path == self.layer
                self.modules[path] = Module(path, kind, repeats) if own else Module(path, self.container)
                self._places[path] = (*self._places[path.rpartition(".")[0]], place, len(self.modules))
        self.python_calls += calls
        yield
        self.layer = outer

    def run(
        self, name: str, kind: Kind, reads: Sequence[Value], writes: Sequence[Value] = (), **fields: Any
    ) -> None:
        """Appends a primitive. `fields` are those of `Primitive`."""
        touched, chunks = (*reads, *writes), 1
        if any(value.sliced or value.chunks > 1 for value in touched):
            chunks = max(value.chunks for value in touched)
            whole = [self.tensors[value.tensor].elements * value.chunks for value in touched]
            parts = [min(value.elements, most) for value, most in zip(touched, whole, strict=True)]
            if kind not in _WHOLE_TENSORS and (parts != whole or chunks > 1):
                fields.setdefault("elements", float(sum(parts)))
        # The kernels of other libraries are written for the layouts that they get.
        if kind in ("elementwise", "copy") and name.startswith("aten::"):
            fields.setdefault("strided", _is_strided(name, touched))
        fields.setdefault("scale", max([value.scale for value in touched], default=FIXED))
        fields["launches"] = fields.get("launches", launches_of(name)) * chunks
        ids = tuple({value.tensor: None for value in reads}), tuple([value.tensor for value in writes])
        self._append(name, kind, ids, **fields)

    def _append(self, name: str, kind: Kind, ids: tuple[Dims, Dims], **fields: Any) -> None:
        fields["module_calls"], self.python_calls = self.python_calls + fields.get("module_calls", 0), 0
        where = self.phase, self.layer
        self.primitives.append(Primitive(next(self.ids), name, kind, *where, *ids, self.partner, **fields))

    def put(self, name: str, kind: Kind, reads: Sequence[Value], result: Value, **fields: Any) -> Value:
        """Runs an operator that has one result, and returns that."""
        self.run(name, kind, reads, (result,), **fields)
        return result

    def views(self, value: Value, *names: str) -> Value:
        for name in names:
            self._append(f"aten::{name}", "view", ((value.tensor,), ()), scale=value.scale)
        return value

    def record(
        self, inputs: Sequence[Value], outputs: Sequence[Value], derivative: Derivative, python: bool = False
    ) -> Value:
        """Makes the last primitive differentiable, and returns its first output.

        With `python`, it is an autograd Function, which costs the host about a module's call each way.
        """
        last = self.primitives[-1]
        if python:
            last = self.primitives[-1] = replace(last, module_calls=last.module_calls + 1)
        if any(map(self.tracks, inputs)):
            self._tape.append(_Node(last, inputs, outputs, derivative, python))
            self._tracked.update(outputs)
        return outputs[0]

    def backward(self, root: Value, gradient: Value | None = None) -> None:
        """Latest operator first, as autograd. The gradient of `root` is 1, unless it is given."""
        self.phase = "backward"
        self.gradients[root] = gradient or self.put("aten::ones_like", "copy", (), self.like(root))
        uses = Counter(value for node in self._tape for value in node.inputs)
        for node in reversed(self._tape):
            self.layer, self.partner = node.primitive.layer, node.primitive.id
            self.python_calls += node.python
            made = node.derivative(*(self.gradients[value] for value in node.outputs))
            for value, own in zip(node.inputs, made, strict=True):
                if own and self.tracks(value):
                    self._arrive(value, own)
            uses.subtract(node.inputs)
            for value in reversed(node.inputs):
                if not uses[value]:
                    self._finish_gradient(value)

    def _arrive(self, value: Value, gradient: Value) -> None:
        """As validate_outputs, which undoes broadcasts and promotions, and then InputBuffer::add."""
        if (gradient.elements, gradient.scale) != (value.elements, value.scale):
            summed = self.like(value, value.shape, gradient.dtype)
            gradient = self.put("aten::sum", "reduction", (gradient,), summed)
        if gradient.dtype != value.dtype:
            gradient = self.put("aten::_to_copy", "copy", (gradient,), self.like(gradient, dtype=value.dtype))
        if earlier := self.gradients.get(value):
            # The cast that autocast makes of a shared weight's gradient is no view, so the sum overwrites it.
            in_place = value in self._parameters and value.dtype == "fp32"
            name, total = ("aten::add_", earlier) if in_place else ("aten::add", self.like(earlier))
            gradient = self.put(name, "elementwise", (earlier, gradient), total)
        self.gradients[value] = gradient

    def _finish_gradient(self, value: Value) -> None:
        if value in self._parameters:
            gradient = self.mark(self.gradients[value], "gradient")
            self.layer, entry = self._parameters[value]
            self._parameters[value] = self.layer, replace(entry, gradient=gradient.tensor)
            self.partner = None
            self.run("AccumulateGrad", "accumulate", (gradient,), (gradient,))

    def trace(self, **fields: Any) -> Trace:
        """`fields` are the rest of those of `Trace`."""
        parameters = sorted(self._parameters.values(), key=lambda owned: self._places[owned[0]])
        return Trace(
            format=FORMAT,
            version=VERSION,
            origin="family",
            modules=tuple(sorted(self.modules.values(), key=lambda module: self._places[module.path])),
            parameters=tuple(entry for _, entry in parameters),
            buffers=tuple(self._buffers),
            tensors=tuple(self.tensors),
            primitives=tuple(self.primitives),
            **fields,
        )


def _is_strided(name: str, touched: Sequence[Value]) -> bool:
    """As `routines.is_strided`. The pieces of a concatenation may differ in size."""
    operands = [value for value in touched if value.shape]
    layouts = {(value.permuted, name == "aten::cat" or (value.elements, value.scale)) for value in operands}
    return len(layouts) > 1 or any(value.sliced for value in operands)
