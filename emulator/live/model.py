"""One model under emulation: its forward, its backward and its optimizer's step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils._pytree import tree_leaves

from emulator.capture.operators import tensors_in
from emulator.capture.record.sizes import batch_of
from emulator.capture.subject import Call
from emulator.common.errors import InputError
from emulator.live import hollow, watch
from emulator.live.compiler import Compiler
from emulator.live.iterations import Iterations
from emulator.live.jobs import AutocastWatch, CallJob, CallJobs, autocast_type, detect_loop
from emulator.live.playback import Playback
from emulator.live.replicas import run_replicas
from emulator.live.samples import Samples
from emulator.live.summary import NotEmulatedError
from emulator.live.tensors import GpuTensor, Owner, on_gpu, plain
from emulator.scenario.fields import Scenario
from emulator.scenario.sources import trace_of
from emulator.strategies.loop import Rank
from emulator.strategies.schedules import Action
from emulator.trace.schema import Optimizer, ZeroGrad


class Emulator(Owner, Protocol):
    """What a model needs of the emulation that runs it."""

    closed: bool
    playback: Playback
    iterations: Iterations
    samples: Samples
    compiler: Compiler

    def warn(self, message: str) -> None: ...
    def take_upload(self) -> str | None: ...
    def admit(self, model: EmulatedModel, timed: CallJob, training: bool) -> None: ...


def _cached(cache: dict[Hashable, Any], key: Hashable, make: Callable[[], Any], limit: int = 512) -> Any:
    if key not in cache:
        if len(cache) >= limit:
            del cache[next(iter(cache))]
        cache[key] = make()
    return cache[key]


def _signature(call: Call) -> Hashable:
    """What the shapes of a result can depend on."""

    def of(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype, value.requires_grad
        return value if isinstance(value, int | str) else (type(value), *map(of, tensors_in(value)))

    return (*call.kwargs, *map(of, tree_leaves((call.args, call.kwargs))))


def _shapes(module: nn.Module, call: Call, devices: int, dim: int) -> tuple[Any, torch.dtype | None]:
    with (autocast := AutocastWatch()):
        return hollow.output_shapes(module, call, devices, dim), autocast.dtype


_numbers = count()


@dataclass
class _Forward:
    """A forward pass that has been played, and that backward may go through any number of times."""

    rank: Rank
    action: Action
    timed: CallJob
    event: int
    batch: int
    backward_passes: int = 0
    played_ahead: bool = False
    """Whether its next backward pass has been played already, as part of a backward through a gradient."""


class EmulatedModel:
    """It holds no module, so that it goes when its module does."""

    def __init__(self, emulation: Emulator, scenario: Scenario, devices: int, dim: int) -> None:
        """`devices` is how many this process spreads a batch over."""
        self.emulation: Emulator = weakref.proxy(emulation)
        self._owner = weakref.ref(emulation)
        self.number = next(_numbers)
        self.jobs = CallJobs(scenario, devices, dim)
        self.parameters: list[nn.Parameter] = []
        self.memory: list[float] = []
        """The peak on each GPU, since the script last reset it."""
        self.resident: float = 0.0
        recorded = trace_of(scenario).loop.optimizer if scenario.trace else None
        self._optimizer: Optimizer = (
            scenario.optimizer or recorded or "none"
        )  # it has no state before its first step
        self._zero_grad: ZeroGrad = "none"
        self._clip: bool | None = None
        self._backward_passes = 0
        self._to_step: Rank | None = None
        self._resolved_calls: dict[Hashable, CallJob] = {}
        self._shapes: dict[Hashable, Any] = {}
        self._gradients: dict[Hashable, torch.Tensor] = {}

    def forward(self, module: nn.Module, call: Call, synchronized: bool = True) -> Any:
        emulation, given = self._owner(), call.main
        assert emulation is not None
        if given is None:
            raise InputError(
                f"{type(module).__name__} was called without a batch, so it cannot be timed. Pass it a tensor."
            )
        if not torch.is_grad_enabled() and any(
            type(v).__name__.endswith("Cache") for v in call.kwargs.values()
        ):
            raise NotEmulatedError(
                "Generation",
                "Leave it out (in Seq2SeqTrainer, set predict_with_generate=False), or use `trace record`, which "
                "times it.",
            )
        input_on, staged = self._route(given)
        call, jobs = call.map(plain), self.jobs
        self.parameters = list(module.parameters())
        weight = self.parameters[0] if self.parameters else None
        key = (_signature(call), tuple(parameter.requires_grad for parameter in self.parameters))

        def once(make: Any, *arguments: object) -> Any:
            with emulation.clock.stopped():
                return make(module, call, *arguments)

        if emulation.mode == "actual":
            with (watching := AutocastWatch()):
                output = run_replicas(module, call, jobs.devices, jobs.dim)
            autocast = watching.dtype
        else:
            state = (
                key,
                module.training,
                torch.is_grad_enabled(),
                weight is None or weight.dtype,
                autocast_type(),
            )
            shapes, autocast = _cached(self._shapes, state, partial(once, _shapes, jobs.devices, jobs.dim))
            device = given.device if weight is None or weight.is_meta else weight.device
            output = hollow.zeros_like(shapes, list(tensors_in([call.args, call.kwargs])), device)
        loop = detect_loop(self.parameters, given, autocast) | {"input_on": input_on}
        loop |= {"optimizer": self._optimizer, "zero_grad": self._zero_grad, "clip": self._clip}
        if compiled := emulation.compiler.setting(module):
            loop["compile"] = compiled
        timed: CallJob = _cached(
            self._resolved_calls, (key, *loop.values()), partial(once, jobs.job_for, loop)
        )
        tracked = [
            tensor for tensor in tensors_in(output) if tensor.requires_grad and torch.is_grad_enabled()
        ]
        emulation.admit(self, timed, bool(tracked))
        event = emulation.iterations.forward(self.number, timed)

        index = self._backward_passes if self._has_gradients() else 0
        job = timed.job.with_habits(zero_grad="none") if index or not tracked else timed.job
        action = Action("forward", index, reduces=synchronized)
        rank = emulation.playback.forward(job.with_strategy(staged=True) if staged else job, action)
        if tracked:
            played = _Forward(rank, action, timed, event, batch_of(module, call, jobs.dim)[0])
            register_multi_grad_hook(tracked, partial(self._backward, played), mode="any")
        return on_gpu(output, emulation)

    def _route(self, main: torch.Tensor) -> tuple[str, bool]:
        """The field `input_on`, and whether a pinned batch went by way of GPU 0."""
        upload = self.emulation.take_upload()
        if self.jobs.given.input_on:
            return self.jobs.given.input_on, False
        if isinstance(main, GpuTensor):
            return upload or "device", upload == "pinned" and self.jobs.devices > 1
        return "pinned" if main in watch.pinned else "host", False

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def _backward(self, forward: _Forward, _: object) -> None:
        emulation = self._owner()
        if emulation is None or emulation.closed:
            return
        with emulation.clock:
            emulation.clock.charge_script()
            if not (kept := self._has_gradients()):
                self._backward_passes = 0
            if not self._backward_passes:
                self._zero_grad = "keep" if kept else "none"
            self._backward_passes += 1
            if emulation.mode == "time":
                self._give_gradients(emulation)
            else:  # from here to the optimizer, the CPU does work that belongs to the GPUs, such as clipping
                emulation.clock.counts_script = False
            if forward.played_ahead:
                forward.played_ahead = False
                return
            if torch.is_grad_enabled():
                self._through_gradient(emulation, forward)
            # DDP's reducer works once for each forward pass, and DataParallel's in every backward pass.
            reduces = forward.action.reduces and (not forward.backward_passes or forward.rank.job.one_process)
            emulation.playback.backward(forward.rank, forward.action._replace(reduces=reduces))
            emulation.iterations.backward(forward.event)
            if not forward.backward_passes:
                emulation.samples.trained_on(self.number, forward.batch, forward.rank.job.loaders)
            self._to_step = forward.rank
            forward.backward_passes += 1

    def _through_gradient(self, emulation: Emulator, forward: _Forward) -> None:
        """An input's gradient takes the arithmetic of a forward pass, and has a backward pass of its own."""
        emulation.warn(
            "Backward through a gradient is timed as one more forward and backward pass, as for a gradient "
            "penalty. Through the weights' gradients, as in meta-learning, it takes longer."
        )
        action = Action("forward", self._backward_passes, reduces=False, loads=False)
        event = emulation.iterations.forward(self.number, forward.timed)
        emulation.playback.backward(emulation.playback.forward(forward.rank.job, action), action)
        emulation.iterations.backward(event)
        forward.played_ahead = True

    def _give_gradients(self, emulation: Emulator) -> None:
        for index, parameter in enumerate(self.parameters):
            if parameter.requires_grad and parameter.grad is None:
                like = (parameter.shape, parameter.dtype, parameter.device)
                if (index, like) not in self._gradients:
                    self._gradients[index, like] = on_gpu(hollow.zeros(*like), emulation)
                parameter.grad = self._gradients[index, like]

    def step(self, optimizer: Optimizer, clipped: bool) -> bool:
        """Whether there was a backward pass to complete."""
        played, self._to_step, self._backward_passes = self._to_step, None, 0
        if played is not None:
            self._optimizer = self.jobs.given.optimizer or optimizer
            self._clip = clipped or None
            self.emulation.playback.step(played, self._optimizer)
        return played is not None
