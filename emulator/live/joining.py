"""Joins the traces of several calls, of one model or of several, in the order in which they ran."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from emulator.capture.tracer import compacted
from emulator.live.weights import Upkeep
from emulator.trace.schema import FIXED, Module, Parameter, Primitive, Tensor, Trace
from emulator.transforms.editor import swapped


class Part(NamedTuple):
    model: int
    trace: Trace
    since_forward: int
    """0 for a forward pass. For a backward pass, how many parts ago its forward was."""


def joined(parts: Sequence[Part], main: int, upkeep: Upkeep, accumulation: int) -> Trace:
    """`main` is the place of the forward pass whose batch and input become the whole's."""
    whole = _Whole(parts)
    trained = {place - each.since_forward for place, each in enumerate(parts) if each.since_forward}
    for place, part in enumerate(parts):
        if part.since_forward:
            whole.play(part, place - part.since_forward, ("backward",))
        else:
            whole.adopt(part, place, place == main, place in trained)
            whole.play(part, place, ("forward", "loss") if place in trained else ("forward",))
    whole.add_upkeep(upkeep, accumulation)
    return compacted(
        replace(
            parts[main].trace,
            name=" + ".join({each.model: each.trace.name for each in parts}.values()),
            modules=tuple(whole.modules.values()),
            parameters=tuple(whole.parameters.values()),
            buffers=tuple(whole.buffers.values()),
            tensors=tuple(whole.tensors),
            primitives=tuple(whole.primitives),
            warnings=tuple(dict.fromkeys(note for each in parts for note in each.trace.warnings)),
        )
    )


class _Whole:
    def __init__(self, parts: Sequence[Part]) -> None:
        names = {each.model: each.trace.name.lower() for each in parts}
        self.prefixes = {key: f"{name}{i}" * (len(names) > 1) for i, (key, name) in enumerate(names.items())}
        self.modules = {"": Module("", "ModuleDict")} if len(names) > 1 else {}
        self.parameters: dict[str, Parameter] = {}
        self.buffers: dict[str, Parameter] = {}
        self.tensors: list[Tensor] = []
        self.primitives: list[Primitive] = []
        self._tensors: dict[int, dict[int, int]] = {}
        self._ids: dict[tuple[int, int], int] = {}
        """By the place of a forward pass: what its trace's tensors and primitives have become."""
        self._accumulated: set[int] = set()

    def _path(self, part: Part, path: str) -> str:
        return f"{self.prefixes[part.model]}.{path}".strip(".")

    def adopt(self, part: Part, place: int, main: bool, trained: bool) -> None:
        """Calls of one model share its weights and gradients. Only the main call's input comes from the host."""
        trace = part.trace
        new = self._tensors[place] = {i: len(self.tensors) + i for i in range(len(trace.tensors))}
        self.tensors += [
            replace(each, role="activation")
            if each.role in ("input", "label", "output") and not main
            else each
            for each in trace.tensors
        ]
        for module in trace.modules:
            path = self._path(part, module.path)
            self.modules[path] = replace(module, path=path)
        for known, entries in ((self.parameters, trace.parameters), (self.buffers, trace.buffers)):
            for each in entries:
                name = self._path(part, each.name)
                first = replace(each, name=name, tensor=new[each.tensor], gradient=None)
                entry = known.setdefault(name, replace(first, unused=each.unused and trained))
                new[each.tensor] = entry.tensor
                if trained and each.gradient is not None:
                    gradient = new[each.gradient] if entry.gradient is None else entry.gradient
                    new[each.gradient] = gradient
                    known[name] = replace(entry, gradient=gradient, unused=False)

    def play(self, part: Part, place: int, phases: tuple[str, ...]) -> None:
        for each in part.trace.primitives:
            if each.phase not in phases:
                continue
            partner = None if each.partner is None else self._ids.get((place, each.partner))
            moved = swapped(each, self._tensors[place], layer=self._path(part, each.layer), partner=partner)
            if each.kind == "accumulate" and not self._accumulated.isdisjoint(moved.writes):
                self._add(replace(moved, name="aten::add_", kind="elementwise", scale=FIXED))
            self._accumulated.update(moved.writes if each.kind == "accumulate" else ())
            self._ids[place, each.id] = len(self.primitives)
            self._add(moved)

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
