"""`validate`: our error against runs that were really measured."""

from __future__ import annotations

import click

from emulator.cli.fields import ScenarioCommand, check_outputs, flag_values, parse_assignments
from emulator.cli.output import json_option, note, print_json, progress, warn
from emulator.common.errors import InputError
from emulator.report.text.validation import format_validation, validation_record
from emulator.scenario.fields import parse_fields
from emulator.scenario.file import combine, read_scenarios
from emulator.studies.runs import measured_runs
from emulator.studies.validation import judge


@click.command("validate", cls=ScenarioCommand)
@click.argument("paths", nargs=-1, required=True, metavar="RUNS.csv...")
@click.option(
    "--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Override the files. Repeatable."
)
@click.option("--plot", metavar="FILE", help="Draw predicted against measured: .png, .svg or .pdf.")
@json_option
def command(
    paths: tuple[str, ...],
    overrides: tuple[str, ...],
    plot: str | None,
    as_json: bool,
    **flags: tuple[str, ...],
) -> int:
    """Compare predictions with measured runs: scenario files with measured_ms or measured_epoch.

    \b
    Examples:
      gpu-emulator validate runs.csv --plot errors.png
      gpu-emulator validate runs.csv --calibration box.yaml
    """
    fields, changes = parse_fields(flag_values(flags)), parse_assignments(overrides, "--set")
    check_outputs(plot=plot)
    runs, errors, outcomes = [], [], []
    for path in paths:
        rows, warnings = combine(read_scenarios(path), fields, changes)
        usable, faults = measured_runs(rows, path)
        runs += usable
        errors += faults
        warn(warnings)
    with progress("Predicting") as update:
        for done, run in enumerate(runs, 1):
            try:
                outcomes.append(judge(run))
            except InputError as error:
                errors.append(error)
            update(done, len(runs))
    for fault in errors:
        note(f"error: {fault}")
    if not outcomes:
        return 2
    if as_json:
        print_json(validation_record(outcomes) | {"errors": [str(each) for each in errors]})
    else:
        click.echo(format_validation(outcomes))
    if plot:
        from emulator.report.plots.pictures import save_figure
        from emulator.report.plots.validation import validation_figure

        save_figure(validation_figure(outcomes), plot)
        note(f"Wrote {plot}.")
    return 2 if errors else 0
