"""One emulated machine, and the models that run on it."""

from __future__ import annotations

import statistics
import sys
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable
from itertools import pairwise, zip_longest
from traceback import walk_stack
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from emulator.capture.record.recording import optimizer_kind
from emulator.capture.subject import Call
from emulator.common.errors import InputError
from emulator.common.text import choose
from emulator.common.units import format_bytes
from emulator.live import watch
from emulator.live.clock import Clock
from emulator.live.jobs import CallJob, check
from emulator.live.model import Model
from emulator.live.playback import Playback
from emulator.live.summary import NOTHING_COMPUTED, EmulationWarning, Mode, OutOfMemory, Report
from emulator.prediction.predict import predict_scenario
from emulator.scenario.fields import Scenario
from emulator.sim.ledger import Memory
from emulator.sim.timeline import latest
from emulator.sim.world import Mark

_WARM_UP_PASSES = 3
_BEHIND_SHARE, _BEHIND_SECONDS = 0.03, 0.1
_STEPS_KEPT = 10_000
_TRAINING_WEIGHT = 1000
"""The report describes the commonest training pass, and an evaluation only if there was no training."""
_inside = threading.local()


def _python_warning(message: str) -> None:
    """It points at the user's own line."""
    packages = (
        str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in walk_stack(sys._getframe())
    )
    level = next((at for at, name in enumerate(packages, 1) if name not in ("emulator", "torch")), 1)
    warnings.warn(message, EmulationWarning, stacklevel=level)


