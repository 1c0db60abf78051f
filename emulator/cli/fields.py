"""The scenario's fields as flags, which every command that takes a scenario shares."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from typing import Any

import click

from emulator.cli.help import BriefCommand
from emulator.cli.output import progress
from emulator.common.errors import InputError
from emulator.common.files import check_writable, is_stream
from emulator.scenario.fields import FIELDS, Scenario, field_name, flag, parse_changes
from emulator.scenario.sources import trace_of
from emulator.studies.sweep import method_choices

html_option = click.option("--html", metavar="FILE", help="Write a self-contained page to share.")

launch_option = click.option(
    "--launch", multiple=True, metavar="FILE", help="Your training tool's own configuration. Repeatable."
)


class FieldOption(click.Option):
    """Gathers every use, so that a flag given twice is noticed."""

    def __init__(self, name: str) -> None:
        about = FIELDS[name].metadata
        # A yes-or-no flag on its own means yes.
        bare: dict[str, Any] = (
            {"is_flag": False, "flag_value": "yes"} if about["kind"].metavar == "yes|no" else {}
        )
        super().__init__(
            [flag(name)], metavar=about["kind"].metavar, help=about["help"], multiple=True, **bare
        )
        self.group: str = about["group"]


def _refuse_batch_size(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None and not ctx.resilient_parsing:
        try:
            field_name("batch_size")
        except InputError as error:
            raise error.at("--batch-size") from None


class ScenarioCommand(BriefCommand):
    """A command that also takes the scenario's fields."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        taken = {option.name for option in self.params}
        self.params += [FieldOption(name) for name in FIELDS if name not in taken]
        self.params.append(
            click.Option(
                ["--batch-size", "--batch"], hidden=True, expose_value=False, callback=_refuse_batch_size
            )
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command_line"] = shlex.join(["gpu-emulator", self.name or "", *args])
        return super().parse_args(ctx, args)


def command_line() -> str:
    """The running command, as it was typed."""
    return str(click.get_current_context().meta["command_line"])


def check_outputs(
    force: bool,
    *,
    timeline: str | None = None,
    csv: str | None = None,
    html: str | None = None,
    plot: str | None = None,
) -> list[str]:
    """Refuses bad paths for reports before the work is done. Returns those that were given."""
    kinds = {"plot": plot, "timeline": timeline, "table of answers": csv, "page": html}
    given = {kind: path for kind, path in kinds.items() if path}
    if plot:
        from emulator.report.plots.pictures import plot_format

        plot_format(plot)
    if "-" in given.values() and click.get_current_context().params.get("as_json"):
        raise InputError("needs standard output to itself. Write the other output to a file.", "--json")
    files = [os.path.realpath(path) for path in given.values() if path == "-" or not is_stream(path)]
    for kind, path in given.items():
        if files.count(os.path.realpath(path)) > 1:
            raise InputError("is named for two outputs. Give each its own file.", path)
        check_writable(path, force, kind)
    return list(given.values())


def read_traces(scenarios: Iterable[Scenario]) -> None:
    """Reads their trace files now, under a progress bar: a profiler's can take minutes. They stay cached."""
    for scenario in {
        scenario.trace: scenario for scenario in scenarios if isinstance(scenario.trace, str)
    }.values():
        with progress(f"Reading {scenario.trace}") as update:
            trace_of(scenario, update)


def flag_values(flags: dict[str, tuple[str, ...]], lists: bool = False) -> dict[str, object]:
    """The flags that were given, as text. With `lists`, repeating a flag adds to its list."""
    values: dict[str, object] = {}
    for name, uses in flags.items():
        if name == "method" and uses:
            values[name] = method_choices(uses) if lists else uses
        elif len(set(uses)) > 1 and not lists:
            raise InputError("is given twice, with different values. Keep one.", flag(name))
        elif uses:
            values[name] = ", ".join(dict.fromkeys(uses))
    return values


def parse_assignments(assignments: Iterable[str], option: str) -> dict[str, Any]:
    """`FIELD=VALUE` pairs. An empty value goes back to the default."""
    try:
        return parse_changes(map(_assignment, assignments))
    except InputError as error:
        raise error.at(option) from None


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} has no value. Write FIELD=VALUE, like gpus=1.")
    return key, value
