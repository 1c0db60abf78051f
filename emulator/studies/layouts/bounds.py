"""Floors on a layout's step and memory, from the work in the model's trace. The rest is left to the simulator.

Whatever is undecided counts for nothing, so a floor holds for all the layouts under it in the tree.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from emulator.costs.table import Floats
from emulator.hardware.mesh import Mesh
from emulator.models.decoders.spec import Block
from emulator.parallel.stages import stage_layers
from emulator.prediction.memory import memory_use, usable_bytes
from emulator.prediction.resolve import resolve
from emulator.prediction.size import offloaded_bytes
from emulator.scenario.build import job_on
from emulator.sim.timeline import Run
from emulator.sim.world import World
from emulator.strategies.job import Job, Pipeline
from emulator.strategies.loop import Rank
from emulator.strategies.process import Calls, Host
from emulator.strategies.registry import STRATEGIES
from emulator.strategies.schedules import Schedule, round_size, warm_up
from emulator.strategies.simulate import LEAST_DEPTH, as_run
from emulator.strategies.stage import prices_of
from emulator.studies.layouts.blocks import pass_costs, weight_costs
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.space import Space

_SLACK, _MEMORY_SLACK = 0.998, 0.97
"""A stage is not exactly a share of the whole model: it may build a mask of its own, or keep another's input."""
_UNTRACED: dict[str, Any] = {"accumulation": 1, "pp": 1} | dict.fromkeys(
    ("sharding", "overlap", "pp_schedule", "virtual_stages")
)


class Bound(NamedTuple):
    seconds: float
    bytes: float = 0.0
    host_bytes: float = 0.0
    """What offloading keeps in host memory, for each GPU."""


class _Joined(NamedTuple):
    """What a strategy does with the whole model's weights, whatever the batch."""

    costs: Floats
    step_seconds: float
    host_bytes: float
    reduces_each_batch: bool


@lru_cache(maxsize=1024)
def _membership(layers: int, framework: str, ranks: int, stages: int) -> Floats:
    """For each rank and each of its stages: the share that it has of each row of a table of costs.

    Without `stages`, there is one rank, which is the mean of them all.
    """
    if not stages:
        return np.eye(layers + 2)[None, -1:] / ranks
    owners = np.repeat(np.arange(ranks * stages), stage_layers(layers, ranks * stages, framework))
    member = np.equal.outer(np.arange(ranks * stages), [*owners, ranks * stages - 1, -1])
    return member.reshape(stages, ranks, -1).swapaxes(0, 1).astype(float)


@lru_cache(maxsize=4096)
def _in_flight(schedule: Schedule, ranks: int, stages: int, count: int) -> Floats:
    """For each rank and stage: the micro-batches that it holds when the rank's first backward starts."""
    size = round_size(ranks, count) or count
    held = np.zeros((ranks, stages))
    for rank in range(ranks):
        rounds, rest = divmod(min(warm_up(schedule, rank, ranks, stages, count) + 1, stages * count), size)
        held[rank] = np.bincount(np.arange(rounds + 1) % stages, [size] * rounds + [rest], stages)
    held[-1, -1] = 1  # the head's bytes are those of its peak
    return held


