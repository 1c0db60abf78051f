"""Makes the job of a recording's own set-up take the step that was measured.

The recorded collectives give the link's speed, the strategy's recorded host time its cost on the host, and the
waits for the loader its rate. What is left after those is kept as a pause with a name.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from msgspec import structs

from emulator.common.units import MIB
from emulator.costs.constants import Group
from emulator.hardware.names import bus_factor
from emulator.hardware.recorded import RecordedMemory, Reference
from emulator.hardware.usual import USUAL_NODE_GPUS
from emulator.scenario.fields import Scenario
from emulator.sim.replay import replay
from emulator.sim.timeline import Run
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate, simulate_whole
from emulator.trace.schema import UNEXPLAINED, Owner, Primitive, Trace
from emulator.transforms.measured import at_own_batch

_ROLES = {"allreduce": "gradients", "reduce-scatter": "gradients", "allgather": "weights"}
"""What the collectives of each phase carry."""
_PRICED_AS = {"recv": "send", "scatter": "broadcast", "gather": "reduce"}
_PRICED = ("allreduce", "allgather", "reduce-scatter", "all-to-all", "broadcast", "reduce", "send")
_DDP_CALLS: tuple[str, ...] = ("bucket_copy",)
_SHARD_CALLS: tuple[str, ...] = ("shard_unit", "shard_tensor")
_USUAL_BYTES = 25 * MIB
_LOADER_BOUND = _BEHIND = 0.05
_TRIES, _CLOSE = 12, 1e-4


@dataclass(frozen=True)
class Links:
    timed: bool = False
    slowness: float | None = None
    """The recorded time of the gradients' exchange over the preset's; None if there was none."""
    speeds: tuple[tuple[str, float], ...] = ()
    """By phase: how much slower again its collectives ran."""
    volumes: tuple[tuple[str, float], ...] = ()
    """By phase: what the recording sent, over what the simulated strategy would."""
    seconds: float = 0.0
    preset_seconds: float = 0.0
    bus_bytes: float = 0.0
    """Of all the recorded collectives whose sizes are known."""


@dataclass(frozen=True)
class UnexplainedTime:
    """Between the measured step and the simulated one. Seconds are per micro-batch."""

    unexplained: float = 0.0
    alone: float = 0.0
    """The part of `unexplained` that the recording's own replay leaves too, so that one GPU has it as well."""
    peers: float = 0.0
    wrapper: float = 0.0
    """What the recorded strategy took beyond the simulated one. On one GPU, that is all of it."""
    factor: float = 1.0
    """On all times, where the simulated step is the longer one."""


@dataclass(frozen=True)
class RecordedStep:
    """The recorded set-up, and what makes its job take the measured step and memory."""

    scenario: Scenario
    job: Job
    links: Links
    reference: Reference | None
    host_cost: float
    loader_factor: float
    gaps: tuple[UnexplainedTime, ...]
    """One per measurement."""
    memory: RecordedMemory | None

    def shares_network(self, job: Job) -> bool:
        """Whether both span nodes. Nothing says which of the trace's collectives did, or on what network."""
        return self.job.machine.gpus > USUAL_NODE_GPUS and job.machine.node_count > 1


def measured_step(trace: Trace) -> float:
    """At the trace's own batch; 0 if no whole step was timed."""
    measured = at_own_batch(trace).measurements[0]
    step = measured.step_seconds or 0.0
    # Earlier releases stored the host's step, also where the GPU fell ever further behind it.
    behind = trace.origin == "imported" and (measured.device_busy_seconds or 0.0) > (1 + _BEHIND) * step > 0
    return replay(trace).step_seconds if behind else step


def _preset_seconds(job: Job, each: Primitive) -> float | None:
    if not (each.collective and each.collective.bytes):
        return None
    return job.machine.traffic(_priced(each), each.collective.bytes, job.machine.nodes.everyone).seconds


