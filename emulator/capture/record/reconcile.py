"""The trace of one batch size. Per-operator times come from traced steps, scaled to match untraced ones."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from msgspec.structs import replace

from emulator.capture.record.loop import period
from emulator.capture.record.step import Step
from emulator.capture.record.timed_tracer import UPLOAD, Section, TimedTracer
from emulator.capture.scaling import with_inferred_scales
from emulator.capture.tracer import compacted
from emulator.costs.kernels import Floats
from emulator.costs.table import HOST_ONLY
from emulator.trace.schema import Loop, Phase, Primitive, Role, Trace

Sections = list[Section | None]
"""The section of each traced primitive, by its id; None in the later micro-batches."""

_ALIKE = 0.7
_QUEUE_DEPTH = 1000
"""About this many launches may be pending before CUDA makes the host wait."""
_PHASES: dict[Section, Phase] = {
    **{"between": "load", "load": "load", "forward": "forward", "loss": "loss", "backward": "backward"},
    **{"optimizer": "optimizer", "zero_grad": "optimizer"},
}


def reconcile(traced: list[Step], untraced: list[Step], timed: list[Step], name: str) -> Trace:
    """Times are per primitive; the caller adds the measurement that they belong to."""
    by_operators = defaultdict(list)
    for step in traced:
        if step.tracer:
            by_operators[tuple(row.name for row in step.tracer.primitives)].append((step, step.tracer))
    # Steps that also log or evaluate are the odd ones out, and the longer.
    alike = by_operators[min(by_operators, key=lambda names: (-len(by_operators[names]), len(names)))]
    step, tracer = alike[0]
    passes = _passes(step, tracer)
    for other in (*traced, *untraced, *timed):
        other.passes = passes
    kept, trace = step.kept(), tracer.trace(name, step.batch)
    sections = [kept[timing.section] for timing in tracer.timings]
    times = np.median([_times(other) for _, other in alike], axis=0)
    _rescale(times, trace, sections, untraced, tracer.engine.asynchronous)

    primitives, left_out = _own_work(trace, tracer, sections, times)
    primitives, synchronizes = _in_step_order(trace, primitives, sections)
    if step.devices > 1:
        primitives = _ready_when_written(primitives)
    primitives = _with_waits(primitives, untraced, left_out, len(sections))
    outputs = [index for index, section in tracer.outputs.items() if kept[section]]
    later = [index for index, section in tracer.inputs.items() if not kept[section]]
    trace = _with_roles(replace(trace, primitives=tuple(primitives)), outputs, later)
    loop = Loop(
        input_on=tracer.input_on,
        sync="step" if synchronizes else "none",
        zero_grad="keep" if step.keeps_gradients else "none",
        loss_in_model=bool(outputs) and all(tracer.tensors[i].elements == 1 for i in outputs),
        accumulation=step.micro_batches,
    )
    trace = with_inferred_scales(compacted(trace))
    ratio = statistics.fmean(_sizes(timed)) / statistics.median(_sizes([other for other, _ in alike]))
    if tracer.engine.asynchronous and ratio != 1:  # kernels were timed on other inputs than the steps
        grown = (
            replace(row, device_seconds=(row.device_seconds[0] * ratio ** row.scale[1],))
            for row in trace.primitives
        )
        trace = replace(trace, primitives=tuple(grown))
    shape = str(step.inputs[0]) if step.inputs else None
    return replace(trace, origin="recorded", input=shape, gpu=tracer.engine.name, loop=loop)


def _passes(step: Step, tracer: TimedTracer) -> int:
    """Several backward passes are gradient accumulation only if they do the same, and no optimizer comes between."""
    reached = {i: set[int]() for i, section in enumerate(step.sections) if section == "backward"}
    for primitive, timing in zip(tracer.primitives, tracer.timings, strict=True):
        if primitive.kind == "accumulate" and timing.section in reached:
            reached[timing.section].update(primitive.writes)
    if any(passes < len(reached) for passes in step.optimizer_steps):
        return len(reached)

    def first_alike(own: set[int]) -> int:
        """A mixture of experts, or a model that drops layers, reaches a few other parameters each time."""
        return next(i for i, other in reached.items() if len(own & other) >= _ALIKE * len(own | other))

    return period([first_alike(gradients) for gradients in reached.values()])


def typical(steps: list[Step]) -> Callable[[list[float]], float]:
    """The median leaves out disturbed steps. Where inputs vary, long steps are no disturbance, and all count."""
    varies = len({step.inputs[0] for step in steps if step.inputs}) > 1
    return statistics.fmean if varies else statistics.median


def _sizes(steps: list[Step]) -> list[int]:
    return [step.inputs[0].size for step in steps if step.inputs] or [1]


def _blocks(primitive: Primitive) -> bool:
    return primitive.kind == "sync" or primitive.name == UPLOAD


def _times(tracer: TimedTracer) -> list[tuple[float, float, float]]:
    """Each primitive's seconds in Python, in dispatch and on the device."""
    rows = []
    for primitive, timing in zip(tracer.primitives, tracer.timings, strict=True):
        call, least = timing.call * timing.share, min(timing.call, tracer.overhead.dispatch) * timing.share
        if tracer.engine.asynchronous:
            device = sum(tracer.engine.kernels.get(timing.number, ())) * timing.share
            rows.append((timing.python, least if _blocks(primitive) else call, device))
        else:
            dispatch = call if primitive.kind in HOST_ONLY else least
            rows.append((timing.python, dispatch, call - dispatch))
    return rows


