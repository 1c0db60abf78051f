"""What each block of a model costs, read from its trace and from the hooks of its strategy.

Each table has a row for each of the first `layers` blocks, then one for all that follows them, and last the whole.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from emulator.costs.kernels import Flags
from emulator.costs.lifetimes import footprint_of
from emulator.costs.split import Price, folded
from emulator.costs.table import Floats
from emulator.costs.weights import Weights
from emulator.costs.workload import Workload
from emulator.hardware.mesh import Placement
from emulator.sim.ledger import Account
from emulator.strategies.distributed import DistributedHooks
from emulator.strategies.hooks import Hooks
from emulator.strategies.schedules import Action
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import outermost
from emulator.trace.repeats import spans_of
from emulator.trace.schema import UNEXPLAINED, Trace


@lru_cache(maxsize=1024)
def _blocks(trace: Trace, layers: int) -> list[tuple[str, list[range]]]:
    """The path and the listed rows of each block."""
    spans = spans_of(trace, dict.fromkeys(repeated_blocks(trace) if layers else ())).items()
    return [block for block in spans for _ in range(trace.copies_of(block[0]))][:layers]


@lru_cache(maxsize=1024)
def _on_main_stream(trace: Trace) -> Flags:
    """A recording's other streams, its own collectives and its waits may all hide behind these rows."""
    return np.array(
        [
            row.phase not in ("load", "optimizer")
            and not (row.stream or row.owner != "model" or row.name.startswith(UNEXPLAINED))
            and (row.collective is None or row.collective.axis is not None)
            for row in trace.primitives
        ]
    )


@lru_cache(maxsize=4096)
def pass_costs(workload: Workload, layers: int, size: int, prices: tuple[Price, ...]) -> Floats:
    """One micro-batch: the GPU's seconds in forward and in backward, the host's, and the bytes of activations."""
    rows, backward, blocks = workload.rows, workload.table.backward, _blocks(workload.trace, layers)
    host, device, _ = folded(workload.trace, *workload.listed_times(size), prices)
    seconds = (
        np.array([device * ~backward, device * backward, host]).T * _on_main_stream(workload.trace)[:, None]
    )
    costs = {
        path: sum(seconds[span.start : span.stop].sum(axis=0) for span in spans)
        for path, spans in dict(blocks).items()
    }
    head = np.zeros(3)
    if blocks and len(last := blocks[-1][1]) == 2:
        head = seconds[last[0].stop : last[1].start].sum(axis=0)
    times = [*(costs[path] for path, _ in blocks), head, rows.copies @ seconds]
    return np.column_stack([np.array(times), np.array(_activation_bytes(workload, layers, size))])


@lru_cache(maxsize=4096)
def _activation_bytes(workload: Workload, layers: int, size: int) -> list[float]:
    rows, blocks, footprint = (
        workload.rows,
        _blocks(workload.trace, layers),
        footprint_of(workload, size, True),
    )
    held, peak = footprint.after[:, 0], footprint.during[:, 0].max()
    saved = {
        path: held[rows.at(spans[0][-1])] - held[rows.at(spans[0][0]) - 1]
        for path, spans in dict(blocks).items()
    }
    head = peak - held[rows.at(last[0][-1])] if blocks and len(last := blocks[-1][1]) == 2 else 0.0
    return [*(saved[path] for path, _ in blocks), head, peak]


@lru_cache(maxsize=1024)
def _shares(trace: Trace, layers: int, weights: Weights) -> list[float]:
    held = {path: 0.0 for path, _ in _blocks(trace, layers)}
    for weight in weights.parameters:
        if not weight.copy and (block := outermost(weight.name, held)):
            held[block] += weight.bytes / weights.parameter_bytes
    return [*(held[path] for path, _ in _blocks(trace, layers)), 0.0, 1.0]


def weight_costs(hooks: Hooks, layers: int) -> Floats:
    """Bytes held in the first forward, in a later one and at the optimizer's step.

    Then the seconds of adding up a later micro-batch's gradients, and those of `_traffic_seconds`.
    """
    added = hooks.gradient_work(Action("backward", 1, reduces=False)).traffic * hooks.weights.trained_bytes
    adding = hooks.workload.stream_seconds(added, 0) * hooks.job.machine.device_factor
    kept = []
    for zero_grad in (hooks.job.habits.zero_grad, "keep"):
        hooks.job, hooks.ledger = hooks.job.with_habits(zero_grad=zero_grad), Account()
        hooks.allocate()
        kept.append(hooks.ledger.total)
    shares = _shares(hooks.workload.trace, layers, hooks.weights)
    # A frozen embedding has no backward to stay gathered for, so then only the blocks are sure to count.
    stays = 1.0 if hooks.weights.trained_bytes > hooks.weights.parameter_bytes / 2 else sum(shares[:-1])
    first, later = (stays * hooks.gathered_bytes(accumulating) for accumulating in (False, True))
    return np.outer(shares, (kept[0] + first, kept[1] + later, kept[1], adding, *_traffic_seconds(hooks)))


def _traffic_seconds(hooks: Hooks) -> tuple[float, ...]:
    """Gathering and reducing beside compute, what compute loses to them, and reducing after it; each in one message."""
    job, weights = hooks.job, hooks.weights
    if (
        not isinstance(hooks, DistributedHooks) or job.workload.trace.measurements
    ):  # whose fit may shorten them
        return 0.0, 0.0, 0.0, 0.0

    def seconds(op: str, size: float, among: Placement) -> tuple[float, float]:
        sent = job.machine.traffic(op, size, among) if among.ranks > 1 and size else None
        return (sent.seconds, sent.seconds * sent.slowdown) if sent else (0.0, 0.0)

    scatters, size = (
        "reduce-scatter" in job.strategy.collectives,
        weights.trained_bytes_as(job.precision.reduction),
    )
    group = hooks.shard_group.placement
    gathered = weights.parameter_bytes if "gradients" in job.strategy.shards else weights.trained_bytes
    gather = seconds("allgather", gathered * scatters, group)
    reduce = seconds("allreduce", size, hooks.replicas.placement)
    if scatters:
        copies = hooks.copy_group.placement
        reduce = max(seconds("reduce-scatter", size, group), seconds("allreduce", size / group.ranks, copies))
    overlaps = hooks.replicas.options.overlap
    return (gather[0], reduce[0], gather[1] + reduce[1], 0.0) if overlaps else (0.0, 0.0, 0.0, reduce[0])
