"""The layers that a rank holds, and the hooks that run before and after given rows of their step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import cast

import simpy

from emulator.costs.rows import Gap, gaps_of
from emulator.costs.segments import Segment
from emulator.costs.split import Beside, Loads, Message, Price, copies_share, messages_of
from emulator.costs.workload import GradientWork, Workload, untimed_passes
from emulator.hardware.machine import Traffic
from emulator.hardware.mesh import Axis, Placement
from emulator.sim.ledger import MicroBatch
from emulator.sim.periods import Lap
from emulator.sim.world import Process
from emulator.strategies.process import Calls
from emulator.strategies.schedules import Action

Waits = Iterable[simpy.Event]
"""What the host must wait for before it goes on."""
Hook = Callable[[Action], Waits | None]
_Play = tuple[Sequence[Hook], Segment, Sequence[Hook]]


def prices_of(calls: Calls, workload: Workload, paired: bool = True) -> tuple[Price, ...]:
    """Gives what each kind of collective inside the layers costs on this machine, in a pass that is `paired` or not."""
    job, experts = calls.job, calls.job.experts

    def price(message: Message) -> Price:
        per_batch, per_input = message.scale
        growth = (job.batch.size / workload.trace.batch) ** per_batch * workload.input_ratio**per_input
        size = message.bytes * growth
        beside: Beside = ""
        if message.axis != "expert":
            traffic, loads = calls.traffic(message.op, size, job.mesh.placement(cast(Axis, message.axis)))
        elif message.op != "all-to-all":
            traffic, loads = calls.traffic(message.op, size, job.machine.nodes.place(experts.tensor))
        else:
            traffic, loads = _dispatch(calls, size)
            beside = experts.beside if paired or experts.beside == "shared" else ""
        seconds = traffic.seconds / calls.device.factor  # which the device will multiply it by
        phase, host = f"{message.axis}-parallel", calls.collective_launch
        return Price(seconds, host, traffic.slowdown, phase, traffic.resource, loads, beside)

    return tuple(map(price, messages_of(workload.trace).distinct))


def _dispatch(calls: Calls, size: float) -> tuple[Traffic, Loads]:
    """DeepEP sends a token once to each node, and from there once to each rank. The two legs run together."""
    job, served, groups = calls.job, calls.job.experts.per_copy, calls.job.experts.groups
    group = job.machine.nodes.place(job.degrees.expert, job.experts.tensor)
    to_ranks = size * copies_share(served, group.ranks, groups)
    if served == 1 or group.nodes == 1:
        return calls.traffic("all-to-all", to_ranks, group)
    legs = (
        calls.traffic("all-to-all", size * copies_share(served, group.nodes, groups), group),
        calls.traffic("all-to-all", to_ranks, Placement.in_one_node(group.largest, group.scattered)),
    )
    return max(legs, key=lambda leg: leg[0].seconds)


class Stage:
    def __init__(self, rank: Calls, workload: Workload) -> None:
        self.rank, self.workload = rank, workload
        self.before: dict[int, list[Hook]] = defaultdict(list)
        self.after: dict[int, list[Hook]] = defaultdict(list)
        self.before_first: dict[int, list[Hook]] = defaultdict(list)
        """These run only in the step's first forward."""
        self.after_last: dict[int, list[Hook]] = defaultdict(list)
        """These run only in the backward that reduces."""
        self.tensors: dict[int, MicroBatch] = {}
        """Those of each micro-batch whose backward is still to come."""
        self.gaps = gaps_of(workload.rows, rank.host.depth) if rank.job.strategy.by_block else ()
        self._prices: dict[bool, tuple[Price, ...]] = {}
        self._plays: dict[tuple[bool, bool, GradientWork, bool, bool], list[_Play]] = {}

    def _hooked(
        self, backward: bool, once: bool, work: GradientWork, defers: bool, paired: bool
    ) -> list[_Play]:
        """Gives a pass's segments, cut only where it has hooks, each with those that come before and after it."""
        before = _joined(self.before, self.before_first) if once and not backward else self.before
        after = _joined(self.after, self.after_last) if once and backward else self.after
        if self.gaps:
            laps = {row: [partial(self._lap, gap, row)] for gap in self.gaps for row in gap.ends}
            after = _joined(after, laps)
        cuts = (*[row - 1 for row in before], *after, *[gap.rows[-1] for gap in self.gaps])
        if self.rank.host.memory_only:
            passes = untimed_passes(self.workload.rows, cuts)
        else:
            if paired not in self._prices:
                self._prices[paired] = prices_of(self.rank, self.workload, paired)
            passes = self.workload.passes(self.rank.job.batch.size, cuts, work, self._prices[paired], defers)
        plays, phase, skipped = list[_Play](), None, {gap.rows.start: gap.rows for gap in self.gaps}
        left_out = range(0)
        for segment in passes[backward]:
            if segment.first_row not in (left_out := skipped.get(segment.first_row, left_out)):
                hooks = before.get(segment.first_row, [])
                if segment.phase != phase and self.rank.job.habits.sync == "phase":
                    hooks, phase = [*hooks, lambda _: self.rank.synchronize()], segment.phase
                plays.append((hooks, segment, after.get(segment.last_row, ())))
        return plays

    def _lap(self, gap: Gap, row: int, action: Action) -> None:
        rank = self.rank
        if row == gap.ends[0]:
            rank.host.block_laps.append(([], gap.blocks))
        rank.host.block_laps[-1][0].append(Lap.of(rank.main, rank.device.main.mark[:1]))
        rank.ledger.lap(self.tensors[action.micro_batch], gap.blocks * (row + 1 == gap.rows.start))

    def play(self, action: Action, work: GradientWork) -> Process:
        """Plays one forward or backward pass, with `work` done to each gradient."""
        kind, micro_batch, reduces, _, place, defers, paired = action
        rank, tensors, backward = self.rank, self.tensors[micro_batch], kind == "backward"
        once = reduces if backward else not micro_batch
        key = backward, once, work, defers, paired and rank.job.experts.beside == "pair"
        if (plays := self._plays.get(key)) is None:
            plays = self._plays[key] = self._hooked(*key)
        for before, segment, after in plays:
            for hook in before:
                yield from hook(action) or ()
            rank.ledger.follow(tensors, segment)
            yield from rank.device.launch(rank.main, segment, (kind, micro_batch, place))
            for hook in after:
                yield from hook(action) or ()

    def play_recorded(self, phase: str, share: float = 1.0) -> Process:
        """Plays what the trace itself recorded for the input copy or the optimizer."""
        for segment in self.workload.segments(self.rank.job.device_batch):
            if segment.phase == phase:
                yield from self.rank.device.play(self.rank.main, segment, share=share)


def _joined(always: dict[int, list[Hook]], once: Mapping[int, Sequence[Hook]]) -> dict[int, list[Hook]]:
    return always | {row: [*always.get(row, ()), *hooks] for row, hooks in once.items()}
