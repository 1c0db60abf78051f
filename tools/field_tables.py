"""The reference's lists of scenario fields, from the descriptions that `--help-all` shows."""

from __future__ import annotations

from collections import defaultdict

from emulator.scenario.fields import FIELDS


def _item(name: str) -> str:
    about = FIELDS[name].metadata
    choices = about["kind"].metavar.split("|")
    values = f" ({'/'.join(f'`{choice}`' for choice in choices)})" if choices[1:] else ""
    return f"- `{name}`{values}: {about['help']}"


def field_tables() -> str:
    """Gives a list for each group. Fields that have no description of their own are named under it."""
    groups = defaultdict(list)
    for name, field in FIELDS.items():
        groups[field.metadata["group"]].append(name)
    parts = []
    for group, names in groups.items():
        parts += [f"## {group}", "\n".join(_item(name) for name in names if FIELDS[name].metadata["help"])]
        if rest := [f"`{name}`" for name in names if not FIELDS[name].metadata["help"]]:
            parts.append(f"The rest are {', '.join(rest)}.")
    return "\n\n".join(parts)
