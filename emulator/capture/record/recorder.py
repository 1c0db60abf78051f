"""Records a few steps of a running training loop, on the CPU or on CUDA."""

from __future__ import annotations

from contextlib import ExitStack
from functools import reduce

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from emulator.capture.record.engines import engine_for
from emulator.capture.record.loop_watch import LoopWatch, check_recordable
from emulator.capture.record.merge import merge
from emulator.capture.record.recording import RecordedLoop
from emulator.capture.record.step import Purpose, Step
from emulator.capture.record.timed_tracer import TimedTracer, measure_overhead
from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.trace.file import write_trace
from emulator.trace.schema import Trace

_MAX_STEPS = 10_000
_WATCHED_STEPS = 3
_MAX_BATCH_SIZES = 16


class Recorder:
    """Records the training steps that run inside `with record(model, optimizer) as rec:`.

    After `warmup` steps, a few are traced and `steps` more are timed; then `rec.done` is true. Each new
    batch size is recorded likewise, into the same trace, and the block may be entered again. Give `batch` if
    there is no DataLoader and the input's first dimension is something else.
    """

    _active = False
    """Two at once would each time the other."""

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        *,
        steps: int = 10,
        warmup: int = 2,
        batch: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module | None):
            given = type(model).__name__
            raise InputError(f"the model must be an nn.Module, not {given}. Call record(model, optimizer).")
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(f"the optimizer must be one of torch.optim's, not {type(optimizer).__name__}.")
        for field, value in {"steps": steps, "warmup": warmup, "batch": batch}.items():
            most = 2**40 if field == "batch" else _MAX_STEPS
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                raise InputError(f"{field} must be a whole number from 1 to {most:,}, not {value!r}.")
        if model is not None:
            check_recordable(model)
        self._watch = LoopWatch(model, optimizer, batch, self._step_ends)
        self._steps, self._warmup, self._name = steps, warmup, name
        self._engine = self._watch.step.engine
        self._recordings: dict[int, RecordedLoop] = {}
        self._latest: RecordedLoop | None = None
        self._model: nn.Module | None = None
        self._changes = 0

    def __enter__(self) -> Recorder:
        if Recorder._active:
            raise InputError("a recording is already running. Leave its `with` block first.")
        measure_overhead()
        with ExitStack() as stack:
            Recorder._active = True
            stack.callback(setattr, Recorder, "_active", False)
            self._watch.watch(stack)
            stack.callback(lambda: self._engine.profile(False))
            stack.callback(lambda: self._watch.step.pause())
            self._watch.step.resume(self._watch.compiled)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    @property
    def done(self) -> bool:
        """Whether enough steps have run at the latest batch size."""
        return self._latest is not None and len(self._latest.steps) >= len(self._plan)

    @property
    def trace(self) -> Trace:
        """What has been recorded so far."""
        recordings, planned = self._recordings.values(), len(self._plan)
        if self._model is None or not recordings:
            raise InputError(
                "no training step ran. The loop must call the model, loss.backward() and optimizer.step() in "
                "this process, on one thread."
            )
        if not (traced := [recording for recording in recordings if recording.of("traced")]):
            most = max(len(recording.steps) for recording in recordings)
            raise InputError(
                f"only {most} of the {planned} steps that a recording takes ran at one batch size. "
                "Record a longer loop, or time fewer --steps. If the batch is not the input's first dimension, "
                "give --batch-per-gpu."
            )
        # A ragged last batch comes once an epoch, which is seldom enough for a measurement.
        usable = [recording for recording in traced if recording.of("timed")] or traced[:1]
        models = self._model.values() if type(self._model) is nn.ModuleDict else [self._model]
        name = self._name or " + ".join(type(model).__name__ for model in models)
        return reduce(merge, (recording.trace(name, planned) for recording in usable))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        write_trace(self.trace, path, overwrite)

    @property
    def _plan(self) -> list[Purpose]:
        counts: list[tuple[Purpose, int]] = [("warm-up", self._warmup)]
        if self._engine.asynchronous:  # once CUPTI has attached, every launch stays slower, so it comes last
            counts += [("timed", self._steps), ("drained", _WATCHED_STEPS), ("traced", _WATCHED_STEPS)]
        else:  # tracing comes early, so that a short loop still gives a trace. The step after it runs cold
            counts += [("traced", _WATCHED_STEPS), ("warm-up", 1), ("timed", self._steps)]
        return [purpose for purpose, count in counts for _ in range(count)]

    def _step_ends(self) -> None:
        watch, step = self._watch, self._watch.step
        if self._changes != watch.turns.changes:  # the steps so far were only parts of an iteration
            self._changes, self._recordings, self._latest, step.batch = watch.turns.changes, {}, None, 0
        if self._model is None:
            trained = (weight for root in watch.roots for weight in root.parameters() if weight.requires_grad)
            self._engine = engine_for(next(trained, torch.empty(0)).device)
        step.end = self._engine.stamp()
        if step.batch and (step.batch in self._recordings or len(self._recordings) < _MAX_BATCH_SIZES):
            self._keep(step)

        purpose = "warm-up" if self._latest is None or self.done else self._plan[len(self._latest.steps)]
        step = watch.step = Step(purpose, self._engine)
        watch.settle(purpose != "warm-up" or self.done)
        self._model = watch.whole_model()
        if purpose == "traced":
            step.tracer = TimedTracer(self._model, self._engine, measure_overhead())
            step.tracer.mark([optimizer.state for optimizer in watch.optimizers], "buffer")
        step.start = self._engine.stamp()
        step.resume(watch.compiled)

    def _keep(self, step: Step) -> None:
        fresh = RecordedLoop(self._watch, self._engine, first=not self._recordings, late=self._changes > 0)
        recording = self._latest = self._recordings.setdefault(step.batch, fresh)
        if not recording.steps:
            step.purpose, step.tracer = "warm-up", None
        # A step that was planned for another batch size may be of no use at this one.
        if not self.done and step.purpose == self._plan[len(recording.steps)]:
            recording.add(step)


record = Recorder
