"""Memory in use at each primitive, from when each tensor is first and last touched."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from emulator.costs.table import CONVOLUTIONS, KERNEL, ROLE, Floats, Indices, Table
from emulator.costs.workload import Workload
from emulator.trace.schema import WEIGHT_ROLES

SAVED_INPUT = "saved input"
"""A view that only keeps a tensor alive: ConvolutionBackward0 saves its input even if no kernel reads it."""


@lru_cache(maxsize=512)
def _lifetimes(table: Table) -> tuple[Indices, Indices]:
    """Per tensor: the first row at which it lives, and the first at which it no longer does."""
    born = np.full(len(table.role), table.rows, dtype=np.intp)
    freed = np.zeros(len(table.role), dtype=np.intp)
    np.minimum.at(born, table.touch_tensor, table.touch_row)
    np.maximum.at(freed, table.touch_tensor, table.touch_row + 1)
    born[np.isin(table.role, [ROLE["input"], ROLE["label"]])] = 0
    freed[np.isin(table.role, [ROLE["input"], ROLE["label"], ROLE["output"]])] = table.rows
    return born, np.maximum(born, freed)


def _in_use(table: Table, sizes: Floats, born: Indices, freed: Indices) -> Floats:
    change = np.bincount(born, sizes, table.rows + 1) - np.bincount(freed, sizes, table.rows + 1)
    return np.cumsum(change[:-1], dtype=np.float64)


def activation_bytes(workload: Workload, batch: float) -> Floats:
    """Per primitive: activations and their gradients, with the batch and the model's output."""
    table = workload.table
    sizes = table.tensor_bytes(batch / workload.trace.batch, workload.input_ratio)
    weights = np.isin(table.role, [ROLE[each] for each in WEIGHT_ROLES])
    return _in_use(table, np.where(weights, 0.0, sizes), *_lifetimes(table))


@lru_cache(maxsize=512)
def gradient_bytes(workload: Workload, handed_on: bool) -> Floats:
    """Per primitive: fresh parameter gradients. If `handed_on`, each is freed once it has been added in."""
    table = workload.table
    sizes = table.tensor_bytes(1.0, 1.0) * (table.role == ROLE["gradient"]) * workload.parameter_ratio
    born, freed = _lifetimes(table)
    return _in_use(table, sizes, born, freed if handed_on else np.full_like(born, table.rows))


@lru_cache(maxsize=512)
def saved_tensors(table: Table) -> Indices:
    """Activations that forward makes and backward reads. A trace without any says nothing about memory."""
    born, _ = _lifetimes(table)
    read = np.unique(table.touch_tensor[table.backward[table.touch_row]])
    saved: Indices = read[(table.role[read] == ROLE["activation"]) & ~table.backward[born[read]]]
    return saved


@lru_cache(maxsize=512)
def distinct_convolutions(table: Table) -> int:
    """How many convolution plans a new input shape makes the engine create."""
    flops, moved, _ = table.sizes(1.0, 1.0)
    kinds = [KERNEL[name] for name in CONVOLUTIONS]
    rows = np.isin(table.kernel, kinds)
    return len(
        set(zip(flops[rows].tolist(), moved[rows].tolist(), table.backward[rows].tolist(), strict=True))
    )
