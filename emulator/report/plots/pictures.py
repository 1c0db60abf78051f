"""Saves figures. Importing this loads no matplotlib, so a path can be checked before any work is done."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING

from emulator.common.errors import InputError
from emulator.common.files import PathLike, write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()[1:]
    if suffix not in ("png", "svg", "pdf"):
        raise InputError("is not a kind of picture that we draw. End it in .png, .svg or .pdf.", str(path))
    return suffix


def render(figure: Figure, kind: str) -> bytes:
    """The same figure gives the same bytes."""
    import matplotlib

    from emulator.report.plots.fonts import add_fallbacks

    add_fallbacks(figure)
    picture = io.BytesIO()
    creator = "Drawn by gpu-emulator"  # by which a later run knows that it may replace the file
    metadata: dict[str, str | None] = {"Creator": creator}
    if kind != "png":
        metadata["Date" if kind == "svg" else "CreationDate"] = None
    with matplotlib.rc_context({"svg.hashsalt": "", "hatch.linewidth": 0.5}):
        box = "tight" if kind == "svg" else None  # a page's narrow chart grows to hold its title and legend
        figure.savefig(picture, format=kind, dpi=120, metadata=metadata, bbox_inches=box)
    return picture.getvalue()


def save_figure(figure: Figure, path: PathLike, force: bool = False) -> None:
    """As PNG, SVG or PDF, by the path's ending."""
    write_file(path, render(figure, plot_format(path)), force)
