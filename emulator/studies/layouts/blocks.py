"""What each block of a model costs, read from its trace and from the hooks of its strategy.

Each table has a row for each of the first `layers` blocks. Three more follow: for what comes before the blocks, for
what comes after them, and for whatever cannot be placed.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np
from msgspec import Struct

from emulator.costs.kernels import Flags
from emulator.costs.lifetimes import footprint_of
from emulator.costs.split import Price, folded
from emulator.costs.table import Floats
from emulator.costs.weights import Weights
from emulator.costs.workload import Workload
from emulator.hardware.machine import Machine, Traffic
from emulator.hardware.mesh import Placement
from emulator.sim.ledger import Account
from emulator.strategies.distributed import DistributedHooks
from emulator.strategies.hooks import Hooks
from emulator.strategies.schedules import Action
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import outermost
from emulator.trace.repeats import spans_of
from emulator.trace.schema import UNEXPLAINED, Trace

START, END, REST = -3, -2, -1
T = TypeVar("T", float, Floats)


class PassCosts(Struct, Generic[T], frozen=True):
    """The columns of `pass_costs`, which are for one micro-batch."""

    forward: T
    backward: T
    host: T
    saved_bytes: T


class WeightCosts(Struct, Generic[T], frozen=True):
    """The columns of `weight_costs`. Traffic is taken to go in one message, which is the quickest."""

    first_bytes: T
    later_bytes: T
    step_bytes: T
    """These three are what is held in the step's first forward, in a later one, and when the optimizer runs."""
    adding: T
    """The time to add a later micro-batch's gradients to the earlier ones."""
    gather: T
    reduce: T
    slowing: T
    """These three are the traffic beside forward, that beside backward, and the time that compute loses to them."""
    exposed: T
    """The time to reduce the gradients, where compute waits for that."""
    link_busy: T
    """For how long all this traffic fills the slowest link."""


def link_busy(machine: Machine, traffic: Traffic) -> float:
    """Gives the time for which a transfer fills the network, or if there is none, the node's link."""
    return traffic.seconds * (traffic.network_load if machine.node_count > 1 else traffic.link_load)


@lru_cache(maxsize=1024)
def _blocks(trace: Trace, layers: int) -> list[tuple[str, list[range]]]:
    """Gives the path and the listed rows of each block."""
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
def _times(workload: Workload, copies: tuple[int, ...], size: int) -> tuple[Floats, Floats]:
    if max(copies, default=1) == 1:
        return workload.listed_times(size)
    repeats = workload.table.repeats.copy()
    for (_, spans), times in zip(_blocks(workload.trace, len(copies)), copies, strict=True):
        for span in spans:
            repeats[span.start : span.stop] += times - 1
    return workload.times_among(size, repeats)


@lru_cache(maxsize=4096)
def pass_costs(workload: Workload, copies: tuple[int, ...], size: int, prices: tuple[Price, ...]) -> Floats:
    """`copies` has, for each block of the workload, how many of the whole model's it stands for."""
    rows, backward, blocks = workload.rows, workload.table.backward, _blocks(workload.trace, len(copies))
    host, device, _ = folded(workload.trace, *_times(workload, copies, size), prices)
    seconds = (np.array([device * ~backward, device * backward, host]) * _on_main_stream(workload.trace)).T
    footprint = footprint_of(workload, size, True)
    held, peak = footprint.after[:, 0], footprint.during[:, 0].max()

    def costs_of(spans: list[range]) -> list[float]:
        saved = held[rows.at(spans[0][-1])] - held[rows.at(spans[0][0]) - 1]
        return [*np.sum([seconds[span.start : span.stop].sum(axis=0) for span in spans], axis=0), saved]

    by_path = {path: costs_of(spans) for path, spans in dict(blocks).items()}
    table = np.array([*(by_path[path] for path, _ in blocks), *np.zeros((3, 4))])
    if blocks and len(last := blocks[-1][1]) == 2:
        table[END] = *seconds[last[0].stop : last[1].start].sum(axis=0), peak - held[rows.at(last[0][-1])]
    table[REST] = (*(rows.copies @ seconds), peak) - table.sum(axis=0)
    return table


@lru_cache(maxsize=1024)
def _shares(trace: Trace, layers: int, weights: Weights) -> Floats:
    """Gives each row's share of the weights. A frozen embedding costs less than its share, so it is not placed."""
    paths = [path for path, _ in _blocks(trace, layers)]
    blocks, ends, reached = dict.fromkeys(paths, 0.0), [0.0, 0.0], False
    for weight in (weight for weight in weights.parameters if not weight.copy):
        if block := outermost(weight.name, blocks):
            blocks[block], reached = blocks[block] + weight.bytes, True
        elif layers and weight.ready is not None:
            ends[reached] += weight.bytes
    placed = np.array([*map(blocks.get, paths), *ends]) / (weights.parameter_bytes or 1)
    return np.append(placed, 1 - placed.sum())


def weight_costs(hooks: Hooks, layers: int) -> Floats:
    weights, shares = hooks.weights, _shares(hooks.workload.trace, layers, hooks.weights)
    added = hooks.gradient_work(Action("backward", 1, reduces=False)).traffic * weights.trained_bytes
    adding = hooks.workload.stream_seconds(added, 0) * hooks.job.machine.device_factor
    kept = []
    for zero_grad in (hooks.job.habits.zero_grad, "keep"):
        hooks.job, hooks.ledger = hooks.job.with_habits(zero_grad=zero_grad), Account()
        hooks.allocate()
        kept.append(hooks.ledger.total)
    # A frozen embedding has no backward to stay gathered for, so then only the blocks are sure to count.
    stays = 1.0 if weights.trained_bytes > weights.parameter_bytes / 2 else 1 - shares[REST]
    first, later = (stays * hooks.gathered_bytes(accumulating) for accumulating in (False, True))
    return np.outer(shares, (kept[0] + first, kept[1] + later, kept[1], adding, *_traffic_seconds(hooks)))


def _traffic_seconds(hooks: Hooks) -> tuple[float, ...]:
    """Gives the last five of `WeightCosts`."""
    job, weights = hooks.job, hooks.weights
    # A recording's fit may shorten its traffic.
    if not isinstance(hooks, DistributedHooks) or job.workload.trace.measurements:
        return (0.0,) * 5

    def sent(op: str, size: float, among: Placement) -> Traffic:
        return job.machine.traffic(op, size, among) if among.ranks > 1 and size else Traffic(0, "", 0, 0, 0)

    size, shards = weights.trained_bytes_as(job.precision.reduction), hooks.shard_group.placement
    if "reduce-scatter" in job.strategy.collectives:
        gathered = weights.parameter_bytes if "gradients" in job.strategy.shards else weights.trained_bytes
        gather, copies = sent("allgather", gathered, shards), hooks.copy_group.placement
        reduce = max(sent("reduce-scatter", size, shards), sent("allreduce", size / shards.ranks, copies))
    else:
        gather, reduce = sent("allgather", 0, shards), sent("allreduce", size, hooks.replicas.placement)
    if not hooks.replicas.options.overlap:  # a gather that follows the optimizer counts as part of its step
        return 0.0, 0.0, 0.0, reduce.seconds, link_busy(job.machine, reduce)
    slowing = gather.seconds * gather.slowdown + reduce.seconds * reduce.slowdown
    busy = link_busy(job.machine, gather) + link_busy(job.machine, reduce)
    return gather.seconds, reduce.seconds, slowing, 0.0, busy
