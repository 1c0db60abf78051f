"""Cost against time, for every option of a plan; or without prices, where each layout's step goes."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emulator.common.errors import InputError
from emulator.common.units import time_unit
from emulator.report.plots import style
from emulator.report.plots.pictures import new_figure, plain
from emulator.report.plots.step import stack
from emulator.report.text import layouts
from emulator.report.text.plan import plan_title
from emulator.studies.plan.result import Plan

_REACH = 3
"""Options that are this many times slower or dearer than the whole frontier would only squeeze it."""


def frontier_figure(plan: Plan) -> Figure:
    figure = new_figure(9, 6, plan_title(plan))
    draw_frontier(figure.subplots(), plan)
    return figure


def _draw_layouts(axes: Axes, plan: Plan, legend_columns: int) -> None:
    steps = [layouts.seconds_by_cause(option) for option in plan.frontier]
    unit, length = time_unit(sum(steps[0].values()))
    fills = {cause: phases[0] if phases else "forward" for cause, phases in layouts.CAUSES.items()}
    ends = stack(axes, steps, fills, length)
    names = [layouts.option_name(way) + " (recommended)" * (way is plan.recommended) for way in plan.frontier]
    style.name_rows(axes, [textwrap.fill(f"{number}. {name}", 36) for number, name in enumerate(names, 1)])
    axes.set(xlim=(0, 1.03 * max(ends)), xlabel=f"step ({unit})")
    style.tidy(axes, "Where each layout's step goes (shorter is better)", grid="x")
    style.legend_below(axes, min(legend_columns, 2))


def draw_frontier(axes: Axes, plan: Plan, legend_columns: int = 3) -> None:
    """The frontier's points are numbered as in its table."""
    if not plan.frontier:
        raise InputError("nothing can run, so there is no frontier to draw.")
    if plan.layouts:
        _draw_layouts(axes, plan, legend_columns)
        return
    frontier, limits = plan.frontier, plan.limits
    unit, length = time_unit((plan.recommended or frontier[0]).seconds)
    slowest, dearest = _REACH * frontier[-1].seconds, _REACH * frontier[0].cost
    near = [way for way in plan.options if way.seconds <= slowest and (way.cost <= dearest or not dearest)]
    times, costs = [option.seconds / length for option in near], [option.cost for option in near]
    axes.plot(times, costs, ".", color="#b8bec5", markersize=4, label="other options")
    x, y = [option.seconds / length for option in frontier], [option.cost for option in frontier]
    axes.plot(x, y, color=style.GREY, linewidth=1, drawstyle="steps-post")
    machines = [option.machine for option in frontier]
    for row, (option, seconds) in enumerate(zip(frontier, x, strict=True)):
        index = list(dict.fromkeys(machines)).index(option.machine)
        look, first = style.line_style(index, joined=False), machines.index(option.machine) == row
        # A slower run costs more in proportion, so the interval is a slanted line.
        ends = [
            [figure * factor for factor in option.prediction.interval_factors]
            for figure in (seconds, option.cost)
        ]
        axes.plot(*ends, color=look["color"], linewidth=1, alpha=0.45)
        label = plain(option.machine, 28) if first and index < style.MOST_SERIES else None
        axes.plot(seconds, option.cost, label=label, markersize=7, **look)
        axes.annotate(f"{row + 1}", (seconds, option.cost), (-7, -13), textcoords="offset points", ha="right")
        times, costs = times + ends[0], costs + ends[1]
    axes.plot([], [], color=style.GREY, linewidth=1, alpha=0.6, label="90% interval (slanted)")
    if best := plan.recommended:
        point = best.seconds / length, best.cost
        axes.plot(*point, "o", markersize=15, fillstyle="none", color=style.INK, label="recommended")
    if (deadline := limits.deadline_seconds) and deadline < 10 * slowest:
        axes.axvline(deadline / length, color=style.INK, ls="--", linewidth=1, label="deadline")
        times.append(deadline / length)
    if limits.budget and limits.budget < 10 * dearest:
        axes.axhline(limits.budget, color=style.INK, ls="-.", linewidth=1, label="budget")
        costs.append(limits.budget)
    style.scale_to(axes, "x", times, widest=5)
    style.scale_to(axes, "y", costs, widest=5)
    axes.set(xlabel=f"time ({unit})", ylabel=f"cost ({plain(plan.currency)})" if plan.currency else "cost")
    style.tidy(axes, "Time and cost (lower left is better)")
    style.legend_below(axes, legend_columns)
