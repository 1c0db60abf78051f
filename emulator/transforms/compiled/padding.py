"""Inductor pads a large matmul whose rows are no multiple of 16 bytes, such as a head for 50,257 words (pad_mm)."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from emulator.costs.kernels import VECTOR_BYTES
from emulator.trace.schema import DTYPE_BYTES, WEIGHT_ROLES, Primitive, Tensor, Trace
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
        copies = {}
        for tensor, padded in _padded(trace, row) if row.name in _PRODUCTS and row.id not in eager else ():
            row = replace(row, device_seconds=())
            if padded.role in WEIGHT_ROLES or tensor in outside:
                copies[tensor] = editor.tensor(padded)
            else:
                editor.tensors[tensor] = padded
        for given in copies.keys() & row.reads:
            editor.add(row, _COPY, "elementwise", (given,), (copies[given],))
        editor.primitives.append(swapped(row, copies))
        for result in copies.keys() & row.writes:
            editor.add(row, _COPY, "elementwise", (copies[result],), (result,))
    return editor.finish()


def _padded(trace: Trace, product: Primitive) -> Iterator[tuple[int, Tensor]]:
    """A tensor's last dimension counts only if it is one of the product's sides, and not that of a view."""
    operands = {tensor: trace.tensors[tensor] for tensor in product.reads + product.writes}
    if product.flops > _LEAST_FLOPS_PER_ELEMENT * sum(
        own.elements for own in operands.values() if own.scale[0]
    ):
        sides = {round(product.flops / 2 / own.elements) for own in operands.values() if own.elements}
        for tensor, own in operands.items():
            width = own.shape[-1] if len(own.shape) > 1 else 0
            if width in sides and (lacking := -width % (VECTOR_BYTES // DTYPE_BYTES[own.dtype])):
                yield tensor, replace(own, shape=(*own.shape[:-1], width + lacking))
