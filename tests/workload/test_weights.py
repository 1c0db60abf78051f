"""The packing rules and the optimizers' costs against PyTorch's own."""

import pytest
import torch
import torch.distributed
from hypothesis import given
from hypothesis import strategies as st
from torch._utils import _take_tensors
from torch.utils._python_dispatch import TorchDispatchMode

from emulator.capture.operators import tensors_in
from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.weights import Weight, pack_overshooting, pack_within

TENSORS = st.lists(
    st.builds(
        torch.empty, st.integers(1, 40), dtype=st.sampled_from([torch.float32, torch.float16, torch.int64])
    ),
    min_size=1,
    max_size=30,
)
LIMITS = st.integers(1, 300)


def packed(rule, tensors, *limits):
    weights = [
        Weight(str(i), each.nbytes, str(each.dtype), len(each), None) for i, each in enumerate(tensors)
    ]
    return [[int(each.name) for each in group] for group in rule(weights, *limits)]


@given(TENSORS, LIMITS, LIMITS)
def test_overshooting_is_the_reducers_rule(tensors, limit, first):
    groups, _ = torch.distributed._compute_bucket_assignment_by_size(tensors, [first, limit])
    assert sorted(packed(pack_overshooting, tensors, limit, first)) == groups


@given(TENSORS, LIMITS)
def test_within_is_the_rule_of_take_tensors(tensors, limit):
    index = {id(each): i for i, each in enumerate(tensors)}
    groups = [[index[id(each)] for each in group] for group in _take_tensors(tensors, limit)]
    assert packed(pack_within, tensors, limit) == groups


class Traffic(TorchDispatchMode):
    """Operators on whole weights, and how many times over they read or write them."""

    def __init__(self, elements):
        super().__init__()
        self.elements, self.operators, self.traffic = elements, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if read := {id(each) for each in tensors_in(args) if each.numel() == self.elements}:
            self.operators += 1
            self.traffic += len(read) + 1
        return result


@pytest.mark.parametrize(
    ("name", "build", "options"),
    [("sgd", torch.optim.SGD, {"momentum": 0.9}), ("adam", torch.optim.AdamW, {})],
)
def test_optimizer_costs_are_those_of_the_foreach_paths(name, build, options):
    weight = torch.zeros(100, requires_grad=True)
    weight.grad = torch.ones(100)
    optimizer = build([weight], lr=0.1, foreach=True, **options)
    optimizer.step()
    with Traffic(100) as seen:
        optimizer.step()
    state = sum(each.numel() == 100 for each in optimizer.state[weight].values())
    cost = OPTIMIZERS[name]
    assert (cost.operators, cost.traffic, cost.state) == (seen.operators, seen.traffic, state)
