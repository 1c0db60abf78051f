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
    """Among the rank's own: `places_of` gives its place in the model."""
    defers: bool = False
    """Whether a backward leaves its weight gradients to a later action."""
    paired: bool = False
    """Whether it can run layer by layer beside a pass of another micro-batch, in the other direction."""


def places_of(schedule: Schedule, rank: int, ranks: int, stages: int) -> tuple[int, ...]:
    """Gives the places in the model of a rank's `stages`. DualPipeV goes down the ranks, and back up."""
    if schedule == "dualpipe-v":
        return rank, 2 * ranks - 1 - rank
    return tuple(range(rank, ranks * stages, ranks))


def round_size(ranks: int, micro_batches: int) -> int | None:
    """Counts the micro-batches that a looped schedule takes through a stage at a time, if they divide evenly."""
    size, left = divmod(micro_batches, max(1, micro_batches // ranks))
    return None if left else size


def warm_up(schedule: Schedule, rank: int, ranks: int, stages: int, micro_batches: int) -> int:
    """Counts the forwards that a rank runs before it alternates them with backwards."""
    total, later = stages * micro_batches, ranks - 1 - rank
    looped = (stages - 1) * (round_size(ranks, micro_batches) or micro_batches)
    ahead = {"gpipe": total, "1f1b": later, "interleaved": looped + 2 * later, "zero-bubble": looped + later}
    return min(ahead.get(schedule, 2 * ranks - 1), total)


@lru_cache(maxsize=1024)
def actions(
    schedule: Schedule, rank: int, ranks: int, stages: int, micro_batches: int, passes: int = 1
) -> tuple[Action, ...]:
    """A rank warms up with forwards, and then runs a forward and a backward in turn.

    This follows torch.distributed.pipelining. `stages` is per rank. Without a pipeline, `passes` repeats each
    micro-batch.
    """
    if schedule == "dualpipe-v":
        return tuple(_dualpipe_v(rank, ranks, micro_batches))
    ahead, defers = warm_up(schedule, rank, ranks, stages, micro_batches), schedule == "zero-bubble"
    total, shape = stages * micro_batches, (ranks, stages, micro_batches)
    # Megatron warms up with one more forward, so that a pair shares no micro-batch.
    pairs = max(total - ahead - 1, 0)
    forwards = _in_order("forward", *shape)[: ahead + 1]
    forwards += _in_order("forward", *shape, paired=True)[ahead + 1 :]
    backwards = _in_order("backward", *shape, defers, paired=True)[:pairs]
    backwards += _in_order("backward", *shape, defers)[pairs:]
    weights, put_off = _in_order("weights", *shape, True) if defers else [], min(rank, total)
    order = forwards[:ahead]
    for index, backward in enumerate(backwards):
        order += (turn := [*forwards[ahead + index : ahead + index + 1], backward])
        if passes > 1:
            order += [action._replace(loads=False) for action in turn] * (passes - 1)
        if defers and index >= put_off:
            order.append(weights[index - put_off])
    return (*order, *weights[total - put_off :])


@lru_cache(maxsize=64)
def _in_order(
    kind: Kind, ranks: int, stages: int, micro_batches: int, defers: bool = False, paired: bool = False
) -> list[Action]:
    """Gives a rank's actions of one kind. It takes each round through all its stages before the next."""
    size, reduces = round_size(ranks, micro_batches) or micro_batches, not (defers and kind == "backward")
    return [
        Action(kind, micro_batch, reduces and micro_batch == micro_batches - 1, True, stage, defers, paired)
        for first in range(0, micro_batches, size)
        for stage in range(stages)[:: 1 if kind == "forward" else -1]
        for micro_batch in range(first, first + size)
    ]


def _dualpipe_v(rank: int, ranks: int, micro_batches: int) -> Iterator[Action]:
    """It follows ScheduleDualPipeV. A word is a pass and its stage; I is a backward that defers, and + marks a pair."""
    later, own = ranks - 1 - rank, rank + 1
    steady = "F0+ B1+ F1+ B0+ " * (micro_batches - 2 * ranks + own)
    steady = steady if later else steady.replace("+", "", 2)
    cooling = ("B1 B0 " * own).split()
    whole = own // 2 * 2 + 1 - rank % 2
    words = f"{'F0 ' * 2 * later} {'F0 F1 ' * own} {'I1 W F1 ' * later} {steady}".split()
    words += ["B1", "F1+", "B0+"] * later
    words += cooling[:whole] + [word.replace("B", "I") for word in cooling[whole:]]
    done, waiting = Counter[tuple[Kind, int]](), deque[Action]()
    for word in words + ["W", "I0"] * later + ["W"] * own:
        if word == "W":
            yield from [waiting.popleft()] if waiting else ()
            continue
        kind: Kind = "forward" if word[0] == "F" else "backward"
        stage, defers = int(word[1]), word[0] == "I"
        done[kind, stage] += 1
        last = done[kind, stage] == micro_batches
        action = Action(kind, done[kind, stage] - 1, last, True, stage, defers, "+" in word)
        if defers:
            waiting.append(action._replace(kind="weights"))
        yield action._replace(reduces=action.reduces and not defers)
