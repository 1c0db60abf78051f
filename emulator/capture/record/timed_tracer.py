"""Traces a real step, with the time that passes before and inside each operator. Our own time is left out."""

from __future__ import annotations

import dataclasses
import statistics
import threading
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from time import perf_counter
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import nn

from emulator.capture.operators import OperatorWork, describe, tensors_in
from emulator.capture.record.engines import Engine
from emulator.capture.tracer import UNSEEN, Tracer
from emulator.common.text import fold
from emulator.trace.schema import Collective, InputOn

Section = Literal[
    "between", "loader", "load", "strategy", "forward", "loss", "backward", "optimizer", "zero_grad"
]
"""`between` follows the optimizer; `loader` is inside a DataLoader; `strategy` is the wrapper's own work."""

UPLOAD = "copy to device"
_FLOPS_PER_ELEMENT = 20
"""To share one call's time between its parts: moving an element costs about this much arithmetic."""
_COLLECTIVES = ("allreduce", "allgather", "reduce-scatter", "all-to-all", "broadcast")


@dataclass(frozen=True)
class Overhead:
    operator: float = 0.0
    """What passing through a dispatch mode adds to the time between two operators."""
    module: float = 0.0
    """What the hooks add to a module's call."""
    dispatch: float = 0.0
    """An operator with nothing to compute, called from the mode."""


@dataclass
class Timing:
    section: int
    python: float
    """The seconds since the previous operator returned."""
    call: float = 0.0
    number: int = -1
    share: float = 1.0
    """This primitive's share of the call, where that makes several."""


