"""Makes the job of a recording's own set-up take the step that was measured.

The recorded collectives give the link's speed, the strategy's recorded host time its cost on the host, and the
waits for the loader its rate. What is left after those is kept as a pause with a name.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct, field, structs

from emulator.common.units import MIB
from emulator.costs.constants import Group
from emulator.hardware.names import bus_factor
from emulator.hardware.recorded import RecordedMemory, Reference
from emulator.hardware.usual import USUAL_NODE_GPUS
from emulator.prediction.baseline import matching_factor, without_workers
from emulator.scenario.completed import Completed
from emulator.sim.replay import replay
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
_TRIES, _CLOSE, _MOST_SHRUNK = 12, 1e-4, 0.01


class Links(Struct, frozen=True):
    timed: bool = False
    slowness: float = 0.0
    """The recorded time of the gradients' exchange over the preset's, or 0 if there was none."""
    speeds: dict[str, float] = field(default_factory=dict)
    """By phase: how much slower again its collectives ran."""
    volumes: dict[str, float] = field(default_factory=dict)
    """By phase: what the recording sent, over what the simulated strategy would."""
    seconds: float = 0.0
    preset_seconds: float = 0.0
    bus_bytes: float = 0.0
    """Of all the recorded collectives whose sizes are known."""


class UnexplainedTime(NamedTuple):
    """What lies between the measured step and the simulated one. Seconds are per micro-batch."""

    unexplained: float = 0.0
    alone: float = 0.0
    """The part of `unexplained` that the recording's own replay leaves too, so that one GPU has it as well."""
    peers: float = 0.0
    wrapper: float = 0.0
    """What the recorded strategy took beyond the simulated one. On one GPU, that is all of it."""
    factor: float = 1.0
    """On all times, where the simulated step is the longer one."""


class RecordedStep(Struct, frozen=True):
    """The recorded set-up, and what makes its job take the measured step and memory."""

    scenario: Completed
    job: Job
    links: Links
    reference: Reference | None
    host_cost: float
    loader_factor: float
    gaps: tuple[UnexplainedTime, ...]
    """One per measurement."""
    memory: RecordedMemory | None

    def shares_network(self, job: Job) -> bool:
        """Tells whether both span nodes. Nothing says which of the trace's collectives did, or on what network."""
        return self.job.machine.gpus > USUAL_NODE_GPUS and job.machine.node_count > 1


def measured_step(trace: Trace) -> float:
    """Gives the step at the trace's own batch, or 0 if no whole step was timed."""
    measured = at_own_batch(trace).measurements[0]
    step = measured.step_seconds or 0.0
    # Earlier releases stored the host's step, also where the GPU fell ever further behind it.
    behind = trace.origin == "imported" and (measured.device_busy_seconds or 0.0) > (1 + _BEHIND) * step > 0
    return replay(trace).step_seconds if behind else step


def own_primitives(trace: Trace, owner: Owner) -> list[Primitive]:
    """Lists the owner's primitives, with their times at the trace's own batch."""
    return [primitive for primitive in at_own_batch(trace).primitives if primitive.owner == owner]


class _Sent(NamedTuple):
    """A collective of a trace, as the operation that prices it."""

    op: str
    bytes: float
    seconds: float
    role: str | None
    """What it carries, if it is the strategy's."""


def _sent(primitives: Iterable[Primitive]) -> Iterator[_Sent]:
    for primitive in primitives:
        if collective := primitive.collective:
            op = _PRICED_AS.get(collective.op, collective.op if collective.op in _PRICED else "allreduce")
            weights = op == "allgather" or (op == "broadcast" and primitive.phase == "optimizer")
            role = "weights" if weights else "gradients" if "reduce" in op else None
            seconds = sum(primitive.device_seconds)
            yield _Sent(op, collective.bytes, seconds, role if primitive.owner == "strategy" else None)


def _preset_seconds(job: Job, op: str, size: float) -> float:
    return job.machine.traffic(op, size, job.machine.nodes.everyone).seconds


def fit_links(job: Job, trace: Trace) -> Links:
    gpus, timed = job.machine.gpus, [sent for sent in _sent(at_own_batch(trace).primitives) if sent.seconds]
    if gpus == 1 or not timed:
        return Links()
    sized = [
        (sent.seconds, preset, sent.bytes * bus_factor(sent.op, gpus))
        for sent in timed
        if sent.bytes and (preset := _preset_seconds(job, sent.op, sent.bytes))
    ]
    totals = [sum(column) for column in zip(*sized, strict=True)]
    on_links = [span for span in simulate_whole(job).spans if span.track.startswith("link ")]
    speeds, volumes = {}, {}
    for role in ("gradients", "weights"):
        spans = [span for span in on_links if _ROLES.get(span.phase) == role]
        recorded = [sent for sent in timed if sent.role == role]
        sizes = [sent.bytes * bus_factor(sent.op, gpus) for sent in recorded]
        seconds = sum(span.end - span.start for span in spans)
        size = sum(span.bytes * bus_factor(span.name, gpus) for span in spans)
        if recorded and seconds and size:
            volumes[role] = sum(sizes) / size if all(sizes) else 1.0
            speeds[role] = sum(sent.seconds for sent in recorded) / (seconds * volumes[role])
    slowness = speeds.get("gradients") or speeds.get("weights") or 0.0
    phases = [phase for phase, role in _ROLES.items() if role in speeds]
    relative = {phase: speeds[_ROLES[phase]] / slowness for phase in phases}
    return Links(True, slowness, relative, {phase: volumes[_ROLES[phase]] for phase in phases}, *totals)


