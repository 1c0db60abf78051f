"""`trace show`: what a trace holds, and where its step goes."""

from __future__ import annotations

import os

import click

from emulator.cli.output import json_option, print_json, warn
from emulator.cli.trace.importer import import_files, import_options
from emulator.common.errors import InputError
from emulator.common.files import rereadable
from emulator.trace.schema import Trace


def _open(files: tuple[str, ...], lacking: dict[str, str | None]) -> Trace:
    from emulator.models.builtin import load_builtin
    from emulator.models.decoders.names import named_trace
    from emulator.trace.file import is_our_trace, read_trace

    files = tuple(map(rereadable, files))
    path = files[0]
    is_name = not os.path.exists(path) and not any(mark in path for mark in ("/", os.sep, ".json", ".gz"))
    if len(files) > 1 or not (is_name or (os.path.isfile(path) and is_our_trace(path))):
        return import_files(files, **lacking)
    for name, value in lacking.items():
        if value is not None:
            raise InputError("only applies to profiler files. Leave it out.", f"--{name.replace('_', '-')}")
    return named_trace(path) or load_builtin(path) if is_name else read_trace(path)


@click.command("show")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--layers", type=click.IntRange(min=0), default=10, metavar="N", help="Layers to list.  [default: 10]"
)
@import_options
@json_option
def command(files: tuple[str, ...], layers: int, as_json: bool, **lacking: str | None) -> None:
    """Show what a trace holds and where its step goes.

    FILE is a trace of ours, torch.profiler files as they are, or the name of a built-in model.

    \b
    Examples:
      gpu-emulator trace show mine.json.gz
      gpu-emulator trace show profile.pt.trace.json --json
      gpu-emulator trace show resnet50 --layers 20
    """
    from emulator.report.text.trace import format_trace
    from emulator.studies.trace_summary import summarize

    summary = summarize(_open(files, lacking), layers)
    if as_json:
        print_json(summary)
    else:
        click.echo(format_trace(summary))
        warn(summary.warnings)
