"""One emulated machine, and the models that run on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from emulator.capture.operators import tensors_in
from emulator.capture.record.loop import Turns, optimizer_kind, parameter_ids
from emulator.capture.record.sizes import batch_of, variation
from emulator.capture.subject import ModelCall
from emulator.common.errors import InputError
from emulator.common.text import choose
from emulator.common.units import format_bytes
from emulator.live import summary, watch
from emulator.live.clock import Clock
from emulator.live.compiler import Compiler
from emulator.live.iterations import Iterations
from emulator.live.jobs import CallJob, CallJobs, check
from emulator.live.model import EmulatedModel
from emulator.live.playback import Playback
from emulator.live.summary import Mode, NotEmulatedError, OutOfMemory, Report, python_warning
from emulator.live.tensors import GpuTensor, on_gpu, plain
from emulator.live.weights import WeightWatch
from emulator.prediction.predict import predict_scenario
from emulator.scenario.fields import Scenario
from emulator.sim.ledger import Memory
from emulator.trace.schema import Trace

_WARM_UP_PASSES = 3
_BEHIND_SHARE, _BEHIND_SECONDS = 0.03, 0.1
_NOTICED_BYTES = 2**10
"""A smaller collective carries a loss or a metric."""
_TRAINING_WEIGHT = 1000
"""The report describes the commonest training pass, and an evaluation only if there was no training."""


class Emulation:
    def __init__(
        self, scenario: Scenario, mode: str, out_of_memory: str, tell: Callable[[str], None] = python_warning
    ) -> None:
        self.mode: Any = choose("mode", mode, get_args(Mode))
        self.out_of_memory = choose("answer to running out of memory", out_of_memory, get_args(OutOfMemory))
        self.warn = summary.WarnOnce(tell)
        cautions = self.adopt(scenario)
        if self.mode == "actual" and not self.strategy.one_process:
            raise InputError(f"actual is for DataParallel only. Use time for {self.strategy.name}.", "--mode")
        self.playback = Playback()
        self.clock = Clock(self.playback, paced=self.mode == "time")
        self.models: WeakKeyDictionary[nn.Module, EmulatedModel] = WeakKeyDictionary()
        self.iterations, self.compiler, self.weights = Iterations(self.clock), Compiler(), WeightWatch()
        self.clipped = False
        """Whether the script has clipped the gradients' norm since the last optimizer's step."""
        self._upload: tuple[int, str | None] = (0, None)
        self._hidden = ExitStack()
        self._turns, self._ran_out = Turns(), False
        self._copy_bytes = self._gpus_used = self._exchanged_bytes = 0
        self._gpus_given = self.gpus
        self._steps: Counter[int] = Counter()
        self._uses: Counter[CallJob] = Counter()
        self._peaks: list[float] = []
        for warning in [summary.NOTHING_COMPUTED] * self.clock.paced + cautions:
            self.warn(warning)
        self.close = watch.listen(self)

    def adopt(self, scenario: Scenario) -> list[str]:
        """Makes it the emulated machine, and returns warnings about it."""
        setup, cautions = check(scenario)
        self.scenario, self.gpu, self.gpus = scenario, setup.job.workload.gpu, setup.job.machine.gpus
        self.local_gpus, self.strategy = setup.job.machine.node_gpus, setup.job.strategy
        self._machine = setup.job.machine
        return cautions

    def scenario_on(self, gpus: int) -> Scenario:
        if gpus == self.gpus:
            return self.scenario
        return self.scenario.but(gpus=gpus, nodes=None, gpus_per_node=None, network=None)

    def device_index(self, device: Any) -> int:
        index = device if isinstance(device, int) else torch.device(device or "cuda").index or 0
        if not 0 <= index < self.local_gpus:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal. GPU {index} was asked for, and the emulated machine has "
                f"{self.local_gpus}. Raise --gpus."
            )
        return index

    def forward(
        self,
        module: nn.Module,
        call: ModelCall,
        scenario: Scenario,
        devices: int,
        dim: int = 0,
        sync: bool = True,
    ) -> Any:
        """`devices` is how many this process spreads the batch over, and `sync` whether it exchanges gradients."""
        if self.clock.in_model:
            return module(*call.args, **call.kwargs)
        with self.clock.forward():
            self._keep_up()
            _check_call(module, call)
            model = self._model_for(module, scenario, devices, dim)
            (_, upload), self._upload = self._upload, (0, None)
            if isinstance(call.main, GpuTensor):
                input_on = upload or "device"
            else:
                input_on, upload = "pinned" if call.main in watch.pinned else "host", None
            call = call.map(plain)
            detected = {"input_on": input_on, "compile": self.compiler.setting(module)}
            output, timed = model.run(module, call, detected)
            tracked = [made for made in tensors_in(output) if made.requires_grad and torch.is_grad_enabled()]
            self._admit(model, timed, bool(tracked))
            by_way_of_gpu_0 = upload == "pinned" and devices > 1 and not scenario.input_on
            model.play(timed, tracked, batch_of(module, call, dim)[0], sync, by_way_of_gpu_0)
            return on_gpu(output, self.clock)

    def _model_for(self, module: nn.Module, scenario: Scenario, devices: int, dim: int) -> EmulatedModel:
        model = self.models.get(module)
        if not model or (model.jobs.given, model.jobs.devices) != (scenario, devices):
            jobs = CallJobs(scenario, devices, dim)
            model = self.models[module] = EmulatedModel(jobs, self.clock, self.iterations, self.warn)
            self.weights.add([*module.parameters(), *module.buffers()])
            if len(self.models) > 1 and (scenario.model or scenario.trace or scenario.has_baseline):
                self.warn(
                    "Several models run, and --model, --trace or a baseline is applied to each of them. "
                    "Leave it out, or keep the whole iteration with -o and give it to `predict`."
                )
        return model

    def _keep_up(self) -> None:
        self.clock.write_off_lag(warming_up=self.playback.passes < _WARM_UP_PASSES)
        if self.clock.behind_seconds > max(_BEHIND_SECONDS, _BEHIND_SHARE * self.playback.now):
            self.warn(
                "This host cannot keep up with the emulated machine, so the loop runs slower than it would there "
                "and its loader gets more time. Free some cores, or use a larger batch."
            )

    def collective(self, op: str, size: int, ranks: int) -> None:
        """Those before the first forward pass set the job up, and the clock has not started."""
        if not self.playback.passes:
            return
        with self.clock.playing() as playback:
            playback.collective(self._machine, op, size, ranks)
        self._gpus_used = max(self._gpus_used, ranks * (size > _NOTICED_BYTES))
        self._exchanged_bytes += size * (ranks > 1)

    def loaded(self, iterator: _BaseDataLoaderIter) -> None:
        self.iterations.samples.loaded(iterator)

    def uploaded(self, size: int, pinned: bool) -> None:
        """The largest copy to the GPU since the last forward pass is taken to be the next one's input."""
        if size >= self._upload[0]:
            self._upload = (size, "pinned" if pinned else "host")

    def _admit(self, model: EmulatedModel, timed: CallJob, training: bool) -> None:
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
        held = sum(other.memory[0] for other in self.models.values() if other.memory and other is not model)
        totals = [gpu.total for gpu in memory]
        if (needed := self._copy_bytes + held + max(totals)) > timed.usable_bytes:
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
        model.memory = _larger(model.memory, totals)
        model.resident = sum(memory[0].parts.get(name, 0.0) for name in ("weights", "optimizer", "buckets"))
        self._peaks = _larger(self._peaks, self.peak_bytes())

    def peak_bytes(self) -> list[float]:
        """The peak on each GPU, over all models."""
        held = [[float(self._copy_bytes)], *(model.memory for model in self.models.values())]
        peaks = [sum(column) for column in zip_longest(*held, fillvalue=0.0)]
        return peaks if self.strategy.one_process else peaks[:1] * len(peaks)  # every rank has every model

    def _stepped_by(self, optimizer: Optimizer) -> list[EmulatedModel]:
        own = parameter_ids(optimizer)
        return [model for model in self.models.values() if not own.isdisjoint(map(id, model.parameters))]

    def optimizer_starts(self, optimizer: Optimizer) -> None:
        with self.clock:
            for model in self._stepped_by(optimizer):
                self.clock.counts_script, self.clock.in_optimizer = False, True
                for parameter in model.parameters if self.clock.paced else ():
                    if parameter.grad is not None:  # every optimizer passes over parameters that have none
                        self._hidden.callback(setattr, parameter, "grad", parameter.grad)
                        parameter.grad = None

    def optimizer_ends(self, optimizer: Optimizer) -> None:
        with self.clock:
            self.clock.counts_script, self.clock.in_optimizer = True, False
            self._hidden.close()
            if models := self._stepped_by(optimizer):
                with self.clock.playing():
                    self._step(optimizer, models)

    def _step(self, optimizer: Optimizer, models: list[EmulatedModel]) -> None:
        kind, name = self.scenario.optimizer or optimizer_kind(optimizer), type(optimizer).__name__
        if not (self.scenario.optimizer or kind.removeprefix("fused-") in name.lower()):
            self.warn(f"{name} is timed as {kind}, whose work and state may differ.")
        if name == "ZeroRedundancyOptimizer" and not self.strategy.shards:
            raise NotEmulatedError(f"{name} under --strategy {self.strategy.name}", "Use --strategy zero1.")
        stepped = [model.number for model in models if model.step(kind, self.clipped)]
        self.clipped = False
        self._steps.update(stepped)
        if stepped and self._turns.ends_with(optimizer):
            upkeep = self.weights.take_upkeep()
            self._copy_bytes = upkeep.copy_bytes
            self.iterations.end(kind, upkeep)

    def trace(self) -> Trace | None:
        """The usual iteration, if a model has been trained."""
        return self.iterations.trace(self._exchanged_bytes > _NOTICED_BYTES * self.playback.passes)

    def report(self) -> Report:
        """Steps are those of the model that has had the most. It waits for what is queued."""
        with self.clock, self.clock.stopped():
            self.playback.synchronize()
            usual, commonest = self.iterations.usual(), self._uses.most_common(1)
            asked = usual.scenario() if usual else commonest[0][0].scenario if commonest else None
            if usual and len(usual.shapes) > 1:
                self.warn(variation(list(usual.shapes.elements())))
            if 0 < self._gpus_used < self._gpus_given:
                fix = " If it expects torchrun, add --strategy ddp." * self.strategy.one_process
                self.warn(
                    f"The script's models ran on {self._gpus_used} of the {self._gpus_given} GPUs.{fix}"
                )
            return Report(
                mode=self.mode,
                seconds=self.playback.now,
                steps=max(self._steps.values(), default=0),
                samples=self.iterations.samples.count,
                step_seconds=self.iterations.step_seconds(),
                phases=self.playback.phases(),
                batches=self.iterations.samples.batches,
                stall_seconds=float(self.playback.critical_path()["load", "loader"]),
                behind_seconds=self.clock.behind_seconds,
                setup_seconds=self.clock.setup_seconds,
                memory_bytes=tuple(map(round, self._peaks)) or None,
                memory_capacity_bytes=self.gpu.memory_bytes,
                warnings=tuple(self.warn.said),
                prediction=predict_scenario(asked) if asked else None,
            )


def _check_call(module: nn.Module, call: ModelCall) -> None:
    if call.main is None:
        name = type(module).__name__
        raise InputError(f"{name} was called without a batch, so it cannot be timed. Pass it a tensor.")
    caches = any(type(value).__name__.endswith("Cache") for value in call.kwargs.values())
    if caches and not torch.is_grad_enabled():
        raise NotEmulatedError(
            "Generation",
            "Leave it out (in Seq2SeqTrainer, set predict_with_generate=False), or use `trace record`, which "
            "times it.",
        )


def _larger(one: list[float], other: list[float]) -> list[float]:
    return [max(column) for column in zip_longest(one, other, fillvalue=0.0)]
