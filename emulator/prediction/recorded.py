"""A prediction from a recording starts from what was measured: for the recorded set-up, it is that."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from functools import lru_cache

import numpy as np
from msgspec import structs

from emulator.costs.constants import Constants
from emulator.hardware.calibration import Calibration
from emulator.hardware.recorded import PEERS, WRAPPER, Recorded
from emulator.hardware.usual import USUAL_NODE_GPUS
from emulator.prediction import recorded_fit as fit
from emulator.prediction import recorded_notes as notes
from emulator.prediction.memory import fit_memory
from emulator.prediction.recorded_fit import RecordedStep
from emulator.scenario.build import build_job
from emulator.scenario.defaults import complete
from emulator.scenario.fields import Scenario
from emulator.scenario.sources import known_gpu
from emulator.strategies.job import AsRecorded, Job
from emulator.trace.schema import UNEXPLAINED, Trace
from emulator.transforms.measured import batch_distance

_UNKNOWN_SPREAD = 0.5
"""Time without a known cause may be gone under other conditions, or twice as long."""
_CONDITIONS = ("gpu", "precision", "input", "compile")


@dataclass(frozen=True)
class Start:
    job: Job
    link_basis: str | None = None
    """If the recording gives the link's speed."""
    spread: float = 0.0
    """Of the step's log: from carrying time that has no known cause over to other conditions."""
    warnings: tuple[str, ...] = ()


def start_from_recording(
    job: Job, full: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants
) -> Start:
    if not trace.measurements:
        return Start(job)
    gpu = known_gpu(trace.gpu, calibration)
    recording = _recording(
        trace,
        gpu.name if gpu else full.gpu,
        None if trace.parameters else full.params,
        None if known_gpu(trace.gpu or full.gpu) else calibration,  # only to know its card
        constants,
    )
    same_link, same_strategy = (
        _same_link(job, recording.job, calibration),
        full.strategy == recording.scenario.strategy,
    )
    job = fit.with_host_cost(job, trace, recording.host_cost)
    job = _with_links(job, recording.links, same_link, same_strategy)
    if (loader := job.habits.loader) and full.loader_ms_per_sample == trace.loop.loader_ms_per_sample:
        job = job.with_habits(
            loader=replace(loader, sample_seconds=loader.sample_seconds * recording.loader_factor)
        )
    gap = _gap_at(recording, trace, job.device_batch)
    job = _with_gap(job, recording, gap)

    several, step, recorded = job.machine.gpus > 1, fit.measured_step(trace), job.machine.recorded
    waits = {UNEXPLAINED: 0.0, **dict(recorded.pauses), PEERS: recorded.peer_seconds}
    waits[UNEXPLAINED] += fit.unexplained_seconds(trace, "model")
    waits = {name: seconds * recording.job.batch.accumulation for name, seconds in waits.items()}
    doublings = abs(math.log2(job.machine.gpus / trace.world_size))
    changed = any(getattr(full, name) != getattr(recording.scenario, name) for name in _CONDITIONS)
    changed |= several and not same_strategy
    distance = min(1.0, changed + doublings + batch_distance(trace, job.device_batch))
    unsure = min(1.0, sum(waits.values()) / step + 1 - gap.factor) if step else 0.0
    measured_link = same_link and several and job.machine.node_count == 1 and recording.links.timed
    return Start(
        job,
        ("extrapolated" if doublings else "measured") if measured_link else None,
        _UNKNOWN_SPREAD * unsure * distance,
        (
            *notes.about_gap(trace, waits, gap.factor),
            *notes.about_links(recording, job, same_link),
            *notes.replaced(recording, job, full, trace, same_link),
            *notes.about_the_rest(recording, job, trace),
        ),
    )


