"""Writes a trace by hand, without torch: tensors, forward primitives, and the backward that follows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from emulator.trace.schema import (
    FIXED,
    FORMAT,
    VERSION,
    Dtype,
    Family,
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

Ids = tuple[int, ...]
PER_SAMPLE: Scale = (1.0, 0.0)
PER_ELEMENT: Scale = (1.0, 1.0)
_BACKWARD_FLOPS = {"attention": 2.5}
"""Relative to forward; twice for the rest. Fused attention computes its scores again."""


@dataclass(frozen=True)
class _Node:
    primitive: Primitive
    inputs: Ids
    parameters: Ids
    saves: Ids
    views: int


class Builder:
    """Tensors are known by their ids. Call `forward` for each operator, then `backward`, then `build`."""

    def __init__(self) -> None:
        self.phase: Phase = "forward"
        self.tensors: list[Tensor] = []
        self.primitives: list[Primitive] = []
        self.modules = {"": Module("")}
        self._parameters: dict[int, Parameter] = {}
        self._buffers: list[Parameter] = []
        self._module_calls = 1
        self._tape: list[_Node] = []
        self._differentiable: set[int] = set()

    @property
    def parameter_count(self) -> int:
        return sum(self.tensors[each].elements for each in self._parameters)

    def tensor(
        self, shape: Ids, scale: Scale = PER_ELEMENT, dtype: Dtype = "fp32", role: Role = "activation"
    ) -> int:
        self.tensors.append(Tensor(shape, dtype, role, scale))
        return len(self.tensors) - 1

    def like(self, tensor: int, **changes: Any) -> int:
        self.tensors.append(replace(self.tensors[tensor], **{"role": "activation", **changes}))
        return len(self.tensors) - 1

    def mark(self, tensor: int, role: Role) -> None:
        self.tensors[tensor] = replace(self.tensors[tensor], role=role)

    def parameter(self, name: str, *shape: int) -> int:
        tensor = self.tensor(shape, FIXED, role="parameter")
        self._parameters[tensor] = Parameter(name, tensor)
        return tensor

    def buffer(self, name: str, *shape: int, dtype: Dtype = "fp32") -> int:
        self._buffers.append(Parameter(name, self.tensor(shape, FIXED, dtype, "buffer")))
        return self._buffers[-1].tensor

    def module(self, path: str, kind: str = "") -> None:
        """Calls the module at `path`, first adding it and its parents if they are new."""
        if (parent := path.rpartition(".")[0]) not in self.modules:
            self.module(parent, "Sequential")
        self.modules.setdefault(path, Module(path, kind))
        self._module_calls += 1

    def primitive(self, name: str, kind: Kind, layer: str = "", **fields: Any) -> Primitive:
        """Appends one to the current phase. `fields` are those of `Primitive`."""
        fields.setdefault("module_calls", self._module_calls)
        self.primitives.append(Primitive(len(self.primitives), name, kind, self.phase, layer, **fields))
        self._module_calls = 0
        return self.primitives[-1]

    def forward(
        self,
        name: str,
        kind: Kind,
        layer: str,
        inputs: Ids,
        outputs: Ids,
        parameters: Ids = (),
        saves: Ids = (),
        views: int = 0,
        **fields: Any,
    ) -> int:
        """A differentiable operator; returns its first output, the only one that gets a gradient.

        Backward reads `saves`. For a matmul or convolution it reads the input anyway, and `parameters` are
        the weight and then any biases. `views` counts the reshapes and transposes around the operator.
        """
        for _ in range(views):
            self.primitive("aten::view", "view", layer)
        fields.setdefault("scale", self.tensors[inputs[0]].scale)
        made = self.primitive(name, kind, layer, reads=inputs + parameters, writes=outputs, **fields)
        needed = tuple(each for each in inputs if each in self._differentiable)
        if needed or parameters:
            self._tape.append(_Node(made, needed, parameters, saves, views))
            self._differentiable.add(outputs[0])
        return outputs[0]

    def backward(self, loss: int) -> None:
        """As autograd: latest operator first, summing the gradients of whatever was used twice."""
        self.phase = "backward"
        gradients = {loss: self.like(loss)}
        self.primitive("aten::ones_like", "copy", writes=(gradients[loss],), scale=self.tensors[loss].scale)
        uses = Counter(each for node in self._tape for each in node.parameters)
        for node in reversed(self._tape):
            if (incoming := gradients.pop(node.primitive.writes[0], None)) is None:
                continue
            for tensor, gradient in self._differentiate(node, incoming).items():
                if tensor in gradients:
                    reads, gradient = (gradients[tensor], gradient), self.like(tensor)
                    scale = self.tensors[tensor].scale
                    self._behind(node, "aten::add", "elementwise", reads, (gradient,), scale=scale)
                gradients[tensor] = gradient
            uses.subtract(node.parameters)
            for each in reversed(node.parameters):
                if not uses[each]:
                    self._accumulate(each, gradients[each])

    def build(self, name: str, family: Family, batch: int, input: str | None = None) -> Trace:
        return Trace(
            format=FORMAT,
            version=VERSION,
            name=name,
            origin="family",
            family=family,
            batch=batch,
            input=input,
            modules=tuple(self.modules.values()),
            parameters=tuple(self._parameters.values()),
            buffers=tuple(self._buffers),
            tensors=tuple(self.tensors),
            primitives=tuple(self.primitives),
        )

    def _differentiate(self, node: _Node, incoming: int) -> dict[int, int]:
        source = node.primitive
        for _ in range(2 * node.views):
            self._behind(node, "aten::view", "view", (), ())
        if source.name in ("aten::add", "aten::add_") and not node.parameters:
            return dict.fromkeys(node.inputs, incoming)
        made = {each: self.like(each) for each in node.inputs + node.parameters}
        data, own = (tuple(made[each] for each in group) for group in (node.inputs, node.parameters))
        name = f"{source.name.rstrip('_')}_backward"
        if source.kind in ("matmul", "convolution") and own:
            work = {"flops": source.flops, "convolution": source.convolution}
            if data:
                self._behind(node, f"{name}_data", source.kind, (incoming, node.parameters[0]), data, **work)
            self._behind(node, f"{name}_weight", source.kind, (source.reads[0], incoming), own[:1], **work)
            if own[1:]:
                self._behind(node, "aten::sum", "reduction", (incoming,), own[1:])
        else:
            reads = (incoming, *node.saves, *(() if source.kind == "embedding" else node.parameters))
            flops = source.flops * _BACKWARD_FLOPS.get(source.kind, 2)
            self._behind(node, name, source.kind, reads, data + own, flops=flops, launches=source.launches)
        return made

    def _behind(self, node: _Node, name: str, kind: Kind, reads: Ids, writes: Ids, **fields: Any) -> None:
        source = node.primitive
        fields.setdefault("scale", source.scale)
        self.primitive(name, kind, source.layer, reads=reads, writes=writes, partner=source.id, **fields)

    def _accumulate(self, parameter: int, gradient: int) -> None:
        self.mark(gradient, "gradient")
        entry = self._parameters[parameter] = replace(self._parameters[parameter], gradient=gradient)
        layer, touched = entry.name.rpartition(".")[0], (gradient,)
        self.primitive("AccumulateGrad", "accumulate", layer, reads=touched, writes=touched, scale=FIXED)
