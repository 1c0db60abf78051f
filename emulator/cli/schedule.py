"""`schedule`: searches for per-layer settings."""

import click

from emulator.cli.options import Flags, ScenarioCommand, file_option, flag_values
from emulator.cli.output import Output, progress
from emulator.report.text.schedule import format_found, found_record, schedule_yaml
from emulator.scenario.parsing import make_scenario
from emulator.studies.schedule.search import search_schedule


@click.command("schedule", cls=ScenarioCommand)
@file_option("schedule", "FILE", "Write the schedule here, as YAML. [print it]", "-o --output")
def command(out: Output, **flags: Flags) -> None:
    """Search for the buckets, shard units and recomputed layers of the fastest step that fits.

    The entries of a file given with --schedule are kept.

    \b
    Examples:
      gpu-emulator schedule --model resnet50 --strategy ddp --gpus 8 --link pcie3 -o schedule.yaml
      gpu-emulator schedule --model gpt2 --gpu rtx-3090 --batch-per-gpu 16 --schedule mine.yaml
    """
    scenario = make_scenario(flag_values(flags))
    out.check()
    with progress("Searching"):
        found = search_schedule(scenario)
    out.write("schedule", lambda: schedule_yaml(found))
    out.show(lambda: found_record(found), lambda: format_found(found, not out.paths), found.warnings)
