"""Launch files in words: what was read from them, and what to write into them."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

from emulator.common.text import printable
from emulator.prediction.predict import Prediction
from emulator.report.text.table import format_table
from emulator.report.wording import flags_text
from emulator.studies.advice import Advice
from emulator.studies.launches import keys_for, launch_of

if TYPE_CHECKING:
    from emulator.launch.reader import LaunchFiles


def format_reading(launch: LaunchFiles | None) -> str:
    if not launch:
        return ""
    record, lines = launch.to_dict(), []
    headings = {
        "taken": f"Taken from {', '.join(record['files'])}, for {record['tool']}:",
        "assumed": "Assumed, as that tool does by default:",
    }
    for part, heading in headings.items():
        typed = (flags_text({name: entry["value"]}) for name, entry in record[part].items())
        flags = " ".join(flag.replace(" ", "\0") for flag in typed)  # a flag stays on the line of its value
        wrapped = textwrap.wrap(flags, 110, break_long_words=False, break_on_hyphens=False)
        lines += [heading, *("  " + line.replace("\0", " ") for line in wrapped)] * bool(flags)
    return "\n".join(map(printable, lines))


def _remarks(record: dict[str, Any]) -> list[str]:
    """Says what the changed settings leave for the user to do."""
    lacking = record["without_key"] and f"{record['framework']} has no setting for {record['without_key']}."
    return [printable(sentence) for sentence in (lacking, *record["notes"]) if sentence]


def format_advice_keys(answer: Prediction, advice: Advice) -> str:
    """Gives each suggestion that the tool has keys for. A file is named where there are several."""
    rows, tool, own = [], "", [source.name for source in answer.launch.sources] if answer.launch else []
    for suggestion in filter(None, (*advice.suggestions, *advice.changing_result, advice.more_gpus)):
        if (record := keys_for(answer, suggestion.changes)) and record["changes"]:
            lines = [
                printable("; ".join(keys) + f"  (in {name})" * (own not in ([], [name])))
                for name, keys in record["changes"].items()
            ]
            lines += _remarks(record)
            tool, flags = record["framework"], flags_text(suggestion.changes)
            rows += [["", flags * (index == 0), line] for index, line in enumerate(lines)]
    return f"The same changes, as settings of {tool}:\n{format_table(rows, 'lll')}" if rows else ""


def format_launch(answer: Prediction | None) -> str:
    if not (record := answer and launch_of(answer)):
        return ""
    if "script" in record:
        heading = f"To launch it with {record['framework']} (the comment lists what it has no setting for):"
        return "\n  ".join([heading, *map(printable, record["script"].split("\n"))])
    lines = _remarks(record)
    for name, changes in record["changes"].items():
        lines.append("\n  ".join(map(printable, [f"In {name}, set:", *changes])))
    return "\n".join(lines) or "Your files say this already."
