"""Labels in scripts that the plots' font lacks."""

from __future__ import annotations

import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

_NOT_FOR_TEXT = ("Last Resort", "STIXNonUnicode", "STIXSize", "cm")


@cache
def _family_with(character: str) -> str | None:
    """An installed font that has the character: empty if the usual one does, and None if none does."""
    if get_font(findfont(FontProperties())).get_char_index(ord(character)):
        return ""
    for font in sorted(fontManager.ttflist, key=lambda each: (each.name, each.fname)):
        if font.style == "normal" and font.weight == 400 and not font.name.startswith(_NOT_FOR_TEXT):
            with suppress(OSError, RuntimeError):
                if get_font(font.fname).get_char_index(ord(character)):
                    return font.name
    return None


def drawable(text: str) -> str:
    """A character that no font has would be a box like any other. Its code keeps labels apart."""
    return "".join(
        each if each.isascii() or _family_with(each) is not None else f"[{ord(each):X}]"
        for each in unicodedata.normalize("NFC", text)
    )


def add_fallbacks(figure: Figure) -> None:
    for text in figure.findobj(Text):
        families = {_family_with(each) for each in text.get_text() if not each.isascii()}
        if others := sorted(filter(None, families)):
            text.set_fontfamily([*text.get_fontfamily(), *others])
