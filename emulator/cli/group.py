"""A group of commands that imports each one's module only when it is asked for, which keeps start-up short."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import click

from emulator.common.errors import unknown_name


class LazyGroup(click.Group):
    def __init__(self, *arguments: Any, modules: Mapping[str, str], noun: str, **keywords: Any) -> None:
        """`modules` names the module in emulator.cli that holds each command."""
        super().__init__(*arguments, **keywords)
        self.modules, self.noun = modules, noun

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.modules:
            raise unknown_name(self.noun, cmd_name, self.modules)
        command: click.Command = importlib.import_module(f"emulator.cli.{self.modules[cmd_name]}").command
        return command
