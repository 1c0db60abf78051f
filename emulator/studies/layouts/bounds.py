"""Floors on a layout's step and memory, from the work in the model's trace. The rest is left to the simulator.

Whatever is undecided counts at its best, so a floor holds for all the layouts under it in the tree.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple, cast

import numpy as np
from msgspec import structs

from emulator.costs.table import Floats
from emulator.hardware.mesh import Mesh
from emulator.parallel.stages import stage_layers
from emulator.prediction.memory import memory_use, offloaded_bytes, usable_bytes
from emulator.prediction.resolve import resolve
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
from emulator.studies.layouts import blocks
from emulator.studies.layouts.blocks import END, REST, START, PassCosts, WeightCosts
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.space import Space

_SLACK, _MEMORY_SLACK = 0.998, 0.97
"""A stage is not exactly a share of the whole model: it may build a mask of its own, or keep another's input."""
_BATCH_SLACK = 0.99
"""A micro-batch that was not costed may fill the GPU's waves a little better than those that were."""
_LEAST_RECOMPUTED = 0.5
"""A checkpoint runs at least this share of a block's forward again, even if it stops at the last saved tensor."""


class Bound(NamedTuple):
    seconds: float
    bytes: float = 0.0
    host_bytes: float = 0.0
    """What offloading keeps in host memory, for each GPU."""


class _Joined(NamedTuple):
    """What a strategy does with the whole model's weights, whatever the batch."""

    table: Floats
    mean: WeightCosts[float]
    """That of the mean pipeline rank, as are the next two."""
    step_seconds: float
    host_bytes: float
    reduces_each_batch: bool


@lru_cache(maxsize=1024)
def _membership(layers: int, framework: str, ranks: int, stages: int) -> Floats:
    """Gives, for each rank and each of its stages, a 1 for each row of a table of costs that the stage holds."""
    places = np.arange(ranks * stages)
    owners = np.repeat(places, stage_layers(layers, ranks * stages, framework))
    member = np.equal.outer(places, [*owners, 0, places[-1], -1])
    return member.reshape(stages, ranks, -1).swapaxes(0, 1).astype(float)


@lru_cache(maxsize=4096)
def _in_flight(schedule: Schedule, ranks: int, stages: int, count: int) -> Floats:
    """Gives, for each rank and stage, the micro-batches that it holds when the rank's first backward starts."""
    size = round_size(ranks, count) or count
    held = np.zeros((ranks, stages))
    for rank in range(ranks):
        rounds, rest = divmod(min(warm_up(schedule, rank, ranks, stages, count) + 1, stages * count), size)
        held[rank] = np.bincount(np.arange(rounds + 1) % stages, [size] * rounds + [rest], stages)
    held[-1, -1] = 1  # the head's bytes are those of its peak
    return held


