"""Sees every optimizer's steps and every DataLoader's batches, for as long as any emulation is open."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet, finalize, ref

from torch.optim import optimizer as hooks
from torch.optim.optimizer import Optimizer
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from emulator.capture.operators import tensors_in
from emulator.capture.record.loop import facts_of, install, timing_workers
from emulator.live.clock import Clock


class Listener(Protocol):
    clock: Clock

    def loaded(self, iterator: _BaseDataLoaderIter) -> None: ...
    def optimizer_starts(self, optimizer: Optimizer) -> None: ...
    def optimizer_ends(self, optimizer: Optimizer) -> None: ...


class _Workers:
    """A loader's workers on the emulated clock. In `actual` mode the real ones get far more time than they would.

    As `Loader.finish_seconds`: worker k mod W prepares batch k, once batch k - W x prefetch_factor has been taken.
    """

    def __init__(self, loader: DataLoader[Any], clock: Clock) -> None:
        self.count, self.started = loader.num_workers, clock.playback.now if clock.running else None
        self.free: deque[float] = deque()
        self.taken: deque[float] = deque(maxlen=self.count * (loader.prefetch_factor or 2))

    def wait_seconds(self, now: float, batch_seconds: float) -> float:
        if not self.free:  # the clock starts once the very first batch is there
            self.free.extend([-batch_seconds if self.started is None else self.started] * self.count)
        start = self.free.popleft()
        if len(self.taken) == self.taken.maxlen:
            start = max(start, self.taken[0])
        self.free.append(start + batch_seconds)
        self.taken.append(max(now, self.free[-1]))
        return self.taken[-1] - now


_listeners: dict[Clock, Callable[[], Listener | None]] = {}
_patches = ExitStack()
_pinning: WeakSet[_BaseDataLoaderIter] = WeakSet()
_workers: WeakKeyDictionary[_BaseDataLoaderIter, dict[Clock, _Workers]] = WeakKeyDictionary()
pinned: Any = WeakIdKeyDictionary()
"""The tensors that would be in pinned memory."""


def listen(listener: Listener) -> Callable[[], object]:
    """Returns the function that stops it and closes its clock. So does losing the listener, or exiting."""
    if not _listeners:
        _patches.enter_context(hooks.register_optimizer_step_pre_hook(_before_optimizer))
        _patches.enter_context(hooks.register_optimizer_step_post_hook(_after_optimizer))
        install(_patches, [(DataLoader, "__iter__", _iterate), (_BaseDataLoaderIter, "__next__", _next)])
    _listeners[listener.clock] = ref(listener)
    return finalize(listener, _leave, listener.clock)


def _leave(clock: Clock) -> None:
    clock.closed, clock.running = True, False
    del _listeners[clock]
    if not _listeners:
        _patches.close()


def _open() -> list[Listener]:
    return [listener for reference in list(_listeners.values()) if (listener := reference())]


def _before_optimizer(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Lightning runs forward and backward in the step's closure. The optimizer's own work starts after that."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def start() -> Any:
        loss = closure() if closure else None
        for listener in _open():
            listener.optimizer_starts(optimizer)
        return loss

    if not callable(closure):
        closure = None
        return start()
    return ((args[0], start, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": start})


def _after_optimizer(optimizer: Optimizer, *_: object) -> None:
    for listener in _open():
        listener.optimizer_ends(optimizer)


def _timed(name: str, work: Callable[[], Any], iterator: _BaseDataLoaderIter | None = None) -> Any:
    """The wait for a loader passes on the emulated clock too. A loader inside a loader is part of that one."""
    clocks = [clock for clock in list(_listeners) if clock.ours and not clock.inside]
    with ExitStack() as stack:
        for clock in clocks:
            stack.enter_context(clock.playing())
            clock.counts_script = True
        start, result = clocks[0].wall() if clocks else 0.0, None
        try:
            result = work()
            return result
        finally:
            for clock in clocks:
                seconds = clock.wall() - start
                if iterator is not None and result is not None:
                    seconds = _emulated_wait(iterator, clock, seconds)
                clock.playback.spend("load", "loader", name, seconds)


def _emulated_wait(iterator: _BaseDataLoaderIter, clock: Clock, real_seconds: float) -> float:
    workers, timer = _workers.get(iterator, {}).get(clock), facts_of(iterator).timer
    if workers and timer and (batch_seconds := timer.batch_seconds()):
        return workers.wait_seconds(clock.playback.now, batch_seconds)
    return real_seconds


def _iterate(original: Any, loader: DataLoader[Any]) -> Any:
    clocks = [clock for clock in list(_listeners) if not clock.paced and loader.num_workers]
    with timing_workers(loader) if clocks else nullcontext():
        iterator = _timed("start the loader", lambda: original(loader))
    if isinstance(iterator, _BaseDataLoaderIter):
        _workers[iterator] = {clock: _Workers(loader, clock) for clock in clocks}
        if loader.pin_memory:
            _pinning.add(iterator)
    return iterator


def _next(original: Any, iterator: _BaseDataLoaderIter) -> Any:
    counting = [listener for listener in _open() if not listener.clock.inside]
    batch = _timed("next batch", lambda: original(iterator), iterator)
    for listener in counting:
        listener.loaded(iterator)
        if not listener.clock.running:
            _emulated_wait(iterator, listener.clock, 0.0)
    if iterator in _pinning:
        pinned.update((tensor, True) for tensor in tensors_in(batch))
    return batch
