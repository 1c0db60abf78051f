"""Predicted against measured, and how the errors are spread."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from emulator.common.text import plural
from emulator.report.plots import style
from emulator.report.plots.pictures import new_figure, plain
from emulator.studies.validation import Outcome

_PREDICTORS = {
    "this emulator": "predicted",
    "no overhead": "no_overhead",
    "ring over nominal bandwidth": "ring",
}


def validation_figure(outcomes: Sequence[Outcome]) -> Figure:
    figure = new_figure(11, 6, f"Predictions against {plural(len(outcomes), 'measured run')}")
    left, right = figure.subplots(1, 2)
    _draw_pairs(left, outcomes)
    _draw_errors(right, outcomes)
    return figure


def _draw_pairs(axes: Axes, outcomes: Sequence[Outcome]) -> None:
    epochs = {outcome.run.per_epoch for outcome in outcomes}
    what = "step (ms)" if not any(epochs) else "epoch (s)" if all(epochs) else "step or epoch (s)"
    scale = 1 if any(epochs) else 1e3
    machines = Counter(outcome.run.machine for outcome in outcomes)
    named = dict(machines.most_common(style.MOST_SERIES - (len(machines) > style.MOST_SERIES)))
    groups: dict[str, list[Outcome]] = {name: [] for name in named}
    for outcome in outcomes:
        machine = outcome.run.machine
        groups.setdefault(machine if machine in named else "the others", []).append(outcome)
    for index, (name, rows) in enumerate(groups.items()):
        look = style.line_style(index, joined=False)
        points = np.array([(outcome.run.seconds, outcome.predicted) for outcome in rows]).T * scale
        axes.plot(*points, label=plain(name, 22), markersize=4, markerfacecolor="none", alpha=0.8, **look)
    times = [time * scale for outcome in outcomes for time in (outcome.run.seconds, outcome.predicted)]
    ends = np.array([min(times) / 1.3, max(times) * 1.3])
    band = ends * 0.9, ends * 1.1
    axes.fill_between(ends, *band, color=style.GREY, alpha=0.25, linewidth=0, label="within 10%")
    for side in "xy":
        style.scale_to(axes, side, times, widest=5)
    axes.set(xlabel=f"measured {what}", ylabel=f"predicted {what}")
    style.tidy(axes, "Each run")
    style.legend_below(axes, 3)


def _draw_errors(axes: Axes, outcomes: Sequence[Outcome]) -> None:
    measured = np.array([outcome.run.seconds for outcome in outcomes])
    for index, (label, name) in enumerate(_PREDICTORS.items()):
        errors = np.sort(np.abs(np.array([getattr(outcome, name) for outcome in outcomes]) / measured - 1))
        edges = np.concatenate(([0.0], errors, [max(1.0, errors[-1])]))
        shares = np.minimum(np.arange(len(edges)) / len(errors), 1)
        look = style.line_style(index)
        axes.step(edges, shares, where="post", label=label, color=look["color"], linestyle=look["linestyle"])
    axes.set(xlim=(0, 0.75), ylim=(0, 1.01), xlabel="absolute error", ylabel="runs with at most that error")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    style.tidy(axes, "Against two naive predictors")
    style.legend_below(axes, 3)
