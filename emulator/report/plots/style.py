"""What every plot shares. Nothing is told apart by hue alone, so plots survive greyscale and colour blindness."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import offset_copy

INK, GREY = "#1b1f24", "#6a737d"
# The hues are Okabe and Ito's.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^Dv*P<>ph8"
_DASHES = ("-", "--", "-.", (0, (7, 2)), (0, (5, 1, 1, 1, 1, 1)))
IDEAL: dict[str, Any] = {"color": "#d0d4d9", "linewidth": 6, "solid_capstyle": "butt", "zorder": 1}
"""The ideal is a broad pale band. Every series is a thin line in colour, with markers."""
MOST_SERIES = len(_MARKERS)
VISIBLE = 0.003
"""A piece that takes less than this share of an axis cannot be seen."""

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
    """Gives the look of a phase or a part of memory."""
    colour, hatch = _FILLS.get(name, ("#ffffff", "xx"))
    return {"facecolor": colour, "hatch": hatch, "edgecolor": "#333333", "linewidth": 0.4}


def name_rows(axes: Axes, names: Sequence[str], margin: float = 0.6) -> None:
    """Labels rows that lie one apart, from the top down."""
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_ylim(len(names) - 1 + margin, -margin)
    axes.tick_params(axis="y", length=0)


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
    """Starts the axis at zero if that shows every value, or else makes it logarithmic."""
    axis = axes.xaxis if side == "x" else axes.yaxis
    low, high = min(values), max(values)
    if low > 0 and high / low > widest:
        axes.set(**{f"{side}scale": "log", f"{side}lim": (low / 1.3, high * 1.3)})
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
        axis.set_minor_formatter(NullFormatter())
    else:
        axes.set(**{f"{side}lim": (0, high * 1.08 or 1)})
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
