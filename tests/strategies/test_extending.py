"""A strategy takes one class and one entry in the registry, as docs/maintainers/architecture.md says."""

from tests.project.checkout import python

LOCAL_SGD = """
from emulator.strategies.distributed import Distributed, DistributedHooks
from emulator.strategies.registry import STRATEGIES

class Averaging(DistributedHooks):
    def step(self, optimizer):
        yield from super().step(optimizer)
        yield from self.replicas.run("allreduce", "allreduce", self.weights.trained_bytes)

class LocalSgd(Distributed):
    name, label, collectives = "local-sgd", "Local SGD", ("allreduce",)

    def hooks(self, stage, weights):
        return Averaging(stage, weights, self)

STRATEGIES["local-sgd"] = LocalSgd
from emulator.cli.main import run
assert run("predict --strategy local-sgd --gpus 8 --nodes 2 --network eth-10g --html page.html".split()) == 0
assert run("sweep --strategy local-sgd,ddp --gpus 1,2".split()) == 0
"""


def test_a_new_strategy_is_answered_everywhere(tmp_path):
    text = python("-c", LOCAL_SGD, folder=tmp_path)
    assert "Local SGD · 8 × A100" in text and "Bound by the network" in text
