"""Searches for the buckets, shard units and recomputed layers of the fastest step that fits in memory.

Each candidate is written out as a schedule, read back and simulated, so the file gives what the search found.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any, NamedTuple

from emulator.common.documents import Document, read_yaml
from emulator.common.text import fold
from emulator.common.units import format_bytes
from emulator.methods.base import State
from emulator.methods.schedule import assignments
from emulator.methods.schedule_file import VERSION, parse_schedule
from emulator.prediction.estimate import Estimate
from emulator.prediction.memory import most_that_fit, usable_bytes
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.prediction.what_if import Figures
from emulator.scenario.build import changed_job, what_ifs_of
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


class Choice(NamedTuple):
    """What the search adds to the user's schedule."""

    bucket_mb: float | None = None
    bucket_boundary: tuple[str, ...] = ()
    recompute: tuple[str, ...] = ()
    shard_unit: tuple[tuple[str, bool], ...] = ()

    @property
    def entries(self) -> Entries:
        return (*((layer, "recompute") for layer in self.recompute), *self.shard_unit)


class FoundSchedule(NamedTuple):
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


def search_schedule(scenario: Scenario) -> FoundSchedule:
    refuse_pipeline(scenario, "a schedule")
    default = predict_scenario(scenario)
    search, choice = _Search(default.estimate), Choice()
    warnings = [warning for warning in default.warnings if "does not fit" not in warning]
    if default.fits_memory is None:
        warnings.append("The trace does not say what backward keeps, so memory was not checked.")
        search.usable = math.inf
    elif not default.fits_memory and not search.fits(choice := search.make_fit()):
        warnings.append(
            f"No schedule fits: the leanest needs {format_bytes(search.memory(choice))}, and "
            f"{format_bytes(search.usable)} can be used. Lower --batch-per-gpu and raise --accumulation, "
            "or use --strategy fsdp on more GPUs. This schedule is tuned for time alone."
        )
        search.usable, choice = math.inf, Choice()
    choice = search.prune(search.tune(choice))

    found = default.estimate.of(search.quick_job(choice))
    epoch, memory, gain = found.epoch, found.memory, default.step_seconds / found.step_seconds
    figures = Figures(
        step_seconds=found.step_seconds,
        epoch_seconds=epoch.seconds if epoch else None,
        total_seconds=None,
        memory_bytes=tuple(round(gpu.total) for gpu in memory.per_gpu) if memory else None,
        fits_memory=memory.fits if memory else None,
        max_batch_per_gpu=memory.max_batch_per_gpu if memory else None,
    )
    gains = gain, *default.estimate.uncertainty.relative_to(found.uncertainty).interval(gain)
    realised = search.content(choice), choice != Choice(), search.job(choice), search.state(choice)
    return FoundSchedule(default, figures, gains, *realised, tuple(warnings))


