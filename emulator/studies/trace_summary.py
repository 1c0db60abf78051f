"""What a trace holds, and where its step goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

from msgspec import Struct

from emulator.sim.replay import replay
from emulator.trace.repeats import unrolled
from emulator.trace.schema import UNEXPLAINED, Loop, Phase, Primitive, Trace
from emulator.transforms.measured import as_recorded

_DESCRIBED = ("name", "origin", "family", "gpu", "world_size", "shares_model")
_SET_UP = ("input", "precision", "layout", "loop")
_MEASURED = ("steps", "step_spread", "device_busy_seconds", "collective_bytes", "peak_memory_bytes")


class PhaseCost(Struct, frozen=True):
    flops: float | None
    seconds: float | None = None
    """Its share of the replayed step's critical path."""
    busy_seconds: float | None = None
    host_seconds: float | None = None
    device_seconds: float | None = None


class LayerCost(Struct, frozen=True):
    """Its figures are for forward and backward together."""

    layer: str
    device_seconds: float | None
    flops: float | None
    share: float
    """Its share of all layers' device time or, where nothing was measured, of their FLOPs."""


class CollectiveCost(Struct, frozen=True):
    op: str
    count: int
    bytes: int | None
    transfer_seconds: float
    peer_wait_seconds: float
    kept: bool
    """Whether predictions scale its recorded time, rather than simulating their own strategy's."""


class TraceSummary(Struct, frozen=True, kw_only=True):
    """Figures are per step. What was not measured, or is not known, is None."""

    name: str
    origin: str
    family: str
    gpu: str | None
    world_size: int
    shares_model: bool
    batch: int | None
    batches: list[int]
    input: str | None
    precision: str | None
    layout: str
    parameters: int | None
    modules: int
    primitives: int
    flops: float | None
    loop: Loop
    steps: int | None
    measured_step_seconds: float | None
    step_spread: float | None
    replayed_step_seconds: float | None
    device_busy_seconds: float | None
    collective_bytes: int | None
    peak_memory_bytes: int | None
    bottleneck: str | None
    resources: dict[str, float] | None
    phases: dict[str, PhaseCost]
    layers: list[LayerCost]
    collectives: list[CollectiveCost]
    warnings: list[str]


def summarize(trace: Trace, layers: int = 10) -> TraceSummary:
    """`layers` is how many of the costliest to list."""
    trace = unrolled(trace)
    measured = next((own for own in trace.measurements if own.batch == trace.batch), None)
    run, primitives = (replay(trace), as_recorded(trace).primitives) if measured else (None, trace.primitives)
    working, phases = [row for row in primitives if not row.name.startswith(UNEXPLAINED)], {}
    for name in get_args(Phase):
        if rows := [row for row in working if row.phase == name]:
            host = sum(sum(row.host_seconds) for row in rows)
            device = sum(sum(row.device_seconds) for row in rows)
            times = (run.phases[name].seconds, run.phases[name].busy_seconds, host, device) if run else ()
            phases[name] = PhaseCost(sum(row.flops for row in rows) or None, *times)
    if run and (waited := run.phases.get(UNEXPLAINED)):
        phases[UNEXPLAINED] = PhaseCost(None, waited.seconds, waited.busy_seconds)
    copied: dict[str, Any] = {name: getattr(measured, name, None) for name in _MEASURED}
    copied |= {name: getattr(trace, name) for name in (*_DESCRIBED, *_SET_UP)}
    return TraceSummary(
        **copied,
        batch=trace.batch if trace.batch_known else None,
        batches=[measurement.batch for measurement in trace.measurements if trace.batch_known],
        parameters=trace.parameter_count or None,
        modules=len(trace.modules),
        primitives=len(primitives),
        flops=sum(primitive.flops for primitive in primitives) or None,
        measured_step_seconds=measured.step_seconds if measured else None,
        replayed_step_seconds=run.step_seconds if run else None,
        bottleneck=max(run.resources, key=run.resources.__getitem__) if run else None,
        resources=run.resources if run else None,
        phases=phases,
        layers=_layers(working, timed=run is not None)[:layers],
        collectives=list(_collectives(primitives)),
        warnings=list(trace.warnings),
    )


def _layers(rows: list[Primitive], timed: bool) -> list[LayerCost]:
    """Work outside any layer is listed by its operator's name."""
    seconds, flops = defaultdict[str, float](float), defaultdict[str, float](float)
    for row in rows:
        if row.owner == "model" and row.kind != "collective" and row.phase not in ("load", "optimizer"):
            seconds[row.layer or row.name] += sum(row.device_seconds)
            flops[row.layer or row.name] += row.flops
    cost = seconds if timed else flops
    total, ranked = sum(cost.values()), sorted(filter(cost.get, cost), key=lambda name: -cost[name])
    return [
        LayerCost(name, seconds[name] if timed else None, flops[name] or None, cost[name] / total)
        for name in ranked
    ]


def _collectives(rows: tuple[Primitive, ...]) -> Iterator[CollectiveCost]:
    groups = defaultdict(list)
    for row in rows:
        if sent := row.collective:
            groups[sent.op, row.owner == "model"].append(
                (sent.bytes, sum(row.device_seconds), sent.peer_wait_seconds)
            )
    for (op, kept), group in groups.items():
        size, seconds, waited = map(sum, zip(*group, strict=True))
        yield CollectiveCost(op, len(group), size or None, max(0.0, seconds - waited), waited, kept)