class Emulation:
    def __init__(
        self, scenario: Scenario, mode: str, out_of_memory: str, tell: Callable[[str], None] = _python_warning
    ) -> None:
        self.mode: Any = choose("mode", mode, get_args(Mode))
        self.out_of_memory = choose("answer to running out of memory", out_of_memory, get_args(OutOfMemory))
        self.scenario, self._tell = scenario, tell
        setup, cautions = check(scenario)
        self.gpu, self.gpus = setup.job.workload.gpu, setup.job.machine.gpus
        self.local_gpus, self.strategy = setup.job.machine.node_gpus, setup.job.strategy
        if self.mode == "actual" and not self.strategy.one_process:
            raise InputError(f"actual is for DataParallel only. Use time for {self.strategy.name}.", "--mode")
        self.playback = Playback()
        self.clock = Clock(self.playback, paced=self.mode == "time")
        self.closed, self.batches = False, 0
        self.models: WeakKeyDictionary[nn.Module, Model] = WeakKeyDictionary()
        self._warnings: dict[str, None] = {}
        self._upload: tuple[int, str | None] = (0, None)
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._samples: Counter[int] = Counter()
        self._steps: Counter[int] = Counter()
        self._step_ends: dict[int, deque[Mark | float]] = {}
        self._uses: Counter[CallJob] = Counter()
        self._peaks: list[float] = []
        for each in [NOTHING_COMPUTED] * (self.mode == "time") + cautions:
            self.warn(each)
        self._stop_listening = watch.listen(self)

    def close(self) -> None:
        self.closed = True
        self.clock.running = False
        self._stop_listening()

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings[message] = None
            self._tell(message)

    @property
    def in_model(self) -> bool:
        """Inside a forward pass, whose whole time comes from the simulation."""
        return self.closed or getattr(_inside, "model", False)

    def forward(
        self, module: nn.Module, call: Call, scenario: Scenario, devices: int, dim: int = 0, sync: bool = True
    ) -> Any:
        if self.in_model:
            return module(*call.args, **call.kwargs)
        self.clock.follow_this_thread()
        _inside.model = True
        with self.clock:
            try:
                self.clock.charge_script()
                self.clock.counts_script = True
                self._keep_up()
                model = self.models.get(module)
                if not model or (model.jobs.given, model.jobs.devices) != (scenario, devices):
                    model = self.models[module] = Model(self, scenario, devices, dim)
                    if len(self.models) > 1:
                        self.warn(
                            "Several models run. The report covers all, but its title and prediction only one."
                        )
                return model.forward(module, call, sync)
            finally:
                _inside.model = False

    def _keep_up(self) -> None:
        self.clock.write_off_lag(warming_up=self.playback.passes < _WARM_UP_PASSES)
        if self.clock.behind_seconds > max(_BEHIND_SECONDS, _BEHIND_SHARE * self.playback.now):
            self.warn(
                "This host cannot keep up with the emulated machine, so the loop runs slower than it would there "
                "and its loader gets more time. Free some cores, or use a larger batch."
            )

    def synchronize(self, mark: Mark = ()) -> None:
        if self.clock.ours and not self.in_model:
            with self.clock:
                self.clock.charge_script()
                self.playback.synchronize(mark)

    def uploaded(self, size: int, pinned: bool) -> None:
        """The largest copy to the GPU since the last forward pass is taken to be the next one's input."""
        if size >= self._upload[0]:
            self._upload = (size, "pinned" if pinned else "host")

    def take_upload(self) -> str | None:
        (_, route), self._upload = self._upload, (0, None)
        return route

    def admit(self, model: Model, timed: CallJob, training: bool) -> None:
        """Memory is known only for passes that keep their activations for backward."""
        for each in timed.warnings:
            self.warn(each)
        if training and timed.memory:
            self._allocate(model, timed, timed.memory)
        self._uses[timed] += _TRAINING_WEIGHT if training else 1

    def _allocate(self, model: Model, timed: CallJob, memory: list[Memory]) -> None:
        if not timed.fits:
            message = (
                f"CUDA out of memory. {timed.job.device_batch:,} samples per GPU need "
                f"{format_bytes(memory[0].total)} on GPU 0, besides CUDA's own share, and the emulated "
                f"{self.gpu.label} has {format_bytes(self.gpu.memory_bytes)}. Use a smaller batch."
            )
            if self.out_of_memory == "raise":
                raise torch.cuda.OutOfMemoryError(message)
            self.warn(message)
        model.memory = _larger(model.memory, [each.total for each in memory])
        model.resident = sum(memory[0].parts.get(each, 0.0) for each in ("weights", "optimizer", "buckets"))
        self._peaks = _larger(self._peaks, self.peak_bytes())

    def peak_bytes(self) -> list[float]:
        """Per GPU, over all models."""
        return [sum(each) for each in zip_longest(*(m.memory for m in self.models.values()), fillvalue=0.0)]

    def trained_on(self, model: Model, samples: int) -> None:
        self._samples[id(model)] += samples

    def _stepped_by(self, optimizer: Optimizer) -> list[Model]:
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        return [model for model in self.models.values() if not own.isdisjoint(map(id, model.parameters))]

    def optimizer_starts(self, optimizer: Optimizer) -> None:
        with self.clock:
            if self.mode == "time":  # every optimizer passes over parameters that have no gradient
                own = (each for model in self._stepped_by(optimizer) for each in model.parameters)
                self._hidden += [(each, each.grad) for each in own if each.grad is not None]
                for parameter, _ in self._hidden:
                    parameter.grad = None
            if self._stepped_by(optimizer):
                self.clock.counts_script = False

    def optimizer_ends(self, optimizer: Optimizer) -> None:
        with self.clock:
            self.clock.counts_script = True
            for parameter, gradient in self._hidden:
                parameter.grad = gradient
            self._hidden = []
            for model in self._stepped_by(optimizer):
                self.clock.charge_script()
                if model.step(optimizer_kind([optimizer])):
                    self._steps[id(model)] += 1
                    ends = self._step_ends.setdefault(id(model), deque(maxlen=_STEPS_KEPT))
                    ends.append(self.playback.mark)
                    # A mark keeps its spans alive, so each becomes a time once the GPUs have got there.
                    for index in range(len(ends) - 1, -1, -1):
                        if isinstance(mark := ends[index], float):
                            break
                        ends[index] = mark if latest(mark).end > self.playback.now else latest(mark).end

    def report(self) -> Report:
        """Steps and samples are those of the model that has had the most. It waits for what is queued."""
        with self.clock, self.clock.stopped():
            self.playback.synchronize()
            marks = max(self._step_ends.values(), key=len, default=())
            ends = [each if isinstance(each, float) else latest(each).end for each in marks]
            steps = [later - earlier for earlier, later in pairwise(ends)]
            path = self.playback.critical_path()
            usual = self._uses.most_common(1)
            return Report(
                mode=self.mode,
                seconds=self.playback.now,
                steps=max(self._steps.values(), default=0),
                samples=max(self._samples.values(), default=0),
                step_seconds=statistics.median(steps) if steps else None,
                phases=self.playback.phases(),
                batches=self.batches,
                stall_seconds=float(path["load", "loader"]),
                behind_seconds=self.clock.behind_seconds,
                setup_seconds=self.clock.setup_seconds,
                memory_bytes=tuple(map(round, self._peaks)) or None,
                memory_capacity_bytes=self.gpu.memory_bytes,
                warnings=tuple(self._warnings),
                prediction=predict_scenario(usual[0][0].scenario) if usual else None,
            )


def _larger(one: list[float], other: list[float]) -> list[float]:
    return [max(each) for each in zip_longest(one, other, fillvalue=0.0)]
