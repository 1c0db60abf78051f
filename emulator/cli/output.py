"""What every command prints with."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from emulator.common.errors import InputError
from emulator.common.files import check_writable, is_stream, note_input, write_file
from emulator.common.progress import Progress
from emulator.common.text import printable

_QUIET_SECONDS, _REDRAW_SECONDS = 0.5, 0.1
_NOUNS = {"csv": "table of answers", "html": "page"}
_HINTS = {"timeline": " Open it at https://ui.perfetto.dev.", "schedule": " Use it with --schedule."}


def note(message: str) -> None:
    """Writes a line on stderr, so that stdout stays fit for a pipe."""
    click.echo(printable(message), err=True)


def warn(messages: Iterable[str], kind: str = "warning") -> None:
    for message in dict.fromkeys(messages):
        note(f"{kind}: {message}")


def announce(message: str) -> None:
    """Says on a terminal that a script is starting. A progress bar would slow the script, and mix with its output."""
    if sys.stderr.isatty():
        note(message)


def _draw_bar(description: str, reached: dict[str, Any], over: threading.Event) -> None:
    """The bar appears only once the work has taken a while, so a quick command neither flickers nor loads rich."""
    if over.wait(_QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(description)), total=None)
        while not over.wait(_REDRAW_SECONDS):
            bar.update(task, **reached)


@contextmanager
def progress(description: str) -> Iterator[Progress]:
    """Yields `update(done, total)`. If stderr is a terminal, slow work draws a bar, which pulses until it is told."""
    reached, over = dict[str, float](), threading.Event()
    bar = threading.Thread(target=_draw_bar, args=(description, reached, over), daemon=True)
    if sys.stderr.isatty():
        bar.start()
    try:
        yield lambda done, total: reached.update(completed=done, total=total)
    finally:
        over.set()
        if bar.is_alive():
            bar.join()


class Output:
    """Takes a command's answer to stdout, as text or JSON, and to the files that `paths` names by their kind."""

    def __init__(self, paths: dict[str, str], as_json: bool, force: bool, command_line: str) -> None:
        self.paths, self.as_json, self.force, self.command_line = paths, as_json, force, command_line
        self._written: list[str] = []

    def check(self, *inputs: str) -> None:
        """Refuses bad paths before the work is done. `inputs` are files that the command has yet to read."""
        for path in inputs:
            note_input(path)
        if (plot := self.paths.get("plot")) and not plot.lower().endswith((".png", ".svg", ".pdf")):
            raise InputError("is not a kind of picture that we draw. End it in .png, .svg or .pdf.", plot)
        if self.as_json and "-" in self.paths.values():
            raise InputError("needs standard output to itself. Write the other output to a file.", "--json")
        files = [os.path.realpath(path) for path in self.paths.values() if path == "-" or not is_stream(path)]
        for kind, path in self.paths.items():
            if files.count(os.path.realpath(path)) > 1:
                raise InputError("is named for two outputs. Give each its own file.", path)
            check_writable(path, self.force, _NOUNS.get(kind, kind))

    def write(self, kind: str, make: Callable[[], str | bytes]) -> None:
        """Makes and writes the file of this kind, if one was asked for."""
        if path := self.paths.get(kind):
            with progress(f"Writing {path}"):
                content = make()
            write_file(path, content, self.force)
            self._written.append(f"Wrote {path}.{_HINTS.get(kind, '')}")

    def draw(self, make: Callable[[], Any]) -> None:
        """Writes the plot. `make` gives its figure."""
        from emulator.report.plots.pictures import render

        self.write("plot", lambda: render(make(), self.paths["plot"][-3:].lower()))

    def show(self, data: Callable[[], object], text: Callable[[], str], warnings: Iterable[str] = ()) -> None:
        """Prints the data as JSON, or else the text and the warnings. Then it names the files that were written."""
        with progress("Working out the details"):  # some figures are only simulated when they are read
            shown = msgspec.json.format(msgspec.json.encode(data())).decode() if self.as_json else text()
        click.echo(shown)
        warn(() if self.as_json else warnings)
        for line in self._written:
            note(line)
