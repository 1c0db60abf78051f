"""Rewrites a trace for another precision, as casting the model or torch.autocast would."""

from __future__ import annotations

from collections.abc import Container
from functools import lru_cache

from msgspec.structs import replace

from emulator.trace.schema import FLOATS, Dtype, Precision, Trace
from emulator.transforms.autocast import with_autocast
from emulator.transforms.casts import HALVES, NARROW, settled

AUTOCAST: dict[str | None, Dtype] = {"amp": "fp16", "bf16-mixed": "bf16", "fp8": "bf16", "nvfp4": "bf16"}
"""The precisions that keep fp32 weights, and the type that each computes in."""
STORED: dict[str | None, Dtype] = {"fp16": "fp16", "bf16": "bf16", "fp64": "fp64"}
"""The precisions that cast the whole model."""


@lru_cache(maxsize=256)
def with_precision(trace: Trace, precision: Precision) -> Trace:
    """In its own precision, a trace keeps every type that it has, mixed ones included."""
    recorded = trace.precision or "fp32"
    if precision == "default":
        return replace(with_precision(trace, "fp32"), precision=None)
    if precision == recorded or {precision, recorded} == {"fp32", "tf32"}:
        return replace(trace, precision=precision)
    if precision in NARROW:
        from emulator.transforms.fp8 import with_fp8

        return with_fp8(with_precision(trace, "bf16-mixed"), "eager", precision)
    if {precision, recorded} == {"amp", "bf16-mixed"}:
        return _retyped(trace, HALVES, AUTOCAST[precision], precision)
    if {precision, recorded} == HALVES:  # what the model upcasts stays in fp32
        return _retyped(trace, HALVES, STORED[precision], precision)
    cast = settled(_retyped(trace, FLOATS, STORED.get(precision, "fp32"), precision), trace)
    return with_autocast(cast, AUTOCAST[precision]) if precision in AUTOCAST else cast


def under_autocast(trace: Trace, dtype: Dtype | None) -> Trace:
    """With the weights that the trace has. One that was made under autocast at most changes its 16-bit type."""
    if dtype is None or AUTOCAST.get(trace.precision) == dtype:
        return trace
    if trace.precision in AUTOCAST:
        return with_precision(trace, "amp" if dtype == "fp16" else "bf16-mixed")
    return with_autocast(trace, dtype)


def _retyped(trace: Trace, old: Container[str], new: Dtype, precision: Precision) -> Trace:
    tensors = tuple(replace(tensor, dtype=new) if tensor.dtype in old else tensor for tensor in trace.tensors)
    return replace(trace, precision=precision, tensors=tensors)
