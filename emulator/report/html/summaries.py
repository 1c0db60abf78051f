"""Each kind of answer as HTML, without pictures: the top of its page, and what a notebook shows."""

from collections.abc import Iterator, Sequence

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, titles
from emulator.report.html.markup import Markup, cards, paragraphs, preformatted, table, tag
from emulator.report.points import Points, fastest_text, named_warnings, shared_title
from emulator.report.text import advice as advice_text
from emulator.report.text import plan as plan_text
from emulator.report.text.launch import format_launch
from emulator.report.text.layouts import reasons
from emulator.report.text.prediction import result_rows, result_sentences, versus_rows, versus_sentences
from emulator.report.text.sweep import answer_table, table_sentences
from emulator.report.text.what_if import format_what_if
from emulator.report.wording import currency_of, epochs_of, money
from emulator.studies.advice import Advice
from emulator.studies.observed import Observation
from emulator.studies.plan.result import Plan

Parts = Iterator[Markup]
_DETAILS = tag("h2", "For the engineers")


def warnings_of(points: Points) -> Markup:
    return paragraphs(*named_warnings(points), kind="warning")


def figures(answer: Prediction) -> Markup:
    rows = [[name, text, f"90%: {ends[1:-1]}", note] for name, text, ends, note in result_rows(answer)]
    if peak := answer.peak_memory_bytes:
        notes = []
        if capacity := answer.memory_capacity_bytes:
            where = " on the fullest GPU" * bool(answer.stage_memory_bytes)
            notes = [f"of {format_bytes(capacity)}{where}", "fits" if answer.fits_memory else "does not fit"]
        rows.append(["memory", format_bytes(peak), *notes, memory.host_text(answer)])
    return cards(rows)


def _overview(answer: Prediction, cost: float | None, currency: str, offer: str = "") -> Parts:
    """Gives a heading, days and money for a reader who pays for the job. `offer` is from the price file."""
    seconds, machine, (low, high) = answer.real_seconds or 0.0, answer.job.machine, answer.interval_factors
    data, epochs, time = titles.data_text(answer), epochs_of(answer), format_seconds(seconds)
    job = answer.model_name + f" on {data}" * bool(data) + f", {epochs:,} epochs" * (epochs > 1)
    yield tag("h1", f"Training {job}")
    lead = f"On {plural(machine.gpus, f'{answer.job.workload.gpu.label} GPU')}, it takes about {time}"
    rows = [["Time", time, f"likely {format_seconds(seconds * low)} to {format_seconds(seconds * high)}"]]
    if cost is not None:
        likely, least, most = (money(cost * factor, currency) for factor in (1, low, high))
        lead += f" and costs about {likely}"
        rows.append(["Cost", likely, f"likely {least} to {most}"])
    nodes = plural(machine.node_count, machine.interconnect.node_noun.replace("node", "server"))
    rows.append(["Machine", plural(machine.gpus, "GPU"), f"in {nodes}", offer])
    if answer.goodput:
        lost = format_seconds(seconds * (1 - answer.goodput))
        rows.append(["Failures and checkpoints", lost, "counted in the time"])
    if answer.fits_memory is False:
        lead = "This would not run: it does not fit in the GPUs' memory"
    yield paragraphs(f"{lead}.", kind="lead")
    yield cards(rows)
    left_out = "failures, " * (not answer.goodput) + "test runs, evaluation, storage and staff"
    note = f"These figures are simulated. Each range is meant to hold nine times in ten. They leave out {left_out}."
    yield paragraphs(*causes.failure_sentences(answer)[:1], note)


def prediction_summary(answer: Prediction, advice: Advice, seen: Observation | None = None) -> Parts:
    heading, overview = tag("h1", titles.title(answer)), list[Markup]()
    if answer.real_seconds and (answer.cost is not None or answer.goodput):
        heading, *overview = _overview(answer, answer.cost, currency_of(answer))
        overview += [_DETAILS, paragraphs(titles.title(answer))]
    yield from (heading, paragraphs(memory.verdict_text(answer), kind="warning"), *overview)
    yield from (figures(answer), paragraphs(*result_sentences(answer)), warnings_of([answer]))
    if seen:
        yield paragraphs(*advice_text.verdict(answer, seen))
        yield tag("ul", *(tag("li", advice_text.cause_text(answer, cause)) for cause in seen.causes))
    if what_if := format_what_if(answer):
        yield preformatted(what_if)
    bottleneck, *others = advice_text.findings(answer, advice)
    yield paragraphs(bottleneck, kind="lead")
    yield paragraphs(*causes.traffic_sentences(answer), *others)
    for sentence, rows in advice_text.sections(answer, advice):
        yield paragraphs(sentence)
        if items := [tag("li", tag("code", flags), f" {result}, {change}") for flags, result, change in rows]:
            yield tag("ul", *items)


def versus_summary(first: Prediction, second: Prediction, changed: Sequence[str]) -> Parts:
    yield paragraphs(*versus_sentences(first, second, changed))
    yield table(list(versus_rows(first, second, changed)), "lrrr")
    yield warnings_of([second])


def sweep_summary(points: Points) -> Parts:
    yield tag("h1", shared_title(points) or "Sweep")
    yield paragraphs(fastest_text(points), kind="lead")
    yield from (table(*answer_table(points)), paragraphs(*table_sentences(points)), warnings_of(points))


def plan_summary(plan: Plan) -> Parts:
    best, title, headline = plan.recommended, plan_text.plan_title(plan), plan_text.headline(plan)
    if best and best.prediction.real_seconds:
        cost, offer = best.cost if plan.is_priced else None, "" if plan.layouts else best.machine
        yield from _overview(best.prediction, cost, plan.currency, offer)
        yield paragraphs(*() if plan.layouts else plan_text.risks(plan, best), kind="warning")
    else:
        yield from (tag("h1", title), paragraphs(headline, kind="lead"))
    if plan.machines:
        yield tag("h2", "The machines on offer")
        yield from (table(*plan_text.machines_table(plan)), paragraphs(*plan_text.purchases(plan)))
    if best and best.prediction.real_seconds:
        yield from (_DETAILS, paragraphs(title, headline))
    if cautions := paragraphs(*plan_text.cautions(plan)):
        yield tag("div", cautions, kind="warning")
    if best:
        yield paragraphs(*causes.failure_sentences(best.prediction)[1:])
    if plan.frontier:
        caption, frontier = plan_text.frontier_table(plan)
        yield from (paragraphs(caption), table(*frontier), paragraphs(*reasons(plan)))
    if launch := format_launch(plan.answer):
        yield preformatted(launch)
