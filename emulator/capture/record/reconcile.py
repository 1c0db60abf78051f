"""The trace of one batch size. Per-operator times come from traced steps, scaled to match untraced ones."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from emulator.capture.record.iterations import period
from emulator.capture.record.loop_watch import Section
from emulator.capture.record.timed_tracer import UPLOAD, TimedTracer
from emulator.capture.scaling import with_inferred_scales
from emulator.capture.tracer import compacted
from emulator.costs.table import HOST_ONLY
from emulator.trace.inputs import InputShape
from emulator.trace.schema import Loop, Phase, Primitive, Trace

Purpose = Literal["warm-up", "traced", "drained", "timed"]
"""A drained step waits for the GPU between its sections, so that their times are the host's alone."""

_ALIKE = 0.7
_QUEUE_DEPTH = 1000
"""About this many launches may be pending before CUDA makes the host wait."""
_PHASES: dict[Section, Phase] = {
    **{"between": "load", "load": "load", "forward": "forward", "loss": "loss", "backward": "backward"},
    **{"optimizer": "optimizer", "zero_grad": "optimizer"},
}


@dataclass
class Step:
    """From the end of one optimizer step to the end of the next."""

    purpose: Purpose
    start: object = None
    end: object = None
    sections: list[Section] = field(default_factory=lambda: ["between"])
    seconds: list[float] = field(default_factory=list)
    tracer: TimedTracer | None = None
    batch: int = 0
    devices: int = 1
    main_model: object = None
    inputs: list[InputShape] = field(default_factory=list)
    """Of the main model: one for each backward pass, at most."""
    caution: str | None = None
    keeps_gradients: bool = False
    optimizer_steps: list[int] = field(default_factory=list)
    """For each optimizer that stepped before the last: the backward passes until then."""
    passes: int = 1
    """Backward passes per micro-batch; a GAN has several. Only a traced step can tell."""

    @property
    def micro_batches(self) -> int:
        return max(1, self.sections.count("backward") // self.passes)

    def kept(self) -> list[Section | None]:
        """The sections of the first micro-batch and of the optimizer; None for the later micro-batches."""
        kept: list[Section | None] = list(self.sections)
        passes = [i for i, each in enumerate(kept) if each == "backward"]
        end = passes[: self.passes][-1]
        kept[end + 1 : passes[-1] + 1] = [None] * (passes[-1] - end)
        last = max((i for i, each in enumerate(kept) if each == "forward"), default=0)
        return ["forward" if each == "loss" and i < last else each for i, each in enumerate(kept)]

    def total(self, *sections: Section) -> float:
        return sum(time for each, time in zip(self.kept(), self.seconds, strict=True) if each in sections)


def reconcile(traced: list[Step], untraced: list[Step], timed: list[Step], name: str) -> Trace:
    """Times are per primitive; the caller adds the measurement that they belong to."""
    tracers = [each.tracer for each in traced if each.tracer]
    names = [tuple(each.name for each in tracer.primitives) for tracer in tracers]
    # Steps that also log or evaluate are the odd ones out, and the longer.
    usual = min(names, key=lambda each: (-names.count(each), len(each)))
    step, tracer = traced[names.index(usual)], tracers[names.index(usual)]
    passes = _passes(step, tracer)
    for one in (*traced, *untraced, *timed):
        one.passes = passes
    alike = [i for i, own in enumerate(names) if own == usual]
    times = np.median([_times(tracers[i]) for i in alike], axis=0)
    kept = step.kept()
    sections = [kept[each.section] for each in tracer.timings]
    trace = tracer.trace(name, step.batch)
    ours = _own_work(trace, sections)
    _rescale(times, trace, sections, untraced, tracer.engine.asynchronous)

    primitives = []
    for each, section, timing, row in zip(
        trace.primitives, sections, tracer.timings, times.tolist(), strict=True
    ):
        if section is None or each.id not in ours:
            continue
        python, dispatch, device = row
        share = round(python / (python + dispatch), 2) if python + dispatch else None
        launches = len(tracer.engine.kernels.get(timing.number, ()))
        primitives.append(
            replace(
                each,
                phase=_PHASES[section],
                partner=each.partner if each.partner in ours else None,
                host_seconds=(round(python + dispatch, 9),),
                gil_share=share if section in ("forward", "loss") else None,
                device_seconds=(round(device, 9),),
                launches=max(1, round(launches * timing.share)) if launches else each.launches,
            )
        )
    primitives, synchronizes = _in_step_order(trace, primitives, sections)
    if step.devices > 1:
        primitives = _ready_when_written(primitives)
    left_out = sum(times[i].sum() for i, each in enumerate(sections) if each in _PHASES and i not in ours)
    primitives = _with_waits(primitives, untraced, float(left_out), len(sections))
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
    ratio = statistics.fmean(_sizes(timed)) / statistics.median(_sizes([traced[i] for i in alike]))
    if tracer.engine.asynchronous and ratio != 1:  # kernels were timed on other inputs than the steps
        grown = (
            replace(p, device_seconds=(p.device_seconds[0] * ratio ** p.scale[1],)) for p in trace.primitives
        )
        trace = replace(trace, primitives=tuple(grown))
    shape = str(step.inputs[0]) if step.inputs else None
    return replace(trace, origin="recorded", input=shape, gpu=tracer.engine.name, loop=loop)


def _passes(step: Step, tracer: TimedTracer) -> int:
    """Several backward passes are gradient accumulation only if they do the same, and no optimizer comes between."""
    reached: dict[int, set[int]] = {i: set() for i, each in enumerate(step.sections) if each == "backward"}
    for each, timing in zip(tracer.primitives, tracer.timings, strict=True):
        if each.kind == "accumulate" and timing.section in reached:
            reached[timing.section].update(each.writes)
    if any(each < len(reached) for each in step.optimizer_steps):
        return len(reached)
    # A mixture of experts, or a model that drops layers, reaches a few other parameters each time.
    passes = list(reached.values())
    return period(
        [
            next(i for i, one in enumerate(passes) if len(one & each) >= _ALIKE * len(one | each))
            for each in passes
        ]
    )


def typical(steps: list[Step]) -> Callable[[list[float]], float]:
    """The median leaves out disturbed steps. Where inputs vary, long steps are no disturbance, and all count."""
    return (
        statistics.fmean if len({step.inputs[0] for step in steps if step.inputs}) > 1 else statistics.median
    )


def _sizes(steps: list[Step]) -> list[int]:
    """Of the inputs of their first micro-batches."""
    return [each.inputs[0].size for each in steps if each.inputs] or [1]


def _times(tracer: TimedTracer) -> NDArray[np.float64]:
    """Per primitive: seconds in Python, in dispatch and on the device."""
    rows = []
    for each, timing in zip(tracer.primitives, tracer.timings, strict=True):
        call, least = timing.call * timing.share, tracer.overhead.dispatch * timing.share
        if tracer.engine.asynchronous:
            waits = each.kind == "sync" or each.name == UPLOAD
            device = sum(tracer.engine.kernels.get(timing.number, ())) * timing.share
            rows.append((timing.python, min(call, least) if waits else call, device))
        else:
            dispatch = call if each.kind in HOST_ONLY else min(call, least)
            rows.append((timing.python, dispatch, call - dispatch))
    return np.array(rows)


def _own_work(trace: Trace, sections: list[Section | None]) -> set[int]:
    """Leaves out the loader, the wrapper and the other replicas, and the backward of all of them."""
    return {
        each.id
        for each, section in zip(trace.primitives, sections, strict=True)
        if section in _PHASES
        and each.owner == "model"
        and (each.partner is None or sections[each.partner] != "strategy")
    }


def _rescale(
    times: NDArray[np.float64],
    trace: Trace,
    sections: list[Section | None],
    steps: list[Step],
    asynchronous: bool,
) -> None:
    """Makes each section take as long as it does when nothing watches it."""
    usual = typical(steps)
    totals = {each: usual([step.total(each) for step in steps]) for each in _PHASES}
    to_usual = usual([step.total(*_PHASES) for step in steps]) / sum(totals.values())
    scaled = slice(2 if asynchronous else 3)  # a kernel takes as long whoever watches
    for section, seconds in totals.items():
        rows = [i for i, each in enumerate(sections) if each == section]
        if not rows:
            continue
        times[rows[-1], 0] += 1e-9
        factor = seconds * to_usual / times[rows, scaled].sum()
        primitives = [trace.primitives[i] for i in rows]
        launches = sum(each.kind not in HOST_ONLY for each in primitives)
        if asynchronous and (
            launches > _QUEUE_DEPTH or any(p.kind == "sync" or p.name == UPLOAD for p in primitives)
        ):
            factor = min(factor, 1.0)  # the section's time includes waiting for the GPU
        times[rows, scaled] *= factor


def _in_step_order(
    trace: Trace, primitives: list[Primitive], sections: list[Section | None]
) -> tuple[list[Primitive], bool]:
    """Moves what finishes the previous step to the end, and says whether the host waits there."""
    before = [each for each in primitives if each.phase == "load"]
    finishing = [
        each.id
        for each in before
        if sections[each.id] == "between"
        and (each.kind == "sync" or any(trace.tensors[i].role == "parameter" for i in each.writes))
    ]
    last = max(finishing, default=-1)
    first = min((each.id for each in primitives if each.phase == "backward"), default=0)
    head, tail = [], []
    for each in primitives:
        if each.phase == "load" and each.kind == "sync":
            each = replace(each, kind="view")
        if each.id <= last or (each.phase == "optimizer" and each.id < first):
            tail.append(replace(each, phase="optimizer"))
        else:
            head.append(each)
    if any(each.name == UPLOAD and sections[each.id] == "strategy" for each in trace.primitives):
        head = [
            each for each in head if each.phase != "load"
        ]  # the wrapper copied the input, so it is estimated
    return head + tail, any(each.kind == "sync" for each in before)


def _ready_when_written(primitives: list[Primitive]) -> list[Primitive]:
    """Under DataParallel, AccumulateGrad runs only after the reduce; on one device it would run at once."""
    written: dict[int, int] = {}
    places = []
    for place, each in enumerate(primitives):
        if each.kind == "accumulate":
            places.append(written.get(each.reads[0], place) + 0.5)
        else:
            places.append(place)
            written.update(dict.fromkeys(each.writes if each.phase == "backward" else (), place))
    return [primitives[i] for i in sorted(range(len(primitives)), key=places.__getitem__)]


def _with_waits(
    primitives: list[Primitive], steps: list[Step], left_out: float, free_id: int
) -> list[Primitive]:
    """The loader's time and the wrapper's, one primitive each. A replay needs them; predictions skip them."""
    loading = statistics.median(each.total("loader") for each in steps)
    wrapping = statistics.median(each.total("strategy") for each in steps) + left_out
    loader = Primitive(free_id, "DataLoader", "view", "load", owner="loader", host_seconds=(loading,))
    wrapper = Primitive(
        free_id + 1, "wrapper", "view", "backward", owner="strategy", host_seconds=(wrapping,)
    )
    end = max(i for i, each in enumerate(primitives) if each.phase == "backward") + 1
    before, after = (
        [replace(each, device_seconds=(0.0,))] if each.host_seconds[0] else [] for each in (loader, wrapper)
    )
    return before + primitives[:end] + after + primitives[end:]


def _with_roles(trace: Trace, outputs: list[int], later: list[int]) -> Trace:
    """Labels are what the loss reads, per sample, that the model did not make. `later` are other micro-batches'."""
    touched: dict[Phase, set[int]] = defaultdict(set)
    made: set[int] = set()
    for each in trace.primitives:
        touched[each.phase].update(each.reads)
        made.update(each.writes if each.phase != "load" else ())
    tensors = list(trace.tensors)
    for index in touched["loss"] - touched["forward"] - made:
        if (
            tensors[index].role == "activation"
            and tensors[index].shape
            and not tensors[index].elements % trace.batch
        ):
            tensors[index] = replace(tensors[index], role="label")
    for index in later:
        if tensors[index].role == "input":
            tensors[index] = replace(tensors[index], role="activation")
    for index in outputs:
        if tensors[index].role == "activation":
            tensors[index] = replace(tensors[index], role="output")
    return replace(trace, tensors=tuple(tensors))
