"""Every machine of a price file in words: how it fared, and when buying it pays."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.common.text import printable
from emulator.common.units import YEAR, format_seconds
from emulator.report.money import money
from emulator.studies.plan.result import Plan, Verdict

HEADING = "Each machine at its best:"
ALIGN = "lrrrl"
_CAUSES = {
    "memory": "the job does not fit in its memory",
    "batch": "it needs a larger global batch",
    "invalid": "the job cannot be spread over its GPUs",
    "not asked for": "your flags leave it out",
    "too slow": "misses the deadline",
}


def reason(plan: Plan, verdict: Verdict) -> str:
    best, winner = verdict.best, plan.recommended
    if not (best and winner and verdict.cause in ("dearer", "slower")):
        return _CAUSES.get(verdict.cause, verdict.cause)
    if verdict.cause == "slower":
        return f"takes {format_seconds(best.seconds - winner.seconds)} longer"
    gap = best.cost - winner.cost
    return f"costs {money(gap, plan.currency)} more" if gap else "costs the same, and is no faster"


def rows(plan: Plan) -> list[list[str]]:
    table = [["machine", "GPUs", "time", "cost", "verdict"]]
    for verdict in plan.machines:
        best = verdict.best
        figures = (
            [f"{best.gpus:,}", format_seconds(best.seconds), money(best.cost, plan.currency)]
            if best
            else ["-"] * 3
        )
        table.append([verdict.offer.name, *figures, reason(plan, verdict)])
    return table


def purchases(plan: Plan) -> Iterator[str]:
    for offer, _, _, even in plan.machines:
        if not (bought := offer.purchase):
            continue
        name, life = printable(offer.name), f"{bought.years:g} year{'s' * (bought.years != 1)}"
        running = money(offer.cost(offer.gpus, 1, 3600) - bought.per_hour, plan.currency)
        yield (
            f"{name} is bought: {money(bought.price, plan.currency)} a node over {life}, "
            f"busy {bought.utilization:.0%} of the time, is {money(bought.per_hour, plan.currency)} "
            "for each hour of work" + f", plus {running} to run it" * bool(offer.price) + "."
        )
        if even and even.hours is None:
            yield f"Buying it never beats renting {printable(even.rented)}: running it already costs more."
        elif even and even.hours is not None:
            share = even.hours * 3600 / (bought.years * YEAR)
            yield (
                f"Buying it beats renting {printable(even.rented)} after {even.hours:,.0f} hours of such work, "
                + (f"which is {share:.0%} of its {life}." if share <= 1 else f"more than its {life} hold.")
            )
