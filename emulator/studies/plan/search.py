"""Searches machines and settings for the cheapest or fastest way to finish a job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from emulator.common.errors import InputError
from emulator.common.units import parse_number
from emulator.prediction.estimate import Estimate
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import DURATION, FIELDS, Scenario, flag
from emulator.scenario.sources import Progress
from emulator.strategies.registry import STRATEGIES
from emulator.studies.plan.prices import Prices
from emulator.studies.plan.space import BATCHES_TRIED, Axes, Candidate, candidates
from emulator.studies.variations import time_ratio

_RUNNERS_UP_CHECKED = 8


@dataclass(frozen=True)
class Limits:
    deadline_seconds: float | None = None
    budget: float | None = None
    max_global_batch: int | None = None

    @property
    def goal(self) -> str:
        return "fastest" if self.budget is not None and self.deadline_seconds is None else "cheapest"

    def allow(self, seconds: float, cost: float) -> bool:
        late = self.deadline_seconds is not None and seconds > self.deadline_seconds
        return not late and (self.budget is None or cost <= self.budget)


def parse_limits(deadline: object, budget: object, max_global_batch: object) -> Limits:
    readers = (DURATION.parse, parse_number, FIELDS["global_batch"].metadata["kind"].parse)
    given = {"deadline": deadline, "budget": budget, "max_global_batch": max_global_batch}
    values: list[Any] = []
    for read, (name, value) in zip(readers, given.items(), strict=True):
        try:
            values.append(None if value is None else read(value))
        except InputError as error:
            raise error.at(flag(name)) from None
    return Limits(*values)


@dataclass(frozen=True, eq=False)
class Option:
    """One way to run the job. `seconds` and `cost` are for all its epochs."""

    machine: str
    gpus: int
    seconds: float
    cost: float
    asked: Scenario = field(repr=False)

    @cached_property
    def prediction(self) -> Prediction:
        return predict_scenario(self.asked)

    @property
    def spread(self) -> tuple[float, float]:
        """The factors on time and cost that give their 90% intervals."""
        p = self.prediction
        return p.step_seconds_low / p.step_seconds, p.step_seconds_high / p.step_seconds

    def to_dict(self) -> dict[str, Any]:
        low, high = self.spread
        return {
            "machine": self.machine,
            **{
                "seconds": self.seconds,
                "seconds_low": self.seconds * low,
                "seconds_high": self.seconds * high,
            },
            **{"cost": self.cost, "cost_low": self.cost * low, "cost_high": self.cost * high},
            "prediction": self.prediction.to_dict(),
        }


@dataclass(frozen=True, kw_only=True)
class Plan:
    recommended: Option | None
    """None if nothing meets the limits."""
    safe: Option | None
    """The best option of the frontier whose whole interval meets them."""
    too_close: tuple[Option, ...]
    """Other machines, GPU counts or simpler strategies that the intervals cannot tell from the recommended one."""
    frontier: tuple[Option, ...]
    """Those that nothing beats in both time and cost, the fastest first, whatever the deadline and budget."""
    options: tuple[Option, ...] = field(repr=False)
    left_out: dict[str, int]
    """How many candidates could not run, by cause."""
    limits: Limits
    currency: str
    note: str
    varied: tuple[str, ...] = field(repr=False)
    """The fields that were given several values."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `--json` prints."""
        return {
            "goal": self.limits.goal,
            **vars(self.limits),
            "currency": self.currency,
            "note": self.note,
            "recommended": self.recommended and self.recommended.to_dict(),
            "safe": self.safe and self.safe.to_dict(),
            "too_close": [each.to_dict() for each in self.too_close],
            "frontier": [each.to_dict() for each in self.frontier],
            "candidates": len(self.options) + sum(self.left_out.values()),
            "left_out": self.left_out,
        }