@lru_cache(maxsize=64)
def _recording(
    trace: Trace, gpu: str | None, params: int | None, calibration: Calibration | None, constants: Constants
) -> RecordedStep:
    """A recording does not say what its nodes were, so all its GPUs are taken for one node."""

    def built(batch: int, gpus: int = trace.world_size) -> tuple[Scenario, Job]:
        asked = Scenario(
            trace=trace, gpu=gpu, params=params, gpus=gpus, nodes=1, compile=trace.loop.compile or "no"
        )
        full = complete(
            replace(asked, batch_per_gpu=batch) if trace.batch_known else asked, trace, calibration
        )[0]
        return full, build_job(full, trace, calibration, constants)

    scenario, plain = built(trace.batch)
    links, host_cost = fit.fit_links(plain, trace), 1.0
    if plain.workload.weights.trained and not isinstance(plain.strategy, AsRecorded):
        joined = plain if trace.world_size > 1 or not trace.loop.strategy else built(trace.batch, 2)[1]
        host_cost = fit.fit_host_cost(joined, trace) if joined.machine.gpus > 1 else 1.0
    reference = fit.reference_of(_with_links(plain, links))

    gaps, memory = [], None
    for measured in trace.measurements:
        job = _with_links(fit.with_host_cost(built(measured.batch)[1], trace, host_cost), links)
        job = job.with_machine(recorded=replace(job.machine.recorded, reference=reference))
        own = trace if measured.batch == trace.batch else structs.replace(trace, batch=measured.batch)
        gaps.append(fit.fit_gap(job, own))
        memory = fit_memory(job, measured) or memory
    loader_factor = fit.fit_loader(plain, trace) or 1.0
    return RecordedStep(scenario, plain, links, reference, host_cost, loader_factor, tuple(gaps), memory)


def _same_link(job: Job, recorded: Job, calibration: Calibration | None) -> bool:
    """Whether the job runs on the link that the recording measured, as far as that can be told."""
    if recorded.machine.gpus > USUAL_NODE_GPUS >= job.machine.node_gpus:
        return False  # what it measured was most likely a network
    own, then = job.machine.interconnect, recorded.machine.interconnect
    backends = {getattr(each.strategy, "backend", "nccl") for each in (job, recorded)}
    same = own.link == then.link or own.description == then.description
    # A calibration that only adjusts the preset adjusts the recorded link instead.
    remeasured = own.link_calibrated and (
        own.link_basis != "preset" or bool(calibration and calibration.runs)
    )
    return same and not remeasured and (len(backends) == 1 or own.on_cpus)


def _with_links(job: Job, links: fit.Links, same_link: bool = True, same_strategy: bool = True) -> Job:
    traffic = dict(links.volumes if same_strategy else ())
    if same_link and links.slowness:
        traffic = {phase: speed * traffic.get(phase, 1.0) for phase, speed in links.speeds}
        job = job.with_machine(link_factor=job.machine.link_factor * links.slowness)
    return job.with_machine(recorded=replace(job.machine.recorded, traffic=tuple(traffic.items())))


def _gap_at(recording: RecordedStep, trace: Trace, batch: int) -> fit.UnexplainedTime:
    batches, columns = (
        [measurement.batch for measurement in trace.measurements],
        zip(*map(astuple, recording.gaps), strict=True),
    )
    return fit.UnexplainedTime(*(float(np.interp(batch, batches, column)) for column in columns))


def _with_gap(job: Job, recording: RecordedStep, gap: fit.UnexplainedTime) -> Job:
    machine, reference = job.machine, recording.reference
    if reference and recording.shares_network(job):
        seconds = machine.traffic(reference.op, reference.bytes, machine.nodes.everyone).seconds
        reference = reference._replace(seconds=seconds)
    several = machine.gpus > 1
    pauses = {
        UNEXPLAINED: gap.unexplained if several else gap.alone,
        WRAPPER: gap.wrapper * (several == (recording.job.machine.gpus > 1)),
    }
    recorded = Recorded(
        tuple(each for each in pauses.items() if each[1]),
        gap.peers * several,
        machine.recorded.traffic,
        reference,
        recording.memory if job.workload.gpu.is_cpu == recording.job.workload.gpu.is_cpu else None,
    )
    return job.with_machine(recorded=recorded).slowed(gap.factor, gap.factor, gap.factor)
