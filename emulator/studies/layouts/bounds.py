"""Bounds a layout's step and memory from below, without simulating it.

Whatever is undecided counts for nothing, so a bound holds for all the layouts under it in the tree.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple, cast

import numpy as np

from emulator.costs.table import Floats
from emulator.costs.workload import Workload
from emulator.hardware.machine import Traffic
from emulator.prediction.memory import memory_use, usable_bytes
from emulator.prediction.resolve import resolve
from emulator.scenario.build import job_on
from emulator.scenario.libraries import libraries_of
from emulator.scenario.loop import exchange_of, tied_bytes
from emulator.scenario.stages import stage_layers
from emulator.sim.world import World
from emulator.strategies.job import Job, Pipeline
from emulator.strategies.process import Host
from emulator.strategies.schedules import Schedule, round_size
from emulator.studies.layouts import pieces
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.paths import Shape, rank_ends
from emulator.studies.layouts.pieces import Piece, Pieces
from emulator.studies.layouts.space import Space
from emulator.studies.layouts.state import State, state_of

_SLACK, _MEMORY_SLACK = 0.998, 0.97
"""A layer of the two-layer copy is not exactly one of the whole model: it may build a mask that all share."""


class Bound(NamedTuple):
    seconds: float
    bytes: float
    host_bytes: float
    """What offloading keeps in host memory, for each GPU."""


class _Rank(NamedTuple):
    number: int
    chunks: tuple[int, ...]
    """The layers of each of its stages."""
    before: int
    """The layers that a micro-batch passes before it first gets here."""
    first: bool
    last: bool


@lru_cache(maxsize=1024)
def _telling_ranks(layers: int, ranks: int, stages: int, framework: str, slowest: int) -> tuple[_Rank, ...]:
    """The two ends of a pipeline, the first and last of those with most layers, and the slowest sender."""
    counts = stage_layers(layers, ranks * stages, framework)
    totals = [sum(counts[rank::ranks]) for rank in range(ranks)]
    fullest = [rank for rank in range(ranks) if totals[rank] == max(totals)]
    return tuple(
        _Rank(rank, tuple(counts[rank::ranks]), sum(counts[:rank]), rank == 0, rank == ranks - 1)
        for rank in sorted({0, fullest[0], fullest[-1], slowest, ranks - 1})
    )


def _layers_in_flight(layout: Layout, rank: _Rank) -> int:
    """When the rank's first backward starts: the warm-up of `schedules.actions`, and one more forward."""
    count, stages, later = layout.accumulation, len(rank.chunks), layout.pp - 1 - rank.number
    size = round_size(layout.pp, count) or count
    ahead = (stages - 1) * size + later * (2 if layout.pp_schedule == "interleaved" else 1) + 1
    rounds, rest = divmod(
        stages * count if layout.pp_schedule == "gpipe" else min(ahead, stages * count), size
    )
    return (
        size * sum(rank.chunks[each % stages] for each in range(rounds)) + rest * rank.chunks[rounds % stages]
    )


def shape_of(layout: Layout) -> Shape:
    schedule = cast(Schedule, layout.pp_schedule)
    return Shape(schedule, layout.pp, layout.virtual_stages or 1, layout.accumulation)


def _wraps_ends(job: Job) -> bool:
    """Whether the embedding and the head are units of their own, and not the root's."""
    return bool(getattr(job.strategy, "more_units", ()))


