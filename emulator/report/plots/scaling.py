"""Scaling curves: time, throughput or speedup against what a sweep varied."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.transforms import offset_copy

from emulator.common.errors import InputError
from emulator.common.units import format_count, time_unit
from emulator.prediction.predict import Prediction
from emulator.report import wording
from emulator.report.plots import style
from emulator.report.plots.pictures import new_figure, plain
from emulator.report.plots.step import MOST_BARS, draw_phases
from emulator.report.points import Points, asked_value, point_name, shared_title, values_of, varied_fields

MEASURES = {
    "epoch": "Epoch time (lower is better)",
    "step": "Step time (lower is better)",
    "throughput": "Throughput (higher is better)",
    "speedup": "Speedup over one GPU",
    "mfu": "MFU (higher is better)",
}
_LACKING = {
    "epoch": "there is no epoch to draw. Add samples, tokens or dataset, or draw the step.",
    "speedup": "there is no speedup to draw: one GPU cannot hold the model. Draw the throughput.",
    "mfu": "there is no MFU to draw: it is for transformers. Draw the throughput.",
}
_HOLLOW: dict[str, Any] = {"fillstyle": "none", "markersize": 9, "linestyle": ""}
_MOST_TICKS = 12


def measures_of(points: Points) -> list[str]:
    """Picks the two curves that say most. Steps of different sizes do not compare, so throughput stands in."""
    measures, language = ["throughput"], wording.in_tokens(*points)
    if all(point.epoch_seconds for point in points):
        measures.insert(0, "epoch")
    elif len(values_of(points, "global_batch")) == 1 and not language:
        measures.insert(0, "step")
    if max(values_of(points, "gpus")) > 1 and all(point.speedup for point in points):
        measures.insert(1, "speedup")
    elif language and all(point.mfu for point in points):
        measures.insert(1, "mfu")
    return [*measures, "step"][:2]


def scaling_figure(points: Points) -> Figure:
    """Draws time and speedup against GPU count (or whatever else was varied), above each point's phases."""
    lines = min(len(_series(points)[1]), style.MOST_SERIES)
    heights = [3.7 + 0.2 * (lines // 4), 1.4 + 0.24 * min(len(points), MOST_BARS)]
    figure = new_figure(11, sum(heights) + 0.5, shared_title(points))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    handles: dict[str, Any] = {}
    for axes, measure in zip(top.subplots(1, 2), measures_of(points), strict=True):
        handles |= {str(line.get_label()): line for line in _draw_curves(axes, points, measure)}
    columns = max(1, min(6, 125 // (10 + max(map(len, handles)))))
    top.legend(handles=list(handles.values()), loc="outside lower center", ncols=columns, frameon=False)
    draw_phases(bottom.subplots(), points, legend_columns=8)
    return figure


def draw_scaling(axes: Axes, points: Points, measure: str) -> None:
    """Draws one panel, with its own legend."""
    handles = _draw_curves(axes, points, measure)
    longest = max(len(str(line.get_label())) for line in handles)
    style.legend_below(axes, 3 if longest < 14 else 2 if longest < 26 else 1, handles)


def _series(points: Points) -> tuple[str, dict[str, list[Prediction]]]:
    """Gives the field along the x axis, and the points of each line by its name."""
    varied = varied_fields(points)

    def lines(names: Sequence[str]) -> dict[str, list[Prediction]]:
        grouped: dict[str, list[Prediction]] = {}
        for point in points:
            grouped.setdefault(point_name(point, names), []).append(point)
        return grouped

    if len(values_of(points, "gpus")) == 1 and varied:
        values = {name: values_of(points, name) for name in varied}
        across = max(varied, key=lambda name: (_are_numbers(values[name]), len(values[name])))
        return across, lines([name for name in varied if name != across])
    # Node counts that only follow the GPU count belong on one line.
    merged = lines([name for name in varied if name not in ("gpus", "nodes", "gpus_per_node")])
    if all(len(values_of(line, "gpus")) == len(line) for line in merged.values()):
        return "gpus", merged
    return "gpus", lines([name for name in varied if name != "gpus"])


def _are_numbers(values: Any) -> bool:
    return all(type(value) in (int, float) for value in values)


def _estimate(point: Prediction, measure: str, work: str) -> tuple[float, float, float]:
    """Gives the figure, and the ends of its interval."""
    times = {"epoch": point.epoch_seconds, "step": point.step_seconds}
    rates = {"throughput": wording.throughput(point, work), "mfu": 100 * (point.mfu or 0)}
    low, high = point.interval_factors
    if seconds := times.get(measure):
        return seconds, seconds * low, seconds * high
    if rate := rates.get(measure):
        return rate, rate / high, rate / low
    if measure == "speedup" and point.speedup and point.speedup_low and point.speedup_high:
        return point.speedup, point.speedup_low, point.speedup_high
    raise InputError(_LACKING[measure])


def _draw_curves(axes: Axes, points: Points, measure: str) -> list[Line2D]:
    """Returns the legend's entries."""
    across, series = _series(points)
    shown = list(series.items())[: style.MOST_SERIES]
    points = [point for _, line in shown for point in line]
    names = {point.scenario[across]: asked_value(point, across) for point in points}
    place = _place_ticks(axes, across, names)
    work, heading = wording.work_unit(points), MEASURES[measure]
    labels = {"speedup": "speedup (×)", "throughput": f"{work} per second", "mfu": "share of the peak (%)"}
    label, length = labels.get(measure), 1.0
    if label is None:
        period = wording.period_name(*points) if measure == "epoch" else measure
        unit, length = time_unit(max(_estimate(point, measure, work)[0] for point in points))
        label, heading = f"{period} time ({unit})", heading.replace("Epoch", period.title())
    handles, extent = [], []
    for index, (name, line) in enumerate(shown):
        line = sorted(line, key=lambda point: place[point.scenario[across]])
        x = [place[point.scenario[across]] for point in line]
        y, low, high = ([_estimate(point, measure, work)[i] / length for point in line] for i in range(3))
        look = style.line_style(index, joined=_are_numbers(place))
        # Lines stand a little apart, or their intervals would hide one another.
        shift = min(4, 24 / len(shown)) * (index - (len(shown) - 1) / 2)
        apart = offset_copy(axes.transData, axes.figure, x=shift, units="points")  # type: ignore[arg-type]
        fits, name = [point.fits_memory is not False for point in line], plain(name or "predicted", 60)
        handles += axes.plot(x, y, label=name, transform=apart, markevery=fits, **look)
        axes.vlines(x, low, high, color=look["color"], linewidth=1.1, alpha=0.55, transform=apart)
        if over := [(at, value) for at, value, fit in zip(x, y, fits, strict=True) if not fit]:
            axes.plot(*zip(*over, strict=True), transform=apart, **look | _HOLLOW)
        extent += [*low, *high]
    counts = sorted(values_of(points, "gpus"))
    if measure == "speedup" and (across == "gpus" or len(counts) == 1):
        ends = counts if across == "gpus" else axes.get_xlim()
        ideal = counts if across == "gpus" else counts * 2
        handles += axes.plot(ends, ideal, label="ideal", **style.IDEAL)
        extent += counts
    handles.append(Line2D([], [], color=style.GREY, marker="|", markersize=13, ls="", label="90% interval"))
    if any(point.fits_memory is False for point in points):
        hollow = "hollow: does not fit in memory"
        handles.append(Line2D([], [], label=hollow, color=style.GREY, marker="o", **_HOLLOW))
    logarithmic = axes.get_xscale() == "log" and across == "gpus"
    style.scale_to(axes, "y", extent, widest=8 if logarithmic else 40)
    axes.set_ylabel(label)
    left_out = f", first {len(shown)} of {len(series):,} lines" if len(series) > len(shown) else ""
    style.tidy(axes, heading + left_out)
    return handles


def _place_ticks(axes: Axes, field: str, values: dict[Any, object]) -> dict[Any, float]:
    """Sets up the x axis for `values`, each with its name, and returns where each stands on it."""
    if _are_numbers(values):
        place = {value: float(value) for value in sorted(values)}
        low, high = min(values), max(values)
        if low > 0 and high / low > 16:
            axes.set(xscale="log", xlim=(low / 1.3, high * 1.3))
        else:
            axes.set_xlim(low - ((high - low) * 0.07 or 1), high + ((high - low) * 0.07 or 1))
        labels = [format_count(value) if value >= 1e5 else f"{value:,g}" for value in place]
    else:
        place = {value: float(index) for index, value in enumerate(values)}
        axes.set_xlim(-0.5, len(values) - 0.5)
        labels = [plain(wording.value_text(value), 28) for value in values.values()]
    every = -(-len(place) // _MOST_TICKS)
    slanted: dict[str, Any] = {"rotation": 25, "ha": "right"} if len("".join(labels[::every])) > 44 else {}
    axes.set_xticks(list(place.values())[::every], labels[::every], **slanted)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel({"gpus": "GPUs", "gpu": "GPU"}.get(field, field.replace("_", " ").replace("gpu", "GPU")))
    return place
