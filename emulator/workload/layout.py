"""Memory formats: which one each tensor has, and the reorders paid where an engine wants another."""

from __future__ import annotations

from functools import lru_cache
from itertools import count

from msgspec.structs import replace

from emulator.hardware.gpus import Gpu
from emulator.workload.roofline import tensor_core_flops
from emulator.workload.table import kernel_of
from emulator.workload.trace import DTYPE_BYTES, Layout, Primitive, Trace


@lru_cache(maxsize=256)
def with_layout(trace: Trace, layout: Layout) -> Trace:
    """As `model.to(memory_format=...)`: every operator passes the format of its input on."""
    if layout == trace.layout:
        return trace
    tensors = tuple(replace(each, layout=layout) if len(each.shape) == 4 else each for each in trace.tensors)
    return replace(trace, layout=layout, tensors=tensors)


def with_reorders(trace: Trace, gpu: Gpu) -> Trace:
    """Inserts the reorders that `gpu` needs around convolutions."""
    tf32 = trace.precision == "tf32"
    return _with_reorders(trace, tuple(width for width in (2, 4) if tensor_core_flops(gpu, width, tf32)))


@lru_cache(maxsize=512)
def _with_reorders(trace: Trace, tensor_core_widths: tuple[int, ...]) -> Trace:
    """Tensor cores read channels-last, so cuDNN transposes every contiguous operand and result."""
    ids = count(max(each.id for each in trace.primitives) + 1)
    primitives = []
    for each in trace.primitives:
        if each.convolution and each.reads and kernel_of(each) != "depthwise":
            first = trace.tensors[each.reads[0]]
            if first.layout == "contiguous" and DTYPE_BYTES[first.dtype] in tensor_core_widths:
                operands = each.reads + each.writes
                primitives.append(
                    Primitive(
                        next(ids),
                        "cudnn::nchwToNhwc",
                        "reorder",
                        each.phase,
                        each.layer,
                        reads=operands,
                        writes=operands,
                        partner=each.partner,
                        time_scale=each.time_scale,
                        stream=each.stream,
                        waits=each.waits,
                    )
                )
        primitives.append(each)
    return trace if len(primitives) == len(trace.primitives) else replace(trace, primitives=tuple(primitives))
