"""`trace`: makes and inspects traces."""

from __future__ import annotations

import importlib

import click

from emulator.common.errors import unknown_name

_COMMANDS = ("record", "capture", "import", "show")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            raise unknown_name("trace command", cmd_name, _COMMANDS)
        found: click.Command = importlib.import_module(f"emulator.cli.trace_{cmd_name}").command
        return found


@click.group("trace", cls=_Commands)
def command() -> None:
    """Make and inspect traces of your own training step.

    One trace from one device answers for any GPU count: give it to `predict --trace`.

    \b
    Examples:
      gpu-emulator trace record -o mine.json.gz -- train.py --epochs 1
      gpu-emulator trace import profile.pt.trace.json -o mine.json.gz
      gpu-emulator trace show mine.json.gz
    """
