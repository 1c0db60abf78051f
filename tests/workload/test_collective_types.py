"""What a trace's collectives send in another precision, against what torch sends when run in it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import emulator
from emulator.capture.profiler.importer import import_profile
from emulator.transforms.precision import with_precision
from tests.oracles.fake_ranks import CollectiveLog, fake_ranks
from tests.profiler.synthetic import Loop


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


class Talking(nn.Module):
    """Sends a lookup, which autocast leaves alone, a product, which it does not, and integers."""

    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(50, 16), nn.Linear(16, 24)

    def forward(self, tokens):
        dist.all_reduce(tokens.clone())
        product = self.linear(Summed.apply(self.table(tokens)))
        dist.all_gather_single(product.new_empty(2 * product.numel()), product.detach().view(-1))
        return Summed.apply(product)


def step(model, autocast=False):
    with torch.autocast("cpu", torch.bfloat16, autocast):
        loss = model(torch.zeros(4, 10, dtype=torch.long)).sum()
    loss.backward()


@pytest.fixture(scope="module")
def recorded():
    model = Talking()
    with fake_ranks(2), emulator.record(model, warmup=1, steps=2) as recorder:
        while not recorder.done:
            step(model)
    return recorder.trace


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp64", torch.float64), ("bf16-mixed", torch.float32)]
)
def test_a_recorded_models_own_collectives(recorded, precision, dtype):
    with fake_ranks(2), CollectiveLog() as log:
        step(Talking().to(dtype), autocast=precision == "bf16-mixed")
    ours = [each.collective for each in with_precision(recorded, precision).primitives if each.collective]
    assert [(each.op, each.bytes) for each in ours] == [(each.op, each.bytes) for each in log.sent]


@pytest.mark.parametrize(("shapes", "precision"), [(True, "amp"), (True, "fp16"), (False, "fp16")])
def test_a_profiles_collectives_take_half_as_long_in_16_bits(tmp_path, shapes, precision):
    loop = Loop(world_size=4, batch=512, width=1024, sharding="rows", allreduce=4000, shapes=shapes)
    trace = import_profile([loop.write(tmp_path / "profile.json")])
    own, halved = (emulator.predict(trace=trace, precision=each) for each in ("fp32", precision))
    sent = [each for each in halved.job.workload.trace.primitives if each.collective]
    assert [(each.collective.bytes, each.device_seconds) for each in sent] == [(512 * 1024 * 2, (0.002,))] * 4
    assert halved.step_seconds < own.step_seconds - 4 * 0.002
