"""`actual` mode against PyTorch's own DataParallel, on stand-in devices."""

import copy
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import emulator
from emulator import live
from emulator.capture.meta.capture import capture
from emulator.capture.subject import map_tensors
from emulator.live.tensors import plain
from tests.oracles.stand_in_gpus import stand_in_gpus

pytestmark = pytest.mark.filterwarnings("ignore:Was asked to gather", "ignore:Extrapolating")

Pair = namedtuple("Pair", "scores hidden")


class Net(nn.Module):
    def __init__(self, returns="tensor"):
        super().__init__()
        self.returns = returns
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten())
        self.head, self.unused = nn.Linear(16, 5), nn.Linear(2, 2)
        self.head.bias.requires_grad_(False)

    def forward(self, images, labels=None, scale=1.0):
        hidden = self.body(images)
        scores = self.head(hidden) * scale
        loss = nn.functional.cross_entropy(scores, labels)
        return {
            "tensor": scores,
            "tuple": (scores, [hidden, None]),
            "named": Pair(scores, hidden),
            "dict": {"loss": loss, "scores": scores},
            "scalar": loss,
        }[self.returns]


def first(output):
    while not isinstance(output, torch.Tensor):
        output = next(iter(output.values() if isinstance(output, dict) else output))
    return output


def trained(wrapper, batches):
    """Everything that a few steps and an evaluation produce."""
    generator, seen = torch.Generator().manual_seed(1), []
    optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for size in batches:
        images = torch.randn(size, 3, 4, 4, generator=generator, dtype=torch.float64, requires_grad=True)
        labels = torch.randint(5, (size,), generator=generator)
        optimizer.zero_grad()
        output = wrapper(images, labels=labels, scale=2.0)
        first(output).square().mean().backward()
        seen += [output, images.grad, [each.grad for each in wrapper.parameters()]]
        optimizer.step()
    with torch.no_grad():
        seen.append(wrapper.eval()(images, labels=labels))
    return map_tensors(plain, seen), wrapper.state_dict()


@pytest.mark.parametrize(
    ("returns", "gpus", "batches"),
    [
        ("tensor", 4, [8, 8, 10, 9, 1]),  # even; 3,3,3,1; one GPU idle; a lone replica
        ("tensor", 1, [8, 3]),
        ("tuple", 2, [8, 7]),
        ("named", 3, [6, 7]),
        ("dict", 4, [8, 10]),
        ("scalar", 8, [16, 17]),
    ],
)
def test_numbers_are_those_of_real_data_parallel(returns, gpus, batches):
    torch.manual_seed(0)
    model = Net(returns).double()
    with stand_in_gpus(gpus):
        expected, expected_state = trained(nn.DataParallel(copy.deepcopy(model)), batches)
    with live.DataParallel(model, gpus=gpus, mode="actual") as wrapper:
        got, state = trained(wrapper, batches)
    assert type(got[0]) is type(expected[0])
    assert list(state) == list(expected_state)
    assert_close((got, state), (expected, expected_state), rtol=0, atol=1e-13)


def test_batch_norm_sees_only_the_first_replica():
    images = torch.randn(8, 3, 2, 2)
    with live.DataParallel(nn.BatchNorm2d(3, momentum=1.0), gpus=4, mode="actual") as wrapper:
        wrapper(images)
    assert_close(wrapper.module.running_mean, images[:2].mean((0, 2, 3)))


def test_splits_along_another_dimension():
    torch.manual_seed(0)
    model, tokens = nn.GRU(4, 6).double(), torch.randn(5, 7, 4, dtype=torch.float64)
    with stand_in_gpus(2):
        expected = nn.DataParallel(copy.deepcopy(model), dim=1)(tokens)
    with live.DataParallel(model, gpus=2, dim=1, mode="actual") as wrapper:
        assert_close(map_tensors(plain, wrapper(tokens)), expected)


def test_the_virtual_clock_ignores_real_compute_and_never_sleeps(wall):
    model, images = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 5)), torch.randn(32, 64)
    expected = emulator.predict(trace=capture(model, images[:8]), gpus=4, optimizer="sgd").step_seconds
    model[0].register_forward_hook(lambda *_: wall.sleep(1.0))
    model[0].weight.register_hook(lambda _: wall.sleep(1.0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with live.DataParallel(model, gpus=4, mode="actual") as wrapper:
        for _ in range(3):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(wrapper(images), torch.zeros(32, dtype=torch.int64))
            loss.backward()
            wall.sleep(1.0)  # as clipping on the CPU would
            optimizer.step()
            loss.item()
        assert wrapper.report().seconds == pytest.approx(3 * expected)
    assert wall.now == 3 * 6.0
