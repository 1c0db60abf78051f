"""Memory formats: which one each tensor has, and the reorders paid where an engine wants another."""

from __future__ import annotations

from functools import lru_cache
from itertools import count

from msgspec.structs import replace

from emulator.costs.rates import tensor_core_flops
from emulator.costs.table import TRANSPOSE, kernel_of
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import DTYPE_BYTES, FIXED, WEIGHT_ROLES, Layout, Primitive, Tensor, Trace

_UNBLOCKED_CHANNELS = 4
"""oneDNN has kernels that read an image of up to this many channels as it is."""


@lru_cache(maxsize=256)
def with_layout(trace: Trace, layout: Layout) -> Trace:
    """As `model.to(memory_format=...)`: every operator passes the format of its input on."""
    if layout == trace.layout:
        return trace
    tensors = tuple(
        replace(tensor, layout=layout) if len(tensor.shape) == 4 else tensor for tensor in trace.tensors
    )
    return replace(trace, layout=layout, tensors=tensors)


def with_reorders(trace: Trace, gpu: Gpu) -> Trace:
    """Inserts the reorders that `gpu` needs around convolutions."""
    if gpu.is_cpu:
        return _with_blocked_reorders(trace)
    tf32 = trace.precision != "fp32"
    return _with_reorders(trace, tuple(width for width in (1, 2, 4) if tensor_core_flops(gpu, width, tf32)))


@lru_cache(maxsize=512)
def _with_reorders(trace: Trace, tensor_core_widths: tuple[int, ...]) -> Trace:
    """Tensor cores read channels-last, so cuDNN transposes every contiguous operand and result.

    In TF32 the roofline gives the reorder no time where the fp32 kernel, which needs none, is faster.
    """
    ids = count(max(primitive.id for primitive in trace.primitives) + 1)
    primitives = []
    for primitive in trace.primitives:
        if primitive.convolution and primitive.reads and kernel_of(primitive) != "depthwise":
            first = trace.tensors[primitive.reads[0]]
            if first.layout == "contiguous" and DTYPE_BYTES[first.dtype] in tensor_core_widths:
                operands = primitive.reads + primitive.writes
                primitives.append(_reorder(next(ids), TRANSPOSE, primitive, operands, operands))
        primitives.append(primitive)
    return trace if len(primitives) == len(trace.primitives) else replace(trace, primitives=tuple(primitives))


@lru_cache(maxsize=512)
def _with_blocked_reorders(trace: Trace) -> Trace:
    """oneDNN wants channels in blocks, and PyTorch hands it plain tensors and takes plain ones back.

    So every call reorders its weight, and its activations unless they are channels-last (mkldnn_convolution).
    A result's reorder is listed before its operator too: a measured time includes all that is listed before.
    """
    ids = count(max(primitive.id for primitive in trace.primitives) + 1)
    convolutions = {primitive.id for primitive in trace.primitives if primitive.convolution}
    tensors, primitives = list(trace.tensors), []
    for primitive in trace.primitives:
        operands = [i for i in primitive.reads + primitive.writes if _is_blocked(primitive, trace.tensors[i])]
        if primitive.kind == "reduction" and primitive.partner in convolutions:  # the gradient of a bias
            operands = list(primitive.writes)
        for operand in operands:
            tensors.append(replace(tensors[operand], role="activation", layout="blocked"))
            primitives.append(
                _reorder(next(ids), "dnnl::reorder", primitive, (operand,), (len(tensors) - 1,))
            )
        primitives.append(primitive)
    if len(primitives) == len(trace.primitives):
        return trace
    return replace(trace, tensors=tuple(tensors), primitives=tuple(primitives))


def _reorder(
    number: int, name: str, user: Primitive, reads: tuple[int, ...], writes: tuple[int, ...]
) -> Primitive:
    """Part of the call of `user`."""
    return Primitive(
        number,
        name,
        "reorder",
        user.phase,
        user.layer,
        reads=reads,
        writes=writes,
        partner=user.partner,
        time_scale=user.time_scale,
        stream=user.stream,
        waits=user.waits,
    )


def _is_blocked(primitive: Primitive, tensor: Tensor) -> bool:
    if primitive.convolution is None or len(tensor.shape) < 3:
        return False
    if tensor.role in WEIGHT_ROLES or tensor.scale == FIXED:
        return True
    image = tensor.shape[1] == primitive.convolution.in_channels <= _UNBLOCKED_CHANNELS
    return tensor.layout == "contiguous" and not image
