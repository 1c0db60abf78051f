"""A plan in words: the recommendation, the frontier, each machine on offer, and how far to trust the choice."""

from collections.abc import Iterable, Iterator
from typing import Any

from emulator.common.text import plural, printable
from emulator.common.units import YEAR, format_seconds
from emulator.report.basis import basis_sentences
from emulator.report.causes import failure_sentences
from emulator.report.points import point_name, values_of
from emulator.report.text import layouts
from emulator.report.text.launch import format_launch, format_reading
from emulator.report.text.sweep import flat_record
from emulator.report.text.table import Table, format_table, paragraphs
from emulator.report.titles import named_parts
from emulator.report.wording import epochs_of, flags_text, joined, money, range_text
from emulator.strategies.registry import STRATEGIES
from emulator.studies.plan.result import Option, Plan, Verdict

_MOST_RUNNERS_UP = 3
_LEFT_OUT = {
    "memory": "did not fit in memory",
    "batch": "exceeded the global batch",
    "invalid": "could not run",
    "beaten": "were ruled out by faster and cheaper ones",
}
_VERDICTS = {
    "memory": "the job does not fit in its memory",
    "batch": "it needs a larger global batch",
    "invalid": "the job cannot be spread over its GPUs",
    "not asked for": "your flags leave it out",
    "too slow": "misses the deadline",
}
_OWN_COLUMNS = ("gpu", "gpus", "link", "nodes", "network", "strategy", "batch_per_gpu", "global_batch")


def plan_title(plan: Plan) -> str:
    if plan.layouts:
        return layouts.title(plan, plan.layouts)
    if not plan.frontier:
        return "No plan"
    answer = plan.frontier[0].prediction
    (model, *_, data), epochs = named_parts(answer).values(), epochs_of(answer)
    counted = epochs > 1 or not answer.scenario["tokens"]
    return joined(" · ", model, data, counted and plural(epochs, "epoch"))


def _strategy(option: Option) -> str:
    """Names the layout if it was searched, or else the strategy, of which one GPU has none."""
    if option.searched:
        return layouts.option_name(option)
    return STRATEGIES[option.prediction.scenario["strategy"]].label * (option.gpus > 1)


def _figures(plan: Plan, option: Option) -> str:
    return f"{format_seconds(option.seconds)} for {money(option.cost, plan.currency)}"


def _choice(plan: Plan, option: Option) -> str:
    how = f" ({_strategy(option)})" if option.searched else f" with {_strategy(option)}" * (option.gpus > 1)
    return f"{plural(option.gpus, 'GPU')} of {printable(option.machine)}{how}, {_figures(plan, option)}"


def headline(plan: Plan) -> str:
    if plan.layouts:
        return layouts.headline(plan, plan.layouts)
    deadline, budget, batch = plan.limits.deadline_seconds, plan.limits.budget, plan.limits.max_global_batch
    limits = f" within {format_seconds(deadline)}" if deadline else ""
    limits += f" for at most {money(budget, plan.currency)}" if budget is not None else ""
    limits += f" with a global batch of at most {batch:,}" if batch else ""
    if plan.recommended:
        return f"{plan.limits.goal.capitalize()}{limits}: {_choice(plan, plan.recommended)}."
    if plan.frontier:
        fastest, cheapest = _figures(plan, plan.frontier[0]), _figures(plan, plan.frontier[-1])
        return f"Nothing finishes{limits}. The fastest takes {fastest}, and the cheapest {cheapest}."
    fix = "Allow a larger global batch."
    if "memory" in plan.left_out:
        fix = "Add larger machines, or see `predict` for what would fit by changing the result."
    return f"Nothing in the price file can run this{limits}. {fix}"


def risks(plan: Plan, best: Option) -> Iterator[str]:
    """Says without jargon what a buyer should know: that a limit may be missed, or that another machine may win."""
    seconds, cost = best.at_worst
    if not plan.limits.allow(seconds, 0.0):
        yield "It could miss the deadline."
    if not plan.limits.allow(0.0, cost):
        yield "It could pass the budget."
    if rivals := dict.fromkeys(other.machine for other in plan.too_close if other.machine != best.machine):
        yield f"It is too close to call against {', '.join(rivals)}. Time a short run on each before you sign."


def cautions(plan: Plan) -> Iterator[str]:
    if best := plan.recommended:
        yield from layouts.cautions(plan, best) if plan.layouts else _price_cautions(plan, best)
        yield from layouts.set_up_cautions(best.estimate) if best.searched else ()


def _price_cautions(plan: Plan, best: Option) -> Iterator[str]:
    seconds, cost = best.at_worst
    if not plan.limits.allow(seconds, cost):
        worst = f"{format_seconds(seconds)} and {money(cost, plan.currency)}"
        safe = plan.safe and f"The safe choice is {_choice(plan, plan.safe)}"
        yield f"It could miss: its range reaches {worst}. {safe or 'No option is sure to make it'}."
    for index, other in enumerate(plan.too_close[:_MOST_RUNNERS_UP]):
        opening = "Also too close:" if index else "Too close to call: the intervals cannot separate it from"
        yield f"{opening} {_choice(plan, other)}."


