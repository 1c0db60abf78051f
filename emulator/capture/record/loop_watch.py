"""Follows an unmodified training loop: finds its model, optimizer and loader, and marks its sections.

Classes are patched, not instances, so a model that is copied or saved meanwhile carries nothing of ours.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from traceback import walk_stack
from typing import Any, Literal, Protocol
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from emulator.capture.operators import tensors_in
from emulator.capture.record.iterations import Turns
from emulator.capture.record.loader_watch import LoaderFacts, WorkerTimer, facts_of
from emulator.capture.subject import Call, unwrapped
from emulator.common.errors import InputError

Section = Literal[
    "between", "loader", "load", "strategy", "forward", "loss", "backward", "optimizer", "zero_grad"
]
"""`between` follows the optimizer; `loader` is inside a DataLoader; `strategy` is the wrapper's own work."""


class Listener(Protocol):
    def section_starts(self, section: Section) -> None: ...
    def model_called(self, module: nn.Module, call: Call, devices: int) -> None: ...
    def forward_starts(self, module: nn.Module, call: Call) -> None: ...
    def forward_ends(self, output: object) -> None: ...
    def synchronized(self) -> None: ...
    def optimizer_stepped(self) -> None: ...
    def step_ends(self) -> None: ...
    def needs_one_thread(self) -> bool: ...


def check_recordable(model: nn.Module) -> None:
    if _is_compiled(model) and not hasattr(torch.compiler, "set_stance"):
        raise InputError("a compiled model hides its operators. Record it with TORCHDYNAMO_DISABLE=1 set.")
    for module in model.modules():
        if any("fsdp" in each.__module__ for each in type(module).__mro__):
            raise InputError(
                "a sharded model cannot be recorded. Record it bare, and predict with --strategy fsdp."
            )


def _is_compiled(model: nn.Module) -> bool:
    """Whether torch.compile was given the model, a part of it, or a function that is now calling it."""
    return any(
        "_orig_mod" in each._modules or getattr(each, "_compiled_call_impl", None) is not None
        for each in model.modules()
    ) or any(frame.f_code.co_name == "compile_wrapper" for frame, _ in walk_stack(sys._getframe()))


