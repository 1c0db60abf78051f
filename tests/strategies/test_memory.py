"""Peak memory against PyTorch's own tracker and against published runs."""

import csv
import statistics

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.optim import ZeroRedundancyOptimizer

from emulator.common.files import data_folder
from emulator.common.units import MIB
from emulator.scenario.parsing import is_field
from emulator.strategies.simulate import peak_memory
from tests.oracles.fake_ranks import allreduce_hook, fake_ranks
from tests.strategies.models import Transformer, job_of, loss_of, sharded, trace_of

SIZES = {"width": 64, "depth": 3, "words": 1000, "length": 32}


class Untied(Transformer):
    """Its root unit holds two large tensors, and the head's gradient is the first to arrive."""

    def __init__(self, **sizes):
        super().__init__(**sizes | {"words": 4000})
        self.head.weight = torch.nn.Parameter(self.embed.weight.detach().clone())


CASES = pytest.mark.parametrize(
    ("build", "batch"),
    [(Transformer, 1), (Untied, 1), (Transformer, 8)],
    ids=["small batch", "large root", "mostly activations"],
)


def train(model, optimizer, batch, zero_grad="none"):
    optimizer.zero_grad(set_to_none=zero_grad == "none")
    scores = model(model.example(batch))
    loss_of(scores).backward()
    optimizer.step()


def optimizer_for(model, name):
    """The foreach paths are the default on a GPU."""
    if name == "sgd":
        return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, foreach=True)
    return torch.optim.Adam(model.parameters(), **{"fused" if name == "fused-adam" else "foreach": True})


def tracked_peak(model, tracker, optimizer, batch, **loop):
    with tracker:
        train(model, optimizer, batch, **loop)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


@CASES
@pytest.mark.parametrize(
    ("optimizer", "loop"),
    [("adam", {}), ("sgd", {}), ("fused-adam", {}), ("adam", {"zero_grad": "keep"})],
    ids=str,
)
def test_one_gpu_is_within_a_tenth_of_the_tracker(build, batch, optimizer, loop):
    model = build(**SIZES)
    real, tracker = optimizer_for(model, optimizer), MemTracker()
    train(model, real, 1)
    tracker.track_external(model, real)
    job = job_of(trace=trace_of(build, **SIZES), batch_per_gpu=batch, optimizer=optimizer, **loop)
    assert peak_memory(job)[0].total == pytest.approx(
        tracked_peak(model, tracker, real, batch, **loop), rel=0.1
    )


@CASES
@pytest.mark.parametrize(
    "fields", [{}, {"strategy": "zero2"}, {"sharding": "hybrid"}, {"mixed_precision": True}], ids=str
)
def test_fsdp_is_within_a_tenth_of_the_tracker(build, batch, fields):
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    with fake_ranks(8):
        model = sharded(build(**SIZES), **fields)
        optimizer = optimizer_for(model, "adam")
        train(model, optimizer, 1)
        optimizer.zero_grad()
        real = tracked_peak(model, FSDPMemTracker(model, optimizer), optimizer, batch)
    machine = {"gpus": 8, "nodes": 2, "network": "ib-200g", "strategy": "fsdp"}
    job = job_of(trace=trace_of(build, **SIZES), batch_per_gpu=batch, **machine | fields)
    assert peak_memory(job)[0].total == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("bucket_view", [False, True])
def test_ddp_is_within_a_tenth_of_the_tracker(bucket_view):
    model, tracker = Transformer(**SIZES), MemTracker()
    optimizer = optimizer_for(model, "sgd")
    with fake_ranks(8):
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
        wrapped.register_comm_hook(None, allreduce_hook)
        wrapped.example = model.example
        train(wrapped, optimizer, 1)
        optimizer.zero_grad()
        tracker.track_external(model, optimizer)
        real = tracked_peak(wrapped, tracker, optimizer, 1)  # the second step, which makes the buckets anew
    fields = {"strategy": "ddp", "gpus": 8, "optimizer": "sgd", "bucket_view": bucket_view}
    job = job_of(trace=trace_of(Transformer, **SIZES), batch_per_gpu=1, **fields)
    assert peak_memory(job)[0].total == pytest.approx(real, rel=0.1)


def test_zero1_leaves_the_largest_tensors_state_on_one_rank():
    model = Transformer(**SIZES)
    with fake_ranks(8):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01, momentum=0.9)
        train(model, optimizer, 1)
    real = sum(state["momentum_buffer"].nbytes for state in optimizer.optim.state.values())
    job = job_of(trace=trace_of(Transformer, **SIZES), strategy="zero1", gpus=8, optimizer="sgd")
    assert peak_memory(job)[0].parts["optimizer"] == pytest.approx(real, rel=0.1)


def test_mixed_precision_keeps_fp32_weights_and_state_on_one_gpu_too():
    parts = peak_memory(job_of(model="gpt2", strategy="fsdp", gpus=1, mixed_precision=True))[0].parts
    assert parts["weights"] + parts["optimizer"] >= 3 * 4 * 124e6


def test_published_peaks_are_met_within_three_percent():
    with open(data_folder("calibration") / "runs" / "single-gpu.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["measured_memory_mib"]]
    errors = []
    for row in rows:
        job = job_of(**{name: value for name, value in row.items() if is_field(name)})
        errors.append(abs(peak_memory(job)[0].total / MIB / float(row["measured_memory_mib"]) - 1))
    assert len(errors) > 600
    assert statistics.median(errors) < 0.03
