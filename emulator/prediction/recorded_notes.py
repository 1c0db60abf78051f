"""What a prediction from a recording kept of it, and what it replaced, in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from emulator.common.text import plural
from emulator.common.units import format_seconds
from emulator.costs.lifetimes import saved_tensors
from emulator.hardware.recorded import PEERS, WRAPPER
from emulator.hardware.usual import USUAL_NODE_GPUS
from emulator.prediction import recorded_fit as fit
from emulator.prediction.recorded_fit import RecordedStep
from emulator.scenario.completed import Completed
from emulator.strategies.job import AsRecorded, Job
from emulator.trace.schema import UNEXPLAINED, Trace
from emulator.transforms.measured import at_own_batch

_NOTICED = 0.05
"""A smaller share of the step is not worth a warning."""
_FAR_BELOW = 3.0
_WAITS = {
    UNEXPLAINED: "has no cause that the recording shows. It stays as `{}`, whatever the GPU or the batch size",
    PEERS: "was spent waiting for slower ranks. It stays as `{}`, and no link shortens it",
    WRAPPER: "is work of the recorded strategy that is not simulated. It stays as `{}`, whatever the link",
}


def about_gap(trace: Trace, waits: Mapping[str, float], factor: float) -> Iterator[str]:
    step, spread = fit.measured_step(trace), at_own_batch(trace).measurements[0].step_spread
    for name, seconds in waits.items():
        # The step that was kept differs from the median one by about as much as steps differ anyway.
        if step and seconds > max(_NOTICED, min(1.5 * spread, 3 * _NOTICED)) * step:
            share = f"{format_seconds(seconds)} of the recorded step of {format_seconds(step)}"
            yield f"{share} {_WAITS[name].format(name)}."
    if factor < 1 - _NOTICED:
        yield (
            f"Simulated as they are, the recorded operators take longer than the recorded step of "
            f"{format_seconds(step)}, so all times were shortened by {1 - factor:.0%} to match it."
        )


def about_links(recording: RecordedStep, job: Job, same_link: bool) -> Iterator[str]:
    links, then = recording.links, recording.job.machine
    if job.machine.gpus == 1:
        return
    if recording.shares_network(job):
        if recording.reference:
            yield (
                "The recording does not say which of the model's own collectives crossed a network, or which "
                "network. They keep their recorded times, whatever --network says."
            )
    elif same_link and then.gpus > USUAL_NODE_GPUS:
        yield (
            f"The recording does not say what its nodes were, so its {then.gpus:,} GPUs are shown as one node, "
            "at the speed that was measured."
        )
    elif then.gpus <= USUAL_NODE_GPUS and links.seconds > _FAR_BELOW * links.preset_seconds:
        kept = same_link or not links.slowness
        yield (
            f"The recorded collectives took {format_seconds(links.seconds)}, as on a link of "
            f"{links.bus_bytes / links.seconds / 1e9:.3g} GB/s, where the preset for "
            f"{then.interconnect.description} takes {format_seconds(links.preset_seconds)}. "
            f"{'Predictions keep that slowness' if kept else 'Another link is taken to be free of that'}. "
            "The run may have crossed a network, lacked peer-to-peer copies, or waited for its other ranks; "
            "`gpu-emulator calibrate` measures the link alone."
        )


def replaced(recording: RecordedStep, job: Job, full: Completed, same_link: bool) -> Iterator[str]:
    """Names the parts of the recording that this job estimates instead."""
    then, trace, parts = recording.scenario, full.sources.trace, []

    def note(name: str, seconds: float, by: str) -> None:
        if seconds > _NOTICED / 5 * fit.measured_step(trace):
            parts.append(f"its {name} ({format_seconds(seconds)}) by {by}")

    sent = [row for row in at_own_batch(trace).primitives if row.collective]
    if recording.shares_network(job):
        sent = [row for row in sent if row.owner != "model" and not isinstance(job.strategy, AsRecorded)]
    if job.machine.gpus > 1:
        seconds = sum(row.device_seconds[0] for row in sent)
        if not same_link:
            note("collectives", seconds, "this link's")
        elif (full.gpus, full.nodes, full.strategy) != (then.gpus, then.nodes, then.strategy):
            note("collectives", seconds, "those of these GPUs and this strategy, on the recorded link")
    for phase, name, field in (
        ("optimizer", "optimizer step", "optimizer"),
        ("load", "input copy", "input_on"),
    ):
        if getattr(trace.loop, field) not in (None, getattr(full, field)):
            rows = [row for row in fit.own_primitives(trace, "model") if row.phase == phase]
            host = sum(row.host_seconds[0] for row in rows)
            device = sum(row.device_seconds[0] for row in rows)
            note(name, max(host, device), "an estimate")
    if parts:
        yield (
            f"This starts from the recorded step of {format_seconds(fit.measured_step(trace))} on "
            f"{plural(trace.world_size, 'GPU')}, and replaces {' and '.join(parts)}."
        )


def about_the_rest(recording: RecordedStep, job: Job, trace: Trace) -> Iterator[str]:
    if isinstance(job.strategy, AsRecorded):
        cause = "The ranks share one model" if trace.shares_model else "The parameters' sizes are unknown"
        yield f"{cause}, so the step is played with its recorded collectives, and DDP's options have no effect."
    unmeasured = not any(measurement.peak_memory_bytes for measurement in trace.measurements)
    if trace.origin == "imported" and unmeasured:
        if job.machine.recorded.memory and not job.workload.weights.trained:
            yield "Memory is a lower bound: the profile shows what a step allocates, but not the weights."
        elif not job.machine.recorded.memory and len(saved_tensors(job.workload.table)):
            yield (
                "Memory is a lower bound, and so the largest batch may not fit: it is worked out from shapes, "
                "which miss what custom and compiled operators keep. Profile with profile_memory=True."
            )
    loader, step = recording.job.habits.loader, fit.measured_step(trace)
    if loader and loader.workers and loader == job.habits.loader and recording.loader_factor == 1:
        period = loader.period_seconds(recording.job.batch.size) * recording.job.batch.accumulation
        if step and period > (1 + _NOTICED) * step:
            yield (
                f"The recorded steps of {format_seconds(step)} used batches that were ready beforehand. In the "
                f"long run the loader's workers set the pace, at {format_seconds(period)}."
            )
