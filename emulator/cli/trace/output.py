"""What the commands that make a trace print."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

import click

from emulator.cli.output import note, print_json, warn
from emulator.common.errors import InputError
from emulator.common.files import is_stream
from emulator.scenario.fields import flag, make_scenario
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
    note(written(trace, output))


def written(trace: Trace, output: str, **fields: object) -> str:
    """With a command to try next. `fields` are what the trace itself does not say."""
    if is_stream(output):
        return f"Wrote {output}."
    if trace.gpu == "cpu":
        fields = {"gpu": "a100", **fields}
    if trace.world_size == 1:
        fields.setdefault("strategy", "ddp")
    path = shlex.quote(f"./{output}" if output.startswith("-") else output)
    more = next((count for count in (4, 8) if count > trace.world_size), trace.world_size)
    for asked in ({**fields, "gpus": more}, {"gpus": trace.world_size}):
        if _is_answered(trace, asked):
            flags = " ".join(f"{flag(name)} {_spelled(value)}" for name, value in asked.items())
            return f"Wrote {output}. Next: gpu-emulator predict --trace {path} {flags}"
    return f"Wrote {output}. Next: gpu-emulator trace show {path}"


def _spelled(value: object) -> str:
    return "yes" if value is True else "no" if value is False else shlex.quote(str(value))


def _is_answered(trace: Trace, fields: Mapping[str, object]) -> bool:
    """A trace without parameters, or of a model that is split, cannot be put on any number of GPUs."""
    from emulator.prediction.resolve import resolve

    try:
        resolve(make_scenario(fields).but(trace=trace))
    except InputError:
        return False
    return True
