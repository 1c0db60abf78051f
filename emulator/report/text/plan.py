"""A plan in words: the recommendation, the frontier, and how far to trust the choice."""

from __future__ import annotations

from typing import Any

from emulator.common.text import plural, printable
from emulator.common.units import format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import wording
from emulator.report.money import failure_sentences, money
from emulator.report.text import layouts as layouts_text
from emulator.report.text import machines as machines_text
from emulator.report.text.launch import format_launch, format_reading
from emulator.report.text.sweep import flat_record
from emulator.report.text.table import format_table
from emulator.strategies.registry import STRATEGIES
from emulator.studies.plan.result import Option, Plan

FRONTIER_HEADING = "The frontier, where nothing else is both faster and cheaper:"
FRONTIER_ALIGN = "rlrrrllrl"
_MOST_RUNNERS_UP = 3
_LEFT_OUT = {
    "memory": "did not fit in memory",
    "batch": "exceeded the global batch",
    "invalid": "could not run",
    "beaten": "were ruled out by faster and cheaper ones",
}
_OWN_COLUMNS = ("gpu", "gpus", "link", "nodes", "network", "strategy", "batch_per_gpu", "global_batch")


def plan_title(plan: Plan) -> str:
    if plan.layouts:
        return layouts_text.title(plan, plan.layouts)
    if not plan.frontier:
        return "No plan"
    p = plan.frontier[0].prediction
    first, *_, data = wording.title_parts(p)
    epochs = p.scenario["epochs"] or 1
    return f"{first} · {data}" + f" · {plural(epochs, 'epoch')}" * (epochs > 1 or not p.scenario["tokens"])


def option_name(option: Option) -> str:
    strategy = f" with {STRATEGIES[option.prediction.scenario['strategy']].label}" * (option.gpus > 1)
    strategy = f" ({layouts_text.option_name(option)})" if option.estimate else strategy
    return f"{plural(option.gpus, 'GPU')} of {printable(option.machine)}{strategy}"


def _settings(plan: Plan, option: Option) -> str:
    """The strategy, and whatever else the user asked to vary."""
    p = option.prediction
    others = [name for name in plan.varied if name not in _OWN_COLUMNS]
    strategy = STRATEGIES[p.scenario["strategy"]].label if option.gpus > 1 else ""
    strategy = layouts_text.option_name(option) if option.estimate else strategy
    return ", ".join(filter(None, (strategy, wording.point_name(p, others))))


def _shown(plan: Plan) -> list[Prediction]:
    return [option.prediction for option in plan.frontier]


def _figures(plan: Plan, option: Option) -> str:
    return f"{format_seconds(option.seconds)} for {money(option.cost, plan.currency)}"


def _limits_text(plan: Plan) -> str:
    limits = plan.limits
    clauses = [
        limits.deadline_seconds and f"within {format_seconds(limits.deadline_seconds)}",
        limits.budget is not None and f"for at most {money(limits.budget, plan.currency)}",
        limits.max_global_batch and f"with a global batch of at most {limits.max_global_batch:,}",
    ]
    return "".join(f" {clause}" for clause in clauses if clause)


def headline(plan: Plan) -> str:
    if plan.layouts:
        return layouts_text.headline(plan, plan.layouts)
    if plan.recommended:
        choice = f"{option_name(plan.recommended)}, {_figures(plan, plan.recommended)}"
        return f"{plan.limits.goal.capitalize()}{_limits_text(plan)}: {choice}."
    if not plan.frontier:
        fix = "Add larger machines, or see `predict` for what would fit by changing the result."
        return f"Nothing in the price file can run this{_limits_text(plan)}. " + (
            fix if "memory" in plan.left_out else "Allow a larger global batch."
        )
    return (
        f"Nothing finishes{_limits_text(plan)}. The fastest takes {_figures(plan, plan.frontier[0])}, "
        f"and the cheapest {_figures(plan, plan.frontier[-1])}."
    )


def risks(plan: Plan) -> list[str]:
    """Says without jargon what a buyer should know: that a limit may be missed, or that another machine may win."""
    if plan.layouts or not (best := plan.recommended):
        return []
    seconds, cost = best.seconds * best.spread[1], best.cost * best.spread[1]
    missed = {"miss the deadline": (seconds, 0.0), "pass the budget": (0.0, cost)}
    sentences = [f"It could {risk}." for risk, worst in missed.items() if not plan.limits.allow(*worst)]
    if rivals := dict.fromkeys(other.machine for other in plan.too_close if other.machine != best.machine):
        sentences.append(
            f"It is too close to call against {', '.join(rivals)}. Time a short run on each before you sign."
        )
    return sentences