class LoopWatch:
    def __init__(self, listener: Listener, model: nn.Module | None, optimizer: Optimizer | None) -> None:
        self.listener = listener
        self.model = model
        self.roots: list[nn.Module] = []
        """The outermost modules with weights that the loop calls: one, as a rule."""
        self.turns = Turns()
        self.compiled = False
        self.optimizers = [optimizer] if optimizer else []
        self.expects_optimizer = optimizer is not None
        self.loader: LoaderFacts | None = None
        self.section: Section = "between"
        self.backward_passes = 0
        self._loaders: WeakKeyDictionary[_BaseDataLoaderIter, LoaderFacts] = WeakKeyDictionary()
        self._latest_loader: LoaderFacts | None = None
        self._settled = False
        self._called: list[nn.Module] = []
        self._depth = 0
        self._thread = 0
        self._calls = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with ExitStack() as patches:
            patches.callback(
                setattr, self, "_thread", 0
            )  # whoever kept a patched function gets the plain one
            patches.callback(self._calls.close)
            if hasattr(torch.compiler, "set_stance"):  # compiled code hides its operators and modules
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            patches.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
            patches.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
            for owner, name, around in (
                (torch.autograd, "backward", self._backward),
                (torch.cuda, "synchronize", self._synchronize),
                (Optimizer, "__init__", self._new_optimizer),
                (Optimizer, "zero_grad", self._zero_grad),
                (nn.Module, "zero_grad", self._zero_grad),
                (DataLoader, "__iter__", self._iterate),
                (_BaseDataLoaderIter, "__next__", self._next_batch),
                (nn.DataParallel, "parallel_apply", self._apply_replicas),
            ):
                patches.enter_context(self._patched(owner, name, around))
            self._patch_calls()
            yield

    def _patched(self, owner: object, name: str, around: Callable[..., Any], plain: Any = None) -> Any:
        plain = plain or getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == self._thread and self.section not in ("backward", "loader")
            return around(plain, *args, **kwargs) if ours else plain(*args, **kwargs)

        return patch.object(owner, name, patched)

    def settle(self, settled: bool) -> None:
        """Call between steps. Unless settled, every module is watched; after that the others run at full speed."""
        if settled and not self._settled:  # a frozen model that ran only before training is no part of it
            self.roots = [each for each in self.roots if each in self._called or self._is_trained(each)]
        self._called = []
        if settled != self._settled:
            self._settled = settled
            self._patch_calls()

    def _patch_calls(self) -> None:
        self._calls.close()
        kinds = {type(each) for root in self.roots for each in (root, unwrapped(root))}
        for kind, plain in [(each, each.__call__) for each in (kinds if self._settled else {nn.Module})]:
            self._calls.enter_context(self._patched(kind, "__call__", self._call, plain))

    def _enter(self, section: Section) -> None:
        self.section = section
        self.listener.section_starts(section)

    def _call(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth:
            inner = self.section == "strategy" and any(module is unwrapped(each) for each in self.roots)
            return (self._forward if inner else _run)(plain, module, Call(args, kwargs))
        if not self._settled and module not in self._called and self._is_root(module):
            check_recordable(module)
            self.compiled |= _is_compiled(module)
            self._called.append(module)
            self.roots += [module] * (module not in self.roots)
        self._depth += 1
        try:
            if module not in self.roots:
                return plain(module, *args, **kwargs)
            if torch.is_grad_enabled() and self._is_trained(module):
                self.loader = self._latest_loader
                devices = len(module.device_ids) if isinstance(module, nn.DataParallel) else 1
                self.listener.model_called(module, Call(args, kwargs), max(1, devices))
            try:
                if unwrapped(module) is module:
                    return self._forward(plain, module, Call(args, kwargs))
                self._enter("strategy")
                return plain(module, *args, **kwargs)
            finally:
                self._enter("loss")
        finally:
            self._depth -= 1

    def _is_trained(self, module: nn.Module) -> bool:
        return any(each.requires_grad for each in module.parameters())

    def _is_root(self, module: nn.Module) -> bool:
        own = {id(each) for each in module.parameters()}
        return bool(own) and (self.model is None or any(id(each) in own for each in self.model.parameters()))

    def _forward(self, plain: Any, module: nn.Module, call: Call) -> Any:
        wrapped = self.section == "strategy"
        self._enter("forward")
        self.listener.forward_starts(module, call)
        output = _run(plain, module, call)
        self.listener.forward_ends(output)
        if wrapped:
            self._enter("strategy")
        return output

    def _apply_replicas(self, plain: Any, wrapper: nn.DataParallel[Any], *work: Any) -> Any:
        """Runs the replicas in turn, which gives the same results, so that the first can be watched alone."""
        if not self.listener.needs_one_thread():
            return plain(wrapper, *work)
        outputs: list[Any] = []
        for replica, args, kwargs, device in zip(*work, wrapper.device_ids, strict=False):
            with torch.cuda.device(device) if torch.cuda.is_available() else nullcontext():
                run = _run if outputs else self._forward
                outputs.append(run(type(replica).__call__, replica, Call(tuple(args), kwargs)))
        return outputs

    def _backward(self, plain: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self.roots:
            plain(tensors, *args, **kwargs)
            return
        with ExitStack() as hooks:
            if any(unwrapped(each) is not each for each in self.roots):
                for loss in [each for each in tensors_in(tensors) if each.requires_grad][:1]:
                    hooks.enter_context(loss.register_hook(self._before_finalizing))
            self._enter("backward")
            try:
                plain(tensors, *args, **kwargs)
            finally:
                self._enter("optimizer")
        self.backward_passes += 1
        if not self.expects_optimizer:
            self._end_step()

    def _before_finalizing(self, _: torch.Tensor) -> None:
        # Callbacks run in order, so this comes before Reducer::finalize_backward waits for the allreduces.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self._enter("strategy"))

    def _new_optimizer(self, plain: Any, *args: Any, **kwargs: Any) -> None:
        self.expects_optimizer = True
        plain(*args, **kwargs)

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() == self._thread and self.section != "backward":
            self.expects_optimizer = True
            if optimizer not in self.optimizers:
                self.optimizers.append(optimizer)
            self._enter("optimizer")

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() != self._thread or self.section == "backward":
            return
        if not self.backward_passes:
            self._enter("between")
        elif self.turns.ends_with(optimizer):
            self._end_step()
        else:
            self.listener.optimizer_stepped()

    def _end_step(self) -> None:
        self.section, self.backward_passes = "between", 0
        self.listener.step_ends()

    def _zero_grad(self, plain: Any, *args: Any, **kwargs: Any) -> None:
        self._aside("zero_grad", self.section, plain, *args, **kwargs)

    def _aside(self, section: Section, then: Section, plain: Any, *args: Any, **kwargs: Any) -> Any:
        self._enter(section)
        try:
            with _disable_current_modes() if section == "loader" else nullcontext():
                return plain(*args, **kwargs)
        finally:
            self._enter(then)

    def _synchronize(self, plain: Any, *args: Any, **kwargs: Any) -> None:
        self.listener.synchronized()
        plain(*args, **kwargs)

    def _iterate(self, plain: Any, loader: DataLoader[Any]) -> Any:
        with (
            patch.object(loader, "worker_init_fn", WorkerTimer(loader))
            if loader.num_workers
            else nullcontext()
        ):
            return self._aside("loader", self.section, plain, loader)

    def _next_batch(self, plain: Any, iterator: _BaseDataLoaderIter) -> Any:
        if iterator not in self._loaders:
            self._loaders[iterator] = facts_of(iterator)
        self._latest_loader = self._loaders[iterator]
        return self._aside("loader", "load", plain, iterator)


def _run(plain: Any, module: nn.Module, call: Call) -> Any:
    return plain(module, *call.args, **call.kwargs)
