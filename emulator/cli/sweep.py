"""`sweep`: every combination of some values, as a table and as scaling curves."""

from __future__ import annotations

import click

from emulator.cli.fields import (
    ScenarioCommand,
    check_outputs,
    command_line,
    flag_values,
    html_option,
    launch_option,
    read_traces,
)
from emulator.cli.output import force_option, json_option, note, print_json, progress, warn
from emulator.common.files import write_file
from emulator.report.text.sweep import format_csv_rows, format_sweep
from emulator.report.wording import named_warnings
from emulator.studies.launches import launched, swept
from emulator.studies.sweep import predict_all, predict_best


@click.command("sweep", cls=ScenarioCommand)
@launch_option
@click.option("--best", is_flag=True, help="At each point, take the layout that `plan` would recommend.")
@click.option("--plot", metavar="FILE", help="Draw the scaling curves: .png, .svg or .pdf.")
@click.option("--csv", "csv_path", metavar="FILE", help="Write the answers as CSV.")
@html_option
@force_option
@json_option
def command(
    launch: tuple[str, ...],
    best: bool,
    plot: str | None,
    csv_path: str | None,
    html: str | None,
    force: bool,
    as_json: bool,
    **flags: tuple[str, ...],
) -> None:
    """Predict every combination: any field may be a list with commas.

    \b
    Examples:
      gpu-emulator sweep --gpus 1,2,4,8 --link pcie3,pcie4,nvlink --plot scaling.png
      gpu-emulator sweep --model gpt2 --gpus 2,4,8 --strategy dp,ddp,fsdp --csv sweep.csv
      gpu-emulator sweep --gpus 4 --method none,colout,blurpool
      gpu-emulator sweep --model llama-3.1-70b --gpus 32,64,128 --network ib-8x200g --global-batch 512 --best
    """
    scenarios, files = swept(launch, flag_values(flags, lists=True), best)
    written = check_outputs(force, csv=csv_path, html=html, plot=plot)
    read_traces(scenarios)
    with progress("Predicting") as update:
        predictions = (predict_best if best else predict_all)(scenarios, update)
    predictions = [launched(prediction, files) for prediction in predictions]
    if plot:
        from emulator.report.plots.pictures import save_figure
        from emulator.report.plots.scaling import scaling_figure

        save_figure(scaling_figure(predictions), plot, force)
    if csv_path:
        write_file(csv_path, format_csv_rows(predictions), force)
    if html:
        from emulator.report.html.pages import sweep_page

        write_file(html, sweep_page(predictions, command_line()), force)
    if as_json:
        print_json([prediction.to_dict() for prediction in predictions])
    else:
        click.echo(format_sweep(predictions))
        warn(named_warnings(predictions))
    for path in written:
        note(f"Wrote {path}.")