def cautions(plan: Plan) -> list[str]:
    if plan.layouts:
        return layouts_text.cautions(plan, plan.layouts)
    best, sentences = plan.recommended, []
    if best is None:
        return []
    high = best.spread[1]
    if not plan.limits.allow(best.seconds * high, best.cost * high):
        worst = f"{format_seconds(best.seconds * high)} and {money(best.cost * high, plan.currency)}"
        safe = plan.safe and f"The safe choice is {option_name(plan.safe)}, {_figures(plan, plan.safe)}."
        sentences.append(
            f"It could miss: its range reaches {worst}. {safe or 'No option is sure to make it.'}"
        )
    for index, other in enumerate(plan.too_close[:_MOST_RUNNERS_UP]):
        opening = "Nor from" if index else "Too close to call: the intervals cannot separate it from"
        sentences.append(f"{opening} {option_name(other)}, {_figures(plan, other)}.")
    return sentences


def frontier_rows(plan: Plan) -> list[list[str]]:
    cost = f"cost {plan.currency}".strip()
    rows = [["", "machine", "GPUs", "time", cost, "time's range", "settings", "global batch", ""]]
    for number, option in enumerate(plan.frontier, 1):
        low, high = (option.seconds * factor for factor in option.spread)
        if option is plan.recommended:
            remark = "recommended"
        elif not plan.limits.allow(option.seconds, 0.0):
            remark = "too slow"
        else:
            remark = "" if plan.limits.allow(0.0, option.cost) else "over budget"
        figures = (
            format_seconds(option.seconds),
            money(option.cost),
            f"({wording.range_text(low, high, option.seconds)})",
        )
        settings = _settings(plan, option) or "-", f"{option.prediction.scenario['global_batch']:,}"
        rows.append([str(number), option.machine, f"{option.gpus:,}", *figures, *settings, remark])
    return rows


def frontier_table(plan: Plan) -> tuple[str, list[list[str]], str]:
    """Its heading, rows and alignment."""
    if plan.layouts:
        return layouts_text.HEADING, layouts_text.rows(plan), layouts_text.ALIGN
    return FRONTIER_HEADING, frontier_rows(plan), FRONTIER_ALIGN


def assumptions(plan: Plan) -> list[str]:
    if plan.layouts:
        return layouts_text.assumptions(plan, plan.layouts)
    counts = [f"{count:,} {_LEFT_OUT[cause]}" for cause, count in plan.left_out.items()]
    tried = plural(len(plan.options) + sum(plan.left_out.values()), "candidate")
    sentences = [f"Tried {tried}{'; ' if counts else ''}{', '.join(counts)}."]
    if plan.frontier:
        sentences.append(
            "Only training time is priced, and every global batch is taken to need the same epochs."
        )
        if not plan.limits.max_global_batch and not plan.frontier[0].asked.global_batch:
            sentences.append("A very large one rarely does: cap it with --max-global-batch.")
        elif (
            len({option.scenario["global_batch"] for option in _shown(plan)}) > 1
            and not plan.limits.max_global_batch
        ):
            sentences.append("To compare like with like, give yours with --global-batch.")
        if any(option.fits_memory is None for option in _shown(plan)):
            sentences.append("Memory is not checked: the trace does not say what backward keeps.")
        sentences += wording.basis_sentences(_shown(plan))
    return sentences + ([f"The price file says: {printable(plan.note)}"] if plan.note else [])


def predict_command(option: Option) -> str:
    return f"gpu-emulator predict {wording.flags_text(option.asked.given())}"


def plan_records(plan: Plan) -> list[dict[str, Any]]:
    """The frontier, as flat records."""
    dropped = ["prediction", *["cost", "cost_low", "cost_high"] * (not plan.is_priced)]
    return [
        {key: value for key, value in option.to_dict().items() if key not in dropped}
        | {"currency": plan.currency if plan.is_priced else None, "recommended": option is plan.recommended}
        | {key: value for key, value in flat_record(option.prediction).items() if key != "cost"}
        for option in plan.frontier
    ]


def format_plan(plan: Plan) -> str:
    blocks = [plan_title(plan), "\n".join([headline(plan), *cautions(plan)])]
    if plan.frontier:
        heading, rows, align = frontier_table(plan)
        blocks.append(f"{heading}\n{format_table(rows, align)}")
    if plan.layouts:
        blocks.append("\n".join(layouts_text.reasons(plan)))
    else:
        blocks.append(
            f"{machines_text.HEADING}\n{format_table(machines_text.rows(plan), machines_text.ALIGN)}"
        )
        blocks.append("\n".join(machines_text.purchases(plan)))
    if plan.recommended:
        blocks.append("\n".join(failure_sentences(plan.recommended.prediction)))
        blocks.append(format_launch(plan.answer))
        blocks.append(f"For the details:\n  {predict_command(plan.recommended)}")
    return "\n\n".join(filter(None, [*blocks, format_reading(plan.launch), "\n".join(assumptions(plan))]))
