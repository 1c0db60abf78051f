"""`schedule`: searches for per-layer settings."""

from __future__ import annotations

import click

from emulator.cli.fields import ScenarioCommand, flag_values
from emulator.cli.output import force_option, json_option, note, print_json, progress, warn
from emulator.common.files import check_writable, write_file
from emulator.scenario.fields import make_scenario


@click.command("schedule", cls=ScenarioCommand)
@click.option("-o", "--output", metavar="FILE", help="Write the schedule here, as YAML. [print it]")
@force_option
@json_option
def command(output: str | None, force: bool, as_json: bool, **flags: tuple[str, ...]) -> None:
    """Search for the buckets, shard units and recomputed layers of the fastest step that fits.

    The entries of a file given with --schedule are kept.

    \b
    Examples:
      gpu-emulator schedule --model resnet50 --strategy ddp --gpus 8 --link pcie3 -o schedule.yaml
      gpu-emulator schedule --model gpt2 --gpu rtx-3090 --batch-per-gpu 16 --schedule mine.yaml
    """
    from emulator.report.text.schedule import format_found, pytorch_settings, schedule_yaml
    from emulator.studies.schedule.search import search_schedule

    scenario = make_scenario(flag_values(flags))
    if output:
        check_writable(output, force)
    with progress("Searching"):
        found = search_schedule(scenario)
    if output:
        write_file(output, schedule_yaml(found), force)
    if as_json:
        print_json(
            {
                "default": {name: getattr(found.default, name) for name in vars(found.searched)},
                "searched": found.searched,
                **dict(zip(("gain", "gain_low", "gain_high"), found.gain, strict=True)),
                "schedule": found.schedule,
                "pytorch": pytorch_settings(found),
                "scenario": found.default.to_dict()["scenario"],
                "warnings": found.warnings,
            }
        )
    else:
        click.echo(format_found(found, with_yaml=not output))
        warn(found.warnings)
    if output:
        note(f"Wrote {output}. Use it with --schedule.")
