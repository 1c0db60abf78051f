"""Parameters for a trace that does not show its own."""

from __future__ import annotations

from functools import lru_cache

from msgspec.structs import replace

from emulator.trace.schema import Dtype, Parameter, Primitive, Tensor, Trace

_ASSUMED_TENSORS = 100


@lru_cache(maxsize=16)
def with_even_parameters(trace: Trace, count: int) -> Trace:
    """For a trace that lacks its parameters: `count` of them, whose gradients arrive evenly over backward."""
    backward = [row for row, each in enumerate(trace.primitives) if each.phase == "backward"]
    rows = set(backward[:: -max(1, len(backward) // _ASSUMED_TENSORS)])
    tensors, primitives, parameters = list(trace.tensors), [], []
    next_id = max(each.id for each in trace.primitives) + 1
    dtype: Dtype = trace.precision if trace.precision in ("fp16", "bf16", "fp64") else "fp32"
    for row, each in enumerate(trace.primitives):
        primitives.append(each)
        if row in rows:
            shape, gradient = (-(-count // len(rows)),), (len(tensors) + 1,)
            parameters.append(Parameter(f"parameter{row}", len(tensors), *gradient))
            tensors += [Tensor(shape, dtype, "parameter"), Tensor(shape, dtype, "gradient")]
            primitives.append(
                Primitive(
                    next_id + row,
                    "AccumulateGrad",
                    "accumulate",
                    "backward",
                    writes=gradient,
                    host_seconds=(0.0,),
                )
            )
    return replace(
        trace, tensors=tuple(tensors), primitives=tuple(primitives), parameters=tuple(parameters[::-1])
    )
