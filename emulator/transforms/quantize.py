"""Linear layers whose weights are stored packed, as NF4 is, and dequantised for every product."""

from __future__ import annotations

import math

from msgspec.structs import replace

from emulator.trace.schema import FIXED, Dtype, Parameter, Tensor, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.linears import LinearCall
from emulator.transforms.splice import Splicer


def with_packed(
    trace: Trace, linears: list[LinearCall], bytes_per_weight: float, compute: Dtype, torchao: bool
) -> Trace:
    """As bitsandbytes' Linear4bit, which returns the type that it is given, or as torchao's NF4Tensor."""
    editor = Splicer(trace)
    packed: dict[str, Parameter] = {}
    for linear in linears:
        own = linear.parameter
        whole = replace(trace.tensors[own.tensor], dtype=compute)
        size = math.ceil(whole.elements * bytes_per_weight)
        editor.tensors[own.tensor] = Tensor((size,), "int8", "parameter")
        packed[own.name] = replace(own, count=whole.elements)
        editor.drop(linear.weight_cast)
        for product, given in ((linear.forward, linear.input), (linear.input_gradient, linear.incoming)):
            if product is None:
                continue
            editor.before(product)
            weight = (_unpacked if torchao else _dequantized)(editor, own.tensor, whole)
            editor.swap(product, {given: editor.cast(given, compute), linear.weight: weight})
            if editor.tensors[result := product.writes[0]].dtype != compute:
                narrow = editor.like(result, compute)
                editor.swap(product, {result: narrow})
                editor.after(product)
                editor.put(CAST, "elementwise", (narrow,), result)
    return editor.finish(parameters=tuple(packed.get(weight.name, weight) for weight in trace.parameters))


def _dequantized(editor: Splicer, packed: int, whole: Tensor) -> int:
    """dequantize_4bit: two small kernels for the scales, then the weights."""
    weights = editor.tensor(whole)
    return editor.put("bitsandbytes::dequantize_4bit", "elementwise", (packed,), weights, launches=3)


def _unpacked(editor: Splicer, packed: int, whole: Tensor) -> int:
    """NF4Tensor.get_original_weight is plain PyTorch, on each half of the bytes, so compilation fuses it."""
    tensor = editor.tensor(whole, dtype="int64")
    editor.put("torchao::unpack", "elementwise", (packed,), tensor, launches=4, scale=FIXED)
    for name in ("look_up", "scale", "interleave"):
        tensor = editor.put(f"torchao::{name}", "elementwise", (tensor,), editor.tensor(whole), launches=3)
    return tensor
