"""The host's time: to launch each primitive, and to step an optimizer.

Both are sums of counts times constants, in units of `launch_seconds`, so a fit needs only the counts.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import Flags
from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.software import Software
from emulator.costs.table import ARITHMETIC, TRANSPOSE, Floats, table_of
from emulator.trace.schema import Optimizer, Primitive, Trace

CAST = "aten::_to_copy"
REGION = "compiled region"
"""The name of the primitive that enters compiled code."""
_BY_KIND = {
    **{name: f"{name}_launches" for name in ("convolution", "matmul", "attention", "normalization")},
    **{"view": "view_launches", "sync": "view_launches", "accumulate": "accumulate_launches"},
    "recurrent": "recurrent_launches",
}
_CUSTOM_OPERATORS = (2, 4)
"""From this release on, libraries register their kernels with torch.library, whose dispatch is in Python."""
_PER_TENSOR = {
    "sgd": "sgd_launches",
    "adam": "adam_launches",
    "fused-adam": "fused_adam_launches",
    "lamb": "fused_adam_launches",
    "adam-8bit": "adam_8bit_launches",
}


def _operator_constant(primitive: Primitive) -> str:
    if primitive.name == CAST:
        return "cast_launches"
    if primitive.name.startswith(("bitsandbytes::", "fused::")):
        return "python_operator_launches"
    if primitive.name == REGION:
        return "region_launches"
    return _BY_KIND.get(primitive.kind, "operator_launches")


def _starts_of(rows: Flags) -> Floats:
    """1 at the first of each run of them."""
    return np.maximum(np.diff(rows * 1.0, prepend=0.0), 0.0)


def _further_kernels(launches: Floats) -> Floats:
    """An operator starts to run with its first kernel, so launching the others only delays the next operator."""
    further = np.maximum(launches - 1, 0)
    return np.bincount(
        np.minimum(np.arange(len(further)) + 1, len(further) - 1), further, len(further)
    ).astype(float)


@lru_cache(maxsize=512)
def launch_counts(trace: Trace) -> dict[str, Floats]:
    """For each constant, how many times each primitive pays it."""
    table, primitives = table_of(trace), trace.primitives
    constant = np.array([_operator_constant(primitive) for primitive in primitives], dtype=str)
    # cuDNN makes its transposes inside the convolution's call.
    called = np.array([primitive.name != TRANSPOSE for primitive in primitives], dtype=bool)
    counts = {str(name): ((constant == name) & called) * 1.0 for name in sorted(set(constant.tolist()))}
    partner = np.array([-1 if primitive.partner is None else primitive.partner for primitive in primitives])
    starts_node = (partner >= 0) & (partner != np.roll(partner, 1)) & (constant != "accumulate_launches")
    differentiated = np.isin([primitive.id for primitive in primitives], partner)
    eager = "region_launches" not in counts
    autocast = eager and trace.precision in ("amp", "bf16-mixed")
    on_its_lists = np.array([primitive.kind in ARITHMETIC for primitive in primitives], dtype=bool)
    forward = np.array([primitive.phase in ("forward", "loss") for primitive in primitives], dtype=bool)
    divided = eager and any(row.collective and row.collective.axis == "tensor" for row in primitives)
    weighted = np.array([row.kind in ("matmul", "normalization") for row in primitives], dtype=bool)
    return counts | {
        "dtensor_launches": (weighted & (forward | starts_node) & divided).astype(float),
        "kernel_launches": _further_kernels(table.launches),
        "module_call_launches": table.module_calls,
        "generated_launches": table.launches * called * (not eager),
        "autocast_launches": (on_its_lists & ~table.backward & autocast).astype(float),
        "graph_node_launches": (differentiated & eager).astype(float),
        "autograd_node_launches": (starts_node & eager).astype(float),
        "forward_start_launches": _starts_of(forward),
        "backward_start_launches": _starts_of(table.backward),
    }


def _software_factor(backward: Flags, software: Software, c: Group) -> Floats | float:
    factor = c["old_torch_factor"] if software.is_old else 1.0
    if not software.framework_spec.layers.parallel_functions:
        return factor
    factor *= c["megatron_host_factor"] * (c["core_host_factor"] if software.torch >= (2, 1) else 1.0)
    return factor * np.where(backward, c["megatron_backward_share"], 1.0)


@lru_cache(maxsize=512)
def host_seconds(trace: Trace, software: Software, c: Group) -> tuple[Floats, Floats]:
    """Per primitive: all its host time, and the part of it that holds the GIL."""
    table, counts = table_of(trace), launch_counts(trace)
    prices = dict(c)
    prices["dtensor_launches"] *= software.framework_spec.layers.dtensor
    if software.torch < _CUSTOM_OPERATORS and not software.framework_spec.layers.parallel_functions:
        prices["python_operator_launches"] = min(c["python_operator_launches"], c["python_function_launches"])
    launches = sum((count * prices[name] for name, count in counts.items()), np.zeros(table.rows))
    if software.is_old:
        launches += counts.get("convolution_launches", 0.0) * c["old_convolution_launches"]
    python = table.module_calls * c["module_call_launches"]
    # Autograd's own nodes run without the GIL.
    held = python + np.minimum(launches - python, c["binding_launches"]) * ~table.backward
    share = np.where(np.isnan(table.gil_share), held / np.maximum(launches, 1e-12), table.gil_share)
    total = launches * c["launch_seconds"] * _software_factor(table.backward, software, c)
    total = np.where(np.isnan(table.host_seconds), total, table.host_seconds)
    return total, total * share


def step_counts(
    optimizer: Optimizer, tensors: float, scaler: bool, clips: bool, software: Software
) -> dict[str, float]:
    """How many times an optimizer's step over so many tensors pays each constant, `zero_grad` included."""
    operators = OPTIMIZERS[optimizer].operators
    if software.is_old and optimizer in ("sgd", "adam"):
        own = {"looped_optimizer_launches": operators * tensors}
    elif optimizer in _PER_TENSOR:
        own = {_PER_TENSOR[optimizer]: tensors}
    else:
        own = {"adam_launches": tensors * operators / OPTIMIZERS["adam"].operators}
    return own | {
        "optimizer_step_launches": 1.0,
        "scaler_step_launches": scaler,
        "scaler_launches": scaler * tensors,
        "clip_launches": clips * tensors,
    }


def step_seconds(counts: dict[str, float], c: Group) -> float:
    return sum(count * c[name] for name, count in counts.items()) * c["launch_seconds"]
