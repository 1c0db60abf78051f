"""Each kind of answer as HTML, without pictures: the top of its page, and what a notebook shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from emulator.common.units import format_bytes
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, wording
from emulator.report.html.markup import Markup, cards, join, paragraphs, preformatted, table, tag
from emulator.report.text import advice as advice_text
from emulator.report.text import layouts as layouts_text
from emulator.report.text import plan as plan_text
from emulator.report.text.prediction import result_rows, versus_rows, versus_sentence
from emulator.report.text.sweep import answer_rows
from emulator.report.text.what_if import format_what_if
from emulator.studies.advice import Advice

if TYPE_CHECKING:
    from emulator.studies.observed import Observation
    from emulator.studies.plan.result import Plan


def warnings_of(predictions: Sequence[Prediction]) -> Markup:
    return paragraphs(wording.named_warnings(predictions), "warning")


def figures(p: Prediction) -> Markup:
    rows = [
        [name, figure, f"90%: {interval.strip('()')}", note]
        for name, figure, interval, note in result_rows(p)
    ]
    if p.peak_memory_bytes:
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
    parts = [
        tag("h1", wording.title(p)),
        figures(p),
        paragraphs(causes.speedup_sentences([p])),
        warnings_of([p]),
    ]
    if seen:
        listed = (tag("li", advice_text.cause_text(p, each)) for each in seen.causes)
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
    heading = tag("h1", wording.shared_title(predictions) or "Sweep")
    notes = paragraphs([*wording.p2p_sentences(predictions), *causes.speedup_sentences(predictions)])
    return join(
        [heading, best, table(*answer_rows(predictions, numbered=False)), notes, warnings_of(predictions)]
    )


def plan_summary(plan: Plan) -> Markup:
    parts = [tag("h1", plan_text.plan_title(plan)), paragraphs([plan_text.headline(plan)], "lead")]
    parts.append(
        tag("div", paragraphs(cautions), kind="warning")
        if (cautions := plan_text.cautions(plan))
        else Markup()
    )
    if plan.frontier:
        heading, rows, align = plan_text.frontier_table(plan)
        parts += [paragraphs([heading]), table(rows, align)]
    if plan.layouts:
        parts.append(paragraphs(layouts_text.reasons(plan)))
    if plan.recommended and (launch := layouts_text.launch_text(plan.recommended)):
        parts.append(preformatted(launch))
    return join(parts)