class Bounds:
    def __init__(self, space: Space) -> None:
        self.space, setup, asked = space, space.setup, space.asked
        decoder = None if asked.method or asked.schedule else space.decoder
        self.layers = decoder.layers if decoder else 0
        """Zero for a model that is taken whole."""
        known = decoder or memory_use(setup.job, setup.constants.overhead)
        self.usable = usable_bytes(setup.job, setup.constants.overhead) if known else math.inf
        # The trace lists like blocks together, and a pipeline takes them in the model's own order.
        listed: dict[Block, list[int]] = defaultdict(list)
        runs = decoder.runs(0, self.layers) if decoder else ()
        for place, block in enumerate(block for block, repeats in runs for _ in range(repeats)):
            listed[block].append(place)
        self._order = [listed[decoder.blocks[kind]].pop(0) for kind in decoder.pattern] if decoder else []
        self._order += [-2, -1]
        self._probe, self._passes = cache(self._make_probe), cache(self._make_passes)
        self._sends = cache(self._make_sends)
        self._joined: dict[Layout, _Joined] = {}

    def _make_probe(self, layout: Layout) -> Job:
        """The job of the whole model, without a pipeline."""
        space, setup = self.space, self.space.setup
        scenario = replace(space.scenario(layout), global_batch=None, pp_schedule=None, virtual_stages=None)
        if not self.layers:
            return resolve(scenario).job
        full = space.completed(replace(scenario, gpus=space.gpus))
        return job_on(setup.job.machine, full, setup.constants)

    def _traced(self, layout: Layout, offload: str | None) -> Layout:
        """Only what decides the trace, so that layouts share their probes."""
        return layout._replace(
            batch_per_gpu=1 if self.layers else layout.batch_per_gpu,
            recompute=layout.recompute or self.space.recomputations(layout.framework)[0],
            offload=offload,
            **_UNTRACED,
        )

    def _make_passes(self, traced: Layout, size: int) -> Floats:
        job = self._probe(traced)
        calls = Calls(job.with_batch(size=size), Host(World()))
        # DataParallel's replicas launch side by side, and a recording's fit corrects its host's times.
        host = job.machine.host_factor * (
            not job.strategy.one_process and not job.workload.trace.measurements
        )
        device = calls.device.factor if self.layers else job.machine.device_factor
        costs = pass_costs(job.workload, self.layers, size, prices_of(calls, job.workload))[self._order]
        if traced.fused_loss is None:  # which decides what the head costs
            costs[-2:] -= costs[-2]
        return costs * (device, device, host, not job.habits.offloads_activations)

    def _weights(self, layout: Layout) -> _Joined:
        options = {
            name: own for name in ("sharding", "overlap") if (own := getattr(layout, name)) is not None
        }
        job = (
            self._probe(self._traced(layout, layout.offload))
            .with_strategy(**options)
            .with_habits(sync="step")
        )
        rank = Rank(
            as_run(replace(job, pipeline=Pipeline(ranks=layout.pp))), Host(World(), depth=LEAST_DEPTH)
        )
        costs = np.sum([weight_costs(hooks, self.layers) for hooks in rank.hooks[0]], axis=0)[self._order]
        rank.world.run(rank.finish(job.habits.optimizer))
        path = Run(rank.main.last.end, [], rank.main.last, ()).critical_path
        rank.close()
        # The host may have launched the step long before, unless it takes the step itself.
        step = sum(seconds for (phase, on), seconds in path.items() if on != "host" or phase == "offload")
        step *= not job.workload.trace.measurements
        on_host = (offloaded_bytes(job) or 0) / job.machine.node_gpus
        return _Joined(costs, step, on_host, job.strategy.reduces_each_batch)

    def _make_sends(self, tp: int, cp: int, ranks: int, size: int) -> Floats:
        """How long a micro-batch keeps the link before each rank busy, and last that after the last one."""
        machine = self.space.setup.job.machine
        mesh = Mesh(machine.nodes, tp, cp, 1, machine.gpus // (tp * cp * ranks), ranks)
        own_slice = 2 * size * self.space.length * (self.space.full.hidden or 0) / (tp * cp)
        sends = (
            machine.traffic("send", own_slice, mesh.between_stages(rank - 1, rank))
            for rank in range(1, ranks)
        )
        return np.array(
            [0.0, *(send.seconds * max(send.link_load, send.network_load) for send in sends), 0.0]
        )

    def of(self, layout: Layout) -> Bound:
        count, ranks, size = layout.accumulation, layout.pp, layout.batch_per_gpu
        # Where the stages lie otherwise than `_membership` has them, the mean rank gives the floor.
        even = layout.pp_schedule != "dualpipe-v" and not (self.space.full.mtp and ranks > 1)
        schedule, stages = (
            cast(Schedule, layout.pp_schedule),
            bool(self.layers and even) * (layout.virtual_stages or 0),
        )
        traced = self._traced(layout, "all" if layout.offload == "all" and self.space.gpus == 1 else "none")
        member = _membership(self.layers, layout.framework, ranks, stages)
        forward, backward, host, saved = (member @ self._passes(traced, size)).transpose(2, 0, 1)
        busy = (forward + backward).sum(axis=1)
        if layout.offload is None:
            return Bound(_SLACK * count * busy.item())
        key = traced._replace(
            pp=ranks, sharding=layout.sharding, overlap=layout.overlap, offload=layout.offload
        )
        key = key._replace(sequence_parallel=None, tp_overlap=None, recompute=None, fused_loss=None)
        costs, step, on_host, each_batch = self._joined[key] = self._joined.get(key) or self._weights(layout)
        first, later, at_step, adding, gather, reduce, slowing, exposed = (member @ costs).transpose(2, 0, 1)
        busy += adding.sum(axis=1) * (1 - 1 / count)
        # The first stage's traffic can hide only behind the step's first pass and its last.
        before, after = max(0.0, gather[0, 0] - forward[0, 0]), reduce[0, 0] - backward[0, 0]
        seconds, steady = count * busy[0], count >= 3 * ranks - 1 and schedule != "gpipe"
        if ranks == 1:
            kind = STRATEGIES[layout.strategy]
            if kind.by_block and "weights" in kind.shards and layout.sharding != "hybrid":
                after += costs[:-2, 4].sum()  # the blocks are gathered again
            seconds += (count if each_batch else 1) * (
                max(before + max(0.0, after), slowing.item()) + exposed.item()
            )
        elif stages:
            # A rank waits for its first micro-batch and runs all its passes. Its last gradient then goes back.
            sends, returns = self._sends(layout.tp, layout.cp, ranks, size), schedule != "zero-bubble"
            legs = forward[:, 0] + sends[1:] + (backward[:, 0] + sends[1:]) * returns
            waits = (count - 1) * (sends[:-1] + sends[1:]) * (schedule in ("1f1b", "gpipe"))
            path = (legs.cumsum() - legs + count * busy + waits).max() + before
            path += (max(0.0, after) + exposed[0].sum()) * returns
            # The other stages' traffic can hide behind the first round of micro-batches and the last.
            between = max(0, count - 2 * ((round_size(ranks, count) or count) if stages > 1 else 1))
            rounds = between * busy[0] + (gather + reduce + exposed)[0].sum()
            # Both directions leave a rank by one link, which is known to be the same if they take as long.
            sending = count * stages * (sends[1:] * (1 + (sends[1:] == sends[:-1]))).max()
            seconds, saved = max(path, rounds, sending), saved * _in_flight(schedule, ranks, stages, count)
        elif schedule in ("1f1b", "gpipe"):  # this is the least that any cut into stages can take
            seconds = ranks * busy[0] / (1 - (1 - 1 / count) ** ranks)
        seconds = max(
            seconds + step / ranks, count * host.sum(axis=1).max(), (gather + reduce).sum(axis=1).max()
        )
        held = (later if steady and (stages or ranks == 1) else first) + saved * bool(layout.recompute)
        most = max(held.sum(axis=1).max(), at_step.sum(axis=1).max())
        return Bound(_SLACK * float(seconds), _MEMORY_SLACK * float(most), on_host / ranks)
