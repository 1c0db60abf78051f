"""Each what-if against the same change made to a PyTorch model, which is then captured and run under real DDP."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from emulator.capture.meta.capture import capture
from emulator.strategies.simulate import simulate
from tests.methods.networks import (
    Checkpointed,
    Encoder,
    Residual,
    blurred,
    flops,
    job_of,
    plain_cnn,
    saved_bytes,
)
from tests.oracles.fake_ranks import CollectiveLog, allreduce_hook, fake_ranks

BATCH = 4
CNNS = [Residual, plain_cnn]


def example(make):
    torch.manual_seed(0)
    return torch.randint(100, (BATCH, 24)) if make is Encoder else torch.randn(BATCH, 3, 96, 96)


@cache
def unchanged(make):
    return capture(make(), example(make))


def one_pass(model, x):
    model(x).sum().backward()


def really_sent(model, x, step=one_pass, hook=allreduce_hook):
    """Bytes in the collectives of DDP's third step, once it has rebuilt its buckets."""
    with fake_ranks(4):
        wrapped = DistributedDataParallel(model)
        wrapped.register_comm_hook(None, hook)
        for _ in range(2):
            step(wrapped, x)
        with CollectiveLog() as log:
            step(wrapped, x)
    return sum(each.bytes for each in log.sent)


def predicted(make, **what_if):
    job = job_of(
        trace=unchanged(make), gpus=4, strategy="ddp", precision="fp32", input_on="device", **what_if
    )
    sent = sum(span.bytes for span in simulate(job).spans if span.resource == "link")
    return flops(job.workload.trace) * job.batch.passes, saved_bytes(job.workload.trace), sent


def real(model, x):
    trace = capture(model, x)
    return flops(trace), saved_bytes(trace), really_sent(model, x)


def close(figures):
    return pytest.approx(figures, rel=0.03)


@pytest.mark.parametrize("make", CNNS)
@pytest.mark.parametrize(("rows", "columns"), [(0.15, 0.15), (0.05, 0.3)])
def test_colout(make, rows, columns):
    x = example(make)
    x = x[:, :, torch.randperm(96)[: int(96 * (1 - rows))].sort().values]
    x = x[:, :, :, torch.randperm(96)[: int(96 * (1 - columns))].sort().values]
    expected = close(real(make(), x))
    for batch in ("yes", "no"):
        assert predicted(make, method=f"colout:p_row={rows},p_col={columns},batch={batch}") == expected
    assert predicted(make) != expected


@pytest.mark.parametrize(("make", "first"), [(Residual, True), (Residual, False), (plain_cnn, True)])
def test_blurpool(make, first):
    expected = close(real(blurred(make(), first), example(make)))
    assert predicted(make, method=f"blurpool:blur_first={first}") == expected
    assert predicted(make) != expected


@pytest.mark.parametrize("make", [Residual, Encoder])
def test_layer_freezing(make):
    """Three quarters through training, half of the layers are frozen."""
    model = make()
    layers = [each for each in model.modules() if list(each.parameters(recurse=False))]
    for layer in layers[: len(layers) // 2]:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
    assert predicted(make, method="layer-freezing") == close(real(model, example(make)))


@pytest.mark.parametrize("make", [Residual, Encoder])
def test_freezing_a_layer_in_the_middle(make, tmp_path):
    model, path = make(), tmp_path / "schedule.yaml"
    model.blocks[1].requires_grad_(False)
    path.write_text("blocks.1: {freeze: true}")
    assert predicted(make, schedule=path) == close(real(model, example(make)))


def test_a_frozen_convolution_still_keeps_its_input(tmp_path):
    """Here it is a pooling's result, which nothing else saves."""
    model, path = plain_cnn(), tmp_path / "schedule.yaml"
    model[3].requires_grad_(False)
    path.write_text("'3': {freeze: true}")
    figures = predicted(plain_cnn, schedule=path)
    assert figures == close(real(model, example(plain_cnn)))
    assert figures[1] == saved_bytes(unchanged(plain_cnn))


@pytest.mark.parametrize("make", [Residual, Encoder])
@pytest.mark.parametrize("every", [1, 2])
def test_checkpointing(make, every):
    model = make()
    for index in range(0, 3, every):
        model.blocks[index] = Checkpointed(model.blocks[index])
    expected = close(real(model, example(make)))
    assert predicted(make, method=f"checkpointing:every={every}") == expected
    assert predicted(make) != expected


def test_sam():
    def step(model, x):
        model.zero_grad()
        one_pass(model, x)
        with torch.no_grad():
            norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm()
            moves = [(each, 0.05 * each.grad / (norm + 1e-12)) for each in model.parameters()]
            for each, move in moves:
                each.add_(move)
        model.zero_grad()
        one_pass(model, x)
        with torch.no_grad():
            for each, move in moves:
                each.sub_(move)

    model, x = Residual(), example(Residual)
    with FlopCounterMode(display=False) as counter:
        step(model, x)
    # The first pass's activations are gone before the second starts.
    expected = counter.get_total_flops(), saved_bytes(capture(model, x)), really_sent(model, x, step)
    assert predicted(Residual, method="sam") == close(expected)


def test_compression(monkeypatch):
    """PyTorch's own hook runs; only the future is replaced, as the fake group never completes one."""
    all_reduce = torch.distributed.all_reduce

    class Done:
        def __init__(self, tensor, **_):
            all_reduce(tensor)
            self.future = torch.futures.Future()
            self.future.set_result([tensor])

        def get_future(self):
            return self.future

    monkeypatch.setattr(torch.distributed, "all_reduce", Done)
    trace, sent = unchanged(Residual), really_sent(Residual(), example(Residual), hook=fp16_compress_hook)
    assert predicted(Residual, method="compress-gradients") == close((flops(trace), saved_bytes(trace), sent))
    assert predicted(Residual)[2] > 1.9 * sent


def test_selective_backprop():
    class Selective(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = Residual()

        def forward(self, x):
            with torch.no_grad():
                order = self.model(x).logsumexp(1).argsort()
            return self.model(x[order[: len(x) // 2]])

    trace = capture(Selective(), example(Residual))
    assert predicted(Residual, method="selective-backprop")[:2] == close((flops(trace), saved_bytes(trace)))


def test_methods_compose():
    model, x = blurred(Residual(), blur_first=True), example(Residual)[:, :, :81, :81].contiguous()
    for index in range(3):
        model.blocks[index] = Checkpointed(model.blocks[index])
    assert predicted(Residual, method="checkpointing colout blurpool") == close(real(model, x))
