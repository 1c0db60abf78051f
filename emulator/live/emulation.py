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
from msgspec.structs import replace
from torch import nn
from torch.optim.optimizer import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from emulator.capture.record.iterations import Turns
from emulator.capture.record.recording import optimizer_kind
from emulator.capture.record.sizes import variation
from emulator.capture.subject import Call
from emulator.common.errors import InputError
from emulator.common.text import choose
from emulator.common.units import format_bytes
from emulator.live import watch
from emulator.live.clock import Clock
from emulator.live.compiler import Compiler
from emulator.live.iterations import Iterations, Pattern
from emulator.live.jobs import CallJob, check
from emulator.live.model import EmulatedModel
from emulator.live.playback import Playback
from emulator.live.samples import Samples
from emulator.live.summary import (
    NOTHING_COMPUTED,
    EmulationWarning,
    Mode,
    NotEmulatedError,
    OutOfMemory,
    Report,
)
from emulator.live.weights import Weights
from emulator.prediction.predict import predict_scenario
from emulator.scenario.fields import Scenario
from emulator.sim.ledger import Memory
from emulator.sim.timeline import latest
from emulator.sim.world import Mark
from emulator.trace import schema as stored
from emulator.trace.schema import Trace

_WARM_UP_PASSES = 3
_BEHIND_SHARE, _BEHIND_SECONDS = 0.03, 0.1
_STEPS_KEPT = 10_000
_NOTICED_BYTES = 2**10
"""A smaller collective carries a loss or a metric."""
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
        self._tell = tell
        cautions = self.adopt(scenario)
        if self.mode == "actual" and not self.strategy.one_process:
            raise InputError(f"actual is for DataParallel only. Use time for {self.strategy.name}.", "--mode")
        self.playback = Playback()
        self.clock = Clock(self.playback, paced=self.mode == "time")
        self.closed, self.batches = False, 0
        self.models: WeakKeyDictionary[nn.Module, EmulatedModel] = WeakKeyDictionary()
        self._warnings: dict[str, None] = {}
        self._upload: tuple[int, str | None] = (0, None)
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.iterations, self.samples = Iterations(), Samples()
        self.compiler, self.weights = Compiler(), Weights()
        self._turns = Turns()
        self._in_optimizer = self._ran_out = False
        self._copy_bytes = self._gpus_used = self._exchanged_bytes = 0
        self._gpus_given = self.gpus
        self._steps: Counter[int] = Counter()
        self._step_ends: deque[Mark | float] = deque(maxlen=_STEPS_KEPT)
        self._step_patterns: deque[Pattern | None] = deque(maxlen=_STEPS_KEPT)
        self.saved = False
        """Whether the script has written a checkpoint since the last step."""
        self.clipped = False
        """Whether it has clipped the gradients' norm since the last optimizer's step."""
        self._uses: Counter[CallJob] = Counter()
        self._peaks: list[float] = []
        for warning in [NOTHING_COMPUTED] * (self.mode == "time") + cautions:
            self.warn(warning)
        self._stop_listening = watch.listen(self)

    def adopt(self, scenario: Scenario) -> list[str]:
        """Returns warnings about it."""
        setup, cautions = check(scenario)
        self.scenario, self.gpu, self.gpus = scenario, setup.job.workload.gpu, setup.job.machine.gpus
        self.local_gpus, self.strategy = setup.job.machine.node_gpus, setup.job.strategy
        self._machine = setup.job.machine
        return cautions

    def scenario_on(self, gpus: int) -> Scenario:
        if gpus == self.gpus:
            return self.scenario
        return self.scenario.but(gpus=gpus, nodes=None, gpus_per_node=None, network=None)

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

    @property
    def in_script(self) -> bool:
        """Whether the training loop's own code is running, and not a part that is timed as a whole."""
        return self.clock.ours and not (self.in_model or self.clock.inside or self._in_optimizer)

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
                    model = self.models[module] = EmulatedModel(self, scenario, devices, dim)
                    self.weights.add([*module.parameters(), *module.buffers()])
                    if len(self.models) > 1 and (scenario.model or scenario.trace or scenario.has_baseline):
                        self.warn(
                            "Several models run, and --model, --trace or a baseline is applied to each of them. "
                            "Leave it out, or keep the whole iteration with -o and give it to `predict`."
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
                self.iterations.waits = True

    def collective(self, op: str, size: int, ranks: int) -> None:
        """Those before the first forward pass set the job up, and the clock has not started."""
        if not self.playback.passes:
            return
        with self.clock:
            self.clock.charge_script()
            self.playback.collective(self._machine, op, size, ranks)
        self._gpus_used = max(self._gpus_used, ranks * (size > _NOTICED_BYTES))
        self._exchanged_bytes += size * (ranks > 1)

    def loaded(self, iterator: _BaseDataLoaderIter) -> None:
        self.batches += 1
        self.iterations.loaded += 1
        self.samples.loaded(iterator)

    def uploaded(self, size: int, pinned: bool) -> None:
        """The largest copy to the GPU since the last forward pass is taken to be the next one's input."""
        if size >= self._upload[0]:
            self._upload = (size, "pinned" if pinned else "host")

    def take_upload(self) -> str | None:
        (_, route), self._upload = self._upload, (0, None)
        return route

    def admit(self, model: EmulatedModel, timed: CallJob, training: bool) -> None:
        """Activations are known only for passes that keep them for backward. Any model holds its weights."""
        for warning in timed.warnings:
            self.warn(warning)
        if training and timed.memory:
            self._allocate(model, timed, timed.memory)
        elif not any(model.memory):
            model.resident = model.resident or timed.job.workload.weights.parameter_bytes
            model.memory = [model.resident]
        self._uses[timed] += _TRAINING_WEIGHT if training else 1
        self._gpus_used = max(self._gpus_used, timed.job.machine.gpus)

    def _allocate(self, model: EmulatedModel, timed: CallJob, memory: list[Memory]) -> None:
        others = self._copy_bytes + sum(
            m.memory[0] for m in self.models.values() if m.memory and m is not model
        )
        if (needed := others + max(each.total for each in memory)) > timed.usable_bytes:
            message = (
                f"CUDA out of memory. {timed.job.device_batch:,} samples per GPU need "
                f"{format_bytes(needed)} on GPU 0, besides CUDA's own share, and the emulated "
                f"{self.gpu.label} has {format_bytes(self.gpu.memory_bytes)}. Use a smaller batch."
            )
            if self.out_of_memory == "raise":
                raise torch.cuda.OutOfMemoryError(message)
            if not self._ran_out:  # once, though every input length has a figure of its own
                self._ran_out = True
                self.warn(message)
        model.memory = _larger(model.memory, [each.total for each in memory])
        model.resident = sum(memory[0].parts.get(name, 0.0) for name in ("weights", "optimizer", "buckets"))
        self._peaks = _larger(self._peaks, self.peak_bytes())

    def peak_bytes(self) -> list[float]:
        """Per GPU, over all models."""
        held = [[float(self._copy_bytes)], *(model.memory for model in self.models.values())]
        peaks = [sum(column) for column in zip_longest(*held, fillvalue=0.0)]
        return peaks if self.strategy.one_process else peaks[:1] * len(peaks)  # every rank has every model

    def _stepped_by(self, optimizer: Optimizer) -> list[EmulatedModel]:
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [model for model in self.models.values() if not own.isdisjoint(map(id, model.parameters))]

    def optimizer_starts(self, optimizer: Optimizer) -> None:
        with self.clock:
            if self.mode == "time":  # every optimizer passes over parameters that have no gradient
                own = (parameter for model in self._stepped_by(optimizer) for parameter in model.parameters)
                self._hidden += [(each, each.grad) for each in own if each.grad is not None]
                for parameter, _ in self._hidden:
                    parameter.grad = None
            if self._stepped_by(optimizer):
                self.clock.counts_script, self._in_optimizer = False, True

    def optimizer_ends(self, optimizer: Optimizer) -> None:
        with self.clock:
            self.clock.counts_script, self._in_optimizer = True, False
            for parameter, gradient in self._hidden:
                parameter.grad = gradient
            self._hidden = []
            if not (models := self._stepped_by(optimizer)):
                return
            self.clock.charge_script()
            kind, name = self.scenario.optimizer or optimizer_kind([optimizer]), type(optimizer).__name__
            if not (self.scenario.optimizer or kind.removeprefix("fused-") in name.lower()):
                self.warn(f"{name} is timed as {kind}, whose work and state may differ.")
            if name == "ZeroRedundancyOptimizer" and not self.strategy.shards:
                raise NotEmulatedError(
                    f"{name} under --strategy {self.strategy.name}", "Use --strategy zero1."
                )
            stepped = [model.number for model in models if model.step(kind, self.clipped)]
            self.clipped = False
            self._steps.update(stepped)
            if stepped and self._turns.ends_with(optimizer):
                self._end_iteration(kind)

    def _end_iteration(self, optimizer: stored.Optimizer) -> None:
        upkeep, ends = self.weights.take_upkeep(), self._step_ends
        self._copy_bytes = upkeep.copy_bytes
        pattern = self.iterations.end(optimizer, upkeep)
        self._step_patterns.append(None if self.saved else pattern)
        self.saved = False
        ends.append(self.playback.mark)
        # A mark keeps its spans alive, so each becomes a time once the GPUs have got there.
        for index in range(len(ends) - 1, -1, -1):
            if isinstance(mark := ends[index], float):
                break
            ends[index] = mark if latest(mark).end > self.playback.now else latest(mark).end

    def trace(self) -> Trace | None:
        """The usual iteration, if a model has been trained."""
        if (usual := self.iterations.usual()) is None:
            return None
        trace, loader = usual.trace(), self.samples.loader
        if loader:
            trace = replace(
                trace, loop=replace(trace.loop, samples=loader.samples, drop_last=loader.drop_last)
            )
        if self.iterations.leaves_much_out(usual):
            note = "The trace is of the commonest iteration. Many calls were outside it, as in evaluation or rollouts."
            trace = replace(trace, warnings=(*trace.warnings, note))
        if self._exchanged_bytes > _NOTICED_BYTES * self.playback.passes:
            note = "The script's own collectives are not in the trace. Gradients are exchanged as --strategy says."
            trace = replace(trace, warnings=(*trace.warnings, note))
        return trace

    def _step_seconds(self, usual: Pattern | None) -> float | None:
        """The median. Where inputs vary it is the mean, which one evaluation or checkpoint would swamp."""
        ends = [each if isinstance(each, float) else latest(each).end for each in self._step_ends]
        if not (steps := [later - earlier for earlier, later in pairwise(ends)]):
            return None
        if not usual or len(usual.shapes) < 2:
            return statistics.median(steps)
        patterns = list(self._step_patterns)[1:]
        return statistics.fmean(
            [s for s, pattern in zip(steps, patterns, strict=True) if pattern is usual] or steps
        )

    def report(self) -> Report:
        """Steps are those of the model that has had the most. It waits for what is queued."""
        with self.clock, self.clock.stopped():
            self.playback.synchronize()
            path, usual = self.playback.critical_path(), self.iterations.usual()
            asked = (
                usual.scenario()
                if usual
                else next((job.scenario for job, _ in self._uses.most_common(1)), None)
            )
            prediction = predict_scenario(asked) if asked else None
            if usual and len(usual.shapes) > 1:
                self.warn(variation(list(usual.shapes.elements())))
            if 0 < self._gpus_used < self._gpus_given:
                launcher = " If it expects torchrun, add --strategy ddp." * self.strategy.one_process
                self.warn(
                    f"The script's models ran on {self._gpus_used} of the {self._gpus_given} GPUs.{launcher}"
                )
            return Report(
                mode=self.mode,
                seconds=self.playback.now,
                steps=max(self._steps.values(), default=0),
                samples=self.samples.count,
                step_seconds=self._step_seconds(usual),
                phases=self.playback.phases(),
                batches=self.batches,
                stall_seconds=float(path["load", "loader"]),
                behind_seconds=self.clock.behind_seconds,
                setup_seconds=self.clock.setup_seconds,
                memory_bytes=tuple(map(round, self._peaks)) or None,
                memory_capacity_bytes=self.gpu.memory_bytes,
                warnings=tuple(self._warnings),
                prediction=prediction,
            )


def _larger(one: list[float], other: list[float]) -> list[float]:
    return [max(column) for column in zip_longest(one, other, fillvalue=0.0)]
