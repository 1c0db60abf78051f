"""One model under emulation: its forward, its backward and its optimizer's step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils._pytree import tree_leaves

from emulator.capture.operators import tensors_in
from emulator.capture.subject import Call
from emulator.common.errors import InputError
from emulator.live import hollow, watch
from emulator.live.jobs import Plan, Planner, detect_loop
from emulator.live.playback import Pass
from emulator.live.replicas import run_replicas
from emulator.live.tensors import GpuTensor, on_gpu, plain
from emulator.scenario.fields import Scenario
from emulator.scenario.sources import trace_of
from emulator.trace.schema import Optimizer, ZeroGrad

if TYPE_CHECKING:
    from emulator.live.emulation import Emulation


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
        return value if isinstance(value, int | str) else type(value)

    return (*call.kwargs, *map(of, tree_leaves((call.args, call.kwargs))))


class Model:
    """It holds no module, so that it goes when its module does."""

    def __init__(self, emulation: Emulation, scenario: Scenario, devices: int, dim: int) -> None:
        """`devices` is how many this process spreads a batch over."""
        self.emulation: Emulation = weakref.proxy(emulation)
        self._owner = weakref.ref(emulation)
        self.planner = Planner(scenario, devices, dim)
        self.parameters: list[nn.Parameter] = []
        self.memory: list[float] = []
        """The peak on each GPU, since the script last reset it."""
        self.resident: float = 0.0
        recorded = trace_of(scenario).loop.optimizer if scenario.trace else None
        self._optimizer: Optimizer = (
            scenario.optimizer or recorded or "none"
        )  # it has no state before its first step
        self._zero_grad: ZeroGrad = "none"
        self._backward_passes = 0
        self._to_step: Pass | None = None
        self._plans: dict[Hashable, Plan] = {}
        self._shapes: dict[Hashable, Any] = {}
        self._gradients: dict[Hashable, torch.Tensor] = {}

    def forward(self, module: nn.Module, call: Call, synchronized: bool = True) -> Any:
        emulation, given = self._owner(), call.main
        assert emulation is not None
        if given is None:
            raise InputError(
                f"{type(module).__name__} was called without a batch, so it cannot be timed. Pass it a tensor."
            )
        input_on, staged = self._route(given)
        call, planner = call.map(plain), self.planner
        self.parameters = list(module.parameters())
        weight = self.parameters[0] if self.parameters else None
        loop = detect_loop(weight, given) | {"input_on": input_on}
        loop |= {"optimizer": self._optimizer, "zero_grad": self._zero_grad}
        key = (_signature(call), tuple(each.requires_grad for each in self.parameters))

        def once(make: Any, *arguments: object) -> Any:
            with emulation.clock.stopped():
                return make(module, call, *arguments)

        if emulation.mode == "actual":
            output = run_replicas(module, call, planner.devices, planner.dim)
        else:
            state = (key, module.training, torch.is_grad_enabled(), weight is None or weight.dtype)
            shapes = _cached(
                self._shapes, state, partial(once, hollow.output_shapes, planner.devices, planner.dim)
            )
            device = given.device if weight is None or weight.is_meta else weight.device
            output = hollow.zeros_like(shapes, list(tensors_in([call.args, call.kwargs])), device)
        plan: Plan = _cached(self._plans, (key, *loop.values()), partial(once, planner.plan, loop))
        tracked = [each for each in tensors_in(output) if each.requires_grad and torch.is_grad_enabled()]
        emulation.admit(self, plan, bool(tracked))

        index = self._backward_passes if self._has_gradients() else 0
        job = plan.job.with_options(zero_grad="none") if index or not tracked else plan.job
        played = emulation.playback.new_pass(job)
        played.index, played.synchronized, played.staged = index, synchronized, staged
        emulation.playback.resume(played)
        if tracked:
            samples = given.shape[planner.dim] * (1 if job.one_process else job.machine.gpus)
            register_multi_grad_hook(tracked, partial(self._backward, [played], samples), mode="any")
        return on_gpu(output, emulation)

    def _route(self, main: torch.Tensor) -> tuple[str, bool]:
        """The field `input_on`, and whether a pinned batch went by way of GPU 0."""
        upload = self.emulation.take_upload()
        if self.planner.given.input_on:
            return self.planner.given.input_on, False
        if isinstance(main, GpuTensor):
            return upload or "device", upload == "pinned" and self.planner.devices > 1
        return "pinned" if main in watch.pinned else "host", False

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for each in self.parameters)

    def _backward(self, waiting: list[Pass], samples: int, _: object) -> None:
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
            if not waiting:
                emulation.warn("A second backward pass through the same forward pass is not timed.")
                return
            self._to_step = waiting.pop()
            emulation.playback.resume(self._to_step)
            emulation.trained_on(self, samples)

    def _give_gradients(self, emulation: Emulation) -> None:
        for index, each in enumerate(self.parameters):
            if each.requires_grad and each.grad is None:
                like = (each.shape, each.dtype, each.device)
                if (index, like) not in self._gradients:
                    self._gradients[index, like] = on_gpu(hollow.zeros(*like), emulation)
                each.grad = self._gradients[index, like]

    def step(self, optimizer: Optimizer) -> bool:
        """Whether there was a backward pass to complete."""
        played, self._to_step, self._backward_passes = self._to_step, None, 0
        if played is not None:
            self._optimizer = played.stepped_by = self.planner.given.optimizer or optimizer
            self.emulation.playback.resume(played)
        return played is not None
