"""One model under emulation: its forward, its backward and its optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils._pytree import tree_leaves

from emulator.capture.operators import tensors_in
from emulator.capture.subject import ModelCall
from emulator.live import hollow
from emulator.live.clock import Clock
from emulator.live.iterations import Iterations
from emulator.live.jobs import AutocastWatch, CallJob, CallJobs, autocast_type, detect_loop
from emulator.live.replicas import run_replicas
from emulator.live.summary import WarnOnce
from emulator.live.tensors import on_gpu
from emulator.scenario.sources import trace_of
from emulator.strategies.loop import Rank
from emulator.strategies.schedules import Action
from emulator.trace.schema import Optimizer

_MOST_CACHED = 512
_numbers = count()


def _signature(call: ModelCall) -> Hashable:
    """What the shapes of a result can depend on."""

    def of(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype, value.requires_grad
        return value if isinstance(value, int | str) else (type(value), *map(of, tensors_in(value)))

    return (*call.kwargs, *map(of, tree_leaves((call.args, call.kwargs))))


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
    """It holds neither its module nor its emulation, so that they go when the script lets go of them."""

    def __init__(self, jobs: CallJobs, clock: Clock, iterations: Iterations, warn: WarnOnce) -> None:
        self.jobs, self._clock, self._iterations, self._warn = jobs, clock, iterations, warn
        self.number = next(_numbers)
        self.parameters: list[nn.Parameter] = []
        self.memory: list[float] = []
        """The peak on each GPU, since the script last reset it."""
        self.resident: float = 0.0
        optimizer = jobs.given.optimizer or (jobs.given.trace and trace_of(jobs.given).loop.optimizer)
        self._habits: dict[str, Any] = {"optimizer": optimizer or "none", "zero_grad": "none", "clip": None}
        """The fields that the loop has shown so far. An optimizer has no state before its first step."""
        self._backward_passes = 0
        self._to_step: Rank | None = None
        self._jobs: dict[Hashable, CallJob] = {}
        self._shapes: dict[Hashable, Any] = {}
        self._gradients: dict[Hashable, torch.Tensor] = {}

    def run(self, module: nn.Module, call: ModelCall, detected: dict[str, Any]) -> tuple[Any, CallJob]:
        """Returns the call's output, which is hollow in `time` mode, and the job that times it."""
        main, devices, dim = call.main, self.jobs.devices, self.jobs.dim
        assert main is not None
        self.parameters = list(module.parameters())
        weight = self.parameters[0] if self.parameters else None
        dtype = None if weight is None else weight.dtype
        key = (_signature(call), tuple(parameter.requires_grad for parameter in self.parameters))
        if self._clock.paced:
            modes = (module.training, torch.is_grad_enabled(), autocast_type())
            find_shapes = partial(_with_autocast, hollow.output_shapes, module, call, devices, dim)
            shapes, autocast = self._once(self._shapes, (key, modes, dtype), find_shapes)
            device = main.device if weight is None or weight.is_meta else weight.device
            output = hollow.zeros_like(shapes, list(tensors_in([call.args, call.kwargs])), device)
        else:
            output, autocast = _with_autocast(run_replicas, module, call, devices, dim)
        loop = detect_loop(self.parameters, main, autocast) | detected | self._habits
        find_job = partial(self.jobs.job_for, module, call, loop)
        return output, self._once(self._jobs, (key, *loop.values()), find_job)

    def _once(self, cache: dict[Hashable, Any], key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in cache:
            if len(cache) >= _MOST_CACHED:
                del cache[next(iter(cache))]
            with self._clock.stopped():
                cache[key] = make()
        return cache[key]

    def play(
        self, timed: CallJob, tracked: list[torch.Tensor], batch: int, reduces: bool, staged: bool
    ) -> None:
        """Plays the forward pass now, and its backward whenever autograd reaches one of the `tracked` outputs."""
        event = self._iterations.forward(self.number, timed)
        index = self._backward_passes if self._has_gradients() else 0
        job = timed.job.with_habits(zero_grad="none") if index or not tracked else timed.job
        action = Action("forward", index, reduces=reduces)
        rank = self._clock.playback.forward(job.with_strategy(staged=True) if staged else job, action)
        if tracked:
            played = _Forward(rank, action, timed, event, batch)
            register_multi_grad_hook(tracked, partial(self._backward, played), mode="any")

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def _backward(self, forward: _Forward, _: object) -> None:
        if self._clock.closed:
            return
        with self._clock.playing() as playback:
            if not (kept := self._has_gradients()):
                self._backward_passes = 0
            if not self._backward_passes:
                self._habits["zero_grad"] = "keep" if kept else "none"
            self._backward_passes += 1
            if self._clock.paced:
                self._give_gradients()
            else:  # from here to the optimizer, the CPU does work that belongs to the GPUs, such as clipping
                self._clock.counts_script = False
            if forward.played_ahead:
                forward.played_ahead = False
                return
            if torch.is_grad_enabled():
                self._through_gradient(forward)
            # DDP's reducer works once for each forward pass, and DataParallel's in every backward pass.
            reduces = forward.action.reduces and (not forward.backward_passes or forward.rank.job.one_process)
            playback.backward(forward.rank, forward.action._replace(reduces=reduces))
            self._iterations.backward(forward.event)
            if not forward.backward_passes:
                self._iterations.samples.trained_on(self.number, forward.batch, forward.rank.job.loaders)
            self._to_step = forward.rank
            forward.backward_passes += 1

    def _through_gradient(self, forward: _Forward) -> None:
        """An input's gradient takes the arithmetic of a forward pass, and has a backward pass of its own."""
        self._warn(
            "Backward through a gradient is timed as one more forward and backward pass, as for a gradient "
            "penalty. Through the weights' gradients, as in meta-learning, it takes longer."
        )
        playback = self._clock.playback
        action = Action("forward", self._backward_passes, reduces=False, loads=False)
        playback.backward(playback.forward(forward.rank.job, action), action)
        self._iterations.backward(self._iterations.forward(self.number, forward.timed))
        forward.played_ahead = True

    def _give_gradients(self) -> None:
        for index, parameter in enumerate(self.parameters):
            if parameter.requires_grad and parameter.grad is None:
                like = (parameter.shape, parameter.dtype, parameter.device)
                if (index, like) not in self._gradients:
                    self._gradients[index, like] = on_gpu(hollow.zeros(*like), self._clock)
                parameter.grad = self._gradients[index, like]

    def step(self, optimizer: Optimizer, clipped: bool) -> bool:
        """Returns whether there was a backward pass to complete."""
        played, self._to_step, self._backward_passes = self._to_step, None, 0
        if played is not None:
            self._habits.update(optimizer=self.jobs.given.optimizer or optimizer, clip=clipped or None)
            self._clock.playback.step(played, self._habits["optimizer"])
        return played is not None


def _with_autocast(run: Callable[..., Any], *arguments: object) -> tuple[Any, torch.dtype | None]:
    with (autocast := AutocastWatch()):
        return run(*arguments), autocast.dtype