class Bounds:
    def __init__(self, space: Space) -> None:
        self.space, setup, asked = space, space.setup, space.asked
        self.layers = space.decoder.layers if space.decoder and not (asked.method or asked.schedule) else 0
        """Zero for a model that is taken whole."""
        self.usable = usable_bytes(setup.job, setup.constants.overhead)
        known = self.layers or memory_use(setup.job, setup.constants.overhead)
        self.usable = self.usable if known else float("inf")
        self.factor = setup.job.machine.device_factor
        if space.decoder:  # every step waits for its slowest GPU
            self.factor = Host(World()).use(setup.job, 1, 0)[0].factor
        self._probe, self._pieces = cache(self._make_probe), cache(self._make_pieces)
        self._state, self._send = cache(self._make_state), cache(self._make_send)
        self._sends = cache(self._make_sends)
        self._states, self._of_workload = cache(self._make_states), dict[tuple[Workload, int], Pieces]()

    def _make_probe(self, layout: Layout) -> Job:
        space, setup = self.space, self.space.setup
        scenario = replace(space.scenario(layout), global_batch=None, pp_schedule=None, virtual_stages=None)
        if not self.layers:
            return resolve(scenario).job
        full = space.completed(replace(scenario, layers=pieces.PROBED_LAYERS, gpus=space.gpus))
        return job_on(setup.job.machine, full, setup.trace, setup.calibration, setup.constants)

    def _traced(self, layout: Layout) -> Layout:
        """Only what decides the trace, so that layouts share their probes."""
        return self._joined(layout)._replace(
            pp=1,
            sharding=None,
            overlap=None,
            offload="all" if layout.offload == "all" and self.space.gpus == 1 else "none",
            recompute=layout.recompute or self.space.recomputations[0],
            fused_loss=layout.fused_loss,
        )

    def _make_pieces(self, traced: Layout, size: int) -> Pieces:
        job, decoder = self._probe(traced), self.space.decoder
        if not (self.layers and decoder):
            return pieces.whole(job, size)
        if (key := (job.workload, size)) not in self._of_workload:  # most strategies leave the trace as it is
            windows_differ = len(decoder.blocks) > 1
            self._of_workload[key] = pieces.layered(job, size, self.factor, windows_differ)
        return self._of_workload[key]

    def _make_states(self, joined: Layout) -> tuple[Job, Floats]:
        """Of the embedding, a layer and the head."""
        job = self._probe(self._traced(joined)._replace(offload=joined.offload))
        options = {
            name: each for name in ("sharding", "overlap") if (each := getattr(joined, name)) is not None
        }
        job = replace(job, pipeline=Pipeline(ranks=joined.pp)).with_strategy(**options)
        first, layer, experts, head = pieces.held_by(job.workload, bool(self.layers))
        times = self.layers // joined.pp + 1
        rows = [state_of(job, first), state_of(job, layer, times=times), state_of(job, head)]
        return job, np.array(rows) + np.outer((0, 1, 0), state_of(job, experts, True, times))

    def _make_state(self, joined: Layout, first: bool, layers: int, last: bool) -> State:
        return State(*np.dot((first, layers, last), self._states(joined)[1]).tolist())

    def _make_send(self, joined: Layout, size: int, rank: int, step: int) -> Traffic:
        job, tokens = self._states(joined)[0], self.space.length // joined.cp
        sliced = joined.sequence_parallel or not libraries_of(self.space.full).megatron_core
        elements = size * tokens * (self.space.full.hidden or 0) / (joined.tp if sliced else 1)
        between = job.mesh.between_stages(rank, (rank + step) % joined.pp)
        return job.machine.traffic("send", 2 * elements, between)

    def _sending(self, layout: Layout, joined: Layout, rank: _Rank) -> float:
        """However well they overlap, a rank's sends queue up in each direction, and both share its adapters."""
        queues, adapters = [], 0.0
        for step, ends_here in ((1, rank.last), (-1, rank.first)):
            send = self._send(joined, layout.batch_per_gpu, rank.number, step)
            queues.append(layout.accumulation * (len(rank.chunks) - ends_here) * send.seconds)
            adapters += queues[-1] * send.network_load
        return max(*queues, adapters)

    def _make_sends(self, joined: Layout, size: int) -> tuple[float, ...]:
        """Each rank's, forward and then back."""
        sends = (self._send(joined, size, rank, step) for rank in range(joined.pp) for step in (1, -1))
        return tuple(each.seconds for each in sends) if joined.pp > 1 else ()

    def _rank_ends(self, layout: Layout, joined: Layout, parts: Pieces) -> list[float]:
        shape, passes = shape_of(layout), list[float]()
        counts = stage_layers(self.layers, shape.ranks * shape.stages, layout.framework)
        exchange = exchange_of(self.space.full.but(framework=layout.framework, pp_schedule=shape.schedule))
        # A host that waits for every transfer cannot launch a pass ahead of time.
        host = self._states(joined)[0].machine.host_factor * (exchange == "synchronized")
        for stage, layers in enumerate(counts):
            own = Piece(*np.dot((stage == 0, layers, stage == len(counts) - 1), parts).tolist())
            put_off = own.weights * (shape.schedule == "zero-bubble")
            passes += (
                max(own.forward * self.factor, own.forward_host * host),
                max((own.backward - put_off) * self.factor, (own.host - own.forward_host) * host),
                put_off * self.factor,
            )
        blocking = exchange != "overlapped"
        return rank_ends(shape, tuple(passes), self._sends(joined, layout.batch_per_gpu), blocking)

    def of(self, layout: Layout, played: bool = False) -> Bound:
        """`played` also follows a pipeline's schedule pass by pass, which is tighter and takes longer."""
        first, layer, head = self._pieces(self._traced(layout), layout.batch_per_gpu)
        if layout.recompute is None:
            first, layer, head = first._replace(saved=0.0), layer._replace(saved=0.0), Piece()
        parts, most = Pieces(first, layer, head), -(-self.layers // layout.pp)
        if layout.offload is None or (layout.pp > 1 and layout.pp_schedule is None):
            passes = most * (layer.forward + layer.backward) + min(first.forward + first.backward, 0.0)
            passes = passes if self.layers else first.forward + first.backward
            state = self._state(self._joined(layout), False, most, False) if layout.offload else State()
            seconds = layout.accumulation * passes * self.factor * _SLACK
            return Bound(seconds, state.kept + state.gradients, state.on_host)
        joined = self._joined(layout)
        sends = self._sends(joined, layout.batch_per_gpu)
        slowest = max(range(layout.pp - 1), key=lambda rank: sends[2 * rank], default=0)
        ranks = _telling_ranks(self.layers, layout.pp, layout.virtual_stages or 1, layout.framework, slowest)
        ends = self._rank_ends(layout, joined, parts) if played else [0.0] * layout.pp
        states = [self._state(joined, each.first, sum(each.chunks), each.last) for each in ranks]
        return Bound(
            _SLACK * self._seconds(layout, joined, parts, ranks, states, ends),
            _MEMORY_SLACK
            * max(self._bytes(layout, joined, parts, *each) for each in zip(ranks, states, strict=True)),
            max(each.on_host for each in states),
        )

    def _joined(self, layout: Layout) -> Layout:
        """Only what decides how the parameters are kept and sent."""
        size = 1 if self.layers else layout.batch_per_gpu
        return layout._replace(
            batch_per_gpu=size,
            accumulation=1,
            pp_schedule=None,
            virtual_stages=None,
            recompute=None,
            fused_loss=None,
        )

    def _seconds(
        self,
        layout: Layout,
        joined: Layout,
        parts: Pieces,
        ranks: tuple[_Rank, ...],
        states: list[State],
        ends: list[float],
    ) -> float:
        """A rank waits for its first micro-batch and does all its work. Its last gradient then goes back."""
        (first, layer, head), count, job = parts, layout.accumulation, self._states(joined)[0]
        factor, size, deferred = self.factor, layout.batch_per_gpu, layout.pp_schedule == "zero-bubble"
        paths = []
        for rank, state in zip(ranks, states, strict=True):
            own = [first] * rank.first + [head] * rank.last
            forward, backward, host = (sum(rank.chunks) * layer[i] + sum(p[i] for p in own) for i in range(3))
            busy = count * (forward + backward) * factor + (count - 1) * state.adding_seconds
            if job.workload.trace.measurements:  # which also correct its traffic and its host's time
                return busy
            if layout.pp == 1:
                busy += self._exposed(
                    layout, job, state, state, forward * factor, backward * factor, 0, layer
                )
            elif layout.pp_schedule in ("1f1b", "gpipe"):  # the stream waits for each send
                steps = [1] * (not rank.last) + [-1] * (not rank.first)
                busy += count * sum(self._send(joined, size, rank.number, step).seconds for step in steps)
            else:
                busy = max(busy, self._sending(layout, joined, rank))
            way = rank.before * layer.forward + first.forward * (not rank.first)
            way += (rank.before * layer.backward + first.backward * (not rank.first)) * (not deferred)
            on_host = count * host * job.machine.host_factor * (not job.strategy.one_process)
            paths.append(max(busy + way * factor, on_host - state.step_seconds, ends[rank.number]))
        stepping = min(each.step_seconds for each in states)
        if layout.pp == 1:
            return max(paths) + stepping
        tied = tied_bytes(self.space.full, layout.tp, job.precision)
        pair = job.mesh.between_stages(0, layout.pp - 1)
        summing = job.machine.traffic("allreduce", tied, pair).seconds if tied else 0.0
        layers, stage = ranks[0].chunks[0], self._state(joined, True, ranks[0].chunks[0], False)
        forward, backward = ((layers * layer[i] + first[i]) * factor for i in range(2))
        others = sum(ranks[0].chunks[1:]) * (round_size(layout.pp, count) or count) * factor
        exposed = self._exposed(
            layout, job, stage, states[0], forward, backward, others * (1 + deferred), layer
        )
        if deferred:  # the first rank need not be the last to finish
            return max(paths[0] + exposed, *paths, *ends) + summing + stepping
        return max(paths) + exposed + summing + states[0].step_seconds

    def _exposed(
        self,
        layout: Layout,
        job: Job,
        stage: State,
        rank: State,
        forward: float,
        backward: float,
        other_layers: float,
        layer: Piece,
    ) -> float:
        """What gathering and reducing add on the first rank. Its first stage's can only hide behind that stage."""
        repeats = layout.accumulation if rank.gathered and layout.pp == 1 else 1
        regathers = "weights" in job.strategy.shards and layout.pp == 1 and bool(self.layers)
        if not getattr(job.strategy, "overlap", True):
            return repeats * (rank.gather_seconds + rank.reduce_seconds)
        if rank.gathered and layout.pp == 1 and self.layers:  # nothing hides the unit of embedding and head
            ends = self._state(self._joined(layout), True, 0, not _wraps_ends(job))
            stage = rank = self._state(self._joined(layout), False, self.layers, False)
            outside = ends.gather_seconds + ends.reduce_seconds
        else:
            outside = 0.0
        gather = max(
            stage.slowing_gather,
            stage.gather_seconds - forward,
            rank.gather_seconds - forward - other_layers * layer.forward,
        )
        reduce = max(
            stage.slowing_reduce + regathers * stage.slowing_gather,
            stage.reduce_seconds + regathers * stage.gather_seconds - backward,
            rank.reduce_seconds - backward - other_layers * layer.backward,
        )
        return repeats * (outside + gather + reduce)

    def _bytes(self, layout: Layout, joined: Layout, parts: Pieces, rank: _Rank, state: State) -> float:
        """The larger of two moments: when most activations are held, and the optimizer's step."""
        first, layer, head = parts
        layers = _layers_in_flight(layout, rank) if layout.pp > 1 else self.layers
        activations = layers * layer.saved + head.saved * rank.last + first.saved * (layout.pp == 1)
        gathered = state.gathered
        if layout.pp == 1 and "weights" in (job := self._states(joined)[0]).strategy.shards:
            gathered = self._state(joined, True, 0, True).gathered * bool(
                self.layers and not _wraps_ends(job)
            )
        steady = (
            layout.accumulation >= (3 * layout.pp if layout.pp > 1 else 2) and layout.pp_schedule != "gpipe"
        )
        at_step = state.scratch + state.gradients * (layout.pp == 1 or not gathered)
        return state.kept + max(activations + gathered + state.gradients * steady, at_step)
