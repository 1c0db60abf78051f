"""Linear layers in fp8: torchao's Float8Linear with dynamic scaling, or Transformer Engine's Linear."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.trace.schema import DTYPE_BYTES, Precision, Tensor, Trace
from emulator.transforms.casts import NARROW
from emulator.transforms.editor import need_tensors, prior
from emulator.transforms.linears import LinearCall, inner_linears
from emulator.transforms.splice import Splicer

Scaling = Literal["eager", "compiled", "transformer-engine"]
_ALIGNMENT = 16
"""_scaled_mm takes only widths that are multiples of this."""
_EAGER_CAST_BYTES = 4 + 8 + 8 + 5
"""Moved per element after the first read: written as fp32, scaled, clamped, and converted."""


@lru_cache(maxsize=64)
def with_fp8(trace: Trace, scaling: Scaling, precision: Precision = "fp8") -> Trace:
    """All linears but the head. Eager torchao saves 16-bit inputs and casts them again; the others save fp8."""
    need_tensors(trace)
    plain = (linear for linear in inner_linears(trace) if not linear.routes and ".lora_" not in linear.name)
    linears = [own for own in plain if own.in_features % _ALIGNMENT == own.out_features % _ALIGNMENT == 0]
    if not linears:
        raise InputError(
            f"{precision} applies to linear layers whose widths are multiples of {_ALIGNMENT}, other than the head, "
            f"and {trace.name} has none. Use bf16-mixed."
        )
    editor = Splicer(trace)
    for linear in linears:
        editor.drop(linear.weight_cast)
        if scaling == "eager":
            _cast_for_each_product(editor, linear)
        else:
            _cast_once(editor, linear, scaling)
    for index, tensor in enumerate(editor.tensors):
        if precision != "fp8" and tensor.dtype == "fp8":
            editor.tensors[index] = replace(tensor, shape=(round(tensor.elements * NARROW[precision]),))
    layers = {linear.name for linear in linears if scaling == "transformer-engine"}
    # Under sequence parallelism, Transformer Engine quantises a rank's tokens before it gathers them.
    for row in (row for row in trace.primitives if row.layer in layers):
        if (sent := row.collective) and (sent.op, sent.axis) == ("allgather", "tensor"):
            narrow = replace(sent, bytes=round(sent.bytes * NARROW[precision] / 2))
            editor.instead(row, replace(row, collective=narrow))
    return editor.finish(precision=precision)


def _cast_for_each_product(editor: Splicer, linear: LinearCall) -> None:
    for product in filter(None, (linear.forward, linear.input_gradient, linear.weight_gradient)):
        editor.before(product)
        for tensor in product.reads[:2]:
            source = linear.parameter.tensor if tensor == linear.weight else tensor
            own = editor.tensors[source]
            half, calls = round(prior("fp8_operators") / 2), round(prior("fp8_module_calls"))
            eager = {"scale": own.scale, "launches": half, "module_calls": calls}
            # abs writes a whole tensor, which max then reads.
            amax = editor.tensor(Tensor((), own.dtype))
            editor.put("torchao::amax", "elementwise", (source,), amax, elements=3.0 * own.elements, **eager)
            moved = own.elements * (1 + _EAGER_CAST_BYTES / DTYPE_BYTES[own.dtype])
            copy = editor.like(source, "fp8")
            editor.put("torchao::to_fp8", "elementwise", (source, amax), copy, elements=moved, **eager)
            editor.swap(product, {tensor: copy})


def _cast_once(editor: Splicer, linear: LinearCall, scaling: Scaling) -> None:
    """Backward's products want the transposes, which the same kernel writes."""
    data, weights = linear.input_gradient, linear.weight_gradient
    launches = linear.forward.launches  # GroupedLinear scales each expert's rows apart

    def cast(tensor: int, copies: int) -> list[int]:
        made, reads = [editor.like(tensor, "fp8") for _ in range(copies)], [tensor]
        name, scale = "transformer_engine::cast_transpose", editor.tensors[tensor].scale
        if scaling == "compiled":  # Transformer Engine's delayed scaling uses earlier steps' maxima instead
            name, amax = "torchao::to_fp8", editor.tensor(Tensor(()))
            reads.append(editor.put("torchao::amax", "reduction", (tensor,), amax, scale=scale))
        editor.add(
            editor.beside, name, "elementwise", tuple(reads), tuple(made), scale=scale, launches=launches
        )
        return made

    # Sequence parallelism gathers the input again for the weight's gradient.
    saves_input = weights is not None and linear.input in weights.reads
    editor.before(linear.forward)
    inputs, own = cast(linear.input, 1 + saves_input), [linear.parameter.tensor]
    if scaling == "compiled":  # Transformer Engine casts its weights once a step, and keeps them so
        own = cast(linear.parameter.tensor, 1 + bool(data))
    editor.swap(linear.forward, {linear.input: inputs[0], linear.weight: own[0]})
    if linear.first_backward:
        editor.before(linear.first_backward)
        incoming = cast(linear.incoming, bool(data) + bool(weights))
        if data:
            editor.swap(data, {linear.incoming: incoming[0], linear.weight: own[-1]})
        if weights:
            editor.swap(weights, {linear.incoming: incoming[-1], linear.input: inputs[-1]})
