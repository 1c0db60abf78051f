"""The reference's tables of scenario fields, from the descriptions that `--help-all` shows."""

from __future__ import annotations

from collections import defaultdict

from emulator.scenario.fields import FIELDS
from tools.pages import markdown_table


def _row(name: str) -> list[str]:
    about = FIELDS[name].metadata
    choices = about["kind"].metavar.split("|")
    values = ", ".join(f"`{each}`" for each in choices) + "." if choices[1:] else ""
    return [f"`{name}`", f"{values} {about['help']}".strip()]


def field_tables() -> str:
    """A table for each group. Fields that have no description of their own are named under it."""
    groups = defaultdict(list)
    for name, field in FIELDS.items():
        groups[field.metadata["group"]].append(name)
    parts = []
    for group, names in groups.items():
        rows = [_row(each) for each in names if FIELDS[each].metadata["help"]]
        parts.append(markdown_table([[group, "Meaning [default]"], *rows], "ll"))
        if rest := [f"`{each}`" for each in names if not FIELDS[each].metadata["help"]]:
            parts.append(f"The rest are {', '.join(rest)}.")
    return "\n\n".join(parts)
