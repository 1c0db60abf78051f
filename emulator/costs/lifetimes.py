"""Memory in use at each primitive, from when each tensor is first and last touched."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from msgspec import Struct

from emulator.common.units import MIB
from emulator.costs.table import CONVOLUTIONS, KERNEL, ROLE, Floats, Indices, Table
from emulator.costs.workload import Workload

SAVED_INPUT = "saved input"
"""A view that only keeps a tensor alive: ConvolutionBackward0 saves its input even if no kernel reads it."""
_LARGE_BYTES, _UNSPLIT_BYTES = MIB, MIB / 4
"""The allocator cuts large blocks from multiples of 2 MiB, and hands out a rest of under 1 MiB with the block."""


@lru_cache(maxsize=512)
def _lifetimes(table: Table) -> tuple[Indices, Indices]:
    """Gives for each tensor the first row at which it lives, and the first at which it no longer does."""
    born = np.full(len(table.role), table.rows, dtype=np.intp)
    freed = np.zeros(len(table.role), dtype=np.intp)
    np.minimum.at(born, table.touch_tensor, table.touch_row)
    np.maximum.at(freed, table.touch_tensor, table.touch_row + 1)
    born[np.isin(table.role, [ROLE["input"], ROLE["label"]])] = 0
    freed[np.isin(table.role, [ROLE["input"], ROLE["label"], ROLE["output"]])] = table.rows + 1
    return born, np.maximum(born, freed)


class Footprint(Struct):
    """Bytes per row of the step. The columns are activations (the batch and outputs too) and new gradients."""

    during: Floats
    after: Floats
    total: Floats


def _workspaces(workload: Workload, batch: float) -> Floats:
    """cuDNN transposes a contiguous convolution's tensors into a workspace, which PyTorch allocates for the call."""
    table = workload.table
    convolutions, workspaces = table.transposes + 1, np.zeros(table.rows)
    workspaces[convolutions] = workload.sizes(batch)[1][convolutions]
    workspaces[table.kernel == KERNEL["pointwise"]] = 0
    return workspaces


@lru_cache(maxsize=32)
def footprint_of(workload: Workload, batch: float, hands_on: bool) -> Footprint:
    """If `hands_on`, each gradient is freed once it has been added in."""
    table = workload.table
    sizes, (born, freed) = workload.sizes(batch)[2], _lifetimes(table)
    gradient = table.role == ROLE["gradient"]
    if not workload.gpu.is_cpu:  # strategies free gradients by their own size
        sizes = sizes + _UNSPLIT_BYTES * (sizes > _LARGE_BYTES) * ~gradient
    freed = freed if hands_on else np.where(gradient, table.rows + 1, freed)
    weight = gradient | (table.role == ROLE["parameter"]) | (table.role == ROLE["buffer"])
    # A row outside a run of blocks lets go of the tensors of all its copies at once.
    rows = workload.rows
    order, runs, copies = rows.order, np.append(rows.runs, (0, 0)), np.append(rows.copies, (0, 0))
    at_once = np.where(runs[born] == runs[freed - 1], 1, copies[born])
    columns = sizes * ~weight * (born < freed), sizes * gradient * workload.parameter_ratio * (born < freed)
    made, gone = (
        np.array([np.bincount(at, column * times, table.rows + 2) for column in columns], np.float64)
        for at, times in ((born, 1), (np.maximum(freed - 1, 0), at_once))
    )
    after = (made - gone).take(order, axis=1).cumsum(axis=1)
    gone[0, : table.rows] += _workspaces(workload, batch)
    during = after + gone.take(order, axis=1)
    return Footprint(during.T, after.T, during[0] + during[1])


@lru_cache(maxsize=512)
def saved_tensors(table: Table) -> Indices:
    """Gives the activations that forward makes and backward reads. A trace without any says nothing about memory."""
    born, _ = _lifetimes(table)
    read = np.flatnonzero(np.bincount(table.touch_tensor[table.backward[table.touch_row]]))
    saved: Indices = read[(table.role[read] == ROLE["activation"]) & ~table.backward[born[read]]]
    return saved


@lru_cache(maxsize=512)
def distinct_convolutions(table: Table) -> int:
    """Tells how many convolution plans a new input shape makes the engine create."""
    flops, moved, _ = table.sizes(1.0, 1.0)
    kinds, calls = [KERNEL[name] for name in CONVOLUTIONS], np.column_stack([flops, moved, table.backward])
    return len(set(map(tuple, calls[np.isin(table.kernel, kinds)].tolist())))
