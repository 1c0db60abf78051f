"""What one layer and the two ends of a model cost, read from the trace of a two-layer copy of it."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from emulator.costs.lifetimes import footprint_of
from emulator.costs.split import Price, folded, messages_of
from emulator.costs.table import Floats, Indices
from emulator.costs.weights import StoredAs, Weight
from emulator.costs.workload import KEEP_GRADIENT, Workload, weight_gradient_rows
from emulator.hardware.mesh import Axis
from emulator.strategies.job import Job
from emulator.trace.blocks import repeated_blocks
from emulator.trace.schema import Trace

PROBED_LAYERS = 2


class Piece(NamedTuple):
    """One micro-batch on one rank. Seconds are before the machine's own factors."""

    forward: float = 0.0
    backward: float = 0.0
    host: float = 0.0
    forward_host: float = 0.0
    """The part of `host` that launches forward."""
    weights: float = 0.0
    """The part of backward that a zero-bubble schedule puts off."""
    saved: float = 0.0
    """Bytes of activations that forward leaves. For the head: the most that it ever adds."""


class Held(NamedTuple):
    """Parameters on one rank, before any sharding."""

    bytes: float
    elements: float
    trained_bytes: float
    trained_elements: float


class Pieces(NamedTuple):
    """A model that is not cut into layers is all in `first`, but for what its peak adds."""

    first: Piece
    """The embedding, and whatever the first layer has more or less than the others."""
    layer: Piece
    head: Piece


@lru_cache(maxsize=512)
def _regions(trace: Trace) -> tuple[Indices, int, int]:
    """For each row: 0 before the blocks, 1 and 2 in them, 3 after. And the row at which each block's forward ends."""
    blocks = [f"{each}." for each in repeated_blocks(trace)]
    layers = {each.layer for each in trace.primitives}
    codes = {name: sum(n * f"{name}.".startswith(b) for n, b in enumerate(blocks, 1)) for name in layers}
    region = np.array([codes[each.layer] for each in trace.primitives], np.intp)
    forward = np.array([each.phase == "forward" for each in trace.primitives])
    ends = [int(np.flatnonzero(forward & (region == block))[-1]) for block in (1, 2)]
    resumes = np.flatnonzero(~forward & (region == 2))
    between = region[ends[1] + 1 : resumes[0] if len(resumes) else None]
    between[between == 0] = 3
    return region, ends[0], ends[1]


def _times(job: Job, size: int, factor: float) -> tuple[Floats, Floats]:
    """Per row, with the collectives inside the layers. `factor` is what device times will be multiplied by."""
    workload, prices = job.workload, []
    for each in messages_of(workload.trace).distinct:
        expert = each.axis == "expert"
        group = (
            job.machine.nodes.place(job.degrees.expert)
            if expert
            else job.mesh.placement(cast(Axis, each.axis))
        )
        traffic = job.machine.traffic(each.op, each.bytes * size ** each.scale[0], group)
        prices.append(Price(traffic.seconds / factor, 0.0, traffic.slowdown, "", "", ()))
    host, device = _own_times(workload, size)
    return folded(workload.trace, host, device, prices)[:2] if prices else (host, device)


@lru_cache(maxsize=2048)
def _own_times(workload: Workload, size: int) -> tuple[Floats, Floats]:
    return workload.times(size)


def layered(job: Job, size: int, factor: float, windows_differ: bool) -> Pieces:
    """Of a decoder with `PROBED_LAYERS`. Where windows differ, every layer is taken to be the cheaper kind."""
    region, first_end, second_end = _regions(job.workload.trace)
    (host, device), backward = _times(job, size, factor), job.workload.table.backward
    weights = device * np.bincount(weight_gradient_rows(job.workload.trace), minlength=len(device))
    columns = device * ~backward, device * backward, host, host * ~backward, weights
    sums = np.array([np.bincount(region, each, 4) for each in columns]).T
    cheaper = np.minimum(sums[1], sums[2]) if windows_differ else sums[2]
    footprint = footprint_of(job.workload, size, True)
    left = float(footprint.after[second_end, 0])
    saved, peak = left - float(footprint.after[first_end, 0]), float(footprint.during[:, 0].max())
    first, layer, head = (Piece(*each.tolist()) for each in (sums[0] + sums[1] - cheaper, cheaper, sums[3]))
    return Pieces(
        first._replace(saved=left - PROBED_LAYERS * saved),
        layer._replace(saved=saved),
        head._replace(saved=peak - left),
    )


def whole(job: Job, size: int) -> Pieces:
    """Of any model. Other streams run beside the main one, so they are left out."""
    forward, backward = (
        [each for each in segments if each.stream == 0 and each.resource == "compute"]
        for segments in job.workload.passes(size, (), KEEP_GRADIENT)
    )
    seconds = (sum(each.device_seconds for each in own) for own in (forward, backward))
    peak = float(footprint_of(job.workload, size, True).during[:, 0].max())
    first = Piece(next(seconds), next(seconds), sum(each.host_seconds for each in forward + backward))
    return Pieces(first, Piece(), Piece(saved=peak))


@lru_cache(maxsize=512)
def held_by(workload: Workload, is_layered: bool) -> tuple[Held, Held, Held, Held]:
    """By the embedding (or the whole model), by a layer, by that layer's experts, and by the head."""
    blocks = [f"{each}." for each in repeated_blocks(workload.trace)] if is_layered else []
    groups: list[list[Weight]] = [[], [], [], []]
    for each in workload.weights.parameters:
        if blocks and each.name.startswith(blocks[1]):
            groups[1 + each.expert].append(each)
        elif not (blocks and each.name.startswith(blocks[0])):
            groups[3 if groups[1] else 0].append(each)

    def held(weights: list[Weight]) -> Held:
        trained = [each for each in weights if each.ready is not None]
        return Held(
            *(sum(each.bytes_as(kind) for each in own) for own in (weights, trained) for kind in _KINDS)
        )

    return held(groups[0]), held(groups[1]), held(groups[2]), held(groups[3])


_KINDS: tuple[StoredAs, StoredAs] = ("own", "int8")
