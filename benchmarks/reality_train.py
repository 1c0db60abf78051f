"""The reality check's training script, which knows nothing of the emulator.

Its layers and its data set sleep instead of computing, so that four ranks on two cores do not slow one another.
It trains once per bucket size or worker count, and prints each steady step's time.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

LAYERS, WIDTH, BATCH = 8, 512, 8  # 1 MiB of gradients a layer
WARM_UP = 3


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, features, seconds):
        context.seconds = seconds
        time.sleep(seconds)
        return features * 1.0

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * context.seconds)
        return gradient * 1.0, None


class Layer(nn.Linear):
    def __init__(self, width, seconds):
        super().__init__(width, width, bias=False)
        self.seconds = seconds

    def forward(self, features):
        return Pause.apply(super().forward(features), self.seconds)


class Samples(Dataset):
    def __init__(self, count, width, seconds):
        self.features, self.seconds = torch.randn(count, width), seconds

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return self.features[index], index % 10


def train(options, workers, bucket_mb=None):
    model = nn.Sequential(*(Layer(options.width, options.layer_ms / 1e3) for _ in range(LAYERS)))
    if bucket_mb:
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mb)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    # The epoch outlasts the timed steps, so that the workers are busy to the end.
    data = Samples((WARM_UP + options.steps + 8) * BATCH, options.width, options.sample_ms / 1e3)
    ends = []
    for features, labels in DataLoader(data, BATCH, num_workers=workers):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        ends.append(time.perf_counter())
        if len(ends) > WARM_UP + options.steps:
            break
    # Over pairs of steps, since two workers hand over their batches two at a time.
    pairs = ends[WARM_UP::2]
    seconds = statistics.median(b - a for a, b in pairwise(pairs)) / 2
    print(f"step {seconds:.6f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=WIDTH)
    parser.add_argument(
        "--layer-ms", type=float, required=True, help="Forward; backward takes twice as long."
    )
    parser.add_argument("--sample-ms", type=float, default=0.0)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--workers", type=int, nargs="+", default=[0])
    parser.add_argument("--bucket-mb", type=int, nargs="+", help="Train under DDP.")
    parser.add_argument("--store", help="The file through which the ranks meet.")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--ranks", type=int)
    options = parser.parse_args()

    torch.manual_seed(0)
    if not options.bucket_mb:
        for workers in options.workers:
            train(options, workers)
        return
    dist.init_process_group("gloo", f"file://{options.store}", rank=options.rank, world_size=options.ranks)
    for bucket_mb in options.bucket_mb:
        train(options, 0, bucket_mb)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