class TimedTracer(Tracer):
    """`timings` runs parallel to `primitives`."""

    def __init__(self, model: nn.Module, engine: Engine, overhead: Overhead) -> None:
        super().__init__(model)
        self.engine, self.overhead = engine, overhead
        self.timings: list[Timing] = []
        self.input_on: InputOn = "device"
        self.side_streams = self.wrapped = False
        self.inputs: dict[int, int] = {}
        """What the loop's models were given, and in which section that first happened."""
        self.outputs: dict[int, int] = {}
        """What they returned, and in which section."""
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._thread = threading.get_ident()
        self._section: tuple[int, Section] = (0, "between")
        self._python, self._left = 0.0, perf_counter()
        for name, parameter in model.named_parameters():
            self.is_gradient(name, parameter.grad)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching():
            self._left = perf_counter()
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock."""
        self._python += perf_counter() - self._left
        try:
            yield
        finally:
            self._left = perf_counter()

    def enter_section(self, index: int, section: Section) -> None:
        """Python that ran after a section's last operator becomes a primitive of its own."""
        self.note(OperatorWork("zero_grad" if self._section[1] == "zero_grad" else "python", "view"))
        self._section = (index, section)
        self.wrapped |= section == "strategy"

    def note(self, work: OperatorWork) -> None:
        """Adds a primitive that is not an operator."""
        with self.paused():
            self.add(work)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entered, kwargs = perf_counter(), kwargs or {}
        node = torch._C._current_autograd_node()
        if threading.get_ident() != self._thread and not (node and self._is_ours([args, kwargs])):
            return func(*args, **kwargs)
        self._python += entered - self._left - self.overhead.operator
        try:
            if func._schema.name.startswith(UNSEEN):
                return func(*args, **kwargs)
            number = next(self.engine.call_numbers)
            with self.engine.span(number):
                start = perf_counter()
                result = func(*args, **kwargs)
                call = perf_counter() - start
            self.engine.wait()  # or a full launch queue would pass for host time
            self.side_streams |= self.engine.on_side_stream()
            try:
                works = describe(func, args, kwargs, result)
                self._add_call([self._on_device(work) for work in works], call, number, node)
            except (RuntimeError, LookupError, AttributeError, TypeError):
                # Nested tensors and some subclasses have no shape or storage. Training must go on.
                self._add_call([OperatorWork(func._schema.name, "other")], call, number, None)
            return result
        finally:
            self._left = perf_counter()

    def _is_ours(self, arguments: object) -> bool:
        tensors = [tensor for tensor in tensors_in(arguments) if tensor.device.type != "cpu"]
        return not tensors or any(map(self.engine.holds, tensors))

    def _on_device(self, work: OperatorWork) -> OperatorWork:
        reads, writes = (tuple(filter(self.engine.holds, side)) for side in (work.reads, work.writes))
        if work.kind == "copy" and writes and work.reads and not reads:
            work = dataclasses.replace(work, name=UPLOAD)
            if self._section[1] in ("between", "load", "strategy") and work.reads[0].dim():
                self.input_on = "pinned" if work.reads[0].is_pinned() else "host"
        kind = work.kind
        if kind == "copy" and reads and work.writes and not writes:
            kind = "sync"
        elif not (reads or writes) or (kind == "sync" and self._is_state(reads[0])):
            kind = "view"
        return dataclasses.replace(work, kind=kind, reads=reads, writes=writes)

    def _is_state(self, tensor: torch.Tensor) -> bool:
        """Optimizers keep their step counts on the host, whatever the model's device."""
        return not self.engine.asynchronous and self.tensors[self._index(tensor)].role == "buffer"

    def _add_call(self, works: list[OperatorWork], call: float, number: int, node: Any) -> None:
        moved = [0 if work.kind == "view" else sum(map(torch.numel, work.reads)) for work in works]
        sizes = [
            work.flops or _FLOPS_PER_ELEMENT * count or 1 for work, count in zip(works, moved, strict=True)
        ]
        accumulating = node is not None and "AccumulateGrad" in node.name()
        for work, size in zip(works, sizes, strict=True):
            self.add(work)
            timing, made = self.timings[-1], self.primitives[-1]
            timing.call, timing.number, timing.share = call, number, size / sum(sizes)
            if work.kind == "collective":
                op = next((op for op in _COLLECTIVES if fold(op) in fold(work.name)), work.name)
                sent = max((tensor.nbytes for tensor in work.reads), default=0)
                made = replace(made, collective=Collective(op, sent, torch.distributed.get_world_size()))
            if accumulating and work.name == "aten::add_" and id(node.variable) in self._names:
                self.is_gradient(self._names[id(node.variable)], work.reads[-1])
            elif accumulating and self.wrapped:  # Reducer::mark_variable_ready copies it into a bucket
                made = replace(made, owner="strategy")
            self.primitives[-1] = made

    def add(self, work: OperatorWork, layer: str | None = None) -> None:
        python = self._python - self._module_calls * self.overhead.module
        super().add(work, layer)
        self.timings.append(Timing(self._section[0], max(0.0, python)))
        self._python = 0.0

    def _watch_replica(self, replica: nn.Module) -> None:
        """DataParallel's copy of the model, whose gradients reach the parameters only once reduced."""
        for path, module in replica.named_modules():
            self.paths[id(module)] = path
            for key, tensor in getattr(module, "_former_parameters", {}).items():
                name = f"{path}.{key}".lstrip(".")
                if tensor.requires_grad and name in self._parameters:
                    tensor.register_hook(partial(self.is_gradient, name))

    def called(self, model: nn.Module, arguments: object) -> None:
        """Marks the inputs. What one model returns and another takes is not one."""
        with self.paused():
            if getattr(model, "_is_replica", False):
                self._watch_replica(model)
            for tensor in _dense(arguments):
                index = self._index(tensor, whole=False)
                if index not in self.outputs and not (self.outputs and tensor.grad_fn):
                    self.mark(tensor, "input")
                    self.inputs.setdefault(index, self._section[0])

    def returned(self, output: object) -> None:
        for tensor in _dense(output):
            self.outputs.setdefault(self._index(tensor), self._section[0])

    def _accumulated(self, name: str, parameter: torch.Tensor) -> None:
        with self.paused():
            super()._accumulated(name, parameter)


def _dense(value: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.layout == torch.strided]


@cache
def measure_overhead() -> Overhead:
    """Times a module that does nothing and an operator that does next to nothing, watched and not."""
    module, value, repeats = nn.Identity(), torch.zeros(1, device="cpu"), 200

    def seconds(action: Callable[[], object]) -> float:
        return statistics.median(timeit.repeat(action, timer=perf_counter, repeat=repeats, number=1))

    tracer = TimedTracer(module, Engine(value.device), Overhead())
    with tracer.watching():
        for _ in range(repeats):
            value.neg()
        hooked = seconds(partial(module, value))
    between = statistics.median(timing.python for timing in tracer.timings)
    call = statistics.median(timing.call for timing in tracer.timings)
    operator, hooks = between + call - seconds(value.neg), hooked - seconds(partial(module, value))
    return Overhead(max(0.0, operator), max(0.0, hooks), call)
