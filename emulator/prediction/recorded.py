"""A prediction from a recording starts from what was measured: for the recorded set-up, it is that."""

from __future__ import annotations

import math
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
from emulator.prediction.setup import Setup
from emulator.prediction.spreads import transfer_spread
from emulator.scenario.build import build_job
from emulator.scenario.completed import Completed
from emulator.scenario.defaults import complete, default_precision
from emulator.scenario.fields import Scenario
from emulator.scenario.gpu import known_gpu
from emulator.strategies.job import AsRecorded, Job
from emulator.trace.schema import UNEXPLAINED, Trace
from emulator.transforms.measured import batch_distance

_UNKNOWN_SPREAD = 0.5
"""Time without a known cause may be gone under other conditions, or twice as long."""
_CONDITIONS = ("gpu", "precision", "input", "compile")


def with_recording(setup: Setup) -> Setup:
    """Corrects a setup by what its trace measured, if anything."""
    full, trace, calibration, spread = setup.scenario, setup.trace, setup.calibration, setup.constants.spread
    if not trace.measurements:
        return setup
    gpu = full.sources.recorded_gpu
    card = None if known_gpu(trace.gpu or full.gpu) else calibration  # only to know its card
    recording = _recording(trace, gpu.name, None if trace.parameters else full.params, card, setup.constants)
    same_link = _same_link(setup.job, recording.job, calibration)
    same_strategy = full.strategy == recording.scenario.strategy
    job = fit.with_host_cost(setup.job, trace, recording.host_cost)
    job = _with_links(job, recording.links, same_link, same_strategy)
    if (loader := job.habits.loader) and full.loader_ms_per_sample == trace.loop.loader_ms_per_sample:
        job = job.with_habits(loader=loader.taking(loader.sample_seconds * recording.loader_factor))
    gap = _gap_at(recording, trace, job.device_batch)
    job = _with_gap(job, recording, gap)

    step, recorded = fit.measured_step(trace), job.machine.recorded
    waits = {UNEXPLAINED: 0.0, **dict(recorded.pauses), PEERS: recorded.peer_seconds}
    waits[UNEXPLAINED] += fit.unexplained_seconds(trace, "model")
    waits = {name: seconds * recording.job.batch.accumulation for name, seconds in waits.items()}
    doublings, batches = abs(math.log2(full.gpus / trace.world_size)), batch_distance(trace, job.device_batch)
    changed = any(getattr(full, name) != getattr(recording.scenario, name) for name in _CONDITIONS)
    distance = min(1.0, (changed or (full.gpus > 1 and not same_strategy)) + doublings + batches)
    unsure = min(1.0, sum(waits.values()) / step + 1 - gap.factor) if step else 0.0

    precision = default_precision(trace, gpu)
    timed = Scenario(gpu=gpu.name, precision=precision, input=trace.input, layout=trace.layout)
    carried = math.hypot(transfer_spread(timed, full, spread), spread["batch_doubling"] * batches)
    is_beyond = {"compute": bool(carried), "host": full.sources.crosses_devices}
    if same_link and full.gpus > 1 and full.nodes == 1 and recording.links.timed:
        is_beyond["link"] = bool(doublings)
    return structs.replace(
        setup,
        job=job,
        basis=setup.basis
        | {part: "extrapolated" if beyond else "measured" for part, beyond in is_beyond.items()},
        link_recorded="link" in is_beyond,
        device_spread=math.hypot(setup.device_spread, carried),
        unexplained_spread=math.hypot(_UNKNOWN_SPREAD * unsure * distance, setup.unexplained_spread),
        warnings=(
            *notes.about_gap(trace, waits, gap.factor),
            *notes.about_links(recording, job, same_link),
            *notes.replaced(recording, job, full, same_link),
            *notes.about_the_rest(recording, job, trace),
        ),
    )