class _Search:
    def __init__(self, estimate: Estimate) -> None:
        (setup := estimate.setup).require_memory()
        self.estimate, self.scenario = estimate, setup.scenario
        self.plain, self.what_ifs = setup.plain_job(), what_ifs_of(setup.scenario, setup.constants)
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
        added += [("recompute", layer, True) for layer in choice.recompute]
        added += [("bucket_boundary", layer, True) for layer in choice.bucket_boundary]
        for directive, layer, value in added:
            content[layer] = {**(content.get(layer) or {}), directive: value}
        return content

    def _state(self, choice: Choice, trace: Trace | None = None) -> State:
        schedule = parse_schedule(Document(self.content(choice), "the searched schedule"))
        what_ifs = WhatIfs(self.scenario, self.what_ifs.model, self.what_ifs.input_ratio, schedule)
        return what_ifs.headline(trace)

    def job(self, choice: Choice) -> Job:
        return changed_job(self.plain, self.state(choice))

    def _folds(self, choice: Choice) -> bool:
        """The user's entries, methods and bucket boundaries may single out any block."""
        singled_out = self.own or self.scenario.method or choice.bucket_boundary
        return not singled_out and self.runs.allow(choice.entries)

    def quick_job(self, choice: Choice) -> Job:
        """Gives a job with the same step and memory, in which neighbours that are treated alike stay repeats."""
        if not self._folds(choice):
            return self.job(choice)
        trace, folded = self.runs.fold(choice.entries)
        recompute = tuple(layer for layer in choice.recompute if not inside(layer, folded))
        shard_unit = tuple(pair for pair in choice.shard_unit if not inside(pair[0], folded))
        state = self.state(choice._replace(recompute=recompute, shard_unit=shard_unit), trace)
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
        memory = self.estimate.of(self.quick_job(choice)).memory
        return memory.needed if memory else 0.0

    def fits(self, choice: Choice) -> bool:
        return self.usable == math.inf or self.memory(choice) <= self.usable

    def free(self, directive: str, layers: Iterable[str]) -> list[str]:
        """Gives the layers that the user's entries leave open: nothing is said of them, around them or in them."""
        said, reserved = self.said[directive], ("version", "patterns", "bucketmb")
        holding = {outer for layer in said for outer in lineage(layer)}
        return [own for own in layers if not (own in holding or inside(own, said) or fold(own) in reserved)]

    def best(self, current: Choice, others: Iterable[Choice]) -> Choice:
        limit = self.step(current) * (1 - LEAST_GAIN)
        better = sorted((other for other in others if self.step(other) < limit), key=self.step)
        return next(filter(self.fits, better), current)

    def uses(self, option: str) -> bool:
        return option in self.plain.strategy.options() and self.plain.machine.gpus > 1

    def make_fit(self) -> Choice:
        """Gives the fastest choice that fits, or else the leanest."""
        extra = options.extra_units(self.what_ifs.trace) if self.uses("shard_units") else []
        units = Choice(shard_unit=tuple((layer, True) for layer in self.free("shard_unit", extra)))
        tried = [min(Choice(), units, key=self.memory)]
        ranked = options.recomputable(self.job(Choice()).workload, self.plain.device_batch)
        levels = [self.free("recompute", level) for level in ranked]
        for coarse, fine in zip(levels, [*levels[1:], []], strict=False):
            # More and more of the coarse layers: alone, and with all the finer ones that lie outside them.
            tried += [self.fewest_recomputed(tried[0], coarse, rest) for rest in ([], fine)]
        fitting = list(filter(self.fits, tried))
        return min(fitting, key=self.step) if fitting else min(tried, key=self.memory)

    def fewest_recomputed(self, start: Choice, coarse: list[str], fine: list[str]) -> Choice:
        """Gives the choice with the fewest of the coarse layers that fits, or else with them all."""

        def sparing(place: int) -> Choice:
            """From `place`, which counts from the end, the layers are not recomputed. At 1, they all are."""
            taken = dict.fromkeys(coarse[: len(coarse) + 1 - place])
            return start._replace(recompute=(*(layer for layer in fine if not inside(layer, taken)), *taken))

        if self.fits(none := sparing(last := len(coarse) + 1)):
            return none
        place = most_that_fit(
            lambda place: self.memory(sparing(place)), (last, self.memory(none)), self.usable, last - 1
        )
        return sparing(max(place, 1))

    def tune(self, choice: Choice) -> Choice:
        if self.uses("bucket_mb"):
            return self.tune_buckets(choice)
        return self.tune_units(choice) if self.uses("shard_units") else choice

    def tune_buckets(self, choice: Choice) -> Choice:
        if not (self.scenario.bucket_mb or self.schedule.bucket_mb):
            choice = self.best(choice, (choice._replace(bucket_mb=size) for size in options.BUCKET_MB))
        layers = self.free("bucket_boundary", options.boundaries(self.job(choice).workload))
        for _ in range(_MOST_BOUNDARIES):
            others = (choice._replace(bucket_boundary=(*choice.bucket_boundary, layer)) for layer in layers)
            if (better := self.best(choice, others)) is choice:
                break
            choice = better
        return choice

    def tune_units(self, choice: Choice) -> Choice:
        """Tries whole ways of wrapping the model, and then one change after another."""

        def changed(start: Choice, changes: dict[str, bool]) -> Choice:
            allowed = {layer: changes[layer] for layer in self.free("shard_unit", changes)}
            return start._replace(shard_unit=tuple((dict(start.shard_unit) | allowed).items()))

        ways, steps = options.wrappings(self.what_ifs.trace)
        for alternatives in (ways, *([step] for step in steps)):
            choice = self.best(choice, [changed(choice, changes) for changes in alternatives])
        return choice

    def prune(self, choice: Choice) -> Choice:
        """Drops the recomputed layers that memory turns out not to need, the least useful first."""
        order, needed = options.model_order(self.what_ifs.trace), dict[Hashable, int]()
        for layer in choice.recompute[::-1][: options.MOST_TRIES // 2]:
            # What an earlier copy of a needed layer saves is held for even longer, so that is needed too.
            if order[layer] < needed.get(kind := self.runs.kind(layer), -1):
                continue
            fewer = choice._replace(recompute=tuple(other for other in choice.recompute if other != layer))
            if not self.fits(fewer):
                needed[kind] = order[layer]
            elif self.step(fewer) <= self.step(choice):
                choice = fewer
        return choice._replace(recompute=tuple(sorted(choice.recompute, key=order.__getitem__)))
