"""One step of a loop that is being recorded: its sections, their times, and the batch that it ran on."""

from __future__ import annotations

import math
import warnings
from contextlib import ExitStack
from time import perf_counter
from typing import Literal

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from emulator.capture.record.engines import Engine
from emulator.capture.record.sizes import batch_of, listed_samples, time_first_caution
from emulator.capture.record.timed_tracer import Section, TimedTracer
from emulator.capture.subject import ModelCall, shape_of
from emulator.trace.inputs import InputShape

Purpose = Literal["warm-up", "traced", "drained", "timed"]
"""A drained step waits for the GPU between its sections, so that their times are the host's alone."""

_MAX_SECTIONS = 100_000
_MAX_EVALUATION_PRIMITIVES = 50_000


class Step:
    """It lasts from the end of one optimizer step to the end of the next."""

    def __init__(self, purpose: Purpose, engine: Engine) -> None:
        self.purpose, self.engine = purpose, engine
        self.tracer: TimedTracer | None = None
        self.start: object = None
        self.end: object = None
        self.section: Section = "between"
        self.sections: list[Section] = [self.section]
        self.seconds: list[float] = []
        self.batch, self.devices = 0, 1
        self.inputs: list[InputShape] = []
        """The main model's inputs: at most one for each backward pass."""
        self.caution: str | None = None
        self.keeps_gradients = False
        self.optimizer_steps: list[int] = []
        """For each optimizer that stepped before the last: the backward passes until then."""
        self.passes = 1
        """Backward passes per micro-batch; a GAN has several. Only a traced step can tell."""
        self._main_model: nn.Module | None = None
        self._tracing = ExitStack()
        self._since = perf_counter()

    def resume(self, compiled: bool) -> None:
        self.engine.profile(self.tracer is not None)
        if self.tracer:
            self.engine.wait()
            if compiled:  # torch.compile warns of the tracer's hooks
                self._tracing.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            self._tracing.enter_context(self.tracer.watching())
        self._since = perf_counter()

    def pause(self) -> None:
        """The time until `resume` is not part of the step."""
        with self._tracing:
            self.enter(self.section)
            self.start = None

    def finish(self) -> None:
        with self._tracing:
            self._end_section("between")

    def _abandon(self) -> None:
        """Gives up a step that a long evaluation has got into."""
        self._tracing.close()
        self.purpose, self.tracer = "warm-up", None

    def forget_setup(self) -> None:
        self.seconds, self._since = [0.0] * len(self.seconds), perf_counter()

    def _end_section(self, following: Section) -> None:
        self.seconds.append(perf_counter() - self._since)
        if self.tracer:
            self.tracer.enter_section(len(self.sections), following)

    def enter(self, section: Section) -> None:
        self.section = section
        if len(self.sections) > _MAX_SECTIONS and section != "backward":
            self._abandon()
            return
        self._end_section(section)
        evaluates = section == "forward" and not torch.is_grad_enabled()
        if self.tracer and evaluates and len(self.tracer.primitives) > _MAX_EVALUATION_PRIMITIVES:
            self._abandon()
        if self.tracer and section == "backward" and "backward" not in self.sections:
            self.keeps_gradients = any(weight.grad is not None for weight in self.tracer.model.parameters())
        if self.purpose == "drained":
            self.engine.wait()
        self.sections.append(section)
        self._since = perf_counter()

    def model_called(self, module: nn.Module, call: ModelCall, given: int | None, loaded: int | None) -> None:
        """Finds the batch. The user may have `given` its size on one GPU, and a loader may have `loaded` one."""
        main = call.main
        if self.batch and (main is None or main.grad_fn):  # it goes on from another model's result
            return
        devices = max(1, len(module.device_ids)) if isinstance(module, nn.DataParallel) else 1
        told = given * devices if given else loaded
        batch, shape = told or 1, None
        if listed_samples(module, call):
            batch, shape = batch_of(module, call)
        elif main is not None:
            sequence = main.dim() == 3 or (main.dim() == 2 and not main.is_floating_point())
            with _disable_current_modes():
                if sequence and main.shape[0] != told == main.shape[1]:  # time first, as nn.LSTM has it
                    main = main.transpose(0, 1)
            # More rows than samples are a graph's nodes, or several crops of each image.
            if not told or main.shape[0] == told or (main.shape[0] < told and not given):
                batch, shape = main.shape[0], shape_of(main, module)
        per_gpu, elements = math.ceil(batch / devices), math.prod(shape.dims) if shape else 0
        # The data is the largest input: not an agent's one observation, nor a generator's noise.
        other = self.inputs and module is not self._main_model and per_gpu == self.batch
        if per_gpu > self.batch or (other and elements > 2 * math.prod(self.inputs[0].dims)):
            self.batch, self.devices, self._main_model, self.inputs = per_gpu, devices, module, []
            self.caution = time_first_caution(module, call) if self.purpose == "traced" and not told else None
        if shape and module is self._main_model and len(self.inputs) <= self.sections.count("backward"):
            self.inputs.append(shape)

    @property
    def micro_batches(self) -> int:
        return max(1, self.sections.count("backward") // self.passes)

    def kept(self) -> list[Section | None]:
        """The sections of the first micro-batch and of the optimizer; None for the later micro-batches."""
        kept: list[Section | None] = list(self.sections)
        passes = [i for i, section in enumerate(kept) if section == "backward"]
        end = passes[: self.passes][-1]
        kept[end + 1 : passes[-1] + 1] = [None] * (passes[-1] - end)
        last = max((i for i, section in enumerate(kept) if section == "forward"), default=0)
        return ["forward" if section == "loss" and i < last else section for i, section in enumerate(kept)]

    def total(self, *sections: Section) -> float:
        return sum(time for kept, time in zip(self.kept(), self.seconds, strict=True) if kept in sections)