def _bus_bytes(job: Job, each: Primitive) -> float:
    return each.collective.bytes * bus_factor(_priced(each), job.machine.gpus) if each.collective else 0.0


def _priced(each: Primitive) -> str:
    op = each.collective.op if each.collective else ""
    return _PRICED_AS.get(op, op if op in _PRICED else "allreduce")


def _timed_collectives(trace: Trace) -> list[Primitive]:
    return [
        primitive
        for primitive in at_own_batch(trace).primitives
        if primitive.collective and primitive.device_seconds[0]
    ]


def fit_links(job: Job, trace: Trace) -> Links:
    if job.machine.gpus == 1 or not (timed := _timed_collectives(trace)):
        return Links()
    sized = [
        (each.device_seconds[0], preset, _bus_bytes(job, each))
        for each in timed
        if (preset := _preset_seconds(job, each))
    ]
    totals = [sum(column) for column in zip(*sized, strict=True)]
    simulated = defaultdict(list)
    for span in simulate_whole(job).spans:
        if span.phase in _ROLES and span.track.startswith("link "):
            simulated[_ROLES[span.phase]].append(span)
    speeds, volumes = {}, {}
    for role, spans in simulated.items():
        sent = [each for each in timed if each.owner == "strategy" and _role(each) == role]
        sizes = [_bus_bytes(job, each) for each in sent]
        seconds = sum(span.end - span.start for span in spans)
        size = sum(span.bytes * bus_factor(span.name, job.machine.gpus) for span in spans)
        if sent and seconds and size:
            volumes[role] = sum(sizes) / size if all(sizes) else 1.0
            speeds[role] = sum(each.device_seconds[0] for each in sent) / (seconds * volumes[role])
    if not (slowness := speeds.get("gradients") or speeds.get("weights")):
        return Links(True, None, (), (), *totals)
    phases = [(phase, role) for phase, role in _ROLES.items() if role in speeds]
    return Links(
        True,
        slowness,
        tuple((phase, speeds[role] / slowness) for phase, role in phases),
        tuple((phase, volumes[role]) for phase, role in phases),
        *totals,
    )


def _role(each: Primitive) -> str | None:
    op = _priced(each)
    if op == "allgather" or (op == "broadcast" and each.phase == "optimizer"):
        return "weights"
    return "gradients" if "reduce" in op else None


def reference_of(job: Job) -> Reference | None:
    """The longest of the collectives that the job plays from its trace."""
    kept = [
        primitive
        for primitive in job.workload.trace.primitives
        if primitive.collective and sum(primitive.device_seconds)
    ]
    longest = max(kept, key=lambda each: sum(each.device_seconds), default=None)
    if job.machine.gpus == 1 or not (longest and longest.collective):
        return None
    op, size = _priced(longest), longest.collective.bytes or _USUAL_BYTES
    return Reference(op, size, job.machine.traffic(op, size, job.machine.nodes.everyone).seconds)


def with_host_cost(job: Job, trace: Trace, factor: float) -> Job:
    """With the host time of the recorded strategy's calls multiplied. A slow host is slow for the others too."""
    own = _SHARD_CALLS if trace.loop.strategy in ("fsdp", "zero2") else _DDP_CALLS
    names = ("collective", *(_SHARD_CALLS + _DDP_CALLS if factor > 1 else own))
    costs = job.machine.constants
    scaled = {f"{name}_launches": costs[f"{name}_launches"] * factor for name in names}
    return job.with_machine(constants=Group({**costs, **scaled})) if factor != 1 else job


def fit_host_cost(job: Job, trace: Trace) -> float:
    """`job` must have several GPUs. On CPUs and in `trace record`, the host's time includes the exchange."""
    recorded = sum(
        primitive.host_seconds[0]
        for primitive in at_own_batch(trace).primitives
        if primitive.owner == "strategy"
    )
    if not recorded or trace.origin != "imported" or trace.gpu == "cpu":
        return 1.0
    model = float(job.workload.times(job.batch.size)[0].sum())
    free, usual = (_host_seconds(simulate_whole(with_host_cost(job, trace, each))) for each in (0.0, 1.0))
    return max(0.0, (model + recorded - free) / (usual - free)) if usual > free else 1.0


