"""Makes figures and turns them into files, with users' text in whichever font can draw it."""

import io
import textwrap
import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from emulator.common.text import printable

_NOT_FOR_TEXT = ("Last Resort", "STIXNonUnicode", "STIXSize", "cm")


@cache
def _family_with(character: str) -> str | None:
    """Names an installed font that has the character: nothing if the usual one does, and None if none does."""
    if get_font(findfont(FontProperties())).get_char_index(ord(character)):
        return ""
    for font in sorted(fontManager.ttflist, key=lambda font: (font.name, font.fname)):
        if font.style == "normal" and font.weight == 400 and not font.name.startswith(_NOT_FOR_TEXT):
            with suppress(OSError, RuntimeError):
                if get_font(font.fname).get_char_index(ord(character)):
                    return font.name
    return None


def plain(text: object, longest: int = 48) -> str:
    """Gives users' text as matplotlib must get it: `$` would start a formula, and `_` hides a legend entry."""
    line = printable(text)
    if len(line) > longest:
        line = f"{line[: longest // 3]}…{line[-(longest - longest // 3 - 1) :]}"
    # A character that no font has would be a box like any other. Its code keeps labels apart.
    line = "".join(
        letter if letter.isascii() or _family_with(letter) is not None else f"[{ord(letter):X}]"
        for letter in unicodedata.normalize("NFC", line)
    )
    return " " * line.startswith("_") + line.replace("$", r"\$")


def new_figure(width: float, height: float, title: str = "") -> Figure:
    """It is not pyplot's, so no display is needed and nothing is left open."""
    figure = Figure(figsize=(width, height), layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.07))
    if title:
        figure.suptitle(textwrap.fill(plain(title, 300), int(11 * width)), fontsize=11.5)
    return figure


def render(figure: Figure, kind: str) -> bytes:
    """`kind` is png, svg or pdf. The same figure gives the same bytes."""
    for text in figure.findobj(Text):
        families = {_family_with(letter) for letter in text.get_text() if not letter.isascii()}
        if others := sorted(filter(None, families)):
            text.set_fontfamily([*text.get_fontfamily(), *others])
    picture = io.BytesIO()
    creator = "Drawn by gpu-emulator"  # by which a later run knows that it may replace the file
    metadata: dict[str, str | None] = {"Creator": creator}
    if kind != "png":
        metadata["Date" if kind == "svg" else "CreationDate"] = None
    with rc_context({"svg.hashsalt": "", "hatch.linewidth": 0.5}):
        box = "tight" if kind == "svg" else None  # a page's narrow chart grows to hold its title and legend
        figure.savefig(picture, format=kind, dpi=120, metadata=metadata, bbox_inches=box)
    return picture.getvalue()
