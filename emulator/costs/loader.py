"""torch.utils.data.DataLoader: workers that take turns to prepare whole batches."""

from __future__ import annotations

from msgspec import Struct, structs

DATASETS = {
    # Training samples, as each data set's own description gives them.
    "imagenette": 9_469,
    "imagenet": 1_281_167,
    "tiny-imagenet": 100_000,
    "cifar10": 50_000,
    "cifar100": 50_000,
    "mnist": 60_000,
    "fashion-mnist": 60_000,
    "coco": 118_287,
    "places365": 1_803_460,
    "squad": 87_599,
}


class Loader(Struct, frozen=True):
    sample_seconds: float
    """What one worker needs per sample."""
    workers: int
    prefetch_factor: int = 2
    cores: float | None = None
    """CPU cores for this loader and its training process; None if there are enough."""

    def taking(self, sample_seconds: float) -> Loader:
        return structs.replace(self, sample_seconds=sample_seconds)

    def batch_seconds(self, batch: float) -> float:
        """One worker's time per batch. The training process keeps a core busy too, polling the GPU."""
        crowding = (self.workers + 1) / self.cores if self.cores else 1.0
        return self.sample_seconds * batch * max(1.0, crowding)

    def period_seconds(self, batch: float) -> float:
        """The time between batches when the workers never pause."""
        return self.batch_seconds(batch) / max(self.workers, 1)

    def finish_seconds(self, batches: int, batch: float, last_batch: float, use_seconds: float) -> float:
        """When the last batch is handed over, if the loop takes `use_seconds` over each of the others.

        Worker k mod W prepares batch k, once batch k - W x prefetch_factor has been taken
        (`_MultiProcessingDataLoaderIter._try_put_index`). The queue soon repeats, so the middle is skipped.
        """
        depth = self.workers * self.prefetch_factor
        skipped = max(0, batches - 4 * depth) // self.workers * self.workers
        free = [0.0] * self.workers
        taken: list[float] = []
        for index in range(batches - skipped):
            size = last_batch if index == batches - skipped - 1 else batch
            asked = taken[index - depth] if index >= depth else 0.0
            worker = index % self.workers
            ready = free[worker] = max(free[worker], asked) + self.batch_seconds(size)
            taken.append(max(ready, taken[-1] + use_seconds) if taken else ready)
        return taken[-1] + skipped * max(use_seconds, self.period_seconds(batch))