def reference_of(job: Job) -> Reference | None:
    """Gives the longest of the collectives that the job plays from its trace."""
    longest = max(_sent(job.workload.trace.primitives), key=lambda sent: sent.seconds, default=None)
    if job.machine.gpus == 1 or not (longest and longest.seconds):
        return None
    size = longest.bytes or _USUAL_BYTES
    return Reference(longest.op, size, _preset_seconds(job, longest.op, size))


def with_host_cost(job: Job, trace: Trace, factor: float) -> Job:
    """Multiplies the host time of the recorded strategy's calls. A slow host is slow for the others too."""
    own = _SHARD_CALLS if trace.loop.strategy in ("fsdp", "zero2") else _DDP_CALLS
    names = ("collective", *(_SHARD_CALLS + _DDP_CALLS if factor > 1 else own))
    costs = job.machine.constants
    scaled = {f"{name}_launches": costs[f"{name}_launches"] * factor for name in names}
    return job.with_machine(constants=Group({**costs, **scaled})) if factor != 1 else job


def fit_host_cost(job: Job, trace: Trace) -> float:
    """`job` must have several GPUs. On CPUs and in `trace record`, the host's time includes the exchange."""
    recorded = sum(primitive.host_seconds[0] for primitive in own_primitives(trace, "strategy"))
    if not recorded or trace.origin != "imported" or trace.gpu == "cpu":
        return 1.0
    model = float(job.workload.times(job.batch.size)[0].sum())
    free, usual = (_host_seconds(with_host_cost(job, trace, factor)) for factor in (0.0, 1.0))
    return max(0.0, (model + recorded - free) / (usual - free)) if usual > free else 1.0


def _host_seconds(job: Job) -> float:
    spans = (span for span in simulate_whole(job).spans if span.track.startswith("main thread"))
    return sum(span.end - span.start for span in spans if span.resource == "host")


def fit_loader(job: Job, trace: Trace) -> float | None:
    """If the steps waited for the loader's workers, its period is their length. This factor makes it so."""
    loader, step = job.habits.loader, measured_step(trace)
    waited = sum(primitive.host_seconds[0] for primitive in own_primitives(trace, "loader"))
    if not (loader and loader.workers and loader.sample_seconds and step and waited > _LOADER_BOUND * step):
        return None
    return step / (loader.period_seconds(job.batch.size) * job.batch.accumulation)


def fit_gap(job: Job, trace: Trace) -> UnexplainedTime:
    """The trace's own batch must be the job's."""
    target, count = measured_step(trace), job.batch.accumulation
    waits_for_loader, job = fit_loader(job, trace) is not None, without_workers(job)
    step = simulate(job).step_seconds
    if not target or math.isclose(step, target, rel_tol=_CLOSE) or (waits_for_loader and step < target):
        return UnexplainedTime()
    if step > target:  # copies from the host and a loader without workers do not shrink
        factor = matching_factor(lambda by: job.slowed(by, by, by), target, 0.0, _CLOSE)[0]
        return UnexplainedTime(factor=min(max(factor, _MOST_SHRUNK), 1.0))
    pause, first = 0.0, step
    for _ in range(_TRIES):
        pause += (target - step) / count
        step = simulate(job.with_recorded(pauses=((UNEXPLAINED, pause),))).step_seconds
        if math.isclose(step, target, rel_tol=_CLOSE):
            break
    if trace.world_size == 1 and not own_primitives(trace, "strategy"):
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
    """Adds up the unexplained time that the trace itself holds as primitives."""
    waits = (row for row in own_primitives(trace, owner) if row.name.startswith(UNEXPLAINED))
    return sum(wait.host_seconds[0] + wait.device_seconds[0] for wait in waits)


def _without_peer_waits(trace: Trace) -> Trace:
    primitives = tuple(
        structs.replace(primitive, collective=structs.replace(primitive.collective, peer_wait_seconds=0.0))
        if primitive.collective
        else primitive
        for primitive in trace.primitives
    )
    return structs.replace(trace, primitives=primitives)
