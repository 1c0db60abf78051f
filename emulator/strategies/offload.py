"""Activations that wait in host memory between forward and backward, as with torchtune's OffloadActivations."""

from __future__ import annotations

from functools import partial
from itertools import pairwise

from emulator.costs.lifetimes import footprint_of
from emulator.costs.rows import Gap
from emulator.costs.workload import Workload
from emulator.sim.world import Mark
from emulator.strategies.process import TO_HOST
from emulator.strategies.schedules import Action
from emulator.strategies.shard_units import Unit, shard_units
from emulator.strategies.stage import Stage


def saved_by_block(workload: Workload, size: int, gaps: tuple[Gap, ...] = ()) -> dict[Unit, float]:
    """Gives the bytes that each block's forward leaves for its backward."""
    held = footprint_of(workload, size, True).after[:, 0]
    blocks = shard_units(workload, workload.weights, None, 1, gaps).wrapped
    return {
        block: max(float(held[block.forward[1]] - held[max(block.forward[0] - 1, 0)]), 0.0)
        for block in blocks
        if block.backward
    }


class ActivationOffload:
    """Each block's tensors travel beside the next block's kernels. Those of the last block stay."""

    def __init__(self, stage: Stage) -> None:
        self.rank, self.copying = stage.rank, Mark()
        saved = saved_by_block(stage.workload, stage.rank.job.device_batch, stage.gaps)
        for block, following in pairwise(saved):
            assert block.backward and following.backward
            stage.after[block.forward[1]].append(partial(self.copy, TO_HOST, saved[block]))
            stage.before[block.backward[0]].insert(0, self.wait)
            stage.before[following.backward[0]].append(partial(self.copy, "from host", saved[block]))

    def wait(self, action: Action) -> None:
        self.rank.device.main.wait(*self.copying)

    def copy(self, way: str, size: float, action: Action) -> None:
        self.wait(action)
        self.rank.ledger.allocate("activations", -size if way == TO_HOST else size)
        self.copying = (self.rank.over_pcie("offload", way, size, *self.rank.device.main.mark),)
