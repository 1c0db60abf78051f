"""Muon orthogonalises the update of each matrix in the blocks, and leaves the other weights to AdamW."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from emulator.costs import single
from emulator.costs.roofline import running_seconds
from emulator.costs.workload import Workload
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import inside

_ITERATIONS = 5
"""Of Newton and Schulz's method, as in torch.optim.Muon. Each has three matmuls in bf16."""
_OTHER_PASSES = 3
"""The update is cast to bf16, and divided by its norm."""


class Muon(NamedTuple):
    seconds: float
    launches: int
    adam_share: float
    """Of the trained weights."""


@lru_cache(maxsize=64)
def muon_of(workload: Workload, expert: bool) -> Muon:
    """For the experts that are spread over ranks, or for all other weights."""
    trace, blocks = workload.trace, repeated_blocks(workload.trace)
    calls, copies, matrices, total = [], [], 0, 0
    for weight in trace.parameters:
        if weight.gradient is None or weight.expert != expert:
            continue
        shape, times = trace.tensors[weight.tensor].shape, trace.copies_of(weight.name)
        total += times * math.prod(shape)
        if len(shape) > 1 and (not blocks or inside(weight.name, blocks)):
            matrices += times * math.prod(shape)
            stack = shape[0] if len(shape) == 3 and ".experts." in weight.name else 1
            rows = shape[1] if stack > 1 else shape[0]
            short, long = sorted((rows, math.prod(shape) // (stack * rows)))
            sides = (short, short, long), (short, short, short), (short, long, short)
            # addmm first copies the matrix that it adds into its result.
            repeated = [single.matmul(*side, "bf16") for side in sides]
            repeated += [single.elementwise(short * side, "bf16") for side in (short, long)]
            calls += [*repeated, single.elementwise(short * long, "bf16")]
            copies += [times * stack * _ITERATIONS] * len(repeated) + [times * stack * _OTHER_PASSES]
    if not calls:
        return Muon(0.0, 0, 1.0)
    kernels, repeats = single.kernels_of(calls), np.array(copies, dtype=float)
    seconds, _ = running_seconds(
        kernels, repeats, workload.gpu, None, workload.software, workload.device_constants
    )
    return Muon(float(seconds @ copies), sum(copies), 1 - matrices / total)
