"""Joins the traces of several calls, of one model or of several, in the order in which they ran."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from emulator.capture.record.sizes import rescaled
from emulator.capture.tracer import compacted
from emulator.live.jobs import CallJob
from emulator.live.weights import Upkeep
from emulator.trace.inputs import size_ratio
from emulator.trace.schema import FIXED, Module, Parameter, Primitive, Tensor, Trace
from emulator.transforms.editor import swapped
from emulator.transforms.layout import with_layout
from emulator.transforms.precision import with_precision


class PassEvent(NamedTuple):
    model: int
    timed: CallJob
    since_forward: int = 0
    """For a backward pass: how many events ago its forward was."""


def joined(events: Sequence[PassEvent], main: int, upkeep: Upkeep, accumulation: int) -> Trace:
    """`main` is the place of the forward pass whose batch and input become the whole's."""
    traces = {timed: _as_called(timed) for timed in dict.fromkeys(event.timed for event in events)}
    names = {event.model: traces[event.timed].name for event in events}
    prefixes = {
        model: f"{name.lower()}{i}" * (len(names) > 1) for i, (model, name) in enumerate(names.items())
    }
    trained = {place - event.since_forward for place, event in enumerate(events) if event.since_forward}
    whole, calls = _Whole(several=len(names) > 1), dict[int, _Call]()
    for place, event in enumerate(events):
        if event.since_forward:
            whole.play(calls[place - event.since_forward], "backward")
        else:
            calls[place] = whole.adopt(
                traces[event.timed], prefixes[event.model], place == main, place in trained
            )
            whole.play(calls[place], "forward", *["loss"] * (place in trained))
    whole.add_upkeep(upkeep, accumulation)
    trace = replace(
        traces[events[main].timed],
        name=" + ".join(names.values()),
        modules=tuple(whole.modules.values()),
        parameters=tuple(whole.parameters.values()),
        buffers=tuple(whole.buffers.values()),
        tensors=tuple(whole.tensors),
        primitives=tuple(whole.primitives),
        warnings=tuple(dict.fromkeys(note for part in traces.values() for note in part.warnings)),
    )
    return compacted(trace)


def _as_called(timed: CallJob) -> Trace:
    asked, trace = timed.scenario, timed.trace
    trace = with_precision(trace, asked.precision) if asked.precision else trace
    trace = with_layout(trace, asked.layout) if asked.layout else trace
    size = size_ratio(asked.input, trace.input)
    return replace(rescaled(trace, timed.job.device_batch / trace.batch, size), input=asked.input)


_Call = tuple[list[Primitive], dict[int | None, int]]
"""One call's primitives, on the whole's tensors, and the ids in the whole of those that have been played."""


class _Whole:
    def __init__(self, several: bool) -> None:
        self.modules = {"": Module("", "ModuleDict")} if several else {}
        self.parameters: dict[str, Parameter] = {}
        self.buffers: dict[str, Parameter] = {}
        self.tensors: list[Tensor] = []
        self.primitives: list[Primitive] = []
        self._accumulated: set[int] = set()

    def adopt(self, trace: Trace, prefix: str, main: bool, trained: bool) -> _Call:
        """Calls of one model share its weights and gradients. Only the main call's input comes from the host."""

        def path(inner: str) -> str:
            return f"{prefix}.{inner}".strip(".")

        new = {i: len(self.tensors) + i for i in range(len(trace.tensors))}
        for tensor in trace.tensors:
            inner = tensor.role in ("input", "label", "output") and not main
            self.tensors.append(replace(tensor, role="activation") if inner else tensor)
        for module in trace.modules:
            self.modules[path(module.path)] = replace(module, path=path(module.path))
        for known, weights in ((self.parameters, trace.parameters), (self.buffers, trace.buffers)):
            for weight in weights:
                name, unused = path(weight.name), weight.unused and trained
                first = replace(weight, name=name, tensor=new[weight.tensor], gradient=None, unused=unused)
                entry = known.setdefault(name, first)
                new[weight.tensor] = entry.tensor
                if trained and weight.gradient is not None:
                    if entry.gradient is not None:
                        new[weight.gradient] = entry.gradient
                    known[name] = replace(entry, gradient=new[weight.gradient], unused=False)
        return [swapped(primitive, new, layer=path(primitive.layer)) for primitive in trace.primitives], {}

    def play(self, call: _Call, *phases: str) -> None:
        primitives, ids = call
        for primitive in primitives:
            if primitive.phase in phases:
                primitive = replace(primitive, partner=ids.get(primitive.partner))
                if primitive.kind == "accumulate":
                    if not self._accumulated.isdisjoint(primitive.writes):
                        self._add(replace(primitive, name="aten::add_", kind="elementwise", scale=FIXED))
                    self._accumulated.update(primitive.writes)
                ids[primitive.id] = len(self.primitives)
                self._add(primitive)

    def _add(self, primitive: Primitive) -> None:
        self.primitives.append(replace(primitive, id=len(self.primitives)))

    def add_upkeep(self, upkeep: Upkeep, accumulation: int) -> None:
        """It is spread over the micro-batches: the optimizer's phase is left out, to be estimated."""
        self.tensors.append(Tensor((upkeep.copy_bytes // 4,), role="parameter"))
        copy = len(self.tensors) - 1
        if upkeep.copy_bytes:
            self.parameters["copies of weights"] = Parameter("copies of weights", copy)
        if launches := -(-upkeep.launches // accumulation):
            elements = upkeep.moved_bytes / 4 / accumulation / launches
            work = Primitive(0, "work on weights", "elementwise", "backward", "", (copy,), scale=FIXED)
            for _ in range(launches):
                self._add(replace(work, elements=elements))