def search(prices: Prices, axes: Axes, limits: Limits, progress: Progress | None = None) -> Plan:
    """Simulates every candidate; intervals are worked out only for those that are shown."""
    space = candidates(prices.offers, axes, limits.max_global_batch)
    options: list[Option] = []
    left_out, errors = Counter[str](), []
    for done, candidate in enumerate(space, 1):
        try:
            options += _options(candidate, limits, left_out)
        except InputError as error:  # such as a global batch that is too small for so many GPUs
            errors.append(error)
            left_out["invalid"] += 1
        if progress:
            progress(done, len(space))
    if len(errors) == len(space):
        raise errors[0]

    def rank(option: Option) -> tuple[float, float]:
        return (option.seconds, option.cost) if limits.goal == "fastest" else (option.cost, option.seconds)

    allowed = sorted((each for each in options if limits.allow(each.seconds, each.cost)), key=rank)
    frontier = _frontier(options)
    sure = (
        each
        for each in sorted(frontier, key=rank)
        if limits.allow(each.seconds * each.spread[1], each.cost * each.spread[1])
    )
    return Plan(
        recommended=allowed[0] if allowed else None,
        safe=next(sure, None),
        too_close=tuple(_too_close(allowed, limits)),
        frontier=frontier,
        options=tuple(options),
        left_out=dict(left_out),
        limits=limits,
        currency=prices.currency,
        note=prices.note,
        varied=tuple(name for name, values in axes.items() if len(values) > 1),
    )


def _options(candidate: Candidate, limits: Limits, left_out: Counter[str]) -> Iterator[Option]:
    """The largest few batches that fit."""
    found, cramped = 0, False
    if not candidate.batches:
        left_out["batch"] += 1
    for batch in candidate.batches:
        scenario = replace(candidate.scenario, batch_per_gpu=batch) if batch else candidate.scenario
        answer = Estimate(resolve(scenario))
        if not answer.fits:
            left_out["memory"] += 1
            cramped = True
        elif limits.max_global_batch and answer.setup.job.step_samples > limits.max_global_batch:
            left_out["batch"] += 1
        else:
            machine, seconds = answer.setup.job.machine, _total_seconds(scenario, answer)
            cost = candidate.offer.cost(machine.gpus, machine.node_count, seconds)
            yield Option(candidate.offer.name, machine.gpus, seconds, cost, scenario)
            if (found := found + 1) == BATCHES_TRIED:
                break
    for strategy in candidate.fallbacks if cramped else ():
        sharded = replace(candidate, scenario=replace(candidate.scenario, strategy=strategy), fallbacks=())
        yield from _options(sharded, limits, left_out)


def _total_seconds(scenario: Scenario, answer: Estimate) -> float:
    if scenario.method or scenario.schedule or not answer.epoch:  # a what-if can change from epoch to epoch
        return predict_scenario(scenario).total_seconds or 0.0
    return answer.epoch.seconds + ((scenario.epochs or 1) - 1) * answer.epoch.later_seconds


def _frontier(options: Sequence[Option]) -> tuple[Option, ...]:
    frontier: list[Option] = []
    for option in sorted(options, key=lambda each: (each.seconds, each.cost)):
        if not frontier or option.cost < frontier[-1].cost:
            frontier.append(option)
    return tuple(frontier)


def _too_close(ranked: Sequence[Option], limits: Limits) -> Iterator[Option]:
    """Runners-up that might really be the better: the interval of the ratio takes in 1."""
    best_of: dict[tuple[str, int, bool], Option] = {}
    for option in ranked:
        # Beside a sharded recommendation, it matters whether plain DDP would do as well.
        same = (option.machine, option.gpus) == (ranked[0].machine, ranked[0].gpus)
        best_of.setdefault(
            (option.machine, option.gpus, same and not STRATEGIES[option.asked.strategy or "dp"].shards),
            option,
        )
    for other in list(best_of.values())[1 : 1 + _RUNNERS_UP_CHECKED]:
        best = ranked[0]
        ratio, low, _ = time_ratio(other.prediction, best.prediction)
        mine, theirs = (best.seconds, other.seconds) if limits.goal == "fastest" else (best.cost, other.cost)
        if theirs * low / ratio < mine:
            yield other
