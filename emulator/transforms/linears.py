"""Finds a trace's linear layers, with the primitives that run each of them forward and backward."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import lru_cache

from msgspec import Struct

from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import inside
from emulator.trace.schema import Parameter, Primitive, Trace
from emulator.transforms.casts import is_cast


class LinearCall(Struct, eq=False):
    """One call. Tensors are those that the matmuls see, which under autocast are cast copies."""

    name: str
    parameter: Parameter
    forward: Primitive
    weight: int
    input: int
    source: int
    """The input as the layer was given it."""
    tokens: int
    in_features: int
    out_features: int
    experts: int
    """How many matrices its parameter stacks, or 1."""
    weight_cast: Primitive | None
    input_gradient: Primitive | None = None
    input_gradient_cast: Primitive | None = None
    """Takes that gradient back to the type of `source`."""
    weight_gradient: Primitive | None = None
    first_backward: Primitive | None = None
    incoming: int = -1
    """The gradient of the result, if there is a backward."""

    @property
    def routes(self) -> bool:
        """A router chooses among experts. It is not quantised."""
        return self.name.endswith((".mlp.gate", "moe.gate", ".mixer.gate", ".router", ".router.gate"))


def inner_linears(trace: Trace) -> list[LinearCall]:
    """In forward order, without the head: the last one, unless that lies in a repeated block."""
    found = all_linears(trace)
    if found and not inside(found[-1].name, repeated_blocks(trace)):
        found = [linear for linear in found if linear.parameter is not found[-1].parameter]
    return found


@lru_cache(maxsize=128)
def all_linears(trace: Trace) -> list[LinearCall]:
    tensors = trace.tensors
    weights = {own.tensor: own for own in trace.parameters if len(tensors[own.tensor].shape) in (2, 3)}
    made_by: dict[int, Primitive] = {}
    cast_by: dict[int, Primitive] = {}
    behind: dict[int | None, list[Primitive]] = defaultdict(list)
    calls: list[Primitive] = []
    for primitive in trace.primitives:
        if primitive.kind == "matmul" and primitive.writes and len(primitive.reads) > 1:
            (behind[primitive.partner] if primitive.phase == "backward" else calls).append(primitive)
        elif is_cast(primitive, tensors):
            made_by[primitive.writes[0]] = cast_by[primitive.reads[0]] = primitive
    found = []
    for call in calls:
        given, weight = call.reads[:2]
        cast = made_by.get(weight)
        if (parameter := weights.get(cast.reads[0] if cast else weight)) is None or not call.flops:
            continue
        own = given in made_by and made_by[given].layer == call.layer
        sides = tensors[parameter.tensor].shape[-2:]
        tokens = max(1, round(call.flops / (2 * sides[0] * sides[1])))
        # nn.Linear stores (out, in), and GPT-2's Conv1D stores (in, out).
        width = tensors[call.writes[0]].elements / tokens
        out_features, in_features = sorted(sides, key=lambda side: abs(side - width))
        name, source = parameter.name.removesuffix(".weight"), made_by[given].reads[0] if own else given
        shape = tokens, in_features, out_features, math.prod(tensors[parameter.tensor].shape[:-2])
        linear = LinearCall(name, parameter, call, weight, given, source, *shape, cast)
        _find_backward(linear, behind[call.id], cast_by)
        found.append(linear)
    return found


def _find_backward(linear: LinearCall, products: list[Primitive], cast_by: dict[int, Primitive]) -> None:
    for product in products:
        if linear.weight in product.reads:
            linear.input_gradient = product
            linear.incoming = next(tensor for tensor in product.reads if tensor != linear.weight)
            if linear.source != linear.input:
                linear.input_gradient_cast = cast_by.get(product.writes[0])
        else:
            linear.weight_gradient = product
    if products:
        linear.first_backward = products[0]
        if linear.input_gradient is None:
            linear.incoming = next(tensor for tensor in products[0].reads if tensor != linear.input)
