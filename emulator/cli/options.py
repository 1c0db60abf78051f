"""The flags that commands share, and the kinds of command that add and gather them."""

import shlex
from collections.abc import Callable, Iterable
from typing import Any

import click

from emulator.cli.help import BriefCommand
from emulator.cli.output import Output, progress
from emulator.common.errors import InputError, blaming
from emulator.scenario.fields import FIELDS, Scenario, flag
from emulator.scenario.parsing import field_name, parse_changes
from emulator.scenario.sources import trace_of

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
Flags = tuple[str, ...]
"""These are the values of a flag that may be repeated."""


def option(
    flags: str, metavar: str, text: str, read: Callable[[Any], object] | None = None, **more: Any
) -> Decorator:
    """Declares a flag that takes a value. `read` converts the value, and its errors then name the flag."""

    def callback(context: click.Context, parameter: click.Parameter, value: object) -> object:
        with blaming(parameter.opts[-1]):
            return read(value) if read and value is not None else value

    return click.option(*flags.split(), metavar=metavar, help=text, callback=callback, **more)


def _assignments(texts: Flags) -> dict[str, Any]:
    """Reads `FIELD=VALUE` pairs. An empty value goes back to the default."""
    if bare := [text for text in texts if "=" not in text]:
        raise InputError(f"{bare[0]!r} has no value. Write FIELD=VALUE, like gpus=1.")
    return parse_changes(text.partition("=")[::2] for text in texts)


class FieldOption(click.Option):
    """Sets a scenario's field. It gathers every use, so that a flag given twice is noticed."""

    def __init__(self, name: str) -> None:
        about = FIELDS[name].metadata
        metavar, self.group = about["kind"].metavar, about["group"]
        bare: dict[str, Any] = {"is_flag": False, "flag_value": "yes"} if metavar == "yes|no" else {}
        super().__init__([flag(name)], metavar=metavar, help=about["help"], multiple=True, **bare)


def file_option(kind: str, metavar: str, text: str, flags: str = "") -> Decorator:
    """Declares a file that the command writes. `Command` gathers each parameter named `*_path` into `out`."""
    return option(f"{flags or '--' + kind} {kind}_path", metavar, text)


def changes_option(flags: str, text: str) -> Decorator:
    return option(flags, "FIELD=VALUE", text, _assignments, multiple=True)


html_option = file_option("html", "FILE", "Write a self-contained page to share.")
launch_option = option(
    "--launch", "FILE", "Your training tool's own configuration. Repeatable.", multiple=True
)


class Command(BriefCommand):
    """Adds --json, and --force if it writes files. Its function gets those and the files as one `out`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.files = [name for param in self.params if (name := str(param.name)).endswith("_path")]
        if self.files:
            click.option("--force", is_flag=True, help="Let the outputs replace existing files.")(self)
        click.option("--json", is_flag=True, help="Write only JSON, in seconds and bytes.")(self)

    def invoke(self, ctx: click.Context) -> Any:
        given, typed = ctx.params, shlex.join(["gpu-emulator", str(self.name), *ctx.meta["arguments"]])
        paths = {name.removesuffix("_path"): path for name in self.files if (path := given.pop(name))}
        given["out"] = Output(paths, given.pop("json"), given.pop("force", False), typed)
        return super().invoke(ctx)


class ScenarioCommand(Command):
    """Also takes every field of a scenario. `--batch-size` is there to be refused as ambiguous."""

    allow_extra_args = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.fields = list(map(FieldOption, FIELDS))
        self.params += self.fields
        unseen = {"hidden": True, "expose_value": False}
        option("--batch --batch-size", "N", "", lambda _: field_name("batch_size"), **unseen)(self)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.args:
            fix = "Put its flag before it (--model resnet50), or join a sweep's values with commas (1,2,4)."
            raise InputError(f"{ctx.args[0]!r} belongs to no flag. {fix}")
        return super().invoke(ctx)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        """Leaves out the fields that were not typed, since click would spend milliseconds on them."""
        typed = {word.partition("=")[0] for word in ctx.meta.get("arguments", ())}
        idle = {field for field in self.fields if field.opts[0] not in typed and not ctx.resilient_parsing}
        return [parameter for parameter in super().get_params(ctx) if parameter not in idle]


def flag_values(flags: dict[str, Flags], lists: bool = False) -> dict[str, object]:
    """Gives the flags that were used, as text. With `lists`, repeating a flag adds to its list."""
    values: dict[str, object] = {}
    for name, uses in flags.items():
        if name == "method" and uses:
            from emulator.studies.sweep import method_choices

            values[name] = method_choices(uses) if lists else uses
        elif len(set(uses)) > 1 and not lists:
            raise InputError("is given twice, with different values. Keep one.", flag(name))
        elif uses:
            values[name] = ", ".join(dict.fromkeys(uses))
    return values


def read_traces(scenarios: Iterable[Scenario]) -> None:
    """Reads their trace files now, under a progress bar: a profiler's can take minutes. They stay cached."""
    by_path = {scenario.trace: scenario for scenario in scenarios if isinstance(scenario.trace, str)}
    for path, scenario in by_path.items():
        with progress(f"Reading {path}") as update:
            trace_of(scenario, update)
