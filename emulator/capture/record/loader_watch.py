"""Describes a DataLoader, and times its workers from inside: no sample is loaded twice."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

_BATCHES = 8
"""Timed per worker."""


class WorkerTimer:
    """A `worker_init_fn`, which is the one thing that reaches a worker however it was started."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.original: Callable[[int], None] | None = loader.worker_init_fn
        self.seconds = multiprocessing.RawArray("d", loader.num_workers * _BATCHES)

    def __call__(self, worker: int) -> None:
        if self.original:
            self.original(worker)
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            self._time(fetcher, list(range(worker * _BATCHES, (worker + 1) * _BATCHES)))

    def _time(self, fetcher: Any, slots: list[int]) -> None:
        plain = fetcher.fetch

        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            batch = plain(*args)
            self.seconds[slots.pop()] = time.perf_counter() - start
            if not slots:
                fetcher.fetch = plain
            return batch

        fetcher.fetch = timed

    def batch_seconds(self) -> float | None:
        times = [each for each in self.seconds if each]
        return statistics.median(times) if times else None


@dataclass(frozen=True)
class LoaderFacts:
    batch: int | None
    samples: int | None
    """In an epoch, over all ranks."""
    drop_last: bool
    workers: int
    timer: WorkerTimer | None


def facts_of(iterator: _BaseDataLoaderIter) -> LoaderFacts:
    """From the iterator, which is all that can be seen of a loader that started before the recording."""
    batches, timer = iterator._index_sampler, getattr(iterator, "_worker_init_fn", None)
    batch, sampler = getattr(batches, "batch_size", None), getattr(batches, "sampler", None)
    # A sampler may pick a subset, but a DistributedSampler counts only this rank's share.
    source = (
        sampler if isinstance(sampler, Sized) and not hasattr(sampler, "num_replicas") else iterator._dataset
    )
    samples = None
    with suppress(TypeError, NotImplementedError):  # a stream may not know its length
        samples = len(source) if batch and isinstance(source, Sized) else None
    drop_last = bool(getattr(batches, "drop_last", False))
    timer = timer if isinstance(timer, WorkerTimer) else None
    return LoaderFacts(batch, samples or None, drop_last, iterator._num_workers, timer)
