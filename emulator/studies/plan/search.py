"""Searches machines and settings for the cheapest or fastest way to finish a job."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from emulator.common.errors import InputError
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.scenario.sources import Progress
from emulator.strategies.registry import STRATEGIES
from emulator.studies.layouts.preference import FOR_SIMPLICITY
from emulator.studies.layouts.search import QUICK, Search
from emulator.studies.layouts.space import Space
from emulator.studies.plan.machines import break_even, verdict
from emulator.studies.plan.prices import Prices, same_currency
from emulator.studies.plan.result import Limits, Option, Plan, real_seconds
from emulator.studies.plan.space import BATCHES_TRIED, Axes, Candidate, candidates
from emulator.studies.variations import time_ratio

_NEAR = 1.2
"""A set-up that another beats by this factor in both time and cost is not worth simulating."""
_RUNNERS_UP_CHECKED = 8


def search(prices: Prices, axes: Axes, limits: Limits, progress: Progress | None = None) -> Plan:
    """Intervals are worked out only for the options that are shown."""
    if not same_currency(limits.currency, prices.currency):
        raise InputError(
            f"is in {limits.currency}, and the prices are in {prices.currency}. Convert it.", "--budget"
        )
    space = candidates(prices.offers, axes, limits.max_global_batch)
    if space[0].searched:  # a machine's largest size sets a pace that rules out most others unsimulated
        space.sort(key=lambda each: -(each.scenario.gpus or 1))
    options: list[Option] = []
    by_machine, errors = {offer.name: Counter[str]() for offer in prices.offers}, []
    for done, candidate in enumerate(space, 1):
        left_out = by_machine[candidate.offer.name]
        try:
            if candidate.searched:
                options += list(_searched(candidate, options, limits, left_out))
            else:
                options += _options(candidate, limits, left_out)
        except InputError as error:  # such as a global batch that is too small for so many GPUs
            errors.append(error)
            left_out["invalid"] += 1
        if progress:
            progress(done, len(space))
    if len(errors) == len(space):
        raise errors[0]
    left_out = sum(by_machine.values(), Counter[str]())
    for candidate in _cramped(space, options, axes) if left_out["memory"] else ():
        with suppress(InputError):
            options += list(_searched(candidate, options, limits, Counter()))

    allowed = sorted(
        (option for option in options if limits.allow(option.seconds, option.cost)), key=limits.rank
    )
    frontier = _frontier(options)
    sure = (
        option
        for option in sorted(frontier, key=limits.rank)
        if limits.allow(option.seconds * option.spread[1], option.cost * option.spread[1])
    )
    winner, rented = (
        allowed[0] if allowed else None,
        {offer.name for offer in prices.offers if not offer.purchase},
    )
    verdicts = [
        verdict(offer, options, winner, limits, by_machine[offer.name])._replace(
            break_even=break_even(offer, options, rented, limits)
        )
        for offer in prices.offers
    ]
    verdicts.sort(
        key=lambda judged: (
            judged.best not in allowed,
            limits.rank(judged.best) if judged.best else (math.inf,),
        )
    )
    return Plan(
        recommended=winner,
        safe=next(sure, None),
        too_close=tuple(_too_close(allowed, limits)),
        frontier=frontier,
        options=tuple(options),
        left_out=dict(left_out),
        limits=limits,
        currency=prices.currency or limits.currency,
        note=prices.note,
        varied=tuple(name for name, values in axes.items() if len(values) > 1),
        machines=tuple(verdicts),
    )


def _options(candidate: Candidate, limits: Limits, left_out: Counter[str]) -> Iterator[Option]:
    """The largest few batches that fit with room to spare. Sharding is offered only where it is clearly faster."""
    found, cramped, pace = 0, False, math.inf
    if not candidate.batches:
        left_out["batch"] += 1
    for batch in candidate.batches:
        scenario = replace(candidate.scenario, batch_per_gpu=batch) if batch else candidate.scenario
        answer = Estimate(resolve(scenario))
        if not answer.fits or (answer.close_call and batch != candidate.batches[-1]):
            left_out["memory"] += 1
            cramped = True
        elif limits.max_global_batch and answer.setup.job.step_samples > limits.max_global_batch:
            left_out["batch"] += 1
        else:
            machine, seconds = answer.setup.job.machine, real_seconds(scenario, answer)
            cost = candidate.offer.cost(machine.gpus, machine.node_count, seconds)
            yield Option(candidate.offer.name, machine.gpus, seconds, cost, scenario)
            pace = min(pace, seconds)
            if (found := found + 1) == BATCHES_TRIED:
                break
    for strategy in candidate.fallbacks if cramped else ():
        sharded = replace(candidate, scenario=replace(candidate.scenario, strategy=strategy), fallbacks=())
        yield from (own for own in _options(sharded, limits, left_out) if own.seconds * FOR_SIMPLICITY < pace)


def _searched(
    candidate: Candidate, others: Sequence[Option], limits: Limits, left_out: Counter[str]
) -> Iterator[Option]:
    """The best layout on this machine, unless its bounds show that the machine's other sizes leave it far behind."""
    offer, space = candidate.offer, Space(candidate.scenario)
    if space.global_batch > (limits.max_global_batch or math.inf):
        left_out["batch"] += 1
        return
    machine, full = space.setup.job.machine, space.full
    rate, steps = (
        offer.cost(machine.gpus, machine.node_count, 1.0),
        (full.samples or 0) * (full.epochs or 1) / space.global_batch,
    )
    others = [option for option in others if option.machine == offer.name]  # each machine gets its own best
    beaten = min((max(each.seconds, each.cost / rate) for each in others if rate), default=math.inf)
    search = Search(space, QUICK)
    if fastest := search.fastest(_NEAR * beaten / steps):
        found = search.choice(fastest)
        scenario = replace(space.asked, **space.changes(found.layout))
        seconds = real_seconds(scenario, found.estimate)
        yield Option(offer.name, machine.gpus, seconds, rate * seconds, scenario, found.estimate)
    elif beaten < math.inf:
        left_out["beaten"] += 1
    else:
        search.check_possible()
        left_out["memory"] += 1


def _cramped(space: Sequence[Candidate], options: Sequence[Option], axes: Axes) -> list[Candidate]:
    """For each machine and GPU count on which nothing fitted: its smallest batch, with every remedy left open."""
    served = {(option.machine, option.gpus) for option in options}
    return [
        replace(
            each,
            scenario=replace(
                each.scenario,
                strategy=each.scenario.strategy if "strategy" in axes else None,
                batch_per_gpu=each.batches[-1] or each.scenario.batch_per_gpu,
            ),
            searched=True,
        )
        for each in space
        if each.batches
        and not each.searched
        and (each.offer.name, each.scenario.gpus) not in served
        and ("strategy" in axes or each.scenario.strategy == "ddp")
    ]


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
