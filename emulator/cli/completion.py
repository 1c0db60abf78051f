"""What the shell offers for a flag's value. It is loaded only while a line is being completed."""

import re
from collections.abc import Iterable

import click
from click.shell_completion import CompletionItem

from emulator.cli.listing import LISTS
from emulator.hardware.names import OPERATIONS
from emulator.scenario.fields import FIELDS

_FILE = re.compile(r"FILE|^F\b|\.(csv|json|yaml|png)|SCRIPT|^MODEL$")
_ETHERNET = ("eth-10g", "eth-25g", "eth-100g", "roce-8x400g", "efa-4x100g")
_NAMES: dict[str, Iterable[str]] = {
    **dict.fromkeys(("versus", "overrides"), tuple(f"{name}=" for name in FIELDS)),
    **dict.fromkeys(("op", "collective"), OPERATIONS),
    "network": (*_ETHERNET, "ib-200g", "ib-8x200g", "ib-8x400g"),
    "lora_targets": ("all", "q", "k", "v", "o", "gate", "up", "down"),
}


def _names(parameter: str, metavar: str) -> Iterable[str]:
    if (what := parameter.removeprefix("baseline_") + "s") not in LISTS:
        return _NAMES.get(parameter, metavar.split("|") if "|" in metavar else ())
    names = (row["name"] for row in LISTS[what][0]() if row.get("flag") != "--network")
    return [name for name in names if "/" not in name]  # the others are patterns, and cannot be typed


class _Completing(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        metavar = param.metavar or param.human_readable_name
        if _FILE.search(metavar) or (param.name in ("model", "gpu", "method") and "/" in incomplete):
            return [CompletionItem(incomplete, type="file")]
        before, comma, last = incomplete.rpartition(",")  # a sweep's list
        names = _names(param.name or "", metavar)
        return [CompletionItem(before + comma + name) for name in names if name.startswith(last.lower())]


def add_completions(command: click.Command) -> None:
    """Values are plain text to click, since the commands read them; this only adds what to offer."""
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = _Completing()
