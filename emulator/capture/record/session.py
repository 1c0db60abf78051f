"""Listens to a training loop, decides what each step is for, and keeps the steps by batch size."""

from __future__ import annotations

import math
import warnings
from contextlib import ExitStack
from functools import reduce
from time import perf_counter

import torch
from torch import nn
from torch.optim.optimizer import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from emulator.capture.operators import OperatorWork, tensors_in
from emulator.capture.record.engines import Engine, engine_for
from emulator.capture.record.loop_watch import LoopWatch, Section
from emulator.capture.record.merge import merge
from emulator.capture.record.reconcile import Purpose, Step
from emulator.capture.record.recording import Recording, trace_of
from emulator.capture.record.sizes import batch_of, listed_samples, time_first_caution
from emulator.capture.record.timed_tracer import TimedTracer, measure_overhead
from emulator.capture.subject import Call, shape_of, unwrapped
from emulator.common.errors import InputError
from emulator.trace.schema import Trace

_WATCHED_STEPS = 3
_MAX_BATCH_SIZES = 16
_MAX_SECTIONS = 100_000
_MAX_EVALUATION_PRIMITIVES = 50_000


class Session:
    active = False
    """Two at once would each time the other."""

    def __init__(
        self, model: nn.Module | None, optimizer: Optimizer | None, steps: int, warmup: int, batch: int | None
    ) -> None:
        self.watch = LoopWatch(self, model, optimizer)
        self.steps, self.warmup, self.batch = steps, warmup, batch
        self.recordings: dict[int, Recording] = {}
        self.step = Step("warm-up")
        self.engine = Engine(torch.device("cpu"))
        self._latest: Recording | None = None
        self._model: nn.Module | None = None
        self._changes = 0
        self._tracing = ExitStack()
        self._profiler: ExitStack | None = None
        self._since = perf_counter()

    def open(self) -> ExitStack:
        """Listens until the stack is closed. Opened again, it carries on with the same step."""
        if Session.active:
            raise InputError("a recording is already running. Leave its `with` block first.")
        measure_overhead()
        with ExitStack() as stack:
            Session.active = True
            stack.callback(setattr, Session, "active", False)
            stack.enter_context(self.watch.watching())
            stack.callback(self._profile, False)
            stack.callback(self._tracing.close)
            stack.callback(self._pause)
            self._resume()
            return stack.pop_all()

    @property
    def plan(self) -> list[Purpose]:
        counts: list[tuple[Purpose, int]] = [("warm-up", self.warmup)]
        if self.engine.asynchronous:  # once CUPTI has attached, every launch stays slower, so it comes last
            counts += [("timed", self.steps), ("drained", _WATCHED_STEPS), ("traced", _WATCHED_STEPS)]
        else:  # tracing comes early, so that a short loop still gives a trace. The step after it runs cold
            counts += [("traced", _WATCHED_STEPS), ("warm-up", 1), ("timed", self.steps)]
        return [purpose for purpose, count in counts for _ in range(count)]

    @property
    def done(self) -> bool:
        return self._latest is not None and len(self._latest.steps) >= len(self.plan)

    def trace(self, name: str | None) -> Trace:
        if self._model is None or not self.recordings:
            raise InputError(
                "no training step ran. The loop must call the model, loss.backward() and optimizer.step() in "
                "this process, on one thread."
            )
        # A ragged last batch comes once an epoch, which is seldom enough for a measurement.
        usable = [each for each in self.recordings.values() if each.of("timed") and each.of("traced")]
        usable = usable or [each for each in self.recordings.values() if each.of("traced")][:1]
        if not usable:
            most = max(len(each.steps) for each in self.recordings.values())
            raise InputError(
                f"only {most} of the {len(self.plan)} steps that a recording takes ran at one batch size. "
                "Record a longer loop, or time fewer --steps. If the batch is not the input's first dimension, "
                "give --batch-per-gpu."
            )
        models = self._model.values() if type(self._model) is nn.ModuleDict else [self._model]
        name = name or " + ".join(type(each).__name__ for each in models)
        return reduce(
            merge, (trace_of(each, self.watch, self.engine, name, len(self.plan)) for each in usable)
        )

    def section_starts(self, section: Section) -> None:
        step = self.step
        if len(step.sections) > _MAX_SECTIONS and section != "backward":
            self._abandon()
            return
        step.seconds.append(perf_counter() - self._since)
        if tracer := step.tracer:
            tracer.enter_section(len(step.sections), section)
            if section == "backward" and "backward" not in step.sections:
                step.keeps_gradients = any(each.grad is not None for each in tracer.model.parameters())
        if step.purpose == "drained":
            self.engine.wait()
        step.sections.append(section)
        self._since = perf_counter()

    def model_called(self, module: nn.Module, call: Call, devices: int) -> None:
        step, main = self.step, call.main
        if step.batch and (main is None or main.grad_fn):  # it goes on from another model's result
            return
        if self._model is None and not step.batch:  # what came before the first call was setting up
            step.seconds = [0.0] * len(step.seconds)
            self._since = perf_counter()
        told = self.batch * devices if self.batch else self.watch.loader.batch if self.watch.loader else None
        batch, shape = told or 1, None
        if listed_samples(module, call):
            batch, shape = batch_of(module, call)
        elif main is not None:
            sequence = main.dim() == 3 or (main.dim() == 2 and not main.is_floating_point())
            with _disable_current_modes():
                if sequence and main.shape[0] != told == main.shape[1]:  # time first, as nn.LSTM has it
                    main = main.transpose(0, 1)
            # More rows than samples are a graph's nodes, or several crops of each image.
            if not told or main.shape[0] == told or (main.shape[0] < told and not self.batch):
                batch, shape = main.shape[0], shape_of(main, module)
        per_gpu, elements = math.ceil(batch / devices), math.prod(shape.dims) if shape else 0
        # The data is the largest input: not an agent's one observation, nor a generator's noise.
        other = step.inputs and module is not step.main_model and per_gpu == step.batch
        if per_gpu > step.batch or (other and elements > 2 * math.prod(step.inputs[0].dims)):
            step.batch, step.devices, step.main_model, step.inputs = per_gpu, devices, module, []
            step.caution = time_first_caution(module, call) if step.purpose == "traced" and not told else None
        if shape and module is step.main_model and len(step.inputs) <= step.sections.count("backward"):
            step.inputs.append(shape)

    def forward_starts(self, module: nn.Module, call: Call) -> None:
        tracer = self.step.tracer
        if tracer and not torch.is_grad_enabled() and len(tracer.primitives) > _MAX_EVALUATION_PRIMITIVES:
            self._abandon()
        elif tracer:
            with tracer.paused():
                if getattr(module, "_is_replica", False):
                    tracer.watch_replica(module)
                tracer.called(
                    [each for each in tensors_in([call.args, call.kwargs]) if each.layout == torch.strided]
                )

    def forward_ends(self, output: object) -> None:
        if self.step.tracer:
            self.step.tracer.returned(output)

    def optimizer_stepped(self) -> None:
        self.step.optimizer_steps.append(self.step.sections.count("backward"))

    def synchronized(self) -> None:
        if self.step.tracer:
            self.step.tracer.note(OperatorWork("synchronize", "sync"))

    def needs_one_thread(self) -> bool:
        return self.step.purpose in ("traced", "drained")

    def step_ends(self) -> None:
        step = self.step
        step.seconds.append(perf_counter() - self._since)
        if step.tracer:
            step.tracer.enter_section(len(step.sections), "between")
        self._tracing.close()
        if self._changes != self.watch.turns.changes:  # the steps so far were only parts of an iteration
            self._changes, self.recordings, self._latest, step.batch = self.watch.turns.changes, {}, None, 0
        if self._model is None:
            trained = (p for each in self.watch.roots for p in each.parameters() if p.requires_grad)
            self.engine = engine_for(next(trained, torch.empty(0)).device)
        step.end = self.engine.stamp()
        if step.batch and (step.batch in self.recordings or len(self.recordings) < _MAX_BATCH_SIZES):
            self._keep(step)

        purpose = "warm-up" if self._latest is None or self.done else self.plan[len(self._latest.steps)]
        self.step = Step(purpose)
        self.watch.settle(purpose != "warm-up" or self.done)
        self._model = self._whole_model()
        if purpose == "traced":
            self.step.tracer = TimedTracer(self._model, self.engine, measure_overhead())
            self.step.tracer.mark([each.state for each in self.watch.optimizers], "buffer")
        self.step.start = self.engine.stamp()
        self._resume()

    def _whole_model(self) -> nn.Module:
        called = list(dict.fromkeys(unwrapped(each) for each in self.watch.roots))
        parts = {part for each in called for part in each.modules() if part is not each}
        roots = [each for each in called if each not in parts]
        if self.watch.model is not None:
            return unwrapped(self.watch.model)
        if len(roots) == 1:
            return roots[0]
        return nn.ModuleDict({f"{type(each).__name__.lower()}{i}": each for i, each in enumerate(roots)})

    def _keep(self, step: Step) -> None:
        recording = self._latest = self.recordings.setdefault(
            step.batch, Recording(first=not self.recordings, late=self._changes > 0)
        )
        if not recording.steps:
            step.purpose, step.tracer = "warm-up", None
        # A step that was planned for another batch size may be of no use at this one.
        if not self.done and step.purpose == self.plan[len(recording.steps)]:
            recording.add(step, self.watch, self.engine)

    def _profile(self, wanted: bool) -> None:
        """One profiler spans the traced steps. They end inside the range that Optimizer.step opens, and a
        range that opens under one profiler and closes under the next writes to freed memory."""
        if wanted and self._profiler is None:
            self._profiler = ExitStack()
            self._profiler.enter_context(self.engine.profiling())
        elif not wanted and self._profiler is not None:
            profiler, self._profiler = self._profiler, None
            profiler.close()

    def _resume(self) -> None:
        self._profile(self.step.tracer is not None)
        if self.step.tracer:
            self.engine.wait()
            if self.watch.compiled:  # torch.compile warns of the tracer's hooks
                self._tracing.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            self._tracing.enter_context(self.step.tracer.watching())
        self._since = perf_counter()

    def _pause(self) -> None:
        """Time outside the `with` block is not part of the step."""
        self.section_starts(self.step.sections[-1])
        self.step.start = None

    def _abandon(self) -> None:
        """A long evaluation has got into the step."""
        self._tracing.close()
        self.step.purpose, self.step.tracer = "warm-up", None