def _host_seconds(run: Run) -> float:
    own = (span for span in run.spans if span.track.startswith("main thread") and span.resource == "host")
    return sum(each.end - each.start for each in own)


def fit_loader(job: Job, trace: Trace) -> float | None:
    """If the steps waited for the loader's workers, its period is their length: the factor that makes it so."""
    loader, step = job.habits.loader, measured_step(trace)
    waited = sum(
        primitive.host_seconds[0]
        for primitive in at_own_batch(trace).primitives
        if primitive.owner == "loader"
    )
    if not (loader and loader.workers and loader.sample_seconds and step and waited > _LOADER_BOUND * step):
        return None
    return step / (loader.period_seconds(job.batch.size) * job.batch.accumulation)


def with_pause(job: Job, seconds: float) -> Job:
    return job.with_machine(recorded=replace(job.machine.recorded, pauses=((UNEXPLAINED, seconds),)))


def fit_gap(job: Job, trace: Trace) -> UnexplainedTime:
    """At the trace's own batch, which must be the job's."""
    target, count = measured_step(trace), job.batch.accumulation
    waits_for_loader = fit_loader(job, trace) is not None
    if job.habits.loader and job.habits.loader.workers:  # they run beside the step, and explain none of it
        job = job.with_habits(loader=None)
    step = simulate(job).step_seconds
    if not target or math.isclose(step, target, rel_tol=_CLOSE) or (waits_for_loader and step < target):
        return UnexplainedTime()
    if step > target:
        return UnexplainedTime(factor=_shrinking(job, step, target))
    pause, first = 0.0, step
    for _ in range(_TRIES):
        pause += (target - step) / count
        if math.isclose(step := simulate(with_pause(job, pause)).step_seconds, target, rel_tol=_CLOSE):
            break
    if trace.world_size == 1 and all(primitive.owner != "strategy" for primitive in trace.primitives):
        return UnexplainedTime(pause, pause)
    replayed = replay(trace).step_seconds
    alone = min(max(0.0, target - replayed) / count, pause)
    if trace.world_size == 1:
        return UnexplainedTime(alone, alone, wrapper=pause - alone)
    waited = replayed - max(first, replay(_without_peer_waits(trace)).step_seconds)
    peers = min(max(0.0, waited) / count, pause - alone)
    hidden = min(unexplained_seconds(trace, "strategy"), pause - alone - peers)
    return UnexplainedTime(alone + hidden, alone, peers, pause - alone - peers - hidden)


def unexplained_seconds(trace: Trace, owner: Owner) -> float:
    """Those that the trace itself holds as primitives."""
    waits = (p for p in at_own_batch(trace).primitives if p.owner == owner and p.name.startswith(UNEXPLAINED))
    return sum(wait.host_seconds[0] + wait.device_seconds[0] for wait in waits)


def _shrinking(job: Job, step: float, target: float) -> float:
    """By secants. Copies from the host and a loader without workers do not shrink."""
    factor, before = 1.0, (0.0, 0.0)
    for _ in range(_TRIES):
        if math.isclose(step, target, rel_tol=_CLOSE) or step == before[1] or factor == before[0]:
            break
        slope = (step - before[1]) / (factor - before[0])
        before, factor = (factor, step), min(max(factor + (target - step) / slope, factor / 4, 0.01), 1.0)
        step = simulate(job.slowed(factor, factor, factor)).step_seconds
    return factor


def _without_peer_waits(trace: Trace) -> Trace:
    primitives = tuple(
        structs.replace(primitive, collective=structs.replace(primitive.collective, peer_wait_seconds=0.0))
        if primitive.collective
        else primitive
        for primitive in trace.primitives
    )
    return structs.replace(trace, primitives=primitives)
