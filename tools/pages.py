"""Blocks of the manual that a command writes. Each stands between `<!--NAME-->` and `<!--/NAME-->`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from emulator.common.files import write_file

ROOT = Path(__file__).resolve().parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"


def with_block(text: str, name: str, body: str) -> str:
    opening, closing = f"<!--{name}-->", f"<!--/{name}-->"
    start, end = text.find(opening), text.find(closing)
    if text.count(opening) != 1 or text.count(closing) != 1 or end < start:
        raise ValueError(f"the page needs one {opening}, and one {closing} after it.")
    return f"{text[:start]}{opening}\n\n{body.strip()}\n\n{text[end:]}"


def write_block(page: Path, name: str, body: str) -> None:
    write_file(page, with_block(page.read_text(encoding="utf-8"), name, body), force=True)


def markdown_table(rows: Sequence[Sequence[str]], align: str) -> str:
    """The first row is the header. `align` has an l or an r for each column."""
    header, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    return "\n".join([header, "|" + "".join({"l": "---|", "r": "--:|"}[side] for side in align), *body])
