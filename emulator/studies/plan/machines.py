"""How each machine of a price file fared, and when buying one beats renting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from emulator.studies.plan.prices import Offer
from emulator.studies.plan.result import BreakEven, Limits, Option, Verdict


def verdict(
    offer: Offer, options: Sequence[Option], winner: Option | None, limits: Limits, left_out: Counter[str]
) -> Verdict:
    """`options` are those of all machines, and `left_out` counts this machine's candidates that could not run."""
    own = [option for option in options if option.machine == offer.name]
    if not own:
        causes = (cause for cause in ("memory", "batch", "invalid") if left_out[cause])
        return Verdict(offer, next(causes, "not asked for"))
    timely = [option for option in own if limits.allow(option.seconds, 0.0)]
    if allowed := [option for option in timely if limits.allow(option.seconds, option.cost)]:
        best = min(allowed, key=limits.rank)
        cause = "recommended" if best is winner else "slower" if limits.goal == "fastest" else "dearer"
    elif timely:
        best, cause = min(timely, key=lambda option: option.cost), "over budget"
    else:
        best, cause = min(own, key=lambda option: option.seconds), "too slow"
    return Verdict(offer, cause, best)


def break_even(offer: Offer, options: Sequence[Option], rented: set[str], limits: Limits) -> BreakEven | None:
    """Sets a bought machine against the cheapest way to rent the same work, within the deadline if each can."""

    def timely(machines: set[str]) -> list[Option]:
        own = [option for option in options if option.machine in machines]
        return [option for option in own if limits.allow(option.seconds, 0.0)] or own

    own, rival = timely({offer.name}), min(timely(rented), key=lambda option: option.cost, default=None)
    if not (offer.purchase and own and rival):
        return None
    # The rent that one bought node saves in an hour of work, less what it costs to run.
    saving = offer.purchase.per_hour + max(
        (rival.cost - option.cost) / (option.seconds / 3600) / -(-option.gpus // offer.gpus) for option in own
    )
    return BreakEven(offer.purchase.price / saving if saving > 0 else None, rival.machine)
