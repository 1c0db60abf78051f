"""What every command prints with."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import click
import msgspec

from emulator.common.text import printable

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


@contextmanager
def progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yields `update(done, total)`, which draws a bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(description)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
