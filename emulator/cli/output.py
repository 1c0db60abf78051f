"""What every command prints with."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import click
import msgspec

from emulator.common.text import printable

_QUIET_SECONDS, _REDRAW_SECONDS = 0.5, 0.1

json_option = click.option("--json", "as_json", is_flag=True, help="Write only JSON, in seconds and bytes.")
force_option = click.option("--force", is_flag=True, help="Let the outputs replace existing files.")


def print_json(data: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(data), indent=2).decode())


def note(message: str) -> None:
    """A line on stderr, so that stdout stays fit for a pipe."""
    click.echo(printable(message), err=True)


def warn(messages: Iterable[str]) -> None:
    for message in dict.fromkeys(messages):
        note(f"warning: {message}")


class _Bar(threading.Thread):
    """Appears only once the work has taken a while, so a quick command neither flickers nor loads rich."""

    def __init__(self, description: str) -> None:
        super().__init__(daemon=True)
        self.description, self.over = description, threading.Event()
        self.reached: tuple[float, float | None] = 0, None

    def update(self, done: float, total: float) -> None:
        self.reached = done, total

    def run(self) -> None:
        if self.over.wait(_QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(printable(self.description)), total=None)
            while not self.over.wait(_REDRAW_SECONDS):
                done, total = self.reached
                bar.update(task, completed=done, total=total)


@contextmanager
def progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yields `update(done, total)`. If stderr is a terminal, slow work draws a bar, which pulses until it is told."""
    bar = _Bar(description)
    if sys.stderr.isatty():
        bar.start()
    try:
        yield bar.update
    finally:
        bar.over.set()
        if bar.is_alive():
            bar.join()
