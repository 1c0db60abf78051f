"""Runs PyTorch's real DDP and FSDP as rank 0 of many, on the CPU, and logs the collectives that they issue."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from emulator.capture.operators import describe, tensors_in

PRODUCTS = ("convolution", "matmul")
_OPS = {
    "reduce_scatter": "reduce-scatter",
    **{name: name for name in ("allgather", "allreduce", "broadcast")},
}


class Sent(NamedTuple):
    op: str
    bytes: int
    """As nccl-tests counts them: the whole buffer."""
    products: int
    """Convolutions and matrix products launched before it, which places it among the compute."""


@contextlib.contextmanager
def fake_ranks(count):
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


class CollectiveLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent, self._products = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func._schema.name
        if name == "c10d::_allgather_base_":  # the fake group takes only flat buffers
            args = (args[0].view(-1), *args[1:])
        result = func(*args, **(kwargs or {}))
        if name.startswith("c10d::"):
            op = next(op for part, op in _OPS.items() if part in name)
            self.sent.append(Sent(op, max(each.nbytes for each in tensors_in(args)), self._products))
        elif "convolution" in name or name.endswith("mm"):
            works = describe(func, args, kwargs or {}, result)
            self._products += sum(work.kind in PRODUCTS for work in works)
        return result


def allreduce_hook(state, bucket):
    """The reducer's own allreduce waits on a future that the fake group never completes."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


@contextlib.contextmanager
def synchronised_batch_norms():
    """Sends every BatchNorm2d through the real SyncBatchNorm function; its CUDA kernels only keep their shapes."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var, self.eps, self.momentum
        return SyncBatchNorm.apply(
            x, self.weight, self.bias, *statistics, dist.group.WORLD, dist.get_world_size()
        )

    def per_channel(count):
        return lambda x, *_: tuple(x.new_ones(x.shape[1]) for _ in range(count))

    with (
        mock.patch.object(nn.BatchNorm2d, "forward", forward),
        mock.patch.multiple(
            torch,
            batch_norm_stats=per_channel(2),
            batch_norm_gather_stats_with_counts=per_channel(2),
            batch_norm_backward_reduce=per_channel(4),
            batch_norm_elemt=lambda x, *_: x.clone(),
            batch_norm_backward_elemt=lambda x, *_: x.clone(),
        ),
    ):
        yield
