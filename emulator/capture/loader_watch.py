"""Times a DataLoader's workers from inside, so that no sample is loaded twice and no random number is drawn."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch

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


def batch_size(loader: DataLoader[Any]) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def drops_last(loader: DataLoader[Any]) -> bool:
    return bool(getattr(loader.batch_sampler, "drop_last", loader.drop_last))


def epoch_samples(loader: DataLoader[Any]) -> int | None:
    """Over all ranks. A sampler may pick a subset; an iterable data set may not know its length."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    source = (
        sampler if isinstance(sampler, Sized) and not hasattr(sampler, "num_replicas") else loader.dataset
    )
    with suppress(TypeError, NotImplementedError):
        if batch_size(loader) and isinstance(source, Sized):
            return len(source) or None
    return None
