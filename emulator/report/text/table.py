"""Paragraphs and plain aligned tables for the terminal."""

from collections.abc import Iterable, Sequence

from emulator.common.text import printable

Table = tuple[list[list[str]], str]
"""It has rows, of which the first is the header, and the columns' alignment."""
_BAR_WIDTH = 24


def paragraphs(*blocks: str | Iterable[str]) -> str:
    """Sets a blank line between blocks, each a text or its lines. What is empty is left out."""
    texts = (block if isinstance(block, str) else "\n".join(filter(None, block)) for block in blocks)
    return "\n\n".join(filter(None, texts))


def bar(share: float, least: str = "▏") -> str:
    """Gives a cell that shows `share` of the full width, or `least` where that rounds to nothing."""
    full, half = divmod(round(2 * _BAR_WIDTH * min(1.0, share)), 2)
    return "█" * full + "▌" * half or least


def format_table(rows: Sequence[Sequence[object]], align: str) -> str:
    """`align` has an `l` or `r` per column. Cells are text, never markup or control codes."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if side == "l" else cell.rjust(width)
            for cell, width, side in zip(row, widths, align, strict=True)
        ).rstrip()
        for row in cells
    )
