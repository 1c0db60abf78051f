"""What recording and live emulation both learn about a training loop, from its optimizers and loaders."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import Optimizer
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from emulator.trace import schema as stored

SEVERAL_PASSES = (
    "An iteration has several different backward passes, and the trace holds them all. On several GPUs each "
    "gradient is taken to be exchanged once; DDP does so after every pass that reaches it."
)
SEVERAL_BATCHES = (
    "An iteration takes {} batches from DataLoaders, but the trace's samples and epochs count one."
)
_MOST_STEPS = 50
"""An optimizer that has rested for so many steps of the others is no longer part of the loop."""
_TIMED_PER_WORKER = 8

Patch = tuple[object, str, Callable[..., Any]]
"""(owner, name, around): `owner.name(...)` is to call `around(the original, ...)`."""


def install(stack: ExitStack, patches: Iterable[Patch]) -> None:
    """Applies the patches until `stack` closes, but for those whose target this PyTorch lacks.

    Classes are patched, not instances, so a model that is copied or saved meanwhile carries nothing of ours.
    """

    def wrapped(original: Any, around: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: around(original, *args, **kwargs)

    # All originals are read first, so that a subclass does not inherit the patch of its base.
    found = [(owner, name, getattr(owner, name, None), around) for owner, name, around in patches]
    for owner, name, original, around in found:
        if original is not None:
            stack.enter_context(patch.object(owner, name, wrapped(original, around)))


def parameter_ids(optimizer: Optimizer) -> frozenset[int]:
    return frozenset(id(parameter) for group in optimizer.param_groups for parameter in group["params"])


class Turns:
    """An iteration ends when every optimizer has stepped. Each is known by the parameters that it steps."""

    def __init__(self) -> None:
        self.changes = 0
        """How often an optimizer has joined or left, which makes the earlier iterations unlike the later ones."""
        self._known: list[frozenset[int]] = []
        self._stepped: list[frozenset[int]] = []

    def ends_with(self, optimizer: Optimizer) -> bool:
        own = parameter_ids(optimizer)
        if own not in self._known:
            # One that shares parameters with an earlier one wraps or replaces it.
            others = [other for other in self._known if other.isdisjoint(own)]
            self.changes += 0 < len(others) == len(self._known)
            self._known, self._stepped = [*others, own], others
        self._stepped.append(own)
        if len(self._stepped) > _MOST_STEPS + len(self._known):
            self._known, self.changes = list(dict.fromkeys(self._stepped)), self.changes + 1
        if ends := set(self._stepped).issuperset(self._known):
            self._stepped = []
        return ends


def period(passes: Sequence[Hashable]) -> int:
    """The length of the shortest run of passes that the rest repeat, as under gradient accumulation."""
    count = len(passes)
    return next(n for n in range(1, count + 1) if list(passes[:n]) * (count // n) == list(passes))


def optimizer_kind(optimizer: Optimizer) -> stored.Optimizer:
    """The nearest of the kinds that can be estimated, by name or else by how much state it keeps."""
    name = type(optimizer).__name__.lower()
    if "lamb" in name:
        return "lamb"
    if "adam" in name:
        return "fused-adam" if "fused" in name or optimizer.defaults.get("fused") else "adam"
    for parameter, state in optimizer.state.items():
        if sum(getattr(value, "shape", None) == parameter.shape for value in state.values()) > 1:
            return "adam"
    return "sgd"


def has_sync_batchnorm(model: nn.Module) -> bool | None:
    return any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()) or None


def cuda_fp32_precision() -> stored.Precision | None:
    """What PyTorch's TF32 switches ask of a GPU; None if they are as by default. It needs no device."""
    try:
        products, convolutions = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    except RuntimeError:  # once the newer setting has been used, the older one cannot be read
        return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None
    return "tf32" if products else None if convolutions else "fp32"


def cudnn_switches() -> dict[str, Any]:
    """The fields `cudnn_benchmark` and `cudnn_v8`, each None if it is as by default. It needs no device."""
    return {
        "cudnn_benchmark": torch.backends.cudnn.benchmark or None,
        "cudnn_v8": False if os.environ.get("TORCH_CUDNN_V8_API_DISABLED") == "1" else None,
    }


class WorkerTimer:
    """Times a loader's workers from inside. A `worker_init_fn` reaches them however they were started."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.original: Callable[[int], None] | None = loader.worker_init_fn
        self.seconds = multiprocessing.RawArray("d", loader.num_workers * _TIMED_PER_WORKER)

    def __call__(self, worker: int) -> None:
        if self.original:
            self.original(worker)
        slots = list(range(worker * _TIMED_PER_WORKER, (worker + 1) * _TIMED_PER_WORKER))
        patches = ExitStack()

        def timed(original: Any, *args: Any) -> Any:
            start = time.perf_counter()
            batch = original(*args)
            if slots:
                self.seconds[slots.pop()] = time.perf_counter() - start
            else:
                patches.close()
            return batch

        fetchers = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
        install(patches, [(fetcher, "fetch", timed) for fetcher in fetchers])

    def batch_seconds(self) -> float | None:
        return statistics.median(filter(None, self.seconds)) if any(self.seconds) else None


def timing_workers(loader: DataLoader[Any]) -> AbstractContextManager[object]:
    """The workers that start in this context time their first batches."""
    if not loader.num_workers:
        return nullcontext()
    return patch.object(loader, "worker_init_fn", WorkerTimer(loader))


@dataclass(frozen=True)
class LoaderFacts:
    batch: int | None
    samples: int | None
    """How many an epoch has, over all ranks."""
    drop_last: bool
    workers: int
    timer: WorkerTimer | None


_facts: WeakKeyDictionary[_BaseDataLoaderIter, LoaderFacts] = WeakKeyDictionary()


def facts_of(iterator: _BaseDataLoaderIter) -> LoaderFacts:
    """Reads the iterator, which is all that can be seen of a loader that started before it was watched."""
    if iterator in _facts:
        return _facts[iterator]
    batches, timer = iterator._index_sampler, getattr(iterator, "_worker_init_fn", None)
    batch, sampler = getattr(batches, "batch_size", None), getattr(batches, "sampler", None)
    # A sampler may pick a subset, but a DistributedSampler counts only this rank's share.
    picks = isinstance(sampler, Sized) and not hasattr(sampler, "num_replicas")
    source: Any = sampler if picks else iterator._dataset
    samples = None
    with suppress(TypeError, NotImplementedError):  # a stream may not know its length
        samples = batch and len(source)
    drop_last = bool(getattr(batches, "drop_last", False))
    timer = timer if isinstance(timer, WorkerTimer) else None
    _facts[iterator] = LoaderFacts(batch, samples or None, drop_last, iterator._num_workers, timer)
    return _facts[iterator]
