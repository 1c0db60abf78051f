"""The self-contained pages of `predict`, `sweep` and `plan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes

from emulator.common.units import format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, wording
from emulator.report.html import summaries
from emulator.report.html.markup import Markup, document, image, join, paragraphs, preformatted, table, tag
from emulator.report.plots.pictures import render
from emulator.report.plots.pipeline import MOST_STAGES
from emulator.report.plots.plan import draw_frontier
from emulator.report.plots.scaling import draw_scaling, measures_of
from emulator.report.plots.step import MOST_BARS, draw_memory, draw_phases, draw_timeline
from emulator.report.plots.style import new_figure
from emulator.report.text import plan as plan_text
from emulator.studies.advice import Advice
from emulator.studies.variations import scaling_around

if TYPE_CHECKING:
    from emulator.studies.observed import Observation
    from emulator.studies.plan.result import Plan

_NARROW, _WIDE = 5.2, 10.4
"""Inches. A narrow chart stays legible on a phone."""


def _svg(draw: Callable[[Axes], None], width: float, height: float) -> bytes:
    figure = new_figure(width, height)
    draw(figure.subplots())
    return render(figure, "svg")


def _chart(description: str, draw: Callable[[Axes], None], height: float) -> Markup:
    return image(_svg(draw, _NARROW, height), description)


def _wide_chart(description: str, draw: Callable[[Axes, int], None], height: float) -> Markup:
    """Drawn a second time for phones. `draw` also takes the legend's column count."""
    narrow = _svg(lambda axes: draw(axes, 3), _NARROW, height + 0.5)
    return image(_svg(lambda axes: draw(axes, 9), _WIDE, height), description, narrow)


def _scaling(predictions: Sequence[Prediction]) -> Markup:
    def curve(measure: str) -> Markup:
        return _chart(f"Curves of {measure}", lambda axes: draw_scaling(axes, predictions, measure), 4.2)

    curves = tag("div", *map(curve, measures_of(predictions)), kind="charts")
    height = 1.7 + 0.26 * min(len(predictions), MOST_BARS)
    phases = _wide_chart(
        "Each point's step, by phase", lambda axes, n: draw_phases(axes, predictions, n), height
    )
    return join([tag("h2", "Scaling"), curves, phases])


def _step(p: Prediction, heading: str) -> Markup:
    rows = [["phase", "critical path", "share", "running"]]
    for name, each in p.phases.items():
        if each.busy_seconds:
            own, busy = (
                format_seconds(seconds, p.step_seconds) for seconds in (each.seconds, each.busy_seconds)
            )
            rows.append([name, own, f"{each.seconds / p.step_seconds:.0%}", busy])
    words = memory.memory_text(p)
    held = paragraphs([f"Memory is {words}."])
    if p.memory_bytes:
        height = 2.2 + 0.35 * len(memory.telling_groups(p, MOST_BARS))
        held = _chart(f"Memory: {words}", lambda axes: draw_memory(axes, p), height)
    height = 2.6 if p.scenario["gpus"] == 1 else 4.4 if "replicate" in p.phases else 3
    if (stages := p.job.pipeline.ranks) > 1:
        height = 2.2 + 0.4 * min(stages, MOST_STAGES)
    timeline = _wide_chart("Timeline of one step", lambda axes, n: draw_timeline(axes, p, n), height)
    return join([tag("h2", heading), timeline, tag("div", table(rows, "lrrr"), held, kind="charts")])


def _ending(sentences: Sequence[str], p: Prediction | None, command: str) -> Markup:
    parts = [tag("h2", "Assumptions"), paragraphs(sentences)]
    if p:
        fields = [
            [name, wording.value_text(value)] for name, value in p.scenario.items() if value is not None
        ]
        summary = tag("summary", "Every field of the step above, as resolved")
        parts.append(tag("details", summary, table([["field", "value"], *fields], "ll")))
    return join([*parts, tag("h2", "To reproduce this page"), preformatted(command, "command")])


def prediction_page(
    predictions: Sequence[Prediction],
    changed: Sequence[str],
    advice: Advice,
    seen: Observation | None,
    command: str,
) -> str:
    """One prediction, or two that differ in the `changed` fields."""
    p = predictions[0]
    parts = [summaries.prediction_summary(p, advice, seen)]
    for other in predictions[1:]:
        parts += [tag("h2", "Side by side"), summaries.versus_summary(p, other, changed)]
    parts += [_step(p, "One step"), _scaling(scaling_around(p))]
    return document(wording.title(p), *parts, _ending(wording.basis_sentences(predictions), p, command))


def sweep_page(predictions: Sequence[Prediction], command: str) -> str:
    best = wording.fastest(predictions) or predictions[0]
    name = wording.point_name(best, wording.varied_fields(predictions) or ["gpus"])
    return document(
        wording.shared_title(predictions) or "Sweep",
        summaries.sweep_summary(predictions),
        _scaling(predictions),
        _step(best, f"One step of {name}"),
        _ending(wording.basis_sentences(predictions), best, command),
    )


def plan_page(plan: Plan, command: str) -> str:
    parts, p = [summaries.plan_summary(plan)], None
    if plan.frontier:
        option = plan.recommended or plan.frontier[0]
        p = option.prediction
        caption = "Where each layout's step goes" if plan.layouts else "Cost against time"
        frontier = _wide_chart(caption, lambda axes, n: draw_frontier(axes, plan, n // 2 + 1), 5)
        parts += [frontier, tag("h2", "The recommendation" if plan.recommended else "The fastest option")]
        parts += [paragraphs([wording.title(p)]), summaries.figures(p), summaries.warnings_of([p])]
        parts += [
            paragraphs([causes.bottleneck_text(p), *causes.speedup_sentences([p])]),
            preformatted(plan_text.predict_command(option), "command"),
        ]
        parts += [_step(p, "One step of it"), _scaling(scaling_around(p))]
    return document(plan_text.plan_title(plan), *parts, _ending(plan_text.assumptions(plan), p, command))
