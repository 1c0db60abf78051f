"""`trace`: makes and inspects traces."""

from __future__ import annotations

import click

from emulator.cli.group import LazyGroup

_MODULES = {
    "record": "trace.record",
    "capture": "trace.capture",
    "import": "trace.importer",
    "show": "trace.show",
}


@click.group("trace", cls=LazyGroup, modules=_MODULES, noun="trace command")
def command() -> None:
    """Make and inspect traces of your own training step.

    One trace from one device answers for any GPU count: give it to `predict --trace`.

    \b
    Examples:
      gpu-emulator trace record -o mine.json.gz -- train.py --epochs 1
      gpu-emulator trace import profile.pt.trace.json -o mine.json.gz
      gpu-emulator trace show mine.json.gz
    """