class Bounds:
    """If it `shortens`, one block of each kind is traced, and shows what all of them cost."""

    def __init__(self, space: Space, shortens: bool = True) -> None:
        self.space, setup = space, space.setup
        decoder = self._short = None if space.asked.method or space.asked.schedule else space.decoder
        self.layers = decoder.layers if decoder else 0
        """This is zero for a model that is taken whole."""
        known = decoder or memory_use(setup.job, setup.constants.overhead)
        self.usable = usable_bytes(setup.job, setup.constants.overhead) if known else math.inf
        # The first block differs from the rest where backward stops in it, or the compiler fuses it with the embedding.
        if decoder and shortens and (space.full.tuning, space.full.compile) == ("full", "no"):
            pattern = bytes(dict.fromkeys(decoder.pattern[::-1]))[::-1]
            self._short = structs.replace(decoder, pattern=pattern)
        rows = places = decoder.places if decoder else ()
        if decoder and self._short and self._short is not decoder:
            rows = tuple(map(self._short.pattern.index, decoder.pattern))
        self._pass_rows, self._weight_rows = [*rows, START, END, REST], [*places, START, END, REST]
        """For each row of the model's own order, these give the row of a table of costs."""
        self._copies = tuple(map(self._pass_rows.count, range(self._short.layers if self._short else 0)))
        self._probe, self._passes = cache(self._make_probe), cache(self._make_passes)
        self._joined, self._sends = cache(self._make_joined), cache(self._make_sends)

    def holds_weights(self, layout: Layout) -> bool:
        """Tells, without costing any pass, whether there may be room for the weights and their state."""
        return _MEMORY_SLACK * self._joined(self._joining(layout)).mean.step_bytes <= self.usable

    def untraced(self, layout: Layout) -> float:
        """Gives a floor on a step with full recomputation, from the passes without any, which are already costed."""
        if not (
            self.layers and layout.recompute == "full" and self.space.recomputations(layout)[0] == "none"
        ):
            return 0.0
        table, whole = self._passes(self._traced(layout._replace(recompute="none")), layout.batch_per_gpu)
        again = _LEAST_RECOMPUTED * float(table[:START, 0].sum())
        return layout.accumulation * (whole.forward + again + whole.backward) / layout.pp

    def of(self, layout: Layout) -> Bound:
        if layout.recompute is None and not self.layers:  # its time need not fall as its batch grows
            return Bound(0.0)
        space, size, ranks = self.space, layout.batch_per_gpu, layout.pp
        traced, costed = self._traced(layout), size if layout.recompute else self._best_batch(layout)
        table, whole = self._passes(traced, costed)
        if layout.recompute:
            passes = PassCosts(*(cost / ranks for cost in structs.astuple(whole)))
        else:
            share = _BATCH_SLACK * size / costed / ranks
            passes = PassCosts(whole.forward * share, whole.backward * share, 0.0, 0.0)
        if layout.offload is None:
            return Bound(
                space.global_batch * layout.tp * layout.cp / space.gpus * (passes.forward + passes.backward)
            )
        joined = self._joined(self._joining(layout))
        # Where the stages lie otherwise than `_membership` has them, the mean rank gives the floor.
        placed = self.layers and layout.pp_schedule not in (None, "dualpipe-v") and not space.full.mtp
        if placed and ranks > 1:
            seconds, held = self._of_stages(layout, table, joined.table)
        else:
            seconds, held = self._of_mean_rank(layout, passes, joined)
        seconds = max(seconds + joined.step_seconds, layout.accumulation * passes.host)
        return Bound(_SLACK * seconds, _MEMORY_SLACK * held, joined.host_bytes)

    def _best_batch(self, branch: Layout) -> int:
        """Gives the micro-batch that is quickest for each sample. It is the largest, unless a kernel grows faster."""

        def per_sample(size: int) -> float:
            whole = self._passes(traced, size)[1]
            return (whole.forward + whole.backward) / size

        traced, size = self._traced(branch), self.space.largest_batch(branch)
        while size > 1 and per_sample(size // 2) < per_sample(size):
            size //= 2
        return size

    def _of_mean_rank(self, layout: Layout, passes: PassCosts[float], joined: _Joined) -> tuple[float, float]:
        """Gives the time of the passes and their traffic, and the bytes held."""
        count, ranks, weights = layout.accumulation, layout.pp, joined.mean
        busy = passes.forward + passes.backward + weights.adding * (1 - 1 / count)
        seconds, lost = count * busy, weights.slowing
        if ranks == 1:
            kind = STRATEGIES[layout.strategy]
            again = kind.by_block and "weights" in kind.shards and layout.sharding != "hybrid"
            gathered_again = again * float(WeightCosts(*joined.table[:START].T).gather.sum())
            before = weights.gather - passes.forward
            after = weights.reduce + gathered_again - passes.backward - weights.adding
            lost = max(lost, max(0.0, before) + max(0.0, after))
        seconds += (lost + weights.exposed) * (count if joined.reduces_each_batch and ranks == 1 else 1)
        if layout.pp_schedule in ("1f1b", "gpipe"):  # this is the least that any cut into stages can take
            seconds = max(seconds, ranks * busy / (1 - (1 - 1 / count) ** ranks))
        held = weights.later_bytes if count > 1 and ranks == 1 else weights.first_bytes
        held = max(held + passes.saved_bytes, weights.step_bytes)
        return max(seconds, weights.gather + weights.reduce), held

    def _of_stages(self, layout: Layout, pass_table: Floats, weight_table: Floats) -> tuple[float, float]:
        """Gives the same for a pipeline. Arrays have a row for each rank, and a column for each of its stages."""
        count, ranks, stages = layout.accumulation, layout.pp, layout.virtual_stages or 1
        schedule = cast(Schedule, layout.pp_schedule)
        member = _membership(self.layers, layout.framework, ranks, stages)
        passes = PassCosts(*(member @ pass_table).transpose(2, 0, 1))
        weights = WeightCosts(*(member @ weight_table).transpose(2, 0, 1))
        busy = (passes.forward + passes.backward + weights.adding * (1 - 1 / count)).sum(axis=1)
        sliced = layout.sequence_parallel or self.space.framework_spec(layout).scatters_sends
        tokens = layout.batch_per_gpu * self.space.length / layout.cp / (layout.tp if sliced else 1)
        onward, back, sending = self._sends(layout.tp * layout.cp, ranks, stages, tokens)

        # A rank waits for its first micro-batch and runs all its passes, and its last gradient then goes back.
        # The first stage's traffic can hide only behind the step's first pass and its last.
        before = max(0.0, weights.gather[0, 0] - passes.forward[0, 0])
        legs, after = passes.forward[:, 0] + onward, weights.reduce[:, 0] + weights.exposed.sum(axis=1)
        if schedule != "zero-bubble":  # which ends on the weights' gradients, and reduces them afterwards
            legs += passes.backward[:, 0] + onward
            after = max(weights.exposed[0].sum(), after[0] - passes.backward[0, 0] - weights.adding[0, 0])
        waits = (count - 1) * (onward + back) * (schedule in ("1f1b", "gpipe"))
        path = before + (legs.cumsum() - legs + count * busy + waits + after).max()
        # The other stages' traffic can hide behind the first round of micro-batches and the last.
        between = max(0, count - 2 * ((round_size(ranks, count) or count) if stages > 1 else 1))
        rounds = between * busy[0] + (weights.gather + weights.reduce + weights.exposed)[0].sum()
        link = (count * sending + weights.link_busy.sum(axis=1)).max()
        host = count * passes.host.sum(axis=1).max()

        held = weights.later_bytes if count >= 3 * ranks - 1 and schedule != "gpipe" else weights.first_bytes
        held = held + passes.saved_bytes * _in_flight(schedule, ranks, stages, count)
        most = max(held.sum(axis=1).max(), weights.step_bytes.sum(axis=1).max())
        return float(max(path, rounds, link, host)), float(most)

    def _traced(self, layout: Layout) -> Layout:
        """Keeps only what decides the trace, so that layouts share their probes. Overlap counts if it may be on."""
        return layout.root._replace(
            batch_per_gpu=1 if self.layers else layout.batch_per_gpu,
            tp_overlap=layout.tp_overlap is not False if self.space.decoder else None,
            offload="all" if layout.offload == "all" and self.space.gpus == 1 else "none",
            recompute=layout.recompute or self.space.recomputations(layout)[0],
        )

    def _joining(self, layout: Layout) -> Layout:
        """Keeps only what decides the weights' costs. Context ranks share weights as replicas do."""
        spans_nodes = layout.tp * layout.cp > self.space.machine.node_gpus
        return layout.but(
            batch_per_gpu=1 if self.layers else layout.batch_per_gpu,
            accumulation=1,
            cp=layout.cp if spans_nodes and layout.sharding == "hybrid" else 1,
            sequence_parallel=layout.sequence_parallel and bool(self.space.full.experts),
            tp_overlap=False if self.space.decoder else None,
            overlap=layout.overlap is not False,
            **dict.fromkeys(("pp_schedule", "virtual_stages", "recompute", "fused_loss")),
        )

    def _make_probe(self, layout: Layout, shortened: bool) -> Job:
        """Gives the job of the whole model, or of the shortened one, without a pipeline."""
        space = self.space
        scenario = space.scenario(layout).updated(global_batch=None, pp_schedule=None, virtual_stages=None)
        if not self.layers:
            return resolve(scenario).job
        full = space.completed(scenario.updated(gpus=space.gpus))
        model = structs.replace(full.sources.model, decoder=self._short if shortened else space.decoder)
        full = full.updated(sources=structs.replace(full.sources, model=model))
        return job_on(space.machine, full, space.setup.constants)

    def _make_passes(self, traced: Layout, size: int) -> tuple[Floats, PassCosts[float]]:
        """Gives the table of a micro-batch's costs in the model's order, and its sums."""
        job = self._probe(traced, True)
        calls = Calls(job.with_batch(size=size), Host(World()))
        # DataParallel's replicas launch side by side, and a recording's fit corrects its host's times.
        host = 0.0 if job.strategy.one_process or job.workload.trace.measurements else job.machine.host_factor
        device = calls.device.factor if self.layers else job.machine.device_factor
        table = blocks.pass_costs(job.workload, self._copies, size, prices_of(calls, job.workload))
        table = table[self._pass_rows] * (device, device, host, not job.habits.offloads_activations)
        if traced.fused_loss is None:  # which decides what the head costs
            table[END] = 0.0
        return table, PassCosts(*table.sum(axis=0).tolist())

    def _make_joined(self, layout: Layout) -> _Joined:
        job = self._probe(self._traced(layout)._replace(offload=layout.offload), False)
        job = job.with_strategy(sharding=layout.sharding or "full", overlap=layout.overlap).with_habits(
            sync="step"
        )
        staged = as_run(replace(job, pipeline=Pipeline(ranks=layout.pp)))
        rank = Rank(staged, Host(World(), depth=LEAST_DEPTH))
        table = np.sum(
            [blocks.weight_costs(hooks, self.layers)[self._weight_rows] for hooks in rank.hooks[0]], axis=0
        )
        rank.world.run(rank.finish(job.habits.optimizer))
        path = Run(rank.main.last.end, [], rank.main.last, ()).critical_path
        rank.close()
        # The host may have launched the step long before, unless it takes the step itself.
        step = sum(seconds for (phase, on), seconds in path.items() if on != "host" or phase == "offload")
        step *= not job.workload.trace.measurements
        on_host = (offloaded_bytes(job) or 0) / job.machine.node_gpus
        mean = WeightCosts(*(table.sum(axis=0) / layout.pp).tolist())
        return _Joined(table, mean, step / layout.pp, on_host / layout.pp, job.strategy.reduces_each_batch)

    def _make_sends(self, split: int, ranks: int, stages: int, tokens: float) -> tuple[Floats, ...]:
        """Gives each rank's time to send onward and to send back, and how long a micro-batch fills its link."""
        machine = self.space.machine
        mesh = Mesh(machine.nodes, split, 1, 1, machine.gpus // (split * ranks), ranks)
        size = 2 * tokens * (self.space.full.hidden or 0)
        ends = [mesh.between_stages(rank, (rank + 1) % ranks) for rank in range(ranks)]
        traffic = {pair: machine.traffic("send", size, pair) for pair in set(ends)}
        seconds = np.array([*(traffic[pair].seconds for pair in ends[:-1]), 0.0])
        filled = np.array([blocks.link_busy(machine, traffic[pair]) for pair in ends]) * stages
        filled[-1] *= 1 - 1 / stages  # only a looped schedule goes from the last rank to the first
        return seconds, np.roll(seconds, 1), filled + np.roll(filled, 1)
