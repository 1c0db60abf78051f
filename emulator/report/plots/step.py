"""Stacked bars for one step: its phases, and its memory."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from emulator.common.errors import InputError
from emulator.common.units import GIB, format_bytes, format_seconds, time_unit
from emulator.prediction.predict import Prediction
from emulator.report.memory import memory_groups, memory_text
from emulator.report.plots import style
from emulator.report.plots.pictures import plain
from emulator.report.points import Points, any_too_large, point_name, values_of, varied_fields
from emulator.report.wording import in_step_order

MOST_BARS = 24


def stack(
    axes: Axes, bars: Sequence[Mapping[str, float]], fills: Mapping[str, str], unit: float
) -> list[float]:
    """Draws a row for each bar, with its pieces in the order and look of `fills`. Returns where each bar ends."""
    longest, ends = max(sum(bar.values()) for bar in bars) / unit, [0.0] * len(bars)
    for name, fill in fills.items():
        widths = [bar.get(name, 0.0) / unit for bar in bars]
        label = plain(name).removeprefix("the ") if max(widths) > style.VISIBLE * longest else None
        axes.barh(range(len(bars)), widths, 0.72, ends, label=label, **style.fill_style(fill))
        ends = [start + width for start, width in zip(ends, widths, strict=True)]
    return ends


def draw_phases(axes: Axes, points: Points, legend_columns: int = 4) -> None:
    """Draws a bar for each prediction, split along the step's critical path."""
    shown = points[:MOST_BARS]
    varied = sorted(varied_fields(points) or ["gpus"], key=lambda name: name == "gpus")
    unit, length = time_unit(slowest := max(point.step_seconds for point in shown))
    bars = [{name: phase.seconds for name, phase in point.phases.items()} for point in shown]
    phases = in_step_order(name for bar in bars for name in bar)
    ends = stack(axes, bars, {name: name for name in phases}, length)
    for row, point in enumerate(shown):
        words = format_seconds(point.step_seconds, slowest) + ", does not fit" * (point.fits_memory is False)
        axes.annotate(words, (ends[row], row), (4, 0), textcoords="offset points", va="center", fontsize=9)
    style.name_rows(axes, [plain(point_name(point, varied)) for point in shown])
    room = 1.3 if any_too_large(shown) else 1.14
    unequal = "; steps differ in size" * (len(values_of(shown, "global_batch")) > 1)
    axes.set(xlim=(0, max(ends) * room), xlabel=f"critical path ({unit}){unequal}")
    left_out = f", first {len(shown)} of {len(points):,} points" * (len(points) > MOST_BARS)
    style.tidy(axes, f"Where a step goes{left_out}", grid="x")
    style.legend_below(axes, legend_columns)


def draw_memory(axes: Axes, answer: Prediction) -> None:
    """Draws a bar for each run of GPUs, or of a pipeline's stages, that hold the same."""
    if not answer.memory_parts or not answer.memory_bytes:
        raise InputError(f"there is no memory to draw. It is {memory_text(answer)}.")
    groups, capacity = memory_groups(answer, MOST_BARS), (answer.memory_capacity_bytes or 0) / GIB
    parts = {part: part for held in groups.values() for part in held}
    longest = max(stack(axes, list(groups.values()), parts, GIB)) or 1.0
    style.name_rows(axes, [f"{name}: {format_bytes(sum(held.values()))}" for name, held in groups.items()])
    if 0 < capacity < 4 * longest:  # further out, the line would squeeze the bars to nothing
        axes.axvline(capacity, color=style.INK, linestyle="--", linewidth=1.2, label="capacity", zorder=3)
        longest = max(longest, capacity)
    axes.set(xlim=(0, longest * 1.05), xlabel="peak allocated (GiB)")
    style.tidy(axes, "Memory" + f", of {format_bytes(capacity * GIB)} per GPU" * bool(capacity), grid="x")
    style.legend_below(axes, 2)
