"""How each machine of a price file fared, and when buying one beats renting."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from emulator.studies.plan.prices import Offer
from emulator.studies.plan.result import BreakEven, Limits, Option, Verdict


def verdicts(
    offers: Sequence[Offer],
    options: list[Option],
    allowed: list[Option],
    limits: Limits,
    left_out: dict[str, Counter[str]],
) -> tuple[Verdict, ...]:
    """Gives the best machine first. `allowed` are the options within the limits, the recommended one first."""
    own = {offer.name: [option for option in options if option.machine == offer.name] for offer in offers}
    bought = {offer.name for offer in offers if offer.purchase}
    rented, found = _timely([option for option in options if option.machine not in bought], limits), []
    for offer in offers:
        if not own[offer.name]:
            causes = (cause for cause in ("memory", "batch", "invalid") if left_out[offer.name][cause])
            found.append(Verdict(offer, next(causes, "not asked for")))
            continue
        cause, best = _nearest(own[offer.name], limits)
        even = _break_even(offer, _timely(own[offer.name], limits), rented)
        found.append(Verdict(offer, "recommended" if best in allowed[:1] else cause, best, even))
    last = (math.inf, math.inf)
    return tuple(
        sorted(found, key=lambda own: (own.best not in allowed, limits.rank(own.best) if own.best else last))
    )


def _nearest(own: list[Option], limits: Limits) -> tuple[str, Option]:
    """Gives what would stand against a machine, and its option that comes nearest to the goal."""
    timely = [option for option in own if limits.allow(option.seconds, 0.0)]
    if allowed := [option for option in timely if limits.allow(option.seconds, option.cost)]:
        return "slower" if limits.goal == "fastest" else "dearer", min(allowed, key=limits.rank)
    if timely:
        return "over budget", min(timely, key=attrgetter("cost"))
    return "too slow", min(own, key=attrgetter("seconds"))


def _timely(options: list[Option], limits: Limits) -> list[Option]:
    return [option for option in options if limits.allow(option.seconds, 0.0)] or options


def _break_even(offer: Offer, own: list[Option], rented: list[Option]) -> BreakEven | None:
    """Sets a bought machine against the cheapest way to rent the same work."""
    if not (offer.purchase and rented):
        return None
    rival = min(rented, key=attrgetter("cost"))
    # The rent that one bought node saves in an hour of work, less what it costs to run.
    saving = offer.purchase.per_hour + max(
        (rival.cost - option.cost) / (option.seconds / 3600) / -(-option.gpus // offer.gpus) for option in own
    )
    return BreakEven(offer.purchase.price / saving if saving > 0 else None, rival.machine)
