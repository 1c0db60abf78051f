"""`validate`: our error against runs that were really measured."""

from __future__ import annotations

import click

from emulator.cli.fields import ScenarioCommand, check_outputs, flag_values, parse_assignments
from emulator.cli.output import force_option, json_option, note, print_json, progress, warn
from emulator.common.errors import InputError
from emulator.report.text.validation import format_validation, validation_record
from emulator.scenario.fields import parse_fields
from emulator.scenario.file import combine, read_scenarios
from emulator.studies.memory_validation import MemoryRun, judge_memory, memory_runs, tells_of_memory
from emulator.studies.runs import MeasuredRun, measured_runs
from emulator.studies.validation import judge


@click.command("validate", cls=ScenarioCommand)
@click.argument("paths", nargs=-1, required=True, metavar="RUNS.csv...")
@click.option(
    "--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Override the files. Repeatable."
)
@click.option("--plot", metavar="FILE", help="Draw predicted against measured: .png, .svg or .pdf.")
@force_option
@json_option
def command(
    paths: tuple[str, ...],
    overrides: tuple[str, ...],
    plot: str | None,
    force: bool,
    as_json: bool,
    **flags: tuple[str, ...],
) -> int:
    """Compare predictions with measured runs: scenario files with measured_ms or measured_epoch.

    Columns measured_memory_mib and measured_oom (yes or no) are held against our peak and our verdict.

    \b
    Examples:
      gpu-emulator validate runs.csv --plot errors.png
      gpu-emulator validate runs.csv --calibration box.yaml
    """
    fields, changes = parse_fields(flag_values(flags)), parse_assignments(overrides, "--set")
    check_outputs(force, plot=plot)
    runs: list[MeasuredRun | MemoryRun] = []
    errors, outcomes, peaks = [], [], []
    for path in paths:
        rows, warnings = combine(read_scenarios(path), fields, changes)
        sized, faults = memory_runs(rows, path)
        only_memory = all(tells_of_memory(row) and not (row.timed or row.error) for row in rows)
        timed, others = ([], []) if only_memory else measured_runs(rows, path)
        order = {row.where: index for index, row in enumerate(rows)}  # so that a row's traces are made once
        both: list[MeasuredRun | MemoryRun] = [*timed, *sized]
        runs += sorted(both, key=lambda run: order[run.where])
        errors += faults + others
        warn(warnings)
    with progress("Predicting") as update:
        for done, run in enumerate(runs, 1):
            try:
                if isinstance(run, MeasuredRun):
                    outcomes.append(judge(run))
                elif peak := judge_memory(run):
                    peaks.append(peak)
            except InputError as error:
                errors.append(error)
            update(done, len(runs))
    faults_said = list(dict.fromkeys(map(str, errors)))
    for fault in faults_said:
        note(f"error: {fault}")
    if not (outcomes or peaks):
        return 2
    if as_json:
        print_json(validation_record(outcomes, peaks) | {"errors": faults_said})
    else:
        click.echo(format_validation(outcomes, peaks))
    if plot and not outcomes:
        warn([f"No row has a time, so {plot} was not drawn."])
    elif plot:
        from emulator.report.plots.pictures import save_figure
        from emulator.report.plots.validation import validation_figure

        save_figure(validation_figure(outcomes), plot, force)
        note(f"Wrote {plot}.")
    return 2 if errors else 0
