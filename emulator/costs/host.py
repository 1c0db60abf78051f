"""The host's time to launch each primitive."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from emulator.costs.constants import Group
from emulator.costs.kernels import CONVOLUTIONS, KERNEL, Floats, by_kernel
from emulator.costs.software import Software
from emulator.costs.table import Table


def _framework_factor(table: Table, software: Software, c: Group) -> Floats | float:
    if software.framework != "megatron":
        return c["eager_host_factor"] if software.framework else 1.0
    factor = c["megatron_host_factor"] * (c["core_host_factor"] if software.torch >= (2, 1) else 1.0)
    return factor * np.where(table.backward, c["megatron_backward_share"], 1.0)


@lru_cache(maxsize=512)
def host_seconds(table: Table, software: Software, c: Group) -> tuple[Floats, Floats]:
    """Per primitive: all its host time, and the part of it that holds the GIL."""
    launches = dict.fromkeys(CONVOLUTIONS, c["convolution_launches"])
    launches |= dict.fromkeys(("batch_norm", "normalization"), c["normalization_launches"])
    launches |= dict.fromkeys(("matmul", "attention"), c["matmul_launches"])
    launches |= dict.fromkeys(("view", "accumulate", "sync"), c["view_launches"])
    launches |= {"recurrent": c["convolution_launches"], "reorder": 0.0}
    dispatch = (
        by_kernel(launches, 1.0)[table.kernel] + np.maximum(table.launches - 1, 0) * c["kernel_launches"]
    )
    dispatch *= np.where(table.backward, c["backward_factor"], 1.0)
    # Autograd's own nodes run without the GIL, and cuDNN makes its reorders inside the convolution's call.
    in_python = ~table.backward & (table.kernel != KERNEL["reorder"])
    python = table.module_calls * c["module_call_launches"]
    total = (dispatch + python) * c["launch_seconds"] * _framework_factor(table, software, c)
    held = (np.minimum(dispatch, c["binding_launches"]) * in_python + python) * c["launch_seconds"]
    share = np.where(np.isnan(table.gil_share), held / np.maximum(total, 1e-12), table.gil_share)
    total = np.where(np.isnan(table.host_seconds), total, table.host_seconds)
    return total, total * share
