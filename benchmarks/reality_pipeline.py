"""One rank of a real two-process gloo pipeline, whose every stage is the model of reality_train.py.

It trains once per schedule, and prints each steady step's time.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from benchmarks.reality_train import BATCH, LAYERS, Layer

RANKS, MICRO_BATCHES, WIDTH, LAYER_MS = 2, 4, 64, 12
SCHEDULES = {
    "gpipe": ("ScheduleGPipe", 1),
    "1f1b": ("Schedule1F1B", 1),
    "interleaved": ("ScheduleInterleaved1F1B", 2),
}


def train(rank, name, count):
    parts = [nn.Sequential(*(Layer(WIDTH, LAYER_MS / 1e3) for _ in range(LAYERS))) for _ in range(count)]
    stages = [
        pipelining.PipelineStage(part, rank + index * RANKS, count * RANKS, torch.device("cpu"))
        for index, part in enumerate(parts)
    ]
    schedule = getattr(pipelining, name)(
        stages if count > 1 else stages[0], MICRO_BATCHES, loss_fn=nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=0.01, momentum=0.9)
    features, seconds = torch.randn(MICRO_BATCHES * BATCH, WIDTH), []
    for _ in range(4):
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        schedule.step(target=features) if rank else schedule.step(features)
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    print(f"step {statistics.median(seconds[1:]):.6f} s", flush=True)  # the first also finds the shapes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="The file through which the ranks meet.")
    parser.add_argument("rank", type=int)
    options = parser.parse_args()
    dist.init_process_group("gloo", f"file://{options.store}", rank=options.rank, world_size=RANKS)
    for name, count in SCHEDULES.values():
        train(options.rank, name, count)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
