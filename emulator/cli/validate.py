"""`validate`: our error against runs that were really measured."""

from typing import Any

import click

from emulator.cli.options import Flags, ScenarioCommand, changes_option, file_option, flag_values
from emulator.cli.output import Output, progress, warn
from emulator.common.errors import InputError
from emulator.common.progress import counted
from emulator.report.text.validation import format_validation, validation_record
from emulator.scenario.file import combine, read_scenarios
from emulator.scenario.parsing import parse_fields
from emulator.studies.memory_validation import MemoryRun, judge_memory, memory_runs, tells_of_memory
from emulator.studies.runs import MeasuredRun, measured_runs
from emulator.studies.validation import judge


@click.command("validate", cls=ScenarioCommand)
@click.argument("paths", nargs=-1, required=True, metavar="RUNS.csv...")
@changes_option("--set overrides", "Override the files. Repeatable.")
@file_option("plot", "FILE", "Draw predicted against measured: .png, .svg or .pdf.")
def command(out: Output, paths: Flags, overrides: dict[str, Any], **flags: Flags) -> int:
    """Compare predictions with measured runs: scenario files with measured_ms or measured_epoch.

    Columns measured_memory_mib and measured_oom (yes or no) are held against our peak and our verdict.

    \b
    Examples:
      gpu-emulator validate runs.csv --plot errors.png
      gpu-emulator validate runs.csv --calibration box.yaml
    """
    fields = parse_fields(flag_values(flags))
    out.check()
    runs: list[MeasuredRun | MemoryRun] = []
    errors, outcomes, peaks = [], [], []
    for path in paths:
        rows, warnings = combine(read_scenarios(path), fields, overrides)
        sized, faults = memory_runs(rows, path)
        only_memory = all(tells_of_memory(row) and not (row.timed or row.error) for row in rows)
        timed, others = ([], []) if only_memory else measured_runs(rows, path)
        order = {row.where: index for index, row in enumerate(rows)}  # so that a row's traces are made once
        both: list[MeasuredRun | MemoryRun] = [*timed, *sized]
        runs += sorted(both, key=lambda run: order[run.where])
        errors += faults + others
        warn(warnings)
    with progress("Predicting") as update:
        for run in counted(runs, update):
            try:
                if isinstance(run, MeasuredRun):
                    outcomes.append(judge(run))
                elif peak := judge_memory(run):
                    peaks.append(peak)
            except InputError as error:
                errors.append(error)
    said = list(dict.fromkeys(map(str, errors)))
    warn(said, "error")
    if not (outcomes or peaks):
        return 2
    if "plot" in out.paths and outcomes:
        from emulator.report.plots.validation import validation_figure

        out.draw(lambda: validation_figure(outcomes))
    elif "plot" in out.paths:
        warn([f"No row has a time, so {out.paths['plot']} was not drawn."])
    record = validation_record(outcomes, peaks) | {"errors": said}
    out.show(lambda: record, lambda: format_validation(outcomes, peaks))
    return 2 if errors else 0