@lru_cache(maxsize=64)
def _recording(
    trace: Trace, gpu: str, params: int | None, calibration: Calibration | None, constants: Constants
) -> RecordedStep:
    """A recording does not say what its nodes were, so all its GPUs are taken for one node."""
    fields = {"trace": trace, "gpu": gpu, "params": params, "calibration": calibration, "nodes": 1}

    def built(batch: int, gpus: int = trace.world_size) -> tuple[Completed, Job]:
        size, compiled = batch if trace.batch_known else None, trace.loop.compile or "no"
        full = complete(Scenario(**fields, gpus=gpus, batch_per_gpu=size, compile=compiled))
        return full, build_job(full, constants)

    scenario, plain = built(trace.batch)
    links, host_cost = fit.fit_links(plain, trace), 1.0
    if plain.workload.weights.trained and not isinstance(plain.strategy, AsRecorded):
        joined = plain if trace.world_size > 1 or not trace.loop.strategy else built(trace.batch, 2)[1]
        host_cost = fit.fit_host_cost(joined, trace) if joined.machine.gpus > 1 else 1.0
    reference = fit.reference_of(_with_links(plain, links))

    gaps, memory = [], None
    for measured in trace.measurements:
        job = _with_links(fit.with_host_cost(built(measured.batch)[1], trace, host_cost), links)
        job = job.with_recorded(reference=reference)
        own = trace if measured.batch == trace.batch else structs.replace(trace, batch=measured.batch)
        gaps.append(fit.fit_gap(job, own))
        memory = fit_memory(job, measured) or memory
    loader_factor = fit.fit_loader(plain, trace) or 1.0
    return RecordedStep(scenario, plain, links, reference, host_cost, loader_factor, tuple(gaps), memory)


def _same_link(job: Job, recorded: Job, calibration: Calibration | None) -> bool:
    """Tells whether the job runs on the link that the recording measured, as far as that can be told."""
    if recorded.machine.gpus > USUAL_NODE_GPUS >= job.machine.node_gpus:
        return False  # what it measured was most likely a network
    own, then = job.machine.interconnect, recorded.machine.interconnect
    backends = {getattr(strategy, "backend", "nccl") for strategy in (job.strategy, recorded.strategy)}
    same = own.link == then.link or own.description == then.description
    # A calibration that only adjusts the preset adjusts the recorded link instead.
    more_than_adjusts = own.link_basis != "preset" or (calibration and calibration.runs)
    return same and not (own.link_calibrated and more_than_adjusts) and (len(backends) == 1 or own.on_cpus)


def _with_links(job: Job, links: fit.Links, same_link: bool = True, same_strategy: bool = True) -> Job:
    traffic = links.volumes if same_strategy else {}
    if same_link and links.slowness:
        traffic = {phase: speed * traffic.get(phase, 1.0) for phase, speed in links.speeds.items()}
        job = job.with_machine(link_factor=job.machine.link_factor * links.slowness)
    return job.with_recorded(traffic=tuple(traffic.items()))


def _gap_at(recording: RecordedStep, trace: Trace, batch: int) -> fit.UnexplainedTime:
    batches, columns = [measured.batch for measured in trace.measurements], zip(*recording.gaps, strict=True)
    return fit.UnexplainedTime(*(float(np.interp(batch, batches, column)) for column in columns))


def _with_gap(job: Job, recording: RecordedStep, gap: fit.UnexplainedTime) -> Job:
    machine, reference = job.machine, recording.reference
    if reference and recording.shares_network(job):
        seconds = machine.traffic(reference.op, reference.bytes, machine.nodes.everyone).seconds
        reference = structs.replace(reference, seconds=seconds)
    several = machine.gpus > 1
    pauses = {
        UNEXPLAINED: gap.unexplained if several else gap.alone,
        WRAPPER: gap.wrapper * (several == (recording.job.machine.gpus > 1)),
    }
    recorded = Recorded(
        tuple((name, seconds) for name, seconds in pauses.items() if seconds),
        gap.peers * several,
        machine.recorded.traffic,
        reference,
        recording.memory if job.workload.gpu.is_cpu == recording.job.workload.gpu.is_cpu else None,
    )
    return job.with_machine(recorded=recorded).slowed(gap.factor, gap.factor, gap.factor)
