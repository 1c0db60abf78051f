"""Follows an unmodified training loop: finds its model, optimizer and loader, and marks its sections."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as hooks
from torch.optim.optimizer import Optimizer
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from emulator.capture.operators import OperatorWork, tensors_in
from emulator.capture.record.engines import Engine
from emulator.capture.record.loop import LoaderFacts, Patch, Turns, facts_of, install, timing_workers
from emulator.capture.record.step import Step
from emulator.capture.record.timed_tracer import Section
from emulator.capture.subject import ModelCall, unwrapped
from emulator.common.errors import InputError


def check_recordable(model: nn.Module) -> None:
    if _is_compiled(model) and not hasattr(torch.compiler, "set_stance"):
        raise InputError("a compiled model hides its operators. Record it with TORCHDYNAMO_DISABLE=1 set.")
    if any("fsdp" in base.__module__ for module in model.modules() for base in type(module).__mro__):
        raise InputError(
            "a sharded model cannot be recorded. Record it bare, and predict with --strategy fsdp."
        )


def _is_compiled(model: nn.Module) -> bool:
    """Whether torch.compile was given the model, a part of it, or a function that is now calling it."""
    for module in model.modules():
        if "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None:
            return True
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in walk_stack(sys._getframe()))


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class LoopWatch:
    """Tells `step` what the loop does. Whenever that step has ended, `step_ends` must put the next in its place."""

    def __init__(
        self,
        model: nn.Module | None,
        optimizer: Optimizer | None,
        batch: int | None,
        step_ends: Callable[[], None],
    ) -> None:
        self.model, self.batch, self._step_ends = model, batch, step_ends
        self.step = self._first_step = Step("warm-up", Engine(torch.device("cpu")))
        self.roots: list[nn.Module] = []
        """The outermost modules with weights that the loop calls: one, as a rule."""
        self.turns = Turns()
        self.compiled = self._settled = False
        self.optimizers = [optimizer] if optimizer else []
        self._expects_optimizer = optimizer is not None
        self.loader: LoaderFacts | None = None
        self._latest_loader: LoaderFacts | None = None
        self._called: list[nn.Module] = []
        self._backward_passes = self._depth = self._thread = 0
        self._calls = ExitStack()

    def watch(self, stack: ExitStack) -> None:
        """Watches this thread until `stack` closes. After that, a patched function that was kept does nothing more."""
        self._thread = threading.get_ident()
        stack.callback(setattr, self, "_thread", 0)
        stack.callback(self._calls.close)
        if hasattr(torch.compiler, "set_stance"):  # compiled code hides its operators and modules
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(hooks.register_optimizer_step_pre_hook(self._before_optimizer))
        stack.enter_context(hooks.register_optimizer_step_post_hook(self._after_optimizer))
        self._install(
            stack,
            (torch.autograd, "backward", self._backward),
            (torch.cuda, "synchronize", self._synchronize),
            (Optimizer, "__init__", self._new_optimizer),
            (Optimizer, "zero_grad", self._zero_grad),
            (nn.Module, "zero_grad", self._zero_grad),
            (DataLoader, "__iter__", self._iterate),
            (_BaseDataLoaderIter, "__next__", self._next_batch),
            (nn.DataParallel, "parallel_apply", self._apply_replicas),
        )
        self._patch_calls()

    def _install(self, stack: ExitStack, *patches: Patch) -> None:
        def if_ours(around: Callable[..., Any], plain: Any, /, *args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == self._thread and self.step.section not in ("backward", "loader")
            return around(plain, *args, **kwargs) if ours else plain(*args, **kwargs)

        install(stack, [(owner, name, partial(if_ours, around)) for owner, name, around in patches])

    def settle(self, settled: bool) -> None:
        """Call between steps. Unless settled, every module is watched; after that the others run at full speed."""
        if settled and not self._settled:  # a frozen model that ran only before training is no part of it
            self.roots = [root for root in self.roots if root in self._called or _is_trained(root)]
        self._called = []
        if settled != self._settled:
            self._settled = settled
            self._patch_calls()

    def _patch_calls(self) -> None:
        self._calls.close()
        kinds = {type(module) for root in self.roots for module in (root, unwrapped(root))}
        watched = kinds if self._settled else {nn.Module}
        self._install(self._calls, *((kind, "__call__", self._call) for kind in watched))

    def whole_model(self) -> nn.Module:
        """The model that was given, or else all that the loop calls."""
        if self.model is not None:
            return unwrapped(self.model)
        called = dict.fromkeys(map(unwrapped, self.roots))
        parts = {part for model in called for part in model.modules() if part is not model}
        models = [model for model in called if model not in parts]
        if len(models) == 1:
            return models[0]
        return nn.ModuleDict({f"{type(model).__name__.lower()}{i}": model for i, model in enumerate(models)})

    def _call(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth:
            if self.step.section == "strategy" and any(module is unwrapped(root) for root in self.roots):
                return self._forward(plain, module, *args, **kwargs)
            return plain(module, *args, **kwargs)
        if not self._settled and module not in self._called and self._is_root(module):
            check_recordable(module)
            self.compiled |= _is_compiled(module)
            self._called.append(module)
            self.roots += [module] * (module not in self.roots)
        self._depth += 1
        try:
            if module not in self.roots:
                return plain(module, *args, **kwargs)
            if torch.is_grad_enabled() and _is_trained(module):
                self.loader = self._latest_loader
                loaded = self.loader.batch if self.loader else None
                if self.step is self._first_step and not self.step.batch:
                    self.step.forget_setup()
                self.step.model_called(module, ModelCall(args, kwargs), self.batch, loaded)
            try:
                if unwrapped(module) is module:
                    return self._forward(plain, module, *args, **kwargs)
                self.step.enter("strategy")
                return plain(module, *args, **kwargs)
            finally:
                self.step.enter("loss")
        finally:
            self._depth -= 1

    def _is_root(self, module: nn.Module) -> bool:
        own = set(map(id, module.parameters()))
        return bool(own) and (self.model is None or not own.isdisjoint(map(id, self.model.parameters())))

    def _forward(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        step, wrapped = self.step, self.step.section == "strategy"
        step.enter("forward")
        if step.tracer:
            step.tracer.called(module, [args, kwargs])
        output = plain(module, *args, **kwargs)
        if step.tracer:
            step.tracer.returned(output)
        if wrapped:
            self.step.enter("strategy")
        return output

    def _apply_replicas(self, plain: Any, wrapper: nn.DataParallel[Any], *work: Any) -> Any:
        """Runs the replicas in turn, which gives the same results, so that the first can be watched alone."""
        if self.step.purpose not in ("traced", "drained"):
            return plain(wrapper, *work)
        outputs: list[Any] = []
        for replica, args, kwargs, device in zip(*work, wrapper.device_ids, strict=False):
            with torch.cuda.device(device) if torch.cuda.is_available() else nullcontext():
                run = replica if outputs else partial(self._forward, type(replica).__call__, replica)
                outputs.append(run(*args, **kwargs))
        return outputs

    def _backward(self, plain: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self.roots:
            plain(tensors, *args, **kwargs)
            return
        with ExitStack() as stack:
            if any(unwrapped(root) is not root for root in self.roots):
                for loss in [tensor for tensor in tensors_in(tensors) if tensor.requires_grad][:1]:
                    stack.enter_context(loss.register_hook(self._before_finalizing))
            self._aside("backward", "optimizer", plain, tensors, *args, **kwargs)
        self._backward_passes += 1
        if not self._expects_optimizer:
            self._end_step()

    def _before_finalizing(self, _: torch.Tensor) -> None:
        # Callbacks run in order, so this comes before Reducer::finalize_backward waits for the allreduces.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self.step.enter("strategy"))

    def _new_optimizer(self, plain: Any, *args: Any, **kwargs: Any) -> None:
        self._expects_optimizer = True
        plain(*args, **kwargs)

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() == self._thread and self.step.section != "backward":
            self._expects_optimizer = True
            if optimizer not in self.optimizers:
                self.optimizers.append(optimizer)
            self.step.enter("optimizer")

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() != self._thread or self.step.section == "backward":
            return
        if not self._backward_passes:
            self.step.enter("between")
        elif self.turns.ends_with(optimizer):
            self._end_step()
        else:
            self.step.optimizer_steps.append(self.step.sections.count("backward"))

    def _end_step(self) -> None:
        self._backward_passes = 0
        self.step.finish()
        self._step_ends()

    def _aside(self, section: Section, then: Section, plain: Any, *args: Any, **kwargs: Any) -> Any:
        self.step.enter(section)
        try:
            with _disable_current_modes() if section == "loader" else nullcontext():
                return plain(*args, **kwargs)
        finally:
            self.step.enter(then)

    def _zero_grad(self, plain: Any, *args: Any, **kwargs: Any) -> None:
        self._aside("zero_grad", self.step.section, plain, *args, **kwargs)

    def _synchronize(self, plain: Any, *args: Any, **kwargs: Any) -> None:
        if self.step.tracer:
            self.step.tracer.note(OperatorWork("synchronize", "sync"))
        plain(*args, **kwargs)

    def _iterate(self, plain: Any, loader: DataLoader[Any]) -> Any:
        with timing_workers(loader):
            return self._aside("loader", self.step.section, plain, loader)

    def _next_batch(self, plain: Any, iterator: _BaseDataLoaderIter) -> Any:
        self._latest_loader = facts_of(iterator)
        return self._aside("loader", "load", plain, iterator)