def _rescale(times: Floats, trace: Trace, sections: Sections, steps: list[Step], asynchronous: bool) -> None:
    """Makes each section take as long as it does when nothing watches it."""
    usual = typical(steps)
    totals = {section: usual([step.total(section) for step in steps]) for section in _PHASES}
    to_usual = usual([step.total(*_PHASES) for step in steps]) / sum(totals.values())
    scaled = slice(2 if asynchronous else 3)  # a kernel takes as long whoever watches
    for section, seconds in totals.items():
        if not (primitives := [row for row in trace.primitives if sections[row.id] == section]):
            continue
        rows = [primitive.id for primitive in primitives]
        times[rows[-1], 0] += 1e-9
        factor = seconds * to_usual / times[rows, scaled].sum()
        launches = sum(primitive.kind not in HOST_ONLY for primitive in primitives)
        if asynchronous and (launches > _QUEUE_DEPTH or any(map(_blocks, primitives))):
            factor = min(factor, 1.0)  # the section's time includes waiting for the GPU
        times[rows, scaled] *= factor


def _own_work(
    trace: Trace, tracer: TimedTracer, sections: Sections, times: Floats
) -> tuple[list[Primitive], float]:
    """The model's primitives with their times, and the seconds that the wrapper's took among them.

    It leaves out the loader, the wrapper and the other replicas, and the backward of all of them.
    """
    own: dict[int | None, Primitive] = {}
    left_out = 0.0
    for primitive, timing in zip(trace.primitives, tracer.timings, strict=True):
        if (section := sections[primitive.id]) not in _PHASES:
            continue
        python, dispatch, device = times[primitive.id].tolist()
        host, partner = python + dispatch, primitive.partner
        if primitive.owner != "model" or (partner is not None and sections[partner] == "strategy"):
            left_out += host + device
            continue
        launches = len(tracer.engine.kernels.get(timing.number, ()))
        own[primitive.id] = replace(
            primitive,
            phase=_PHASES[section],
            partner=partner if partner in own else None,
            host_seconds=(round(host, 9),),
            gil_share=round(python / host, 2) if host and section in ("forward", "loss") else None,
            device_seconds=(round(device, 9),),
            launches=max(1, round(launches * timing.share)) if launches else primitive.launches,
        )
    return list(own.values()), left_out


def _in_step_order(
    trace: Trace, primitives: list[Primitive], sections: Sections
) -> tuple[list[Primitive], bool]:
    """Moves what finishes the previous step to the end, and says whether the host waits there."""

    def finishes(primitive: Primitive) -> bool:
        return primitive.kind == "sync" or any(trace.tensors[i].role == "parameter" for i in primitive.writes)

    last = max((row.id for row in primitives if sections[row.id] == "between" and finishes(row)), default=-1)
    first = min((row.id for row in primitives if row.phase == "backward"), default=0)
    # If the wrapper copied the input, loading is left to be estimated.
    wrapper_loads = any(row.name == UPLOAD and sections[row.id] == "strategy" for row in trace.primitives)
    head, tail, synchronizes = [], [], False
    for primitive in primitives:
        if primitive.phase == "load" and primitive.kind == "sync":
            primitive, synchronizes = replace(primitive, kind="view"), True
        if primitive.id <= last or (primitive.phase == "optimizer" and primitive.id < first):
            tail.append(replace(primitive, phase="optimizer"))
        elif not (wrapper_loads and primitive.phase == "load"):
            head.append(primitive)
    return head + tail, synchronizes


def _ready_when_written(primitives: list[Primitive]) -> list[Primitive]:
    """Under DataParallel, AccumulateGrad runs only after the reduce; on one device it would run at once."""
    written: dict[int, int] = {}
    places: dict[int, float] = {}
    for place, primitive in enumerate(primitives):
        ready = primitive.kind == "accumulate"
        places[primitive.id] = written.get(primitive.reads[0], place) + 0.5 if ready else place
        if primitive.phase == "backward" and not ready:
            written.update(dict.fromkeys(primitive.writes, place))
    return sorted(primitives, key=lambda primitive: places[primitive.id])


def _with_waits(
    primitives: list[Primitive], steps: list[Step], left_out: float, free: int
) -> list[Primitive]:
    """Adds the loader's time and the wrapper's, from id `free` on. A replay needs them; predictions skip them."""
    wait = partial(Primitive, kind="view", device_seconds=(0.0,))
    whole = list(primitives)
    if seconds := statistics.median(step.total("strategy") for step in steps) + left_out:
        end = max(i for i, primitive in enumerate(whole) if primitive.phase == "backward") + 1
        wrapper = wait(free + 1, "wrapper", phase="backward", owner="strategy", host_seconds=(seconds,))
        whole.insert(end, wrapper)
    if seconds := statistics.median(step.total("loader") for step in steps):
        whole.insert(0, wait(free, "DataLoader", phase="load", owner="loader", host_seconds=(seconds,)))
    return whole


def _with_roles(trace: Trace, outputs: list[int], later: list[int]) -> Trace:
    """Labels are what the loss reads, per sample, that the model did not make. `later` are other micro-batches'."""
    tensors = list(trace.tensors)

    def change(indices: Iterable[int], old: Role, new: Role) -> None:
        for index in indices:
            if tensors[index].role == old:
                tensors[index] = replace(tensors[index], role=new)

    labels = {i for row in trace.primitives if row.phase == "loss" for i in row.reads}
    labels -= {i for row in trace.primitives if row.phase == "forward" for i in row.reads}
    labels -= {i for row in trace.primitives if row.phase != "load" for i in row.writes}
    per_sample = (i for i in labels if tensors[i].shape and not tensors[i].elements % trace.batch)
    change(per_sample, "activation", "label")
    change(later, "input", "activation")
    change(outputs, "activation", "output")
    return replace(trace, tensors=tuple(tensors))
