"""What the shell offers for a flag's value. It is loaded only while a line is being completed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

_NETWORKS = (
    "eth-10g",
    "eth-25g",
    "eth-100g",
    "roce-8x400g",
    "efa-4x100g",
    "ib-200g",
    "ib-8x200g",
    "ib-8x400g",
)
_FILE = re.compile(r"FILE|^F\b|\.(csv|json|yaml|png)|SCRIPT|^MODEL$")


def _listed(what: str) -> Callable[[], Iterable[str]]:
    def names() -> Iterable[str]:
        from emulator.cli.listing import names_of

        return names_of(what)

    return names


def _assignments() -> Iterable[str]:
    from emulator.scenario.fields import FIELDS

    return (f"{name}=" for name in FIELDS)


def _operations() -> Iterable[str]:
    from emulator.hardware.names import OPERATIONS

    return OPERATIONS


_NAMES: dict[str, Callable[[], Iterable[str]]] = {
    **{name: _listed(f"{name}s") for name in ("model", "gpu", "link", "dataset", "method")},
    **dict.fromkeys(("versus", "overrides"), _assignments),
    **dict.fromkeys(("op", "collective"), _operations),
    "baseline_gpu": _listed("gpus"),
    "network": lambda: _NETWORKS,
    "lora_targets": lambda: ("all", "q", "k", "v", "o", "gate", "up", "down"),
}
"""By the parameter's name."""


class _Completing(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        metavar, known = param.metavar or param.human_readable_name, _NAMES.get(param.name or "")
        if _FILE.search(metavar) or (param.name in ("model", "gpu", "method") and "/" in incomplete):
            return [CompletionItem(incomplete, type="file")]
        before, comma, last = incomplete.rpartition(",")  # a sweep's list
        names = known() if known else metavar.split("|") if "|" in metavar else ()
        return [CompletionItem(before + comma + each) for each in names if each.startswith(last.lower())]


def add_completions(command: click.Command) -> None:
    """Values are plain text to click, since the commands read them; this only adds what to offer."""
    for each in command.params:
        if each.type is click.STRING:
            each.type = _Completing()