def frontier_table(plan: Plan) -> tuple[str, Table]:
    """Gives the table's heading too."""
    if plan.layouts:
        return "The fastest layouts that were simulated, leaving out minor variants:", layouts.table(plan)
    cost, others = f"cost {plan.currency}".strip(), [name for name in plan.varied if name not in _OWN_COLUMNS]
    rows = [["", "machine", "GPUs", "time", cost, "time's range", "settings", "global batch", ""]]
    for number, option in enumerate(plan.frontier, 1):
        if option is plan.recommended:
            remark = "recommended"
        elif not plan.limits.allow(option.seconds, 0.0):
            remark = "too slow"
        else:
            remark = "" if plan.limits.allow(0.0, option.cost) else "over budget"
        answer = option.prediction
        figures = format_seconds(option.seconds), money(option.cost), range_text(answer, option.seconds)
        settings = joined(", ", _strategy(option), point_name(answer, others)) or "-"
        batch = f"{answer.scenario['global_batch']:,}"
        rows.append([str(number), option.machine, f"{option.gpus:,}", *figures, settings, batch, remark])
    return "The frontier, where nothing else is both faster and cheaper:", (rows, "rlrrrllrl")


def _reason(plan: Plan, verdict: Verdict) -> str:
    best, winner = verdict.best, plan.recommended
    if not (best and winner and verdict.cause in ("dearer", "slower")):
        return _VERDICTS.get(verdict.cause, verdict.cause)
    if verdict.cause == "slower":
        return f"takes {format_seconds(best.seconds - winner.seconds)} longer"
    gap = best.cost - winner.cost
    return f"costs {money(gap, plan.currency)} more" if gap else "costs the same, and is no faster"


def machines_table(plan: Plan) -> Table:
    rows = [["machine", "GPUs", "time", "cost", "verdict"]]
    for verdict in plan.machines:
        figures = ["-"] * 3
        if best := verdict.best:
            figures = [f"{best.gpus:,}", format_seconds(best.seconds), money(best.cost, plan.currency)]
        rows.append([verdict.offer.name, *figures, _reason(plan, verdict)])
    return rows, "lrrrl"


def purchases(plan: Plan) -> Iterator[str]:
    for offer, _, _, even in plan.machines:
        if not (bought := offer.purchase):
            continue
        name, life = printable(offer.name), f"{bought.years:g} year{'s' * (bought.years != 1)}"
        running = money(offer.cost(offer.gpus, 1, 3600) - bought.per_hour, plan.currency)
        yield (
            f"{name} is bought for {money(bought.price, plan.currency)} a node. Over {life}, "
            f"busy {bought.utilization:.0%} of the time, that is {money(bought.per_hour, plan.currency)} "
            "for each hour of work" + f", plus {running} to run it" * bool(offer.price) + "."
        )
        if even and even.hours is None:
            yield f"Buying it never beats renting {printable(even.rented)}: running it already costs more."
        elif even and even.hours is not None:
            share = even.hours * 3600 / (bought.years * YEAR)
            when = f"which is {share:.0%} of its {life}" if share <= 1 else f"more than its {life} hold"
            hours = f"{even.hours:,.0f} hours of such work"
            yield f"Buying it beats renting {printable(even.rented)} after {hours}, {when}."


def assumptions(plan: Plan) -> Iterator[str]:
    if plan.layouts:
        yield from layouts.assumptions(plan, plan.layouts)
        return
    counts = ", ".join(f"{count:,} {_LEFT_OUT[cause]}" for cause, count in plan.left_out.items())
    tried = plural(plan.candidates, "candidate")
    yield f"Tried {joined('; ', tried, counts)}."
    if shown := [option.prediction for option in plan.frontier]:
        yield "Only training time is priced, and every global batch is taken to need the same epochs."
        if not plan.limits.max_global_batch and not plan.frontier[0].asked.global_batch:
            yield "A very large one rarely does: cap it with --max-global-batch."
        elif not plan.limits.max_global_batch and len(values_of(shown, "global_batch")) > 1:
            yield "To compare like with like, give yours with --global-batch."
        if any(answer.fits_memory is None for answer in shown):
            yield "Memory is not checked: the trace does not say what backward keeps."
        yield from basis_sentences(shown)
    if plan.note:
        yield f"The price file says: {printable(plan.note)}"


def predict_command(option: Option) -> str:
    return f"gpu-emulator predict {flags_text(option.asked.given())}"


def plan_records(plan: Plan) -> list[dict[str, Any]]:
    """Gives the frontier as flat records."""
    dropped = ["prediction", *["cost", "cost_low", "cost_high"] * (not plan.is_priced)]
    return [
        {key: value for key, value in option.to_dict().items() if key not in dropped}
        | {"currency": plan.currency if plan.is_priced else None, "recommended": option is plan.recommended}
        | {key: value for key, value in flat_record(option.prediction).items() if key != "cost"}
        for option in plan.frontier
    ]


def format_plan(plan: Plan) -> str:
    blocks: list[str | Iterable[str]] = [plan_title(plan), [headline(plan), *cautions(plan)]]
    if plan.frontier:
        heading, table = frontier_table(plan)
        blocks += [[heading, format_table(*table)], layouts.reasons(plan)]
    if not plan.layouts:
        blocks += [["Each machine at its best:", format_table(*machines_table(plan))], purchases(plan)]
    if best := plan.recommended:
        details = f"For the details:\n  {predict_command(best)}"
        blocks += [failure_sentences(best.prediction), format_launch(plan.answer), details]
    return paragraphs(*blocks, format_reading(plan.launch), assumptions(plan))
