"""Schedules as data: the actions that each pipeline rank takes in one step. No pipeline is the one-rank case."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, NamedTuple

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]
Kind = Literal["forward", "backward", "weights"]


class Action(NamedTuple):
    kind: Kind
    """`weights` is the part of backward that a zero-bubble schedule puts off."""
    micro_batch: int
    """Backward passes since the gradients were last cleared."""
    reduces: bool = True
    """Whether its gradients are the step's last. False under DDP's no_sync()."""
    loads: bool = True
    """False for a further pass over the same batch."""
    stage: int = 0
    """Among the rank's own: its k-th is stage `rank + k * ranks` of the model."""


def round_size(ranks: int, micro_batches: int) -> int | None:
    """Micro-batches that a looped schedule takes through a stage before the next; None if they do not divide."""
    size, left = divmod(micro_batches, max(1, micro_batches // ranks))
    return None if left else size


def warm_up(schedule: Schedule, rank: int, ranks: int, stages: int, micro_batches: int) -> int:
    """The forwards that a rank runs before it alternates them with backwards."""
    total, later = stages * micro_batches, ranks - 1 - rank
    looped = (stages - 1) * (round_size(ranks, micro_batches) or micro_batches)
    ahead = {"gpipe": total, "1f1b": later, "interleaved": looped + 2 * later, "zero-bubble": looped + later}
    return min(ahead[schedule], total)


@lru_cache(maxsize=1024)
def actions(
    schedule: Schedule, rank: int, ranks: int, stages: int, micro_batches: int, passes: int = 1
) -> tuple[Action, ...]:
    """Some forwards to warm up, then a forward and a backward in turn, as in torch.distributed.pipelining.

    `stages` is per rank. `passes` repeats each micro-batch, and is only for a loop without a pipeline.
    """
    total, size = stages * micro_batches, round_size(ranks, micro_batches) or micro_batches
    ahead, deferred = warm_up(schedule, rank, ranks, stages, micro_batches), schedule == "zero-bubble"

    def nth(kind: Kind, index: int) -> Action:
        rounds, place = divmod(index, size)
        micro_batch, stage = rounds // stages * size + place, rounds % stages
        last = micro_batch == micro_batches - 1 and not (deferred and kind == "backward")
        return Action(kind, micro_batch, last, True, stage if kind == "forward" else stages - 1 - stage)

    order, put_off = [nth("forward", index) for index in range(ahead)], min(rank, total) * deferred
    for index in range(total):
        pair = [nth("forward", ahead + index)] * (ahead + index < total) + [nth("backward", index)]
        order += pair + [each._replace(loads=False) for each in pair] * (passes - 1)
        if deferred and index >= put_off:
            order.append(nth("weights", index - put_off))
    return (*order, *(nth("weights", index) for index in range(total - put_off, total)))
