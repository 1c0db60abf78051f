"""Schedules as data: the actions that each pipeline rank takes in one step. No pipeline is the one-rank case."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe-v"]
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
    """Among the rank's own: `stages_of` gives its place in the model."""
    defers: bool = False
    """Whether a backward leaves its weight gradients to a later action."""
    paired: bool = False
    """Whether it can run layer by layer beside a pass of another micro-batch, in the other direction."""


def stages_of(schedule: Schedule, rank: int, ranks: int, stages: int) -> tuple[int, ...]:
    """The places in the model of a rank's `stages`. DualPipeV goes down the ranks, and back up."""
    if schedule == "dualpipe-v":
        return rank, 2 * ranks - 1 - rank
    return tuple(range(rank, ranks * stages, ranks))


def round_size(ranks: int, micro_batches: int) -> int | None:
    """Micro-batches that a looped schedule takes through a stage before the next; None if they do not divide."""
    size, left = divmod(micro_batches, max(1, micro_batches // ranks))
    return None if left else size


def warm_up(schedule: Schedule, rank: int, ranks: int, stages: int, micro_batches: int) -> int:
    """The forwards that a rank runs before it alternates them with backwards."""
    total, later = stages * micro_batches, ranks - 1 - rank
    looped = (stages - 1) * (round_size(ranks, micro_batches) or micro_batches)
    ahead = {"gpipe": total, "1f1b": later, "interleaved": looped + 2 * later, "zero-bubble": looped + later}
    return min(ahead.get(schedule, 2 * ranks - 1), total)


@lru_cache(maxsize=1024)
def actions(
    schedule: Schedule, rank: int, ranks: int, stages: int, micro_batches: int, passes: int = 1
) -> tuple[Action, ...]:
    """Some forwards to warm up, then a forward and a backward in turn, as in torch.distributed.pipelining.

    `stages` is per rank. `passes` repeats each micro-batch, and is only for a loop without a pipeline.
    """
    if schedule == "dualpipe-v":
        return tuple(_dualpipe_v(rank, ranks, micro_batches))
    total, size = stages * micro_batches, round_size(ranks, micro_batches) or micro_batches
    ahead, deferred = warm_up(schedule, rank, ranks, stages, micro_batches), schedule == "zero-bubble"

    def nth(kind: Kind, index: int) -> Action:
        rounds, place = divmod(index, size)
        micro_batch, stage = rounds // stages * size + place, rounds % stages
        last = micro_batch == micro_batches - 1 and not (deferred and kind == "backward")
        if kind == "forward":  # Megatron warms up with one more forward, so that a pair shares no micro-batch
            return Action(kind, micro_batch, last, True, stage, paired=index > ahead)
        return Action(kind, micro_batch, last, True, stages - 1 - stage, deferred, ahead + index + 1 < total)

    order, put_off = [nth("forward", index) for index in range(ahead)], min(rank, total) * deferred
    for index in range(total):
        pair = [nth("forward", ahead + index)] * (ahead + index < total) + [nth("backward", index)]
        order += pair + [each._replace(loads=False) for each in pair] * (passes - 1)
        if deferred and index >= put_off:
            order.append(nth("weights", index - put_off))
    return (*order, *(nth("weights", index) for index in range(total - put_off, total)))


def _dualpipe_v(rank: int, ranks: int, micro_batches: int) -> Iterator[Action]:
    """ScheduleDualPipeV. A word is a pass and its stage; I is a backward that defers, and + marks a pair."""
    later, own = ranks - 1 - rank, rank + 1
    steady = "F0+ B1+ F1+ B0+ " * (micro_batches - 2 * ranks + own)
    steady = steady if later else steady.replace("+", "", 2)
    cooling = ("B1 B0 " * own).split()
    whole = own // 2 * 2 + 1 - rank % 2
    words = (
        f"{'F0 ' * 2 * later} {'F0 F1 ' * own} {'I1 W F1 ' * later} {steady} {'B1 F1+ B0+ ' * later}".split()
    )
    words += cooling[:whole] + [word.replace("B", "I") for word in cooling[whole:]]
    done, waiting = Counter[tuple[Kind, int]](), deque[Action]()
    for word in words + ["W", "I0"] * later + ["W"] * own:
        if word == "W":
            yield from [waiting.popleft()] if waiting else ()
            continue
        kind: Kind = "forward" if word[0] == "F" else "backward"
        stage, defers = int(word[1]), word[0] == "I"
        done[kind, stage] += 1
        action = Action(
            kind, done[kind, stage] - 1, done[kind, stage] == micro_batches, True, stage, defers, "+" in word
        )
        if defers:
            waiting.append(action._replace(kind="weights"))
        yield action._replace(reduces=action.reduces and not defers)
