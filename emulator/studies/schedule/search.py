"""Searches for the buckets, shard units and recomputed layers of the fastest step that fits in memory.

Each candidate is written out as a schedule, read back and simulated, so the file gives what the search found.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from emulator.common.documents import Document, read_yaml
from emulator.common.text import fold
from emulator.common.units import format_bytes
from emulator.methods.base import State
from emulator.methods.schedule import assignments
from emulator.methods.schedule_file import VERSION, parse_schedule
from emulator.prediction.compare import plain_job, what_ifs_behind
from emulator.prediction.comparison import Figures
from emulator.prediction.memory import peaks_of, usable_bytes
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.prediction.resolve import Setup
from emulator.scenario.build import changed_job
from emulator.scenario.fields import Scenario
from emulator.scenario.language import refuse_pipeline
from emulator.scenario.what_if import WhatIfs
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate
from emulator.studies.schedule import options
from emulator.studies.schedule.runs import Entries, Runs
from emulator.trace.paths import inside, lineage
from emulator.trace.schema import Trace

LEAST_GAIN = 0.002
"""A setting must shorten the step by this share to be worth a line."""
_MOST_BOUNDARIES = 4


@dataclass(frozen=True)
class Choice:
    """What the search adds to the user's schedule."""

    bucket_mb: float | None = None
    bucket_boundary: tuple[str, ...] = ()
    recompute: tuple[str, ...] = ()
    shard_unit: tuple[tuple[str, bool], ...] = ()

    @property
    def entries(self) -> Entries:
        return (*((layer, "recompute") for layer in self.recompute), *self.shard_unit)


@dataclass(frozen=True)
class Found:
    default: Prediction
    """The scenario as it was asked, with the user's own entries."""
    searched: Figures
    gain: tuple[float, float, float]
    """The default step over the searched one, then the ends of its 90% interval."""
    schedule: dict[str, Any]
    """The file's content."""
    changed: bool
    job: Job
    state: State
    warnings: tuple[str, ...]


def search_schedule(scenario: Scenario) -> Found:
    refuse_pipeline(scenario, "a schedule")
    default = predict_scenario(scenario)
    setup = default.estimate.setup
    search, choice = _Search(setup), Choice()
    warnings = [each for each in default.warnings if "does not fit" not in each]
    if default.fits_memory is None:
        warnings.append("The trace does not say what backward keeps, so memory was not checked.")
    elif not default.fits_memory:
        choice = search.make_fit()
        if not search.fits(choice):
            warnings.append(
                f"No schedule fits: the leanest needs {format_bytes(search.memory(choice))}, and "
                f"{format_bytes(search.usable)} can be used. Lower --batch-per-gpu and raise --accumulation, "
                "or use --strategy fsdp on more GPUs. This schedule is tuned for time alone."
            )
            choice = Choice()
    if not (default.fits_memory or choice != Choice()):
        search.usable = float("inf")
    choice = search.prune(search.tune(choice))

    found, job = default.estimate.of(search.quick_job(choice)), search.job(choice)
    step, epoch, memory = found.step_seconds, found.epoch, found.memory
    gain = default.step_seconds / step
    figures = Figures(
        step_seconds=step,
        epoch_seconds=epoch.seconds if epoch else None,
        total_seconds=None,
        memory_bytes=tuple(round(each.total) for each in memory.per_gpu) if memory else None,
        fits_memory=memory.fits if memory else None,
        max_batch_per_gpu=memory.max_batch_per_gpu if memory else None,
    )
    interval = default.estimate.uncertainty.relative_to(found.uncertainty).interval(gain)
    content, changed = search.content(choice), choice != Choice()
    return Found(
        default, figures, (gain, *interval), content, changed, job, search.state(choice), tuple(warnings)
    )


