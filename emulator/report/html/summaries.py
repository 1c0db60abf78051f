"""Each kind of answer as HTML, without pictures: the top of its page, and what a notebook shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from emulator.common.units import format_bytes
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, money, wording
from emulator.report.html.markup import Markup, cards, join, paragraphs, preformatted, table, tag
from emulator.report.html.overview import heading, overview
from emulator.report.text import advice as advice_text
from emulator.report.text import layouts as layouts_text
from emulator.report.text import machines as machines_text
from emulator.report.text import plan as plan_text
from emulator.report.text.launch import format_launch
from emulator.report.text.prediction import result_rows, versus_rows, versus_sentence
from emulator.report.text.sweep import answer_rows
from emulator.report.text.what_if import format_what_if
from emulator.studies.advice import Advice

if TYPE_CHECKING:
    from emulator.studies.observed import Observation
    from emulator.studies.plan.result import Plan


_DETAILS = "For the engineers"


def warnings_of(predictions: Sequence[Prediction]) -> Markup:
    return paragraphs(wording.named_warnings(predictions), "warning")


def figures(p: Prediction) -> Markup:
    rows = [
        [name, figure, f"90%: {interval.strip('()')}", note]
        for name, figure, interval, note in result_rows(p)
    ]
    if p.peak_memory_bytes and not p.memory_capacity_bytes:
        rows.append(["memory", format_bytes(p.peak_memory_bytes), "", memory.host_text(p)])
    elif p.peak_memory_bytes and p.memory_capacity_bytes:
        verdict = "fits" if p.fits_memory else "does not fit"
        rows.append(
            [
                "memory",
                format_bytes(p.peak_memory_bytes),
                f"of {format_bytes(p.memory_capacity_bytes)}"
                + " on the fullest GPU" * bool(p.stage_memory_bytes),
                verdict,
                memory.host_text(p),
            ]
        )
    return cards(rows)


def prediction_summary(p: Prediction, advice: Advice, seen: Observation | None = None) -> Markup:
    top = [tag("h1", wording.title(p))]
    if p.real_seconds and (p.cost is not None or p.goodput):
        top = [
            heading(p),
            overview(p, p.cost, money.currency_of(p)),
            tag("h2", _DETAILS),
            tag("p", wording.title(p)),
        ]
    parts = [
        top[0],
        paragraphs(list(filter(None, [memory.verdict_text(p)])), "warning"),
        *top[1:],
        figures(p),
        paragraphs([*money.failure_sentences(p), *causes.speedup_sentences([p])]),
        warnings_of([p]),
    ]
    if seen:
        listed = (tag("li", advice_text.cause_text(p, cause)) for cause in seen.causes)
        parts += [paragraphs(advice_text.verdict(p, seen)), tag("ul", *listed)]
    if what_if := format_what_if(p):
        parts.append(preformatted(what_if))
    bottleneck, *others = advice_text.findings(p, advice)
    parts += [
        paragraphs([bottleneck], "lead"),
        paragraphs([*causes.traffic_sentences(p), *others]),
    ]
    for sentence, rows in advice_text.sections(p, advice):
        items = [tag("li", tag("code", flags), f" {result}, {change}") for flags, result, change in rows]
        parts += [paragraphs([sentence]), tag("ul", *items) if items else Markup()]
    return join(parts)


def versus_summary(first: Prediction, second: Prediction, changed: Sequence[str]) -> Markup:
    sentences = [versus_sentence(first, second, changed), *wording.p2p_sentences([first, second])]
    return join(
        [paragraphs(sentences), table(versus_rows(first, second, changed), "lrrr"), warnings_of([second])]
    )


def sweep_summary(predictions: Sequence[Prediction]) -> Markup:
    best = paragraphs([wording.fastest_text(predictions)], "lead")
    title = tag("h1", wording.shared_title(predictions) or "Sweep")
    notes = paragraphs([*wording.p2p_sentences(predictions), *causes.speedup_sentences(predictions)])
    return join(
        [title, best, table(*answer_rows(predictions, numbered=False)), notes, warnings_of(predictions)]
    )


def plan_summary(plan: Plan) -> Markup:
    best, cautions = plan.recommended, plan_text.cautions(plan)
    warning = tag("div", paragraphs(cautions), kind="warning") if cautions else Markup()
    parts, details = (
        [tag("h1", plan_text.plan_title(plan)), paragraphs([plan_text.headline(plan)], "lead")],
        [],
    )
    if best and best.prediction.real_seconds:
        cost, offer = best.cost if plan.is_priced else None, "" if plan.layouts else best.machine
        parts = [heading(best.prediction), overview(best.prediction, cost, plan.currency, offer)]
        parts += [paragraphs(plan_text.risks(plan), "warning")]
        details = [tag("h2", _DETAILS), paragraphs([plan_text.plan_title(plan), plan_text.headline(plan)])]
    if plan.machines:
        parts += [tag("h2", "The machines on offer"), table(machines_text.rows(plan), machines_text.ALIGN)]
        parts.append(paragraphs(machines_text.purchases(plan)))
    parts += [*details, warning, paragraphs(money.failure_sentences(best.prediction)[1:] if best else [])]
    if plan.frontier:
        caption, rows, align = plan_text.frontier_table(plan)
        parts += [paragraphs([caption]), table(rows, align)]
    if plan.layouts:
        parts.append(paragraphs(layouts_text.reasons(plan)))
    if launch := format_launch(plan.answer):
        parts.append(preformatted(launch))
    return join(parts)
