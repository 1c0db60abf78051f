"""The simulation against PyTorch's real DistributedDataParallel, as rank 0 of 8."""

import contextlib
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler

import emulator
from tests.oracles.fake_ranks import CollectiveLog, allreduce_hook, fake_ranks, synchronised_batch_norms
from tests.strategies.models import (
    Cnn,
    Transformer,
    cnn_with_unused_layer,
    frozen_cnn,
    job_of,
    loss_of,
    trace_of,
)
from tests.strategies.simulated import collectives

RANKS = 8


def real_steps(model, batch, accumulation=1, zero=False, **options):
    """What the first step sends, and what a steady one does. The second rebuilds the buckets."""
    with fake_ranks(RANKS):
        wrapped = nn.parallel.DistributedDataParallel(model, **options)
        wrapped.register_comm_hook(None, allreduce_hook)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0) if zero else None
        steps = []
        for _ in range(3):
            model.zero_grad()
            with CollectiveLog() as log:
                for index in range(accumulation):
                    with wrapped.no_sync() if index < accumulation - 1 else contextlib.nullcontext():
                        loss_of(wrapped(batch)).backward()
                if optimizer:
                    optimizer.step()
            steps.append(log.sent)
    return steps[0], steps[2]


def ddp_job(build, sizes=None, **fields):
    return job_of(**{"trace": trace_of(build, **(sizes or {})), "gpus": RANKS, "strategy": "ddp", **fields})


@pytest.mark.parametrize(
    ("build", "sizes"),
    [(Cnn, {"width": 420, "depth": 6}), (Transformer, {"width": 448})],
    ids=["cnn", "transformer"],
)
def test_default_buckets_in_the_first_and_in_a_steady_step(build, sizes):
    model = build(**sizes)
    first, steady = real_steps(model, model.example(2))
    job = ddp_job(build, sizes)
    assert sum(each.op == "allreduce" for each in steady) > 1
    assert collectives(job) == steady
    assert collectives(job.with_strategy(first_step=True)) == first


@pytest.mark.parametrize("build", [Cnn, Transformer, frozen_cnn])
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"bucket_mb": 0.01}, {"bucket_cap_mb": 0.01}),
        ({"bucket_mb": 1e-6}, {"bucket_cap_mb": 1e-6}),
        ({"bucket_mb": 0.01, "bucket_view": True}, {"bucket_cap_mb": 0.01, "gradient_as_bucket_view": True}),
        ({"bucket_mb": 0.01, "accumulation": 3}, {"bucket_cap_mb": 0.01, "accumulation": 3}),
        ({"bucket_mb": 0.01, "find_unused": True}, {"bucket_cap_mb": 0.01, "find_unused_parameters": True}),
    ],
    ids=["small buckets", "a bucket each", "bucket view", "accumulation", "find unused"],
)
def test_options(build, fields, options):
    model = build()
    assert collectives(ddp_job(build, **fields)) == real_steps(model, model.example(2), **options)[1]


def test_a_bucket_size_that_is_given_drops_the_small_first_bucket():
    model = Cnn(width=200)
    steady = real_steps(model, model.example(2), bucket_cap_mb=25)[1]
    assert collectives(ddp_job(Cnn, {"width": 200}, bucket_mb=25)) == steady


def test_a_tied_embedding_goes_last():
    last = collectives(ddp_job(Transformer, bucket_mb=1e-6))[-1]
    assert last.bytes == Transformer().embed.weight.nbytes


def test_unused_parameters_are_reduced_too():
    model = cnn_with_unused_layer()
    steady = real_steps(model, model.example(2), bucket_cap_mb=0.01, find_unused_parameters=True)[1]
    assert collectives(ddp_job(cnn_with_unused_layer, bucket_mb=0.01, find_unused=True)) == steady


def test_sync_batchnorm():
    model = Cnn()
    with synchronised_batch_norms():
        steady = real_steps(model, model.example(2), bucket_cap_mb=0.01)[1]
    assert sum(each.op == "allgather" for each in steady) == 3
    assert collectives(ddp_job(Cnn, bucket_mb=0.01, sync_batchnorm=True)) == steady


@pytest.mark.parametrize("build", [Cnn, Transformer])
def test_zero1_broadcasts_each_parameter_after_the_step(build):
    model = build()
    steady = real_steps(model, model.example(2), zero=True)[1]
    ours, count = collectives(ddp_job(build, strategy="zero1")), len(list(model.parameters()))
    assert ours[:-count] == steady[:-count]
    # They go owner by owner. Nothing runs beside them, so their order costs nothing.
    assert Counter(ours[-count:]) == Counter(steady[-count:])


def test_resnet50_has_the_buckets_of_real_gpu_traces():
    sent = collectives(job_of(model="resnet50", gpus=RANKS, strategy="ddp"))
    assert [each.bytes for each in sent if each.op == "broadcast"] == [212_480, 424]
    buckets = [8_196_000, 31_502_336, 26_255_360, 26_550_272, 9_724_160]
    assert [each.bytes for each in sent if each.op == "allreduce"] == buckets


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("gpus", [1, 3, 8])
@pytest.mark.parametrize("samples", [64, 89, 95, 96, 97, 1001])
def test_steps_per_epoch_match_the_sampler_and_the_loader(samples, gpus, drop_last):
    data = range(samples)
    ranked = DataLoader(data, 4, sampler=DistributedSampler(data, gpus, 0), drop_last=drop_last)
    whole = DataLoader(data, 4 * gpus, drop_last=drop_last)
    fields = {
        "trace": trace_of(Cnn),
        "gpus": gpus,
        "batch_per_gpu": 4,
        "samples": samples,
        "drop_last": drop_last,
    }
    for strategy, loader in (("ddp", ranked), ("dp", whole)):
        assert emulator.predict(strategy=strategy, **fields).steps_per_epoch == sum(1 for _ in loader)