class _Search:
    def __init__(self, setup: Setup) -> None:
        self.scenario, self.plain, self.what_ifs = setup.scenario, plain_job(setup), what_ifs_behind(setup)
        setup.require_memory()
        self.usable = usable_bytes(setup.job, setup.constants.overhead)
        own = read_yaml(self.scenario.schedule) if self.scenario.schedule else Document({}, "")
        self.own, self.schedule = own.data or {}, parse_schedule(own)
        self.said = assignments(self.what_ifs.trace, self.schedule)
        self.state, self.memory = cache(self._state), cache(self._memory)
        self.runs, self._steps = Runs(self.what_ifs.model), dict[Hashable, float]()

    def content(self, choice: Choice) -> dict[str, Any]:
        own = {key: value for key, value in self.own.items() if (fold(key), type(value)) != ("version", int)}
        content = {"version": VERSION, **({"bucket_mb": choice.bucket_mb} if choice.bucket_mb else {}), **own}
        added = [("shard_unit", *pair) for pair in choice.shard_unit]
        added += [
            (name, each, True) for name in ("recompute", "bucket_boundary") for each in getattr(choice, name)
        ]
        for directive, layer, value in added:
            content[layer] = {**(content.get(layer) or {}), directive: value}
        return content

    def _state(self, choice: Choice, trace: Trace | None = None) -> State:
        schedule = parse_schedule(Document(self.content(choice), "the searched schedule"))
        return WhatIfs(self.scenario, self.what_ifs.model, self.what_ifs.input_ratio, schedule).headline(
            trace
        )

    def job(self, choice: Choice) -> Job:
        return changed_job(self.plain, self.state(choice))

    def _folds(self, choice: Choice) -> bool:
        """The user's entries, methods and bucket boundaries may single out any block."""
        return not (self.own or self.scenario.method or choice.bucket_boundary) and self.runs.allow(
            choice.entries
        )

    def quick_job(self, choice: Choice) -> Job:
        """Gives a job with the same step and memory, in which neighbours that are treated alike stay repeats."""
        if not self._folds(choice):
            return self.job(choice)
        trace, folded = self.runs.fold(choice.entries)
        firsts = replace(
            choice,
            recompute=tuple(layer for layer in choice.recompute if not inside(layer, folded)),
            shard_unit=tuple(pair for pair in choice.shard_unit if not inside(pair[0], folded)),
        )
        state = self.state(firsts, trace)
        job = changed_job(self.plain, state)
        if (units := state.wrapping.shard_units) is None:
            return job
        # Costs list the ends of a stretch under their own names, so those must be units too.
        return job.with_strategy(shard_units=(*units, *(copy for copy in folded if folded[copy] in units)))

    def step(self, choice: Choice) -> float:
        key = (choice.bucket_mb, self.runs.pattern(choice.entries)) if self._folds(choice) else choice
        if key not in self._steps:
            self._steps[key] = simulate(self.quick_job(choice)).step_seconds
        return self._steps[key]

    def _memory(self, choice: Choice) -> float:
        return peaks_of(self.quick_job(choice))[0].total

    def fits(self, choice: Choice) -> bool:
        return self.memory(choice) <= self.usable

    def free(self, directive: str, layers: Iterable[str]) -> list[str]:
        """Those that the user's entries leave open: nothing is said of them, around them or inside them."""
        said = self.said[directive]
        holding = {outer for layer in said for outer in lineage(layer)}
        reserved = ("version", "patterns", "bucketmb")
        return [
            each for each in layers if not (each in holding or inside(each, said) or fold(each) in reserved)
        ]

    def best(self, current: Choice, others: Iterable[Choice]) -> Choice:
        limit = self.step(current) * (1 - LEAST_GAIN)
        better = [each for each in others if self.step(each) < limit and self.fits(each)]
        return min(better, key=self.step, default=current)

    def uses(self, option: str) -> bool:
        return option in self.plain.strategy.options() and self.plain.machine.gpus > 1

    def make_fit(self) -> Choice:
        """The fastest choice that fits, or else the leanest."""
        extra = (
            self.free("shard_unit", options.extra_units(self.what_ifs.trace))
            if self.uses("shard_units")
            else []
        )
        start = Choice(shard_unit=tuple((each, True) for each in extra))
        tried = [min(Choice(), start, key=self.memory)]
        ranked = options.recomputable(self.job(Choice()).workload, self.plain.device_batch)
        levels = [self.free("recompute", each) for each in ranked]
        for coarse, fine in zip(levels, [*levels[1:], []], strict=False):
            # More and more of the coarse layers: alone, and with all the finer ones that lie outside them.
            for rest in ([], fine):
                tried.append(self.fewest_recomputed(tried[0], coarse, rest))
        fitting = [each for each in tried if self.fits(each)]
        return min(fitting, key=self.step) if fitting else min(tried, key=self.memory)

    def fewest_recomputed(self, start: Choice, coarse: list[str], fine: list[str]) -> Choice:
        """Gives the choice with the fewest of the coarse layers that fits, or else with them all."""

        def with_first(count: int) -> Choice:
            taken = dict.fromkeys(coarse[:count])
            return replace(start, recompute=(*(layer for layer in fine if not inside(layer, taken)), *taken))

        return with_first(
            bisect_left(range(len(coarse)), True, key=lambda count: self.fits(with_first(count)))
        )

    def tune(self, choice: Choice) -> Choice:
        if self.uses("bucket_mb"):
            return self.tune_buckets(choice)
        return self.tune_units(choice) if self.uses("shard_units") else choice

    def tune_buckets(self, choice: Choice) -> Choice:
        if not (self.scenario.bucket_mb or self.schedule.bucket_mb):
            choice = self.best(choice, (replace(choice, bucket_mb=each) for each in options.BUCKET_MB))
        layers = self.free("bucket_boundary", options.boundaries(self.job(choice).workload))
        for _ in range(_MOST_BOUNDARIES):
            others = (replace(choice, bucket_boundary=(*choice.bucket_boundary, each)) for each in layers)
            if (better := self.best(choice, others)) is choice:
                break
            choice = better
        return choice

    def tune_units(self, choice: Choice) -> Choice:
        """First whole ways of wrapping the model, then one change after another."""

        def changed(start: Choice, changes: dict[str, bool]) -> Choice:
            allowed = {each: changes[each] for each in self.free("shard_unit", changes)}
            return replace(start, shard_unit=tuple((dict(start.shard_unit) | allowed).items()))

        ways, steps = options.wrappings(self.what_ifs.trace)
        choice = self.best(choice, [changed(choice, each) for each in ways])
        for each in steps:
            choice = self.best(choice, [changed(choice, each)])
        return choice

    def prune(self, choice: Choice) -> Choice:
        """Drops the recomputed layers that memory turns out not to need, the least useful first."""
        order, needed = options.model_order(self.what_ifs.trace), dict[Hashable, int]()
        for layer in choice.recompute[::-1][: options.MOST_TRIES // 2]:
            # What an earlier copy of a needed layer saves is held for even longer, so that is needed too.
            if order[layer] < needed.get(kind := self.runs.kind(layer), -1):
                continue
            fewer = replace(choice, recompute=tuple(other for other in choice.recompute if other != layer))
            if not self.fits(fewer):
                needed[kind] = order[layer]
            elif self.step(fewer) <= self.step(choice):
                choice = fewer
        return replace(choice, recompute=tuple(sorted(choice.recompute, key=order.__getitem__)))
