"""Scaling curves. Importing this loads matplotlib."""

from __future__ import annotations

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
from emulator.report import rates, wording
from emulator.report.plots import style
from emulator.report.plots.step import MOST_BARS, draw_phases

MEASURES = {
    "epoch": "Epoch time (lower is better)",
    "step": "Step time (lower is better)",
    "throughput": "Throughput (higher is better)",
    "speedup": "Speedup over one GPU",
    "mfu": "MFU (higher is better)",
}
_HOLLOW: dict[str, Any] = {"fillstyle": "none", "markersize": 9, "linestyle": ""}
_MOST_TICKS = 12


def measures_of(predictions: Sequence[Prediction]) -> list[str]:
    """The two curves that say most. Steps of different sizes do not compare, so throughput stands in for them."""
    measures = ["throughput"]
    if all(each.epoch_seconds for each in predictions):
        measures.insert(0, "epoch")
    elif len({each.scenario["global_batch"] for each in predictions}) == 1 and not rates.in_tokens(
        *predictions
    ):
        measures.insert(0, "step")
    if any(each.scenario["gpus"] > 1 for each in predictions) and all(each.speedup for each in predictions):
        measures.insert(1, "speedup")
    elif rates.in_tokens(*predictions) and all(each.mfu for each in predictions):
        measures.insert(1, "mfu")
    return [*measures, "step"][:2]


