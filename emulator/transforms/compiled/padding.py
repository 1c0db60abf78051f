"""Inductor pads a large matmul whose rows are no multiple of 16 bytes, such as a head for 50,257 words (pad_mm)."""

from __future__ import annotations

from msgspec.structs import replace

from emulator.costs.kernels import VECTOR_BYTES
from emulator.trace.schema import DTYPE_BYTES, WEIGHT_ROLES, Tensor, Trace
from emulator.transforms.editor import Editor, swapped

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
_COPY = "triton_poi_fused_constant_pad_nd"
_LEAST_FLOPS_PER_ELEMENT = 200
"""is_mm_compute_bound asks for the GPU's FLOPs per byte of bandwidth, which are 200 on an A100. The batch is not
known here, and is taken to be so large that the weights count for nothing."""


def with_aligned_matmuls(trace: Trace, eager: set[int]) -> Trace:
    """Activations get the longer rows. Weights, and what the `eager` primitives touch, are copied to or from them."""
    editor = Editor(trace)
    outside = {tensor for row in trace.primitives if row.id in eager for tensor in row.reads + row.writes}
    for row in trace.primitives:
        operands = {tensor: trace.tensors[tensor] for tensor in row.reads + row.writes}
        batched = sum(operand.elements for operand in operands.values() if operand.scale[0])
        pads = (
            row.name in _PRODUCTS and row.id not in eager and row.flops > _LEAST_FLOPS_PER_ELEMENT * batched
        )
        copies = {}
        for tensor, operand in operands.items() if pads else ():
            if (padded := _padded(operand)) != operand:
                row = replace(row, device_seconds=())
                if operand.role in WEIGHT_ROLES or tensor in outside:
                    copies[tensor] = editor.tensor(padded)
                else:
                    editor.tensors[tensor] = padded
        for given in copies.keys() & row.reads:
            editor.add(row, _COPY, "elementwise", (given,), (copies[given],))
        editor.primitives.append(swapped(row, copies))
        for result in copies.keys() & row.writes:
            editor.add(row, _COPY, "elementwise", (copies[result],), (result,))
    return editor.finish()


def _padded(tensor: Tensor) -> Tensor:
    if len(tensor.shape) < 2:
        return tensor
    *rows, width = tensor.shape
    return replace(tensor, shape=(*rows, width + -width % (VECTOR_BYTES // DTYPE_BYTES[tensor.dtype])))
