"""The simulation against PyTorch's real nn.DataParallel, on stand-in devices."""

import pytest
import torch
from torch import nn

from emulator.strategies.simulate import simulate
from tests.oracles.stand_in_gpus import stand_in_gpus
from tests.strategies.models import Cnn, Transformer, frozen_cnn, job_of, loss_of, trace_of

WIDE = {"width": 340, "depth": 4}
"""Tensors of 4.2 MB, so that the two grouping rules disagree."""


class WithLoss(Cnn):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)

    def example(self, batch):
        return super().example(batch), torch.zeros(batch, dtype=torch.int64)


class TwoHeads(Cnn):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(10, 7)

    def forward(self, x):
        scores = super().forward(x)
        return scores, self.other(scores)


def real_transfers(model, batch, gpus, from_host=True, accumulation=1):
    """One entry per copy or collective. A piece that is already on its device is not copied."""
    example = model.example(batch)
    arguments, transfers = example if isinstance(example, tuple) else (example,), []
    for _ in range(accumulation):
        with stand_in_gpus(gpus) as devices:
            outputs = nn.DataParallel(model)(*arguments)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            sum(loss_of(each) if each.dim() > 1 else each.mean() for each in outputs).backward()
        for index, transfer in enumerate(devices.transfers):
            pieces = list(enumerate(transfer.sizes))
            if index < len(arguments) and from_host:
                transfers += [(f"host to GPU {device}", size) for device, size in pieces]
            elif transfer.op == "scatter":
                transfers += [(f"GPU 0 to GPU {device}", size) for device, size in pieces[1:]]
            elif transfer.op == "gather":
                transfers += [(f"GPU {device} to GPU 0", size) for device, size in pieces[1:]]
            else:
                transfers.append((transfer.op, transfer.sizes[0]))
    return transfers


def simulated_transfers(**fields):
    return [(span.name, round(span.bytes)) for span in simulate(job_of(**fields)).spans if span.bytes]


@pytest.mark.parametrize(
    ("build", "sizes", "batch", "gpus"),
    [
        pytest.param(Cnn, WIDE, 8, 4, id="even"),
        pytest.param(Cnn, {}, 10, 4, id="uneven"),
        pytest.param(Cnn, {}, 9, 4, id="one idle"),
        pytest.param(Cnn, {}, 17, 8, id="two idle"),
        pytest.param(Cnn, {}, 1, 4, id="one sample"),
        pytest.param(frozen_cnn, WIDE, 4, 2, id="frozen"),
        pytest.param(Transformer, {}, 7, 3, id="tied"),
        pytest.param(WithLoss, {}, 10, 4, id="loss in model"),
        pytest.param(TwoHeads, {}, 10, 4, id="two outputs"),
    ],
)
@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_same_transfers_sizes_and_order(build, sizes, batch, gpus):
    ours = simulated_transfers(
        trace=trace_of(build, **sizes), global_batch=batch, gpus=gpus, input_on="device"
    )
    assert ours == real_transfers(build(**sizes), batch, gpus, from_host=False)


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_pinned_arguments_go_straight_to_each_gpu():
    ours = simulated_transfers(trace=trace_of(WithLoss), global_batch=10, gpus=4, input_on="pinned")
    assert ours == real_transfers(WithLoss(), 10, 4)


def test_a_pageable_batch_and_its_labels_go_whole_to_the_first_gpu():
    ours = simulated_transfers(trace=trace_of(Cnn), global_batch=10, gpus=4, input_on="host")
    moved = [("host to GPU 0", Cnn().example(10).nbytes), ("host to GPU 0", 10 * 8)]
    assert ours == moved + real_transfers(Cnn(), 10, 4, from_host=False)


def test_every_micro_batch_pays_again():
    ours = simulated_transfers(
        trace=trace_of(Cnn), global_batch=24, accumulation=3, gpus=4, input_on="device"
    )
    assert ours == real_transfers(Cnn(), 8, 4, from_host=False, accumulation=3)


def test_one_gpu_calls_the_module_directly():
    ours = simulated_transfers(trace=trace_of(Cnn), global_batch=8, gpus=1, input_on="device")
    assert ours == real_transfers(Cnn(), 8, 1, from_host=False) == []


def test_resnet50():
    ours = simulated_transfers(model="resnet50", global_batch=4, gpus=2, input="3x32x32", input_on="device")
    broadcasts = [size for name, size in ours if name == "broadcast"]
    assert (len(broadcasts), broadcasts[-3:]) == (9 + 2, [4_000, 212_480, 424])
    assert sum(name == "reduce" for name, _ in ours) == 13
    model = pytest.importorskip("torchvision", reason="the real ResNet-50 is torchvision's").models.resnet50()
    model.example = lambda batch: torch.ones(batch, 3, 32, 32)
    assert ours == real_transfers(model, 4, 2, from_host=False)


def test_the_reduce_never_overlaps_backward():
    spans = simulate(job_of(model="vgg16", gpus=4, link="pcie3")).spans
    backward_ends = max(span.end for span in spans if span.phase == "backward")
    assert min(span.start for span in spans if span.name == "reduce") >= backward_ends