def scaling_figure(predictions: Sequence[Prediction]) -> Figure:
    """Time and speedup against GPU count (or whatever else was varied), above each point's phases."""
    lines = min(len(_series(predictions)[1]), style.MOST_SERIES)
    heights = [3.7 + 0.2 * (lines // 4), 1.4 + 0.24 * min(len(predictions), MOST_BARS)]
    figure = style.new_figure(11, sum(heights) + 0.5, wording.shared_title(predictions))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    handles: dict[str, Any] = {}
    for axes, measure in zip(top.subplots(1, 2), measures_of(predictions), strict=True):
        handles |= {str(each.get_label()): each for each in _draw_curves(axes, predictions, measure)}
    columns = max(1, min(6, 125 // (10 + max(map(len, handles)))))
    top.legend(handles=list(handles.values()), loc="outside lower center", ncols=columns, frameon=False)
    draw_phases(bottom.subplots(), predictions, legend_columns=8)
    return figure


def draw_scaling(axes: Axes, predictions: Sequence[Prediction], measure: str) -> None:
    """One panel, with its own legend."""
    handles = _draw_curves(axes, predictions, measure)
    longest = max(len(str(each.get_label())) for each in handles)
    style.legend_below(axes, 3 if longest < 14 else 2 if longest < 26 else 1, handles)


def _series(predictions: Sequence[Prediction]) -> tuple[str, dict[str, list[Prediction]]]:
    """The field along the x axis, and the points of each line by its name."""
    varied = wording.varied_fields(predictions)

    def values(name: str) -> set[Any]:
        return {each.scenario[name] for each in predictions}

    def lines(names: Sequence[str]) -> dict[str, list[Prediction]]:
        grouped: dict[str, list[Prediction]] = {}
        for each in predictions:
            grouped.setdefault(wording.point_name(each, names), []).append(each)
        return grouped

    if len(values("gpus")) == 1 and varied:
        across = max(varied, key=lambda name: (_are_numbers(values(name)), len(values(name))))
        return across, lines([name for name in varied if name != across])
    # Node counts that only follow the GPU count belong on one line.
    joined = lines([name for name in varied if name not in ("gpus", "nodes", "gpus_per_node")])
    if all(len({p.scenario["gpus"] for p in line}) == len(line) for line in joined.values()):
        return "gpus", joined
    return "gpus", lines([name for name in varied if name != "gpus"])


def _are_numbers(values: Any) -> bool:
    return all(type(each) in (int, float) for each in values)


def _estimate(p: Prediction, measure: str, work: str) -> tuple[float, float, float]:
    """The figure, and the ends of its interval."""
    if measure == "speedup":
        if not (p.speedup and p.speedup_low and p.speedup_high):
            raise InputError(
                "there is no speedup to draw: one GPU cannot hold the model. Draw the throughput."
            )
        return p.speedup, p.speedup_low, p.speedup_high
    low, high = p.step_seconds_low / p.step_seconds, p.step_seconds_high / p.step_seconds
    if measure == "mfu" and not p.mfu:
        raise InputError("there is no MFU to draw: it is for transformers. Draw the throughput.")
    if measure in ("throughput", "mfu"):
        rate = 100 * (p.mfu or 0) if measure == "mfu" else rates.throughput(p, work)
        return rate, rate / high, rate / low
    seconds = p.step_seconds if measure == "step" else p.epoch_seconds
    if seconds is None:
        raise InputError("there is no epoch to draw. Add samples, tokens or dataset, or draw the step.")
    return seconds, seconds * low, seconds * high


def _draw_curves(axes: Axes, predictions: Sequence[Prediction], measure: str) -> list[Line2D]:
    """Returns the legend's entries."""
    across, series = _series(predictions)
    shown = list(series.items())[: style.MOST_SERIES]
    points = [p for _, line in shown for p in line]
    place = _place_ticks(axes, across, {p.scenario[across]: wording.asked_value(p, across) for p in points})
    work, heading = rates.work_unit(points), MEASURES[measure]
    labels = {"speedup": "speedup (×)", "throughput": f"{work} per second", "mfu": "share of the peak (%)"}
    label, length = labels.get(measure), 1.0
    if label is None:
        period = rates.period_name(*points) if measure == "epoch" else measure
        unit, length = time_unit(max(_estimate(p, measure, work)[0] for p in points))
        label, heading = f"{period} time ({unit})", heading.replace("Epoch", period.title())
    handles, extent = [], []
    for index, (name, line) in enumerate(shown):
        line = sorted(line, key=lambda p: place[p.scenario[across]])
        x = [place[p.scenario[across]] for p in line]
        y, low, high = ([_estimate(p, measure, work)[i] / length for p in line] for i in range(3))
        look = style.line_style(index, joined=_are_numbers(place))
        # Lines stand a little apart, or their intervals would hide one another.
        shift = min(4, 24 / len(shown)) * (index - (len(shown) - 1) / 2)
        apart = offset_copy(axes.transData, axes.figure, x=shift, units="points")  # type: ignore[arg-type]
        fits, name = [p.fits_memory is not False for p in line], style.plain(name or "predicted", 60)
        handles += axes.plot(x, y, label=name, transform=apart, markevery=fits, **look)
        axes.vlines(x, low, high, color=look["color"], linewidth=1.1, alpha=0.55, transform=apart)
        if over := [(at, value) for at, value, fit in zip(x, y, fits, strict=True) if not fit]:
            axes.plot(*zip(*over, strict=True), transform=apart, **look | _HOLLOW)
        extent += [*low, *high]
    counts = sorted({p.scenario["gpus"] for p in points})
    if measure == "speedup" and (across == "gpus" or len(counts) == 1):
        ends = counts if across == "gpus" else axes.get_xlim()
        ideal = counts if across == "gpus" else counts * 2
        handles += axes.plot(ends, ideal, label="ideal", **style.IDEAL)
        extent += counts
    handles.append(Line2D([], [], color=style.GREY, marker="|", markersize=13, ls="", label="90% interval"))
    if any(p.fits_memory is False for p in points):
        handles.append(
            Line2D([], [], label="hollow: does not fit in memory", color=style.GREY, marker="o", **_HOLLOW)
        )
    logarithmic = axes.get_xscale() == "log" and across == "gpus"
    style.scale_to(axes, "y", extent, widest=8 if logarithmic else 40)
    axes.set_ylabel(label)
    left_out = f", first {len(shown)} of {len(series):,} lines" if len(series) > len(shown) else ""
    style.tidy(axes, heading + left_out)
    return handles


def _place_ticks(axes: Axes, field: str, values: dict[Any, object]) -> dict[Any, float]:
    """Sets up the x axis for `values`, each with its name, and returns where each stands on it."""
    if _are_numbers(values):
        place = {each: float(each) for each in sorted(values)}
        low, high = min(values), max(values)
        if low > 0 and high / low > 16:
            axes.set(xscale="log", xlim=(low / 1.3, high * 1.3))
        else:
            axes.set_xlim(low - ((high - low) * 0.07 or 1), high + ((high - low) * 0.07 or 1))
        labels = [format_count(each) if each >= 1e5 else f"{each:,g}" for each in place]
    else:
        place = {each: float(index) for index, each in enumerate(values)}
        axes.set_xlim(-0.5, len(values) - 0.5)
        labels = [style.plain(wording.value_text(each), 28) for each in values.values()]
    every = -(-len(place) // _MOST_TICKS)
    slanted: dict[str, Any] = {"rotation": 25, "ha": "right"} if len("".join(labels[::every])) > 44 else {}
    axes.set_xticks(list(place.values())[::every], labels[::every], **slanted)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel({"gpus": "GPUs", "gpu": "GPU"}.get(field, field.replace("_", " ").replace("gpu", "GPU")))
    return place
