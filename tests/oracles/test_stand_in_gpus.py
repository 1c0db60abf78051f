import copy

import torch
from torch import nn

from tests.oracles.stand_in_gpus import stand_in_gpus


def test_gradients_match_one_model_and_every_device_runs_its_chunk():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()
    alone, batch, seen = copy.deepcopy(model), torch.randn(10, 5).double(), {}
    alone(batch).square().sum().backward()
    with stand_in_gpus(4) as gpus:
        model.register_forward_pre_hook(
            lambda _, inputs: seen.update({gpus.current_device(): len(inputs[0])})
        )
        nn.DataParallel(model)(batch).square().sum().backward()
    assert seen == {0: 3, 1: 3, 2: 3, 3: 1}
    assert [each.op for each in gpus.transfers] == ["scatter", "broadcast", "gather", "scatter", "reduce"]
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-13)


def test_nothing_stays_replaced():
    before = nn.DataParallel.__init__, nn.parallel.comm.scatter
    with stand_in_gpus(2):
        assert nn.DataParallel(nn.Linear(1, 1)).device_ids == [0, 1]
    assert (nn.DataParallel.__init__, nn.parallel.comm.scatter) == before
    assert "all" not in vars(nn.parallel._functions)
