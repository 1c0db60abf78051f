"""Memory formats: which one each tensor has, and the reorders paid where an engine wants another."""

from __future__ import annotations

from functools import lru_cache

from msgspec.structs import replace

from emulator.costs.rates import tensor_core_flops
from emulator.costs.table import TRANSPOSE, kernel_of
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import DTYPE_BYTES, FIXED, WEIGHT_ROLES, Layout, Primitive, Tensor, Trace
from emulator.transforms.editor import Editor

_UNBLOCKED_CHANNELS = 4
"""oneDNN has kernels that read an image of up to this many channels as it is."""


@lru_cache(maxsize=256)
def with_layout(trace: Trace, layout: Layout) -> Trace:
    """As `model.to(memory_format=...)`: every operator passes the format of its input on."""
    if layout == trace.layout:
        return trace
    tensors = (replace(own, layout=layout) if len(own.shape) == 4 else own for own in trace.tensors)
    return replace(trace, layout=layout, tensors=tuple(tensors))


def with_reorders(trace: Trace, gpu: Gpu) -> Trace:
    """Inserts the reorders that `gpu` needs around convolutions."""
    tf32 = trace.precision != "fp32"
    widths = tuple(width for width in (1, 2, 4) if tensor_core_flops(gpu, width, tf32))
    return _with_reorders(trace, gpu.is_cpu, widths)


@lru_cache(maxsize=1024)
def _with_reorders(trace: Trace, is_cpu: bool, tensor_core_widths: tuple[int, ...]) -> Trace:
    """A result's reorder is listed before its operator too: a measured time includes all that is listed before."""
    if not (convolutions := {row.id for row in trace.primitives if row.convolution}):
        return trace
    editor = Editor(trace)
    for row in trace.primitives:
        operands, in_call = row.reads + row.writes, {"time_scale": row.time_scale, "waits": row.waits}
        if is_cpu:
            of_bias = row.kind == "reduction" and row.partner in convolutions
            unblocked = [i for i in operands if _is_blocked(row, trace.tensors[i])]
            for operand in row.writes if of_bias else unblocked:
                blocked = editor.tensor(trace.tensors[operand], layout="blocked")
                editor.add(row, "dnnl::reorder", "reorder", (operand,), (blocked,), **in_call)
        elif row.convolution and row.reads and kernel_of(row) != "depthwise":
            # Tensor cores read channels-last, so cuDNN transposes every contiguous operand and result. In TF32 the
            # roofline gives that no time where the fp32 kernel, which needs none, is faster.
            first = trace.tensors[row.reads[0]]
            if first.layout == "contiguous" and DTYPE_BYTES[first.dtype] in tensor_core_widths:
                editor.add(row, TRANSPOSE, "reorder", operands, operands, **in_call)
        editor.primitives.append(row)
    return editor.finish() if len(editor.primitives) > len(trace.primitives) else trace


def _is_blocked(primitive: Primitive, tensor: Tensor) -> bool:
    """oneDNN wants channels in blocks, and PyTorch hands it plain tensors and takes plain ones back.

    So every call reorders its weight, and its activations unless they are channels-last (mkldnn_convolution).
    """
    if primitive.convolution is None or len(tensor.shape) < 3:
        return False
    if tensor.role in WEIGHT_ROLES or tensor.scale == FIXED:
        return True
    image = tensor.shape[1] == primitive.convolution.in_channels <= _UNBLOCKED_CHANNELS
    return tensor.layout == "contiguous" and not image
