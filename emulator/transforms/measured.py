"""Carries measured times over to other conditions: measured time times the ratio of the rooflines."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from emulator.costs.constants import Group
from emulator.costs.rates import launch_seconds, stream_rate
from emulator.costs.roofline import device_seconds
from emulator.costs.software import CURRENT, Software
from emulator.costs.table import ARITHMETIC, HOST_ONLY, Floats, table_of
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import UNEXPLAINED, Primitive, Trace
from emulator.transforms.editor import BULK_BYTES
from emulator.transforms.layout import with_reorders

_SHARDED = ("zero1", "zero2", "fsdp")


@lru_cache(maxsize=64)
def at_own_batch(trace: Trace) -> Trace:
    """Every primitive with the one time that was measured at the trace's own batch."""
    index = [measurement.batch for measurement in trace.measurements].index(trace.batch)
    primitives = []
    for primitive in trace.primitives:
        host = primitive.host_seconds[index] if primitive.host_seconds else 0.0
        device = primitive.device_seconds[index] if primitive.device_seconds else 0.0
        primitives.append(replace(primitive, host_seconds=(host,), device_seconds=(device,)))
    return replace(trace, primitives=tuple(primitives), measurements=(trace.measurements[index],))


def as_recorded(trace: Trace) -> Trace:
    """As `at_own_batch`, with the waits for peers in the collectives' times."""

    def waiting(row: Primitive) -> Primitive:
        sent = row.collective
        return replace(row, device_seconds=(row.device_seconds[0] + sent.peer_wait_seconds,)) if sent else row

    trace = at_own_batch(trace)
    return replace(trace, primitives=tuple(map(waiting, trace.primitives)))


@lru_cache(maxsize=16)
def unmeasured(trace: Trace) -> Trace | None:
    """Its model's passes without their times, as a capture has them. None if only the times tell of their work."""
    own = (row for row in trace.primitives if row.owner == "model" and not row.name.startswith(UNEXPLAINED))
    passes = [row for row in own if row.phase not in ("load", "optimizer")]
    if not (trace.parameters and passes) or trace.shares_model:
        return None
    if any(row.kind == "collective" or (row.kind in ARITHMETIC and not row.flops) for row in passes):
        return None
    bare = {"host_seconds": (), "device_seconds": (), "gil_share": None, "waits": ()}
    return replace(trace, primitives=tuple(replace(row, **bare) for row in passes), measurements=())


@lru_cache(maxsize=16)
def with_own_exchanges(trace: Trace) -> Trace:
    """With the strategy's work taken for the model's, for a job that cannot simulate the strategy."""
    primitives = (replace(row, owner="model") if row.owner == "strategy" else row for row in trace.primitives)
    return replace(trace, primitives=tuple(primitives), loop=replace(trace.loop, strategy=None))


@lru_cache(maxsize=64)
def shard_ranks(trace: Trace) -> int:
    """The recorded ranks that gathered weights from each other: under hybrid sharding, fewer than all."""
    sent = (row.collective for row in trace.primitives if row.owner == "strategy" and row.collective)
    groups = [message.ranks or trace.world_size for message in sent if message.op == "allgather"]
    return max(groups) if groups and trace.loop.strategy in _SHARDED else trace.world_size


def is_hybrid(trace: Trace) -> bool:
    return shard_ranks(trace) < trace.world_size


def batch_distance(trace: Trace, batch: float) -> float:
    """Doublings from the range of batch sizes that were measured."""
    low, high = trace.measurements[0].batch, trace.measurements[-1].batch
    return max(0.0, math.log2(low / batch), math.log2(batch / high))


