"""Wall time of a loop in `time` mode against `predict`, and the stall that a slow loader causes.

python -m benchmarks.live_timing
"""

import os
import statistics
import sys
import time
import warnings
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import emulator
from emulator import live
from emulator.capture.meta.capture import capture
from emulator.live.emulation import Emulation
from emulator.live.script import emulating
from emulator.report.text.table import format_table
from emulator.scenario.parsing import make_scenario
from examples.train_imagenet import resnet18

WARM_UP, STEPS, LIMIT = 4, 30, 0.03
IMAGE = (3, 224, 224)
CASES = [
    # How the model is wrapped, samples per GPU, whether the loop reads its loss, and the machine.
    ("wrapper", 128, True, {"gpu": "a100", "gpus": 4, "link": "nvlink"}),
    ("wrapper", 32, True, {"gpu": "v100", "gpus": 4, "link": "pcie3"}),
    ("wrapper", 256, False, {"gpu": "a100", "gpus": 2, "link": "pcie4"}),
    ("wrapper", 64, True, {"gpu": "v100", "gpus": 16, "nodes": 2, "network": "eth-25g", "strategy": "ddp"}),
    ("run", 128, True, {"gpu": "a100", "gpus": 4, "link": "nvlink"}),
    ("run", 64, True, {"gpu": "v100", "gpus": 1}),
]


@contextmanager
def wrapped(how, model, fields):
    """Yields the model and the function that moves a batch."""
    if how == "run":
        with emulating(Emulation(make_scenario(fields), "time", "warn")):
            yield nn.DataParallel(model).cuda(), lambda tensor: tensor.cuda()
    else:
        wrapper = live.DistributedDataParallel if "strategy" in fields else live.DataParallel
        with wrapper(model, **fields) as wrapping:
            yield wrapping, lambda tensor: tensor


def step_seconds(model, move, batches, reads):
    """The mean, after the first few."""
    optimizer, ends = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(move(images)), move(labels))
        loss.backward()
        optimizer.step()
        if reads:
            loss.item()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[WARM_UP]) / (len(ends) - 1 - WARM_UP)


def against_predict(model, trace):
    rows, errors = [["loop", "machine", "reads loss", "predict", "wall", "error"]], []
    for how, per_gpu, reads, fields in CASES:
        sync = "step" if reads else "none"
        predicted = emulator.predict(trace=trace, batch_per_gpu=per_gpu, sync=sync, **fields).step_seconds
        size = per_gpu * (1 if "strategy" in fields else fields["gpus"])
        batch = torch.empty(size, *IMAGE), torch.zeros(size, dtype=torch.int64)
        with wrapped(how, model, fields) as (emulated, move):
            wall = step_seconds(emulated, move, [batch] * (WARM_UP + STEPS), reads)
        errors.append(wall / predicted - 1)
        machine = " ".join(map(str, fields.values()))
        times = (f"{each * 1e3:.1f} ms" for each in (predicted, wall))
        rows.append([how, machine, "yes" if reads else "no", *times, f"{errors[-1]:+.1%}"])
    print(format_table(rows, "lllrrr"))
    return errors


class SlowBatches(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 10 + STEPS

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.zeros(128, 3, 8, 8), torch.zeros(128, dtype=torch.int64)


def stalls(model, trace):
    """The batches are tiny, so that the loader's time is its sleep; `trace` keeps the step that of full images."""
    fields = {"trace": trace, "gpu": "v100", "gpus": 2, "link": "nvlink"}
    step = emulator.predict(batch_per_gpu=64, **fields).step_seconds
    rows = [["workers", "a batch takes", "stall expected", "stall reported"]]
    for workers, seconds in ((0, step), (2, 4 * step), (2, step)):
        with live.DataParallel(model, **fields) as wrapper:
            totals = []

            def batches(workers=workers, seconds=seconds, totals=totals, wrapper=wrapper):
                for each in DataLoader(SlowBatches(seconds), None, num_workers=workers):
                    yield each
                    totals.append(wrapper._machine.playback.critical_path()["load", "loader"])

            step_seconds(wrapper, lambda tensor: tensor, batches(), True)
        # The first batches were prepared while the model was being captured.
        reported = statistics.mean(later - earlier for earlier, later in pairwise(totals[9:]))
        expected = max(seconds / workers - step, 0) if workers else seconds
        rows.append([workers, *(f"{each * 1e3:.1f} ms" for each in (seconds, expected, reported))])
    print(f"\nPer step of {step * 1e3:.1f} ms:\n{format_table(rows, 'rrrr')}")


def main():
    warnings.filterwarnings("ignore", "In time mode")
    model = resnet18(64)
    trace = capture(model, torch.empty(32, *IMAGE))
    errors = against_predict(model, trace)
    stalls(model, trace)
    print(f"\nLoad average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    return int(max(map(abs, errors)) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
