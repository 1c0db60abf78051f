"""Counts the samples trained on. A sample counts once, however many models and passes it goes through."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.utils.data.dataloader import _BaseDataLoaderIter

from emulator.capture.record.loop import LoaderFacts, facts_of


@dataclass
class _Epoch:
    facts: LoaderFacts
    uncounted: int = 0
    taken: int = 0


class Samples:
    def __init__(self) -> None:
        self.loader: LoaderFacts | None = None
        """The latest loader to have fed a backward pass."""
        self._by_model: Counter[int] = Counter()
        self._epochs: WeakKeyDictionary[_BaseDataLoaderIter, _Epoch] = WeakKeyDictionary()
        self._latest: _Epoch | None = None
        self._loaded = self.batches = 0

    def loaded(self, iterator: _BaseDataLoaderIter) -> None:
        self.batches += 1
        epoch = self._latest = self._epochs.setdefault(iterator, _Epoch(facts_of(iterator)))
        size = epoch.facts.batch or 0
        size = max(0, min(size, epoch.facts.samples - epoch.taken)) if epoch.facts.samples else size
        epoch.uncounted, epoch.taken = epoch.uncounted + size, epoch.taken + size

    def trained_on(self, model: int, batch: int, processes: int) -> None:
        self._by_model[model] += batch * processes
        if epoch := self._latest:  # a loader for evaluation is never the latest at a backward pass
            self._loaded += epoch.uncounted * processes
            self.loader, epoch.uncounted = epoch.facts, 0

    @property
    def count(self) -> int:
        """Without a DataLoader, the model that saw the fewest decides: a GAN's generator sees each once."""
        counts = self._by_model.values()
        return min(self._loaded, max(counts)) if self._loaded else min(counts, default=0)
