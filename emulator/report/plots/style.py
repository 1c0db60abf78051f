"""What every plot shares. Nothing is told apart by hue alone, so plots survive greyscale and colour blindness."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import offset_copy

from emulator.common.text import printable
from emulator.report.plots.fonts import drawable

INK, GREY = "#1b1f24", "#6a737d"
# The hues are Okabe and Ito's.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^Dv*P<>ph8"
_DASHES = ("-", "--", "-.", (0, (7, 2)), (0, (5, 1, 1, 1, 1, 1)))
IDEAL: dict[str, Any] = {"color": "#d0d4d9", "linewidth": 6, "solid_capstyle": "butt", "zorder": 1}
"""A broad pale band. Every series is a thin line in colour, with markers."""
MOST_SERIES = len(_MARKERS)

# Compute is plain, in three shades; whatever moves data is hatched.
_FILLS = {
    "forward": ("#56b4e9", ""),
    "backward": ("#005a8f", ""),
    "optimizer": ("#f7f0a0", ""),
    "loss": ("#000000", ""),
    "load": ("#d9d9d9", "||"),
    "scatter": ("#f0c05a", "////"),
    "replicate": ("#e0a5c6", "xxxx"),
    "gather": ("#ffffff", "||||"),
    "reduce": ("#5cc8a8", "\\\\\\\\"),
    "allreduce": ("#ee8a45", "----"),
    "allgather": ("#c7b8ea", "++"),
    "reduce-scatter": ("#b5d98a", "//"),
    "tensor-parallel": ("#f0c05a", "\\\\"),
    "context-parallel": ("#e0a5c6", "oo"),
    "expert-parallel": ("#5cc8a8", "xxx"),
    "send": ("#d55e00", "|||"),
    "bubble": ("#ececec", ""),
    "offload": ("#c9a27e", "..."),
    "gathered weights": ("#e0a5c6", "xxxx"),
    "activations": ("#56b4e9", ""),
    "weights": ("#005a8f", ""),
    "gradients": ("#5cc8a8", "\\\\\\\\"),
    "buckets": ("#e0a5c6", "xxxx"),
    "gathered": ("#f0c05a", "////"),
}


def line_style(index: int, joined: bool = True) -> dict[str, Any]:
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)] if joined else "",
    }


def fill_style(name: str) -> dict[str, Any]:
    """For a phase or a part of memory."""
    colour, hatch = _FILLS.get(name, ("#ffffff", "xx"))
    return {"facecolor": colour, "hatch": hatch, "edgecolor": "#333333", "linewidth": 0.4}


def plain(text: object, longest: int = 48) -> str:
    """Users' text as matplotlib must get it: `$` would start a formula, and `_` hides a legend entry."""
    line = printable(text)
    if len(line) > longest:
        line = f"{line[: longest // 3]}…{line[-(longest - longest // 3 - 1) :]}"
    return (" " if line.startswith("_") else "") + drawable(line).replace("$", r"\$")


def new_figure(width: float, height: float, title: str = "") -> Figure:
    """Not pyplot's, so no display is needed and nothing is left open."""
    figure = Figure(figsize=(width, height), layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.07))
    if title:
        figure.suptitle(textwrap.fill(plain(title, 300), int(11 * width)), fontsize=11.5)
    return figure


def tidy(axes: Axes, title: str, grid: Any = "both") -> None:
    axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, alpha=0.25)
    axes.set_axisbelow(True)


def legend_below(axes: Axes, columns: int, handles: Sequence[Any] | None = None) -> None:
    below = offset_copy(axes.transAxes, axes.figure, y=-34, units="points")  # type: ignore[arg-type]
    axes.legend(
        handles=handles or axes.get_legend_handles_labels()[0],
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=columns,
        frameon=False,
        fontsize=9,
        columnspacing=1.2,
        handleheight=1.1,
    )


def scale_to(axes: Axes, side: str, values: Sequence[float], widest: float = 25) -> None:
    """From zero if that shows every value, else logarithmic; with plain figures either way."""
    axis = axes.xaxis if side == "x" else axes.yaxis
    low, high = min(values), max(values)
    if low > 0 and high / low > widest:
        axes.set(**{f"{side}scale": "log", f"{side}lim": (low / 1.3, high * 1.3)})
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
        axis.set_minor_formatter(NullFormatter())
    else:
        axes.set(**{f"{side}lim": (0, high * 1.08 or 1)})
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
