"""The self-contained pages of `predict`, `sweep` and `plan`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from matplotlib.axes import Axes

from emulator.common.units import format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory
from emulator.report.basis import basis_sentences
from emulator.report.html import summaries
from emulator.report.html.markup import Markup, document, image, paragraphs, preformatted, table, tag
from emulator.report.plots.pictures import new_figure, render
from emulator.report.plots.plan import draw_frontier
from emulator.report.plots.scaling import draw_scaling, measures_of
from emulator.report.plots.step import MOST_BARS, draw_memory, draw_phases
from emulator.report.plots.tracks import MOST_STAGES, draw_timeline
from emulator.report.points import Points, fastest, point_name, shared_title, varied_fields
from emulator.report.text import plan as plan_text
from emulator.report.titles import title
from emulator.report.wording import value_text
from emulator.studies.advice import Advice
from emulator.studies.observed import Observation
from emulator.studies.plan.result import Plan
from emulator.studies.variations import scaling_around

_NARROW, _WIDE = 5.2, 10.4
"""These widths are in inches. A narrow chart stays legible on a phone."""


def _svg(draw: Callable[[Axes], None], height: float, width: float = _NARROW) -> bytes:
    figure = new_figure(width, height)
    draw(figure.subplots())
    return render(figure, "svg")


def _wide_chart(description: str, draw: Callable[[Axes, int], None], height: float) -> Markup:
    """It is drawn a second time for phones. `draw` also takes the legend's column count."""
    narrow = _svg(lambda axes: draw(axes, 3), height + 0.5)
    return image(_svg(lambda axes: draw(axes, 9), height, _WIDE), description, narrow)


def _scaling(points: Points) -> Iterator[Markup]:
    yield tag("h2", "Scaling")
    curves = {name: partial(draw_scaling, points=points, measure=name) for name in measures_of(points)}
    yield tag("div", *(image(_svg(curves[name], 4.2), f"Curves of {name}") for name in curves), kind="charts")
    height = 1.7 + 0.26 * min(len(points), MOST_BARS)
    yield _wide_chart("Each point's step, by phase", lambda axes, n: draw_phases(axes, points, n), height)


def _step(answer: Prediction, heading: str) -> Iterator[Markup]:
    height = 2.6 if answer.scenario["gpus"] == 1 else 4.4 if "replicate" in answer.phases else 3
    if (stages := answer.job.pipeline.ranks) > 1:
        height = 2.2 + 0.4 * min(stages, MOST_STAGES)
    yield tag("h2", heading)
    yield _wide_chart("Timeline of one step", lambda axes, n: draw_timeline(axes, answer, n), height)
    rows, step = [["phase", "critical path", "share", "running"]], answer.step_seconds
    for name, phase in answer.phases.items():
        if phase.busy_seconds:
            own, busy = format_seconds(phase.seconds, step), format_seconds(phase.busy_seconds, step)
            rows.append([name, own, f"{phase.seconds / step:.0%}", busy])
    words = memory.memory_text(answer)
    held = paragraphs(f"Memory is {words}.")
    if answer.memory_bytes:
        height = 2.2 + 0.35 * len(memory.memory_groups(answer, MOST_BARS))
        held = image(_svg(lambda axes: draw_memory(axes, answer), height), f"Memory: {words}")
    yield tag("div", table(rows, "lrrr"), held, kind="charts")


def _ending(assumptions: Iterable[str], answer: Prediction | None, command: str) -> Iterator[Markup]:
    yield from (tag("h2", "Assumptions"), paragraphs(*assumptions))
    if answer:
        fields = [[name, value_text(value)] for name, value in answer.scenario.items() if value is not None]
        summary = tag("summary", "Every field of the step above, as resolved")
        yield tag("details", summary, table([["field", "value"], *fields], "ll"))
    yield from (tag("h2", "To reproduce this page"), preformatted(command, "command"))


def prediction_page(
    answers: Points, changed: Sequence[str], advice: Advice, seen: Observation | None, command: str
) -> str:
    """Shows one prediction, or two that differ in the `changed` fields."""
    first, *others = answers
    parts = [*summaries.prediction_summary(first, advice, seen)]
    for other in others:
        parts += [tag("h2", "Side by side"), *summaries.versus_summary(first, other, changed)]
    parts += [*_step(first, "One step"), *_scaling(scaling_around(first))]
    return document(title(first), *parts, *_ending(basis_sentences(answers), first, command))


def sweep_page(points: Points, command: str) -> str:
    best = fastest(points) or points[0]
    heading = f"One step of {point_name(best, varied_fields(points) or ['gpus'])}"
    parts = [*summaries.sweep_summary(points), *_scaling(points), *_step(best, heading)]
    return document(shared_title(points) or "Sweep", *parts, *_ending(basis_sentences(points), best, command))


def plan_page(plan: Plan, command: str) -> str:
    parts, answer = [*summaries.plan_summary(plan)], None
    if plan.frontier:
        answer = (option := plan.recommended or plan.frontier[0]).prediction
        caption = "Where each layout's step goes" if plan.layouts else "Cost against time"
        parts += [
            _wide_chart(caption, lambda axes, n: draw_frontier(axes, plan, n // 2 + 1), 5),
            tag("h2", "The recommendation" if plan.recommended else "The fastest option"),
            paragraphs(title(answer)),
            summaries.figures(answer),
            summaries.warnings_of([answer]),
            paragraphs(causes.bottleneck_text(answer), *causes.speedup_sentences([answer])),
            preformatted(plan_text.predict_command(option), "command"),
            *_step(answer, "One step of it"),
            *_scaling(scaling_around(answer)),
        ]
    parts += _ending(plan_text.assumptions(plan), answer, command)
    return document(plan_text.plan_title(plan), *parts)
