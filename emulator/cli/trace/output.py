"""What the commands that make a trace print."""

from __future__ import annotations

import shlex

import click

from emulator.cli.output import note, print_json, warn
from emulator.trace.schema import Trace


def announce(trace: Trace, output: str, as_json: bool) -> None:
    """Says what is in a trace that has just been written, and what to do with it."""
    from emulator.report.text.trace import format_recorded
    from emulator.studies.trace_summary import summarize

    if as_json:
        print_json(summarize(trace))
        return
    click.echo(format_recorded(summarize(trace)))
    warn(trace.warnings)
    note(f"Wrote {output}. Next: gpu-emulator predict --trace {shlex.quote(output)} --gpus 4")
