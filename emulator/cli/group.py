"""A group of commands that imports each one's module only when it is asked for, which keeps start-up short."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from emulator.common.errors import unknown_name

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class LazyGroup(click.Group):
    def __init__(self, *arguments: Any, modules: Mapping[str, str], noun: str, **keywords: Any) -> None:
        """`modules` names the module in emulator.cli that holds each command."""
        super().__init__(*arguments, **keywords)
        self.modules, self.noun = modules, noun

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.modules:
            if ctx.resilient_parsing:  # the shell is completing the line
                return None
            raise unknown_name(self.noun, cmd_name, self.modules)
        command: click.Command = importlib.import_module(f"emulator.cli.{self.modules[cmd_name]}").command
        if ctx.resilient_parsing:
            from emulator.cli.completion import add_completions

            add_completions(command)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Without the commands' descriptions, for which every one would be imported."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(each) for each in self.modules if each.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)
