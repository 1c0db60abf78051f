"""`make docs`: runs the manual's examples, and rewrites their outputs, the fields' tables and the README's plot.

A page's `sh` and `python` blocks run in order, in this process, in a folder that starts with only a copy of
examples/. An `sh` block holds our commands and `cat > FILE <<'END'`; use `text` for what cannot run here.
A block that opens with `text output` holds what the block before it printed. Slices after those words choose
among its paragraphs: `text output 1:3 -1:`. Name pages to rewrite only those.
"""

from __future__ import annotations

import io
import os
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from emulator.cli.main import run
from emulator.common.files import write_file
from tools.field_tables import field_tables
from tools.pages import DOCS, README, ROOT, with_block

FENCED = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
COMMAND = re.compile(r"(?:gpu-emulator|python -m emulator) (.*)")
PLOT = "scaling.png"
_STEP = re.compile(r"^cat > (\S+) <<'END'\n((?s:.*?))^END$|^(\S.*)$", re.MULTILINE)
_FIGURE = re.compile(r"(\d+(?:,\d{3})*(?:\.\d+)?%?)")
_PADDING = re.compile(r"[ ▏▎▍▌▋▊▉█]+")


def pages() -> list[Path]:
    return [README, *sorted(DOCS.rglob("*.md"))]


def _run_shell(code: str) -> None:
    for name, content, line in _STEP.findall(code.replace("\\\n", "")):
        if name:
            Path(name).write_text(content, encoding="utf-8")
        elif not (command := COMMAND.fullmatch(line)):
            raise ValueError(f"{line!r} is not one of our commands. Put it in a `text` block.")
        else:
            with redirect_stderr(io.StringIO()) as errors:
                status = run(shlex.split(command[1], comments=True))
            if status:
                raise ValueError(f"{line!r} ended with status {status}:\n{errors.getvalue()}")


def _printed(language: str, code: str) -> str:
    with redirect_stdout(io.StringIO()) as printed:
        _run_shell(code) if language == "sh" else exec(code, {"__name__": "__main__"})
    return printed.getvalue()


def _excerpt(printed: str, slices: list[str]) -> str:
    paragraphs, chosen = printed.strip("\n").split("\n\n"), []
    for bounds in slices or [":"]:
        chosen += paragraphs[slice(*(int(end) if end else None for end in bounds.split(":")))]
    if not any(chosen):
        raise ValueError(f"nothing is left of {printed!r} to show.")
    return "\n\n".join(chosen) + "\n"


def _caption(plot: Path, printed: str) -> None:
    """Pixels differ between machines, so the picture carries its figures as text, for the test to compare."""
    notes = PngInfo()
    notes.add_text("Description", printed)
    Image.open(io.BytesIO(plot.read_bytes())).save(plot, pnginfo=notes)


def caption_of(plot: Path) -> str:
    return str(Image.open(io.BytesIO(plot.read_bytes())).info["Description"])


def refreshed(text: str, folder: Path) -> str:
    """The page with today's outputs. What its examples write is left in `folder`."""
    printed = ""

    def block(found: re.Match[str]) -> str:
        nonlocal printed
        words = found[1].split()
        if words in (["sh"], ["python"]):
            printed = _printed(words[0], found[2])
            if f"--plot {PLOT}" in found[2]:
                _caption(Path(PLOT), printed)
        elif words[:2] == ["text", "output"]:
            return f"```{found[1]}\n{_excerpt(printed, words[2:])}```"
        return found[0]

    shutil.copytree(ROOT / "examples", folder / "examples")
    before = Path.cwd()
    os.chdir(folder)
    try:
        text = FENCED.sub(block, text)
    finally:
        os.chdir(before)
    return with_block(text, "fields", field_tables()) if "<!--fields-->" in text else text


def _rounds_alike(one: str, other: str) -> bool:
    if one.isdigit() and len(one) == 1:  # a count, such as a degree of parallelism
        return one == other
    first, second = (float(figure.replace(",", "").rstrip("%")) for figure in (one, other))
    last_digit = 10.0 ** -len(one.rstrip("%").partition(".")[2])
    return abs(first - second) <= max(1.01 * last_digit, 1e-4 * first)


def agrees(line: str, other: str) -> bool:
    """But for last digits, which differ between machines, and the bars and padding that follow from them."""
    ours, theirs = (_FIGURE.split(_PADDING.sub(" ", text).strip()) for text in (line, other))
    return ours[::2] == theirs[::2] and all(map(_rounds_alike, ours[1::2], theirs[1::2]))


def main(names: list[str]) -> None:
    os.environ["MPLBACKEND"] = "agg"
    for page in [Path(name).resolve() for name in names] or pages():
        text = page.read_text(encoding="utf-8")
        with tempfile.TemporaryDirectory() as folder:
            fresh = refreshed(text, Path(folder))
            if page == README:
                write_file(DOCS / PLOT, Path(folder, PLOT).read_bytes(), force=True)
        if fresh != text:
            write_file(page, fresh, force=True)
        print(f"{page.relative_to(ROOT)}: {'unchanged' if fresh == text else 'rewritten'}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