@lru_cache(maxsize=64)
def anchored(trace: Trace, batch: int, gpu: Gpu, constants: Group, software: Software = CURRENT) -> Trace:
    """The model's own primitives, with measured device times turned into factors on the roofline.

    `gpu` is the one that they were measured on. The result reproduces the measurement at `batch`, and any
    later change of shape, type or GPU moves each time as the roofline moves. A sharded optimizer's
    recorded time is taken for one part in as many as there were shards.
    """
    kept = [row for row in trace.primitives if row.owner == "model"] or list(trace.primitives)
    ids, batches = {row.id for row in kept}, [measurement.batch for measurement in trace.measurements]
    host = _matrix([row.host_seconds for row in kept], len(batches))
    device = _matrix([row.device_seconds for row in kept], len(batches))
    if trace.loop.strategy in _SHARDED:  # one rank stepped only its share of the weights
        stepping = [row.phase == "optimizer" and row.kind not in ("collective", *HOST_ONLY) for row in kept]
        device = device * np.where(stepping, shard_ranks(trace), 1)
    own = batches.index(trace.batch)
    described = [
        _described(replace(row, waits=tuple(filter(ids.__contains__, row.waits))), seconds, gpu, constants)
        for row, seconds in zip(kept, device[own], strict=True)
    ]
    plain = replace(trace, primitives=tuple(described))
    nearest = min(max(batch, batches[0]), batches[-1])
    estimate = _estimate(plain, batch, gpu, software, constants)
    seconds = _between(batches, device, nearest)
    if nearest != batch:
        before = _estimate(plain, nearest, gpu, software, constants)
        seconds = seconds * np.divide(estimate, before, out=np.ones_like(before), where=before > 0)
    seconds = _shared_within_calls(kept, seconds, estimate)
    primitives, times = [], np.column_stack((_between(batches, host, nearest), seconds, estimate)).tolist()
    for original, primitive, (host_time, measured, estimated) in zip(kept, described, times, strict=True):
        if primitive.collective and primitive.collective.bytes >= BULK_BYTES:  # activations
            measured *= (batch / nearest) ** primitive.scale[0]
        if primitive.kind == "collective" or primitive.kind in HOST_ONLY or not estimated:
            primitive = replace(primitive, device_seconds=(measured,), time_scale=original.time_scale)
        else:
            primitive = replace(primitive, time_scale=original.time_scale * measured / estimated)
        primitives.append(replace(primitive, host_seconds=(host_time,)))
    return replace(trace, primitives=tuple(primitives), measurements=(trace.measurements[own],))


def _shared_within_calls(primitives: list[Primitive], seconds: Floats, estimate: Floats) -> Floats:
    """A convolution's gradients and bias come from one call, which was timed whole. The roofline divides its time."""
    calls = list(range(len(primitives)))
    for row, (before, own) in enumerate(pairwise(primitives), start=1):
        same_node = own.partner is not None and own.partner == before.partner
        gradient = same_node and own.kind in ("convolution", "reduction")
        bias = own.name == "aten::add_" and own.writes == before.writes != ()
        if before.kind == "convolution" and (gradient or bias) and estimate[row] and estimate[row - 1]:
            calls[row] = calls[row - 1]
    measured, estimated = (np.bincount(calls, times)[calls] for times in (seconds, estimate))
    return np.where(estimated > 0, measured * estimate / np.maximum(estimated, 1e-30), seconds)


def _matrix(times: list[tuple[float, ...]], measurements: int) -> Floats:
    return np.array([seconds or (0.0,) * measurements for seconds in times]).T


def _between(batches: list[int], times: Floats, batch: int) -> Floats:
    """Linear interpolation between the two measurements around `batch`."""
    position = float(np.interp(batch, batches, range(len(batches))))
    below, above = math.floor(position), math.ceil(position)
    result: Floats = times[below] + (position - below) * (times[above] - times[below])
    return result


def _described(primitive: Primitive, seconds: float, gpu: Gpu, constants: Group) -> Primitive:
    """Without its measured time, and with work that would take about that long if the trace gave none."""
    bare = replace(primitive, device_seconds=(), time_scale=1.0)
    work = max(0.0, float(seconds) - primitive.launches * launch_seconds(gpu, constants))
    if primitive.kind == "collective" or primitive.name.startswith(UNEXPLAINED):
        return replace(bare, flops=0.0, elements=0.0)
    if primitive.kind in ARITHMETIC and not primitive.flops:
        return replace(bare, flops=work * gpu.fp32_flops)
    if not (primitive.flops or primitive.elements or primitive.reads or primitive.writes):
        return replace(bare, elements=work * stream_rate(gpu, constants) / 4)
    return bare


def _estimate(trace: Trace, batch: int, gpu: Gpu, software: Software, constants: Group) -> Floats:
    """The roofline per primitive. A measured convolution includes its reorders, so they are added to it."""
    reordered = with_reorders(trace, gpu)
    table = table_of(reordered)
    total = np.cumsum(device_seconds(table, batch / trace.batch, 1.0, gpu, software, constants))
    return np.diff(total[[table.row_of[primitive.id] for primitive in trace.primitives]], prepend=0.0)
