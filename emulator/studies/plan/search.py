"""Searches machines and settings for the cheapest or fastest way to finish a job."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from emulator.common.errors import InputError
from emulator.common.progress import Progress, counted
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario
from emulator.strategies.registry import STRATEGIES
from emulator.studies.layouts.preference import FOR_SIMPLICITY
from emulator.studies.layouts.search import QUICK, Search
from emulator.studies.layouts.space import Space
from emulator.studies.plan.machines import verdicts
from emulator.studies.plan.prices import Offer, Prices, same_currency
from emulator.studies.plan.result import Limits, Option, Plan
from emulator.studies.plan.space import Axes, Candidate, candidates
from emulator.studies.variations import time_ratio

_NEAR = 1.2
"""A set-up that another beats by this factor in both time and cost is not worth simulating."""
_BATCHES_TRIED, _RUNNERS_UP_CHECKED = 3, 8


def search(prices: Prices, axes: Axes, limits: Limits, progress: Progress | None = None) -> Plan:
    """Intervals are worked out only for the options that are shown."""
    if not same_currency(limits.currency, prices.currency):
        cause = f"is in {limits.currency}, and the prices are in {prices.currency}."
        raise InputError(f"{cause} Convert it.", "--budget")
    setups, options, errors = candidates(prices.offers, axes, limits.max_global_batch), list[Option](), []
    if setups[0].searched:  # a machine's largest size sets a pace that rules out most others unsimulated
        setups.sort(key=lambda candidate: -(candidate.scenario.gpus or 1))
    left_out = {offer.name: Counter[str]() for offer in prices.offers}
    for candidate in counted(setups, progress):
        causes = left_out[candidate.offer.name]
        try:
            if candidate.searched:
                options += _searched(candidate.offer, candidate.scenario, options, limits, causes)
            else:
                options += _by_batch(candidate, limits, causes)
        except InputError as error:  # such as a global batch that is too small for so many GPUs
            errors.append(error)
            causes["invalid"] += 1
    if len(errors) == len(setups):
        raise errors[0]
    causes = sum(left_out.values(), Counter[str]())
    for offer, scenario in _cramped(setups, options, axes) if causes["memory"] else ():
        with suppress(InputError):
            options += _searched(offer, scenario, options, limits, Counter())
    allowed = sorted((own for own in options if limits.allow(own.seconds, own.cost)), key=limits.rank)
    frontier = _frontier(options)
    ranked = sorted(frontier, key=limits.rank)
    sure = (own for own in ranked if limits.allow(*own.at_worst))
    return Plan(
        recommended=allowed[0] if allowed else None,
        safe=next(sure, None),
        too_close=tuple(_too_close(allowed, limits)),
        frontier=frontier,
        options=tuple(options),
        left_out=dict(causes),
        limits=limits,
        currency=prices.currency or limits.currency,
        note=prices.note,
        varied=tuple(name for name, values in axes.items() if len(values) > 1),
        machines=verdicts(prices.offers, options, allowed, limits, left_out),
    )


def _by_batch(candidate: Candidate, limits: Limits, left_out: Counter[str]) -> Iterator[Option]:
    """Gives the largest few batches that fit with room to spare, and sharding only where it is clearly faster."""
    offer, cramped, paces = candidate.offer, False, list[float]()
    left_out["batch"] += not candidate.batches
    for batch in candidate.batches:
        scenario = candidate.scenario.updated(batch_per_gpu=batch) if batch else candidate.scenario
        answer = Estimate(setup := resolve(scenario))
        if not answer.fits or (answer.close_call and batch != candidate.batches[-1]):
            left_out["memory"] += 1
            cramped = True
        elif setup.job.step_samples > (limits.max_global_batch or math.inf):
            left_out["batch"] += 1
        else:
            rate = offer.cost(setup.job.machine.gpus, setup.job.machine.node_count, 1.0)
            yield (option := Option.of(offer.name, rate, scenario, answer))
            paces.append(option.seconds)
            if len(paces) == _BATCHES_TRIED:
                break
    pace = min(paces, default=math.inf)
    for strategy in candidate.fallbacks if cramped else ():
        sharded = candidate._replace(scenario=candidate.scenario.updated(strategy=strategy), fallbacks=())
        yield from (
            own for own in _by_batch(sharded, limits, left_out) if own.seconds * FOR_SIMPLICITY < pace
        )


def _searched(
    offer: Offer, asked: Scenario, others: Sequence[Option], limits: Limits, left_out: Counter[str]
) -> list[Option]:
    """Gives the best layout on this machine, unless the floors show that the machine's other sizes are far better."""
    space = Space(asked)
    if space.global_batch > (limits.max_global_batch or math.inf):
        left_out["batch"] += 1
        return []
    rate = offer.cost(space.gpus, space.machine.node_count, 1.0)
    steps = (space.full.samples or 0) * (space.full.epochs or 1) / space.global_batch
    rivals = (own for own in others if own.machine == offer.name and rate)  # each machine gets its own best
    beaten = min((max(rival.seconds, rival.cost / rate) for rival in rivals), default=math.inf)
    if fastest := (search := Search(space, QUICK)).fastest(_NEAR * beaten / steps):
        found = search.choice(fastest)
        return [Option.of(offer.name, rate, found.asked, found.estimate, searched=True)]
    if beaten == math.inf:
        search.check_possible()
    left_out["memory" if beaten == math.inf else "beaten"] += 1
    return []


def _cramped(
    setups: Sequence[Candidate], options: Sequence[Option], axes: Axes
) -> Iterator[tuple[Offer, Scenario]]:
    """Gives, for each machine and GPU count on which nothing fitted, its smallest batch with every remedy open."""
    served, named = {(option.machine, option.gpus) for option in options}, "strategy" in axes
    for offer, asked, batches, _, searched in setups:
        unserved = batches and not searched and (offer.name, asked.gpus) not in served
        if unserved and (named or asked.strategy == "ddp"):
            batch = batches[-1] or asked.batch_per_gpu
            yield offer, asked.updated(strategy=asked.strategy if named else None, batch_per_gpu=batch)


def _frontier(options: Sequence[Option]) -> tuple[Option, ...]:
    frontier: list[Option] = []
    for option in sorted(options, key=lambda own: (own.seconds, own.cost)):
        if not frontier or option.cost < frontier[-1].cost:
            frontier.append(option)
    return tuple(frontier)


def _too_close(ranked: Sequence[Option], limits: Limits) -> Iterator[Option]:
    """Gives the runners-up that might really be the better, since the interval of the ratio takes in 1."""
    best_of: dict[tuple[str, int, bool], Option] = {}
    for option in ranked:
        # Beside a sharded recommendation, it matters whether plain DDP would do as well.
        same = (option.machine, option.gpus) == (ranked[0].machine, ranked[0].gpus)
        plain = same and not STRATEGIES[option.asked.strategy or "dp"].shards
        best_of.setdefault((option.machine, option.gpus, plain), option)
    for other in list(best_of.values())[1 : 1 + _RUNNERS_UP_CHECKED]:
        ratio, low, _ = time_ratio(other.prediction, ranked[0].prediction)
        if limits.rank(other)[0] * low / ratio < limits.rank(ranked[0])[0]:
            yield other
